//! Adding nodes, and reading and changing their parameters.

use graphfuse_sys::*;

use crate::call::{Outcome, list, require};
use crate::context::require_live;
use crate::graph::graph_handle;
use crate::memory::memory;
use crate::objects::{Graph, Objects, objects};
use crate::work::{Kernel, Params, Work};

/// The driver takes a fill or copy only in a live context, and in rows that do not overlap.
pub(crate) fn fill(fill: &CUDA_MEMSET_NODE_PARAMS, context: usize) -> Outcome<Work> {
    let row = fill.width * fill.element_size as usize;
    require(
        [1, 2, 4].contains(&fill.element_size)
            && row > 0
            && (fill.height == 1 || fill.pitch >= row),
    )?;
    require_live(context).map(|()| Work::Fill(*fill))
}

pub(crate) fn copy(copy: &CUDA_MEMCPY3D, context: usize) -> Outcome<Work> {
    require(copy.height == 1 || copy.src_pitch.min(copy.dst_pitch) >= copy.width_in_bytes)?;
    require_live(context).map(|()| Work::Copy(Params(*copy)))
}

impl Objects {
    /// It writes the outputs among the parameters. A child is the caller's own graph, not yet a clone.
    ///
    /// # Safety
    /// The parameters must be valid for their type.
    pub unsafe fn work(&mut self, node: &mut CUgraphNodeParams) -> Outcome<Work> {
        let it = &mut node.params;
        // SAFETY: the type names the member in use, and the caller vouches for what that points at.
        Ok(unsafe {
            match node.type_ {
                CU_GRAPH_NODE_TYPE_EMPTY => Work::Empty,
                CU_GRAPH_NODE_TYPE_KERNEL => Work::Kernel(self.kernel(&it.kernel)?),
                CU_GRAPH_NODE_TYPE_MEMSET => {
                    let CUDA_MEMSET_NODE_PARAMS_v2 {
                        dst,
                        pitch,
                        value,
                        element_size,
                        width,
                        height,
                        ctx,
                    } = it.memset;
                    fill(
                        &CUDA_MEMSET_NODE_PARAMS {
                            dst,
                            pitch,
                            value,
                            element_size,
                            width,
                            height,
                        },
                        ctx.0.addr(),
                    )?
                }
                CU_GRAPH_NODE_TYPE_MEMCPY => {
                    copy(&it.memcpy.copy_params, it.memcpy.copy_ctx.0.addr())?
                }
                CU_GRAPH_NODE_TYPE_HOST => Work::Host(Params(it.host)),
                CU_GRAPH_NODE_TYPE_GRAPH => Work::Child(it.graph.graph),
                CU_GRAPH_NODE_TYPE_EVENT_RECORD => Work::Record(it.event_record.event.0.addr()),
                CU_GRAPH_NODE_TYPE_WAIT_EVENT => Work::Wait(it.event_wait.event.0.addr()),
                CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => {
                    let ops = list(it.mem_op.param_array, it.mem_op.count as usize);
                    Work::MemOps(ops.iter().map(|op| op.write_value).collect())
                }
                CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL | CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT => {
                    Work::Semaphore(node.type_)
                }
                CU_GRAPH_NODE_TYPE_MEM_ALLOC => allocation(&mut it.alloc)?,
                CU_GRAPH_NODE_TYPE_MEM_FREE => Work::Free(it.free.dptr),
                CU_GRAPH_NODE_TYPE_CONDITIONAL => {
                    let it = &mut it.conditional;
                    let bodies =
                        (0..it.size).map(|_| graph_handle(self.graphs.add(Graph::default())));
                    let work = Work::Conditional(it.handle, it.type_, bodies.collect());
                    it.ph_graph_out = work.bodies().as_ptr().cast_mut();
                    work
                }
                _ => return Err(CUDA_ERROR_INVALID_VALUE),
            }
        })
    }

    fn kernel_of(&mut self, node: usize) -> Outcome<&mut Kernel> {
        match &mut self.nodes.get_mut(node)?.work {
            Work::Kernel(kernel) => Ok(kernel),
            _ => Err(CUDA_ERROR_INVALID_VALUE),
        }
    }
}

fn allocation(params: &mut CUDA_MEM_ALLOC_NODE_PARAMS) -> Outcome<Work> {
    params.dptr = memory().reserve(params.bytesize)?;
    Ok(Work::Alloc(params.dptr, params.bytesize))
}

/// # Safety
/// `after`, and `data` unless it is null, must point at `count` elements.
unsafe fn add(
    graph: usize,
    after: *const usize,
    data: *const CUgraphEdgeData,
    count: usize,
    mut work: Work,
) -> Outcome<usize> {
    // SAFETY: the caller promises both lists.
    let (after, data) = unsafe { (list(after, count), list(data, count)) };
    let data = data
        .iter()
        .copied()
        .chain(std::iter::repeat(CUgraphEdgeData::default()));
    let mut objects = objects();
    if let Work::Child(child) = &mut work {
        *child = graph_handle(objects.clone_graph(child.0.addr())?);
    }
    objects.add_node(graph, after.iter().copied().zip(data).collect(), work)
}

/// What `read` finds in the node's work, if that is of its type.
fn get<T>(node: usize, read: impl FnOnce(&Work) -> Option<T>) -> Outcome<T> {
    read(&objects().nodes.get(node)?.work).ok_or(CUDA_ERROR_INVALID_VALUE)
}

const ORDINARY: *const CUgraphEdgeData = std::ptr::null();

