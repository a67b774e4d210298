//! Launching and updating an optimised graph through the original's node handles.
#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use graphfuse_plan::graph::NodePath;
use graphfuse_sys::*;

use super::CapturedGraph;
use super::instance::Instance;
use super::read::ask;
use crate::check::Checker;
use crate::cuda::{Command, Context, Lane, compiled_cluster, copy_params};
use crate::memory::Held;
use crate::{Device, Entry, Error, ErrorKind, Report, Result, Stream};

/// An optimised instance of a [`CapturedGraph`], updated through the `CUgraphNode` handles of that
/// graph and its children, whether or not their nodes were fused.
///
/// Updates take effect at the next launch, and one that is refused changes nothing. Where an update
/// undoes the reason that a rewrite was legal, or the driver cannot apply it to an instance, that
/// launch first optimises and instantiates the graph again.
pub struct CapturedExec {
    device: Device,
    context: &'static Context,
    /// The context that the graph's nodes run in: that one, or a green one of it.
    within: CUcontext,
    /// The original, which has every update. `None` only during the drop.
    graph: Option<CapturedGraph>,
    flags: u64,
    can_clone: bool,
    paths: HashMap<CUgraphNode, NodePath>,
    disabled: HashSet<CUgraphNode>,
    /// `None` once it has fallen behind the original.
    instance: Option<Instance>,
    instantiations: u64,
    /// The memory of the entries that nodes were set to.
    memory: HashMap<CUgraphNode, Held>,
    /// All of `memory`, unless that has changed.
    held: Option<Arc<Held>>,
    /// Where it was last launched.
    lane: Option<Arc<Lane>>,
}

impl CapturedExec {
    /// # Safety
    /// As for [`CapturedGraph::instantiate`].
    pub(super) unsafe fn new(graph: CapturedGraph, device: &Device, flags: u64) -> Result<Self> {
        let context = device.context().ok_or_else(|| {
            Error::invalid(
                "a CUDA graph cannot run on the CPU",
                "open the GPU that it was captured on",
            )
        })?;
        let _entered = context.enter_relaxed()?;
        let disabled = HashSet::new();
        // SAFETY: the graph is live, and the context entered.
        let instance = unsafe { Instance::new(context, graph.raw, flags, &disabled, false) }?;
        Ok(Self {
            device: device.clone(),
            context,
            within: instance.within(context),
            graph: Some(graph),
            flags,
            can_clone: instance.is_clone,
            paths: instance
                .nodes()
                .map(|(node, path)| (node, path.clone()))
                .collect(),
            disabled,
            instance: Some(instance),
            instantiations: 1,
            memory: HashMap::new(),
            held: None,
            lane: None,
        })
    }

    /// What the graph holds as it is now, and what was made of it.
    pub fn report(&mut self) -> Result<Report> {
        let _entered = self.context.enter_relaxed()?;
        Ok(self.settled()?.report())
    }

    /// How often the graph has been instantiated: once, unless updates called for more.
    pub fn instantiations(&self) -> u64 {
        self.instantiations
    }

    /// Makes a fill node do another fill, or a copy node another copy, and keeps its memory alive.
    pub fn set(&mut self, node: *mut c_void, entry: impl Into<Entry>) -> Result<()> {
        let mut checker = Checker::new(&self.device);
        let (node, entry) = (self.find(node)?, entry.into());
        let mut params = (checker.check(entry))
            .and_then(|checked| self.params(checked.and_then(|it| Command::plain(&it.op))))
            .map_err(|error| self.at(node, error))?;
        // SAFETY: the entry was checked against memory that is held from here on.
        unsafe { self.update(node, &mut params) }?;
        self.memory.insert(node, checker.held());
        self.held = None;
        Ok(())
    }

    /// Gives any node new parameters: `params` points to a `CUgraphNodeParams` of the node's type.
    ///
    /// # Safety
    /// The parameters must be valid as for `cuGraphNodeSetParams`, and meet the conditions of
    /// [`CapturedGraph::instantiate`] from now on.
    #[doc(alias = "cuGraphExecNodeSetParams")]
    pub unsafe fn set_raw(&mut self, node: *mut c_void, params: *const c_void) -> Result<()> {
        let node = self.find(node)?;
        // SAFETY: passed on to the caller.
        unsafe { self.update(node, &mut params.cast::<CUgraphNodeParams>().read()) }
    }

