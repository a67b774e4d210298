//! What the passes may do with each kind of node.

use crate::Plan;
use crate::graph::{Attributes, Kind, Place};
use crate::ir::Reason;
use crate::order::{self, Cycle};

/// A batch with more entries stays in place, since studying it would cost more than moving it gains.
const MOST_ENTRIES: usize = 4096;

/// What the passes may do with a node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    /// Nothing: it keeps every node that it had before it and after it.
    Fixed(Reason),
    /// Move it whole, as its accesses allow.
    Whole(Reason),
    /// Move it, fuse it, change it or drop it.
    Transfer,
    Empty,
}

impl Class {
    /// With `may_race`, nodes that do are fixed.
    pub fn of_each(plan: &Plan, may_race: bool) -> Result<Vec<Self>, Cycle> {
        let mut classes =
            Vec::from_iter(plan.nodes.iter().map(|it| Self::of(&it.kind, it.enabled)));
        for edge in plan.edges.iter().filter(|edge| !edge.data.is_ordinary()) {
            classes[edge.from.index()] = Self::Fixed(Reason::EdgeData);
            classes[edge.to.index()] = Self::Fixed(Reason::EdgeData);
        }
        if may_race {
            let hazards = order::hazards(plan)?.found;
            for id in hazards.iter().flat_map(|it| [it.first, it.second]) {
                if !classes[id.index()].is_fixed() {
                    classes[id.index()] = Self::Fixed(Reason::Race);
                }
            }
        }
        Ok(classes)
    }

    pub fn of(kind: &Kind, enabled: bool) -> Self {
        match kind {
            Kind::Empty => Self::Empty,
            Kind::Transfer(it) if it.device().is_none() => Self::Fixed(match (it.dst, it.src) {
                (Place::Unmapped, _) | (_, Place::Unmapped) => Reason::Unmapped,
                (Place::Unknown, _) | (_, Place::Unknown) => Reason::OutOfReach,
                _ => Reason::OffDevice,
            }),
            Kind::Transfer(_) if enabled => Self::Transfer,
            Kind::Transfer(_) => Self::Whole(Reason::Disabled),
            Kind::Batch(batch) if batch.is_lowered || batch.ops.len() > MOST_ENTRIES => {
                Self::Fixed(Reason::Batch)
            }
            Kind::Batch(_) => Self::Whole(Reason::Batch),
            Kind::OpaqueFill(it) | Kind::OpaqueCopy(it) => match (&it.accesses, it.device) {
                (Some(_), Some(_)) => Self::Whole(Reason::Opaque),
                _ => Self::Fixed(Reason::Opaque),
            },
            Kind::Kernel(kernel) if kernel.accesses.is_none() => Self::Fixed(Reason::Barrier),
            Kind::Kernel(kernel) if kernel.attributes != Attributes::default() => {
                Self::Fixed(Reason::Attributes)
            }
            Kind::Kernel(_) => Self::Whole(Reason::Declared),
            Kind::Child(_) | Kind::Conditional(_) => Self::Fixed(Reason::Nested),
            Kind::Other(_) => Self::Fixed(Reason::Barrier),
            _ => Self::Fixed(Reason::Effect),
        }
    }

    pub fn is_fixed(self) -> bool {
        matches!(self, Self::Fixed(_))
    }

    pub fn is_whole(self) -> bool {
        matches!(self, Self::Whole(_))
    }
}
