//! Cutting fills and copies into the pieces that the kernels move. This mirrors `kernels/piece.cuh`.

use bytemuck::{Pod, Zeroable};
use graphfuse_plan::{Op, Region};

/// The logarithm of the threads in a block.
pub(super) const BLOCK_SHIFT: u32 = 7;
/// The slots that a thread handles.
pub(super) const UNROLL: u64 = 2;
const BLOCK_SLOTS: u64 = UNROLL << BLOCK_SHIFT;
/// The aligned bytes of the destination that one store writes.
const SLOT: u64 = 16;
/// What the memory writes whole.
const SECTOR: u64 = 32;
/// Large rows are cut at multiples of this, so that a warp writes whole cache lines.
const LINE: u64 = 128;
pub(super) const CLASSES: usize = 14;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Piece {
    dst: u64,
    /// For a fill, its pattern.
    src: u64,
    row: u32,
    rows: u32,
    /// 0 for one row.
    dst_pitch: u32,
    /// 0 for a fill.
    src_pitch: u32,
}

/// The hardest pieces in a launch, which decide its kernel.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Shapes {
    /// Single rows of whole slots.
    #[default]
    Lines,
    /// Any rows of whole slots.
    Tiles,
    Ragged,
}

impl Piece {
    #[inline]
    pub fn bytes(&self) -> u64 {
        u64::from(self.row) * u64::from(self.rows)
    }

    /// All that a single row needs, with the source last.
    #[inline]
    pub fn fields(&self) -> [u64; 4] {
        [self.dst, self.row.into(), self.src_pitch.into(), self.src]
    }

    /// Undoes [`fields`](Self::fields).
    pub fn from_fields([dst, row, src_pitch, src]: [u64; 4]) -> Self {
        let (row, src_pitch) = (row as u32, src_pitch as u32);
        Self {
            dst,
            src,
            row,
            rows: 1,
            dst_pitch: 0,
            src_pitch,
        }
    }

    /// What it does. A fill gets the shortest element that repeats to its pattern.
    pub fn op(&self) -> Option<Op> {
        let side =
            |start, pitch: u32| Region::new(start, self.row.into(), self.rows.into(), pitch.into());
        let dst = side(self.dst, self.dst_pitch)?;
        if self.src_pitch != 0 {
            return Op::copy(dst, side(self.src, self.src_pitch)?);
        }
        let fill = |size: u8| Op::fill(dst, self.src & u64::MAX >> (64 - 8 * size), size);
        let mut fills = [1, 2, 4, 8].into_iter().filter_map(fill);
        fills.find(|op| op.pattern() == Some(self.src))
    }

    #[inline]
    pub fn shapes(&self) -> Shapes {
        let src = if self.src_pitch == 0 {
            0
        } else {
            self.src as u32 | self.src_pitch
        };
        match u64::from(self.dst as u32 | self.row | self.dst_pitch | src) % SLOT {
            0 if self.rows == 1 => Shapes::Lines,
            0 => Shapes::Tiles,
            _ => Shapes::Ragged,
        }
    }
}

/// The logarithm of a class's threads for each piece. They double up to a block, then quadruple.
#[inline]
pub(super) fn threads_shift(class: usize) -> u32 {
    let step = class as u32 + 1;
    step + step.saturating_sub(BLOCK_SHIFT)
}

/// The most slots in a piece of this class.
#[inline]
fn capacity(class: usize) -> u64 {
    UNROLL << threads_shift(class)
}

/// The class for the next piece of work that has `slots` left. Up to a block it holds them all;
/// beyond, it is one that leaves at most a quarter of its threads idle.
#[inline]
fn class_for(slots: u64) -> usize {
    let shift = slots.div_ceil(UNROLL).max(2).next_power_of_two().ilog2();
    if shift <= BLOCK_SHIFT {
        return shift as usize - 1;
    }
    let holding = (BLOCK_SHIFT + (shift - BLOCK_SHIFT).div_ceil(2) - 1) as usize;
    match holding {
        CLASSES.. => CLASSES - 1,
        _ if slots >= capacity(holding) / 4 * 3 => holding,
        _ => holding - 1,
    }
}

/// The slots that the worst-aligned row touches.
#[inline]
fn slots_per_row(dst: u64, row: u64, pitch: u64) -> u64 {
    let grain = 1 << (pitch | SLOT).trailing_zeros();
    ((dst & (grain - 1)) + SLOT - grain + row).div_ceil(SLOT)
}

/// Whether one block does the op as one piece.
pub(super) fn fits_a_block(op: &Op) -> bool {
    let (mut pieces, mut largest) = (0, 0);
    if op.dst().bytes() <= SLOT * BLOCK_SLOTS {
        cut(op, |class, _| (pieces, largest) = (pieces + 1, class));
    }
    pieces == 1 && threads_shift(largest) <= BLOCK_SHIFT
}

