//! C structs in native memory: layouts, allocation, views, buffers and a stack.
//!
//! Declare a struct with [`native_struct!`], and [`NativeStruct`] gives it everything that an LWJGL
//! struct class has. Searching for a Java name, such as `createSafe`, finds the Rust one.
//!
//! The `graphfuse` crate exports all of this as `graphfuse::native`, the path that the examples use.
//! On its own it is `graphfuse_native`, and knows nothing of CUDA.
//!
//! ```
//! # mod graphfuse { pub use graphfuse_native as native; }
//! use graphfuse::native::{MemoryStack, NativeStruct, native_struct};
//!
//! native_struct! {
//!     pub struct Fill { pub dst: u64 where non_null, pub value: u32, pub width: u32 }
//! }
//!
//! let mut fills = Fill::calloc_buffer(8)?;
//! fills.get_next_mut()?.set_dst(0x1000).set_width(64);
//! fills.put(Fill { dst: 0x2000, value: 7, width: 32 })?.flip();
//! assert_eq!(fills.iter().map(|fill| fill.width).sum::<u32>(), 96);
//!
//! MemoryStack::with_thread(|frame| frame.calloc::<Fill>()?.set_from(&fills[0]).validate())?;
//! # Ok::<(), graphfuse::native::Error>(())
//! ```
//!
//! | memory | one struct | many |
//! |---|---|---|
//! | the C heap | [`Heap<T>`] | [`Buffer<Heap<[T]>>`](Buffer) |
//! | Rust's heap | `Box<T>` | `Buffer<Box<[T]>>` |
//! | a [`Frame`] of a [`MemoryStack`], or an address | `&mut T` | `Buffer<&mut [T]>` |
//! | a [`Container`] of bytes | [`View<T, C>`] | `Buffer<`[`SliceView<T, C>`]`>` |

mod address;
mod buffer;
mod container;
mod declare;
mod error;
mod field;
mod heap;
pub mod layout;
mod native_struct;
mod stack;
mod view;

pub use buffer::{Buffer, UninitBuffer, UninitStorage};
pub use container::{ByteBuffer, Container, ContainerMut};
pub use error::{Error, Result};
pub use field::{Field, Nullable};
pub use heap::Heap;
pub use native_struct::{FieldInfo, NativeStruct};
pub use stack::{Frame, MemoryStack};
pub use view::{SliceView, View};

/// What the macros expand to. Not part of the public interface.
#[doc(hidden)]
pub mod __private {
    pub use bytemuck::Pod;
    pub use pastey::paste;

    pub use crate::field::{zero_gaps_between, zeroed};
    pub use crate::native_struct::field_info;
}
