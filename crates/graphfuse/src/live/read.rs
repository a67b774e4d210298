//! Reading a `CUgraph` into a plan.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::CStr;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use graphfuse_plan::graph::{
    Attributes, Batch, Condition, Conditional, Edge, EdgeData, Kernel, Kind, MAX_DEPTH, NodePath,
    Place,
};
use graphfuse_plan::input::Input;
use graphfuse_plan::rules::Violation;
use graphfuse_plan::{NodeId, Plan, Region, lift};
use graphfuse_sys::*;

use super::contexts::Contexts;
use super::places::{self, Places};
use crate::cuda::{Entered, OwnKernel, nodes_of, refuse_in_callback};
use crate::entry::unchecked_fill;
use crate::{Error, Result};

/// A graph as a plan, and the way back.
pub(crate) struct Reading {
    pub input: Input,
    pub handles: Handles,
    pub(super) contexts: Contexts,
    pub(super) places: Places,
}

/// The driver's names for one plan and its nodes.
#[derive(Default)]
pub(crate) struct Handles {
    pub graph: CUgraph,
    /// By [`NodeId`].
    pub nodes: Vec<CUgraphNode>,
    pub bodies: BTreeMap<NodeId, Vec<Handles>>,
}

/// An edge, as the driver has it.
pub(super) type Link = (CUgraphNode, CUgraphNode, CUgraphEdgeData);

impl Handles {
    /// Visits every node at every depth, each before those in its bodies.
    pub fn each(&self, visit: &mut impl FnMut(NodePath, CUgraphNode)) {
        self.each_within(&mut Vec::new(), visit);
    }

    fn each_within(
        &self,
        within: &mut Vec<(NodeId, u32)>,
        visit: &mut impl FnMut(NodePath, CUgraphNode),
    ) {
        for (node, &handle) in (0..).map(NodeId).zip(&self.nodes) {
            let path = NodePath {
                within: within.clone(),
                node,
            };
            visit(path, handle);
            for (index, body) in (0..).zip(self.bodies.get(&node).into_iter().flatten()) {
                within.push((node, index));
                body.each_within(within, visit);
                within.pop();
            }
        }
    }
}

/// Reads a graph and all that is nested in it. A node that cannot be read is a barrier.
///
/// # Safety
/// The graph must be live, and not in use on another thread.
pub(crate) unsafe fn read(graph: CUgraph) -> Result<Reading> {
    // SAFETY: passed on to the caller.
    unsafe { read_with(graph, false) }
}

/// With `opens_batches`, our own batch kernels are read as the fills and copies that they do.
///
/// # Safety
/// As for [`read`].
pub(super) unsafe fn read_with(graph: CUgraph, opens_batches: bool) -> Result<Reading> {
    refuse_in_callback()?;
    let driver = driver()?;
    let mut reader = Reader {
        driver,
        places: Places::new(driver),
        names: HashMap::new(),
        within: Vec::new(),
        input: Input::default(),
        contexts: BTreeSet::new(),
        opens_batches,
    };
    // SAFETY: passed on to the caller.
    let (plan, handles) = unsafe { reader.graph(graph) }?;
    Ok(Reading {
        input: Input {
            plan,
            is_captured: true,
            ..reader.input
        },
        handles,
        contexts: Contexts::of(driver, &reader.contexts),
        places: reader.places,
    })
}

impl Reading {
    /// Reads a fill or copy node again, and gives what it does now.
    ///
    /// # Safety
    /// The node must be live, and its graph not in use on another thread.
    pub(super) unsafe fn transfer(
        &mut self,
        node: CUgraphNode,
        kind: CUgraphNodeType,
    ) -> Result<Kind> {
        self.places.refresh();
        // SAFETY: passed on to the caller.
        Ok(unsafe { transfer(driver()?, node, kind, &mut self.places, &mut Vec::new()) }?.0)
    }
}

