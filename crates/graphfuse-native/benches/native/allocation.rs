//! Allocating structs, then releasing them all.

use std::alloc::Layout;
use std::hint::black_box;
use std::ptr;

use bumpalo::Bump;
use graphfuse_native::{MemoryStack, NativeStruct};

use crate::Params;
use crate::race::{PLACES, placed, race};

const STRUCTS_PER_CALL: usize = 512;

struct Allocators {
    stack: MemoryStack,
    bump: Bump,
}

/// Makes the compiler assume that `address`, and any other memory, is read and written here.
/// `black_box` does so through a store and a load, which take as long as an allocation.
#[inline]
fn escape<T>(address: *const T) {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", in(reg) address.expose_provenance(), options(nostack, preserves_flags))
    };
}

/// Writes one field, and keeps the allocation from being optimised away.
#[inline]
fn touch(address: *mut Params) {
    // SAFETY: every caller has just allocated the struct.
    unsafe { Params::write_dst(address, 1) };
    escape(address);
}

/// Loops that allocate `N` structs and release them, over and over: on an explicit stack, on the
/// thread's, from `bumpalo` and from `malloc`.
fn contenders<const N: usize>() -> [[fn(&mut Allocators); PLACES]; 4] {
    [
        placed!(|all| for _ in 0..black_box(STRUCTS_PER_CALL / N) {
            // Otherwise the compiler sees that every frame is the same, and works it out once.
            escape(all);
            all.stack.push(|frame| {
                for _ in 0..N {
                    touch(frame.malloc::<Params>().unwrap().as_mut_ptr());
                }
            });
        }),
        placed!(|_| for _ in 0..black_box(STRUCTS_PER_CALL / N) {
            MemoryStack::with_thread(|frame| {
                for _ in 0..N {
                    touch(frame.malloc::<Params>().unwrap().as_mut_ptr());
                }
            });
        }),
        placed!(|all| for _ in 0..black_box(STRUCTS_PER_CALL / N) {
            escape(all);
            for _ in 0..N {
                let block = all.bump.alloc_layout(Layout::new::<Params>());
                touch(block.cast().as_ptr());
            }
            all.bump.reset();
        }),
        placed!(|_| {
            let mut blocks = [ptr::null_mut(); N];
            for _ in 0..black_box(STRUCTS_PER_CALL / N) {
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
        }),
    ]
}

fn row<const N: usize>() {
    let mut all = Allocators {
        stack: MemoryStack::default(),
        bump: Bump::with_capacity(MemoryStack::DEFAULT_SIZE),
    };
    let loops = contenders::<N>();
    let times = race(|contender, place| black_box(loops[contender][place])(&mut all));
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
