//! Nodes that touch the same bytes with no order between them.

use std::ops::Range;

use super::{Conflicts, Cycle, Role, Touches, positions, reach, topological};
use crate::graph::{Node, NodeId, Plan};

/// Two nodes that no path joins, and that touch the same bytes, at least one of them writing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hazard {
    /// The one that comes first in [`topological`] order.
    pub first: NodeId,
    /// The other.
    pub second: NodeId,
    /// Addresses that both touch: the first such run of one region of each.
    pub bytes: Range<u64>,
}

/// What [`hazards`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hazards {
    /// Edges from each `first` to its `second` would leave no hazard. Pairs that those edges would
    /// order along the way may be left out.
    pub found: Vec<Hazard>,
    /// False if the plan was too tangled to search in linear time, so that there may be more.
    pub complete: bool,
}

/// Finds races among the known accesses of enabled nodes. Any edge counts as order.
pub fn hazards(plan: &Plan) -> Result<Hazards, Cycle> {
    let order = topological(plan)?;
    let position = positions(&order);
    let mut edges: Vec<_> = plan
        .edges
        .iter()
        .map(|edge| (position[edge.from.index()], position[edge.to.index()]))
        .collect();
    edges.sort_unstable();

    let mut touches = Touches::with_capacity(order.len());
    for &node in &order {
        let Node { kind, enabled, .. } = &plan[node];
        touches.push(|node| *enabled && kind.each_access(|access| node.add(access)));
    }
    let mut conflicts = Conflicts::new(&touches);
    let mut suspects = Vec::new();
    for to in 0..order.len() as u32 {
        conflicts.next(Role::Ordinary);
        let indirect = conflicts
            .clashes()
            .filter(|&(from, _)| edges.binary_search(&(from, to)).is_err());
        suspects.extend(indirect.map(|(from, regions)| ((from, to), regions)));
    }
    let mut asked: Vec<_> = suspects.iter().map(|&(pair, _)| pair).collect();
    asked.sort_unstable();
    let answers = reach::detours(order.len(), &edges, &asked);

    let mut hazards = Hazards {
        found: Vec::new(),
        complete: true,
    };
    for (pair, regions) in suspects {
        match (
            answers[asked.partition_point(|&other| other < pair)],
            regions,
        ) {
            (Some(true), _) => {}
            (Some(false), Some([a, b])) => {
                hazards.found.extend(a.first_shared(&b).map(|bytes| Hazard {
                    first: order[pair.0 as usize],
                    second: order[pair.1 as usize],
                    bytes,
                }))
            }
            _ => hazards.complete = false,
        }
    }
    Ok(hazards)
}
