//! Finding the nodes that another may be watching while they run.
//!
//! A kernel with undeclared accesses may wait for a flag that another branch sets after its data.
//! Fills and copies that such a *watcher* can run beside must land in the order given, although they
//! share no byte.

use crate::graph::{Edge, Kind};
use crate::order::Links;
use crate::{NodeId, Plan};

/// The steps that searches may take for each node and edge. Past that, a node counts as watched.
const STEPS: usize = 64;

/// Whether it may look at device memory that it has not declared.
fn watches(kind: &Kind) -> bool {
    match kind {
        Kind::Kernel(kernel) => kernel.accesses.is_none(),
        Kind::Child(body) => body.nodes.iter().any(|node| watches(&node.kind)),
        Kind::MemOps | Kind::Conditional(_) | Kind::Other(_) => true,
        _ => false,
    }
}

/// For each node, whether a watcher other than itself may run beside it. `order` is topological.
pub(super) fn watched(plan: &Plan, order: &[NodeId]) -> Vec<bool> {
    let watchers = Vec::from_iter(plan.nodes.iter().map(|node| watches(&node.kind)));
    let mut watched = vec![false; order.len()];
    if watchers.contains(&true) {
        let edges = plan.edges.iter().filter(|edge| edge.data.orders_ends());
        let edges: Vec<Edge> = edges.copied().collect();
        let ids = order.iter().map(|id| id.0);
        let budget = STEPS * (order.len() + edges.len());
        let before = Links::before(order.len(), &edges);
        sweep(ids.clone(), &before, &watchers, budget, &mut watched);
        let after = Links::after(order.len(), &edges);
        sweep(ids.rev(), &after, &watchers, budget, &mut watched);
    }
    watched
}

/// Marks each node that does not lead, along `links`, to every watcher before it in `order`.
///
/// A watcher is *open* until a later one leads to it, so only the open ones need to be found.
fn sweep(
    order: impl Iterator<Item = u32>,
    links: &Links,
    watchers: &[bool],
    mut budget: usize,
    watched: &mut [bool],
) {
    let count = watchers.len();
    // Whether a watcher leads to it, and how many watchers there were when it led to them all.
    let (mut covered, mut complete_at) = (vec![false; count], vec![0; count]);
    let (mut seen_by, mut stack) = (vec![u32::MAX; count], Vec::new());
    let (mut passed, mut open) = (0, 0);
    for node in order {
        let inherits = |&near: &u32| complete_at[near as usize] == passed;
        let mut missing = match links.of(node).iter().any(inherits) {
            true => 0,
            false => open,
        };
        stack.push(node);
        while let Some(at) = stack.pop().filter(|_| missing > 0 && budget > 0) {
            budget = budget.saturating_sub(links.of(at).len());
            for near in links.of(at).iter().map(|&near| near as usize) {
                if !covered[near] && std::mem::replace(&mut seen_by[near], node) != node {
                    match watchers[near] {
                        true => missing -= 1,
                        false => stack.push(near as u32),
                    }
                }
            }
        }
        stack.clear();

        if watchers[node as usize] {
            (passed, open) = (passed + 1, open + 1);
            stack.extend(links.of(node));
            while let Some(at) = stack.pop().map(|at| at as usize) {
                match (std::mem::replace(&mut covered[at], true), watchers[at]) {
                    (true, _) => {}
                    (false, true) => open -= 1,
                    (false, false) => stack.extend(links.of(at as u32)),
                }
            }
        }
        match missing {
            0 => complete_at[node as usize] = passed,
            _ => watched[node as usize] = true,
        }
    }
}
