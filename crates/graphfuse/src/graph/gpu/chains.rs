//! Finding the chains of small nodes in which each may start while the one before is still ending.
//!
//! Such a programmatic edge leads only into a kernel that waits before it touches memory: one that is
//! declared to, or a batch's. A graph without a kernel that is so declared has no chains.

use graphfuse_plan::NodeId;
use graphfuse_plan::graph::{Edge, Kind, Place};

use crate::graph::level::Payload;
use crate::graph::view::View;
use crate::kernel::KernelCall;

/// In a larger grid, blocks that have started early cost the running ones more than the gap did.
pub(super) const MOST_THREADS: u64 = 65_536;
/// What a kernel of that many threads moves, at a float each.
const MOST_BYTES: u64 = 4 * MOST_THREADS;

/// Where a node stands.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Link {
    First,
    /// It has one edge in, from the node before it in its chain.
    Later,
}

#[derive(Clone, Copy, PartialEq)]
enum Member {
    Kernel { waits: bool },
    Ops,
}

pub(super) fn is_small(call: &KernelCall) -> bool {
    call.is_ordinary() && call.launch.threads() <= MOST_THREADS
}

fn member(view: View<'_>, id: NodeId) -> Option<Member> {
    let (node, item) = view.node(id);
    match (item.map_or(&Payload::Ops, |it| &it.payload), &node.kind) {
        _ if !node.enabled => None,
        (Payload::Kernel(call), _) => is_small(call).then(|| Member::Kernel {
            waits: call.kernel.waits(),
        }),
        (Payload::Ops, Kind::Transfer(_) | Kind::Batch(_)) => {
            let mut uses = item.iter().flat_map(|it| &it.uses);
            let bytes =
                (node.kind.ops().iter()).fold(0u64, |sum, op| sum.saturating_add(op.dst().bytes()));
            let is_near = uses.all(|it| matches!(it.allocation.place, Place::Device(_)));
            (is_near && (1..=MOST_BYTES).contains(&bytes)).then_some(Member::Ops)
        }
        _ => None,
    }
}

/// Each node's place in its chain, if it has one. The list is empty if none has. `edges` has none twice.
pub(super) fn find(view: View<'_>, edges: &[Edge]) -> Vec<Option<Link>> {
    const WAITING: Option<Member> = Some(Member::Kernel { waits: true });
    if !view.has_waiting_kernel() {
        return Vec::new();
    }
    let mut members = Vec::from_iter(view.plan.ids().map(|id| member(view, id)));
    let mut degrees = vec![[0u32; 2]; members.len()];
    for edge in edges {
        degrees[edge.to.index()][0] += 1;
        degrees[edge.from.index()][1] += 1;
        // Behind the user's own programmatic edge, a kernel may read older bytes before it waits.
        if !edge.data.is_ordinary() {
            (members[edge.from.index()], members[edge.to.index()]) = (None, None);
        }
    }
    let (mut next, mut has_earlier) = (vec![None; members.len()], vec![false; members.len()]);
    for (from, to) in edges.iter().map(|it| (it.from.index(), it.to.index())) {
        let can_wait = [WAITING, Some(Member::Ops)].contains(&members[to]);
        if can_wait && members[from].is_some() && (degrees[from][1], degrees[to][0]) == (1, 1) {
            (next[from], has_earlier[to]) = (Some(to), true);
        }
    }
    let mut links = vec![None; members.len()];
    for first in (0..members.len()).filter(|&it| !has_earlier[it] && next[it].is_some()) {
        let chain = std::iter::successors(Some(first), |&it| next[it]);
        if chain.clone().any(|it| members[it] == WAITING) {
            chain.for_each(|it| {
                links[it] = Some(if it == first {
                    Link::First
                } else {
                    Link::Later
                })
            });
        }
    }
    links
}
