//! C structs in native memory: layouts, allocation, views, buffers and a stack.

mod declare;
mod field;
mod native_struct;

pub use field::{Field, Nullable};
pub use native_struct::{FieldInfo, NativeStruct};

/// What the macros expand to. Not part of the public interface.
#[doc(hidden)]
pub mod __private {
    pub use bytemuck::Pod;
    pub use pastey::paste;

    pub use crate::field::zeroed;
    pub use crate::native_struct::field_info;
}
