//! The macros that declare the driver's interface.
//!
//! In tests each declaration also registers itself with `header_check`, so none can escape the
//! comparison with `cuda.h`. `since 12, 4` marks what the oldest supported driver lacks.

/// The version after `since`, or the oldest supported one.
macro_rules! since {
    () => {
        $crate::Version::OLDEST
    };
    ($major:literal, $minor:literal) => {
        $crate::Version::new($major, $minor)
    };
}

/// Runs statements on the `header_check::Declarations` that `$all` names.
macro_rules! register {
    ($all:ident => $($body:tt)*) => {
        #[cfg(test)]
        inventory::submit!($crate::header_check::Registration(|$all| { $($body)* }));
    };
}

/// Pointers to objects that only the driver can look into.
macro_rules! handles {
    ($($(#[$meta:meta])* $name:ident)+) => {$(
        $(#[$meta])*
        #[repr(transparent)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub *mut std::ffi::c_void);

        impl $name {
            /// The null handle, which is also the default.
            pub const NULL: Self = Self(std::ptr::null_mut());

            /// Whether this is the null handle.
            #[inline]
            pub fn is_null(self) -> bool {
                self.0.is_null()
            }
        }

        #[allow(unsafe_code)]
        const _: () = {
            // SAFETY: a handle is only an address, and every use of one is an `unsafe` call.
            unsafe impl Send for $name {}
            // SAFETY: as for `Send`.
            unsafe impl Sync for $name {}
            // SAFETY: it wraps one raw pointer, which may hold any address.
            unsafe impl graphfuse_native::Field for $name {
                const DENSE: bool = true;
            }
        };
    )+};
}

/// C enums, as integer newtypes: a newer driver may write a value that a Rust enum would lack.
macro_rules! enums {
    ($(
        $(#[$meta:meta])*
        $name:ident { $($constant:ident = $value:literal $(since $major:literal, $minor:literal)?,)+ }
    )+) => {$(
        $(#[$meta])*
        #[repr(transparent)]
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        pub struct $name(pub u32);

        $(
            #[doc = concat!("A [`", stringify!($name), "`].")]
            $(#[doc = concat!("Needs driver ", $major, ".", $minor, ".")])?
            pub const $constant: $name = $name($value);
        )+

        impl $name {
            /// The C name of this value, if this crate has a constant for it.
            pub const fn name(self) -> Option<&'static str> {
                match self {
                    $($constant => Some(stringify!($constant)),)+
                    _ => None,
                }
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match self.name() {
                    Some(name) => f.write_str(name),
                    None => write!(f, "{}({})", stringify!($name), self.0),
                }
            }
        }

        #[allow(unsafe_code)]
        // SAFETY: it wraps one integer, which may hold any value.
        unsafe impl graphfuse_native::Field for $name {
            const DENSE: bool = true;
        }

        register! { all => $(
            all.constant(since!($($major, $minor)?), stringify!($constant), $constant.0);
            all.size::<$name>(since!($($major, $minor)?), stringify!($name));
        )+ }
    )+};
}

/// Groups of flags and other plain constants. A group's members share its docs.
macro_rules! constants {
    ($(#[$meta:meta] $ty:ty { $($name:ident = $value:expr,)+ })+) => {$($(
        #[$meta]
        pub const $name: $ty = $value;

        register! { all => all.constant(since!(), stringify!($name), $name) }
    )+)+};
}

/// Registers the fields of a struct or union.
macro_rules! register_record {
    ($name:ident { $($field:ident $($c_name:literal)?: $ty:ty [$($since:tt)*],)+ }) => {
        register! { all =>
            all.record::<$name>(stringify!($name), vec![$(
                $crate::header_check::Member {
                    name: [$($c_name,)? stringify!($field)][0],
                    ty: stringify!($ty),
                    offset: std::mem::offset_of!($name, $field),
                    size: size_of::<$ty>(),
                    since: since!($($since)*),
                },
            )+])
        }
    };
}

/// C structs. The string after a field's name is its C spelling, where that differs.
macro_rules! structs {
    ($(
        $(#[$meta:meta])*
        $name:ident {$(
            $(#[$field_meta:meta])*
            $field:ident $($c_name:literal)?: $ty:ty $(where $rule:ident)? $([since $major:literal, $minor:literal])?,
        )+}
    )+) => {
        // The lints take the unchecked accessors that `native_struct!` adds for code of this crate.
        #[allow(missing_docs, unsafe_code, clippy::missing_safety_doc)]
        mod structs {
            #[allow(unused_imports)]
            use $crate::*;

            graphfuse_native::native_struct! {$(
                $(#[$meta])*
                pub struct $name {$(
                    $(#[$field_meta])*
                    $(#[doc = concat!("Needs driver ", $major, ".", $minor, ".")])?
                    $(#[doc(alias = $c_name)])?
                    pub $field: $ty $(where $rule)?,
                )+}
            )+}
        }
        pub use structs::{$($name),+};

        $(register_record!($name { $($field $($c_name)?: $ty [$($major, $minor)?],)+ });)+
    };
}

/// C unions, written like `structs!`.
macro_rules! unions {
    ($(
        $(#[$meta:meta])*
        $name:ident {
            $($field:ident $($c_name:literal)?: $ty:ty $([since $major:literal, $minor:literal])?,)+
        }
    )+) => {$(
        $(#[$meta])*
        ///
        /// Start from `default()`, which is all zeros, and assign to one member. A union literal
        /// would leave the rest uninitialised.
        #[repr(C)]
        #[derive(Clone, Copy)]
        #[allow(missing_docs)]
        pub union $name {$(
            $(#[doc = concat!("Needs driver ", $major, ".", $minor, ".")])?
            $(#[doc(alias = $c_name)])?
            pub $field: $ty,
        )+}

        #[allow(unsafe_code)]
        const _: () = {
            // SAFETY: a union is valid whatever its bytes hold, and reading a member is `unsafe`.
            unsafe impl graphfuse_native::Field for $name {}

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: as for `Field`.
                    unsafe { std::mem::zeroed() }
                }
            }
        };

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }

        register_record!($name { $($field $($c_name)?: $ty [$($major, $minor)?],)+ });
    )+};
}

/// Methods of `Driver`, and the `Table` of their addresses, which it keeps in the field `$table`.
/// `cuMemAlloc v2(..)` is the method `cuMemAlloc`, which calls the symbol `cuMemAlloc_v2`.
macro_rules! entry_points {
    ($table:ident: $(
        $name:ident $($suffix:ident)?
        ($($arg:ident: $ty:ty),*) $(since $major:literal, $minor:literal)?;
    )+) => {
        pub(crate) struct Table {
            $($name: Option<unsafe extern "system" fn($($ty),*) -> $crate::CUresult>,)+
        }

        #[allow(unsafe_code)]
        impl Table {
            /// # Safety
            /// `library` must be the CUDA driver.
            pub(crate) unsafe fn load(library: &'static libloading::Library) -> Self {
                Self {$(
                    // SAFETY: the field has the signature that `cuda.h` gives this symbol.
                    $name: unsafe { $crate::library::symbol(library, symbol_name!($name $($suffix)?)) },
                )+}
            }
        }

        #[allow(unsafe_code, clippy::too_many_arguments)]
        impl $crate::Driver {$(
            #[doc = concat!("Calls `", symbol_name!($name $($suffix)?), "`.")]
            $(#[doc = concat!("Needs driver ", $major, ".", $minor, ".")])?
            ///
            /// # Safety
            /// The handles, pointers and calling thread must be as NVIDIA documents for this call.
            #[inline]
            pub unsafe fn $name(&self, $($arg: $ty),*) -> Result<(), $crate::Error> {
                const ENTRY: &$crate::error::Entry = &$crate::error::Entry {
                    name: stringify!($name),
                    since: since!($($major, $minor)?),
                };
                let Some(function) = self.$table.$name else {
                    return Err($crate::Error::missing(ENTRY, self.version()));
                };
                // SAFETY: the caller vouches for the arguments.
                match unsafe { function($($arg),*) } {
                    $crate::CUDA_SUCCESS => Ok(()),
                    code => Err($crate::Error::call(ENTRY, code, self.texts)),
                }
            }
        )+}

        register! { all => $(
            let since = since!($($major, $minor)?);
            let symbol = symbol_name!($name $($suffix)?);
            all.function(since, symbol, &[$(stringify!($ty)),*]);
            $(all.size::<$ty>(since, stringify!($ty));)*
        )+ }
    };
}

/// The name that the driver exports.
macro_rules! symbol_name {
    ($name:ident $($suffix:ident)?) => {
        concat!(stringify!($name) $(, "_", stringify!($suffix))?)
    };
}