/// The edges into `nodes`. It asks node by node, since `cuGraphGetEdges` takes quadratic time.
///
/// # Safety
/// The nodes must be live, and their graph not in use on another thread.
pub(super) unsafe fn links(driver: &Driver, nodes: &[CUgraphNode]) -> Result<Vec<Link>> {
    let mut links = Vec::with_capacity(nodes.len());
    let (mut from, mut data) = (Vec::new(), Vec::new());
    for &to in nodes {
        // SAFETY: passed on to the caller. With no lists, the call only counts.
        let mut count = ask(|count| unsafe {
            driver.cuGraphNodeGetDependencies(to, null_mut(), null_mut(), count)
        })?;
        if count == 0 {
            continue;
        }
        from.resize(count, CUgraphNode::NULL);
        data.resize(count, CUgraphEdgeData::default());
        // SAFETY: each list has the room that we state.
        unsafe {
            driver.cuGraphNodeGetDependencies(to, from.as_mut_ptr(), data.as_mut_ptr(), &mut count)
        }?;
        links.extend((0..count).map(|at| (from[at], to, data[at])));
    }
    Ok(links)
}

/// What a call writes through its last argument.
pub(super) fn ask<T: Default>(
    call: impl FnOnce(&mut T) -> Result<(), graphfuse_sys::Error>,
) -> Result<T> {
    let mut answer = T::default();
    call(&mut answer)?;
    Ok(answer)
}

struct Reader {
    driver: &'static Driver,
    places: Places,
    names: HashMap<(CUfunction, CUkernel), Arc<str>>,
    within: Vec<(NodeId, u32)>,
    /// The findings. Its plan stays empty.
    input: Input,
    /// Those of the kernels that are not ours.
    contexts: BTreeSet<CUcontext>,
    opens_batches: bool,
}

/// Each method needs its graph or node to be live, and not in use on another thread.
impl Reader {
    unsafe fn graph(&mut self, graph: CUgraph) -> Result<(Plan, Handles)> {
        if self.within.len() > MAX_DEPTH {
            return Err(Error::invalid(
                format_args!("child graphs and conditional bodies nest more than {MAX_DEPTH} deep"),
                "add the innermost nodes to their parents",
            ));
        }
        let driver = self.driver;
        // SAFETY: passed on to the caller.
        let nodes = unsafe { nodes_of(driver, graph) }?;

        let (mut plan, mut bodies) = (Plan::default(), BTreeMap::new());
        let mut ids = HashMap::with_capacity(nodes.len());
        for (id, &node) in (0..).map(NodeId).zip(&nodes) {
            // SAFETY: the node is the graph's, and so are its bodies.
            let (mut kind, graphs) = unsafe { self.node(id, node) }
                .unwrap_or_else(|_| (Kind::Other("unreadable".into()), Vec::new()));
            for ((index, graph), place) in (0..).zip(graphs).zip(kind.bodies_mut()) {
                self.within.push((id, index));
                // SAFETY: as above.
                let (body, handles) = unsafe { self.graph(graph) }?;
                self.within.pop();
                *place = body;
                bodies.entry(id).or_insert_with(Vec::new).push(handles);
            }
            ids.insert(node, plan.add(kind));
        }
        // SAFETY: passed on to the caller.
        for (from, to, data) in unsafe { links(driver, &nodes) }? {
            let data = EdgeData {
                from_port: data.from_port,
                to_port: data.to_port,
                kind: data.type_,
            };
            plan.edges.push(Edge {
                from: ids[&from],
                to: ids[&to],
                data,
            });
        }
        lift::match_frees(&mut plan);
        Ok((
            plan,
            Handles {
                graph,
                nodes,
                bodies,
            },
        ))
    }

