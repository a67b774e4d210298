//! Nodes made of another library's handles.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::sync::{Arc, Mutex};

use graphfuse_plan::graph::{Edge, Kind};
use graphfuse_plan::{Plan, Source};
use graphfuse_sys::*;

use crate::cuda::{Context, RawGraph, Retiring, compiled_cluster, nodes_of};
use crate::graph::{Payload, Work};
use crate::memory::{Allocation, Held};
use crate::{CapturedGraph, Device, Error, Result, live, lock};

/// A captured or imported graph. The mutexes make it `Sync`.
pub(crate) struct Imported {
    /// With whether it has been optimised.
    graph: Mutex<(RawGraph, bool)>,
    _owner: Mutex<Box<dyn Send>>,
}

pub(crate) struct Semaphore {
    pub(super) raw: CUexternalSemaphore,
    pub(super) value: u64,
    pub(super) signals: bool,
    _owner: Mutex<Box<dyn Send>>,
}

impl Imported {
    /// Lends the graph, which is first optimised if `optimise` asks for that.
    pub(super) fn with_graph<R>(
        &self,
        optimise: bool,
        lend: impl FnOnce(CUgraph) -> Result<R>,
    ) -> Result<R> {
        let (graph, optimised) = &mut *lock(&self.graph);
        if optimise && !*optimised {
            // SAFETY: the graph is ours, and locked.
            unsafe { CapturedGraph::from_raw(graph.raw.0, ()) }?.optimise()?;
            *optimised = true;
        }
        lend(graph.raw)
    }

    /// The first kind of node in it that a conditional's body cannot hold.
    pub fn needs_the_host(&self) -> Result<Option<&'static str>> {
        fn first(plan: &Plan) -> Option<&'static str> {
            plan.nodes.iter().find_map(|node| match &node.kind {
                Kind::Child(inner) => first(inner),
                Kind::Kernel(_)
                | Kind::Transfer(_)
                | Kind::OpaqueFill(_)
                | Kind::OpaqueCopy(_)
                | Kind::Empty => None,
                other => Some(other.name()),
            })
        }
        self.with_graph(false, |graph| {
            // SAFETY: the graph is ours, and locked.
            Ok(first(&unsafe { live::read(graph) }?.input.plan))
        })
    }

    /// Whether the driver may be asked to put this in place of `old`. It accepts some changes to a
    /// fill's shape that it then gets wrong (see `Command::can_replace`), and keeps a kernel's old
    /// attributes.
    pub(super) fn can_replace(
        &self,
        old: &Self,
        context: &Context,
        optimise: bool,
    ) -> Result<bool> {
        let outline = |graph| {
            // SAFETY: the graph is ours, and locked.
            let reading = unsafe { live::read(graph) }?;
            let (plan, mut launches) = (&reading.input.plan, Vec::new());
            reading.handles.each(&mut |path, node| {
                if plan
                    .get(&path)
                    .is_some_and(|it| matches!(it.kind, Kind::Kernel(_)))
                {
                    // SAFETY: it is a kernel node of that graph.
                    launches.push(unsafe { attributes(context, node) });
                }
            });
            Ok((fill_shapes(plan), launches, edges(plan)))
        };
        let (new, old) = (
            self.with_graph(optimise, outline)?,
            old.with_graph(optimise, outline)?,
        );
        Ok(new == old && !new.0.contains(&None))
    }
}

/// The value of every attribute that the driver has, those that this release has no name for too,
/// and the cluster size that the kernel was compiled with.
///
/// # Safety
/// The node must be a live kernel node.
unsafe fn attributes(context: &Context, node: CUgraphNode) -> (Vec<[c_char; 64]>, [i32; 3]) {
    let (driver, mut params) = (context.driver, CUDA_KERNEL_NODE_PARAMS::default());
    // SAFETY: passed on to the caller. The node keeps its function alive.
    let cluster = unsafe {
        _ = driver.cuGraphKernelNodeGetParams(node, &mut params);
        compiled_cluster(context, params.func, params.kern)
    };
    let value = |id| {
        let mut value = CUlaunchAttributeValue { pad: [0; 64] };
        // SAFETY: passed on to the caller. Every attribute fits the union, all of which is initialised.
        unsafe {
            (driver.cuGraphKernelNodeGetAttribute(node, CUlaunchAttributeID(id), &mut value))
                .ok()?;
            Some(value.pad)
        }
    };
    ((1..32).filter_map(value).collect(), cluster)
}

fn edges(plan: &Plan) -> Vec<Edge> {
    let inner = plan
        .nodes
        .iter()
        .flat_map(|node| node.kind.bodies())
        .flat_map(edges);
    plan.edges.iter().copied().chain(inner).collect()
}

