//! The parameters of each kind of node.

use crate::*;

/// Names the value that a conditional node tests and a kernel sets.
pub type CUgraphConditionalHandle = cuuint64_t;
/// The form that [`CUgraphNodeParams`] holds, which has the same fields.
pub type CUDA_KERNEL_NODE_PARAMS_v3 = CUDA_KERNEL_NODE_PARAMS;

handles! {
    /// A semaphore imported from a graphics API.
    CUexternalSemaphore
}

enums! {
    /// How a conditional node picks and repeats its bodies.
    CUgraphConditionalNodeType {
        CU_GRAPH_COND_TYPE_IF = 0,
        CU_GRAPH_COND_TYPE_WHILE = 1,
        CU_GRAPH_COND_TYPE_SWITCH = 2 since 12, 8,
    }
    /// Whether a child node copies its graph or takes it.
    CUgraphChildGraphNodeOwnership {
        CU_GRAPH_CHILD_GRAPH_OWNERSHIP_CLONE = 0 since 12, 9,
        CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE = 1 since 12, 9,
    }
}

constants! {
    /// Makes each launch reset a conditional handle to its default value.
    u32 {
        CU_GRAPH_COND_ASSIGN_DEFAULT = 1,
    }
}

structs! {
    /// A kernel node. `kern` and `ctx` count only when `func` is null.
    CUDA_KERNEL_NODE_PARAMS {
        func: CUfunction,
        grid_dim_x "gridDimX": u32,
        grid_dim_y "gridDimY": u32,
        grid_dim_z "gridDimZ": u32,
        block_dim_x "blockDimX": u32,
        block_dim_y "blockDimY": u32,
        block_dim_z "blockDimZ": u32,
        shared_mem_bytes "sharedMemBytes": u32,
        kernel_params "kernelParams": *mut *mut c_void,
        extra: *mut *mut c_void,
        kern: CUkernel,
        ctx: CUcontext,
    }
    /// A copy node, with the context that runs it.
    CUDA_MEMCPY_NODE_PARAMS {
        flags: i32,
        reserved: i32,
        copy_ctx "copyCtx": CUcontext,
        copy_params "copyParams": CUDA_MEMCPY3D,
    }
    /// A [`CUDA_MEMSET_NODE_PARAMS`], with the context that runs it.
    CUDA_MEMSET_NODE_PARAMS_v2 {
        dst: CUdeviceptr,
        pitch: usize,
        value: u32,
        element_size "elementSize": u32,
        width: usize,
        height: usize,
        ctx: CUcontext,
    }
    /// A host node.
    CUDA_HOST_NODE_PARAMS {
        fn_ "fn": CUhostFn where non_null,
        user_data "userData": *mut c_void,
    }
    /// A child graph node.
    CUDA_CHILD_GRAPH_NODE_PARAMS {
        graph: CUgraph,
        /// Zero clones, as every driver can.
        ownership: CUgraphChildGraphNodeOwnership [since 12, 9],
    }
    /// A node that waits for an event.
    CUDA_EVENT_WAIT_NODE_PARAMS {
        event: CUevent,
    }
    /// A node that records an event.
    CUDA_EVENT_RECORD_NODE_PARAMS {
        event: CUevent,
    }
    /// What to signal on one semaphore. C nests the first four fields in unnamed structs.
    CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS {
        fence_value "params.fence.value": u64,
        nv_sci_sync_fence "params.nvSciSync.fence": *mut c_void,
        keyed_mutex_key "params.keyedMutex.key": u64,
        params_reserved "params.reserved": [u32; 12],
        flags: u32,
        reserved: [u32; 16],
    }
    /// What to wait for on one semaphore. C nests the fields before `flags` in unnamed structs.
    CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS {
        fence_value "params.fence.value": u64,
        nv_sci_sync_fence "params.nvSciSync.fence": *mut c_void,
        keyed_mutex_key "params.keyedMutex.key": u64,
        keyed_mutex_timeout_ms "params.keyedMutex.timeoutMs": u32,
        /// The padding at the end of C's `keyedMutex`.
        spare: u32,
        params_reserved "params.reserved": [u32; 10],
        flags: u32,
        reserved: [u32; 16],
    }
    /// A node that signals external semaphores.
    CUDA_EXT_SEM_SIGNAL_NODE_PARAMS {
        ext_sem_array "extSemArray": *mut CUexternalSemaphore,
        params_array "paramsArray": *const CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS,
        num_ext_sems "numExtSems": u32,
    }
    /// A node that waits for external semaphores.
    CUDA_EXT_SEM_WAIT_NODE_PARAMS {
        ext_sem_array "extSemArray": *mut CUexternalSemaphore,
        params_array "paramsArray": *const CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS,
        num_ext_sems "numExtSems": u32,
    }
    /// An allocation node.
    CUDA_MEM_ALLOC_NODE_PARAMS {
        pool_props "poolProps": CUmemPoolProps,
        access_descs "accessDescs": *const CUmemAccessDesc,
        access_desc_count "accessDescCount": usize,
        bytesize: usize,
        /// Written by the driver when the node is added, and the same on every launch.
        dptr: CUdeviceptr,
    }
    /// A node that frees an allocation node's memory.
    CUDA_MEM_FREE_NODE_PARAMS {
        dptr: CUdeviceptr,
    }
    /// A node of waits, writes and barriers on words of memory.
    CUDA_BATCH_MEM_OP_NODE_PARAMS {
        ctx: CUcontext,
        count: u32,
        param_array "paramArray": *mut CUstreamBatchMemOpParams,
        flags: u32,
    }
    /// A conditional node.
    CUDA_CONDITIONAL_NODE_PARAMS {
        handle: CUgraphConditionalHandle,
        type_ "type": CUgraphConditionalNodeType,
        /// The number of bodies. More than one needs driver 12.8.
        size: u32,
        /// Written by the driver: `size` empty bodies, which the node owns.
        ph_graph_out "phGraph_out": *mut CUgraph,
        ctx: CUcontext,
    }
    /// Any kind of node. The driver needs every unused byte to be zero, so start from `default()`
    /// and assign to one member of `params`.
    CUgraphNodeParams {
        type_ "type": CUgraphNodeType,
        reserved0: [i32; 3],
        params: CUgraphNodeParamsUnion,
        reserved2: i64,
    }
}

unions! {
    /// The part of [`CUgraphNodeParams`] that depends on the kind. C leaves this union unnamed.
    CUgraphNodeParamsUnion {
        reserved1: [i64; 29],
        kernel: CUDA_KERNEL_NODE_PARAMS,
        memcpy: CUDA_MEMCPY_NODE_PARAMS,
        memset: CUDA_MEMSET_NODE_PARAMS_v2,
        host: CUDA_HOST_NODE_PARAMS,
        graph: CUDA_CHILD_GRAPH_NODE_PARAMS,
        event_wait "eventWait": CUDA_EVENT_WAIT_NODE_PARAMS,
        event_record "eventRecord": CUDA_EVENT_RECORD_NODE_PARAMS,
        ext_sem_signal "extSemSignal": CUDA_EXT_SEM_SIGNAL_NODE_PARAMS,
        ext_sem_wait "extSemWait": CUDA_EXT_SEM_WAIT_NODE_PARAMS,
        alloc: CUDA_MEM_ALLOC_NODE_PARAMS,
        free: CUDA_MEM_FREE_NODE_PARAMS,
        mem_op "memOp": CUDA_BATCH_MEM_OP_NODE_PARAMS,
        conditional: CUDA_CONDITIONAL_NODE_PARAMS,
    }
}
