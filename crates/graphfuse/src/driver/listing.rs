//! Reading a graph's nodes and edges.

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use graphfuse_plan::Region;
use graphfuse_plan::graph::{Attributes, Condition, EdgeData};
use graphfuse_sys::*;

use super::ask;
use super::context::{Context, Entered, NodeContext, api};
use super::graph::{Body, Edge, Graph, Node};
use super::module::{Function, compiled_cluster, parameter_sizes, resident_blocks};
use super::operation::Operation;
use super::stream::Queue;
use crate::error::Result;

/// What a node does, as far as the driver tells.
pub(crate) enum Description {
    Kernel(KernelNode),
    Fill(CUDA_MEMSET_NODE_PARAMS),
    /// The bytes in a row, the rows and the layers, then the source and the destination. An array is `None`.
    Copy([u64; 3], [Option<CopySide>; 2]),
    Child(Body),
    /// `None` before CUDA 13.2.
    Conditional(Option<(Condition, Vec<Body>)>),
    Alloc(Option<Region>),
    Free(Option<u64>),
    Other(CUgraphNodeType),
}

pub(crate) struct KernelNode {
    pub name: Arc<str>,
    pub context: Option<NodeContext>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
}

pub(crate) struct CopySide {
    pub base: u64,
    /// Bytes, rows and layers from there.
    pub position: [u64; 3],
    pub pitch: u64,
    pub plane_rows: u64,
    /// Whether the node states that it is a GPU's memory.
    pub is_device: bool,
}

/// What many kernel nodes share, so that it is asked for once. It serves one reading of one graph.
#[derive(Default)]
pub(crate) struct KernelCache {
    names: HashMap<(CUfunction, CUkernel), Arc<str>>,
    contexts: HashMap<CUcontext, NodeContext>,
    sizes: HashMap<(CUfunction, CUkernel), Option<Vec<usize>>>,
}

/// All of a kernel node that an update of an instance leaves as it was.
#[derive(PartialEq)]
pub(crate) struct FixedAttributes(Vec<[c_char; 64]>, [i32; 3]);

