//! Recording what a closure puts on a stream, in place of running it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use graphfuse_sys::{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, CUDA_ERROR_STREAM_CAPTURE_UNJOINED};

use super::handle::Stream;
use super::recording::Branch;
use super::task::CpuTask;
use crate::memory::Held;
use crate::{Device, Error, ErrorKind, Result, driver};

pub(crate) enum Captured {
    /// The driver's graph, and what graphfuse's own work in it touches.
    Gpu(driver::Graph, Held),
    /// Each task, with the earlier ones that it follows.
    Cpu(Vec<(CpuTask, Vec<usize>)>),
}

pub(crate) fn capture(
    device: &Device,
    stream: &Stream,
    work: impl FnOnce(&Stream) -> Result<()>,
) -> Result<Captured> {
    let on_gpu = stream.on_gpu_of(device)?;
    if stream.is_recording() {
        return Err(Error::new(
            ErrorKind::Busy,
            "the stream belongs to another capture",
            "put the work on it directly",
        ));
    }
    let capture = on_gpu.map(|it| it.begin_capture()).transpose()?;
    let trunk = Branch::trunk(on_gpu.cloned());
    let outcome = catch_unwind(AssertUnwindSafe(|| work(&stream.on_branch(trunk.clone()))));
    let recording = trunk.end();
    let graph = capture.zip(on_gpu).map(|(capture, on_gpu)| {
        let mut forks = recording.branches[1..].iter().flat_map(|it| &it.0);
        let joined = forks.try_for_each(|fork| on_gpu.wait_for(fork));
        capture.end().and_then(|graph| joined.map(|()| graph))
    });
    let outcome = outcome.unwrap_or_else(|panic| resume_unwind(panic));
    recording.first_failure.map_or(outcome, Err)?;
    match graph {
        Some(Ok(graph)) => Ok(Captured::Gpu(graph, recording.uses.into_iter().collect())),
        Some(Err(cause)) => Err(explain(cause, recording.calls)),
        None => Ok(Captured::Cpu(recording.tasks)),
    }
}

fn explain(cause: Error, calls: usize) -> Error {
    let error = match cause.status() {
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
        _ => return cause,
    };
    error.caused_by(cause)
}
