//! The fills and copies that a launch of one of our batch kernels does, from its argument.
#![allow(unsafe_code)]

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use graphfuse_plan::Op;

use super::Context;
use super::kernels::BatchKernel;
use super::packing::{self, Field};
use super::pieces::{CLASSES, Piece};
use super::program::{INLINE_PIECES, WIDE_PIECES};
use super::wave::Run;

/// A larger table is not worth fetching for a report.
const MOST_PIECES: u64 = 1 << 20;

/// The part of an argument that is yet to be read.
struct Argument(*const u8);

impl Argument {
    /// # Safety
    /// A `T` must come next.
    unsafe fn next<T: Pod>(&mut self) -> T {
        let at = self.0.cast::<T>();
        self.0 = self.0.wrapping_add(size_of::<T>());
        // SAFETY: passed on to the caller.
        unsafe { at.read_unaligned() }
    }
}

/// The first piece that the runs name, and their number.
fn span(runs: [Run; CLASSES]) -> (u64, u64) {
    let used = runs.iter().filter(|run| run.first_piece < run.end_piece);
    let first = used.clone().map(|run| run.first_piece).min().unwrap_or(0);
    let end = used.map(|run| run.end_piece).max().unwrap_or(0);
    (first.into(), (end - first).into())
}

impl Context {
    /// An op for each piece, in an order that the launch may run them in.
    ///
    /// # Safety
    /// `argument` must point at a whole argument of this kernel.
    pub(crate) unsafe fn read_back(
        &self,
        which: BatchKernel,
        argument: *const u8,
    ) -> Option<Vec<Op>> {
        let mut argument = Argument(argument);
        // SAFETY: passed on to the caller. These are the structs of `kernels/batch.cu`.
        let pieces: Vec<Piece> = unsafe {
            match which {
                BatchKernel::Pair => argument.next::<[Piece; 2]>().into(),
                BatchKernel::Few(_) | BatchKernel::Wide(_) => {
                    let is_wide = matches!(which, BatchKernel::Wide(_));
                    let room = if is_wide { WIDE_PIECES } else { INLINE_PIECES };
                    let count = span(argument.next()).1 as usize;
                    (0..count.min(room)).map(|_| argument.next()).collect()
                }
                BatchKernel::Many(_) | BatchKernel::Serial => {
                    let ([table, _], (first, count)): ([u64; 2], _) =
                        (argument.next(), span(argument.next()));
                    self.fetch(table + first * size_of::<Piece>() as u64, count, 1)?
                }
                BatchKernel::Steps => {
                    let [table, steps]: [u64; 2] = argument.next();
                    self.fetch(
                        table,
                        steps.checked_sub(table)? / size_of::<Piece>() as u64,
                        1,
                    )?
                }
                BatchKernel::Packed(words) => {
                    let (table, fields, _): (u64, [Field; 4], u64) =
                        (argument.next(), argument.next(), argument.next());
                    let records: Vec<u32> = self.fetch(table, span(argument.next()).1, words)?;
                    records
                        .chunks(words)
                        .map(|it| packing::unpack(it, fields))
                        .collect()
                }
            }
        };
        pieces
            .iter()
            .filter(|it| it.bytes() > 0)
            .map(Piece::op)
            .collect()
    }

    fn fetch<T: Pod + Zeroable>(&self, table: u64, pieces: u64, each: usize) -> Option<Vec<T>> {
        let mut records =
            (pieces <= MOST_PIECES).then(|| vec![T::zeroed(); pieces as usize * each])?;
        self.read(table, cast_slice_mut(&mut records)).ok()?;
        Some(records)
    }
}
