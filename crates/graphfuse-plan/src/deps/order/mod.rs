//! The order of a plan's nodes: inferring it, thinning it, walking it and finding gaps in it.
//!
//! Every function looks at one plan. Bodies have their own order, which takes a call of its own.

mod chain;
mod conflicts;
mod hazards;
mod links;
mod reach;
mod thin;
mod touches;

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::fmt;
use std::sync::Arc;

use crate::graph::{Edge, Label, Node, NodeId, Plan};
pub(crate) use conflicts::{Conflicts, Role};
pub use hazards::{Hazard, Hazards, hazards};
pub(crate) use links::Links;
pub(crate) use thin::reduce_in;
pub(crate) use touches::Touches;

/// Nodes that each wait for the one before, the first for the last.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cycle {
    /// Each node and its name, from the lowest id on.
    pub nodes: Vec<(NodeId, Option<Arc<str>>)>,
}

impl fmt::Display for Cycle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 12;
        let label = |at: usize| Label(self.nodes[at].0, self.nodes[at].1.as_deref());
        let last = self.nodes.len() - 1;
        f.write_str("the edges form a cycle: ")?;
        for at in 0..last.min(SHOWN) {
            write!(f, "{} → ", label(at))?;
        }
        if last > SHOWN {
            write!(f, "({} more) → ", last - SHOWN)?;
        }
        write!(
            f,
            "{} → {}\nhelp: remove one of these edges; nodes that touch the same bytes already run in the order added",
            label(last),
            label(0)
        )
    }
}

impl std::error::Error for Cycle {}

/// The plan's own edges and those that its nodes' accesses call for, sorted, with none redundant.
///
/// Two nodes that touch the same byte, one writing it, run in the order of their ids. A barrier
/// (see [`Kind::accesses`](crate::graph::Kind::accesses)) runs after every lower id and before every
/// higher one. Disabled nodes count as enabled, so that enabling one never needs a new edge. An
/// edge with [`EdgeData`](crate::graph::EdgeData) replaces the inferred edge between its two nodes.
///
/// Where hundreds of nodes each wait for hundreds of others, the exact answer is quadratic in size.
/// One node now and then is treated as a barrier instead, which adds order but never loses any.
pub fn infer(plan: &Plan) -> Result<Vec<Edge>, Cycle> {
    if let Some(chain) = chain::edges(plan) {
        return Ok(chain);
    }
    let mut touches = Touches::with_capacity(plan.nodes.len());
    let role = |node: &Node| match touches.push(|it| node.kind.each_access(|access| it.add(access)))
    {
        true => Role::Ordinary,
        false => Role::Barrier,
    };
    let mut roles = Vec::from_iter(plan.nodes.iter().map(role));
    // A needless barrier inside the reach of a backward edge could close a cycle.
    let mut backward = Vec::from_iter(plan.edges.iter().filter(|edge| edge.from > edge.to));
    backward.sort_unstable();
    let mut exact_until = 0;
    for edge in backward {
        let start = edge.to.index().max(exact_until);
        exact_until = exact_until.max(edge.from.index() + 1);
        let roles = roles[start..exact_until].iter_mut();
        (roles.filter(|role| **role == Role::Ordinary)).for_each(|role| *role = Role::Exact);
    }

    let mut conflicts = Conflicts::new(&touches);
    let mut edges = Vec::with_capacity(plan.edges.len() + 2 * plan.nodes.len());
    for (to, role) in plan.ids().zip(roles) {
        let start = edges.len();
        for wait in conflicts.next(role) {
            edges.push(Edge::new(NodeId(wait.node), to));
        }
        edges[start..].sort_unstable_by_key(|edge| edge.from);
    }
    if plan.edges.is_empty() {
        return Ok(thin::reduce_sorted(edges));
    }
    let special = plan.edges.iter().filter(|edge| !edge.data.is_ordinary());
    let replaced = BTreeSet::from_iter(special.map(|edge| Edge::new(edge.from, edge.to)));
    edges.retain(|edge| !replaced.contains(edge));
    edges.extend(&plan.edges);
    Ok(reduce_in(&sorted(plan, &edges)?, edges))
}

