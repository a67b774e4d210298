//! State that Python's threads share.

use std::sync::{Mutex, PoisonError};

use pyo3::Python;

/// A value that is only ever locked, used and dropped with the GIL released.
pub(crate) struct Shared<T: Send>(Option<Mutex<T>>);

impl<T: Send> Shared<T> {
    pub fn new(value: T) -> Self {
        Self(Some(Mutex::new(value)))
    }

    #[inline]
    pub fn with<R: Send>(&self, py: Python<'_>, work: impl FnOnce(&mut T) -> R + Send) -> R {
        let value = self.0.as_ref().expect("only drop takes it");
        py.detach(|| work(&mut value.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}

impl<T: Send> Drop for Shared<T> {
    fn drop(&mut self) {
        // Freeing device memory may wait for the GPU.
        let value = self.0.take();
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}
