//! The changes that a rewrite makes to the driver's graph.

use std::sync::Arc;

use graphfuse_plan::graph::Kind;

use super::contexts::Contexts;
use super::rewrite::Editor;
use crate::device::Gpu;
use crate::driver::{After, Body, Edge, Graph, Node};
use crate::transfer::{Command, Lowering, Program};
use crate::{Device, Error, Result};

pub(super) struct DriverEditor<'a> {
    pub graph: &'a mut Graph,
    pub lowering: Lowering,
    pub contexts: &'a Contexts,
}

/// A node to add.
pub(super) enum Addition {
    Empty,
    Launch {
        gpu: &'static Gpu,
        command: Command,
        /// What holds the table that the command reads. It must outlive the node's launches.
        program: Option<Arc<Program>>,
    },
}

impl Addition {
    pub fn program(&self) -> Option<Arc<Program>> {
        match self {
            Self::Empty => None,
            Self::Launch { program, .. } => program.clone(),
        }
    }
}

impl Editor for DriverEditor<'_> {
    type Addition = Addition;

    fn lower(&mut self, kind: &Kind) -> Result<Vec<Addition>> {
        let mut additions = Vec::new();
        match kind {
            // Only undoing adds these, so each was the driver's own node before.
            Kind::Transfer(transfer) => additions.push(Addition::Launch {
                gpu: Device::open_gpu(transfer.device().unwrap_or(0))?,
                command: Command::plain(&transfer.op).ok_or_else(|| {
                    Error::invalid("the driver has no node for it", "capture the graph again")
                })?,
                program: None,
            }),
            Kind::Batch(batch) => {
                let gpu = Device::open_gpu(batch.device)?;
                let program = Arc::new(Program::in_graph(gpu, &batch.ops, self.lowering)?);
                additions.extend(program.commands.iter().map(|command| Addition::Launch {
                    gpu,
                    command: command.clone(),
                    program: program.has_table().then(|| program.clone()),
                }));
            }
            _ => {}
        }
        additions.extend(additions.is_empty().then_some(Addition::Empty));
        Ok(additions)
    }

    fn add(&mut self, body: Body, addition: &Addition) -> Result<Node> {
        let after = After::new(body, &[]);
        match addition {
            Addition::Empty => self.graph.add_empty(after),
            Addition::Launch { gpu, command, .. } => {
                self.graph
                    .add(&self.contexts.enter(gpu)?, &command.operation(), after)
            }
        }
    }

    fn destroy(&mut self, node: Node) -> Result<()> {
        self.graph.destroy(node)
    }

    fn edges(&mut self, body: Body) -> Result<Vec<Edge>> {
        let nodes = self.graph.nodes(body)?;
        self.graph.edges(&nodes)
    }

    fn connect(&mut self, body: Body, edge: Edge) -> Result<()> {
        self.graph.connect(body, edge)
    }

    fn disconnect(&mut self, body: Body, edge: Edge) -> Result<()> {
        self.graph.disconnect(body, edge)
    }
}
