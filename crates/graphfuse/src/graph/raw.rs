//! The verbs that take another library's handles.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;

use graphfuse_plan::graph::Kind;

use super::builder::{Graph, Node};
use super::executable::Executable;
use super::imported::Imported;
use super::level::Payload;
use super::new_node::NewNode;
use super::update::Update;
use super::verbs::verbs;
use crate::device::{Gpu, Retiring};
use crate::driver::{self, Semaphore};
use crate::memory::Held;
use crate::mutex::Owner;
use crate::{Device, Error, Result, Stream};

verbs! {
    /// Like [`capture`](Self::capture), on a stream that another library is bound to. The stream takes
    /// ordinary work again afterwards, whatever went wrong.
    ///
    /// # Safety
    /// Until this returns, graphfuse must be given the stream only through the handle that `work` gets.
    [unsafe] fn capture_on[](device, stream: &Stream, work: impl FnOnce(&Stream) -> Result<()>) {
        NewNode::capture(device, stream, work)
    }

    /// Runs a copy of another library's `CUgraph` as one node, which is a barrier.
    ///
    /// `owner` is dropped, on any thread, once no graph or launch uses the copy.
    ///
    /// # Safety
    /// - `raw` must be a live graph of the device's primary context, which no other thread uses now.
    /// - Launching it must be sound at any time until `owner` is dropped. In particular it must not
    ///   touch pinned memory that the host uses meanwhile.
    [unsafe] fn import[](device, raw: *mut c_void, owner: impl Send + 'static) {
        gpu_for(device, raw, "graph").and_then(|gpu| {
            // SAFETY: the caller promises a live graph that no other thread uses, and it is only copied.
            let mut theirs = unsafe { driver::Graph::borrow(raw, Owner::new(())) };
            let copy = Imported::copy_of(gpu.context, &mut theirs, Owner::new(owner))?;
            Ok(NewNode::imported(gpu, copy, &Held::default()))
        })
    }

    /// Signals a `CUexternalSemaphore`, with `value` as its fence value or key. It is a barrier.
    ///
    /// # Safety
    /// `raw` must be a semaphore of the device's primary context that lives as long as `owner`.
    [unsafe] fn signal_semaphore[](device, raw: *mut c_void, value: u64, owner: impl Send + 'static) {
        gpu_for(device, raw, "semaphore").map(|gpu| {
            // SAFETY: the caller promises a semaphore that lives as long as the owner.
            let semaphore = unsafe { Semaphore::new(raw, value, true, Owner::new(owner)) };
            semaphore_node(gpu, Kind::SemaphoreSignal, semaphore)
        })
    }

    /// Waits for a `CUexternalSemaphore`, with `value` as its fence value or key. It is a barrier.
    ///
    /// # Safety
    /// As for [`signal_semaphore`](Self::signal_semaphore).
    [unsafe] fn wait_semaphore[](device, raw: *mut c_void, value: u64, owner: impl Send + 'static) {
        gpu_for(device, raw, "semaphore").map(|gpu| {
            // SAFETY: the caller promises a semaphore that lives as long as the owner.
            let semaphore = unsafe { Semaphore::new(raw, value, false, Owner::new(owner)) };
            semaphore_node(gpu, Kind::SemaphoreWait, semaphore)
        })
    }
}

fn gpu_for(device: &Device, raw: *mut c_void, what: &str) -> Result<&'static Gpu> {
    if raw.is_null() {
        return Err(Error::invalid(
            format_args!("the {what} handle is null"),
            "check that the call which made it succeeded",
        ));
    }
    device.gpu().ok_or_else(|| {
        Error::invalid(
            format_args!("a CUDA {what} cannot run on the CPU"),
            "open the GPU that it belongs to",
        )
    })
}

fn semaphore_node(gpu: &'static Gpu, kind: Kind, semaphore: Semaphore) -> NewNode {
    let semaphore = Arc::new(Retiring::new(gpu, semaphore.into()));
    NewNode::new(kind, Payload::Semaphore(semaphore), [])
}
