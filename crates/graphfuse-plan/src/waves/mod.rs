//! Sorting a list of fills and copies into waves that may each run in any order.

mod tree;

use crate::{Op, Region};
use tree::Tree;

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
    /// With more than [`MAX_ENTRIES`](Self::MAX_ENTRIES).
    pub fn new(ops: &[Op]) -> Self {
        assert!(ops.len() <= Self::MAX_ENTRIES);
        let count = ops.len() as u32;
        let Some(mut tree) = contested(ops) else {
            return Self {
                order: (0..count).collect(),
                ends: Vec::from_iter((count > 0).then_some(count)),
            };
        };
        let levels: Vec<u32> = (0..count).map(|entry| tree.place(entry)).collect();
        drop(tree);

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
        Self { order, ends }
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

/// Indexes the sides whose spans meet another's, where one is written. Most batches have none.
fn contested(ops: &[Op]) -> Option<Tree<'_>> {
    let (low, high) = ops.iter().fold((u64::MAX, 0), |(low, high), op| {
        (low.min(op.dst().start()), high.max(op.dst().end()))
    });
    let mut sides = Vec::with_capacity(ops.len());
    for (index, op) in (0..).zip(ops) {
        sides.push((op.dst().start(), Side(2 * index)));
        if let Some(src) = op.src().filter(|src| src.start() < high && low < src.end()) {
            sides.push((src.start(), Side(2 * index + 1)));
        }
    }
    sides.sort_unstable_by_key(|&(start, _)| start);

    let mut tree = Tree::new(ops);
    let mut rest = &sides[..];
    while let [(_, first), ..] = rest {
        let mut end = first.region(ops).end();
        let mut len = 1;
        while let Some((_, side)) = rest.get(len).filter(|&&(start, _)| start < end) {
            end = end.max(side.region(ops).end());
            len += 1;
        }
        let cluster;
        (cluster, rest) = rest.split_at(len);
        if len > 1 && cluster.iter().any(|(_, side)| side.writes()) {
            tree.add_cluster(cluster.iter().map(|&(_, side)| side));
        }
    }
    drop(sides);
    tree.finish()
}
