//! Where each node of a plan is found in the driver's graph.

use graphfuse_sys::CUgraphNode;

use super::transfers::Launches;
use crate::cuda::Command;

/// What one node of the optimised plan became. There is one for each, so it is kept small.
pub(super) enum Spot {
    /// No node that can be updated.
    Fixed,
    /// One node, of the payload's parameters.
    Node(CUgraphNode),
    /// The driver's own node for the plan's one op.
    Plain {
        node: CUgraphNode,
        is_fill: bool,
    },
    /// One 3D copy.
    Solid(CUgraphNode),
    Launches(Box<Launched>),
    Bodies(Box<[Vec<Spot>]>),
}

/// A node for each command.
pub(super) struct Launched {
    pub nodes: Vec<CUgraphNode>,
    pub launches: Launches,
    /// Whether the plan has other ops by now.
    pub outdated: bool,
}

impl Spot {
    /// The nodes that do its work.
    pub fn nodes(&self) -> &[CUgraphNode] {
        match self {
            Self::Node(node) | Self::Plain { node, .. } | Self::Solid(node) => {
                std::slice::from_ref(node)
            }
            Self::Launches(it) => &it.nodes,
            Self::Fixed | Self::Bodies(_) => &[],
        }
    }

    /// Such a node must never be disabled: driver 580 then lets the nodes after it start before those
    /// before it have ended. Disabled kernels and copies keep their order.
    pub fn has_fill_node(&self) -> bool {
        match self {
            Self::Plain { is_fill, .. } => *is_fill,
            Self::Launches(it) => {
                (it.launches.commands().iter()).any(|it| matches!(it, Command::Fill(_)))
            }
            _ => false,
        }
    }
}