calls! {
    fn cuGraphAddNode_v2(node: &mut usize, graph: usize, after: *const usize, data: *const CUgraphEdgeData, count: usize, params: &mut CUgraphNodeParams) {
        // SAFETY: the driver asks for valid parameters too.
        let work = unsafe { objects().work(params) }?;
        // SAFETY: the driver asks for the same lists.
        *node = unsafe { add(graph, after, data, count, work) }?;
    }

    fn cuGraphAddKernelNode_v2(node: &mut usize, graph: usize, after: *const usize, count: usize, params: &CUDA_KERNEL_NODE_PARAMS) {
        // SAFETY: the driver asks for the same arguments.
        let kernel = unsafe { objects().kernel(params) }?;
        // SAFETY: the driver asks for the same list.
        *node = unsafe { add(graph, after, ORDINARY, count, Work::Kernel(kernel)) }?;
    }

    fn cuGraphAddMemsetNode(node: &mut usize, graph: usize, after: *const usize, count: usize, params: &CUDA_MEMSET_NODE_PARAMS, context: usize) {
        // SAFETY: the driver asks for the same list.
        *node = unsafe { add(graph, after, ORDINARY, count, fill(params, context)?) }?;
    }

    fn cuGraphAddMemcpyNode(node: &mut usize, graph: usize, after: *const usize, count: usize, params: &CUDA_MEMCPY3D, context: usize) {
        // SAFETY: the driver asks for the same list.
        *node = unsafe { add(graph, after, ORDINARY, count, copy(params, context)?) }?;
    }

    fn cuGraphAddMemAllocNode(node: &mut usize, graph: usize, after: *const usize, count: usize, params: &mut CUDA_MEM_ALLOC_NODE_PARAMS) {
        // SAFETY: the driver asks for the same list.
        *node = unsafe { add(graph, after, ORDINARY, count, allocation(params)?) }?;
    }

    fn cuGraphNodeSetParams(node: usize, params: &mut CUgraphNodeParams) {
        let mut objects = objects();
        // SAFETY: the driver asks for valid parameters too.
        let (mut new, old) = (unsafe { objects.work(params) }?, &mut objects.nodes.get_mut(node)?.work);
        require(new.node_type() == old.node_type() && old.bodies().is_empty())?;
        if let (Work::Kernel(new), Work::Kernel(old)) = (&mut new, &*old) {
            (old.attributes.iter()).for_each(|(&id, value)| new.set_attribute(CUlaunchAttributeID(id), &value.0));
        }
        *old = new;
    }

    fn cuGraphNodeGetType(node: usize, kind: &mut CUgraphNodeType) {
        *kind = get(node, |it| Some(it.node_type()))?;
    }

    fn cuGraphNodeGetParams(node: usize, params: &mut CUgraphNodeParams) {
        params.params.conditional = get(node, |it| match *it {
            Work::Conditional(handle, type_, ref bodies) => Some(CUDA_CONDITIONAL_NODE_PARAMS {
                handle,
                type_,
                size: bodies.len() as u32,
                ph_graph_out: bodies.as_ptr().cast_mut(),
                ..Default::default()
            }),
            _ => None,
        })?;
    }

    fn cuGraphKernelNodeGetParams_v2(node: usize, params: &mut CUDA_KERNEL_NODE_PARAMS) {
        *params = objects().kernel_of(node)?.params.0;
    }

    fn cuGraphKernelNodeGetAttribute(node: usize, id: CUlaunchAttributeID, value: &mut CUlaunchAttributeValue) {
        require(id.0 <= CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT.0)?;
        *value = objects().kernel_of(node)?.attributes.get(&id.0).map(|it| it.0).unwrap_or_default();
    }

    fn cuGraphKernelNodeSetAttribute(node: usize, id: CUlaunchAttributeID, value: &CUlaunchAttributeValue) {
        objects().kernel_of(node)?.set_attribute(id, value);
    }

    fn cuGraphKernelNodeCopyAttributes(to: usize, from: usize) {
        let mut objects = objects();
        let attributes = objects.kernel_of(from)?.attributes.clone();
        let kernel = objects.kernel_of(to)?;
        attributes.iter().for_each(|(&id, value)| kernel.set_attribute(CUlaunchAttributeID(id), &value.0));
    }

    fn cuGraphMemsetNodeGetParams(node: usize, params: &mut CUDA_MEMSET_NODE_PARAMS) {
        *params = get(node, |it| if let Work::Fill(it) = it { Some(*it) } else { None })?;
    }

    fn cuGraphMemcpyNodeGetParams(node: usize, params: &mut CUDA_MEMCPY3D) {
        *params = get(node, |it| if let Work::Copy(it) = it { Some(it.0) } else { None })?;
    }

    fn cuGraphChildGraphNodeGetGraph(node: usize, child: &mut CUgraph) {
        *child = get(node, |it| if let Work::Child(it) = it { Some(*it) } else { None })?;
    }

    fn cuGraphMemAllocNodeGetParams(node: usize, params: &mut CUDA_MEM_ALLOC_NODE_PARAMS) {
        (params.dptr, params.bytesize) = get(node, |it| if let &Work::Alloc(at, bytes) = it { Some((at, bytes)) } else { None })?;
    }

    fn cuGraphMemFreeNodeGetParams(node: usize, address: &mut u64) {
        *address = get(node, |it| if let Work::Free(it) = it { Some(*it) } else { None })?;
    }
}
