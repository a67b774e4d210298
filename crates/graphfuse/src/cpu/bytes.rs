//! Filling and copying host memory, with threads where there is enough of it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::{self, with_exposed_provenance_mut};
use std::sync::OnceLock;

use graphfuse_plan::{Op, Waves};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// Below this many bytes, waking threads costs more than they save.
const PARALLEL_FROM: u64 = 4 << 20;
const SMALLEST_SHARE: u64 = 512 << 10;

/// Runs `ops` with the effect of running them in order.
///
/// # Safety
/// Every byte that they touch must be live, initialised host memory that nothing else uses
/// meanwhile. No copy may overlap itself, and `waves` must be those of `ops`.
pub(crate) unsafe fn run(ops: &[Op], waves: &Waves) {
    for wave in waves.iter() {
        let op = |&index: &u32| ops[index as usize].flattened();
        let bytes = wave
            .iter()
            .map(|&index| ops[index as usize].dst().bytes())
            .sum();
        // SAFETY: passed on to the caller. A wave's ops are independent.
        unsafe {
            match threads_for(bytes) {
                Some((pool, share)) => {
                    pool.install(|| wave.par_iter().map(op).for_each(|op| spread(&op, share)))
                }
                None => wave.iter().map(op).for_each(|op| run_here(&op)),
            }
        }
    }
}

/// # Safety
/// As for [`run`].
pub(crate) unsafe fn run_one(op: &Op) {
    let op = op.flattened();
    // SAFETY: passed on to the caller.
    unsafe {
        match threads_for(op.dst().bytes()) {
            Some((pool, share)) => pool.install(|| spread(&op, share)),
            None => run_here(&op),
        }
    }
}

/// Runs one op on the calling thread.
///
/// # Safety
/// As for [`run`].
#[inline]
pub(crate) unsafe fn run_here(op: &Op) {
    // SAFETY: passed on to the caller.
    unsafe { part(op, 0..op.dst().rows(), 0..op.dst().row()) }
}

/// The threads for this much work, and the most bytes that one should take at a time.
fn threads_for(bytes: u64) -> Option<(&'static ThreadPool, u64)> {
    static POOL: OnceLock<Option<(ThreadPool, u32)>> = OnceLock::new();
    // A rayon worker that waits for us takes other jobs meanwhile, which may want the memory that
    // it has locked.
    if bytes < PARALLEL_FROM || rayon::current_thread_index().is_some() {
        return None;
    }
    let start = || {
        ThreadPoolBuilder::new()
            .thread_name(|index| format!("graphfuse-{index}"))
            .build()
            .ok()
    };
    let (pool, process) = POOL
        .get_or_init(|| Some((start()?, std::process::id())))
        .as_ref()?;
    let threads = pool.current_num_threads() as u64;
    // A forked child has the pool but not its threads.
    (threads > 1 && *process == std::process::id())
        .then(|| (pool, (bytes / threads / 2).max(SMALLEST_SHARE)))
}

/// # Safety
/// As for [`run`].
unsafe fn spread(op: &Op, share: u64) {
    let (row, rows) = (op.dst().row(), op.dst().rows());
    if row * rows <= share {
        // SAFETY: passed on to the caller.
        return unsafe { run_here(op) };
    }
    let (band, stretch) = ((share / row).max(1), share.next_multiple_of(4096));
    let per_band = row.div_ceil(stretch);
    (0..rows.div_ceil(band) * per_band)
        .into_par_iter()
        .for_each(|tile| {
            let (top, left) = (tile / per_band * band, tile % per_band * stretch);
            // SAFETY: passed on to the caller. The tiles are apart.
            unsafe { part(op, top..rows.min(top + band), left..row.min(left + stretch)) };
        });
}

/// # Safety
/// As for [`run`]. The ranges must lie in the op, and `columns` start at a multiple of 8.
#[inline]
unsafe fn part(op: &Op, rows: Range<u64>, columns: Range<u64>) {
    let len = (columns.end - columns.start) as usize;
    let at = |side: graphfuse_plan::Region, row: u64| {
        with_exposed_provenance_mut::<u8>(
            (side.start() + row * side.pitch() + columns.start) as usize,
        )
    };
    let (dst, pattern) = (op.dst(), op.pattern().unwrap_or(0));
    // SAFETY: passed on to the caller.
    unsafe {
        match op.src() {
            Some(src) => {
                rows.for_each(|row| ptr::copy_nonoverlapping(at(src, row), at(dst, row), len))
            }
            None if pattern == pattern.rotate_left(8) => {
                rows.for_each(|row| at(dst, row).write_bytes(pattern as u8, len))
            }
            None => rows
                .for_each(|row| repeat(std::slice::from_raw_parts_mut(at(dst, row), len), pattern)),
        }
    }
}

#[inline]
fn repeat(row: &mut [u8], pattern: u64) {
    // Past this, `memcpy` from the row's own start beats stores of the baseline vector width.
    const SEED: usize = 256;
    const STRIDE: usize = 16 << 10;
    let line: [u8; 32] = bytemuck::cast([pattern.to_le(); 4]);
    let mut done = if row.len() > 4 * SEED {
        SEED
    } else {
        row.len()
    };
    let (lines, rest) = row[..done].as_chunks_mut();
    lines.fill(line);
    if !rest.is_empty() {
        rest.copy_from_slice(&line[..rest.len()]);
    }
    while done < row.len() {
        let step = done.min(STRIDE).min(row.len() - done);
        row.copy_within(..step, done);
        done += step;
    }
}
