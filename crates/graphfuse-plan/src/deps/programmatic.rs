//! Finding the chains of small nodes in which each may start while the one before is still ending.
//!
//! Such a programmatic edge leads only into a kernel that waits before it touches memory: one that is
//! declared to, or a batch's. Branches end a chain, since what the driver makes of them is not known.

use crate::graph::Edge;

/// In a larger grid, blocks that have started early cost the running ones more than the gap did.
pub const MOST_THREADS: u64 = 65_536;

/// A node that is small enough for a chain.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Member {
    /// A kernel that is not known to wait, and so can only begin a chain.
    Kernel,
    /// A kernel that is declared to wait.
    Waiting,
    /// Fills and copies, which can be made to wait.
    Batch,
}

/// Where a node stands in its chain.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Link {
    /// Its edges in stay as they are.
    First,
    /// It has one edge in, from the node before it.
    Later,
}

/// Each node's place, if it is in a chain. Every chain has a [`Member::Waiting`]. `edges` has none twice.
pub fn chains(mut members: Vec<Option<Member>>, edges: &[Edge]) -> Vec<Option<Link>> {
    // Behind somebody else's programmatic edge, a kernel may read older bytes before it waits.
    let unknown = |edge: &&Edge| {
        !edge.data.is_ordinary() && members[edge.to.index()] != Some(Member::Waiting)
    };
    for edge in Vec::from_iter(edges.iter().filter(unknown)) {
        (members[edge.from.index()], members[edge.to.index()]) = (None, None);
    }
    let (mut ins, mut outs) = (vec![0u32; members.len()], vec![0u32; members.len()]);
    for edge in edges {
        ins[edge.to.index()] += 1;
        outs[edge.from.index()] += 1;
    }
    let (mut next, mut is_later) = (vec![None; members.len()], vec![false; members.len()]);
    for edge in edges.iter().filter(|it| it.data.orders_ends()) {
        let (from, to) = (edge.from.index(), edge.to.index());
        let can_wait = matches!(members[to], Some(Member::Waiting | Member::Batch));
        if can_wait && members[from].is_some() && (outs[from], ins[to]) == (1, 1) {
            (next[from], is_later[to]) = (Some(to), true);
        }
    }
    let mut links = vec![None; members.len()];
    for first in (0..members.len()).filter(|&it| !is_later[it] && next[it].is_some()) {
        let chain = std::iter::successors(Some(first), |&it| next[it]);
        if chain.clone().any(|it| members[it] == Some(Member::Waiting)) {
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