    /// What a node does, with its bodies left empty, and their graphs.
    unsafe fn node(&mut self, id: NodeId, node: CUgraphNode) -> Result<(Kind, Vec<CUgraph>)> {
        let (driver, mut bodies) = (self.driver, Vec::new());
        // SAFETY: passed on to the caller. Each call is the one for the node's type.
        let kind = unsafe {
            match ask(|it| driver.cuGraphNodeGetType(node, it))? {
                CU_GRAPH_NODE_TYPE_KERNEL => self.kernel(node)?,
                kind @ (CU_GRAPH_NODE_TYPE_MEMSET | CU_GRAPH_NODE_TYPE_MEMCPY) => {
                    let mut broken = Vec::new();
                    let (kind, from_host) =
                        transfer(driver, node, kind, &mut self.places, &mut broken)?;
                    let path = || NodePath {
                        within: self.within.clone(),
                        node: id,
                    };
                    self.input
                        .broken
                        .extend(broken.into_iter().map(|rule| (path(), rule)));
                    if from_host && matches!(kind, Kind::OpaqueCopy(_)) {
                        self.input.opaque_from_host.push(path());
                    }
                    kind
                }
                CU_GRAPH_NODE_TYPE_GRAPH => {
                    bodies.push(ask(|it| driver.cuGraphChildGraphNodeGetGraph(node, it))?);
                    Kind::Child(Box::default())
                }
                CU_GRAPH_NODE_TYPE_CONDITIONAL => {
                    let condition;
                    (condition, bodies) =
                        conditional(driver, node).unwrap_or((Condition::If, Vec::new()));
                    let bodies = vec![Plan::default(); bodies.len()];
                    Kind::Conditional(Conditional { condition, bodies })
                }
                CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
                    let params = ask(|it| driver.cuGraphMemAllocNodeGetParams(node, it)).ok();
                    let region = params.and_then(|it| Region::linear(it.dptr, it.bytesize as u64));
                    region.inspect(|&region| self.places.reserve(region));
                    Kind::Alloc(region)
                }
                CU_GRAPH_NODE_TYPE_MEM_FREE => {
                    lift::free(ask(|it| driver.cuGraphMemFreeNodeGetParams(node, it)).ok())
                }
                CU_GRAPH_NODE_TYPE_HOST => Kind::Host(None),
                CU_GRAPH_NODE_TYPE_EMPTY => Kind::Empty,
                CU_GRAPH_NODE_TYPE_WAIT_EVENT => Kind::EventWait,
                CU_GRAPH_NODE_TYPE_EVENT_RECORD => Kind::EventRecord,
                CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL => Kind::SemaphoreSignal,
                CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT => Kind::SemaphoreWait,
                CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => Kind::MemOps,
                other => Kind::Other(format!("type {}", other.0).into()),
            }
        };
        Ok((kind, bodies))
    }

    unsafe fn kernel(&mut self, node: CUgraphNode) -> Result<Kind> {
        let driver = self.driver;
        // SAFETY: passed on to the caller.
        let params = ask(|it| unsafe { driver.cuGraphKernelNodeGetParams(node, it) })?;
        let name = self
            .names
            .entry((params.func, params.kern))
            .or_insert_with(|| {
                let mut name = null();
                // SAFETY: the node's function is live, and its name is a C string.
                unsafe {
                    if params.func.is_null()
                        || driver.cuFuncGetName(&mut name, params.func).is_err()
                    {
                        _ = driver.cuKernelGetName(&mut name, params.kern);
                    }
                    let name = (!name.is_null()).then(|| CStr::from_ptr(name));
                    name.unwrap_or_default().to_string_lossy().into()
                }
            });
        let name = name.clone();
        if !name.starts_with("graphfuse_") {
            self.contexts.insert(params.ctx);
        } else if self.opens_batches
            // SAFETY: the driver has just given these parameters.
            && let Some(batch) = unsafe { own_batch(driver, &params) }
        {
            return Ok(Kind::Batch(batch));
        }
        let get = |id| {
            // SAFETY: passed on to the caller. An attribute that the driver lacks reads as zeros.
            ask(|it| unsafe { driver.cuGraphKernelNodeGetAttribute(node, id, it) })
                .unwrap_or_default()
        };
        // SAFETY: each member is the one for its attribute, and holds integers.
        let attributes = unsafe {
            let CUclusterDim { x, y, z } = get(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).cluster_dim;
            let updatable =
                get(CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE).device_updatable_kernel_node;
            Attributes {
                cooperative: get(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative != 0,
                cluster: (x != 0).then_some([x, y, z]),
                priority: get(CU_LAUNCH_ATTRIBUTE_PRIORITY).priority,
                other: updatable.device_updatable != 0,
                ..Attributes::default()
            }
        };
        Ok(Kind::Kernel(Arc::new(Kernel {
            name,
            grid: [params.grid_dim_x, params.grid_dim_y, params.grid_dim_z],
            block: [params.block_dim_x, params.block_dim_y, params.block_dim_z],
            shared_bytes: params.shared_mem_bytes,
            accesses: None,
            attributes,
        })))
    }
}

