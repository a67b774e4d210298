//! Where each node of a plan is found in the driver's graph.

use graphfuse_sys::CUgraphNode;

use super::transfers::Launches;

/// What one node of the optimised plan became.
pub(super) enum Spot {
    /// No node that can be updated.
    Fixed,
    /// One node, of the payload's parameters.
    Node(CUgraphNode),
    /// One 3D copy.
    Solid(CUgraphNode),
    /// A node for each command.
    Launches {
        nodes: Nodes,
        launches: Launches,
        /// Whether the plan has other ops by now.
        outdated: bool,
    },
    Bodies(Vec<Vec<Spot>>),
}

impl Spot {
    /// The nodes that do its work.
    pub fn nodes(&self) -> &[CUgraphNode] {
        match self {
            Self::Node(node) | Self::Solid(node) => std::slice::from_ref(node),
            Self::Launches { nodes, .. } => nodes,
            Self::Fixed | Self::Bodies(_) => &[],
        }
    }
}

/// Spares the usual single node an allocation.
pub(super) enum Nodes {
    One(CUgraphNode),
    Many(Box<[CUgraphNode]>),
}

impl std::ops::Deref for Nodes {
    type Target = [CUgraphNode];

    fn deref(&self) -> &[CUgraphNode] {
        match self {
            Self::One(node) => std::slice::from_ref(node),
            Self::Many(nodes) => nodes,
        }
    }
}
