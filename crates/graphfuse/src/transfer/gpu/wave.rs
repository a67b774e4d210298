//! Laying out independent pieces for one launch. This mirrors `kernels/batch.cu`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use graphfuse_plan::{Op, Region, Source};

use super::pieces::{BLOCK_SHIFT, CLASSES, Piece, Shapes, UNROLL, cut, threads_shift};

/// Fewer evenly spaced entries than this are not worth the slower addressing of a tile.
const SHORTEST_SERIES: usize = 8;
/// Longer rows cost so little table that they are better off on their own.
const LONGEST_SERIES_ROW: u64 = 64 << 10;

/// A table of this many pieces competes with the work for the cache.
pub(super) const LARGE_TABLE: usize = 1 << 14;

/// No cache holds this many bytes.
const STREAMING_FROM: u64 = 192 << 20;

/// The pieces of one class.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Run {
    first_block: u32,
    pub first_piece: u32,
    pub end_piece: u32,
    /// The logarithm of a piece's threads, and flags.
    style: u32,
}

const ONE_SLOT: u32 = 256;
const STREAMING: u32 = 512;

/// What one launch does.
#[derive(Default)]
pub(super) struct Wave {
    /// The largest class first. Classes without pieces are left out.
    pub runs: [Run; CLASSES],
    pub blocks: u32,
    /// Its places in the table.
    pub pieces: Range<usize>,
    pub shapes: Shapes,
}

impl Wave {
    /// Appends the pieces of the independent ops at `indices` to `table`, sorted by class.
    ///
    /// `None` if the grid or the table would pass 2³¹.
    pub fn append(table: &mut Vec<Piece>, ops: &[Op], indices: &[u32]) -> Option<Self> {
        let wave = Self::lay_out(table, ops, indices, SHORTEST_SERIES)?;
        // A few chance series would cost a large wave of single rows its faster kernel.
        let in_vain = wave.shapes == Shapes::Tiles
            && wave.pieces.len() >= LARGE_TABLE.max(indices.len() / 2)
            && (indices.iter()).all(|&index| ops[index as usize].dst().rows() == 1);
        if !in_vain {
            return Some(wave);
        }
        table.truncate(wave.pieces.start);
        Self::lay_out(table, ops, indices, usize::MAX)
    }

    fn lay_out(
        table: &mut Vec<Piece>,
        ops: &[Op],
        indices: &[u32],
        shortest_series: usize,
    ) -> Option<Self> {
        let (first, mut wave) = (table.len(), Self::default());
        let (mut classes, mut counts) = (Vec::with_capacity(indices.len()), [0u64; CLASSES]);
        let mut bytes = 0;
        table.reserve(indices.len());
        joined(ops, indices, shortest_series, |op| {
            cut(op, |class, piece| {
                counts[class] += 1;
                bytes += piece.bytes();
                wave.shapes = wave.shapes.max(piece.shapes());
                classes.push(class as u8);
                table.push(piece);
            });
        });
        wave.pieces = first..i32::try_from(table.len()).ok()? as usize;

        // Work that would leave most of the GPU idle gets a thread for each slot.
        let threads: u64 = (0..CLASSES)
            .map(|class| counts[class] << threads_shift(class))
            .sum();
        let few_blocks = if wave.shapes == Shapes::Ragged {
            512
        } else {
            128
        };
        let (flags, more_threads) = match threads <= few_blocks << BLOCK_SHIFT {
            true => (ONE_SLOT, UNROLL.ilog2()),
            false => (
                if bytes >= STREAMING_FROM {
                    STREAMING
                } else {
                    0
                },
                0,
            ),
        };
        let (mut next, mut end) = ([0; CLASSES], first as u32);
        let used = (0..CLASSES).filter(|&class| counts[class] > 0);
        for (class, run) in used.clone().zip(wave.runs[..used.count()].iter_mut().rev()) {
            let (first_piece, threads_shift) = (end, threads_shift(class) + more_threads);
            (next[class], end) = (end as usize, end + counts[class] as u32);
            *run = Run {
                first_block: wave.blocks,
                first_piece,
                end_piece: end,
                style: threads_shift | flags,
            };
            let blocks = (counts[class] << threads_shift).div_ceil(1 << BLOCK_SHIFT);
            wave.blocks = i32::try_from(u64::from(wave.blocks) + blocks).ok()? as u32;
        }
        if !classes.is_sorted() {
            let unsorted = table[first..].to_vec();
            for (piece, class) in unsorted.into_iter().zip(classes) {
                table[next[usize::from(class)]] = piece;
                next[usize::from(class)] += 1;
            }
        }
        Some(wave)
    }

    /// Pieces that one block runs in turn.
    pub fn serial(pieces: Range<usize>) -> Option<Self> {
        let mut runs = [Run::default(); CLASSES];
        (runs[0].first_piece, runs[0].end_piece) =
            (pieces.start as u32, i32::try_from(pieces.end).ok()? as u32);
        Some(Self {
            runs,
            blocks: 1,
            pieces,
            shapes: Shapes::Ragged,
        })
    }

    /// Whether it is ragged, and so small that fetching the long code for that would cost half a microsecond.
    pub fn is_short(&self) -> bool {
        self.shapes == Shapes::Ragged
            && self.pieces.len() <= 8
            && self.blocks <= 264
            && self.runs[0].style & ONE_SLOT != 0
    }

