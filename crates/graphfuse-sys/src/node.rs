//! Adding each kind of node to a graph, reading it and changing it.

use crate::*;

entry_points! {
    node:
    cuGraphAddNode v2(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, edges: *const CUgraphEdgeData,
        count: usize, params: *mut CUgraphNodeParams
    );
    cuGraphNodeGetParams(node: CUgraphNode, params: *mut CUgraphNodeParams) since 13, 2;
    cuGraphNodeSetParams(node: CUgraphNode, params: *mut CUgraphNodeParams);
    cuGraphConditionalHandleCreate(
        handle: *mut CUgraphConditionalHandle, graph: CUgraph, ctx: CUcontext, default: u32, flags: u32
    );

    cuGraphAddKernelNode v2(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        params: *const CUDA_KERNEL_NODE_PARAMS
    );
    cuGraphKernelNodeGetParams v2(node: CUgraphNode, params: *mut CUDA_KERNEL_NODE_PARAMS);
    cuGraphKernelNodeSetParams v2(node: CUgraphNode, params: *const CUDA_KERNEL_NODE_PARAMS);
    cuGraphKernelNodeGetAttribute(node: CUgraphNode, id: CUkernelNodeAttrID, value: *mut CUkernelNodeAttrValue);
    cuGraphKernelNodeSetAttribute(node: CUgraphNode, id: CUkernelNodeAttrID, value: *const CUkernelNodeAttrValue);
    cuGraphKernelNodeCopyAttributes(dst: CUgraphNode, src: CUgraphNode);

    cuGraphAddMemcpyNode(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        params: *const CUDA_MEMCPY3D, ctx: CUcontext
    );
    cuGraphMemcpyNodeGetParams(node: CUgraphNode, params: *mut CUDA_MEMCPY3D);
    cuGraphMemcpyNodeSetParams(node: CUgraphNode, params: *const CUDA_MEMCPY3D);

    cuGraphAddMemsetNode(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        params: *const CUDA_MEMSET_NODE_PARAMS, ctx: CUcontext
    );
    cuGraphMemsetNodeGetParams(node: CUgraphNode, params: *mut CUDA_MEMSET_NODE_PARAMS);
    cuGraphMemsetNodeSetParams(node: CUgraphNode, params: *const CUDA_MEMSET_NODE_PARAMS);

    cuGraphAddHostNode(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        params: *const CUDA_HOST_NODE_PARAMS
    );
    cuGraphHostNodeGetParams(node: CUgraphNode, params: *mut CUDA_HOST_NODE_PARAMS);
    cuGraphHostNodeSetParams(node: CUgraphNode, params: *const CUDA_HOST_NODE_PARAMS);

    cuGraphAddBatchMemOpNode(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        params: *const CUDA_BATCH_MEM_OP_NODE_PARAMS
    );
    cuGraphBatchMemOpNodeGetParams(node: CUgraphNode, params: *mut CUDA_BATCH_MEM_OP_NODE_PARAMS);
    cuGraphBatchMemOpNodeSetParams(node: CUgraphNode, params: *const CUDA_BATCH_MEM_OP_NODE_PARAMS);

    cuGraphAddExternalSemaphoresSignalNode(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        params: *const CUDA_EXT_SEM_SIGNAL_NODE_PARAMS
    );
    cuGraphExternalSemaphoresSignalNodeGetParams(node: CUgraphNode, params: *mut CUDA_EXT_SEM_SIGNAL_NODE_PARAMS);
    cuGraphExternalSemaphoresSignalNodeSetParams(node: CUgraphNode, params: *const CUDA_EXT_SEM_SIGNAL_NODE_PARAMS);

    cuGraphAddExternalSemaphoresWaitNode(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        params: *const CUDA_EXT_SEM_WAIT_NODE_PARAMS
    );
    cuGraphExternalSemaphoresWaitNodeGetParams(node: CUgraphNode, params: *mut CUDA_EXT_SEM_WAIT_NODE_PARAMS);
    cuGraphExternalSemaphoresWaitNodeSetParams(node: CUgraphNode, params: *const CUDA_EXT_SEM_WAIT_NODE_PARAMS);

    cuGraphAddEventRecordNode(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        event: CUevent
    );
    cuGraphEventRecordNodeGetEvent(node: CUgraphNode, event: *mut CUevent);
    cuGraphEventRecordNodeSetEvent(node: CUgraphNode, event: CUevent);

    cuGraphAddEventWaitNode(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        event: CUevent
    );
    cuGraphEventWaitNodeGetEvent(node: CUgraphNode, event: *mut CUevent);
    cuGraphEventWaitNodeSetEvent(node: CUgraphNode, event: CUevent);

    cuGraphAddChildGraphNode(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        child: CUgraph
    );
    cuGraphChildGraphNodeGetGraph(node: CUgraphNode, child: *mut CUgraph);

    cuGraphAddMemAllocNode(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        params: *mut CUDA_MEM_ALLOC_NODE_PARAMS
    );
    cuGraphMemAllocNodeGetParams(node: CUgraphNode, params: *mut CUDA_MEM_ALLOC_NODE_PARAMS);

    cuGraphAddMemFreeNode(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        address: CUdeviceptr
    );
    cuGraphMemFreeNodeGetParams(node: CUgraphNode, address: *mut CUdeviceptr);

    cuGraphAddEmptyNode(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize
    );
}
