//! One or two small entries with unaligned ends, for `graphfuse_pair` of `kernels/batch.cu`.
//!
//! Their time is all latency, so they are not cut into pieces, and are moved a byte at a time.

use bytemuck::{Pod, Zeroable};
use graphfuse_plan::Op;

use super::pieces::{Piece, Shapes};

pub(super) const THREADS: u32 = 256;
const BLOCK_BYTES: u64 = 4 * THREADS as u64;
/// Past this, wide stores win back the time that they take to begin.
const MOST_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Pair {
    entries: [Piece; 2],
    /// Where the blocks of each entry end.
    ends: [u32; 2],
    unused: u64,
}

impl Pair {
    /// `None` unless `ops` are such entries.
    pub fn new(ops: &[Op]) -> Option<Self> {
        let (mut pair, mut blocks) = (Self::zeroed(), 0);
        let entries = pair.entries.get_mut(..ops.len())?;
        for ((entry, end), op) in entries.iter_mut().zip(&mut pair.ends).zip(ops) {
            *entry = Piece::whole(op).filter(|it| it.bytes() <= MOST_BYTES)?;
            blocks += entry.bytes().div_ceil(BLOCK_BYTES) as u32;
            *end = blocks;
        }
        let is_ragged = entries.iter().any(|it| it.shapes() == Shapes::Ragged);
        pair.ends[1] = blocks;
        is_ragged.then_some(pair)
    }

    pub fn blocks(&self) -> u32 {
        self.ends[1]
    }
}
