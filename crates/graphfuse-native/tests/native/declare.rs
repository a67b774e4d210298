//! The declaration macro, used as a crate without `unsafe` would use it.
#![forbid(unsafe_code)]

use std::ffi::c_void;

use graphfuse_native::{Field, NativeStruct, native_struct, pod_field};

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Status(u32);
pod_field!(Status);

native_struct! {
    #[derive(PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    pub struct Dense { pub status: Status, pub r#type: u32, pub scale: f64 }

    #[allow(non_snake_case)]
    pub struct Mixed {
        pub tag: u8,
        pub userData: *mut c_void where non_null,
        pub callback: Option<unsafe extern "C" fn(*mut c_void)>,
        pub nested: [Dense; 2],
        _reserved: [u8; 100],
    }

    #[repr(packed)]
    struct Packed { tag: u8, word: u64 }
}

#[test]
fn fields_of_every_kind_start_as_zero() {
    let mixed = Mixed::default();
    assert!(mixed.userData.is_null() && mixed.callback.is_none());
    assert_eq!(bytemuck::bytes_of(&mixed.nested), [0; 32]);
}

#[test]
fn c_names_and_keywords_get_rust_accessors() {
    assert_eq!((Mixed::USER_DATA, Dense::TYPE), (8, 4));
    assert_eq!(Dense::default().set_type(7).r#type, 7);
}

#[test]
fn padding_is_detected() {
    assert_eq!(
        [Dense::DENSE, Mixed::DENSE, Packed::DENSE],
        [true, false, true]
    );
    assert_eq!((Packed::SIZEOF, Packed::ALIGNOF, Packed::WORD), (9, 1, 1));
}

/// The macros name nothing but their own crate, under whatever path it is reached.
#[no_implicit_prelude]
mod re_exported {
    mod facade {
        pub use ::graphfuse_native as native;
    }

    #[repr(transparent)]
    #[derive(
        ::core::clone::Clone,
        ::core::marker::Copy,
        ::core::fmt::Debug,
        ::bytemuck::Pod,
        ::bytemuck::Zeroable,
    )]
    pub struct Flags(u32);
    facade::native::pod_field!(Flags);

    facade::native::native_struct! {
        pub struct Span { pub flags: Flags, pub start: u64 where non_null }
    }
}

#[test]
fn the_macros_need_no_imports() {
    assert_eq!(re_exported::Span::START, 8);
    assert!(re_exported::Span::default().validate().is_err());
}
