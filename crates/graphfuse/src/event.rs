//! Points in a stream's work.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::cuda::RawEvent;
use crate::graph::Work;
use crate::{Device, Error, ErrorKind, Result, Stream, lock};

/// A point that a stream or a graph records, and that others wait for. Clones are the same event.
///
/// A wait is for the last record that was launched before it. With none, it does not wait.
#[derive(Clone)]
pub struct Event(Arc<Shared>);

struct Shared {
    device: Device,
    /// `None` on the CPU.
    raw: Option<RawEvent>,
    /// When the CPU last recorded it.
    time: Mutex<Option<Instant>>,
}

impl Device {
    /// A new event, which has not been recorded.
    pub fn event(&self) -> Result<Event> {
        Ok(Event(Arc::new(Shared {
            device: self.clone(),
            raw: self.context().map(RawEvent::new).transpose()?,
            time: Mutex::default(),
        })))
    }
}

impl Stream {
    /// Records `event` after the work that is now on the stream.
    ///
    /// In a capture this adds a record node. It forks nothing: [`fork`](Self::fork) does.
    pub fn record(&self, event: &Event) -> Result<()> {
        self.submit("Stream::record", Work::record(&self.device(), event))
    }

    /// Makes later work on the stream wait for `event`. The host does not wait.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.submit("Stream::wait", Work::wait(&self.device(), event))
    }
}

impl Event {
    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Waits until it is reached.
    pub fn synchronize(&self) -> Result<()> {
        self.raw().map_or(Ok(()), RawEvent::synchronize)?;
        self.device().state.take_panic()
    }

    /// Whether it has been reached.
    pub fn is_reached(&self) -> Result<bool> {
        self.raw().map_or(Ok(true), RawEvent::is_reached)
    }

    /// Waits for both events, and gives the time from `start` to this one, or zero if that is later.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        start.require_on(self.device())?;
        start.synchronize()?;
        self.synchronize()?;
        let time = |event: &Self| *lock(&event.0.time);
        let elapsed = match start.raw().zip(self.raw()) {
            Some((start, end)) => end.since(start)?,
            None => time(start).zip(time(self)).map(|(start, end)| end - start),
        };
        elapsed.ok_or_else(|| {
            Error::new(
                ErrorKind::Invalid,
                "one of the two events has never been recorded",
                "launch the work that records them first",
            )
        })
    }

    /// The `CUevent`, which lives as long as this does. `None` on the CPU.
    pub fn as_raw(&self) -> Option<*mut std::ffi::c_void> {
        self.raw().map(|event| event.raw.0)
    }

    pub(crate) fn raw(&self) -> Option<&RawEvent> {
        self.0.raw.as_ref()
    }

    pub(crate) fn record_on_cpu(&self) {
        *lock(&self.0.time) = Some(Instant::now());
    }

    pub(crate) fn require_on(&self, device: &Device) -> Result<()> {
        if self.device() == device {
            return Ok(());
        }
        Err(Error::invalid(
            format_args!(
                "the event is of {}, but the work is for {device}",
                self.device()
            ),
            format_args!("use an event of {device}; Stream::wait_for orders two devices"),
        ))
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({})", self.device())
    }
}
