//! What every declared struct can do.

use crate::Field;

/// One row of [`NativeStruct::FIELDS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FieldInfo {
    /// The field's name, as declared.
    pub name: &'static str,
    /// Bytes from the start of the struct.
    pub offset: usize,
    /// The size of the field's type, in bytes.
    pub size: usize,
    /// The alignment of the field's type, in bytes.
    pub align: usize,
}

/// Describes a field of type `T`.
pub const fn field_info<T: Field>(name: &'static str, offset: usize) -> FieldInfo {
    FieldInfo {
        name,
        offset,
        size: size_of::<T>(),
        align: align_of::<T>(),
    }
}

/// A C struct declared with [`native_struct!`](crate::native_struct!).
pub trait NativeStruct: Field {
    /// The struct's name, as declared.
    const NAME: &'static str;
    /// The fields, in the order of declaration.
    const FIELDS: &'static [FieldInfo];
    /// The size in bytes.
    const SIZEOF: usize = size_of::<Self>();
    /// The alignment in bytes.
    const ALIGNOF: usize = align_of::<Self>();
}
