//! Sorting a list of fills and copies into waves that may each run in any order.

mod levels;
mod marks;

use crate::room::{self, NoRoom};
use crate::{Op, Region};

/// A list's entries in waves. Running the waves in turn, each in any order or all at once, gives
/// the result of running the list in order.
#[derive(Clone, Debug, Default)]
pub struct Waves {
    order: Vec<u32>,
    ends: Vec<u32>,
}

/// One side of one entry: its index times two, plus one for the side that is read.
#[derive(Clone, Copy)]
struct Side(u32);

impl Side {
    fn writes(self) -> bool {
        self.0 & 1 == 0
    }

    #[inline]
    fn region(self, ops: &[Op]) -> Region {
        let op = &ops[self.0 as usize / 2];
        op.src().filter(|_| !self.writes()).unwrap_or(op.dst())
    }
}

impl Waves {
    /// The most entries that a list may have.
    pub const MAX_ENTRIES: usize = 1 << 26;

    /// Puts each entry in the wave after the last one that it conflicts with, in O(n log n).
    ///
    /// An entry lands later than it must only among thousands of interleaved tiles of unequal pitch.
    ///
    /// # Panics
    /// With more than [`MAX_ENTRIES`](Self::MAX_ENTRIES), or if memory runs out.
    pub fn new(ops: &[Op]) -> Self {
        Self::try_new(ops).expect("there is memory for the waves")
    }

    /// As [`new`](Self::new), but the entries from each of `fences` on, which ascend, also come in
    /// later waves than all before them.
    pub fn fenced(ops: &[Op], fences: &[usize]) -> Result<Self, NoRoom> {
        let mut waves = Self::try_new(&ops[..fences.first().copied().unwrap_or(ops.len())])?;
        for (at, &start) in fences.iter().enumerate() {
            let part =
                Self::try_new(&ops[start..fences.get(at + 1).copied().unwrap_or(ops.len())])?;
            for (all, more) in [(&mut waves.order, part.order), (&mut waves.ends, part.ends)] {
                room::reserve(all, more.len())?;
                all.extend(more.into_iter().map(|index| start as u32 + index));
            }
        }
        Ok(waves)
    }

    /// As [`new`](Self::new), with an error if memory runs out.
    pub fn try_new(ops: &[Op]) -> Result<Self, NoRoom> {
        assert!(ops.len() <= Self::MAX_ENTRIES);
        let count = ops.len() as u32;
        let contested = contested(ops)?;
        room::ensure::<u32>(ops.len())?;
        if contested.is_empty() {
            return Ok(Self {
                order: (0..count).collect(),
                ends: Vec::from_iter((count > 0).then_some(count)),
            });
        }
        let levels = levels::of(ops, contested)?;

        // A counting sort: `ends` holds each wave's size, then its start, and at last its end.
        let mut ends = vec![0; levels.iter().max().map_or(0, |&last| last as usize + 1)];
        for &level in &levels {
            ends[level as usize] += 1;
        }
        let mut start = 0;
        for slot in &mut ends {
            start += std::mem::replace(slot, start);
        }
        let mut order = vec![0; ops.len()];
        for (entry, &level) in (0..).zip(&levels) {
            order[ends[level as usize] as usize] = entry;
            ends[level as usize] += 1;
        }
        Ok(Self { order, ends })
    }

    /// The number of waves.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether the list was empty.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// Each wave's indices into the list, ascending.
    pub fn iter(&self) -> impl Iterator<Item = &[u32]> {
        let starts = std::iter::once(&0).chain(&self.ends);
        starts
            .zip(&self.ends)
            .map(|(&start, &end)| &self.order[start as usize..end as usize])
    }
}

/// The sides whose spans meet another's, where one is written. Most batches have none.
fn contested(ops: &[Op]) -> Result<Vec<Side>, NoRoom> {
    let (mut low, mut high, mut ascending) = (u64::MAX, 0, true);
    let (mut low_read, mut high_read, mut starts) = (u64::MAX, 0, 0);
    for op in ops {
        starts |= op.dst().start();
        ascending &= high <= op.dst().start();
        (low, high) = (low.min(op.dst().start()), high.max(op.dst().end()));
        if let Some(src) = op.src() {
            (low_read, high_read) = (low_read.min(src.start()), high_read.max(src.end()));
        }
    }
    if ascending && (high <= low_read || high_read <= low) {
        return Ok(Vec::new());
    }
    room::ensure::<u64>(ops.len())?;
    if marks::are_apart(ops, low..high, starts) {
        return Ok(Vec::new());
    }
    room::ensure::<Span>(if high_read > 0 { 2 } else { 1 } * ops.len())?;
    let mut sides = Vec::with_capacity(ops.len());
    for (index, op) in (0..).zip(ops) {
        sides.push(Span::new(op.dst(), Side(2 * index)));
        if let Some(src) = op.src().filter(|src| src.start() < high && low < src.end()) {
            sides.push(Span::new(src, Side(2 * index + 1)));
        }
    }
    room::ensure::<Span>(sides.len())?;
    sort(&mut sides);

    let mut contested = Vec::new();
    let mut rest = &sides[..];
    while let [first, ..] = rest {
        let mut end = first.end(ops);
        let mut len = 1;
        while let Some(span) = rest.get(len).filter(|span| span.start < end) {
            end = end.max(span.end(ops));
            len += 1;
        }
        let cluster;
        (cluster, rest) = rest.split_at(len);
        if len > 1 && cluster.iter().any(|span| span.side.writes()) {
            room::reserve(&mut contested, len)?;
            contested.extend(cluster.iter().map(|span| span.side));
        }
    }
    Ok(contested)
}

/// Where a side starts and ends, so that walking the sorted sides need not visit the ops.
#[derive(Clone, Copy)]
struct Span {
    start: u64,
    /// The most that fits stands for any more.
    len: u32,
    side: Side,
}

impl Span {
    #[inline]
    fn new(region: Region, side: Side) -> Self {
        let len = u32::try_from(region.end() - region.start()).unwrap_or(u32::MAX);
        Self {
            start: region.start(),
            len,
            side,
        }
    }

    #[inline]
    fn end(&self, ops: &[Op]) -> u64 {
        match self.len {
            u32::MAX => self.side.region(ops).end(),
            len => self.start + u64::from(len),
        }
    }
}

/// Sorting is most of what a large batch costs, and a radix sort halves it.
fn sort(spans: &mut [Span]) {
    if spans.len() < 2000 || spans.is_sorted_by_key(|span| span.start) {
        return spans.sort_unstable_by_key(|span| span.start);
    }
    // The sort skips the bytes that all keys share, so the bits that all share go first.
    let varying = spans
        .iter()
        .fold(0, |bits, span| bits | (span.start ^ spans[0].start));
    let shift = varying.trailing_zeros();
    match u32::try_from(varying >> shift) {
        Ok(_) => radsort::sort_by_key(spans, |span| (span.start >> shift) as u32),
        Err(_) => radsort::sort_by_key(spans, |span| span.start >> shift),
    }
}
