//! Slices, streams and captured graphs of [cudarc](https://docs.rs/cudarc).
//!
//! | cudarc | graphfuse |
//! |---|---|
//! | `&CudaContext` | [`Device::try_from`](Device) |
//! | `&Arc<CudaStream>` | [`Stream::try_from`](Stream) |
//! | `CudaSlice<T>` | [`Shared::new`], which both libraries take |
//! | `CudaGraph` | [`CapturedGraph::from`](CapturedGraph), or [`capture`] in the first place |
#![allow(unsafe_code)]

mod shared;

use std::sync::Arc;

use ::cudarc::driver::{CudaContext, CudaGraph, CudaStream};
use graphfuse_sys::*;

use crate::cuda::{Context, RawGraph};
use crate::{CapturedGraph, Device, Error, ErrorKind, Result, Stream};
pub use shared::Shared;

/// The same GPU. The context must be its primary one, as `CudaContext::new` gives.
impl TryFrom<&CudaContext> for Device {
    type Error = Error;

    fn try_from(theirs: &CudaContext) -> Result<Self> {
        let device = Self::cuda(theirs.ordinal() as u32)?;
        match context_of(&device).raw.0 == theirs.cu_ctx().cast() {
            true => Ok(device),
            false => Err(Error::invalid(
                format_args!(
                    "the cudarc context is not the primary context of {device}, the only one that graphfuse uses"
                ),
                "create it with CudaContext::new",
            )),
        }
    }
}

/// The same GPU.
impl TryFrom<&Arc<CudaContext>> for Device {
    type Error = Error;

    fn try_from(theirs: &Arc<CudaContext>) -> Result<Self> {
        Self::try_from(&**theirs)
    }
}

/// The same stream, so that both libraries' work on it runs in order. It keeps cudarc's alive.
impl TryFrom<&Arc<CudaStream>> for Stream {
    type Error = Error;

    fn try_from(theirs: &Arc<CudaStream>) -> Result<Self> {
        let device = Device::try_from(theirs.context())?;
        // SAFETY: the stream is of the primary context, and lives as long as the `Arc`.
        unsafe { Self::from_raw(&device, theirs.cu_stream().cast(), theirs.clone()) }
    }
}

/// Takes the graph over. cudarc's own instance of it cannot be replaced, and is never launched again.
impl From<CudaGraph> for CapturedGraph {
    fn from(graph: CudaGraph) -> Self {
        struct Owner {
            _graph: CudaGraph,
        }
        // SAFETY: a graph may move between threads, as long as no two use it at once.
        unsafe impl Send for Owner {}

        let raw = graph.cu_graph().cast();
        // SAFETY: its capture has ended, and safe code has no other way to it.
        unsafe { Self::from_raw(raw, Owner { _graph: graph }) }.expect("cudarc holds no null graph")
    }
}

/// So that one `?` serves both libraries.
impl From<::cudarc::driver::DriverError> for Error {
    fn from(cause: ::cudarc::driver::DriverError) -> Self {
        let problem = format!("cudarc: {cause}");
        match CUresult(cause.0 as u32) {
            CUDA_ERROR_OUT_OF_MEMORY => {
                Self::new(ErrorKind::OutOfMemory, problem, "drop slices and buffers")
            }
            CUDA_ERROR_STREAM_CAPTURE_ISOLATION | CUDA_ERROR_STREAM_CAPTURE_INVALIDATED => {
                Self::new(ErrorKind::Driver, problem, TRACKING_HELP)
            }
            _ => Self::new(
                ErrorKind::Driver,
                problem,
                "see the driver's documentation of that status",
            ),
        }
    }
}

const TRACKING_HELP: &str = "while it is on, cudarc's event tracking makes a capture wait for events from outside it: \
    call `unsafe { context.disable_event_tracking() }`, and order your streams with CudaStream::join";

/// Records what `work` puts on `stream`, through either library, without running it.
///
/// The capture is thread-local, and ends also if `work` fails or panics. It is refused before it
/// begins if cudarc's event tracking would break it.
pub fn capture(
    stream: &Arc<CudaStream>,
    work: impl FnOnce() -> Result<()>,
) -> Result<CapturedGraph> {
    struct Capturing(&'static Context, CUstream);

    impl Capturing {
        fn end(&self) -> Result<RawGraph> {
            let (context, mut raw) = (self.0, CUgraph::NULL);
            // SAFETY: the stream outlives this, and the pointer is valid.
            unsafe { context.enter()?.cuStreamEndCapture(self.1, &mut raw) }?;
            Ok(RawGraph { context, raw })
        }
    }

    impl Drop for Capturing {
        fn drop(&mut self) {
            _ = self.end();
        }
    }

    if stream.cu_stream().is_null() {
        return Err(Error::invalid(
            "the default stream cannot be captured",
            "use CudaContext::new_stream",
        ));
    }
    if stream.context().is_managing_stream_synchronization() {
        return Err(Error::invalid(
            "the stream cannot be captured while its context tracks events",
            TRACKING_HELP,
        ));
    }
    // While graphfuse knows the stream, it frees nothing during the capture.
    let known = Stream::try_from(stream)?;
    let (context, raw) = (
        context_of(&known.device()),
        CUstream(stream.cu_stream().cast()),
    );
    // SAFETY: the stream is live.
    unsafe {
        context
            .enter()?
            .cuStreamBeginCapture(raw, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
    }?;
    let capturing = Capturing(context, raw);
    work()?;
    let graph = std::mem::ManuallyDrop::new(capturing).end()?;
    // SAFETY: its capture has ended, and nobody else has it.
    unsafe { CapturedGraph::from_raw(graph.raw.0, graph) }
}

fn context_of(gpu: &Device) -> &'static Context {
    gpu.context().expect("a GPU has a context")
}
