//! One GPU: waiting for its work, and freeing things only once that is done with them.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use super::fences::Trackers;
use crate::driver::{Context, Event, Memory};
use crate::mutex::lock;
use crate::{ErrorKind, Result};

pub(crate) struct Gpu {
    pub context: &'static Context,
    pub(super) trackers: Mutex<Trackers>,
    /// Its lock is never held across a driver call, because the driver's own threads take it.
    garbage: Mutex<Garbage>,
}

type Free = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Garbage {
    unfenced: Vec<Free>,
    /// Oldest first.
    fenced: VecDeque<(Vec<Arc<Event>>, Vec<Free>)>,
}

/// A value that is dropped only once the work launched before this one's drop is done.
pub(crate) struct Retiring<T: Send + 'static> {
    gpu: &'static Gpu,
    /// `None` only during the drop.
    value: Option<T>,
}

impl Gpu {
    pub(super) fn new(context: &'static Context) -> Self {
        Self {
            context,
            trackers: Mutex::default(),
            garbage: Mutex::default(),
        }
    }

    /// Its contents are unspecified.
    pub fn allocate(&self, bytes: usize, is_pinned: bool) -> Result<Memory> {
        let attempt = || Memory::new(self.context, bytes, is_pinned);
        // Dropped buffers may only be waiting for their last launch.
        attempt().or_else(|error| match error.kind() {
            ErrorKind::OutOfMemory if self.synchronize().is_ok() => attempt(),
            _ => Err(error),
        })
    }

    /// Waits for all our work so far.
    pub fn wait(&self) -> Result<()> {
        let entered = self.context.enter_relaxed()?;
        let mut trackers = lock(&self.trackers);
        if trackers.lost {
            self.context.synchronize()?;
            trackers.lost = false;
        }
        let fences = trackers.fences(&entered)?;
        drop(trackers);
        fences.iter().try_for_each(|fence| fence.synchronize())
    }

    /// Waits, then frees what was only waiting for that.
    pub fn synchronize(&self) -> Result<()> {
        self.wait()?;
        self.collect();
        Ok(())
    }

    /// Calls `free`, with the context entered, once all work launched so far has finished: now, or
    /// in a later call that allocates, frees or waits. If that work fails, `free` is never called.
    pub fn retire(&self, free: impl FnOnce() + Send + 'static) {
        lock(&self.garbage).unfenced.push(Box::new(free));
        self.collect();
    }

    /// Frees what can be freed without waiting.
    pub fn collect(&self) {
        let Ok(entered) = self.context.enter_to_free() else {
            return;
        };
        let mut garbage = lock(&self.garbage);
        if garbage.unfenced.is_empty() && garbage.fenced.is_empty() {
            return;
        }
        // Taken first, so that the fences are younger than all of it.
        let mut unfenced = std::mem::take(&mut garbage.unfenced);
        drop(garbage);
        let mut trackers = lock(&self.trackers);
        let fences = (trackers.allow_freeing(&entered)).then(|| trackers.fences(&entered));
        drop(trackers);
        let Some(Ok(fences)) = fences else {
            let mut garbage = lock(&self.garbage);
            unfenced.append(&mut garbage.unfenced);
            garbage.unfenced = unfenced;
            return;
        };
        if !unfenced.is_empty() {
            lock(&self.garbage).fenced.push_back((fences, unfenced));
        }
        loop {
            let Some((fences, frees)) = lock(&self.garbage).fenced.pop_front() else {
                return;
            };
            if !fences.iter().all(|it| it.is_reached().unwrap_or(false)) {
                return lock(&self.garbage).fenced.push_front((fences, frees));
            }
            frees.into_iter().for_each(|free| free());
        }
    }
}

impl<T: Send> Retiring<T> {
    pub fn new(gpu: &'static Gpu, value: T) -> Self {
        Self {
            gpu,
            value: Some(value),
        }
    }
}

impl<T: Send> Deref for Retiring<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.value.as_ref().expect("only the drop takes it")
    }
}

impl<T: Send> DerefMut for Retiring<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("only the drop takes it")
    }
}

impl<T: Send> Drop for Retiring<T> {
    fn drop(&mut self) {
        let value = self.value.take();
        self.gpu.retire(move || drop(value));
    }
}
