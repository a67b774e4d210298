//! Whole graphs: building them, running them and changing them.

mod executable;
mod explain;
mod host;
mod level;
mod mem_op;
mod order;
mod refill;
mod scratch;
mod update;
mod values;
mod verbs;
mod volume;
mod work;

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use graphfuse_plan::graph::{Edge, EdgeData, Kind, Label, Node as PlanNode};
use graphfuse_plan::{NodeId, Plan};
use graphfuse_sys::{
    CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC, CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
};

pub use executable::Executable;
pub(crate) use executable::View;
pub(crate) use host::{Host, guarded};
pub(crate) use level::{Item, Level, Memory, Payload};
pub(crate) use mem_op::Word;
pub use mem_op::{MemOp, Until};
pub(crate) use scratch::Addresses;
pub use update::Update;
pub(crate) use volume::Solid;
pub use volume::Volume;
pub(crate) use work::Work;

use crate::{Device, Entry, Error, Kernel, Launch, Result, Signature};

/// A graph that is being built. Each verb checks its node at once, and a refused one leaves no trace.
///
/// Nodes that touch the same bytes, one of them writing, run in the order in which they were added.
/// So does a *barrier* with every other node. All else may run side by side.
///
/// ```
/// use graphfuse::Device;
///
/// let device = Device::best()?;
/// let (image, saved) = (device.alloc_2d::<u16>(4, 2)?, device.alloc::<u16>(8)?);
///
/// let mut graph = device.graph();
/// let border = graph.fill(image.view(.., 0..1)?, 0xffff)?;
/// graph.copy(&saved, &image)?; // It reads what the fill wrote, so it runs after it.
///
/// let mut step = graph.build()?;
/// step.launch()?;
/// step.fill(border, image.view(.., 3..4)?, 7)?; // The same verb updates the node.
/// step.launch()?;
/// assert_eq!(saved.download()?, [0xffff, 0, 0, 7, 0xffff, 0, 0, 7]);
/// # Ok::<(), graphfuse::Error>(())
/// ```
#[doc(alias = "CUgraph")]
pub struct Graph {
    device: Device,
    /// Without edges, until it is built.
    plan: Plan,
    level: Level,
    scratch: Vec<scratch::Scratch>,
    /// For the next node.
    name: Option<Arc<str>>,
    optimise: bool,
    shuffle: Option<u64>,
}

/// A node of a [`Graph`], and later of its [`Executable`], whatever the optimiser has made of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    graph: u64,
    id: NodeId,
}

impl Node {
    /// How many nodes were added to its graph before it. Messages and reports call it by this number.
    #[inline]
    pub fn index(&self) -> usize {
        self.id.index()
    }
}

impl Device {
    /// An empty graph.
    pub fn graph(&self) -> Graph {
        static GRAPHS: AtomicU64 = AtomicU64::new(0);
        let level = Level {
            id: GRAPHS.fetch_add(1, Ordering::Relaxed),
            items: Vec::new(),
            edges: Vec::new(),
            infers_order: true,
            flat: true,
        };
        Graph {
            device: self.clone(),
            plan: Plan::default(),
            level,
            scratch: Vec::new(),
            name: None,
            optimise: true,
            shuffle: None,
        }
    }
}

#[cold]
fn stranger(node: Node) -> Error {
    Error::invalid(
        format_args!("the handle of node {} is of another graph", node.index()),
        "use the handle that adding the node to this graph returned",
    )
}

impl Graph {
    /// The device that will run it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The number of nodes, without those inside children and bodies.
    pub fn len(&self) -> usize {
        self.plan.nodes.len()
    }

    /// Whether there are no nodes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Names the next node, for messages, reports and drawings: `graph.named("clear").zero(&x)`.
    pub fn named(&mut self, name: &str) -> &mut Self {
        self.name = Some(name.into());
        self
    }

    /// One fill or copy, from an [`Entry`] or a descriptor.
    pub fn entry(&mut self, entry: impl Into<Entry>) -> Result<Node> {
        self.add(Work::entry(&self.device, entry.into()))
    }

    /// Launches a kernel.
    pub fn kernel<S: Signature>(
        &mut self,
        kernel: &Kernel<S>,
        launch: Launch,
        args: S::Args<'_>,
    ) -> Result<Node> {
        match kernel.check(&self.device, &launch, &args) {
            Ok(args) => self.add_made(
                #[inline(always)]
                || Work::checked_kernel(kernel, launch, args),
            ),
            Err(error) => Err(self.refuse(error)),
        }
    }

    /// A node that does nothing, where [edges](Self::edge) can meet.
    pub fn empty(&mut self) -> Node {
        self.push(Work::new(Kind::Empty, Payload::Empty, Vec::new()))
    }

