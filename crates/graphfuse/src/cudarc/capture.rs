//! Capturing one of cudarc's streams.

use std::sync::Arc;

use ::cudarc::driver::CudaStream;

use super::convert::TRACKING_HELP;
use crate::{CapturedGraph, Error, Result, Stream};

/// Records what `work` puts on `stream`, through either library, without running it.
///
/// The capture is thread-local, and ends also if `work` fails or panics. It is refused before it
/// begins if cudarc's event tracking would break it.
pub fn capture(
    stream: &Arc<CudaStream>,
    work: impl FnOnce() -> Result<()>,
) -> Result<CapturedGraph> {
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
    let capture = (known.on_gpu_of(&known.device())?.expect("it is no CPU")).begin_capture()?;
    work()?;
    capture.end().map(CapturedGraph::new)
}
