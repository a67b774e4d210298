//! Filling and copying host memory, with threads where there is enough of it.
#![allow(unsafe_code)]

use std::ptr::{self, with_exposed_provenance_mut};
use std::sync::{OnceLock, atomic};

use graphfuse_plan::{Op, Region, Source, Waves};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::Result;
use crate::interrupt::Interrupt;

/// Below this many bytes, waking threads costs more than they save.
const PARALLEL_FROM: u64 = 4 << 20;
const SMALLEST_SHARE: u64 = 512 << 10;

/// About this many bytes are written between two chances to interrupt. A row counts as a cache line more.
const STRETCH: u64 = 256 << 20;

/// Runs `ops` with the effect of running them in order. If it is interrupted, some have not run.
///
/// # Safety
/// Every byte that they touch must be live, initialised host memory that nothing else uses
/// meanwhile. No copy may overlap itself, and `waves` must be those of `ops`.
pub(crate) unsafe fn run(ops: &[Op], waves: &Waves, progress: &mut Progress) -> Result<()> {
    let op = |&index: &u32| ops[index as usize].flattened();
    for mut rest in waves.iter() {
        while let [first, later @ ..] = rest {
            if weight(&op(first)) > STRETCH {
                let (count, tile) = tiles(op(first), STRETCH / (1 + 64 / op(first).dst().row()));
                for tile in (0..count).map(tile) {
                    progress.before(weight(&tile))?;
                    // SAFETY: a tile touches only bytes of its op, for which the caller vouches.
                    unsafe { run_one(&tile) };
                }
                rest = later;
                continue;
            }
            let (mut len, mut total, mut bytes) = (0, 0, 0);
            while let Some(next) = rest
                .get(len)
                .map(op)
                .filter(|it| total + weight(it) <= STRETCH)
            {
                (len, total, bytes) = (len + 1, total + weight(&next), bytes + next.dst().bytes());
            }
            let stretch;
            (stretch, rest) = rest.split_at(len);
            progress.before(total)?;
            // SAFETY: the caller vouches for the bytes, and no op of a wave writes what another touches.
            unsafe {
                match threads_for(bytes) {
                    Some((pool, share)) => pool
                        .install(|| stretch.par_iter().map(op).for_each(|op| spread(&op, share))),
                    None => stretch.iter().map(op).for_each(|op| run_here(&op)),
                }
            }
        }
        // For a thread or a process that watches the bytes behind a fence.
        atomic::fence(atomic::Ordering::Release);
    }
    Ok(())
}

#[inline]
fn weight(op: &Op) -> u64 {
    op.dst().bytes() + 64 * op.dst().rows()
}

/// How far one call's work has come since it could last be interrupted.
#[derive(Default)]
pub(crate) struct Progress(u64, Interrupt);

impl Progress {
    #[inline]
    fn before(&mut self, weight: u64) -> Result<()> {
        self.0 += weight;
        if self.0 < STRETCH / 16 {
            return Ok(());
        }
        self.0 = 0;
        self.1.check()
    }
}

/// # Safety
/// As for [`run`].
pub(crate) unsafe fn run_one(op: &Op) {
    let op = op.flattened();
    // SAFETY: flattening keeps the op's bytes, for which the caller vouches.
    unsafe {
        match threads_for(op.dst().bytes()) {
            Some((pool, share)) => pool.install(|| spread(&op, share)),
            None => run_here(&op),
        }
    }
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
    if op.dst().bytes() <= share {
        // SAFETY: the caller vouches for the op's bytes.
        return unsafe { run_here(op) };
    }
    let (count, tile) = tiles(*op, share);
    // SAFETY: the tiles lie in the op, for which the caller vouches, and apart from one another.
    (0..count)
        .into_par_iter()
        .for_each(|at| unsafe { run_here(&tile(at)) });
}

/// Cuts `op` into tiles of about `most` bytes. Gives their number, and each by its index.
fn tiles(op: Op, most: u64) -> (u64, impl Fn(u64) -> Op + Sync) {
    let (row, rows) = (op.dst().row(), op.dst().rows());
    let (band, width) = ((most / row).max(1), most.next_multiple_of(4096));
    let per_band = row.div_ceil(width);
    let tile = move |at: u64| {
        let (top, left) = (at / per_band * band, at % per_band * width);
        let part = |side: Region| {
            let start = side.start() + top * side.pitch() + left;
            Region::new(
                start,
                width.min(row - left),
                band.min(rows - top),
                side.pitch(),
            )
        };
        let tile = part(op.dst()).and_then(|dst| match op.source() {
            Source::Memory(src) => Op::copy(dst, part(src)?),
            Source::Value {
                value,
                element_size,
            } => Op::fill(dst, value, element_size),
        });
        tile.expect("a tile lies in its op, at a multiple of its element")
    };
    (rows.div_ceil(band) * per_band, tile)
}

/// Runs one op on the calling thread.
///
/// # Safety
/// As for [`run`].
#[inline]
pub(crate) unsafe fn run_here(op: &Op) {
    let (rows, len) = (0..op.dst().rows(), op.dst().row() as usize);
    let at = |side: Region, row: u64| {
        with_exposed_provenance_mut::<u8>((side.start() + row * side.pitch()) as usize)
    };
    let (dst, pattern) = (op.dst(), op.pattern().unwrap_or(0));
    // SAFETY: each row lies in a side of the op, which the caller promises to be live, ours alone
    // and apart from the other.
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
