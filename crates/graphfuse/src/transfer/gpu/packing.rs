//! Shrinking a large table of aligned rows, whose records would else compete with the work for the
//! cache and the memory. This mirrors `kernels/packed.cuh`.

use bytemuck::{Pod, Zeroable};

use super::pieces::{Piece, Shapes};

/// One field of every piece, as its distance from the least, without the low bits that all share.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Field {
    least: u64,
    mask: u64,
    /// Of its lowest bit in a record.
    position: u32,
    shift: u32,
}

/// A table whose records have 1, 2 or 4 words. Of four, the source takes the last two.
pub(super) struct Packed {
    pub fields: [Field; 4],
    pub record_words: usize,
    pub words: Vec<u32>,
}

impl Packed {
    /// `None` unless the pieces are aligned single rows, and a record needs at most four words.
    pub fn new(pieces: &[Piece], shapes: Shapes) -> Option<Self> {
        let first = pieces.first().filter(|_| shapes == Shapes::Lines)?.fields();
        let (mut least, mut most, mut differing) = (first, first, [0; 4]);
        for piece in pieces {
            for (at, value) in piece.fields().into_iter().enumerate() {
                (least[at], most[at]) = (least[at].min(value), most[at].max(value));
                differing[at] |= value ^ first[at];
            }
        }
        let mut bits = 0;
        let mut fields = [0, 1, 2, 3].map(|at| {
            let shift = differing[at].trailing_zeros() % 64;
            let unused = ((most[at] - least[at]) >> shift).leading_zeros();
            let position = bits;
            bits += 64 - unused;
            Field {
                least: least[at],
                mask: u64::MAX.unbounded_shr(unused),
                position,
                shift,
            }
        });
        let record_words = match bits {
            ..=32 => 1,
            33..=64 => 2,
            _ if fields[3].position > 64 => return None,
            _ => 4,
        };
        if record_words == 4 {
            fields[3].position = 64;
        }
        let mut words = Vec::with_capacity(pieces.len() * record_words);
        for piece in pieces {
            let parts = (fields.iter().zip(piece.fields()))
                .map(|(it, value)| u128::from((value - it.least) >> it.shift) << it.position);
            let record: u128 = parts.sum();
            words.extend((0..record_words).map(|word| (record >> (32 * word)) as u32));
        }
        Some(Self {
            fields,
            record_words,
            words,
        })
    }
}

/// The piece in one record.
pub(super) fn unpack(record: &[u32], fields: [Field; 4]) -> Piece {
    let bits = (record.iter().rev()).fold(0, |bits, &word| bits << 32 | u128::from(word));
    let field =
        |it: Field| (bits.unbounded_shr(it.position) as u64 & it.mask).unbounded_shl(it.shift);
    Piece::from_fields(fields.map(|it| it.least.wrapping_add(field(it))))
}

#[cfg(test)]
mod tests {
    use graphfuse_plan::{Op, Region};

    use super::*;
    use crate::transfer::gpu::pieces::cut;

    /// Reads a field a bit at a time.
    fn unpack(record: &[u32], field: Field) -> u64 {
        let bit = |at: u32| u64::from(record[at as usize / 32] >> (at % 32) & 1);
        let bits = (0..field.mask.count_ones()).map(|at| bit(field.position + at) << at);
        field.least + (bits.sum::<u64>() << field.shift)
    }

    #[test]
    fn a_packed_table_holds_the_same_pieces() {
        let (mut rng, mut widths) = (fastrand::Rng::with_seed(1), [0; 5]);
        for _ in 0..3000 {
            let [dsts, rows, srcs] = [57, 22, 57].map(|most| 1u64 << rng.u32(..=most));
            let (values, copies) = (rng.u64(..) >> rng.u32(..64), rng.u8(..3));
            let mut pieces = Vec::new();
            for _ in 0..rng.u8(1..20) {
                let row = 16 * rng.u64(1..=rows);
                let dst = Region::linear(4096 + 16 * rng.u64(..dsts), row).unwrap();
                let src = Region::linear((1 << 62) + 16 * rng.u64(..srcs), row).unwrap();
                let op = match rng.u8(..2) < copies {
                    true => Op::copy(dst, src),
                    false => Op::fill(dst, rng.u64(..=values), 8),
                };
                cut(&op.unwrap(), |_, piece| pieces.push(piece));
            }
            let Some(packed) = Packed::new(&pieces, Shapes::Lines) else {
                widths[0] += 1;
                continue;
            };
            widths[packed.record_words] += 1;
            let records = packed.words.chunks(packed.record_words);
            let unpacked = records
                .clone()
                .map(|it| super::unpack(it, packed.fields).fields());
            assert!(unpacked.eq(pieces.iter().map(Piece::fields)));
            let found = records.map(|record| packed.fields.map(|field| unpack(record, field)));
            assert!(found.eq(pieces.iter().map(Piece::fields)));
        }
        assert!([0, 1, 2, 4].iter().all(|&words| widths[words] > 50));
    }
}
