//! Points in a stream.

use std::ffi::c_void;
use std::time::Duration;

use graphfuse_sys::*;

use super::context::Context;
use super::{ask, is_ready};
use crate::error::Result;
use crate::interrupt::poll_until;

/// It may be dropped while it is pending.
pub(crate) struct Event {
    context: &'static Context,
    pub(super) raw: CUevent,
}

impl Event {
    /// One that can be timed.
    pub fn new(context: &'static Context) -> Result<Self> {
        let _entered = context.enter_relaxed()?;
        Self::in_current_context(context, CU_EVENT_DEFAULT)
    }

    pub(super) fn in_current_context(context: &'static Context, flags: u32) -> Result<Self> {
        // SAFETY: the handle goes to a local, and without a context the call only fails.
        let raw = ask(|it| unsafe { context.api.cuEventCreate(it, flags) })?;
        Ok(Self { context, raw })
    }

    pub fn as_raw(&self) -> *mut c_void {
        self.raw.0
    }

    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        poll_until(|| self.is_reached())?;
        // SAFETY: we own the event.
        Ok(unsafe { self.context.api.cuEventSynchronize(self.raw) }?)
    }

    /// Fails if the work before it failed.
    pub fn is_reached(&self) -> Result<bool> {
        let _entered = self.context.enter_relaxed()?;
        // SAFETY: we own the event.
        is_ready(unsafe { self.context.api.cuEventQuery(self.raw) })
    }

    /// `None` if either has never been recorded.
    pub fn since(&self, start: &Self) -> Result<Option<Duration>> {
        let _entered = self.context.enter_relaxed()?;
        // SAFETY: both events are borrowed from their owners, and the time goes to a local.
        match ask(|it| unsafe { self.context.api.cuEventElapsedTime(it, start.raw, self.raw) }) {
            Err(error) if error.status() == Some(CUDA_ERROR_INVALID_HANDLE) => Ok(None),
            millis => Ok(Some(
                Duration::try_from_secs_f64(f64::from(millis?) / 1e3).unwrap_or_default(),
            )),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: we own the event, and each graph that names it holds an `Arc` of this.
        let destroy = move |api: &Driver| _ = unsafe { api.cuEventDestroy(raw) };
        self.context.destroy(destroy);
    }
}
