//! Streams, and knowing when the work that we put on them has finished.
//!
//! An event after each launch would cost as much as the launch. So a launch only marks its lane, and
//! the event, a fence, is recorded when somebody wants to wait or to free.
#![allow(unsafe_code)]

use std::any::Any;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use graphfuse_sys::*;

use super::context::{Context, refuse_in_callback};
use super::event::is_ready;
use super::exec::Exec;
use super::reclaim::keep_alive;
use crate::interrupt::poll_until;
use crate::{Error, ErrorKind, Result, lock};

pub(crate) struct Lane {
    pub context: &'static Context,
    raw: CUstream,
    /// What keeps another library's stream alive. `None` for our own.
    owner: Mutex<Option<Box<dyn Send>>>,
    /// Whether somebody else has the handle, and may capture the stream.
    exposed: AtomicBool,
    /// Whether it has work that `fence` does not cover.
    marked: AtomicBool,
    fence: Mutex<Option<Arc<Fence>>>,
}

#[derive(Default)]
pub(super) struct Lanes {
    open: Vec<Arc<Lane>>,
    /// The last fences of lanes that are gone.
    closed: Vec<Arc<Fence>>,
    prune_at: usize,
    /// Whether a lane went with work that no fence covers.
    lost: bool,
}

/// A recorded event.
pub(super) struct Fence(&'static Driver, CUevent);

/// A stream that takes work now. Its context is current.
pub(crate) struct Queue {
    pub context: &'static Context,
    pub raw: CUstream,
    /// Whether the work goes into a graph instead of running.
    pub capturing: bool,
}

impl Fence {
    /// Fails if the work failed, in which case what it used must leak.
    pub fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is live.
        is_ready(unsafe { self.0.cuEventQuery(self.1) })
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the driver lets a pending one be destroyed.
        _ = unsafe { self.0.cuEventDestroy(self.1) };
    }
}

/// While this lives, a default stream of the primary context follows the one that its handle names in
/// the thread's own context. Afterwards that one follows it in turn.
struct Bridge<'a>(&'a Lane);

impl Drop for Bridge<'_> {
    fn drop(&mut self) {
        let Self(lane) = self;
        let fence = lane.context.enter().and_then(|_entered| lane.record());
        _ = fence.and_then(|fence| lane.wait(&fence));
    }
}

pub(crate) fn waited_in_capture() -> Error {
    Error::new(
        ErrorKind::Busy,
        "a stream cannot be waited for while it is being captured, because its work does not run",
        "wait after the graph has been launched",
    )
}

fn unfenced() -> Error {
    Error::new(
        ErrorKind::Busy,
        "earlier work cannot be waited for, because its stream is now being captured",
        "synchronize the stream before the capture begins, or make this call after it ends",
    )
}

impl Lane {
    pub fn create(context: &'static Context) -> Result<Arc<Self>> {
        let mut raw = CUstream::NULL;
        // SAFETY: the pointer is valid.
        unsafe {
            context
                .enter_relaxed()?
                .cuStreamCreate(&mut raw, CU_STREAM_NON_BLOCKING)
        }?;
        Ok(Self::open(context, raw, None))
    }

    /// # Safety
    /// `raw` must be a stream of the context that lives as long as `owner`.
    pub unsafe fn borrow(
        context: &'static Context,
        raw: CUstream,
        owner: Box<dyn Send>,
    ) -> Arc<Self> {
        Self::open(context, raw, Some(owner))
    }

    fn open(context: &'static Context, raw: CUstream, owner: Option<Box<dyn Send>>) -> Arc<Self> {
        let exposed = AtomicBool::new(owner.is_some());
        let lane = Arc::new(Self {
            context,
            raw,
            owner: Mutex::new(owner),
            exposed,
            marked: false.into(),
            fence: Mutex::default(),
        });
        lock(&context.lanes).open.push(lane.clone());
        lane
    }

    /// Ends the lane, without waiting for it. It must get no more work.
    pub fn close(self: &Arc<Self>) {
        if refuse_in_callback().is_err() {
            let lane = self.clone();
            return self.context.retire(move || lane.close());
        }
        let entered = self.context.enter_to_free();
        let mut lanes = lock(&self.context.lanes);
        lanes.open.retain(|lane| !Arc::ptr_eq(lane, self));
        match self.fence() {
            Ok(fence) => lanes.remember(fence),
            Err(_) => lanes.lost = true,
        }
        drop(lanes);
        self.marked.store(false, Ordering::Release);
        let owner = lock(&self.owner).take();
        if let (None, Ok(driver)) = (owner, entered) {
            // SAFETY: the stream is ours, and the driver lets its work finish.
            _ = unsafe { driver.cuStreamDestroy(self.raw) };
        }
    }

