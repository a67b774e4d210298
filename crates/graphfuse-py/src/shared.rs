//! State that Python's threads share.

use std::sync::{Mutex, PoisonError, TryLockError};

use graphfuse::internal::poll_until;
use pyo3::Python;

use crate::call::call;
use crate::error::{Error, Result};

/// A value that is only ever locked, used and dropped with the GIL released.
pub(crate) struct Shared<T: Send>(Option<Mutex<T>>);

impl<T: Send> Shared<T> {
    pub fn new(value: T) -> Self {
        Self(Some(Mutex::new(value)))
    }

    #[inline]
    pub fn with<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut T) -> Result<R> + Send,
    ) -> Result<R> {
        let value = self.0.as_ref().expect("only drop takes it");
        let attempt = || match value.try_lock() {
            Err(TryLockError::WouldBlock) => None,
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Ok(guard) => Some(guard),
        };
        call(py, |is_nested| {
            let mut guard = attempt();
            if guard.is_none() {
                if is_nested {
                    return Err(Error::invalid(
                        "it is in use by the call that this signal has interrupted\n\
                         help: set a flag in the handler, and use it once that call has returned",
                    ));
                }
                poll_until(|| {
                    guard = attempt();
                    Ok(guard.is_some())
                })?;
            }
            work(&mut guard.unwrap_or_else(|| value.lock().unwrap_or_else(PoisonError::into_inner)))
        })
    }
}

impl<T: Send> Drop for Shared<T> {
    fn drop(&mut self) {
        // Freeing device memory may wait for the GPU.
        let value = self.0.take();
        Python::try_attach(|py| call(py, |_| drop(value)));
    }
}
