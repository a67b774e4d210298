//! Why a node stays a node.

use std::fmt;

use crate::NodeId;

/// Why a node is in no batch. Its ids are those of the original, at the node's own depth.
///
/// The text names no node, so that a report can count the nodes that share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reason {
    /// Its accesses are not declared, so nothing moves across it.
    Barrier,
    /// It is an event, a semaphore, a host function, an allocation or the like.
    Effect,
    /// It has an edge with data.
    EdgeData,
    /// It is a kernel with launch attributes.
    Attributes,
    /// It is a child or a conditional. Its bodies have maps of their own.
    Nested,
    /// It is a fill or copy that does not stay within one device's memory.
    OffDevice,
    /// It is a fill or copy with a side where no memory is mapped.
    Unmapped,
    /// It is a fill or copy in memory that only the driver should touch, or that cannot be placed.
    OutOfReach,
    /// A node with undeclared accesses may run beside it, and rely on the order in which it lands.
    Watched,
    /// It shares bytes with a node that it has no order with.
    Race,
    /// It is a fill or copy that no batch entry expresses.
    Opaque,
    /// It is a kernel with declared accesses. Other nodes may have moved past it.
    Declared,
    /// It is a batch already.
    Batch,
    /// It is a disabled fill or copy.
    Disabled,
    /// It is an empty node that saves edges.
    Join,
    /// It is the only fill or copy between nodes that keep their order.
    Alone {
        /// A node that it directly follows.
        after: Option<NodeId>,
        /// A node that directly follows it.
        before: Option<NodeId>,
    },
    /// It shares bytes with a node that stands between it and the other fills and copies.
    Conflict {
        /// That node.
        with: NodeId,
    },
    /// Fusing it would make a kernel wait for one that now runs beside it.
    Branches,
    /// The cost model expects no saving.
    NoGain,
    /// The pass that would rewrite it is off.
    Off,
    /// The checker refused the rewritten plan.
    Objection,
}

impl Reason {
    /// A word for it, as a key in JSON.
    pub fn name(&self) -> &'static str {
        self.words().0
    }

    fn words(&self) -> (&'static str, &'static str) {
        match self {
            Self::Barrier => (
                "barrier",
                "its accesses are not declared, so nothing moves across it",
            ),
            Self::Effect => (
                "effect",
                "it does more than read and write device memory, so it keeps its order",
            ),
            Self::EdgeData => (
                "edge_data",
                "it has an edge with data, so it keeps its order",
            ),
            Self::Attributes => (
                "attributes",
                "it has launch attributes, so it keeps its order",
            ),
            Self::Nested => (
                "nested",
                "it keeps its order, and its bodies are optimised on their own",
            ),
            Self::OffDevice => (
                "off_device",
                "it does not stay within one device's memory, so it keeps its order",
            ),
            Self::Unmapped => ("unmapped", "no memory is mapped at one of its addresses"),
            Self::OutOfReach => (
                "out_of_reach",
                "its memory is a module's variable, another context's, or of more than one kind, so only the driver may touch it",
            ),
            Self::Watched => (
                "watched",
                "a node with undeclared accesses can run beside it, and may rely on the order in which fills and copies land",
            ),
            Self::Race => (
                "race",
                "it races with another node, and fusing it could change which one wins",
            ),
            Self::Opaque => (
                "opaque",
                "it is not a valid 1D or 2D fill or copy with known addresses",
            ),
            Self::Declared => ("declared", "it is a kernel, and only fills and copies fuse"),
            Self::Batch => ("batch", "it is a batch already"),
            Self::Disabled => ("disabled", "it is disabled"),
            Self::Join => ("join", "removing it would add edges"),
            Self::Alone { .. } => (
                "alone",
                "it is the only fill or copy between nodes that keep their order",
            ),
            Self::Conflict { .. } => (
                "conflict",
                "it shares bytes with a node that stands between it and the other fills and copies",
            ),
            Self::Branches => (
                "branches",
                "fusing it would make a kernel wait for work that now runs beside it",
            ),
            Self::NoGain => ("no_gain", "fusing it would not be faster"),
            Self::Off => ("off", "optimising it is turned off"),
            Self::Objection => ("objection", "the checker refused the rewritten plan"),
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.words().1)
    }
}
