//! Running a plan node for node, as the yardstick of tests and benchmarks.

use std::sync::Arc;

use graphfuse_plan::graph::{Kind, Transfer};
use graphfuse_plan::{Op, Plan, order};

use crate::device::Gpu;
use crate::driver::{After, Body, Entered, Graph, Instance, Node};
use crate::memory::{self, Held};
use crate::transfer::{Checker, Command, Form, Lowering, Program};
use crate::{Batch, Device, Entry, Error, Result, Stream};

/// A plan as it stands. Each fill or copy is the driver's own node, a batch is our launches, a
/// conditional runs its first body once, and any other node is a kernel that does nothing.
///
/// The CPU runs the fills and copies one after another on the calling thread.
pub struct Unfused {
    device: Device,
    uses: Arc<(Held, Vec<Program>)>,
    ops: Vec<Op>,
    instance: Option<Instance>,
}

struct Builder {
    checker: Checker,
    graph: Option<(&'static Gpu, Graph, Entered)>,
    programs: Vec<Program>,
    ops: Vec<Op>,
}

impl Unfused {
    /// A batch's entries as one chain or, if `parallel`, with only the edges that the result needs.
    pub fn new(batch: &Batch, parallel: bool) -> Result<Self> {
        let mut plan = Plan::default();
        for &op in batch.ops().iter() {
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
        let begin = |gpu: &'static Gpu| -> Result<_> {
            let entered = gpu.context.enter()?;
            Ok((gpu, Graph::new(&entered)?, entered))
        };
        let graph = device.gpu().map(begin).transpose()?;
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
        let instance = graph.map(|(gpu, mut graph, _)| Instance::new(gpu.context, &mut graph, 0));
        Ok(Self {
            device: device.clone(),
            uses: Arc::new((checker.held(), programs)),
            ops,
            instance: instance.transpose()?,
        })
    }

    /// Launches the nodes without waiting for them.
    #[allow(unsafe_code)]
    pub fn replay_on(&mut self, stream: &Stream) -> Result<()> {
        let (held, keep) = (&self.uses.0, || self.uses.clone());
        if let (Some(_), Some(instance)) = (stream.on_gpu_of(&self.device)?, &mut self.instance) {
            return stream.submit("Unfused::replay_on", held, keep, |it| instance.launch(it));
        }
        let _locked = held.lock()?;
        // SAFETY: the checker found each op inside the CPU's memory that is now locked, and apart from itself.
        self.ops
            .iter()
            .for_each(|op| unsafe { memory::run_here(op) });
        Ok(())
    }
}

impl Builder {
    /// Gives the nodes that whatever follows the plan must wait for.
    fn add_plan(&mut self, plan: &Plan, entry: &[Node]) -> Result<Vec<Node>> {
        let (mut earlier, mut is_last) = (
            vec![Vec::new(); plan.nodes.len()],
            vec![true; plan.nodes.len()],
        );
        for edge in &plan.edges {
            earlier[edge.to.index()].push(edge.from.index());
            is_last[edge.from.index()] = false;
        }
        let mut ends: Vec<Vec<Node>> = vec![Vec::new(); plan.nodes.len()];
        let gather = |ends: &[Vec<Node>], indices: &[usize]| {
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

    fn add_node(&mut self, kind: &Kind, after: Vec<Node>) -> Result<Vec<Node>> {
        let ops = kind.ops();
        for &op in ops {
            self.checker.check(Entry(Form::Op(op)))?;
        }
        let Some((gpu, graph, entered)) = &mut self.graph else {
            self.ops.extend(ops);
            return Ok(after);
        };
        let place = After::new(Body::default(), &after);
        let commands = match kind {
            Kind::Empty => return Ok(vec![graph.add_empty(place)?]),
            Kind::Transfer(transfer) if Command::plain(&transfer.op).is_some() => {
                Vec::from_iter(Command::plain(&transfer.op))
            }
            _ => {
                let lowering = if ops.is_empty() {
                    Lowering::OneKernel
                } else {
                    Lowering::Fastest
                };
                let program = Program::in_graph(gpu, ops, lowering)?;
                let commands = program.commands.clone();
                self.programs.push(program);
                commands
            }
        };
        let last = Command::add_all(&commands, entered, graph, place)?.pop();
        Ok(last.map_or(after, |last| vec![last]))
    }
}
