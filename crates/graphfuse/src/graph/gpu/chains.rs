//! Which nodes of a built graph can be in a [chain](graphfuse_plan::programmatic).

use graphfuse_plan::graph::{Edge, Kind, Place};
use graphfuse_plan::programmatic::{Link, MOST_THREADS, Member, chains};
use graphfuse_plan::{NodeId, Op, Region};

use crate::graph::level::Payload;
use crate::graph::view::View;
use crate::kernel::KernelCall;

/// What the largest kernel in a chain moves, at a float a thread.
const MOST_BYTES: u64 = 4 * MOST_THREADS;

pub(super) fn is_small(call: &KernelCall) -> bool {
    call.is_ordinary() && call.launch.threads() <= MOST_THREADS
}

/// Whether a lone fill or copy loses more in our kernel than its edges win. A copy does unless it is one
/// run of whole 16-byte words, and either does in a graph of two nodes, whose launch sets the pace.
fn stays_plain(op: &Op, nodes: usize) -> bool {
    let is_ragged =
        |it: Region| !it.is_contiguous() || !(it.start() | it.bytes()).is_multiple_of(16);
    nodes == 2 || op.src().is_some() && op.sides().any(is_ragged)
}

fn member(view: View<'_>, id: NodeId) -> Option<Member> {
    let (node, item) = view.node(id);
    match (item.map_or(&Payload::Ops, |it| &it.payload), &node.kind) {
        _ if !node.enabled => None,
        (Payload::Kernel(call), _) if is_small(call) => Some(if call.kernel.waits() {
            Member::Waiting
        } else {
            Member::Kernel
        }),
        (Payload::Ops, Kind::Transfer(_) | Kind::Batch(_)) => {
            if matches!(node.kind.ops(), [op] if stays_plain(op, view.plan.nodes.len())) {
                return None;
            }
            let mut uses = item.iter().flat_map(|it| &it.uses);
            let bytes =
                (node.kind.ops().iter()).fold(0u64, |sum, op| sum.saturating_add(op.dst().bytes()));
            let is_near = uses.all(|it| matches!(it.allocation.place, Place::Device(_)));
            (is_near && (1..=MOST_BYTES).contains(&bytes)).then_some(Member::Batch)
        }
        _ => None,
    }
}

/// Each node's place in its chain, if it has one. The list is empty if no kernel waits.
pub(super) fn find(view: View<'_>, edges: &[Edge]) -> Vec<Option<Link>> {
    if !view.has_waiting_kernel() {
        return Vec::new();
    }
    let mut members = Vec::from_iter(view.plan.ids().map(|id| member(view, id)));
    // An update may put any kernel behind the user's own programmatic edge.
    for edge in edges.iter().filter(|it| !it.data.is_ordinary()) {
        members[edge.to.index()] = None;
    }
    chains(members, edges)
}