/// Gives each piece of `op`, with its class.
#[inline]
pub(super) fn cut(op: &Op, mut emit: impl FnMut(usize, Piece)) {
    let dst = op.dst();
    let slots = slots_per_row(dst.start(), dst.row(), 0);
    if dst.rows() > 1 || slots > BLOCK_SLOTS {
        return cut_large(op, &mut emit);
    }
    let (src, src_pitch) = op.src().map_or((op.pattern().unwrap_or(0), 0), |src| {
        (src.start(), SLOT as u32)
    });
    emit(
        class_for(slots),
        Piece {
            dst: dst.start(),
            src,
            row: dst.row() as u32,
            rows: 1,
            dst_pitch: 0,
            src_pitch,
        },
    );
}

fn cut_large(op: &Op, emit: &mut dyn FnMut(usize, Piece)) {
    let op = op.flattened();
    let (dst, src) = (op.dst(), op.src());
    let piece = |top: u64, left: u64, row: u64, rows: u64| Piece {
        dst: dst.start() + top * dst.pitch() + left,
        src: src.map_or(op.pattern().unwrap_or(0), |src| {
            src.start() + top * src.pitch() + left
        }),
        row: row as u32,
        rows: rows as u32,
        dst_pitch: if rows > 1 { dst.pitch() as u32 } else { 0 },
        src_pitch: src.map_or(0, |src| if rows > 1 { src.pitch() } else { SLOT }) as u32,
    };
    let narrow = dst.pitch().max(src.map_or(0, |src| src.pitch())) <= u32::MAX.into();
    let per_row = slots_per_row(dst.start(), dst.row(), dst.pitch());
    let mut top = 0;
    while top < dst.rows() {
        let left = dst.rows() - top;
        if left > 1 && narrow {
            let class = class_for(per_row * left);
            let rows = left.min(capacity(class) / per_row);
            if rows > 1 {
                emit(class, piece(top, 0, dst.row(), rows));
                top += rows;
                continue;
            }
        }
        cut_row(
            dst.start() + top * dst.pitch(),
            dst.row(),
            |class, offset, bytes| emit(class, piece(top, offset, bytes, 1)),
        );
        top += 1;
    }
}

/// Gives each piece's class, offset and length. A long row sheds its ragged ends, so that the rest
/// takes the kernel's aligned path.
#[inline]
fn cut_row(start: u64, bytes: u64, mut emit: impl FnMut(usize, u64, u64)) {
    let mut done = 0;
    while done < bytes {
        let (at, left) = (start + done, bytes - done);
        let slots = slots_per_row(at, left, 0);
        let take = if slots <= BLOCK_SLOTS {
            left
        } else if at % LINE != 0 {
            LINE - at % LINE
        } else {
            (left - left % SECTOR).min(capacity(class_for(left / SLOT)) * SLOT)
        };
        emit(class_for(slots_per_row(at, take, 0)), done, take);
        done += take;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No GPU is needed to see that the pieces tile their op, and that each has threads enough.
    #[test]
    fn pieces_tile_their_op_and_fit_their_class() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut size = |bits: u32| {
            let bits = rng.u32(..=bits);
            rng.u64(1..=1 << bits)
        };
        for _ in 0..20_000 {
            let (row, rows) = (size(33), size(12));
            let rows = if row > 1 << 24 { rows % 3 + 1 } else { rows };
            let dst = Region::new(size(40), row, rows, row + size(33)).unwrap();
            let src = Region::new(size(40), row, rows, row + size(20) - 1).unwrap();
            let (mut top, mut left) = (0, 0);
            cut(&Op::copy(dst, src).unwrap(), |class, piece| {
                assert_eq!(piece.dst, dst.start() + top * dst.pitch() + left);
                assert_eq!(piece.src, src.start() + top * src.pitch() + left);
                assert_eq!(piece.op().unwrap().src().unwrap().bytes(), piece.bytes());
                let per_row = slots_per_row(piece.dst, piece.row.into(), piece.dst_pitch.into());
                assert!(per_row * u64::from(piece.rows) <= capacity(class));
                for start in
                    (0..piece.rows.min(16).into()).map(|r: u64| piece.dst + r * dst.pitch())
                {
                    assert!((start + u64::from(piece.row)).div_ceil(16) - start / 16 <= per_row);
                }
                if piece.rows > 1 {
                    assert_eq!(
                        [piece.row, piece.dst_pitch, piece.src_pitch].map(u64::from),
                        [row, dst.pitch(), src.pitch()]
                    );
                }
                left += u64::from(piece.row);
                if left == row {
                    (top, left) = (top + u64::from(piece.rows), 0);
                }
            });
            assert_eq!((top, left), (rows, 0));
        }
    }
}
