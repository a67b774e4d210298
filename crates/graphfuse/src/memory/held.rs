//! The memory that some work touches.

use std::sync::Arc;

use super::Allocation;
use crate::Result;

/// Keeps allocations alive, each once. Those with gates come first, in one global order, so that
/// threads which lock several cannot deadlock.
#[derive(Clone, Default)]
pub(crate) struct Held {
    all: Vec<Arc<Allocation>>,
    gated: usize,
}

/// While this lives, no other thread touches these allocations from the host or launches work on
/// them. GPU work that was launched earlier may still be running.
pub(crate) struct Locked<'a>(&'a [Arc<Allocation>]);

impl FromIterator<Arc<Allocation>> for Held {
    fn from_iter<I: IntoIterator<Item = Arc<Allocation>>>(allocations: I) -> Self {
        let mut all = Vec::from_iter(allocations);
        all.sort_unstable_by_key(|allocation| (allocation.gate.is_none(), Arc::as_ptr(allocation)));
        all.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let gated = all.partition_point(|allocation| allocation.gate.is_some());
        Self { all, gated }
    }
}

impl Held {
    pub fn all(&self) -> &[Arc<Allocation>] {
        &self.all
    }

    /// CPU work runs under this lock, and GPU work is enqueued under it.
    #[inline]
    pub fn lock(&self) -> Result<Locked<'_>> {
        Locked::new(&self.all[..self.gated])
    }
}

impl<'a> Locked<'a> {
    #[inline]
    pub fn new(allocations: &'a [Arc<Allocation>]) -> Result<Self> {
        let mut locked = Self(&[]);
        for (index, allocation) in allocations.iter().enumerate() {
            if let Some(gate) = &allocation.gate {
                gate.close()?;
            }
            locked.0 = &allocations[..=index];
        }
        Ok(locked)
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            open_gates(self.0);
        }
    }
}

/// Out of line, since most launches on a GPU lock nothing.
#[inline(never)]
fn open_gates(allocations: &[Arc<Allocation>]) {
    for gate in allocations.iter().filter_map(|it| it.gate.as_ref()) {
        gate.open();
    }
}
