//! Beginning and ending the driver's capture of a stream.
#![allow(unsafe_code)]

use graphfuse_sys::*;

use crate::cuda::{Lane, RawGraph};
use crate::{Error, Result};

/// A capture in thread-local mode, which this thread must [end](Self::end).
pub(crate) struct Capturing<'a> {
    lane: &'a Lane,
    stream: CUstream,
}

impl<'a> Capturing<'a> {
    pub fn begin(lane: &'a Lane) -> Result<Self> {
        let (driver, stream) = (lane.context.enter()?, lane.expose());
        if stream.is_null() || stream == CU_STREAM_LEGACY {
            return Err(Error::invalid(
                "the legacy default stream cannot be captured",
                "bind the library to another stream",
            ));
        }
        // SAFETY: the stream is live.
        unsafe { driver.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL) }?;
        Ok(Self { lane, stream })
    }

    /// `calls` is how many of graphfuse's calls it took, for the message.
    pub fn end(self, calls: usize) -> Result<RawGraph> {
        let (context, mut raw) = (self.lane.context, CUgraph::NULL);
        // SAFETY: the stream is live, and the pointer valid.
        let Err(cause) = (unsafe { context.enter()?.cuStreamEndCapture(self.stream, &mut raw) })
        else {
            return Ok(RawGraph { context, raw });
        };
        Err(match cause.code() {
            Some(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) => Error::invalid(
                format_args!(
                    "another library spoilt the capture, after graphfuse's {calls} calls in it: {cause}"
                ),
                "look for its first call that failed; waiting, allocating and the legacy stream are barred in a capture",
            ),
            Some(CUDA_ERROR_STREAM_CAPTURE_UNJOINED) => Error::invalid(
                format_args!("another library forked the capture and never joined it: {cause}"),
                "make the captured stream wait for the other before the closure returns",
            ),
            _ => cause.into(),
        })
    }
}
