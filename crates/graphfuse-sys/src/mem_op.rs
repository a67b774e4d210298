//! Waiting for a word of memory, and writing one, in stream order.

use crate::*;

enums! {
    /// Which member of a [`CUstreamBatchMemOpParams`] is in use.
    CUstreamBatchMemOpType {
        CU_STREAM_MEM_OP_WAIT_VALUE_32 = 1,
        CU_STREAM_MEM_OP_WRITE_VALUE_32 = 2,
        CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES = 3,
        CU_STREAM_MEM_OP_WAIT_VALUE_64 = 4,
        CU_STREAM_MEM_OP_WRITE_VALUE_64 = 5,
        CU_STREAM_MEM_OP_BARRIER = 6,
    }
}

constants! {
    /// A flag of a wait.
    u32 {
        CU_STREAM_WAIT_VALUE_GEQ = 0,
        CU_STREAM_WAIT_VALUE_EQ = 1,
        CU_STREAM_WAIT_VALUE_AND = 2,
        CU_STREAM_WAIT_VALUE_NOR = 3,
        CU_STREAM_WAIT_VALUE_FLUSH = 1 << 30,
    }
    /// A flag of a write.
    u32 {
        CU_STREAM_WRITE_VALUE_DEFAULT = 0,
        CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER = 1,
    }
    /// The reach of a barrier.
    u32 {
        CU_STREAM_MEMORY_BARRIER_TYPE_SYS = 0,
        CU_STREAM_MEMORY_BARRIER_TYPE_GPU = 1,
    }
}

structs! {
    /// A wait or a write: C declares the same struct once for each.
    CUstreamMemOpValueParams {
        operation: CUstreamBatchMemOpType,
        address: CUdeviceptr,
        /// A 32-bit operation uses the low half.
        value "value64": cuuint64_t,
        flags: u32,
        alias: CUdeviceptr,
    }
    /// A barrier or a flush: C declares the same struct once for each.
    CUstreamMemOpFlagsParams {
        operation: CUstreamBatchMemOpType,
        flags: u32,
    }
}

unions! {
    /// One operation of a batch.
    CUstreamBatchMemOpParams {
        operation: CUstreamBatchMemOpType,
        wait_value "waitValue": CUstreamMemOpValueParams,
        write_value "writeValue": CUstreamMemOpValueParams,
        flush_remote_writes "flushRemoteWrites": CUstreamMemOpFlagsParams,
        memory_barrier "memoryBarrier": CUstreamMemOpFlagsParams,
        pad: [cuuint64_t; 6],
    }
}

entry_points! {
    mem_op:
    cuStreamBatchMemOp v2(stream: CUstream, count: u32, ops: *mut CUstreamBatchMemOpParams, flags: u32);
    cuStreamWaitValue32 v2(stream: CUstream, address: CUdeviceptr, value: u32, flags: u32);
    cuStreamWaitValue64 v2(stream: CUstream, address: CUdeviceptr, value: cuuint64_t, flags: u32);
    cuStreamWriteValue32 v2(stream: CUstream, address: CUdeviceptr, value: u32, flags: u32);
    cuStreamWriteValue64 v2(stream: CUstream, address: CUdeviceptr, value: cuuint64_t, flags: u32);
}
