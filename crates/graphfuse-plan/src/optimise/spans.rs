//! Which nodes touch which addresses, kept up to date as nodes change.

use std::collections::{BTreeMap, BTreeSet};

use crate::graph::Access;
use crate::{NodeId, Region};

/// Start, row, rows, pitch and node.
type Entry = (u64, u64, u64, u64, NodeId);

/// Accesses by whether they write and by the size of their span, so that a search knows how far
/// before an address one that reaches it can start. Each is counted, since a node may repeat one.
#[derive(Clone, Debug, Default)]
pub(super) struct Spans(BTreeMap<(bool, u32), BTreeMap<Entry, u32>>);

impl Spans {
    fn place(&mut self, node: NodeId, access: &Access) -> (&mut BTreeMap<Entry, u32>, Entry) {
        let Region {
            start,
            row,
            rows,
            pitch,
        } = access.region;
        let size = (access.region.end() - start).leading_zeros();
        (
            self.0.entry((access.writes, size)).or_default(),
            (start, row, rows, pitch, node),
        )
    }

    pub fn insert(&mut self, node: NodeId, access: &Access) {
        let (entries, entry) = self.place(node, access);
        *entries.entry(entry).or_default() += 1;
    }

    pub fn remove(&mut self, node: NodeId, access: &Access) {
        let (entries, entry) = self.place(node, access);
        if let Some(count @ 2..) = entries.remove(&entry) {
            entries.insert(entry, count - 1);
        }
    }

    /// The nodes that conflict with any of `accesses`.
    pub fn conflicts<'a>(
        &self,
        accesses: impl IntoIterator<Item = &'a Access>,
    ) -> BTreeSet<NodeId> {
        let mut nodes = BTreeSet::new();
        for Access { region, writes } in accesses {
            for (&(_, size), entries) in self.0.iter().filter(|((theirs, _), _)| *writes || *theirs)
            {
                let from = region.start().saturating_sub(u64::MAX >> size);
                let [from, to] = [from, region.end()].map(|start| (start, 0, 0, 0, NodeId(0)));
                for (&(start, row, rows, pitch, node), _) in entries.range(from..to) {
                    if region.overlaps(&Region {
                        start,
                        row,
                        rows,
                        pitch,
                    }) {
                        nodes.insert(node);
                    }
                }
            }
        }
        nodes
    }
}