/// What the kernel does, if it is one of our batch kernels.
///
/// # Safety
/// `params` must be those of a live kernel node.
unsafe fn own_batch(driver: &'static Driver, params: &CUDA_KERNEL_NODE_PARAMS) -> Option<Batch> {
    let entered = Entered::new(driver, params.ctx, false).ok()?;
    // SAFETY: the pointer is valid.
    let device = ask(|it| unsafe { entered.cuCtxGetDevice(it) }).ok()? as u32;
    let context = places::active_context(driver, device).ok()??;
    let OwnKernel::Batch(which) = context.identify(params.func, params.kern)?.which else {
        return None;
    };
    // SAFETY: the node holds the one argument that each of our kernels takes.
    let ops = unsafe { context.read_back(which, params.kernel_params.as_ref()?.cast()) }?;
    let (ops, is_lowered) = (ops.into(), true);
    Some(Batch {
        ops,
        device,
        is_lowered,
    })
}

/// `None` before CUDA 13.2, which is the first to give a conditional node's parameters back.
unsafe fn conditional(driver: &Driver, node: CUgraphNode) -> Option<(Condition, Vec<CUgraph>)> {
    // SAFETY: the node is a live conditional one, and owns its list of bodies.
    unsafe {
        let params = ask(|it| driver.cuGraphNodeGetParams(node, it))
            .ok()?
            .params
            .conditional;
        let condition = match params.type_ {
            CU_GRAPH_COND_TYPE_IF => Condition::If,
            CU_GRAPH_COND_TYPE_WHILE => Condition::While,
            CU_GRAPH_COND_TYPE_SWITCH => Condition::Switch,
            _ => return None,
        };
        let bodies = std::ptr::NonNull::new(params.ph_graph_out)?;
        Some((
            condition,
            std::slice::from_raw_parts(bodies.as_ptr(), params.size as usize).to_vec(),
        ))
    }
}

/// A live fill or copy node of this type, and whether it reads host memory.
unsafe fn transfer(
    driver: &Driver,
    node: CUgraphNode,
    kind: CUgraphNodeType,
    places: &mut Places,
    broken: &mut Vec<Violation>,
) -> Result<(Kind, bool)> {
    if kind == CU_GRAPH_NODE_TYPE_MEMSET {
        // SAFETY: passed on to the caller.
        let params = ask(|it| unsafe { driver.cuGraphMemsetNodeGetParams(node, it) })?;
        let fill = unchecked_fill(params);
        let place = |dst: Region| places.of(dst.start()..dst.end());
        return Ok((lift::fill(fill, "dst", place, broken), false));
    }

    // SAFETY: passed on to the caller.
    let it = ask(|it| unsafe { driver.cuGraphMemcpyNodeGetParams(node, it) })?;
    let extent = [it.width_in_bytes, it.height, it.depth].map(|size| size as u64);
    let mut side = |memory, host: usize, device, layout: [usize; 5]| {
        let base = match memory {
            CU_MEMORYTYPE_HOST => host as u64,
            CU_MEMORYTYPE_DEVICE | CU_MEMORYTYPE_UNIFIED => device,
            _ => return None,
        };
        let [x, y, z, pitch, plane_rows] = layout.map(|size| size as u64);
        let mut side = lift::Side {
            base,
            position: [x, y, z],
            pitch,
            plane_rows,
            place: Place::Unknown,
        };
        let regions = side.regions(extent).unwrap_or_default();
        if let Some((first, last)) = regions.first().zip(regions.last()) {
            side.place = match places.of(first.start()..last.end()) {
                Place::Pageable if memory == CU_MEMORYTYPE_DEVICE => Place::Unmapped,
                place => place,
            };
        }
        Some(side)
    };
    let src = [
        it.src_x_in_bytes,
        it.src_y,
        it.src_z,
        it.src_pitch,
        it.src_height,
    ];
    let dst = [
        it.dst_x_in_bytes,
        it.dst_y,
        it.dst_z,
        it.dst_pitch,
        it.dst_height,
    ];
    let src = side(it.src_memory_type, it.src_host.addr(), it.src_device, src);
    let dst = side(it.dst_memory_type, it.dst_host.addr(), it.dst_device, dst);
    let from_host = src.is_some_and(|src| matches!(src.place, Place::Pinned | Place::Pageable));
    Ok((lift::copy(Some(extent), [src, dst], broken), from_host))
}
