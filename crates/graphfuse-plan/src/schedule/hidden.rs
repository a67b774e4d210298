//! Memory that operators write though no argument names it: temporaries, and libraries' workspaces.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;

use super::operator::Operator;
use crate::Region;
use crate::graph::Access;

/// A block was allocated or freed.
#[derive(Clone, Copy, Debug)]
pub struct Change {
    /// When, on the clock that also times the operators.
    pub time: u32,
    /// The block.
    pub block: Region,
    /// Whether it was allocated.
    pub allocates: bool,
}

/// What a framework's allocator did during a capture.
#[derive(Clone, Debug, Default)]
pub struct Allocator {
    /// All the memory that it hands blocks out of.
    pub segments: Vec<Region>,
    /// The blocks in use at the end.
    pub blocks: Vec<Region>,
    /// In order.
    pub changes: Vec<Change>,
}

impl Allocator {
    /// Adds to each operator's writes the blocks that it allocated, and those that it did not name but
    /// that the `words` of its kernels' arguments point into. One whose words are unknown, or that writes
    /// memory from elsewhere, which others may be watching, becomes a barrier.
    ///
    /// The operators ascend, each with the times at which it ran. `foreign` gives the allocation around
    /// an address outside the segments. The result is the blocks that only words pointed to: workspaces.
    pub fn complete(
        &self,
        operators: &mut [(Operator, Range<u32>)],
        mut words: impl FnMut(&Operator) -> Option<Vec<u64>>,
        mut foreign: impl FnMut(u64) -> Option<Region>,
    ) -> Vec<Region> {
        let mut workspaces = Vec::new();
        let segments = RangeSet::from_iter(self.segments.iter().map(|it| it.start()..it.end()));
        let mut live = BTreeMap::from_iter(self.blocks.iter().map(|&it| (it.start(), it)));
        let mut changes = &self.changes[..];
        for (operator, times) in operators.iter_mut().rev() {
            let mut allocated = Vec::new();
            while let [earlier @ .., change] = changes
                && change.time >= times.start
            {
                match change.allocates {
                    true => live.remove(&change.block.start()),
                    false => live.insert(change.block.start(), change.block),
                };
                allocated
                    .extend((change.allocates && change.time < times.end).then_some(change.block));
                changes = earlier;
            }
            let words = operator.accesses.is_ok().then(|| words(operator)).flatten();
            let Ok(accesses) = &mut operator.accesses else {
                continue;
            };
            if (accesses.writes().iter())
                .any(|it| segments.gaps(&(it.start()..it.end())).next().is_some())
            {
                operator.accesses = Err(
                    "it writes memory that is not its allocator's, which others may be watching"
                        .into(),
                );
                continue;
            }
            let Some(words) = words else {
                operator.accesses = Err("the driver does not show its kernels' arguments, which may point at a workspace".into());
                continue;
            };
            let (temporaries, mut hidden) = (allocated.len(), allocated);
            for word in words {
                let block = match segments.contains(&word) {
                    true => live
                        .range(..=word)
                        .next_back()
                        .map(|it| *it.1)
                        .filter(|it| word < it.end()),
                    false => foreign(word),
                };
                let mut known = accesses
                    .reads()
                    .iter()
                    .chain(accesses.writes())
                    .chain(&hidden);
                hidden.extend(block.filter(|block| !known.any(|it| it.overlaps(block))));
            }
            workspaces.extend(&hidden[temporaries..]);
            for region in hidden {
                accesses.add(Access {
                    region,
                    writes: true,
                });
            }
        }
        workspaces
    }
}
