//! That within each segment every byte is read and written as it was.

use std::collections::BTreeMap;
use std::ops::Range;

use super::cells::{self, Piece};
use super::nodes::{Roles, plain};
use super::paths::Graph;
use super::{Budget, Fault, Verdict};
use crate::graph::Kind;
use crate::optimise::{Fate, Map, Segment};
use crate::{NodeId, Op, Plan, Region};

/// The pieces that pitched regions may be cut into: a start, and more for each access.
const BUDGET: (u64, u64) = (1 << 20, 32);
/// No segment needs more lanes, and each one takes memory for every node.
const MOST_LANES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Read,
    /// May read, write or leave each byte.
    Touch,
    /// Writes every byte, with this pattern if that is known.
    Write(Option<u64>),
    /// A write that the optimised plan leaves out.
    Dropped(Option<u64>),
    /// A read that the optimised plan leaves out, since it takes the bytes to hold this pattern.
    Assumed(u64),
}

#[derive(Clone, Copy)]
struct Event {
    region: Region,
    what: Use,
    node: NodeId,
}

/// When each node of a segment runs. A lane counts ticks: one for a kept node, one for an entry.
struct Clocks<'a> {
    map: &'a Map,
    roles: &'a Roles,
    /// For each node of the optimised plan, where its clock starts in `ticks`.
    starts: Vec<usize>,
    /// For each node and each lane of its segment, the last tick that is over when the node starts.
    ticks: Vec<u32>,
}

