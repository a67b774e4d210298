//! Seeing at a glance that a plan can only run in the order of its ids, as most of a stream's work can.

use crate::graph::{Access, Edge, NodeId, Plan};

/// Two nodes with more pairs of regions are left to the index, which does not try each pair.
const MOST_PAIRS: usize = 256;

/// The plan's one chain, if each node must follow the one before and every edge is an ordinary forward one.
pub(super) fn edges(plan: &Plan) -> Option<Vec<Edge>> {
    let mut tied = vec![false; plan.nodes.len()];
    for edge in &plan.edges {
        (edge.from < edge.to && edge.data.is_ordinary()).then_some(())?;
        tied[edge.to.index()] |= edge.from.0 + 1 == edge.to.0;
    }
    let mut before = Vec::new();
    for (pair, _) in (plan.nodes.windows(2).zip(tied.iter().skip(1))).filter(|(_, tied)| !**tied) {
        before.clear();
        if !pair[0].kind.each_access(|access| before.push(access)) {
            continue;
        }
        let (mut pairs, mut follows) = (0, false);
        let is_known = pair[1].kind.each_access(|ours| {
            let clashes =
                |it: &Access| (it.writes || ours.writes) && it.region.overlaps(&ours.region);
            pairs += before.len();
            follows = follows || pairs <= MOST_PAIRS && before.iter().any(clashes);
        });
        (follows || !is_known).then_some(())?;
    }
    let link = |to: u32| Edge::new(NodeId(to - 1), NodeId(to));
    Some((1..plan.nodes.len() as u32).map(link).collect())
}