impl Graph {
    /// A body's own nodes, without those inside them. One that was listed before keeps its name.
    pub fn nodes(&mut self, body: Body) -> Result<Vec<Node>> {
        let (api, graph) = (api()?, self.body(body));
        // SAFETY: the graph comes from the table. With no list, the call only counts.
        let mut count = ask(|it| unsafe { api.cuGraphGetNodes(graph, null_mut(), it) })?;
        let mut nodes = vec![CUgraphNode::NULL; count];
        if count > 0 {
            // SAFETY: the list has the room that we state.
            unsafe { api.cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count) }?;
        }
        if nodes.iter().any(|raw| !self.listed.contains_key(raw))
            && self.slots.len() > self.listed.len()
        {
            let known = self.slots.iter().map(|slot| slot.raw).zip((0..).map(Node));
            self.listed.extend(known.filter(|(raw, _)| !raw.is_null()));
        }
        let name = |raw| match self.listed.get(&raw) {
            Some(&node) => node,
            None => {
                let node = self.enter_node(raw, body);
                self.listed.insert(raw, node);
                node
            }
        };
        Ok(nodes.into_iter().map(name).collect())
    }

    /// The listed node with this handle.
    pub fn find(&self, raw: *mut c_void) -> Option<Node> {
        self.listed.get(&CUgraphNode(raw)).copied()
    }

    /// What [`find`](Self::find) knows the node by, after the tables have been forgotten.
    pub fn handle(&self, node: Node) -> usize {
        self.node(node).0.addr()
    }

    /// The edges into `nodes`, which are all of one body's. It asks node by node, since
    /// `cuGraphGetEdges` takes quadratic time.
    pub fn edges(&mut self, nodes: &[Node]) -> Result<Vec<Edge>> {
        let (api, mut edges) = (api()?, Vec::with_capacity(nodes.len()));
        let (mut from, mut data) = (Vec::new(), Vec::new());
        for &to in nodes {
            let raw = self.node(to);
            // SAFETY: the node comes from the table. With no lists, the call only counts.
            let mut count = ask(|it| unsafe {
                api.cuGraphNodeGetDependencies(raw, null_mut(), null_mut(), it)
            })?;
            if count == 0 {
                continue;
            }
            from.resize(count, CUgraphNode::NULL);
            data.resize(count, CUgraphEdgeData::default());
            // SAFETY: each list has the room that we state.
            unsafe {
                api.cuGraphNodeGetDependencies(
                    raw,
                    from.as_mut_ptr(),
                    data.as_mut_ptr(),
                    &mut count,
                )
            }?;
            edges.extend(from.iter().zip(&data).map(|(from, it)| Edge {
                from: self.listed[from],
                to,
                data: EdgeData {
                    from_port: it.from_port,
                    to_port: it.to_port,
                    kind: it.type_,
                },
            }));
        }
        Ok(edges)
    }

    pub fn node_type(&mut self, node: Node) -> Result<CUgraphNodeType> {
        let api = api()?;
        // SAFETY: the node comes from the table, and the answer goes to a local.
        ask(|it| unsafe { api.cuGraphNodeGetType(self.node(node), it) })
    }

    pub fn describe(&mut self, node: Node, cache: &mut KernelCache) -> Result<Description> {
        let (api, raw, kind) = (api()?, self.node(node), self.node_type(node)?);
        // SAFETY: the node comes from the table, each call is the one for its type, and each answer
        // goes to a local.
        Ok(unsafe {
            match kind {
                CU_GRAPH_NODE_TYPE_KERNEL => {
                    Description::Kernel(cache.describe(api, &self.kernel_params(node)?))
                }
                CU_GRAPH_NODE_TYPE_MEMSET => {
                    Description::Fill(ask(|it| api.cuGraphMemsetNodeGetParams(raw, it))?)
                }
                CU_GRAPH_NODE_TYPE_MEMCPY => {
                    copy(&ask(|it| api.cuGraphMemcpyNodeGetParams(raw, it))?)
                }
                CU_GRAPH_NODE_TYPE_GRAPH => {
                    let child = ask(|it| api.cuGraphChildGraphNodeGetGraph(raw, it))?;
                    Description::Child(self.enter_bodies(node, &[child])[0])
                }
                CU_GRAPH_NODE_TYPE_CONDITIONAL => {
                    Description::Conditional(self.conditional(api, node))
                }
                CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
                    let params = ask(|it| api.cuGraphMemAllocNodeGetParams(raw, it)).ok();
                    Description::Alloc(
                        params.and_then(|it| Region::linear(it.dptr, it.bytesize as u64)),
                    )
                }
                CU_GRAPH_NODE_TYPE_MEM_FREE => {
                    Description::Free(ask(|it| api.cuGraphMemFreeNodeGetParams(raw, it)).ok())
                }
                other => Description::Other(other),
            }
        })
    }

    /// # Safety
    /// The node must be a conditional.
    unsafe fn conditional(&mut self, api: &Driver, node: Node) -> Option<(Condition, Vec<Body>)> {
        // SAFETY: the node comes from the table, and its type names the member in use.
        let params = unsafe {
            ask(|it| api.cuGraphNodeGetParams(self.node(node), it))
                .ok()?
                .params
                .conditional
        };
        let condition = match params.type_ {
            CU_GRAPH_COND_TYPE_IF => Condition::If,
            CU_GRAPH_COND_TYPE_WHILE => Condition::While,
            CU_GRAPH_COND_TYPE_SWITCH => Condition::Switch,
            _ => return None,
        };
        let first = std::ptr::NonNull::new(params.ph_graph_out)?;
        // SAFETY: the node owns a list of this many bodies.
        let graphs = unsafe { std::slice::from_raw_parts(first.as_ptr(), params.size as usize) };
        Some((condition, self.enter_bodies(node, graphs)))
    }

    /// Their pointers and handles last until the node changes.
    fn kernel_params(&mut self, node: Node) -> Result<CUDA_KERNEL_NODE_PARAMS> {
        let api = api()?;
        // SAFETY: the node comes from the table, the driver checks its type, and the answer goes to a local.
        ask(|it| unsafe { api.cuGraphKernelNodeGetParams(self.node(node), it) })
    }

    /// `None` if the driver does not know the attribute.
    fn attribute(
        &mut self,
        node: Node,
        id: CUlaunchAttributeID,
    ) -> Result<Option<CUlaunchAttributeValue>> {
        let api = api()?;
        // SAFETY: the node comes from the table, and the answer goes to a local that any attribute fits.
        match ask(|it| unsafe { api.cuGraphKernelNodeGetAttribute(self.node(node), id, it) }) {
            Err(error)
                if matches!(
                    error.status(),
                    Some(CUDA_ERROR_INVALID_VALUE | CUDA_ERROR_NOT_SUPPORTED)
                ) =>
            {
                Ok(None)
            }
            answer => answer.map(Some),
        }
    }

    /// Those of a kernel node's attributes that a plan has.
    pub fn attributes(&mut self, node: Node) -> Result<Attributes> {
        let mut get = |id| self.attribute(node, id).map(Option::unwrap_or_default);
        // SAFETY: the unions start as zeros, and these members hold only integers and an address.
        unsafe {
            let CUclusterDim { x, y, z } = get(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)?.cluster_dim;
            let updatable =
                get(CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE)?.device_updatable_kernel_node;
            Ok(Attributes {
                cooperative: get(CU_LAUNCH_ATTRIBUTE_COOPERATIVE)?.cooperative != 0,
                cluster: (x != 0).then_some([x, y, z]),
                priority: get(CU_LAUNCH_ATTRIBUTE_PRIORITY)?.priority,
                other: updatable.device_updatable != 0,
                ..Attributes::default()
            })
        }
    }

    /// Every attribute that the driver has, those that this release has no name for too.
    pub fn fixed_attributes(&mut self, context: &Context, node: Node) -> Result<FixedAttributes> {
        let (params, mut values) = (self.kernel_params(node)?, Vec::new());
        for id in (1..32).map(CUlaunchAttributeID) {
            // SAFETY: the union starts as zeros, and this member is its bytes.
            values.extend(self.attribute(node, id)?.map(|value| unsafe { value.pad }));
        }
        // SAFETY: a graph that can be used has its kernels loaded.
        let cluster = unsafe { compiled_cluster(context, params.func, params.kern) }?;
        Ok(FixedAttributes(values, cluster))
    }

    /// Whether raw parameters would give `node` a kernel that was compiled for other clusters.
    pub fn changes_cluster(
        &mut self,
        context: &Context,
        node: Node,
        new: &Operation<'_>,
    ) -> Result<bool> {
        let (Operation::Raw(raw), CU_GRAPH_NODE_TYPE_KERNEL) = (new, new.node_type()) else {
            return Ok(false);
        };
        let old = self.kernel_params(node)?;
        // SAFETY: the type names the member in use. The node's kernel is loaded, as is that of valid parameters.
        unsafe {
            let new = raw.0.params.kernel;
            let cluster = |it: CUDA_KERNEL_NODE_PARAMS| compiled_cluster(context, it.func, it.kern);
            Ok(old.func != new.func && cluster(old)? != cluster(new)?)
        }
    }

    /// The bytes of each of a kernel node's arguments. `None` if the driver is too old to tell.
    pub fn arguments(&mut self, node: Node, cache: &mut KernelCache) -> Result<Option<Vec<&[u8]>>> {
        let (api, params) = (api()?, self.kernel_params(node)?);
        // SAFETY: a graph that can be used has its kernels loaded. The node holds either a pointer to
        // each argument, or pairs of a key and a value, and cannot change while the graph is borrowed.
        unsafe {
            let bytes =
                |first: *mut c_void, size| std::slice::from_raw_parts(first.cast::<u8>(), size);
            if params.kernel_params.is_null() {
                let (mut pair, mut buffer, mut size) = (params.extra, null_mut(), 0);
                while !pair.is_null() && *pair != CU_LAUNCH_PARAM_END {
                    match *pair.add(1) {
                        value if *pair == CU_LAUNCH_PARAM_BUFFER_POINTER => buffer = value,
                        value if *pair == CU_LAUNCH_PARAM_BUFFER_SIZE => size = *value.cast(),
                        _ => return Ok(None),
                    }
                    pair = pair.add(2);
                }
                return Ok(Some(Vec::from_iter(
                    (!buffer.is_null()).then(|| bytes(buffer, size)),
                )));
            }
            let sizes = cache.sizes.entry((params.func, params.kern));
            let sizes = sizes.or_insert_with(|| parameter_sizes(api, params.func, params.kern));
            let argument = |(at, &size)| bytes(*params.kernel_params.add(at), size);
            Ok(sizes
                .as_ref()
                .map(|it| it.iter().enumerate().map(argument).collect()))
        }
    }

    /// How many of a kernel node's blocks the whole GPU holds at once.
    pub fn resident_blocks(&mut self, context: &'static Context, node: Node) -> Result<u64> {
        let (it, _entered) = (self.kernel_params(node)?, context.enter_relaxed()?);
        let threads = it.block_dim_x * it.block_dim_y * it.block_dim_z;
        // SAFETY: a graph that can be used has its kernels loaded.
        unsafe { resident_blocks(context, it.func, threads, it.shared_mem_bytes) }
    }

    /// Adds a kernel node with no edges that launches what `node` of `other` does, with its attributes.
    pub fn add_kernel_like(
        &mut self,
        entered: &Entered,
        other: &mut Self,
        node: Node,
    ) -> Result<Node> {
        let (api, params, body) = (
            entered.context.api,
            other.kernel_params(node)?,
            Body::default(),
        );
        // SAFETY: the graph comes from the table, and the driver copies parameters that `other` holds.
        let raw =
            ask(|it| unsafe { api.cuGraphAddKernelNode(it, self.body(body), null(), 0, &params) })?;
        let new = self.enter_node(raw, body);
        // SAFETY: both nodes are kernels from the tables.
        match unsafe { api.cuGraphKernelNodeCopyAttributes(raw, other.node(node)) } {
            Ok(()) => Ok(new),
            Err(error) => self.destroy(new).and(Err(error.into())),
        }
    }

    /// Launches what a kernel node does, with no attributes and with these arguments.
    ///
    /// # Safety
    /// They must have the sizes of the node's own, and the kernel must be sound with them.
    pub unsafe fn launch_like(
        &mut self,
        node: Node,
        arguments: &[Vec<u8>],
        queue: &Queue<'_>,
    ) -> Result<()> {
        let it = self.kernel_params(node)?;
        let mut pointers = Vec::from_iter(arguments.iter().map(|it| it.as_ptr().cast_mut().cast()));
        let function = if it.func.is_null() {
            CUfunction(it.kern.0)
        } else {
            it.func
        };
        // SAFETY: a graph that can be used has its kernels loaded, and the caller vouches for the arguments, which the
        // driver only copies.
        Ok(unsafe {
            api()?.cuLaunchKernel(
                function,
                it.grid_dim_x,
                it.grid_dim_y,
                it.grid_dim_z,
                it.block_dim_x,
                it.block_dim_y,
                it.block_dim_z,
                it.shared_mem_bytes,
                queue.raw(),
                pointers.as_mut_ptr(),
                null_mut(),
            )
        }?)
    }

    /// It counts in instances that are made with `CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY`.
    pub fn set_priority(&mut self, node: Node, priority: i32) -> Result<()> {
        let mut value = CUlaunchAttributeValue::default();
        value.priority = priority;
        // SAFETY: the node comes from the table, the driver checks its type, and the value is of the attribute's.
        Ok(unsafe {
            api()?.cuGraphKernelNodeSetAttribute(
                self.node(node),
                CU_LAUNCH_ATTRIBUTE_PRIORITY,
                &value,
            )
        }?)
    }

    /// Which of `functions` the node launches, if any, and a copy of its first argument.
    pub fn first_argument<'a, T>(
        &mut self,
        node: Node,
        functions: impl IntoIterator<Item = (T, &'a Function)>,
    ) -> Option<(T, Vec<u8>)> {
        let params = self.kernel_params(node).ok()?;
        let is_it = |it: &Function| {
            it.raw == params.func || !it.kernel.is_null() && it.kernel == params.kern
        };
        let (which, function) = functions.into_iter().find(|it| is_it(it.1))?;
        let size = *function.sizes.first()?;
        // SAFETY: the node holds a pointer to each of this function's arguments, which have its sizes.
        let argument = unsafe {
            std::slice::from_raw_parts(params.kernel_params.as_ref()?.cast::<u8>(), size)
        };
        Some((which, argument.to_vec()))
    }
}

