//! The graph that users hold, and optimising it in place.

use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use graphfuse_plan::optimise::Passes;

use super::decision::decide;
use super::editor::{Addition, DriverEditor};
use super::exec::CapturedExec;
use super::read::read;
use super::rewrite::Rewrite;
use crate::driver::Graph;
use crate::mutex::{Owner, lock};
use crate::transfer::Lowering;
use crate::{Device, Error, Report, Result};

/// A CUDA graph from elsewhere: captured by PyTorch, CuPy or cudarc, or built with the driver's calls.
///
/// Its kernels are barriers, since nothing says which bytes they touch. The fills and copies between
/// them are fused where that is faster.
///
/// ```no_run
/// # let raw = std::ptr::null_mut();
/// // SAFETY: `raw` is a finished `CUgraph` that outlives `graph`.
/// let mut graph = unsafe { graphfuse::CapturedGraph::from_raw(raw, ()) }?;
/// println!("{}", graph.optimise()?); // Now instantiate `raw` as usual.
/// # Ok::<(), graphfuse::Error>(())
/// ```
pub struct CapturedGraph(Mutex<Graph>);

/// Rewrites the graph in place.
pub(crate) fn optimise(graph: &mut Graph) -> Result<Report> {
    let reading = read(graph, true)?;
    let (decision, contexts) = (decide(&reading, Passes::ALL, false)?, &reading.contexts);
    let mut editor = DriverEditor {
        graph,
        lowering: Lowering::Fastest,
        contexts,
    };
    let (handles, plan) = (&reading.handles, &reading.input.plan);
    let rewrite = Rewrite::prepare(&mut editor, handles, plan, &decision.optimised)?;
    // A child holds its own tables, since it can be cloned without its parent.
    for (body, added) in rewrite.gains() {
        let additions = added.iter().flat_map(|added| &added.additions);
        let programs = Vec::from_iter(additions.filter_map(Addition::program));
        if !programs.is_empty() {
            editor.graph.keep_alive(body, Arc::new(programs))?;
        }
    }
    rewrite.commit(&mut editor)?;
    Ok(decision.report(reading.input))
}

impl CapturedGraph {
    /// Another library's `CUgraph` or `cudaGraph_t`. graphfuse never destroys it.
    ///
    /// `owner` is dropped, on any thread, once graphfuse is done with the graph.
    ///
    /// # Safety
    /// - The graph must live as long as `owner` does, and its capture must have ended.
    /// - No other thread may use it during a call on the result.
    #[allow(unsafe_code)]
    pub unsafe fn from_raw(raw: *mut c_void, owner: impl Send + 'static) -> Result<Self> {
        if raw.is_null() {
            return Err(Error::invalid(
                "the graph handle is null",
                "end the capture first, and check that it succeeded",
            ));
        }
        // SAFETY: the caller promises a graph that lives as long as the owner, and that no other thread
        // uses during our calls, each of which begins by forgetting its nodes.
        Ok(Self::new(unsafe { Graph::borrow(raw, Owner::new(owner)) }))
    }

    pub(crate) fn new(graph: Graph) -> Self {
        Self(Mutex::new(graph))
    }

    /// Its owner may have changed it since the last call.
    fn afresh(&self) -> MutexGuard<'_, Graph> {
        let mut graph = lock(&self.0);
        graph.forget_nodes();
        graph
    }

    /// The `CUgraph`.
    pub fn as_raw(&self) -> *mut c_void {
        lock(&self.0).as_raw()
    }

    /// What the graph holds, and what [`optimise`](Self::optimise) would do. It changes and runs nothing.
    pub fn inspect(&self) -> Result<Report> {
        let reading = read(&mut self.afresh(), true)?;
        Ok(decide(&reading, Passes::ALL, false)?.report(reading.input))
    }

    /// Rewrites the graph in place, so that instances made from now on are faster and leave the same
    /// bytes. It runs nothing.
    ///
    /// The graph, its clones and their instances keep graphfuse's tables alive by themselves. The
    /// handles of fills, copies and empty nodes that were fused or dropped are no longer valid; to
    /// update those, use [`instantiate`](Self::instantiate) instead.
    ///
    /// A graph that the driver does not let be edited stays as it is, and the report says why. After
    /// an error, the graph does what it did before.
    #[doc(alias = "optimize")]
    pub fn optimise(&mut self) -> Result<Report> {
        optimise(&mut self.afresh())
    }

    /// An optimised instance that is still updated through the handles of this graph's nodes.
    ///
    /// `flags` are those of `cuGraphInstantiateWithFlags`. The graph keeps its nodes and edges.
    ///
    /// # Safety
    /// - All that the nodes use, such as memory, modules and events, must live as long as the `owner`.
    /// - Launching the graph must be sound at any time, also after any fill, copy or kernel of it has
    ///   been disabled, or any fill or copy replaced, through the result.
    /// - Nobody else may change or instantiate the graph from now on: updates are written to it.
    #[allow(unsafe_code)]
    pub unsafe fn instantiate(self, device: &Device, flags: u64) -> Result<CapturedExec> {
        let mut graph = self.0.into_inner().unwrap_or_else(PoisonError::into_inner);
        graph.forget_nodes();
        CapturedExec::new(graph, device, flags)
    }
}

impl fmt::Debug for CapturedGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CapturedGraph({:p})", self.as_raw())
    }
}