    /// Turns a kernel, a fill or a copy on or off. One that is off still passes order along its edges.
    #[doc(alias = "cuGraphNodeSetEnabled")]
    pub fn set_enabled(&mut self, node: *mut c_void, enabled: bool) -> Result<()> {
        let _entered = self.context.enter()?;
        let node = self.find(node)?;
        let refuse = |problem, help| Err(self.at(node, Error::invalid(problem, help)));
        match self.kind(node)? {
            CU_GRAPH_NODE_TYPE_KERNEL => {}
            CU_GRAPH_NODE_TYPE_MEMSET | CU_GRAPH_NODE_TYPE_MEMCPY if self.can_clone || enabled => {}
            CU_GRAPH_NODE_TYPE_MEMSET | CU_GRAPH_NODE_TYPE_MEMCPY => {
                return refuse(
                    "a fill or copy cannot be disabled in a graph that cannot be cloned, since the driver may lose the order through it",
                    "point it at memory that nothing reads",
                );
            }
            _ => {
                return refuse(
                    "only kernels, fills and copies can be disabled",
                    "for a child graph, disable the nodes inside it",
                );
            }
        }
        let changed = match enabled {
            true => self.disabled.remove(&node),
            false => self.disabled.insert(node),
        };
        // SAFETY: the context is entered, and we own the graph.
        self.instance
            .take_if(|it| changed && !unsafe { it.set_enabled(node, enabled) });
        Ok(())
    }

    /// [`launch_on`](Self::launch_on) the default stream.
    pub fn launch(&mut self) -> Result<()> {
        self.launch_on(self.device.default_stream()?)
    }

    /// Launches the graph without waiting for it. It starts once its last launch has finished.
    pub fn launch_on(&mut self, stream: &Stream) -> Result<()> {
        let lane = stream
            .lane_on(&self.device)?
            .expect("a GPU's stream has a lane");
        let all = || self.memory.values().flat_map(Held::all).cloned();
        let held = self
            .held
            .get_or_insert_with(|| Arc::new(all().collect()))
            .clone();
        let _locked = held.lock()?;
        lane.submit(&held, |queue| {
            if queue.capturing {
                return Err(Error::new(
                    ErrorKind::Busy,
                    "an instance cannot be launched on a stream that is being captured",
                    "optimise the graph in place, and add it as a child",
                ));
            }
            // The driver orders the launches of one instance, but not those of its successor.
            if let Some(last) = self.lane.as_ref().filter(|last| !Arc::ptr_eq(last, lane)) {
                last.precede(queue)?;
            }
            self.lane = Some(lane.clone());
            // SAFETY: it is settled. `held` has our memory, and the graph's owner is retired on drop.
            unsafe { self.settled()?.launch(queue) }
        })
    }

    /// The context must be entered.
    fn settled(&mut self) -> Result<&mut Instance> {
        // SAFETY: the context is entered, and we own the graph.
        self.instance.take_if(|it| !unsafe { it.settle() });
        if self.instance.is_none() {
            let _relaxed = self.context.enter_relaxed()?;
            let graph = self.graph.as_ref().expect("only the drop takes it").raw;
            // SAFETY: as above.
            self.instance = Some(unsafe {
                Instance::new(self.context, graph, self.flags, &self.disabled, true)
            }?);
            self.instantiations += 1;
        }
        Ok(self.instance.as_mut().expect("just made"))
    }

