//! The types that a native struct may hold.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

/// A type that may be a field of a [`native_struct!`](crate::native_struct!).
///
/// Integers, floats, raw pointers, `Option<unsafe extern "C" fn(..)>`, arrays of fields and native
/// structs are fields already. [`pod_field!`](crate::pod_field!) makes a field of any
/// [`bytemuck::Pod`] type with no `unsafe`. Anything else takes one line, and needs `Debug` too:
///
/// ```
/// # mod graphfuse { pub use graphfuse_native as native; }
/// #[repr(C)]
/// #[derive(Clone, Copy)]
/// union Payload {
///     word: u64,
///     byte: u8,
/// }
///
/// // SAFETY: a union of integers is valid whatever its bytes hold.
/// unsafe impl graphfuse::native::Field for Payload {}
/// ```
///
/// A type that some bytes are not a value of is refused:
///
/// ```compile_fail,E0277
/// # use graphfuse_native::native_struct;
/// native_struct! { struct Switch { on: bool } }
/// ```
///
/// # Safety
/// Every pattern of initialised bytes, all zeros included, must be a valid value that safe code may
/// hold. That rules out `bool`, `char`, enums and references. [`DENSE`](Self::DENSE) must not be
/// `true` wrongly.
pub unsafe trait Field: Copy + 'static {
    /// Whether every byte of every value is initialised: no padding, and no union with a member
    /// shorter than itself.
    const DENSE: bool = false;

    /// Whether `zero_gaps` leaves every byte initialised. A union's gaps depend on its value.
    #[doc(hidden)]
    const GAPS_KNOWN: bool = Self::DENSE;

    /// Zeroes the padding in the bytes of one value.
    #[doc(hidden)]
    #[inline]
    fn zero_gaps(_bytes: &mut [MaybeUninit<u8>]) {}

    /// The path to the first `non_null` member that is null, such as `.host.callback`.
    #[doc(hidden)]
    #[inline]
    fn null_member(&self) -> Option<String> {
        None
    }
}

/// A field that can be null, and so can be declared `where non_null`.
pub trait Nullable: Field {
    /// Whether this is C's `NULL`.
    fn is_null(self) -> bool;
}

/// Implements [`Field`] for types that are [`bytemuck::Pod`], such as integer newtypes.
///
/// ```
/// # mod graphfuse { pub use graphfuse_native as native; }
/// #[repr(transparent)]
/// #[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
/// struct Status(u32);
///
/// graphfuse::native::pod_field!(Status);
/// ```
#[macro_export]
macro_rules! pod_field {
    ($($ty:ty),+ $(,)?) => {$(
        // SAFETY: `Pod` promises that any bytes are valid and that none is padding.
        unsafe impl $crate::Field for $ty where $ty: $crate::__private::Pod {
            const DENSE: bool = true;
        }
    )+};
}

pod_field!(f32, f64);

// C APIs also carry addresses in integers, as CUDA does with `CUdeviceptr`.
macro_rules! integer_fields {
    ($($ty:ty),+) => {$(
        pod_field!($ty);

        impl Nullable for $ty {
            #[inline]
            fn is_null(self) -> bool {
                self == 0
            }
        }
    )+};
}

integer_fields!(u8, u16, u32, u64, u128, usize);
integer_fields!(i8, i16, i32, i64, i128, isize);

macro_rules! pointer_fields {
    ($($ty:ty),+) => {$(
        // SAFETY: a thin raw pointer may hold any address, and following it takes `unsafe`.
        unsafe impl<T: 'static> Field for $ty {
            const DENSE: bool = true;
        }

        impl<T: 'static> Nullable for $ty {
            #[inline]
            fn is_null(self) -> bool {
                self.addr() == 0
            }
        }
    )+};
}

pointer_fields!(*const T, *mut T);

macro_rules! function_fields {
    ($($first:ident $($rest:ident)*)?) => {
        function_fields!(@abi "C" $($first $($rest)*)?);
        function_fields!(@abi "system" $($first $($rest)*)?);
        $(function_fields!($($rest)*);)?
    };
    (@abi $abi:literal $($arg:ident)*) => {
        // SAFETY: zero is `None`, any other address is `Some`, and calling it takes `unsafe`.
        unsafe impl<R: 'static, $($arg: 'static),*> Field
            for Option<unsafe extern $abi fn($($arg),*) -> R>
        {
            const DENSE: bool = true;
        }

        impl<R: 'static, $($arg: 'static),*> Nullable
            for Option<unsafe extern $abi fn($($arg),*) -> R>
        {
            #[inline]
            fn is_null(self) -> bool {
                self.is_none()
            }
        }
    };
}

function_fields!(A B C D E F G H I J K L);

// SAFETY: an array is its elements, with nothing between them.
unsafe impl<T: Field, const N: usize> Field for [T; N] {
    const DENSE: bool = T::DENSE;
    const GAPS_KNOWN: bool = T::GAPS_KNOWN;

    #[inline]
    fn zero_gaps(bytes: &mut [MaybeUninit<u8>]) {
        zero_gaps_of_each::<T>(bytes);
    }

    #[inline]
    fn null_member(&self) -> Option<String> {
        null_element(self)
    }
}

/// [`Field::null_member`] for a slice.
#[inline]
pub(crate) fn null_element<T: Field>(elements: &[T]) -> Option<String> {
    let mut elements = elements.iter().enumerate();
    elements.find_map(|(index, element)| Some(format!("[{index}]{}", element.null_member()?)))
}

/// The value whose bits are all zero.
#[inline]
pub const fn zeroed<T: Field>() -> T {
    // SAFETY: `Field` promises that zeros are a valid value.
    unsafe { std::mem::zeroed() }
}

/// A type's [`Field::zero_gaps`].
type ZeroGaps = fn(&mut [MaybeUninit<u8>]);

/// Zeroes the padding of a struct, given each field's offset, size and own `zero_gaps`.
#[inline]
pub fn zero_gaps_between(bytes: &mut [MaybeUninit<u8>], fields: &[(usize, usize, ZeroGaps)]) {
    let mut end = 0;
    for &(offset, size, zero_gaps) in fields {
        bytes[end..offset].fill(MaybeUninit::new(0));
        end = offset + size;
        zero_gaps(&mut bytes[offset..end]);
    }
    bytes[end..].fill(MaybeUninit::new(0));
}

#[inline]
pub(crate) fn zero_gaps_of_each<T: Field>(bytes: &mut [MaybeUninit<u8>]) {
    if !T::DENSE && size_of::<T>() > 0 {
        bytes
            .chunks_exact_mut(size_of::<T>())
            .for_each(T::zero_gaps);
    }
}
