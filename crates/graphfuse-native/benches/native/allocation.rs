//! Allocating structs, then releasing them all.

use std::hint::black_box;
use std::ptr;

use bumpalo::Bump;
use graphfuse_native::{Frame, MemoryStack, NativeStruct};

use crate::{Params, race};

const STRUCTS_PER_CALL: usize = 512;

/// Keeps the allocation from being optimised away, and writes one field.
#[inline]
fn touch(address: *mut Params) {
    // SAFETY: every caller has just allocated the struct.
    unsafe { Params::write_dst(black_box(address), 1) };
}

#[inline]
fn fill_frame<const N: usize>(frame: &Frame) {
    for _ in 0..N {
        touch(frame.malloc::<Params>().unwrap().as_mut_ptr());
    }
}

#[inline(never)]
fn explicit_stack<const N: usize>(stack: &MemoryStack) {
    for _ in 0..STRUCTS_PER_CALL / N {
        stack.push(fill_frame::<N>);
    }
}

#[inline(never)]
fn thread_stack<const N: usize>() {
    for _ in 0..STRUCTS_PER_CALL / N {
        MemoryStack::with_thread(fill_frame::<N>);
    }
}

#[inline(never)]
fn bump<const N: usize>(bump: &mut Bump) {
    for _ in 0..STRUCTS_PER_CALL / N {
        for _ in 0..N {
            touch(
                bump.alloc_layout(std::alloc::Layout::new::<Params>())
                    .cast()
                    .as_ptr(),
            );
        }
        bump.reset();
    }
}

#[inline(never)]
fn malloc_and_free<const N: usize>() {
    let mut blocks = [ptr::null_mut(); N];
    for _ in 0..STRUCTS_PER_CALL / N {
        for block in &mut blocks {
            // SAFETY: `malloc` accepts any size.
            *block = unsafe { libc::malloc(Params::SIZEOF) };
            assert!(!block.is_null());
            touch(block.cast());
        }
        for &block in &blocks {
            // SAFETY: each block is freed once.
            unsafe { libc::free(block) };
        }
    }
}

fn row<const N: usize>() {
    let stack = MemoryStack::default();
    let times = race(
        &mut Bump::with_capacity(MemoryStack::DEFAULT_SIZE),
        [
            &|_| explicit_stack::<N>(&stack),
            &|_| thread_stack::<N>(),
            &bump::<N>,
            &|_| malloc_and_free::<N>(),
        ],
    );
    let [explicit, thread, bump, malloc] = times.map(|ns| ns / STRUCTS_PER_CALL as f64);
    for (name, ours) in [("explicit", explicit), ("thread's", thread)] {
        println!(
            "| {N} | {name} | {ours:.2} | {:.2}× | {:.1}× |",
            bump / ours,
            malloc / ours
        );
    }
}

pub fn report() {
    println!(
        "| structs a frame | stack | ns each | speed against `bumpalo` | against `malloc` + `free` |"
    );
    println!("|--:|---|--:|--:|--:|");
    row::<1>();
    row::<4>();
    row::<64>();
}