    /// # Safety
    /// As for [`set_raw`](Self::set_raw).
    unsafe fn update(&mut self, node: CUgraphNode, params: &mut CUgraphNodeParams) -> Result<()> {
        let driver = self.context.enter_relaxed()?;
        // SAFETY: passed on to the caller.
        let in_place = !unsafe { self.changes_cluster(node, params) };
        let refusal = match self.kind(node)? {
            kind if kind != params.type_ => Error::invalid(
                format_args!(
                    "it is a {kind:?}, but the update is for a {:?}",
                    params.type_
                ),
                "a node keeps its kind: give a fill node a fill, and a copy node a copy",
            ),
            CU_GRAPH_NODE_TYPE_GRAPH | CU_GRAPH_NODE_TYPE_CONDITIONAL => Error::invalid(
                "a node with a body cannot be replaced as a whole",
                "update the nodes inside it through their own handles",
            ),
            // SAFETY: passed on to the caller.
            _ => match unsafe { driver.cuGraphNodeSetParams(node, params) } {
                Err(cause) => cause.into(),
                Ok(()) => {
                    // SAFETY: the context is entered, and we own the graph.
                    self.instance
                        .take_if(|it| !(in_place && unsafe { it.set(node, params) }));
                    return Ok(());
                }
            },
        };
        Err(self.at(node, refusal))
    }

    /// # Safety
    /// As for [`set_raw`](Self::set_raw).
    unsafe fn changes_cluster(&self, node: CUgraphNode, params: &CUgraphNodeParams) -> bool {
        // SAFETY: passed on to the caller. The type names the member in use, and we own the node's graph.
        params.type_ == CU_GRAPH_NODE_TYPE_KERNEL
            && unsafe {
                let old = ask(|it| self.context.driver.cuGraphKernelNodeGetParams(node, it));
                let new = params.params.kernel;
                let cluster =
                    |it: CUDA_KERNEL_NODE_PARAMS| compiled_cluster(self.context, it.func, it.kern);
                old.is_ok_and(|old| old.func != new.func && cluster(old) != cluster(new))
            }
    }

    fn params(&self, command: Option<Command>) -> Result<CUgraphNodeParams> {
        let (mut params, ctx) = (CUgraphNodeParams::default(), self.within);
        match command {
            Some(Command::Fill(fill)) => {
                let CUDA_MEMSET_NODE_PARAMS {
                    dst,
                    pitch,
                    value,
                    element_size,
                    width,
                    height,
                } = fill;
                params.type_ = CU_GRAPH_NODE_TYPE_MEMSET;
                params.params.memset = CUDA_MEMSET_NODE_PARAMS_v2 {
                    dst,
                    pitch,
                    value,
                    element_size,
                    width,
                    height,
                    ctx,
                };
            }
            Some(Command::Copy { dst, src }) => {
                params.type_ = CU_GRAPH_NODE_TYPE_MEMCPY;
                params.params.memcpy = CUDA_MEMCPY_NODE_PARAMS {
                    copy_ctx: ctx,
                    copy_params: copy_params(dst, src),
                    ..Default::default()
                };
            }
            _ => {
                return Err(Error::invalid(
                    "the driver's nodes take no entry that is empty, has an 8-byte value or has a pitch of 2 GiB or more",
                    "to make a node do nothing, disable it",
                ));
            }
        }
        Ok(params)
    }

    fn find(&self, node: *mut c_void) -> Result<CUgraphNode> {
        match self.paths.contains_key(&CUgraphNode(node)) {
            true => Ok(CUgraphNode(node)),
            false => Err(Error::invalid(
                format_args!("{node:p} is no node of this graph"),
                "a child graph was cloned when it was added: take its nodes from cuGraphChildGraphNodeGetGraph",
            )),
        }
    }

    fn kind(&self, node: CUgraphNode) -> Result<CUgraphNodeType> {
        // SAFETY: `find` gave the node, and we own its graph.
        ask(|kind| unsafe { self.context.driver.cuGraphNodeGetType(node, kind) })
    }

    fn at(&self, node: CUgraphNode, error: Error) -> Error {
        let NodePath { within, node } = &self.paths[&node];
        let ids = within.iter().map(|(id, _)| id).chain([node]).rev();
        ids.fold(error, |error, id| error.at(format_args!("node {}", id.0)))
    }
}

impl Drop for CapturedExec {
    fn drop(&mut self) {
        self.instance = None;
        let owner = self.graph.take().map(|graph| graph.owner);
        self.context.retire(move || drop(owner));
    }
}

impl fmt::Debug for CapturedExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "CapturedExec({} nodes on {})",
            self.paths.len(),
            self.device
        )
    }
}
