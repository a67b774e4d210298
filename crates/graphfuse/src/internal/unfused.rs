//! Running a plan node for node, as the yardstick of tests and benchmarks.

use std::sync::Arc;

use graphfuse_plan::graph::{Kind, Transfer};
use graphfuse_plan::{Op, Plan, order};
use graphfuse_sys::CUgraphNode;

use crate::check::Checker;
use crate::cuda::{Command, Exec, Lowering, Program, RawGraph, pointer};
use crate::memory::Held;
use crate::{Batch, Device, Error, Result, Stream, cpu};

/// A plan as it stands. Each fill or copy is the driver's own node, a batch is our launches, a
/// conditional runs its first body once, and any other node is a kernel that does nothing.
///
/// The CPU runs the fills and copies one after another on the calling thread.
pub struct Unfused {
    device: Device,
    uses: Arc<(Held, Vec<Program>)>,
    ops: Vec<Op>,
    exec: Option<Exec>,
}

struct Builder {
    checker: Checker,
    graph: Option<RawGraph>,
    programs: Vec<Program>,
    ops: Vec<Op>,
}

impl Unfused {
    /// A batch's entries as one chain or, if `parallel`, with only the edges that the result needs.
    pub fn new(batch: &Batch, parallel: bool) -> Result<Self> {
        let mut plan = Plan::default();
        for &op in batch.work().0.iter() {
            let node = plan.add(Kind::Transfer(Transfer::on_device(op, 0)));
            if let Some(before) = node.0.checked_sub(1).filter(|_| !parallel) {
                plan.connect(graphfuse_plan::NodeId(before), node);
            }
        }
        if parallel {
            plan.edges = order::infer(&plan).expect("inferred edges run forwards");
        }
        Self::of_plan(batch.device(), &plan)
    }

    /// The plan's addresses are checked against the device's live allocations.
    pub fn of_plan(device: &Device, plan: &Plan) -> Result<Self> {
        let _entered = device
            .context()
            .map(|context| context.enter())
            .transpose()?;
        let graph = device.context().map(RawGraph::new).transpose()?;
        let mut builder = Builder {
            checker: Checker::new(device),
            graph,
            programs: Vec::new(),
            ops: Vec::new(),
        };
        builder.add_plan(plan, &[])?;
        let Builder {
            checker,
            graph,
            programs,
            ops,
        } = builder;
        let exec = graph.map(|graph| graph.instantiate(0)).transpose()?;
        Ok(Self {
            device: device.clone(),
            uses: Arc::new((checker.held(), programs)),
            ops,
            exec,
        })
    }

    /// Launches the nodes without waiting for them.
    pub fn replay_on(&mut self, stream: &Stream) -> Result<()> {
        let _locked = self.uses.0.lock()?;
        if let (Some(lane), Some(exec)) = (stream.lane_on(&self.device)?, &mut self.exec) {
            // SAFETY: `uses` has all that the nodes point at.
            return lane.submit(&self.uses, |queue| unsafe { exec.launch(queue) });
        }
        // SAFETY: the ops were checked against the held memory, which is locked.
        self.ops.iter().for_each(|op| unsafe { cpu::run_here(op) });
        Ok(())
    }
}

impl Builder {
    /// Gives the nodes that whatever follows the plan must wait for.
    fn add_plan(&mut self, plan: &Plan, entry: &[CUgraphNode]) -> Result<Vec<CUgraphNode>> {
        let (mut earlier, mut is_last) = (
            vec![Vec::new(); plan.nodes.len()],
            vec![true; plan.nodes.len()],
        );
        for edge in &plan.edges {
            earlier[edge.to.index()].push(edge.from.index());
            is_last[edge.from.index()] = false;
        }
        let mut ends: Vec<Vec<CUgraphNode>> = vec![Vec::new(); plan.nodes.len()];
        let gather = |ends: &[Vec<CUgraphNode>], indices: &[usize]| {
            let mut nodes: Vec<_> = indices
                .iter()
                .flat_map(|&index| &ends[index])
                .copied()
                .collect();
            nodes.sort_unstable();
            nodes.dedup();
            if indices.is_empty() {
                entry.to_vec()
            } else {
                nodes
            }
        };
        for id in order::topological(plan)
            .map_err(|cycle| Error::invalid(cycle, "a graph has no cycle"))?
        {
            let after = gather(&ends, &earlier[id.index()]);
            ends[id.index()] = match plan[id].kind.bodies().first() {
                _ if !plan[id].enabled => after,
                Some(body) => self.add_plan(body, &after)?,
                None => self
                    .add_node(&plan[id].kind, after)
                    .map_err(|error| error.at(plan.label(id)))?,
            };
        }
        Ok(gather(
            &ends,
            &Vec::from_iter((0..is_last.len()).filter(|&index| is_last[index])),
        ))
    }

    fn add_node(&mut self, kind: &Kind, mut after: Vec<CUgraphNode>) -> Result<Vec<CUgraphNode>> {
        let ops = kind.ops();
        for &op in ops {
            self.checker.check(super::entry(op))?;
        }
        let Some(&RawGraph { context, raw }) = self.graph.as_ref() else {
            self.ops.extend(ops);
            return Ok(after);
        };
        let commands = match kind {
            Kind::Empty => {
                let mut node = CUgraphNode::NULL;
                let first = pointer(&after);
                // SAFETY: the nodes are this graph's.
                unsafe {
                    context
                        .driver
                        .cuGraphAddEmptyNode(&mut node, raw, first, after.len())
                }?;
                return Ok(vec![node]);
            }
            Kind::Transfer(transfer) if Command::plain(&transfer.op).is_some() => {
                Vec::from_iter(Command::plain(&transfer.op))
            }
            _ => {
                let lowering = if ops.is_empty() {
                    Lowering::OneKernel
                } else {
                    Lowering::Fastest
                };
                let program = Program::in_graph(context, ops, lowering)?;
                let commands = program.commands.clone();
                self.programs.push(program);
                commands
            }
        };
        for command in commands {
            // SAFETY: the context is entered, and the nodes are this graph's.
            after = vec![unsafe { command.add(context, raw, &after) }?];
        }
        Ok(after)
    }
}
