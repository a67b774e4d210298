//! Seeing without a sort that no entries conflict, as with slots of one pool in any order.

use std::ops::Range;

use crate::{Op, Region};

/// Whether a bitmap of the bytes written shows that no op touches another's. `false` proves nothing.
///
/// `written` spans all destinations, and `starts` has every bit that is set in one of their addresses.
pub(super) fn are_apart(ops: &[Op], written: Range<u64>, starts: u64) -> bool {
    // A bit stands for as many bytes as the starts are aligned to, or for more if that would take
    // over a word for each op.
    let last = written.end - written.start - 1;
    let coarse = (last / (64 * ops.len() as u64) + 1).next_power_of_two();
    let shift = starts.trailing_zeros().clamp(coarse.ilog2(), 63);
    let words = |region: Region| {
        let [first, last] = [
            region.start().max(written.start),
            region.end().min(written.end) - 1,
        ]
        .map(|address| (address - written.start) >> shift);
        (first / 64..last / 64 + 1).map(move |word| {
            let from = u64::MAX << first.saturating_sub(64 * word);
            let until = u64::MAX >> (64 * word + 63).saturating_sub(last);
            (word as usize, from & until)
        })
    };

    let mut marks = vec![0u64; (last >> shift) as usize / 64 + 1];
    let mut mark = |(word, bits): (usize, u64)| {
        let free = marks[word] & bits == 0;
        marks[word] |= bits;
        free
    };
    if !ops.iter().all(|op| words(op.dst()).all(&mut mark)) {
        return false;
    }
    // Sources may all be the same long range, so their words are rationed.
    let sources = ops.iter().filter_map(Op::src);
    let near = sources.filter(|src| src.start() < written.end && written.start < src.end());
    (near.flat_map(words).enumerate())
        .all(|(looked, (word, bits))| looked < 4 * ops.len() && marks[word] & bits == 0)
}
