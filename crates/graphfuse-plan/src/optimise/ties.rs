//! Whether a change to one node disturbs the order of a plan, or a rewrite of another node.

use std::collections::HashMap;

use super::spans::Spans;
use super::{Fate, Map};
use crate::graph::{Access, Kind, Node, NodePath};
use crate::{NodeId, Plan, order};

/// An index of each plan that a change has needed one for, under the way into the original.
#[derive(Clone, Debug, Default)]
pub(super) struct Ties(HashMap<Vec<(NodeId, u32)>, Index>);

#[derive(Clone, Debug)]
struct Index {
    spans: Spans,
    /// For each node, the rewritten segment that holds it.
    segments: Vec<Option<u32>>,
    /// Nodes of different eras have a barrier between them.
    eras: Vec<u32>,
}

impl Ties {
    /// Whether the edges, and every other node's rewrite, hold for `new` as for the node at `path`.
    pub fn allow(
        &mut self,
        mut plan: &Plan,
        mut map: &Map,
        path: &NodePath,
        new: &Node,
    ) -> Option<()> {
        let old = plan.get(path)?;
        let transfer = matches!(old.kind, Kind::Transfer(_));
        if old.kind == new.kind && (!transfer || old.enabled == new.enabled) {
            return Some(());
        }
        let (before, after) = (accesses(old), accesses(new));
        let moved = before != after;
        for (depth, &(id, body)) in path.within.iter().enumerate() {
            if moved {
                self.index(&path.within[..depth], plan, map)?
                    .in_order(id, &before, &after)?;
            }
            plan = plan[id].kind.bodies().get(body as usize)?;
            map = map.bodies.get(&id)?.get(body as usize)?;
        }
        let id = path.node;
        if moved {
            self.index(&path.within, plan, map)?
                .in_order(id, &before, &after)?;
        }
        if !map.follows_values || !(transfer || moved) {
            return Some(());
        }

        let Index {
            spans, segments, ..
        } = self.index(&path.within, plan, map)?;
        let Some(segment) = segments[id.index()] else {
            return Some(());
        };
        // A new value keeps a dead write dead, but that write may have passed a value on.
        let revives =
            moved || old.enabled != new.enabled || !map.segments[segment as usize].fills.is_empty();
        let relies = |other: NodeId| match map.fates[other.index()] {
            _ if segments[other.index()] != Some(segment) => false,
            Fate::Overwritten => revives,
            fate => matches!(fate, Fate::Fused { as_fill: true, .. }),
        };
        (!spans.conflicts(&before).into_iter().any(relies)).then_some(())
    }

    /// Notes that the node at `path` has changed.
    pub fn follow(&mut self, path: &NodePath, old: &Node, new: &Node) {
        if self.0.is_empty() || old.kind == new.kind {
            return;
        }
        let (before, after) = (accesses(old), accesses(new));
        for depth in 0..=path.within.len() {
            let id = path.within.get(depth).map_or(path.node, |&(id, _)| id);
            if let Some(Index { spans, .. }) = self.0.get_mut(&path.within[..depth]) {
                unlike(&before, &after).for_each(|access| spans.remove(id, access));
                unlike(&after, &before).for_each(|access| spans.insert(id, access));
            }
        }
    }

    fn index(&mut self, within: &[(NodeId, u32)], plan: &Plan, map: &Map) -> Option<&Index> {
        if !self.0.contains_key(within) {
            self.0.insert(within.to_vec(), Index::new(plan, map)?);
        }
        self.0.get(within)
    }
}

impl Index {
    fn new(plan: &Plan, map: &Map) -> Option<Self> {
        let mut spans = Spans::default();
        for id in plan.ids() {
            accesses(&plan[id])
                .iter()
                .for_each(|access| spans.insert(id, access));
        }
        let mut segments = vec![None; plan.nodes.len()];
        for (index, segment) in (0..).zip(&map.segments) {
            segment
                .members
                .iter()
                .for_each(|id| segments[id.index()] = Some(index));
        }
        Some(Self {
            spans,
            segments,
            eras: eras(plan)?,
        })
    }

    /// Whether each node that `id` conflicts with by `after` did so by `before`, or is in another era.
    fn in_order(&self, id: NodeId, before: &[Access], after: &[Access]) -> Option<()> {
        let mut others = self.spans.conflicts(unlike(after, before));
        others.retain(|other| *other != id && self.eras[other.index()] == self.eras[id.index()]);
        (others.is_empty() || others.is_subset(&self.spans.conflicts(before))).then_some(())
    }
}

/// The accesses of `ours` that `theirs` does not have in the same place.
fn unlike<'a>(ours: &'a [Access], theirs: &'a [Access]) -> impl Iterator<Item = &'a Access> {
    let differs = move |(at, access): &(usize, &Access)| theirs.get(*at) != Some(access);
    ours.iter()
        .enumerate()
        .filter(differs)
        .map(|(_, access)| access)
}

/// Every known access of the node, and of the nodes in its bodies.
fn accesses(node: &Node) -> Vec<Access> {
    let mut all = Vec::new();
    match node.kind.bodies() {
        [] => _ = node.kind.accesses(&mut all),
        bodies => all.extend(
            bodies
                .iter()
                .flat_map(|body| &body.nodes)
                .flat_map(accesses),
        ),
    }
    all
}

/// Numbers the stretches between the barriers that every other node precedes or follows.
fn eras(plan: &Plan) -> Option<Vec<u32>> {
    let order = order::topological(plan).ok()?;
    let (position, count) = (order::positions(&order), order.len() as u32);
    // For each position, the nearest that it has an edge to, and one more than the nearest from.
    let (mut next, mut previous) = (vec![count; order.len()], vec![0; order.len()]);
    for edge in plan.edges.iter().filter(|edge| edge.data.is_ordinary()) {
        let (from, to) = (position[edge.from.index()], position[edge.to.index()]);
        next[from as usize] = next[from as usize].min(to);
        previous[to as usize] = previous[to as usize].max(from + 1);
    }
    for at in (1..order.len()).rev() {
        previous[at - 1] = previous[at - 1].min(previous[at]);
    }
    let (mut eras, mut era, mut furthest) = (vec![0; order.len()], 0, 0);
    for (at, id) in (0..count).zip(&order) {
        let alone = furthest <= at && previous.get(at as usize + 1).is_none_or(|&from| from > at);
        let cuts = u32::from(alone && plan[*id].kind.is_barrier());
        eras[id.index()] = era + cuts;
        era += 2 * cuts;
        furthest = furthest.max(next[at as usize]);
    }
    Some(eras)
}
