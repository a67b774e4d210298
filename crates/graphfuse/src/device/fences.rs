//! Knowing when the work that we put on streams has finished.
//!
//! An event after each launch would cost as much as the launch. So a launch only marks its stream, and
//! the event, a fence, is recorded when somebody wants to wait or to free.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use crate::driver::{Entered, Event, Stream};
use crate::mutex::lock;
use crate::{Error, ErrorKind, Result};

/// The work on one stream, also once that is gone.
pub(super) struct Tracker {
    /// Whether it has work that the last fence does not cover.
    marked: AtomicBool,
    tracked: Mutex<Tracked>,
}

struct Tracked {
    /// `None` once it is closed.
    stream: Option<Arc<Stream>>,
    last_fence: Option<Arc<Event>>,
}

/// The work on all streams of one GPU.
#[derive(Default)]
pub(super) struct Trackers {
    open: Vec<Arc<Tracker>>,
    /// The last fences of streams that are gone.
    closed: Vec<Arc<Event>>,
    prune_at: usize,
    /// Whether a stream went with work that no fence covers.
    pub lost: bool,
}

impl Tracker {
    #[inline]
    pub fn mark(&self) {
        self.marked.store(true, Ordering::Release);
    }

    /// An event that follows all our work on the stream, if there ever was any.
    pub fn fence(&self, entered: &Entered) -> Result<Option<Arc<Event>>> {
        let Tracked { stream, last_fence } = &mut *lock(&self.tracked);
        if let Some(stream) = stream
            && self.marked.swap(false, Ordering::AcqRel)
        {
            *last_fence = Some(record(stream, entered).inspect_err(|_| self.mark())?.into());
        }
        Ok(last_fence.clone())
    }

    fn may_be_captured(&self, entered: &Entered) -> bool {
        let stream = &lock(&self.tracked).stream;
        stream
            .as_ref()
            .is_some_and(|it| it.is_captured(entered).unwrap_or(true))
    }
}

/// Another thread may begin a capture at any moment, so this looks before and after.
fn record(stream: &Stream, entered: &Entered) -> Result<Event> {
    let refuse_capture = || match stream.is_captured(entered)? {
        false => Ok(()),
        true => Err(Error::new(
            ErrorKind::Busy,
            "earlier work cannot be waited for, because its stream is now being captured",
            "synchronize the stream before the capture begins, or make this call after it ends",
        )),
    };
    refuse_capture()?;
    let fence = stream.record(entered)?;
    refuse_capture().map(|()| fence)
}

impl Trackers {
    pub fn open(&mut self, stream: Arc<Stream>) -> Arc<Tracker> {
        let tracker = Arc::new(Tracker {
            marked: false.into(),
            tracked: Mutex::new(Tracked {
                stream: Some(stream),
                last_fence: None,
            }),
        });
        self.open.push(tracker.clone());
        tracker
    }

    /// Keeps the last fence of a stream that gets no more work, and gives the stream back.
    pub fn close(
        &mut self,
        tracker: &Arc<Tracker>,
        entered: Option<&Entered>,
    ) -> Option<Arc<Stream>> {
        self.open.retain(|open| !Arc::ptr_eq(open, tracker));
        match entered.map(|entered| tracker.fence(entered)) {
            Some(Ok(fence)) => self.remember(fence),
            _ => self.lost = true,
        }
        lock(&tracker.tracked).stream.take()
    }

    pub fn remember(&mut self, fence: Option<Arc<Event>>) {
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

    /// Events that follow all our work so far, unless some is [`lost`](Self::lost).
    pub fn fences(&mut self, entered: &Entered) -> Result<Vec<Arc<Event>>> {
        self.prune();
        let open = (self.open.iter()).filter_map(|it| it.fence(entered).transpose());
        open.chain(self.closed.iter().cloned().map(Ok)).collect()
    }

    /// A capture is no time to free, since that may invalidate it.
    pub fn allow_freeing(&self, entered: &Entered) -> bool {
        !self.lost && !self.open.iter().any(|it| it.may_be_captured(entered))
    }
}
