//! Streams, events and capture.

use std::ptr::without_provenance_mut;

use crate::*;

/// A function that the driver calls on a thread of its own. It must not unwind or call the driver.
pub type CUhostFn = Option<unsafe extern "C" fn(user_data: *mut c_void)>;

handles! {
    /// A queue of work on one device.
    CUstream
    /// A point in a stream.
    CUevent
}

enums! {
    /// Whether a stream is being captured.
    CUstreamCaptureStatus {
        CU_STREAM_CAPTURE_STATUS_NONE = 0,
        CU_STREAM_CAPTURE_STATUS_ACTIVE = 1,
        CU_STREAM_CAPTURE_STATUS_INVALIDATED = 2,
    }
    /// Which threads a capture bars from calls that it cannot record, such as `cuMemAlloc`.
    CUstreamCaptureMode {
        CU_STREAM_CAPTURE_MODE_GLOBAL = 0,
        CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1,
        CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    }
}

constants! {
    /// A default stream.
    CUstream {
        CU_STREAM_LEGACY = CUstream(without_provenance_mut(1)),
        CU_STREAM_PER_THREAD = CUstream(without_provenance_mut(2)),
    }
    /// A flag of `cuStreamCreate`.
    u32 {
        CU_STREAM_DEFAULT = 0,
        CU_STREAM_NON_BLOCKING = 1,
    }
    /// A flag of `cuEventCreate`.
    u32 {
        CU_EVENT_DEFAULT = 0,
        CU_EVENT_BLOCKING_SYNC = 1,
        CU_EVENT_DISABLE_TIMING = 2,
    }
    /// A flag of `cuEventRecordWithFlags`.
    u32 {
        CU_EVENT_RECORD_DEFAULT = 0,
        CU_EVENT_RECORD_EXTERNAL = 1,
    }
    /// A flag of `cuStreamWaitEvent`.
    u32 {
        CU_EVENT_WAIT_DEFAULT = 0,
        CU_EVENT_WAIT_EXTERNAL = 1,
    }
    /// A flag of `cuStreamUpdateCaptureDependencies`.
    u32 {
        CU_STREAM_ADD_CAPTURE_DEPENDENCIES = 0,
        CU_STREAM_SET_CAPTURE_DEPENDENCIES = 1,
    }
}

entry_points! {
    stream:
    cuStreamCreate(stream: *mut CUstream, flags: u32);
    cuStreamCreateWithPriority(stream: *mut CUstream, flags: u32, priority: i32);
    cuStreamDestroy v2(stream: CUstream);
    cuStreamGetCtx(stream: CUstream, ctx: *mut CUcontext);
    cuStreamGetGreenCtx(stream: CUstream, green: *mut CUgreenCtx) since 12, 4;
    cuStreamGetFlags(stream: CUstream, flags: *mut u32);
    cuStreamGetId(stream: CUstream, id: *mut u64);
    cuStreamGetPriority(stream: CUstream, priority: *mut i32);
    cuStreamQuery(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: u32);
    cuLaunchHostFunc(stream: CUstream, function: CUhostFn, user_data: *mut c_void);

    cuEventCreate(event: *mut CUevent, flags: u32);
    cuEventDestroy v2(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventRecordWithFlags(event: CUevent, stream: CUstream, flags: u32);
    cuEventQuery(event: CUevent);
    cuEventSynchronize(event: CUevent);
    cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);

    cuStreamBeginCapture v2(stream: CUstream, mode: CUstreamCaptureMode);
    cuStreamBeginCaptureToGraph(
        stream: CUstream, graph: CUgraph, after: *const CUgraphNode, edges: *const CUgraphEdgeData,
        count: usize, mode: CUstreamCaptureMode
    );
    cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus);
    cuStreamGetCaptureInfo v3(
        stream: CUstream, status: *mut CUstreamCaptureStatus, id: *mut cuuint64_t, graph: *mut CUgraph,
        after: *mut *const CUgraphNode, edges: *mut *const CUgraphEdgeData, count: *mut usize
    );
    cuStreamUpdateCaptureDependencies v2(
        stream: CUstream, after: *mut CUgraphNode, edges: *const CUgraphEdgeData, count: usize, flags: u32
    );
    cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);
}
