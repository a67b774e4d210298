//! Confirming that an optimised plan does what the original does.
//!
//! This shares no logic with the passes or with [`order`](crate::order): it has its own sorting,
//! paths, geometry and idea of what may move. It reads the [`Map`] as a claim, and confirms that
//!
//! - every node is kept unchanged, or is exactly its share of a batch's entry, or may be dropped;
//! - all order between a rewritten segment and the rest, and within the rest, still holds;
//! - nothing has come to wait for a node that must keep its order;
//! - no node with undeclared accesses can run beside a segment whose own order may have changed;
//! - within a segment, any two accesses that conflict still come in the same order, a copy that
//!   became a fill read nothing but that fill's bytes, and no byte of a dropped write is ever read.

mod bytes;
mod cells;
mod elements;
mod events;
mod expansion;
mod fusion;
mod nodes;
mod paths;
mod races;
mod reduction;
mod sequence;
mod unseen;

use std::fmt;

pub use expansion::Expansion;
pub use fusion::{Claim, fusion};

use crate::ir::{Fate, Map};
use crate::{NodeId, Plan};

/// Why the checker refused a plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Objection {
    /// The way into the original, to the plan that it is about.
    pub within: Vec<(NodeId, u32)>,
    /// The original's node that it is about, if it is about one.
    pub node: Option<NodeId>,
    /// What is wrong.
    pub fault: Fault,
}

/// What can be wrong with an optimised plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Fault {
    /// The map does not describe the two plans.
    Map,
    /// A node was changed or lost.
    Changed,
    /// A batch's entry does not do what the nodes in it did.
    Entry,
    /// A node that must keep its order was moved.
    Moved,
    /// An edge with data was added, changed or lost.
    EdgeData,
    /// The edges form a cycle.
    Cycle,
    /// A node no longer waits for one that it must.
    LostOrder,
    /// A node has come to wait for one that must keep its order, which could deadlock.
    NewOrder,
    /// Two nodes that touch the same bytes are no longer in order.
    Race,
    /// Nodes lost their order where a node with undeclared accesses may see that.
    Seen,
    /// A write was dropped although its bytes can be read.
    LiveWrite,
    /// A copy became a fill although its source may hold other bytes.
    NotFilled,
    /// A generated kernel does not do what its operators did.
    Kernel,
    /// Confirming the plan would take too long.
    TooTangled,
}

impl fmt::Display for Objection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the graph runs as it was given, since ")?;
        f.write_str(match self.fault {
            Fault::Map => "the optimiser's record does not fit its result",
            Fault::Changed => "the optimiser changed or lost a node",
            Fault::Entry => "the optimiser made a wrong batch entry",
            Fault::Moved => "the optimiser moved a node that must keep its order",
            Fault::EdgeData => "the optimiser changed an edge with data",
            Fault::Cycle => "the optimiser made a cycle",
            Fault::LostOrder => "the optimiser lost an edge",
            Fault::NewOrder => "the optimiser added a wait that could deadlock",
            Fault::Race => "the optimiser reordered nodes that touch the same bytes",
            Fault::Seen => "the optimiser reordered nodes that another may be watching",
            Fault::LiveWrite => "the optimiser dropped a write that can be read",
            Fault::NotFilled => "the optimiser took a copy for a fill",
            Fault::Kernel => "a generated kernel does not do what its operators did",
            Fault::TooTangled => "its optimised form would take too long to check",
        })?;
        if let Some(node) = self.node {
            write!(f, ", at node {}", node.0)?;
        }
        for (node, body) in self.within.iter().rev() {
            write!(f, ", in body {body} of node {}", node.0)?;
        }
        f.write_str(match self.fault {
            Fault::TooTangled => "\nhelp: results are not affected; fewer pitches in one allocation, or fewer edges, make it simpler",
            _ => "\nhelp: results are not affected, but this is a bug in graphfuse: please report it",
        })
    }
}

impl std::error::Error for Objection {}

type Verdict<T = ()> = Result<T, Objection>;

impl Fault {
    fn at(self, node: impl Into<Option<NodeId>>) -> Objection {
        Objection {
            within: Vec::new(),
            node: node.into(),
            fault: self,
        }
    }

    fn unless(self, holds: bool, node: impl Into<Option<NodeId>>) -> Verdict {
        if holds { Ok(()) } else { Err(self.at(node)) }
    }
}

/// The steps left before the checker gives up, which keeps its time linear.
struct Budget(u64);

impl Budget {
    /// For searches along the edges of `plan`.
    fn for_paths(plan: &Plan) -> Self {
        Self((1 << 25) + 512 * (plan.nodes.len() + plan.edges.len()) as u64)
    }

    fn spend(&mut self, steps: u64) -> Verdict {
        self.0 = self
            .0
            .checked_sub(steps)
            .ok_or_else(|| Fault::TooTangled.at(None))?;
        Ok(())
    }
}

/// Confirms that every run of `after` leaves what some run of `before` leaves, and shows every kept
/// node what it saw there. A map that a [`Patch`](crate::optimise::Patch) has changed may be refused.
pub fn check(before: &Plan, after: &Plan, map: &Map) -> Result<(), Objection> {
    check_level(before, after, map).map(drop)
}

/// Tells whether some order in it, at any depth, may have changed.
fn check_level(before: &Plan, after: &Plan, map: &Map) -> Verdict<bool> {
    let roles = nodes::confirm(before, after, map)?;
    let same_ids = || {
        before
            .ids()
            .zip(&map.fates)
            .all(|(id, fate)| fate.node() == Some(id))
    };
    if !(map.segments.is_empty() && before.edges == after.edges && same_ids()) {
        let graph = sequence::confirm(before, after, map, &roles)?;
        bytes::confirm(before, after, map, &roles, &graph)?;
    }
    let mut reordered = unseen::reordered(before, map, &roles)?;
    for (id, fate) in before.ids().zip(&map.fates) {
        let Fate::Kept { node, .. } = *fate else {
            continue;
        };
        let bodies = before[id]
            .kind
            .bodies()
            .iter()
            .zip(after[node].kind.bodies());
        for (body, (before, after)) in (0..).zip(bodies) {
            let map = map.bodies.get(&id).and_then(|maps| maps.get(body as usize));
            let map = map.ok_or_else(|| Fault::Map.at(id))?;
            reordered[id.index()] |= check_level(before, after, map).map_err(|mut objection| {
                objection.within.insert(0, (id, body));
                objection
            })?;
        }
    }
    unseen::confirm(before, &reordered)?;
    Ok(reordered.contains(&true))
}
