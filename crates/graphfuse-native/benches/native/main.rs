//! Native structs against a plain `#[repr(C)]` slice, `bumpalo` and `malloc`.
//!
//! Run it with `cargo bench -p graphfuse-native`. It prints Markdown tables.
#![allow(unsafe_code)]

mod access;
mod allocation;

use std::time::Instant;

graphfuse_native::native_struct! {
    #[derive(bytemuck::Pod, bytemuck::Zeroable)]
    struct Params { dst: u64, pitch: usize, value: u32, element_size: u32, width: usize, height: usize }
}

const ROUNDS: usize = 3000;
const CALLS_PER_SAMPLE: usize = 32;

/// Nanoseconds per call of each contender. They take turns, so a busy spell slows them all, and
/// each is judged by its quickest sample.
fn race<S, const N: usize>(state: &mut S, contenders: [&dyn Fn(&mut S); N]) -> [f64; N] {
    let mut best = [f64::INFINITY; N];
    for _ in 0..ROUNDS {
        for (contender, best) in contenders.iter().zip(&mut best) {
            let start = Instant::now();
            for _ in 0..CALLS_PER_SAMPLE {
                contender(state);
            }
            *best = best.min(start.elapsed().as_nanos() as f64 / CALLS_PER_SAMPLE as f64);
        }
    }
    best
}

fn main() {
    access::report();
    println!();
    allocation::report();
}
