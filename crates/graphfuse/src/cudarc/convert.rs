//! cudarc's contexts, streams, graphs and errors as graphfuse's.
#![allow(unsafe_code)]

use std::sync::Arc;

use ::cudarc::driver::{CudaContext, CudaGraph, CudaStream};
use graphfuse_sys::*;

use crate::{CapturedGraph, Device, Error, ErrorKind, Result, Stream};

/// The same GPU. The context must be its primary one, as `CudaContext::new` gives.
impl TryFrom<&CudaContext> for Device {
    type Error = Error;

    fn try_from(theirs: &CudaContext) -> Result<Self> {
        let device = Self::cuda(theirs.ordinal() as u32)?;
        match (device.gpu()).is_some_and(|gpu| gpu.context.is(theirs.cu_ctx().cast())) {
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
        let (kind, help) = match CUresult(cause.0 as u32) {
            CUDA_ERROR_OUT_OF_MEMORY => (ErrorKind::OutOfMemory, "drop slices and buffers"),
            CUDA_ERROR_STREAM_CAPTURE_ISOLATION | CUDA_ERROR_STREAM_CAPTURE_INVALIDATED => {
                (ErrorKind::Driver, TRACKING_HELP)
            }
            _ => (
                ErrorKind::Driver,
                "see the driver's documentation of that status",
            ),
        };
        Self::new(kind, format_args!("cudarc: {cause}"), help).caused_by(cause)
    }
}

pub(super) const TRACKING_HELP: &str = "while it is on, cudarc's event tracking makes a capture wait for events from outside it: \
    call `unsafe { context.disable_event_tracking() }`, and order your streams with CudaStream::join";
