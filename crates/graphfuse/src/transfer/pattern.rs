//! Filling with a value that no single fill can repeat.
//!
//! Each word of the value is a fill with gaps. Those are slow over many bytes, so they write only the
//! start, which is then copied along the first row, and that down the others.

use graphfuse_plan::{Op, Region};

/// The bytes that are filled word by word.
const SEED: u64 = 64 << 10;
/// What one round of copies multiplies the finished part by. Each round is a launch.
const GROWTH: u64 = 256;

/// The ops that, run in order, repeat `value` through `dst`, whose rows hold whole values.
pub(super) fn ops(dst: Region, value: &[u8]) -> Vec<Op> {
    const FITS: &str = "it lies in the destination";
    let (dst, size) = (dst.flattened(), value.len() as u64);
    let (start, row, pitch) = (dst.start(), dst.row(), dst.pitch());
    let word = 1 << (start | size | 8).trailing_zeros();
    // A multiple of 16 values keeps the copies aligned.
    let seeded = (SEED / size / 16 * 16).clamp(1, row / size);
    let fill = |(bytes, offset): (&[u8], u64)| {
        let bits = (bytes.iter().rev()).fold(0, |bits, &it| bits << 8 | u64::from(it));
        Op::fill(
            Region::new(start + offset, word, seeded, size)?,
            bits,
            word as u8,
        )
    };
    let words = value
        .chunks(word as usize)
        .zip((0..).step_by(word as usize));
    let along = repeats(seeded * size, row).map(|(at, len)| {
        Op::copy(
            Region::linear(start + at, len)?,
            Region::linear(start, len)?,
        )
    });
    let rows = |first: u64, count| Region::new(start + first * pitch, row, count, pitch);
    let down =
        repeats(1, dst.rows()).map(|(at, count)| Op::copy(rows(at, count)?, rows(0, count)?));
    (words.map(fill).chain(along).chain(down))
        .map(|op| op.expect(FITS))
        .collect()
}

/// The place and length of each copy from the start that extends the first `done` units to `all`.
fn repeats(mut done: u64, all: u64) -> impl Iterator<Item = (u64, u64)> {
    let mut source = done;
    std::iter::from_fn(move || {
        if done / source == GROWTH {
            source = done;
        }
        let (at, len) = (done, source.min(all - done));
        done += len;
        (len > 0).then_some((at, len))
    })
}
