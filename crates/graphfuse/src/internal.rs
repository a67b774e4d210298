//! What the command, the benchmarks and the tests need. It may change in any release.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use graphfuse_plan::graph::{Kind, Transfer};
use graphfuse_plan::{Op, Plan, order};

use crate::cuda::{Command, Exec, RawGraph};
use crate::entry::Form;
use crate::memory::Held;
use crate::{Batch, Device, Entry, Error, Result, Stream, cpu};

/// An entry for work whose shape has been checked already.
pub fn entry(op: Op) -> Entry {
    Entry(Form::Op(op))
}

/// How long the driver takes to add the batch's entries to a graph as nodes. `None` on the CPU.
pub fn time_to_add_nodes(batch: &Batch) -> Result<Option<Duration>> {
    let Some(context) = batch.device().context() else {
        return Ok(None);
    };
    let commands: Vec<_> = batch.work().0.iter().filter_map(Command::plain).collect();
    let (_entered, graph, start) = (context.enter()?, RawGraph::new(context)?, Instant::now());
    for command in &commands {
        // SAFETY: the context is entered, and the graph is never launched.
        unsafe { command.add(context, graph.raw, &[]) }?;
    }
    Ok(Some(start.elapsed()))
}

/// A batch's entries without graphfuse: one driver node each or, on the CPU, one after another on
/// the calling thread.
pub struct Unfused {
    device: Device,
    held: Arc<Held>,
    ops: Vec<Op>,
    exec: Option<Exec>,
}

impl Unfused {
    /// As one chain or, if `parallel`, with only the edges that the result needs.
    pub fn new(batch: &Batch, parallel: bool) -> Result<Self> {
        let (ops, held) = batch.work();
        let exec = batch.device().context().map(|context| {
            let mut plan = Plan::default();
            for &op in ops.iter() {
                plan.add(if parallel {
                    Kind::Transfer(Transfer::on_device(op, 0))
                } else {
                    Kind::Host(None)
                });
            }
            let mut after = vec![Vec::new(); ops.len()];
            for edge in order::infer(&plan).expect("inferred edges run forwards") {
                after[edge.to.index()].push(edge.from.index());
            }
            let _entered = context.enter()?;
            let (graph, mut nodes) = (RawGraph::new(context)?, Vec::new());
            for (index, (op, after)) in ops.iter().zip(after).enumerate() {
                let no_node = || {
                    Error::invalid(
                        "the driver has no node for it",
                        "leave it out of the comparison",
                    )
                    .at_entry(index)
                };
                let after: Vec<_> = after.into_iter().map(|earlier| nodes[earlier]).collect();
                // SAFETY: the context is entered, and the nodes are this graph's.
                nodes.push(unsafe {
                    Command::plain(op)
                        .ok_or_else(no_node)?
                        .add(context, graph.raw, &after)
                }?);
            }
            graph.instantiate(0)
        });
        Ok(Self {
            device: batch.device().clone(),
            held: Arc::new(held),
            exec: exec.transpose()?,
            ops: ops.into_owned(),
        })
    }

    /// Launches the nodes without waiting for them.
    pub fn replay_on(&mut self, stream: &Stream) -> Result<()> {
        let _locked = self.held.lock()?;
        match (stream.lane_on(&self.device)?, &mut self.exec) {
            (Some(lane), Some(exec)) => {
                // SAFETY: `held` has all that the nodes point at.
                lane.submit(&self.held, |queue| unsafe { exec.launch(queue) })
            }
            _ => {
                // SAFETY: the ops were checked against the held memory, which is locked.
                self.ops.iter().for_each(|op| unsafe { cpu::run_here(op) });
                Ok(())
            }
        }
    }
}
