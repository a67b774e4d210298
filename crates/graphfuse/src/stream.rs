//! Queues of work.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use graphfuse_sys::CUstream;

use crate::capture::Branch;
use crate::cuda::{Lane, waited_in_capture};
use crate::device::State;
use crate::graph::Work;
use crate::memory::Held;
use crate::{Device, Error, Result, cpu};

/// A queue of work on one device. Work on one stream runs in order; streams run side by side.
///
/// Clones are the same stream. Dropping one does not wait, and its work still finishes.
#[derive(Clone)]
pub struct Stream {
    state: &'static State,
    open: Option<Arc<Open>>,
    /// Present if its work goes to a capture of graphfuse's.
    branch: Option<Branch>,
}

struct Open(Arc<Lane>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Stream {
    pub(crate) fn new(state: &'static State) -> Result<Self> {
        let lane = state.cuda.as_ref().map(Lane::create).transpose()?;
        Ok(Self {
            state,
            open: lane.map(|lane| Arc::new(Open(lane))),
            branch: None,
        })
    }

    /// Another library's `CUstream` or `cudaStream_t`. Null is the legacy default stream.
    ///
    /// While a thread has another context of the same GPU current, such as a green one, work on a
    /// default stream also keeps its order with that context's.
    ///
    /// `owner` is dropped once graphfuse is done with the stream.
    ///
    /// # Safety
    /// The stream must belong to the device's primary context, and live as long as `owner` does.
    pub unsafe fn from_raw(
        device: &Device,
        raw: *mut c_void,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let context = device.context().ok_or_else(|| {
            Error::invalid(
                "a CUDA stream cannot run on the CPU",
                "open the GPU that it belongs to",
            )
        })?;
        // SAFETY: passed on to the caller.
        let lane = unsafe { Lane::borrow(context, CUstream(raw), Box::new(owner)) };
        Ok(Self {
            state: device.state,
            open: Some(Arc::new(Open(lane))),
            branch: None,
        })
    }

    /// The `CUstream`, for another library to launch on or capture. `None` on the CPU.
    pub fn as_raw(&self) -> Option<*mut c_void> {
        self.lane().map(|lane| lane.expose().0)
    }

    /// The device that runs this stream.
    pub fn device(&self) -> Device {
        self.state.device()
    }

    /// Waits for everything on the stream, whoever put it there.
    pub fn synchronize(&self) -> Result<()> {
        if let Some(branch) = &self.branch {
            return Err(branch.refuse("Stream::synchronize", waited_in_capture()));
        }
        self.lane().map_or(Ok(()), |lane| lane.synchronize())?;
        self.state.take_panic()
    }

    /// Makes later work on this stream wait for what is now on `other`. The host does not wait.
    pub fn wait_for(&self, other: &Self) -> Result<()> {
        if let Some(branch) = self.branch().or(other.branch()) {
            return branch.join(self.branch(), other.branch());
        }
        match (self.lane(), other.lane()) {
            (Some(lane), Some(other)) => lane.wait_for(other),
            _ => other.synchronize(),
        }
    }

    /// A new stream whose work follows what is now on this one.
    ///
    /// In a [capture](crate::Graph::capture) it is captured too, and joined at the end if it has not been.
    pub fn fork(&self) -> Result<Self> {
        if let Some(branch) = &self.branch {
            return branch.fork();
        }
        let fork = Self::new(self.state)?;
        fork.wait_for(self).map(|()| fork)
    }

    #[inline]
    pub(crate) fn branch(&self) -> Option<&Branch> {
        self.branch.as_ref()
    }

    /// The same stream, as a capture hands it out.
    pub(crate) fn on_branch(&self, branch: Branch) -> Self {
        let branch = Some(branch);
        Self {
            branch,
            ..self.clone()
        }
    }

    /// Lets `submit` put work on a GPU's lane, and tells a capture which memory that work touches.
    #[inline]
    pub(crate) fn touching(
        &self,
        call: &str,
        held: &Held,
        submit: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        match &self.branch {
            Some(branch) => branch.touching(call, held, submit),
            None => submit(),
        }
    }

    /// Runs or captures a kernel, a record or a wait, which was checked for this stream's device.
    pub(crate) fn submit(&self, call: &str, work: Result<Work>) -> Result<()> {
        let work = work.and_then(|work| {
            (work.item.memory.iter()).try_for_each(|memory| memory.refuse_scratch())?;
            Ok(work)
        });
        if let Some(branch) = &self.branch {
            return branch.add(call, work);
        }
        let work = work?;
        let held = Held::from_iter(work.item.memory.iter().filter(|it| it.is_gated()).cloned());
        let _locked = held.lock()?;
        match self.lane() {
            Some(lane) => lane.enqueue(work),
            // SAFETY: the work is for the CPU, and its memory is locked.
            None => unsafe { cpu::Runner::default().leaf(&work.kind, Some(&work.item)) },
        }
    }

    #[inline]
    pub(crate) fn lane(&self) -> Option<&Arc<Lane>> {
        self.open.as_ref().map(|open| &open.0)
    }

    /// The lane for work that belongs to `device`, or `None` if that is the CPU.
    #[inline]
    pub(crate) fn lane_on(&self, device: &Device) -> Result<Option<&Arc<Lane>>> {
        if std::ptr::eq(self.state, device.state) {
            return Ok(self.lane());
        }
        Err(Error::invalid(
            format_args!(
                "the stream is on {}, but the work is for {device}",
                self.device()
            ),
            format_args!("use a stream of {device}"),
        ))
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({})", self.device())
    }
}