    /// The handle, for code that may capture it. Once it does, earlier work can no longer be fenced.
    pub fn expose(&self) -> CUstream {
        if let Ok(_entered) = self.context.enter_relaxed() {
            _ = self.fence();
        }
        self.exposed.store(true, Ordering::Release);
        self.raw
    }

    /// Lets `work` put launches on the stream. `uses` must hold all that they point at, in the form
    /// of values that [`retire`](Context::retire) what they own.
    #[inline]
    pub fn submit<T: Any + Send + Sync>(
        &self,
        uses: &Arc<T>,
        work: impl FnOnce(&Queue) -> Result<()>,
    ) -> Result<()> {
        let _bridge = self.bridge()?;
        let _entered = self.context.enter()?;
        let queue = Queue {
            context: self.context,
            raw: self.raw,
            capturing: self.is_capturing()?,
        };
        if queue.capturing {
            self.give_to_capture(uses.clone())?;
            return work(&queue);
        }
        let result = work(&queue);
        if self.is_per_thread() {
            // To any other thread, this handle means another stream.
            let _relaxed = self.context.enter_relaxed();
            let mut lanes = lock(&self.context.lanes);
            match self.record() {
                Ok(fence) => lanes.remember(Some(Arc::new(fence))),
                Err(_) => lanes.lost = true,
            }
        } else {
            self.marked.store(true, Ordering::Release);
        }
        result
    }

    /// To be called before the context is entered.
    #[inline]
    fn bridge(&self) -> Result<Option<Bridge<'_>>> {
        let is_default = self.raw.0.addr() <= CU_STREAM_PER_THREAD.0.addr();
        match is_default && self.context.is_displaced()? {
            true => self.build_bridge().map(Some),
            false => Ok(None),
        }
    }

    #[cold]
    fn build_bridge(&self) -> Result<Bridge<'_>> {
        if self.is_capturing()? {
            return Err(Error::invalid(
                "the default stream of the thread's context is being captured, and that is not the GPU's primary context",
                "capture a stream that was created in it",
            ));
        }
        let fence = self.record()?;
        let _entered = self.context.enter()?;
        self.wait(&fence).map(|()| Bridge(self))
    }

    fn wait(&self, fence: &Fence) -> Result<()> {
        // SAFETY: the stream and the event are live.
        Ok(unsafe { self.context.driver.cuStreamWaitEvent(self.raw, fence.1, 0) }?)
    }

    /// Whether its work goes into a graph now.
    pub fn is_captured(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        self.is_capturing()
    }

    /// Whether each thread has a stream of its own under this handle.
    pub fn is_per_thread(&self) -> bool {
        self.raw == CU_STREAM_PER_THREAD
    }

    /// Whether the stream is ours alone, so never captured, and this thread is in its context.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        !self.exposed.load(Ordering::Acquire) && self.context.is_current()
    }

    /// # Safety
    /// The lane must [be ready](Self::is_ready), and all that the nodes point at be held by values
    /// that [`retire`](Context::retire) it.
    #[inline(always)]
    pub unsafe fn launch(&self, exec: &mut Exec) -> Result<()> {
        // SAFETY: passed on to the caller.
        let result = unsafe { self.context.driver.cuGraphLaunch(exec.raw, self.raw) };
        self.marked.store(true, Ordering::Release);
        Ok(result?)
    }

    pub fn synchronize(&self) -> Result<()> {
        let _bridge = self.bridge()?;
        let driver = self.context.enter_relaxed()?;
        if self.is_capturing()? {
            return Err(waited_in_capture());
        }
        // A capture often follows a wait, and then it would be too late.
        if self.exposed.load(Ordering::Acquire) {
            self.fence()?;
        }
        // SAFETY: the stream is live.
        poll_until(|| is_ready(unsafe { driver.cuStreamQuery(self.raw) }))?;
        // SAFETY: as above.
        unsafe { driver.cuStreamSynchronize(self.raw) }?;
        self.context.collect();
        Ok(())
    }

    pub fn wait_for(&self, other: &Self) -> Result<()> {
        // Waiting for a captured stream joins its capture.
        if other.exposed.load(Ordering::Acquire) {
            self.expose();
        }
        let _bridges = (other.bridge()?, self.bridge()?);
        let fence = {
            let _entered = other.context.enter()?;
            other.record()?
        };
        let _entered = self.context.enter()?;
        self.wait(&fence)
    }

    /// Makes `queue` wait for the work that we have put on this lane, which may have been closed.
    pub fn precede(&self, queue: &Queue) -> Result<()> {
        if let Some(fence) = self.fence()? {
            // SAFETY: the stream and the event are live.
            unsafe { self.context.driver.cuStreamWaitEvent(queue.raw, fence.1, 0) }?;
        }
        Ok(())
    }

    #[inline]
    fn is_capturing(&self) -> Result<bool> {
        let mut status = CU_STREAM_CAPTURE_STATUS_NONE;
        if self.exposed.load(Ordering::Acquire) {
            // SAFETY: the stream is live, and the pointer valid.
            unsafe {
                self.context
                    .driver
                    .cuStreamIsCapturing(self.raw, &mut status)
            }?;
        }
        Ok(status != CU_STREAM_CAPTURE_STATUS_NONE)
    }

    fn record(&self) -> Result<Fence> {
        let (driver, mut event) = (self.context.driver, CUevent::NULL);
        // SAFETY: the stream is live, the pointer valid, and callers have entered the context.
        unsafe {
            driver.cuEventCreate(&mut event, CU_EVENT_DISABLE_TIMING)?;
            let fence = Fence(driver, event);
            driver.cuEventRecord(event, self.raw)?;
            Ok(fence)
        }
    }

    /// An event that follows all our work on the lane, if there ever was any.
    fn fence(&self) -> Result<Option<Arc<Fence>>> {
        let mut last = lock(&self.fence);
        if self.marked.swap(false, Ordering::AcqRel) {
            // Another thread may begin a capture at any moment, so look before and after.
            let outside_capture = || {
                if self.is_capturing()? {
                    Err(unfenced())
                } else {
                    Ok(())
                }
            };
            let fence = outside_capture()
                .and_then(|()| self.record())
                .and_then(|fence| outside_capture().map(|()| fence));
            *last =
                Some(Arc::new(fence.inspect_err(|_| {
                    self.marked.store(true, Ordering::Release)
                })?));
        }
        Ok(last.clone())
    }

    #[cold]
    fn give_to_capture(&self, value: Arc<dyn Any + Send + Sync>) -> Result<()> {
        let (mut status, mut graph) = (CU_STREAM_CAPTURE_STATUS_NONE, CUgraph::NULL);
        let driver = self.context.driver;
        // SAFETY: the stream is live, and the outputs that we leave out are optional.
        unsafe {
            driver.cuStreamGetCaptureInfo(
                self.raw,
                &mut status,
                null_mut(),
                &mut graph,
                null_mut(),
                null_mut(),
                null_mut(),
            )
        }?;
        if status != CU_STREAM_CAPTURE_STATUS_ACTIVE {
            return Err(Error::new(
                ErrorKind::Busy,
                "an earlier call has invalidated this stream's capture",
                "end the capture, and look for the first call in it that failed",
            ));
        }
        // SAFETY: the graph lives until its capture ends.
        unsafe { keep_alive(driver, graph, value) }
    }
}

