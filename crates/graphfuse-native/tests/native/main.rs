//! The crate's tests. `docs/lwjgl-members.md` names the one that covers each Java member.
#![allow(unsafe_code)]

mod buffer;
mod c_compiler;
mod compile_fail;
mod cursor_model;
mod declare;
mod fields;
mod heap;
mod layout;
mod members_page;
mod stack;
mod views;

use std::fmt::Debug;

use graphfuse_native::{Buffer, Heap, NativeStruct, native_struct};

native_struct! {
    #[derive(PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    struct Params { dst: u64, pitch: usize, value: u32, element_size: u32, width: usize, height: usize }
}

native_struct! {
    #[derive(PartialEq)]
    struct Padded { tag: u8, word: u64, last: u16 }

    #[repr(align(256))]
    struct OverAligned { word: u32 }
}

/// A struct whose fields differ from each other, and from those of any other `n`.
fn params(n: usize) -> Params {
    let base = 10 * n;
    Params {
        dst: base as u64 + 1,
        pitch: base + 2,
        value: base as u32 + 3,
        element_size: base as u32 + 4,
        width: base + 5,
        height: base + 6,
    }
}

/// `params(0)` to `params(capacity - 1)`.
fn numbered(capacity: usize) -> Buffer<Heap<[Params]>> {
    Params::malloc_buffer(capacity).unwrap().fill_with(params)
}

/// The first line of an error, which must be followed by help.
#[track_caller]
fn refusal<T: Debug>(result: Result<T, impl std::error::Error>) -> String {
    let message = result.unwrap_err().to_string();
    message.split_once("\nhelp: ").expect(&message).0.to_owned()
}
