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
    let link = |to: NodeId| Edge::new(NodeId(to.0 - 1), to);
    each_follows(plan, |id| tied[id]).then(|| plan.ids().skip(1).map(link).collect())
}

/// Whether each node is `tied` to the one before, or conflicts with it. False may also mean unknown.
pub(crate) fn each_follows(plan: &Plan, tied: impl Fn(usize) -> bool) -> bool {
    let (mut before, mut now) = (Listed::default(), Listed::default());
    (1..plan.nodes.len()).filter(|&id| !tied(id)).all(|id| {
        std::mem::swap(&mut before, &mut now);
        before.list(plan, id - 1);
        now.list(plan, id);
        before.conflicts_with(&now)
    })
}

/// One node's accesses.
#[derive(Default)]
struct Listed {
    id: Option<usize>,
    accesses: Vec<Access>,
    is_barrier: bool,
}

impl Listed {
    #[inline]
    fn list(&mut self, plan: &Plan, id: usize) {
        if self.id.replace(id) != Some(id) {
            self.accesses.clear();
            self.is_barrier = !plan.nodes[id].kind.accesses(&mut self.accesses);
        }
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.accesses, &other.accesses);
        let clash = |a: &Access, b: &Access| (a.writes || b.writes) && a.region.overlaps(&b.region);
        (self.is_barrier || other.is_barrier)
            || ours.len() * theirs.len() <= MOST_PAIRS
                && ours.iter().any(|a| theirs.iter().any(|b| clash(a, b)))
    }
}
