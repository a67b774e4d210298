//! Explaining and optimising a `CUgraph` that somebody else has made.
#![allow(unsafe_code)]

mod contexts;
mod decision;
mod editor;
mod exec;
mod instance;
mod places;
mod read;
mod rewrite;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use graphfuse_plan::optimise::Passes;
use graphfuse_sys::{CUgraph, driver};

use crate::cuda::{Lowering, keep_alive};
use crate::{Device, Error, Report, Result};
use decision::decide;
use editor::{DriverEditor, Work};
pub use exec::CapturedExec;
pub(crate) use read::read;
use read::read_with;
use rewrite::Rewrite;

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
pub struct CapturedGraph {
    raw: CUgraph,
    owner: Box<dyn Send>,
}

impl CapturedGraph {
    /// Another library's `CUgraph` or `cudaGraph_t`. graphfuse never destroys it.
    ///
    /// `owner` is dropped, on any thread, once graphfuse is done with the graph.
    ///
    /// # Safety
    /// - The graph must live as long as `owner` does, and its capture must have ended.
    /// - No other thread may use it during a call on the result.
    pub unsafe fn from_raw(raw: *mut c_void, owner: impl Send + 'static) -> Result<Self> {
        if raw.is_null() {
            return Err(Error::invalid(
                "the graph handle is null",
                "end the capture first, and check that it succeeded",
            ));
        }
        Ok(Self {
            raw: CUgraph(raw),
            owner: Box::new(owner),
        })
    }

    /// The `CUgraph`.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw.0
    }

    /// What the graph holds, and what [`optimise`](Self::optimise) would do. It changes and runs nothing.
    pub fn inspect(&self) -> Result<Report> {
        // SAFETY: `from_raw` was promised a live graph.
        let reading = unsafe { read_with(self.raw, true) }?;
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
        // SAFETY: `from_raw` was promised a live graph.
        let reading = unsafe { read_with(self.raw, true) }?;
        // SAFETY: it gets only that graph's bodies and nodes.
        let mut editor = unsafe { DriverEditor::new(Lowering::Fastest, &reading) }?;
        let decision = decide(&reading, Passes::ALL, false)?;
        let (handles, plan) = (&reading.handles, &reading.input.plan);
        let rewrite = Rewrite::prepare(&mut editor, handles, plan, &decision.optimised)?;
        // A child holds its own tables, since it can be cloned without its parent.
        for (graph, added) in rewrite.additions() {
            let work = added.iter().flat_map(|added| &added.work);
            let programs: Arc<Vec<_>> = Arc::new(work.filter_map(Work::program).collect());
            if !programs.is_empty() {
                // SAFETY: as above.
                unsafe { keep_alive(driver()?, graph, programs) }?;
            }
        }
        rewrite.commit(&mut editor)?;
        Ok(decision.report(reading.input))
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
    pub unsafe fn instantiate(self, device: &Device, flags: u64) -> Result<CapturedExec> {
        // SAFETY: passed on to the caller.
        unsafe { CapturedExec::new(self, device, flags) }
    }
}

impl fmt::Debug for CapturedGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CapturedGraph({:p})", self.raw.0)
    }
}
