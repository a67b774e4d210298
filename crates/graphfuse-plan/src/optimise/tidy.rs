//! Removing empty nodes and redundant edges.

use super::assemble::Assembly;
use super::{Fate, Origin};
use crate::NodeId;
use crate::graph::{Edge, Kind};
use crate::order::{self, Cycle, Links};

/// Removes the new empty nodes that save no edges, and with `all` the original's too, and then the
/// redundant edges. Gives a legal order of what is left.
pub(super) fn tidy(new: &mut Assembly, all: bool) -> Result<Vec<NodeId>, Cycle> {
    new.plan.edges.sort_unstable();
    new.plan.edges.dedup();
    let mut order = order::topological(&new.plan)?;
    if new
        .plan
        .nodes
        .iter()
        .any(|node| matches!(node.kind, Kind::Empty))
    {
        let removed = bypass(new, &order, all);
        renumber(new, &mut order, &removed);
    }
    if all {
        new.plan.edges = order::reduce_in(&order, std::mem::take(&mut new.plan.edges));
    }
    Ok(order)
}

/// Leads the edges round each empty node where that takes no more of them, and says which those are.
fn bypass(new: &mut Assembly, order: &[NodeId], all: bool) -> Vec<bool> {
    let count = order.len();
    let (ordinary, mut edges): (Vec<Edge>, Vec<Edge>) = new
        .plan
        .edges
        .iter()
        .partition(|edge| edge.data.is_ordinary());
    let mut special = vec![false; count];
    for edge in &edges {
        (special[edge.from.index()], special[edge.to.index()]) = (true, true);
    }
    let (before, after) = (
        Links::before(count, &ordinary),
        Links::after(count, &ordinary),
    );
    let mut removed = vec![false; count];
    // For a removed node, the nodes that stand in for it.
    let mut stand_ins = vec![Vec::new(); count];
    let mut waits = Vec::new();
    for &id in order {
        for &from in before.of(id.0) {
            let theirs = &mut stand_ins[from as usize];
            if !removed[from as usize] {
                waits.push(from);
            } else if after.of(from).len() > 1 {
                waits.extend_from_slice(theirs);
            } else {
                if theirs.len() > waits.len() {
                    std::mem::swap(theirs, &mut waits);
                }
                waits.extend(std::mem::take(theirs));
            }
        }
        let ours = all || new.map.origins[id.index()] == Origin::Join;
        if ours && matches!(new.plan[id].kind, Kind::Empty) && !special[id.index()] {
            let next = after.of(id.0);
            if next.len() > 1 {
                waits.sort_unstable();
                waits.dedup();
            }
            // The driver allows one edge between two nodes, so none may come beside one with data.
            let any_special = |nodes: &[u32]| nodes.iter().any(|&node| special[node as usize]);
            if waits.len() * next.len() <= waits.len() + next.len()
                && !(any_special(next) && any_special(&waits))
            {
                removed[id.index()] = true;
                stand_ins[id.index()] = std::mem::take(&mut waits);
                continue;
            }
        }
        waits.sort_unstable();
        waits.dedup();
        edges.extend(waits.drain(..).map(|from| Edge::new(NodeId(from), id)));
    }
    new.plan.edges = edges;
    removed
}

fn renumber(new: &mut Assembly, order: &mut Vec<NodeId>, removed: &[bool]) {
    fn without<T>(list: &mut Vec<T>, removed: &[bool]) {
        let mut removed = removed.iter();
        list.retain(|_| removed.next() == Some(&false));
    }
    let mut next = 0;
    let number = |&removed: &bool| {
        let after = next + u32::from(!removed);
        NodeId(std::mem::replace(&mut next, after))
    };
    let ids: Vec<_> = removed.iter().map(number).collect();
    without(&mut new.plan.nodes, removed);
    without(&mut new.map.origins, removed);
    without(&mut new.loads, removed);
    order.retain(|id| !removed[id.index()]);
    for fate in &mut new.map.fates {
        match fate.node() {
            Some(node) if removed[node.index()] => *fate = Fate::Removed,
            _ => fate.renumber(|node| ids[node.index()]),
        }
    }
    let ends = new
        .plan
        .edges
        .iter_mut()
        .flat_map(|edge| [&mut edge.from, &mut edge.to]);
    let branches = new
        .map
        .segments
        .iter_mut()
        .flat_map(|it| it.branches.iter_mut().flatten());
    for id in ends.chain(branches).chain(order) {
        *id = ids[id.index()];
    }
}