/// Each fill's element size, row, rows and pitch, where those are known.
fn fill_shapes(plan: &Plan) -> Vec<Option<(u8, [u64; 3])>> {
    let shapes = |kind: &Kind| match kind {
        Kind::OpaqueFill(_) => vec![None],
        Kind::Transfer(transfer) => match (transfer.op.source(), transfer.op.dst()) {
            (Source::Value { element_size, .. }, dst) => {
                vec![Some((element_size, [dst.row(), dst.rows(), dst.pitch()]))]
            }
            (Source::Memory(_), _) => Vec::new(),
        },
        other => other.bodies().iter().flat_map(fill_shapes).collect(),
    };
    plan.nodes
        .iter()
        .flat_map(|node| shapes(&node.kind))
        .collect()
}

fn context_for(device: &Device, raw: *mut c_void, what: &str) -> Result<&'static Context> {
    if raw.is_null() {
        return Err(Error::invalid(
            format_args!("the {what} handle is null"),
            "check that the call which made it succeeded",
        ));
    }
    device.context().ok_or_else(|| {
        Error::invalid(
            format_args!("a CUDA {what} cannot run on the CPU"),
            "open the GPU that it belongs to",
        )
    })
}

/// The driver can neither clone a graph with these nodes nor make it a child.
///
/// # Safety
/// The graph must be live, and not in use on another thread.
unsafe fn refuse_unclonable(driver: &Driver, graph: CUgraph) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe {
        for (index, node) in nodes_of(driver, graph)?.into_iter().enumerate() {
            let mut kind = CUgraphNodeType::default();
            driver.cuGraphNodeGetType(node, &mut kind)?;
            let what = match kind {
                CU_GRAPH_NODE_TYPE_MEM_ALLOC | CU_GRAPH_NODE_TYPE_MEM_FREE => "allocates or frees",
                CU_GRAPH_NODE_TYPE_CONDITIONAL => "is a conditional",
                _ => continue,
            };
            return Err(Error::invalid(
                format_args!(
                    "its node {index} {what}, so the driver cannot put it inside another graph"
                ),
                "give the library its workspace beforehand, or run the graph on its own as a CapturedGraph",
            ));
        }
    }
    Ok(())
}

impl Work {
    /// # Safety
    /// As for [`Graph::import`](crate::Graph::import).
    pub unsafe fn import(device: &Device, raw: *mut c_void, owner: Box<dyn Send>) -> Result<Self> {
        let context = context_for(device, raw, "graph")?;
        let (driver, mut clone) = (context.enter_relaxed()?, CUgraph::NULL);
        // SAFETY: passed on to the caller.
        unsafe {
            refuse_unclonable(&driver, CUgraph(raw))?;
            driver.cuGraphClone(&mut clone, CUgraph(raw))?;
        }
        Self::imported(
            RawGraph {
                context,
                raw: clone,
            },
            owner,
            Vec::new(),
        )
    }

    /// `memory` must have all of the graph's that safe code can lend as a slice.
    pub fn imported(
        graph: RawGraph,
        owner: Box<dyn Send>,
        memory: Vec<Arc<Allocation>>,
    ) -> Result<Self> {
        let context = graph.context;
        // SAFETY: the graph is ours.
        unsafe { refuse_unclonable(&*context.enter_relaxed()?, graph.raw) }?;
        let imported = Imported {
            graph: Mutex::new((graph, false)),
            _owner: Mutex::new(owner),
        };
        let payload = Payload::Imported(Arc::new(Retiring::new(Some(context), imported)));
        let memory = Held::from_iter(memory);
        Ok(Self::new(
            Kind::Other("captured graph".into()),
            payload,
            memory.all(),
        ))
    }

    /// # Safety
    /// As for [`Graph::signal_semaphore`](crate::Graph::signal_semaphore).
    pub unsafe fn semaphore(
        device: &Device,
        raw: *mut c_void,
        value: u64,
        signals: bool,
        owner: Box<dyn Send>,
    ) -> Result<Self> {
        let context = context_for(device, raw, "semaphore")?;
        let semaphore = Semaphore {
            raw: CUexternalSemaphore(raw),
            value,
            signals,
            _owner: Mutex::new(owner),
        };
        let kind = if signals {
            Kind::SemaphoreSignal
        } else {
            Kind::SemaphoreWait
        };
        let payload = Payload::Semaphore(Arc::new(Retiring::new(Some(context), semaphore)));
        Ok(Self::new(kind, payload, Vec::new()))
    }
}
