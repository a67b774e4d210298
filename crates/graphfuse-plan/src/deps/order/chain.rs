//! Seeing at a glance that a plan can only run in the order of its ids, as most of a stream's work can.

use crate::Region;
use crate::graph::{Access, Accesses, Edge, Kind, NodeId, Plan};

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
        let (first, second) = (&pair[0].kind, &pair[1].kind);
        (takes_output_of(first, second) || follows(first, second, &mut before)).then_some(())?;
    }
    let link = |to: u32| Edge::new(NodeId(to - 1), NodeId(to));
    Some((1..plan.nodes.len() as u32).map(link).collect())
}

/// The commonest way to [follow](follows): two kernels, of which the second touches the first's last output.
fn takes_output_of(first: &Kind, second: &Kind) -> bool {
    fn declared(kind: &Kind) -> Option<&Accesses> {
        match kind {
            Kind::Kernel(kernel) => kernel.accesses.as_ref(),
            _ => None,
        }
    }
    let output = declared(first).and_then(|it| it.writes().last());
    output.zip(declared(second)).is_some_and(|(output, ours)| {
        let touches = |all: &[Region]| all.iter().any(|it| it.overlaps(output));
        touches(ours.reads()) || touches(ours.writes())
    })
}

/// Whether `second` is seen to need an edge from `first`. `before` is room to work in.
fn follows(first: &Kind, second: &Kind, before: &mut Vec<Access>) -> bool {
    before.clear();
    if !first.each_access(|access| before.push(access)) {
        return true;
    }
    let (mut pairs, mut follows) = (0, false);
    let is_known = second.each_access(|ours| {
        let clashes = |it: &Access| it.conflicts_with(&ours);
        pairs += before.len();
        follows = follows || pairs <= MOST_PAIRS && before.iter().any(clashes);
    });
    follows || !is_known
}
