//! Users' events.
#![allow(unsafe_code)]

use std::time::Duration;

use graphfuse_sys::*;

use super::Context;
use crate::Result;

pub(crate) struct RawEvent {
    context: &'static Context,
    pub raw: CUevent,
}

/// Whether the work that a query asked about has finished. Fails if that work failed.
pub(super) fn is_ready(query: Result<(), graphfuse_sys::Error>) -> Result<bool> {
    match query {
        Err(error) if error.code() == Some(CUDA_ERROR_NOT_READY) => Ok(false),
        other => Ok(other.map(|()| true)?),
    }
}

impl RawEvent {
    pub fn new(context: &'static Context) -> Result<Self> {
        let mut raw = CUevent::NULL;
        // SAFETY: the pointer is valid.
        unsafe { (context.enter_relaxed()?).cuEventCreate(&mut raw, CU_EVENT_DEFAULT) }?;
        Ok(Self { context, raw })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        Ok(unsafe { self.context.enter_relaxed()?.cuEventSynchronize(self.raw) }?)
    }

    pub fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is live.
        is_ready(unsafe { self.context.enter_relaxed()?.cuEventQuery(self.raw) })
    }

    /// `None` if either has never been recorded.
    pub fn since(&self, start: &Self) -> Result<Option<Duration>> {
        let (driver, mut millis) = (self.context.enter_relaxed()?, 0.0);
        // SAFETY: the events are live, and the pointer valid.
        match unsafe { driver.cuEventElapsedTime(&mut millis, start.raw, self.raw) } {
            Err(error) if error.code() == Some(CUDA_ERROR_INVALID_HANDLE) => return Ok(None),
            other => other?,
        }
        let seconds = f64::from(millis) / 1e3;
        Ok(Some(
            Duration::try_from_secs_f64(seconds).unwrap_or_default(),
        ))
    }
}

impl Drop for RawEvent {
    fn drop(&mut self) {
        let Self { context, raw } = *self;
        // SAFETY: the event is ours, and the last launch that names it has ended.
        context.retire(move || _ = unsafe { context.driver.cuEventDestroy(raw) });
    }
}