impl<'a> Clocks<'a> {
    fn new(after: &Plan, map: &'a Map, roles: &'a Roles, graph: &Graph) -> Verdict<Self> {
        let (mut starts, mut ticks) = (vec![0; after.nodes.len()], Vec::new());
        let length = |node: u32| after[NodeId(node)].kind.ops().len().max(1) as u32;
        for &node in &graph.order {
            let Some((segment, _)) = roles.lanes[node as usize] else {
                continue;
            };
            let (start, width) = (ticks.len(), map.segments[segment as usize].lanes.len());
            Fault::TooTangled.unless(width <= MOST_LANES, None)?;
            starts[node as usize] = start;
            ticks.resize(start + width, 0);
            for wait in graph.waits(node) {
                let Some((_, own)) = roles.lanes[wait as usize].filter(|it| it.0 == segment) else {
                    continue;
                };
                for lane in 0..width {
                    let taken = if lane == own as usize {
                        length(wait)
                    } else {
                        0
                    };
                    ticks[start + lane] =
                        ticks[start + lane].max(ticks[starts[wait as usize] + lane] + taken);
                }
            }
        }
        for (at, lane) in map
            .segments
            .iter()
            .flat_map(|it| it.lanes.iter().enumerate())
        {
            let mut tick = 0;
            for node in lane {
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

    /// The lane and tick of one of the original's nodes, and its clock, which starts the slice.
    fn of(&self, id: NodeId) -> Option<(usize, u32, &[u32])> {
        let (node, entry) = match self.map.fates[id.index()] {
            Fate::Fused { node, entry, .. } => (node, entry),
            fate => (fate.node()?, 0),
        };
        let lane = self.roles.lanes[node.index()]?.1 as usize;
        let clock = &self.ticks[self.starts[node.index()]..];
        Some((lane, clock[lane] + entry + 1, clock))
    }
}

pub(super) fn confirm(
    before: &Plan,
    after: &Plan,
    map: &Map,
    roles: &Roles,
    graph: &Graph,
) -> Verdict {
    let clocks = Clocks::new(after, map, roles, graph)?;
    let mut budget = Budget(BUDGET.0);
    let (mut events, mut sorted, mut cluster) = (Vec::new(), Vec::new(), Vec::new());
    let (mut regions, mut pieces, mut ticks) = (Vec::new(), Vec::new(), Vec::new());
    for segment in &map.segments {
        events.clear();
        list_events(before, map, segment, &mut events)?;
        budget.0 += BUDGET.1 * events.len() as u64;
        sorted.clear();
        sorted.extend(
            events
                .iter()
                .map(|event| event.region.start())
                .zip(0usize..),
        );
        sorted.sort_unstable_by_key(|&(start, _)| start);

        // Regions whose spans do not chain together have no byte in common.
        let mut rest = &mut sorted[..];
        while let Some(&(first, _)) = rest.first() {
            let mut end = first + 1;
            let chained = rest.iter().take_while(|&&(start, at)| {
                let inside = start < end;
                end = end.max(events[at].region.end());
                inside
            });
            let (len, indices) = (chained.count(), std::mem::take(&mut rest));
            let (indices, later) = indices.split_at_mut(len);
            rest = later;
            let uses = || indices.iter().map(|&(_, at)| events[at].what);
            let claims = uses().any(|what| matches!(what, Use::Dropped(_) | Use::Assumed(_)));
            if !claims && (len == 1 || uses().all(|what| what == Use::Read)) {
                continue;
            }
            indices.sort_unstable_by_key(|&(_, at)| at);
            cluster.clear();
            cluster.extend(indices.iter().map(|&(_, at)| events[at]));
            regions.clear();
            regions.extend(cluster.iter().map(|event| event.region));
            let cells = cells::number(&regions, &mut pieces, &mut budget)?;
            if claims {
                assumptions_hold(&cluster, &pieces)?;
                dropped_are_unread(&cluster, &pieces)?;
            }
            let width = segment.lanes.len();
            ticks.clear();
            ticks.resize(2 * cells * 4 * width, 0);
            Latest {
                cells,
                width,
                ticks: &mut ticks,
            }
            .conflicts_keep_order(&cluster, &pieces, &clocks)?;
        }
    }
    Ok(())
}

/// What the members do, in their order. A disabled node counts, so that enabling it is safe.
fn list_events(before: &Plan, map: &Map, segment: &Segment, events: &mut Vec<Event>) -> Verdict {
    let mut fills = segment.fills.iter().peekable();
    for &node in &segment.members {
        let mut note = |what, regions: &[Region]| {
            events.extend(regions.iter().map(|&region| Event { region, what, node }));
        };
        if let Some((op, _)) = plain(&before[node]) {
            let dropped = map.fates[node.index()] == Fate::Overwritten;
            let fill = fills.next_if(|(id, _)| *id == node).map(|(_, fill)| fill);
            match (op.src(), fill) {
                (Some(src), Some(fill)) => {
                    let pattern = pattern_at(src, fill).ok_or_else(|| Fault::NotFilled.at(node))?;
                    note(Use::Assumed(pattern), &[src]);
                }
                (Some(src), None) if !dropped => note(Use::Read, &[src]),
                _ => {}
            }
            let pattern = fill.unwrap_or(&op).pattern();
            note(
                if dropped {
                    Use::Dropped(pattern)
                } else {
                    Use::Write(pattern)
                },
                &[op.dst()],
            );
            continue;
        }
        let declared = match &before[node].kind {
            Kind::Kernel(kernel) => kernel.accesses.as_ref(),
            Kind::OpaqueFill(it) | Kind::OpaqueCopy(it) => it.accesses.as_ref(),
            _ => None,
        };
        if let Some(accesses) = declared {
            note(Use::Read, &accesses.reads);
            note(Use::Touch, &accesses.writes);
        }
        for op in before[node].kind.ops() {
            note(Use::Read, op.src().as_slice());
            note(Use::Touch, &[op.dst()]);
        }
    }
    Fault::Map.unless(fills.next().is_none(), None)
}

/// The pattern that `src` must hold for a copy of it to leave what `fill` does, if there is one.
fn pattern_at(src: Region, fill: &Op) -> Option<u64> {
    let (dst, pattern) = (fill.dst(), fill.pattern()?);
    let turned = |to: u64, from: u64| pattern.rotate_right(8 * (to.wrapping_sub(from) % 8) as u32);
    (turned(dst.pitch(), src.pitch()) == pattern).then(|| turned(dst.start(), src.start()))
}

/// A value for every cell, under each cell where it changes.
struct Paint<T>(BTreeMap<usize, T>);

impl<T: Copy + PartialEq> Paint<T> {
    fn new(value: T) -> Self {
        Self(BTreeMap::from([(0, value)]))
    }

    fn last_change(&self, cell: usize) -> Option<(usize, T)> {
        self.0
            .range(..=cell)
            .next_back()
            .map(|(&at, &value)| (at, value))
    }

    fn is(&self, cells: &Range<usize>, value: T) -> bool {
        self.last_change(cells.end - 1)
            .is_some_and(|(at, it)| at <= cells.start && it == value)
    }

    fn set(&mut self, cells: &Range<usize>, value: T) {
        let beyond = self.last_change(cells.end).map(|(_, it)| it);
        let mut last = self.last_change(cells.end);
        while let Some((at, _)) = last.filter(|&(at, _)| at >= cells.start) {
            self.0.remove(&at);
            last = self.last_change(at);
        }
        if last.is_none_or(|(_, it)| it != value) {
            self.0.insert(cells.start, value);
        }
        self.0
            .extend(beyond.filter(|&it| it != value).map(|it| (cells.end, it)));
    }
}

fn assumptions_hold(events: &[Event], pieces: &[Piece]) -> Verdict {
    let mut patterns = Paint::new(None);
    for (at, cells) in pieces {
        match events[*at].what {
            Use::Read => {}
            Use::Touch => patterns.set(cells, None),
            Use::Write(pattern) | Use::Dropped(pattern) => patterns.set(cells, pattern),
            Use::Assumed(pattern) => {
                Fault::NotFilled.unless(patterns.is(cells, Some(pattern)), events[*at].node)?
            }
        }
    }
    Ok(())
}

fn dropped_are_unread(events: &[Event], pieces: &[Piece]) -> Verdict {
    let mut needed = Paint::new(true);
    for (at, cells) in pieces.iter().rev() {
        match events[*at].what {
            Use::Read | Use::Touch => needed.set(cells, true),
            Use::Write(_) => needed.set(cells, false),
            Use::Dropped(_) => {
                Fault::LiveWrite.unless(needed.is(cells, false), events[*at].node)?
            }
            Use::Assumed(_) => {}
        }
    }
    Ok(())
}

/// Each lane's latest tick to read, and to write, any range of cells, as binary trees over them.
///
/// Two ranges meet when one holds the other's first cell. So one tree files each range under the
/// subtrees that make it up, and another under every subtree that holds its first cell.
struct Latest<'a> {
    cells: usize,
    width: usize,
    ticks: &'a mut [u32],
}

impl Latest<'_> {
    fn conflicts_keep_order(
        &mut self,
        events: &[Event],
        pieces: &[Piece],
        clocks: &Clocks<'_>,
    ) -> Verdict {
        let (cells, width) = (self.cells, self.width);
        let slot = |subtree: usize, tree: bool, writes: bool| {
            (4 * subtree + 2 * usize::from(tree) + usize::from(writes)) * width
        };
        for own in pieces.chunk_by(|a, b| events[a.0].node == events[b.0].node) {
            let node = events[own[0].0].node;
            let Some((lane, tick, clock)) = clocks.of(node) else {
                continue;
            };
            let made = own
                .iter()
                .filter(|(at, _)| !matches!(events[*at].what, Use::Assumed(_)));
            let made = made.map(|(at, range)| (events[*at].what != Use::Read, range));
            let mut over = true;
            for (writes, range) in made.clone() {
                subtrees(cells, range, |subtree, is_part| {
                    for theirs in [true, !writes] {
                        let latest = &self.ticks[slot(subtree, !is_part, theirs)..][..width];
                        let mut lanes = latest.iter().zip(clock).enumerate();
                        over &= lanes.all(|(at, (latest, known))| {
                            latest <= known || (at == lane && *latest < tick)
                        });
                    }
                });
            }
            Fault::Race.unless(over, node)?;
            for (writes, range) in made {
                subtrees(cells, range, |subtree, is_part| {
                    let latest = &mut self.ticks[slot(subtree, is_part, writes) + lane];
                    *latest = tick.max(*latest);
                });
            }
        }
        Ok(())
    }
}

/// Visits the subtrees that make up `range`, with `true`, and those that hold its first cell.
fn subtrees(cells: usize, range: &Range<usize>, mut visit: impl FnMut(usize, bool)) {
    let (mut left, mut right) = (cells + range.start, cells + range.end);
    let mut holder = left;
    while holder > 0 {
        visit(holder, false);
        holder /= 2;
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