    /// Makes `to` run after `from`. The optimiser keeps that order wherever it can affect a result.
    #[inline]
    pub fn edge(&mut self, from: Node, to: Node) -> Result<()> {
        self.connect(from, to, EdgeData::default())
    }

    /// Lets the kernel `to` start once `from`, a kernel too, has triggered its programmatic launch.
    ///
    /// This replaces the ordinary edge between the two, so `to` must itself call
    /// `cudaGridDependencySynchronize` before it touches their common bytes. The CPU runs them in turn.
    pub fn programmatic_edge(&mut self, from: Node, to: Node) -> Result<()> {
        for node in [from, to]
            .into_iter()
            .filter(|it| it.graph == self.level.id)
        {
            let payload = &self.level.items[node.index()].payload;
            if !matches!(payload, Payload::Kernel(_)) {
                return Err(Error::invalid(
                    format_args!(
                        "it is {}, but a programmatic edge joins two kernels",
                        payload.noun()
                    ),
                    "use an ordinary edge",
                )
                .at(self.plan.label(node.id)));
            }
        }
        let data = EdgeData {
            from_port: CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
            to_port: 0,
            kind: CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC,
        };
        self.connect(from, to, data)
    }

    /// With `false`, only [edges](Self::edge) order this graph's own nodes, barriers included. Building
    /// then fails if two unordered nodes touch the same bytes, one of them writing.
    pub fn infer_order(&mut self, infer: bool) -> &mut Self {
        self.level.infers_order = infer;
        self
    }

    /// With `false`, every node runs as it was given. The outermost graph decides for all inside it.
    #[doc(alias = "optimize")]
    pub fn optimise(&mut self, optimise: bool) -> &mut Self {
        self.optimise = optimise;
        self
    }

    /// Makes the CPU run each launch in another legal order, picked by `seed`, so that a missing edge
    /// fails a test. A GPU picks its own. The outermost graph decides for all inside it.
    pub fn shuffle(&mut self, seed: u64) -> &mut Self {
        self.shuffle = Some(seed);
        self
    }

    #[inline]
    fn connect(&mut self, from: Node, to: Node, data: EdgeData) -> Result<()> {
        if let Some(node) = [from, to].into_iter().find(|it| it.graph != self.level.id) {
            return Err(stranger(node));
        }
        if from == to {
            let error =
                Error::invalid("a node cannot run after itself", "join two different nodes");
            return Err(error.at(self.plan.label(from.id)));
        }
        let (from, to) = (from.id, to.id);
        self.level.edges.push(Edge { from, to, data });
        Ok(())
    }

    fn next_id(&self) -> NodeId {
        NodeId(self.len() as u32)
    }

    #[cold]
    fn refuse(&mut self, error: Error) -> Error {
        error.at(Label(self.next_id(), self.name.take().as_deref()))
    }

    /// The quick way to [`add`](Self::add): where `make` is inlined, its work goes straight to its place.
    #[inline(always)]
    fn add_made(&mut self, make: impl FnOnce() -> Work) -> Result<Node> {
        match self.scratch.is_empty() {
            true => Ok(self.push(make())),
            false => self.add(Ok(make())),
        }
    }

    #[inline(never)]
    pub(crate) fn add(&mut self, work: Result<Work>) -> Result<Node> {
        let work = work.map_err(|error| self.refuse(error))?;
        let (id, at) = (self.level.id, self.next_id());
        scratch::check_live(&self.plan, id, &self.scratch, at, &work.item)
            .map_err(|error| self.refuse(error))?;
        Ok(self.push(work))
    }

    #[inline(always)]
    fn push(&mut self, Work { kind, item }: Work) -> Node {
        let (graph, id) = (self.level.id, self.next_id());
        let (name, enabled, item) = (self.name.take(), true, ManuallyDrop::new(item));
        append(
            &mut self.plan.nodes,
            ManuallyDrop::new(PlanNode {
                name,
                kind,
                enabled,
            }),
        );
        let item = append(&mut self.level.items, item);
        if let Payload::Host(host) = &item.payload {
            host.label.get_or_init(|| self.plan.label(id).to_string());
        }
        self.level.flat &= item.is_flat();
        Node { graph, id }
    }
}

/// With nothing to drop on a panic, `value` stays in registers until it is written to its place.
#[inline(always)]
fn append<T>(list: &mut Vec<T>, value: ManuallyDrop<T>) -> &T {
    /// Fourfold, since each growth copies them all.
    #[cold]
    fn grow<T>(list: &mut Vec<T>) {
        let more = (3 * list.len()).max(16);
        u32::try_from(list.len() + more).expect("memory runs out before the ids do");
        list.reserve(more);
    }
    while list.len() == list.capacity() {
        grow(list);
    }
    list.push(ManuallyDrop::into_inner(value));
    &list[list.len() - 1]
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} nodes on {})", self.len(), self.device)
    }
}