    /// Its runs, over a table that holds only its own pieces.
    pub fn runs_alone(&self) -> [Run; CLASSES] {
        let own = |index: u32| index.saturating_sub(self.pieces.start as u32);
        self.runs.map(|run| Run {
            first_piece: own(run.first_piece),
            end_piece: own(run.end_piece),
            ..run
        })
    }
}

/// Gives the ops, with each evenly spaced series of like rows as one 2D op. Such a series, as of
/// one slot in each of many records, then needs next to no table.
#[inline]
fn joined(ops: &[Op], mut indices: &[u32], shortest: usize, mut emit: impl FnMut(&Op)) {
    while let [first, rest @ ..] = indices {
        let first = &ops[*first as usize];
        let steps = rest
            .first()
            .filter(|_| first.dst().row() <= LONGEST_SERIES_ROW)
            .and_then(|&second| step(first, &ops[second as usize]));
        let follows = |pair: &&[u32]| step(&ops[pair[0] as usize], &ops[pair[1] as usize]) == steps;
        let count = if steps.is_some() {
            1 + indices.windows(2).take_while(follows).count()
        } else {
            1
        };
        match steps
            .filter(|_| count >= shortest)
            .and_then(|steps| series(first, count as u64, steps))
        {
            Some(series) => {
                emit(&series);
                indices = &indices[count..];
            }
            None => {
                // The last may yet start a series of another spacing.
                let alone;
                (alone, indices) = indices.split_at((count - 1).max(1));
                alone.iter().for_each(|&index| emit(&ops[index as usize]));
            }
        }
    }
}

/// How far each side of `b` lies past that of `a`, if they are single rows that differ in no other way.
#[inline]
fn step(a: &Op, b: &Op) -> Option<[u64; 2]> {
    if (a.dst().rows(), b.dst().rows(), a.dst().row()) != (1, 1, b.dst().row()) {
        return None;
    }
    let src = match (a.source(), b.source()) {
        (Source::Memory(a), Source::Memory(b)) => b.start().checked_sub(a.start())?,
        (a, b) => (a == b).then_some(0)?,
    };
    Some([b.dst().start().checked_sub(a.dst().start())?, src])
}

fn series(first: &Op, count: u64, [dst_step, src_step]: [u64; 2]) -> Option<Op> {
    let repeated = |side: Region, step| Region::new(side.start(), side.row(), count, step);
    match first.source() {
        Source::Value {
            value,
            element_size,
        } => Op::fill(repeated(first.dst(), dst_step)?, value, element_size),
        // A gap may lie between two allocations, where the kernel's aligned loads must not reach.
        Source::Memory(src)
            if src_step > src.row() && (src.start() | src.row() | src_step) % 16 != 0 =>
        {
            None
        }
        Source::Memory(src) => Op::copy(repeated(first.dst(), dst_step)?, repeated(src, src_step)?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each row's address, length, and source or pattern.
    fn rows(op: &Op) -> impl Iterator<Item = [u64; 3]> + use<> {
        let (op, dst) = (*op, op.dst());
        let from = move |row| {
            op.src().map_or_else(
                || op.pattern().unwrap(),
                |src| src.start() + row * src.pitch(),
            )
        };
        (0..dst.rows()).map(move |row| [dst.start() + row * dst.pitch(), dst.row(), from(row)])
    }

    #[test]
    fn joining_keeps_every_row() {
        let (mut rng, mut ops) = (fastrand::Rng::with_seed(1), Vec::new());
        let (mut dst, mut src) = (0, 1 << 40);
        for _ in 0..3000 {
            let (row, dst_step, src_step, value) =
                (rng.u64(1..3), rng.u64(2..4), rng.u64(0..4), rng.u64(0..4));
            for _ in 0..rng.u8(1..16) {
                (dst, src) = (dst + dst_step, src + src_step);
                let (dst, src) = (
                    Region::linear(dst, row).unwrap(),
                    Region::linear(src, row).unwrap(),
                );
                ops.extend(if value < 2 {
                    Op::fill(dst, value, 1)
                } else {
                    Op::copy(dst, src)
                });
            }
        }
        let mut after = Vec::new();
        joined(
            &ops,
            &Vec::from_iter(0..ops.len() as u32),
            SHORTEST_SERIES,
            |op| after.push(*op),
        );
        assert!(after.iter().flat_map(rows).eq(ops.iter().flat_map(rows)));
        assert!(after.len() < ops.len() * 2 / 3);
    }

    #[test]
    fn a_large_wave_joins_its_series_only_if_that_halves_its_table() {
        for (series, shapes) in [(100, Shapes::Lines), (30_000, Shapes::Tiles)] {
            // The first entries are evenly spaced, and the rest are not.
            let start = |at: u64| 256 * at + if at < series { 0 } else { at % 2 * 64 };
            let fill = |at| Op::fill(Region::linear(start(at), 128)?, 0, 4);
            let ops = Vec::from_iter((0..50_000).filter_map(fill));
            let (mut table, indices) = (Vec::new(), Vec::from_iter(0..50_000));
            let wave = Wave::append(&mut table, &ops, &indices).unwrap();
            assert!(wave.shapes == shapes && wave.pieces == (0..table.len()));
            assert_eq!(table.iter().map(Piece::bytes).sum::<u64>(), 50_000 * 128);
        }
    }
}
