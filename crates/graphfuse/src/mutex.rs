//! Mutexes without poisoning.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose contents no panic can leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Another library's value, which is only ever dropped. It is `Sync` whatever it holds.
pub(crate) struct Owner {
    _value: Mutex<Box<dyn Send>>,
}

impl Owner {
    pub fn new(value: impl Send + 'static) -> Self {
        let _value = Mutex::new(Box::new(value) as _);
        Self { _value }
    }
}
