//! That accesses which conflict come in the order that they did, in every run of a segment.

use std::ops::Range;

use super::cells::Piece;
use super::events::{Event, Use};
use super::nodes::Roles;
use super::paths::Graph;
use super::{Fault, Verdict};
use crate::ir::{Fate, Map};
use crate::{NodeId, Plan};

/// No segment needs more branches, and each one takes memory for every node.
const MOST_LANES: usize = 64;

/// When each node of a segment runs. A branch counts ticks: one for a kept node, one for an entry.
pub(super) struct Clocks<'a> {
    map: &'a Map,
    roles: &'a Roles,
    /// For each node of the optimised plan, where its clock starts in `ticks`.
    starts: Vec<usize>,
    /// For each node and each branch of its segment, the last tick that is over when the node starts.
    ticks: Vec<u32>,
}

impl<'a> Clocks<'a> {
    pub fn new(after: &Plan, map: &'a Map, roles: &'a Roles, graph: &Graph) -> Verdict<Self> {
        let (mut starts, mut ticks) = (vec![0; after.nodes.len()], Vec::new());
        let length = |node: u32| after[NodeId(node)].kind.ops().len().max(1) as u32;
        for &node in &graph.order {
            let Some((segment, _)) = roles.branches[node as usize] else {
                continue;
            };
            let (start, width) = (ticks.len(), map.segments[segment as usize].branches.len());
            Fault::TooTangled.unless(width <= MOST_LANES, None)?;
            starts[node as usize] = start;
            ticks.resize(start + width, 0);
            for wait in graph.waits(node) {
                let Some((_, own)) = roles.branches[wait as usize].filter(|it| it.0 == segment)
                else {
                    continue;
                };
                for branch in 0..width {
                    let taken = if branch == own as usize {
                        length(wait)
                    } else {
                        0
                    };
                    ticks[start + branch] =
                        ticks[start + branch].max(ticks[starts[wait as usize] + branch] + taken);
                }
            }
        }
        for (at, branch) in map
            .segments
            .iter()
            .flat_map(|it| it.branches.iter().enumerate())
        {
            let mut tick = 0;
            for node in branch {
                Fault::LostOrder.unless(ticks[starts[node.index()] + at] == tick, None)?;
                tick += length(node.0);
            }
        }
        Ok(Self {
            map,
            roles,
            starts,
            ticks,
        })
    }

    /// The branch and tick of one of the original's nodes, and its clock, which starts the slice.
    fn of(&self, id: NodeId) -> Option<(usize, u32, &[u32])> {
        let (node, entry) = match self.map.fates[id.index()] {
            Fate::Fused { node, entry, .. } => (node, entry),
            fate => (fate.node()?, 0),
        };
        let branch = self.roles.branches[node.index()]?.1 as usize;
        let clock = &self.ticks[self.starts[node.index()]..];
        Some((branch, clock[branch] + entry + 1, clock))
    }
}

/// Each branch's latest tick to read, and to write, any range of cells, as binary trees over them.
///
/// Two ranges meet when one holds the other's first cell. So one tree files each range under the
/// subtrees that make it up, and another under every subtree that holds its first cell.
#[derive(Default)]
pub(super) struct Latest {
    ticks: Vec<u32>,
}

impl Latest {
    /// `pieces` lie in `cells` cells, and the events' segment has `width` branches.
    pub fn conflicts_keep_order(
        &mut self,
        events: &[Event],
        pieces: &[Piece],
        [cells, width]: [usize; 2],
        clocks: &Clocks<'_>,
    ) -> Verdict {
        let slot = |subtree: usize, tree: bool, writes: bool| {
            (4 * subtree + 2 * usize::from(tree) + usize::from(writes)) * width
        };
        self.ticks.clear();
        self.ticks.resize(slot(2 * cells, false, false), 0);
        let widest = pieces
            .iter()
            .map(|(_, range)| range.len())
            .max()
            .unwrap_or(0);
        for own in pieces.chunk_by(|a, b| events[a.0].node == events[b.0].node) {
            let node = events[own[0].0].node;
            let Some((branch, tick, clock)) = clocks.of(node) else {
                continue;
            };
            let made = own
                .iter()
                .filter(|(at, _)| !matches!(events[*at].what, Use::Assumed(_)));
            let made = made.map(|(at, range)| (events[*at].what != Use::Read, range));
            let mut over = true;
            for (writes, range) in made.clone() {
                subtrees(cells, widest, range, |subtree, is_part| {
                    for theirs in [true, !writes] {
                        let latest = &self.ticks[slot(subtree, !is_part, theirs)..][..width];
                        let mut branches = latest.iter().zip(clock).enumerate();
                        over &= branches.all(|(at, (latest, known))| {
                            latest <= known || (at == branch && *latest < tick)
                        });
                    }
                });
            }
            Fault::Race.unless(over, node)?;
            for (writes, range) in made {
                subtrees(cells, widest, range, |subtree, is_part| {
                    let latest = &mut self.ticks[slot(subtree, is_part, writes) + branch];
                    *latest = tick.max(*latest);
                });
            }
        }
        Ok(())
    }
}

/// Visits the subtrees that make up `range`, with `true`, and those that hold its first cell.
/// None that is wider than every range can be part of one, so those are left out.
fn subtrees(cells: usize, widest: usize, range: &Range<usize>, mut visit: impl FnMut(usize, bool)) {
    let (mut left, mut right) = (cells + range.start, cells + range.end);
    for level in 0..=widest.ilog2() {
        visit(left >> level, false);
    }
    while left < right {
        if left % 2 == 1 {
            visit(left, true);
        }
        if right % 2 == 1 {
            visit(right - 1, true);
        }
        (left, right) = (left.div_ceil(2), right / 2);
    }
}
