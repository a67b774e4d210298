//! That no order was given up where a node with undeclared accesses could see it.

use super::nodes::Roles;
use super::paths::{Graph, Search};
use super::{Budget, Fault, Verdict};
use crate::graph::Kind;
use crate::ir::Map;
use crate::{NodeId, Plan};

/// The members of segments that hold two working nodes with a path between them.
pub(super) fn reordered(before: &Plan, map: &Map, roles: &Roles) -> Verdict<Vec<bool>> {
    let count = before.nodes.len();
    if map.segments.is_empty() {
        return Ok(vec![false; count]);
    }
    let graph = Graph::new(before)?;
    let segment = |node: u32| roles.members[node as usize].map(|(segment, _)| segment as usize);
    let works = |node: u32| !matches!(before[NodeId(node)].kind, Kind::Empty);
    let (mut late, mut ordered) = (vec![false; count], vec![false; map.segments.len()]);
    for &node in &graph.order {
        let Some(own) = segment(node) else { continue };
        let mut inside = graph.waits(node).filter(|&wait| segment(wait) == Some(own));
        let follows = inside.any(|wait| works(wait) || late[wait as usize]);
        late[node as usize] = follows;
        ordered[own] |= follows && works(node);
    }
    let is_reordered = |node| works(node) && segment(node).is_some_and(|own| ordered[own]);
    Ok((0..count as u32).map(is_reordered).collect())
}

fn may_look(kind: &Kind) -> bool {
    match kind {
        Kind::Conditional(_) | Kind::MemOps | Kind::Other(_) => true,
        Kind::Kernel(kernel) => kernel.accesses.is_none(),
        other => (other.bodies().iter().flat_map(|body| &body.nodes)).any(|it| may_look(&it.kind)),
    }
}

/// Confirms that each node which may look comes before or after each other one that is `reordered`.
pub(super) fn confirm(before: &Plan, reordered: &[bool]) -> Verdict {
    let looks = Vec::from_iter(before.nodes.iter().map(|node| may_look(&node.kind)));
    if !(reordered.contains(&true) && looks.contains(&true)) {
        return Ok(());
    }
    let graph = Graph::with(before, |data| data.orders_ends())?;
    let (mut search, mut budget) = (Search::new(&graph), Budget::for_paths(before));

    // The two sorts come in runs, and each run must follow the whole of the last. Of each, only the
    // nodes that no other is known to follow are listed.
    let (mut last_run, mut run, mut run_sort) = (Vec::new(), Vec::new(), (false, false));
    for &node in &graph.order {
        let sort = (looks[node as usize], reordered[node as usize]);
        if sort == (false, false) {
            continue;
        }
        if std::mem::replace(&mut run_sort, sort) != sort || sort == (true, true) {
            last_run = std::mem::take(&mut run);
        }
        match run.last_mut() {
            Some(last) if search.precedes(*last, node, &mut budget)? => *last = node,
            _ => {
                budget.spend(last_run.len() as u64)?;
                for &earlier in &last_run {
                    Fault::Seen
                        .unless(search.precedes(earlier, node, &mut budget)?, NodeId(node))?;
                }
                run.push(node);
            }
        }
    }
    Ok(())
}
