//! That within each segment every byte is read and written as it was.

use std::collections::BTreeMap;
use std::ops::Range;

use super::cells::{self, Piece};
use super::events::{Event, Use};
use super::nodes::{Roles, plain};
use super::paths::Graph;
use super::races::{Clocks, Latest};
use super::{Budget, Fault, Verdict};
use crate::graph::Kind;
use crate::ir::{Fate, Map, Segment};
use crate::{Op, Plan, Region};

/// The pieces that pitched regions may be cut into: a start, and more for each access.
const BUDGET: (u64, u64) = (1 << 20, 32);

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
    let (mut regions, mut pieces, mut latest) = (Vec::new(), Vec::new(), Latest::default());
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
            if cluster.iter().any(|it| matches!(it.what, Use::Assumed(_))) {
                assumptions_hold(&cluster, &pieces)?;
            }
            if cluster.iter().any(|it| matches!(it.what, Use::Dropped(_))) {
                dropped_are_unread(&cluster, &pieces)?;
            }
            let size = [cells, segment.branches.len()];
            latest.conflicts_keep_order(&cluster, &pieces, size, &clocks)?;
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
            note(Use::Read, accesses.reads());
            note(Use::Touch, accesses.writes());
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