impl KernelCache {
    /// # Safety
    /// The function or kernel of `params` must be loaded, and their context live or null.
    unsafe fn describe(&mut self, api: &Driver, params: &CUDA_KERNEL_NODE_PARAMS) -> KernelNode {
        let name = self
            .names
            .entry((params.func, params.kern))
            .or_insert_with(|| {
                let mut name = null();
                // SAFETY: the caller promises the handles, and a name is a C string that lives as long.
                unsafe {
                    if params.func.is_null() || api.cuFuncGetName(&mut name, params.func).is_err() {
                        _ = api.cuKernelGetName(&mut name, params.kern);
                    }
                    let name = (!name.is_null()).then(|| CStr::from_ptr(name));
                    name.unwrap_or_default().to_string_lossy().into()
                }
            });
        // SAFETY: the caller promises that a context which is not null is live.
        let classify = || unsafe { NodeContext::new(params.ctx) };
        KernelNode {
            name: name.clone(),
            context: (!params.ctx.is_null())
                .then(|| *self.contexts.entry(params.ctx).or_insert_with(classify)),
            grid: [params.grid_dim_x, params.grid_dim_y, params.grid_dim_z],
            block: [params.block_dim_x, params.block_dim_y, params.block_dim_z],
            shared_bytes: params.shared_mem_bytes,
        }
    }
}

fn copy(it: &CUDA_MEMCPY3D) -> Description {
    let side = |memory, host: usize, device, layout: [usize; 5]| {
        let base = match memory {
            CU_MEMORYTYPE_HOST => host as u64,
            CU_MEMORYTYPE_DEVICE | CU_MEMORYTYPE_UNIFIED => device,
            _ => return None,
        };
        let [x, y, z, pitch, plane_rows] = layout.map(|size| size as u64);
        Some(CopySide {
            base,
            position: [x, y, z],
            pitch,
            plane_rows,
            is_device: memory == CU_MEMORYTYPE_DEVICE,
        })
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
    Description::Copy(
        [it.width_in_bytes, it.height, it.depth].map(|size| size as u64),
        [
            side(it.src_memory_type, it.src_host.addr(), it.src_device, src),
            side(it.dst_memory_type, it.dst_host.addr(), it.dst_device, dst),
        ],
    )
}