impl Lanes {
    fn remember(&mut self, fence: Option<Arc<Fence>>) {
        self.closed.extend(fence);
        if self.closed.len() > self.prune_at {
            self.prune();
        }
    }

    fn prune(&mut self) {
        self.closed
            .retain(|fence| !fence.is_reached().unwrap_or(false));
        self.prune_at = 2 * self.closed.len() + 8;
    }

    fn fences(&mut self) -> Result<Vec<Arc<Fence>>> {
        self.prune();
        let open = self.open.iter().filter_map(|lane| lane.fence().transpose());
        open.chain(self.closed.iter().cloned().map(Ok)).collect()
    }
}

impl Context {
    /// Events that follow all our work so far. `None` while a capture is under way, which is no time
    /// to free, or if some work has no event.
    pub(super) fn fences(&self) -> Option<Vec<Arc<Fence>>> {
        let mut lanes = lock(&self.lanes);
        let calm = !lanes.lost
            && lanes
                .open
                .iter()
                .all(|lane| lane.is_capturing().is_ok_and(|capturing| !capturing));
        calm.then(|| lanes.fences().ok())?
    }

    /// Waits for all our work so far.
    pub fn wait(&self) -> Result<()> {
        let driver = self.enter_relaxed()?;
        let mut lanes = lock(&self.lanes);
        if lanes.lost {
            // SAFETY: it takes no pointer.
            unsafe { driver.cuCtxSynchronize() }?;
            lanes.lost = false;
        }
        let fences = lanes.fences()?;
        drop(lanes);
        fences.iter().try_for_each(|fence| {
            poll_until(|| fence.is_reached())?;
            // SAFETY: the event is live.
            Ok(unsafe { driver.cuEventSynchronize(fence.1) }?)
        })
    }

    /// Waits, then frees what was only waiting for that.
    pub fn synchronize(&self) -> Result<()> {
        self.wait()?;
        self.collect();
        Ok(())
    }
}
