//! Values that launches in flight may still use.

use std::ops::Deref;

use super::Context;

/// Keeps a value at one address, and drops it only once the work launched before the drop is done.
pub(crate) struct Retiring<T: Send + Sync + 'static> {
    /// `None` on the CPU, whose work is never in flight.
    context: Option<&'static Context>,
    // Not a box, which would claim the value for itself alone each time that it moved.
    value: Option<std::sync::Arc<T>>,
}

impl<T: Send + Sync> Retiring<T> {
    pub fn new(context: Option<&'static Context>, value: T) -> Self {
        let value = Some(value.into());
        Self { context, value }
    }
}

impl<T: Send + Sync> Deref for Retiring<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_deref().expect("taken only by drop")
    }
}

impl<T: Send + Sync> Drop for Retiring<T> {
    fn drop(&mut self) {
        if let (Some(context), value) = (self.context, self.value.take()) {
            context.retire(move || drop(value));
        }
    }
}
