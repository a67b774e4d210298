//! The driver's calls that change a graph.
#![allow(unsafe_code)]

use std::ptr::null;
use std::sync::Arc;

use graphfuse_plan::graph::Kind;
use graphfuse_sys::*;

use super::contexts::Contexts;
use super::places;
use super::read::{self, Link, Reading, ask};
use super::rewrite::Editor;
use crate::Result;
use crate::cuda::{Command, Context, Lowering, Program, nodes_of};

pub(super) struct DriverEditor {
    driver: &'static Driver,
    lowering: Lowering,
    pub contexts: Contexts,
}

/// A node to add.
pub(super) enum Work {
    Empty,
    Launch {
        context: &'static Context,
        command: Command,
        /// What holds the table that the command reads. It must outlive the node's launches.
        program: Option<Arc<Program>>,
    },
}

impl Work {
    pub fn program(&self) -> Option<Arc<Program>> {
        match self {
            Self::Empty => None,
            Self::Launch { program, .. } => program.clone(),
        }
    }
}

impl DriverEditor {
    /// # Safety
    /// Every graph and node that it is given must be live, and not in use on another thread.
    pub unsafe fn new(lowering: Lowering, reading: &Reading) -> Result<Self> {
        Ok(Self {
            driver: driver()?,
            lowering,
            contexts: reading.contexts.clone(),
        })
    }
}

impl Editor for DriverEditor {
    type Work = Work;

    fn lower(&mut self, kind: &Kind) -> Result<Vec<Work>> {
        let mut work = Vec::new();
        match kind {
            // Only undoing adds these, so each was the driver's own node before.
            Kind::Transfer(transfer) => {
                let context = places::context(transfer.device().unwrap_or(0))?;
                let command = Command::plain(&transfer.op).ok_or_else(|| {
                    crate::Error::invalid(
                        "the driver has no node for it",
                        "capture the graph again",
                    )
                })?;
                work.push(Work::Launch {
                    context,
                    command,
                    program: None,
                });
            }
            Kind::Batch(batch) => {
                let context = places::context(batch.device)?;
                let program = Arc::new(Program::in_graph(context, &batch.ops, self.lowering)?);
                work.extend(program.commands.iter().map(|command| Work::Launch {
                    context,
                    command: command.clone(),
                    program: program.has_table().then(|| program.clone()),
                }));
            }
            _ => {}
        }
        work.extend(work.is_empty().then_some(Work::Empty));
        Ok(work)
    }

    fn add(&mut self, graph: CUgraph, work: &Work) -> Result<CUgraphNode> {
        let Work::Launch {
            context, command, ..
        } = work
        else {
            // SAFETY: `new` was promised a live graph.
            return ask(|node| unsafe { self.driver.cuGraphAddEmptyNode(node, graph, null(), 0) });
        };
        let _entered = context.enter_relaxed()?;
        // SAFETY: as above, and the context is entered.
        unsafe { command.add_in(context, self.contexts.within(context), graph, &[]) }
    }

    fn destroy(&mut self, node: CUgraphNode) -> Result<()> {
        // SAFETY: `new` was promised a live node.
        Ok(unsafe { self.driver.cuGraphDestroyNode(node) }?)
    }

    fn links(&mut self, graph: CUgraph) -> Result<Vec<Link>> {
        // SAFETY: `new` was promised a live graph.
        unsafe { read::links(self.driver, &nodes_of(self.driver, graph)?) }
    }

    fn connect(&mut self, graph: CUgraph, (from, to, data): Link) -> Result<()> {
        // SAFETY: `new` was promised a live graph and nodes.
        Ok(unsafe {
            self.driver
                .cuGraphAddDependencies(graph, &from, &to, &data, 1)
        }?)
    }

    fn disconnect(&mut self, graph: CUgraph, (from, to, data): Link) -> Result<()> {
        // SAFETY: `new` was promised a live graph and nodes.
        Ok(unsafe {
            self.driver
                .cuGraphRemoveDependencies(graph, &from, &to, &data, 1)
        }?)
    }
}
