//! Removing the edges that longer paths imply.

use super::{positions, reach};
use crate::graph::{Edge, NodeId};

/// One bit for each of the nodes just before some node, the nearest lowest.
type Window = u128;

/// `edges` sorted, without repeats, and without ordinary edges that a longer ordinary path implies.
/// `order` must be a legal one.
pub(crate) fn reduce_in(order: &[NodeId], mut edges: Vec<Edge>) -> Vec<Edge> {
    if edges.iter().all(|edge| edge.from <= edge.to) {
        return reduce_forward(edges);
    }
    let rename = |edges: &mut [Edge], name: &dyn Fn(NodeId) -> NodeId| {
        for edge in &mut *edges {
            (edge.from, edge.to) = (name(edge.from), name(edge.to));
        }
    };
    let position = positions(order);
    rename(&mut edges, &|id| NodeId(position[id.index()]));
    edges = reduce_forward(edges);
    rename(&mut edges, &|at| order[at.index()]);
    edges.sort_unstable();
    edges
}

/// The same for edges that each lead to a higher id.
fn reduce_forward(mut edges: Vec<Edge>) -> Vec<Edge> {
    // The given and the inferred edges often come as two sorted runs, which this sort only merges.
    edges.sort();
    edges.dedup();
    reduce_sorted(edges)
}

/// The same for such edges that are also sorted, and have no repeats.
///
/// Every path between two nodes lies between them, so a [`Window`] settles all but the long edges.
pub(super) fn reduce_sorted(mut edges: Vec<Edge>) -> Vec<Edge> {
    // Only a node with two edges into it can have one to spare.
    if edges.windows(2).all(|pair| pair[0].to != pair[1].to) {
        return edges;
    }
    let count = edges[edges.len() - 1].to.index() + 1;
    let mut ancestors: Vec<Window> = vec![0; count];
    let (mut spare, mut long) = (Vec::with_capacity(edges.len()), Vec::new());
    for into in edges.chunk_by(|a, b| a.to == b.to) {
        let (start, mut known): (_, Window) = (spare.len(), 0);
        spare.resize(start + into.len(), false);
        // A detour ends in a shorter edge, so those come first.
        for (edge, spare) in into.iter().zip(&mut spare[start..]).rev() {
            let skipped = edge.to.0 - edge.from.0 - 1;
            if !edge.data.is_ordinary() {
                continue;
            } else if skipped < Window::BITS {
                *spare = known >> skipped & 1 == 1;
                known |= (ancestors[edge.from.index()] << 1 | 1) << skipped;
            } else if into.len() > 1 {
                long.push((edge.from.0, edge.to.0));
            }
        }
        ancestors[into[0].to.index()] = known;
    }
    let mut spare = spare.into_iter();
    edges.retain(|_| spare.next() == Some(false));
    if !long.is_empty() {
        drop_detoured(count, &mut edges, long);
    }
    edges
}

/// Removes those of the ordinary edges `asked` that a longer path implies.
fn drop_detoured(count: usize, edges: &mut Vec<Edge>, mut asked: Vec<(u32, u32)>) {
    let ordinary = edges.iter().filter(|edge| edge.data.is_ordinary());
    let pairs = Vec::from_iter(ordinary.map(|edge| (edge.from.0, edge.to.0)));
    asked.sort_unstable();
    let answers = reach::detours(count, &pairs, &asked);
    let detoured = (asked.iter().zip(answers)).filter(|(_, detour)| *detour == Some(true));
    let mut spare =
        Vec::from_iter(detoured.map(|(&(from, to), _)| Edge::new(NodeId(from), NodeId(to))));
    spare.sort_unstable();
    let mut spare = spare.iter().peekable();
    edges.retain(|edge| spare.next_if_eq(&edge).is_none());
}
