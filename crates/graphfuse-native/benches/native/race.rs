//! Timing loops of a few instructions, so that neither other processes nor luck decides.

use std::time::Instant;

const ROUNDS: usize = 1500;
const CALLS_PER_SAMPLE: usize = 32;

/// Four copies of a closure, whose code starts at each 16-byte step of a cache line.
///
/// Where a short loop falls in a line changes its time by up to a third, which is far more than
/// the differences that are looked for here.
macro_rules! placed {
    (|$($arg:pat_param),*| $body:expr) => {[
        |$($arg),*| { $crate::race::start_at::<0>(); $body },
        |$($arg),*| { $crate::race::start_at::<16>(); $body },
        |$($arg),*| { $crate::race::start_at::<32>(); $body },
        |$($arg),*| { $crate::race::start_at::<48>(); $body },
    ]};
}
pub(crate) use placed;

/// How many copies [`placed!`] makes.
pub const PLACES: usize = 4;

/// Makes the code that follows start `OFFSET` bytes into a cache line.
#[inline(always)]
pub fn start_at<const OFFSET: usize>() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it only jumps over its own filler.
    unsafe {
        std::arch::asm!(
            "jmp 2f", ".p2align 6", ".skip {}", "2:", const OFFSET,
            options(nomem, nostack, preserves_flags),
        );
    }
}

/// Nanoseconds per call of `run(contender, place)`, for each of `N` contenders. They take turns, so
/// a busy spell slows them all, and each is judged by its quickest sample at any place.
pub fn race<const N: usize>(mut run: impl FnMut(usize, usize)) -> [f64; N] {
    let mut best = [f64::INFINITY; N];
    for round in 0..ROUNDS * PLACES {
        for (contender, best) in best.iter_mut().enumerate() {
            let start = Instant::now();
            for _ in 0..CALLS_PER_SAMPLE {
                run(contender, round % PLACES);
            }
            *best = best.min(start.elapsed().as_nanos() as f64 / CALLS_PER_SAMPLE as f64);
        }
    }
    best
}