/// The plan's edges, sorted, without repeats or those that a path of ordinary edges implies.
///
/// Edges with data all stay. The time is linear: on a vast tangle, some redundant edges stay too.
pub fn reduce(plan: &Plan) -> Result<Vec<Edge>, Cycle> {
    Ok(reduce_in(&topological(plan)?, plan.edges.clone()))
}

/// A legal order to run the nodes in: always the lowest id that is ready.
pub fn topological(plan: &Plan) -> Result<Vec<NodeId>, Cycle> {
    sorted(plan, &plan.edges)
}

/// A legal order picked by `seed`. Every legal order has a chance.
pub fn shuffled(plan: &Plan, seed: u64) -> Result<Vec<NodeId>, Cycle> {
    // Ranks drawn once hold a node back behind whole chains far more often than a fresh draw at
    // each step would, and that is what shows a missing edge.
    let mut ranks: Vec<u32> = plan.ids().map(|id| id.0).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut ranks);
    by_rank(plan, &plan.edges, |node| ranks[node as usize])
}

/// A legal order that always takes the highest id that is ready.
pub(crate) fn contrary(plan: &Plan) -> Result<Vec<NodeId>, Cycle> {
    by_rank(plan, &plan.edges, |node| !node)
}

/// Each node's index in `order`.
pub(crate) fn positions(order: &[NodeId]) -> Vec<u32> {
    let mut positions = vec![0; order.len()];
    for (position, node) in (0..).zip(order) {
        positions[node.index()] = position;
    }
    positions
}

fn sorted(plan: &Plan, edges: &[Edge]) -> Result<Vec<NodeId>, Cycle> {
    if edges.iter().all(|edge| edge.from < edge.to) {
        return Ok(plan.ids().collect());
    }
    by_rank(plan, edges, |node| node)
}

fn by_rank(plan: &Plan, edges: &[Edge], rank: impl Fn(u32) -> u32) -> Result<Vec<NodeId>, Cycle> {
    let count = plan.nodes.len();
    let after = Links::after(count, edges);
    let mut waiting = vec![0u32; count];
    for edge in edges {
        waiting[edge.to.index()] += 1;
    }
    let entry = |node| Reverse((rank(node), node));
    let roots = plan.ids().filter(|id| waiting[id.index()] == 0);
    let mut ready: BinaryHeap<_> = roots.map(|id| entry(id.0)).collect();
    let mut order = Vec::with_capacity(count);
    while let Some(Reverse((_, node))) = ready.pop() {
        order.push(NodeId(node));
        for &next in after.of(node) {
            waiting[next as usize] -= 1;
            if waiting[next as usize] == 0 {
                ready.push(entry(next));
            }
        }
    }
    match plan.ids().find(|id| waiting[id.index()] > 0) {
        None => Ok(order),
        Some(stuck) => Err(cycle_above(plan, edges, &waiting, stuck)),
    }
}

/// Every node still waiting waits for another such node, so walking back must come round.
fn cycle_above(plan: &Plan, edges: &[Edge], waiting: &[u32], stuck: NodeId) -> Cycle {
    let mut waits_for = vec![NodeId(u32::MAX); waiting.len()];
    for edge in edges.iter().filter(|edge| waiting[edge.from.index()] > 0) {
        waits_for[edge.to.index()] = waits_for[edge.to.index()].min(edge.from);
    }
    let inside = waiting
        .iter()
        .fold(stuck, |node, _| waits_for[node.index()]);
    let back = |node: &NodeId| Some(waits_for[node.index()]).filter(|&next| next != inside);
    let mut nodes: Vec<_> = std::iter::successors(Some(inside), back)
        .map(|node| (node, plan[node].name.clone()))
        .collect();
    nodes.reverse();
    let lowest = (0..nodes.len()).min_by_key(|&at| nodes[at].0).unwrap_or(0);
    nodes.rotate_left(lowest);
    Cycle { nodes }
}
