//! Where each node of a plan is found in the driver's graph.

use std::sync::Arc;

use graphfuse_plan::Op;
use graphfuse_plan::graph::NodePath;

use crate::Result;
use crate::driver::{Node, Operation};
use crate::graph::addresses::Addresses;
use crate::graph::level::Payload;
use crate::transfer::{Command, Program, Routine};

/// What one node of the optimised plan became. There is one for each, so it is kept small.
pub(super) enum LoweredNode {
    /// No node that can be updated.
    Fixed,
    /// One node, of the payload's [operation](with_operation).
    Single(Node),
    /// The driver's own node for the plan's one op.
    Plain {
        node: Node,
        is_fill: bool,
    },
    Copy3d(Node),
    Launches(Box<Launched>),
    Bodies(Box<[Vec<LoweredNode>]>),
}

/// A node for each command.
pub(super) struct Launched {
    pub nodes: Vec<Node>,
    pub launches: Launches,
    /// Whether the plan has other ops by now.
    pub outdated: bool,
}

/// Commands to run one after another, and what holds the memory that they read.
pub(super) enum Launches {
    Program(Program),
    Routine(Arc<dyn Routine>),
}

impl Launches {
    pub fn commands(&self) -> &[Command] {
        match self {
            Self::Program(program) => &program.commands,
            Self::Routine(it) => it.commands(),
        }
    }

    /// Whether any fills and copies at all can take its place.
    pub fn is_one_kernel(&self) -> bool {
        matches!(self.commands(), [Command::Kernel { .. }])
    }
}

impl LoweredNode {
    /// `None` if it lies in a body that was left out.
    #[inline]
    pub fn at<'a>(mut level: &'a mut [Self], path: &NodePath) -> Option<&'a mut Self> {
        for &(id, body) in &path.within {
            let Self::Bodies(bodies) = &mut level[id.index()] else {
                return None;
            };
            level = &mut bodies[body as usize];
        }
        level.get_mut(path.node.index())
    }

    /// The nodes that do its work.
    pub fn nodes(&self) -> &[Node] {
        match self {
            Self::Single(node) | Self::Plain { node, .. } | Self::Copy3d(node) => {
                std::slice::from_ref(node)
            }
            Self::Launches(it) => &it.nodes,
            Self::Fixed | Self::Bodies(_) => &[],
        }
    }

    /// Such a node must never be [disabled](crate::driver::Instance::set_enabled).
    pub fn has_fill_node(&self) -> bool {
        match self {
            Self::Plain { is_fill, .. } => *is_fill,
            Self::Launches(it) => {
                (it.launches.commands().iter()).any(|it| matches!(it, Command::Fill { .. }))
            }
            _ => false,
        }
    }
}

/// The driver's own node for an op that the user added as a node, if there is one for it.
#[inline(always)]
pub(super) fn plain(addresses: &Addresses, op: &Op) -> Option<Command> {
    Command::plain(&addresses.op(op).flattened())
}

/// Lends what a payload that is one node has the driver do. A capture is `optimised` first.
pub(super) fn with_operation<R>(
    payload: &Payload,
    (enabled, optimised): (bool, bool),
    addresses: &Addresses,
    lend: impl FnOnce(&Operation<'_>) -> Result<R>,
) -> Result<R> {
    match payload {
        Payload::Kernel(call) => lend(&call.operation(&addresses.arguments(&call.arguments))),
        Payload::Host(host) => lend(&host.operation(enabled)),
        Payload::Record(event) => lend(&Operation::Record(event.on_gpu())),
        Payload::Wait(event) => lend(&Operation::Wait(event.on_gpu())),
        Payload::Imported(it) => it.with_graph(optimised, |graph| lend(&graph.as_child())),
        Payload::Call(it) => it.with_graph(false, |graph| lend(&graph.as_child())),
        Payload::MemOps(words) => lend(&Operation::MemOps(&Vec::from_iter(
            words.iter().map(|it| it.to_driver()),
        ))),
        Payload::Semaphore(semaphore) => lend(&Operation::Semaphore(semaphore)),
        other => unreachable!("{} is lowered on its own", other.noun()),
    }
}
