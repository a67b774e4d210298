//! Owning the driver's graphs.
#![allow(unsafe_code)]

use graphfuse_sys::*;

use super::command::Command;
use super::context::{Context, refuse_in_callback};
use super::lane::Queue;
use crate::Result;

/// A `CUgraph` that is destroyed on drop.
pub(crate) struct RawGraph {
    pub context: &'static Context,
    pub raw: CUgraph,
}

/// An instance, with the graph whose nodes name its own.
pub(crate) struct Exec {
    pub graph: RawGraph,
    pub raw: CUgraphExec,
}

impl Context {
    /// Destroys something whose launches the driver itself looks after: now, unless in a callback.
    fn destroy(&'static self, destroy: impl FnOnce(&Driver) + Send + 'static) {
        if refuse_in_callback().is_err() {
            self.retire(|| destroy(self.driver));
        } else if let Ok(driver) = self.enter_to_free() {
            destroy(&driver);
        }
    }
}

/// A list as the driver takes it: null if it is empty.
#[inline]
pub(crate) fn pointer<T>(list: &[T]) -> *const T {
    if list.is_empty() {
        std::ptr::null()
    } else {
        list.as_ptr()
    }
}

/// A graph's own nodes, without those of its children.
///
/// # Safety
/// The graph must be live, and not in use on another thread.
pub(crate) unsafe fn nodes_of(driver: &Driver, graph: CUgraph) -> Result<Vec<CUgraphNode>> {
    let mut count = 0;
    // SAFETY: passed on to the caller. With no list, the call only counts.
    unsafe { driver.cuGraphGetNodes(graph, std::ptr::null_mut(), &mut count) }?;
    let mut nodes = vec![CUgraphNode::NULL; count];
    if count > 0 {
        // SAFETY: the list has the room that we state.
        unsafe { driver.cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count) }?;
    }
    Ok(nodes)
}

impl RawGraph {
    pub fn new(context: &'static Context) -> Result<Self> {
        let mut raw = CUgraph::NULL;
        // SAFETY: the pointer is valid.
        unsafe { context.enter()?.cuGraphCreate(&mut raw, 0) }?;
        Ok(Self { context, raw })
    }

    pub fn instantiate(self, flags: u64) -> Result<Exec> {
        let mut raw = CUgraphExec::NULL;
        // SAFETY: the graph is live, and the pointer valid.
        unsafe {
            self.context
                .enter_relaxed()?
                .cuGraphInstantiateWithFlags(&mut raw, self.raw, flags)
        }?;
        Ok(Exec { graph: self, raw })
    }
}

impl Exec {
    /// The commands, one after another, and the node of each.
    pub fn chain(
        context: &'static Context,
        commands: &[Command],
    ) -> Result<(Self, Vec<CUgraphNode>)> {
        let _entered = context.enter_relaxed()?;
        let (graph, mut nodes) = (RawGraph::new(context)?, Vec::with_capacity(commands.len()));
        for command in commands {
            // SAFETY: the context is entered, and the last node is of this graph.
            nodes.push(unsafe {
                command.add(context, graph.raw, &nodes[nodes.len().saturating_sub(1)..])
            }?);
        }
        Ok((graph.instantiate(0)?, nodes))
    }

    /// # Safety
    /// All that its nodes point at must be among the submission's `uses`.
    #[inline]
    pub unsafe fn launch(&mut self, queue: &Queue) -> Result<()> {
        // SAFETY: passed on to the caller.
        Ok(unsafe { queue.context.driver.cuGraphLaunch(self.raw, queue.raw) }?)
    }
}

impl Drop for RawGraph {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: the graph is ours.
        let destroy = move |driver: &Driver| _ = unsafe { driver.cuGraphDestroy(raw) };
        self.context.destroy(destroy);
    }
}

impl Drop for Exec {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: the instance is ours, and the driver lets its launches finish.
        let destroy = move |driver: &Driver| _ = unsafe { driver.cuGraphExecDestroy(raw) };
        self.graph.context.destroy(destroy);
    }
}
