//! Cutting fills and copies into the pieces that the kernels move. This mirrors `kernels/piece.cuh`.

use bytemuck::{Pod, Zeroable};
use graphfuse_plan::Op;

pub(super) struct Tune {
    pub shift: u32,
    pub unroll: u64,
    pub inline: usize,
    pub plain: u32,
}
pub(super) fn tune() -> &'static Tune {
    static TUNE: std::sync::OnceLock<Tune> = std::sync::OnceLock::new();
    let get = |name, default: u32| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    TUNE.get_or_init(|| Tune {
        shift: get("GF_SHIFT", 8),
        unroll: get("GF_UNROLL", 4).into(),
        inline: get("GF_INLINE", 16) as usize,
        plain: get("GF_PLAIN", 1),
    })
}

/// The aligned bytes of the destination that one store writes.
const SLOT: u64 = 16;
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

/// Where each class of independent pieces starts, in the grid and in the table.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Wave {
    first_block: [u32; CLASSES + 1],
    first_piece: [u32; CLASSES + 1],
}

/// The logarithm of a class's threads for each piece. They double up to a block, then quadruple.
#[inline]
fn threads_shift(class: usize) -> u32 {
    let step = class as u32 + 1;
    step + step.saturating_sub(tune().shift)
}

/// The most slots in a piece of this class.
#[inline]
fn capacity(class: usize) -> u64 {
    tune().unroll << threads_shift(class)
}

/// The class for the next piece of work that has `slots` left. Up to a block it holds them all;
/// beyond, it is one that leaves at most a quarter of its threads idle.
#[inline]
fn class_for(slots: u64) -> usize {
    let shift = slots
        .div_ceil(tune().unroll)
        .max(2)
        .next_power_of_two()
        .ilog2();
    if shift <= tune().shift {
        return shift as usize - 1;
    }
    let holding = (tune().shift + (shift - tune().shift).div_ceil(2) - 1) as usize;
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
    if op.dst().bytes() <= SLOT * capacity(tune().shift as usize - 1) {
        cut(op, |class, _| (pieces, largest) = (pieces + 1, class));
    }
    pieces == 1 && threads_shift(largest) <= tune().shift
}

/// Gives each piece of `op`, with its class.
#[inline]
pub(super) fn cut(op: &Op, mut emit: impl FnMut(usize, Piece)) {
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
        let take = if slots <= capacity(tune().shift as usize - 1) {
            left
        } else if at % LINE != 0 {
            LINE - at % LINE
        } else {
            (left - left % SLOT).min(capacity(class_for(left / SLOT)) * SLOT)
        };
        emit(class_for(slots_per_row(at, take, 0)), done, take);
        done += take;
    }
}

impl Wave {
    /// Appends the pieces of independent ops to `table`, sorted by class.
    ///
    /// `None` if the grid or the table would pass 2³¹.
    pub fn append<'a>(
        table: &mut Vec<Piece>,
        ops: impl Iterator<Item = &'a Op> + Clone,
    ) -> Option<Self> {
        let mut counts = [0u64; CLASSES];
        ops.clone()
            .for_each(|op| cut(op, |class, _| counts[class] += 1));
        let mut wave = Self::default();
        let (mut blocks, mut pieces) = (0, table.len() as u64);
        for class in 0..=CLASSES {
            wave.first_block[class] = i32::try_from(blocks).ok()? as u32;
            wave.first_piece[class] = i32::try_from(pieces).ok()? as u32;
            if let Some(count) = counts.get(class) {
                blocks += (count << threads_shift(class)).div_ceil(1 << tune().shift);
                pieces += count;
            }
        }
        table.resize(pieces as usize, Piece::zeroed());
        let mut next = wave.first_piece;
        for op in ops {
            cut(op, |class, piece| {
                table[next[class] as usize] = piece;
                next[class] += 1;
            });
        }
        Some(wave)
    }

    /// Pieces that one block runs in turn.
    pub fn serial(pieces: std::ops::Range<usize>) -> Option<Self> {
        let mut wave = Self::default();
        wave.first_piece[0] = pieces.start as u32;
        wave.first_piece[CLASSES] = i32::try_from(pieces.end).ok()? as u32;
        wave.first_block[CLASSES] = 1;
        Some(wave)
    }

    pub fn blocks(&self) -> u32 {
        self.first_block[CLASSES]
    }

    /// Its pieces' places in the table.
    pub fn pieces(&self) -> std::ops::Range<usize> {
        self.first_piece[0] as usize..self.first_piece[CLASSES] as usize
    }

    /// The same wave, over a table of its own.
    pub fn alone(mut self) -> Self {
        self.first_piece = self.first_piece.map(|first| first - self.first_piece[0]);
        self
    }
}

#[cfg(test)]
mod tests {
    use graphfuse_plan::Region;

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
