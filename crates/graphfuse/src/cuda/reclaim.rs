//! Freeing things only once the GPU is done with them.
#![allow(unsafe_code)]

use std::any::Any;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::Arc;

use graphfuse_sys::*;

use super::context::{Context, as_callback};
use super::lane::Fence;
use crate::{Result, lock};

type Free = Box<dyn FnOnce() + Send>;

/// Its lock is never held across a driver call, because the driver's own threads take it.
#[derive(Default)]
pub(super) struct Garbage {
    unfenced: Vec<Free>,
    /// Oldest first.
    fenced: VecDeque<(Vec<Arc<Fence>>, Vec<Free>)>,
}

impl Context {
    /// Calls `free`, with the context entered, once all work launched so far has finished: now, or
    /// in a later call that allocates, frees or waits. If that work fails, `free` is never called.
    pub fn retire(&self, free: impl FnOnce() + Send + 'static) {
        lock(&self.garbage).unfenced.push(Box::new(free));
        self.collect();
    }

    /// Frees what can be freed without waiting.
    pub fn collect(&self) {
        let Ok(_entered) = self.enter_to_free() else {
            return;
        };
        let mut garbage = lock(&self.garbage);
        if garbage.unfenced.is_empty() && garbage.fenced.is_empty() {
            return;
        }
        // Taken first, so that the fences are younger than all of it.
        let unfenced = std::mem::take(&mut garbage.unfenced);
        drop(garbage);
        let Some(fences) = self.fences() else {
            return self.put_back(unfenced);
        };
        if !unfenced.is_empty() {
            lock(&self.garbage).fenced.push_back((fences, unfenced));
        }
        loop {
            let Some((fences, frees)) = lock(&self.garbage).fenced.pop_front() else {
                return;
            };
            if !fences
                .iter()
                .all(|fence| fence.is_reached().unwrap_or(false))
            {
                return lock(&self.garbage).fenced.push_front((fences, frees));
            }
            frees.into_iter().for_each(|free| free());
        }
    }

    fn put_back(&self, mut unfenced: Vec<Free>) {
        let mut garbage = lock(&self.garbage);
        unfenced.append(&mut garbage.unfenced);
        garbage.unfenced = unfenced;
    }
}

/// Makes `graph`, its clones, their instances and their launches hold `value`.
///
/// # Safety
/// The graph must be live, and not in use on another thread.
pub(crate) unsafe fn keep_alive(
    driver: &Driver,
    graph: CUgraph,
    value: Arc<dyn Any + Send + Sync>,
) -> Result<()> {
    unsafe extern "C" fn release(value: *mut c_void) {
        // SAFETY: this is the box from below, and the driver releases an object once.
        let value = unsafe { Box::from_raw(value.cast::<Arc<dyn Any + Send + Sync>>()) };
        as_callback(|| {
            drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(
                || drop(value),
            )))
        });
    }
    let (value, mut object) = (Box::into_raw(Box::new(value)), CUuserObject::NULL);
    // SAFETY: the box belongs to the object once that exists, and the object to the graph.
    unsafe {
        driver
            .cuUserObjectCreate(
                &mut object,
                value.cast(),
                Some(release),
                1,
                CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
            )
            .inspect_err(|_| drop(Box::from_raw(value)))?;
        driver
            .cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE)
            .inspect_err(|_| _ = driver.cuUserObjectRelease(object, 1))?;
    }
    Ok(())
}
