//! The declaration macro.

/// Declares C structs.
///
/// ```
/// # mod graphfuse { pub use graphfuse_native as native; }
/// use std::ffi::c_void;
/// use graphfuse::native::{NativeStruct, native_struct};
///
/// native_struct! {
///     /// Attributes pass through, on the struct and on its fields.
///     #[derive(PartialEq)]
///     pub struct Span {
///         pub start: *mut c_void where non_null,
///         #[doc(alias = "elementSize")]
///         pub element_size: u32,
///     }
/// }
///
/// let mut span = Span::default();
/// span.set_element_size(4);
/// assert_eq!(span, Span { start: std::ptr::null_mut(), element_size: 4 });
/// assert_eq!((Span::SIZEOF, Span::ELEMENT_SIZE), (16, 8));
/// ```
///
/// The result is a plain `#[repr(C)]` struct that is `Copy`, `Debug`, `Default` (all zeros) and a
/// [`NativeStruct`](crate::NativeStruct). Each field's type must be a [`Field`](crate::Field).
/// `where non_null` after the type makes [`validate`](crate::NativeStruct::validate) refuse a null
/// there. The macro works in crates that forbid `unsafe_code`.
///
/// Anyone can make such a struct from bytes, so a private field cannot guard an invariant.
///
/// `set` assigns every field at once. A field `element_size` also gets these, which are as visible
/// as the field:
///
/// | item | what it is |
/// |---|---|
/// | `ELEMENT_SIZE` | its offset in bytes |
/// | `set_element_size(&mut self, value) -> &mut Self` | a chained setter |
/// | `unsafe read_element_size(address)` | an unchecked getter |
/// | `unsafe write_element_size(address, value)` | an unchecked setter |
///
/// Searching the docs for LWJGL's `ELEMENTSIZE`, `elementSize` or `nelementSize` finds them.
#[macro_export]
macro_rules! native_struct {
    ($(
        $(#[$meta:meta])*
        $vis:vis struct $name:ident {
            $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $ty:ty $(where $rule:ident)?),+ $(,)?
        }
    )*) => {$(
        $(#[$meta])*
        #[repr(C)]
        #[derive(::core::clone::Clone, ::core::marker::Copy, ::core::fmt::Debug)]
        $vis struct $name {
            $($(#[$field_meta])* $field_vis $field: $ty,)+
        }

        // What follows is sound only for exactly these fields, which an attribute could have changed.
        #[allow(non_snake_case)]
        const _: fn($name) = |$name { $($field),+ }| {
            $(let _: *const $ty = &raw const $field;)+
        };

        impl ::core::default::Default for $name {
            #[inline]
            fn default() -> Self {
                $crate::__private::zeroed()
            }
        }

        // SAFETY: `FIELDS` compiles only if every field is a `Field`, and padding may hold anything.
        // There is no padding when the fields' sizes add up to the struct's.
        unsafe impl $crate::Field for $name {
            const DENSE: bool = $(<$ty as $crate::Field>::DENSE &&)+
                ::core::mem::size_of::<Self>() == 0 $(+ ::core::mem::size_of::<$ty>())+;
            const GAPS_KNOWN: bool = $(<$ty as $crate::Field>::GAPS_KNOWN)&&+;

            #[inline]
            fn zero_gaps(bytes: &mut [::core::mem::MaybeUninit<u8>]) {
                $crate::__private::zero_gaps_between(bytes, &[$((
                    ::core::mem::offset_of!(Self, $field),
                    ::core::mem::size_of::<$ty>(),
                    <$ty as $crate::Field>::zero_gaps,
                )),+]);
            }

            #[inline]
            fn null_member(&self) -> ::core::option::Option<::std::string::String> {
                $(
                    // A copy, because a field of a packed struct cannot be borrowed.
                    let value = self.$field;
                    let path = $crate::__null_member!(value $($rule)?);
                    if let ::core::option::Option::Some(path) = path {
                        let name = ::core::stringify!($field);
                        return ::core::option::Option::Some(::std::format!(".{name}{path}"));
                    }
                )+
                ::core::option::Option::None
            }
        }

        // SAFETY: the table is the compiler's own account of the fields.
        unsafe impl $crate::NativeStruct for $name {
            const NAME: &'static str = ::core::stringify!($name);
            const FIELDS: &'static [$crate::FieldInfo] = &[$(
                $crate::__private::field_info::<$ty>(
                    ::core::stringify!($field),
                    ::core::mem::offset_of!(Self, $field),
                ),
            )+];
        }

        $crate::__private::paste! {
            #[allow(dead_code, non_snake_case, clippy::too_many_arguments)]
            impl $name {
                /// Assigns every field.
                #[inline]
                $vis const fn set(&mut self, $($field: $ty),+) -> &mut Self {
                    $(self.$field = $field;)+
                    self
                }

                $(
                    #[doc = ::core::concat!("The offset of `", ::core::stringify!($field), "` in bytes.")]
                    $field_vis const [<$field:snake:upper>]: usize = ::core::mem::offset_of!(Self, $field);

                    #[doc = ::core::concat!("Assigns `", ::core::stringify!($field), "`.")]
                    #[doc(alias = "" $field:lower_camel)]
                    #[inline]
                    $field_vis const fn [<set_ $field:snake>](&mut self, value: $ty) -> &mut Self {
                        self.$field = value;
                        self
                    }

                    #[doc = ::core::concat!("Reads `", ::core::stringify!($field), "` of the struct at `address`.")]
                    ///
                    /// # Safety
                    /// That field must be readable and initialised. It need not be aligned.
                    #[doc(alias = "n" $field:lower_camel)]
                    #[inline]
                    $field_vis unsafe fn [<read_ $field:snake>](address: *const Self) -> $ty {
                        // SAFETY: the caller vouches for the field, and no other is touched.
                        unsafe { (&raw const (*address).$field).read_unaligned() }
                    }

                    #[doc = ::core::concat!("Writes `", ::core::stringify!($field), "` of the struct at `address`.")]
                    ///
                    /// # Safety
                    /// That field must be writable. It need not be aligned or initialised.
                    #[doc(alias = "n" $field:lower_camel)]
                    #[inline]
                    $field_vis unsafe fn [<write_ $field:snake>](address: *mut Self, value: $ty) {
                        // SAFETY: the caller vouches for the field, and no other is touched.
                        unsafe { (&raw mut (*address).$field).write_unaligned(value) }
                    }
                )+
            }
        }
    )*};
}

#[doc(hidden)]
#[macro_export]
macro_rules! __null_member {
    ($value:ident) => {
        $crate::Field::null_member(&$value)
    };
    ($value:ident non_null) => {
        $crate::Nullable::is_null($value).then_some("")
    };
}
