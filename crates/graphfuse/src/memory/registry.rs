//! Finding the live allocation that an address points into.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use super::Allocation;
use crate::lock;

pub(crate) struct Registry(Mutex<Shelves>);

/// Our own allocations never overlap one another. Foreign ones may overlap anything.
struct Shelves {
    own: Shelf,
    foreign: Shelf,
    longest_foreign: u64,
}

/// Keyed by start, then by identity.
type Shelf = BTreeMap<(u64, usize), Record>;

struct Record {
    end: u64,
    writable: bool,
    allocation: Weak<Allocation>,
}

impl Shelves {
    fn place_of(&mut self, allocation: &Allocation) -> (&mut Shelf, (u64, usize)) {
        let shelf = if allocation.is_foreign() {
            &mut self.foreign
        } else {
            &mut self.own
        };
        (
            shelf,
            (allocation.start, std::ptr::from_ref(allocation).addr()),
        )
    }
}

impl Registry {
    pub const fn new() -> Self {
        Self(Mutex::new(Shelves {
            own: Shelf::new(),
            foreign: Shelf::new(),
            longest_foreign: 0,
        }))
    }

    pub fn insert(&self, allocation: &Arc<Allocation>) {
        if allocation.bytes == 0 {
            return;
        }
        let mut shelves = lock(&self.0);
        if allocation.is_foreign() {
            shelves.longest_foreign = shelves.longest_foreign.max(allocation.bytes);
        }
        let (shelf, key) = shelves.place_of(allocation);
        let (end, writable) = (allocation.start + allocation.bytes, allocation.writable);
        shelf.insert(
            key,
            Record {
                end,
                writable,
                allocation: Arc::downgrade(allocation),
            },
        );
    }

    pub fn remove(&self, allocation: &Allocation) {
        let mut shelves = lock(&self.0);
        let (shelf, key) = shelves.place_of(allocation);
        shelf.remove(&key);
    }

    /// An allocation that holds `start..end`, and that is writable if `write` asks for it.
    pub fn find(&self, start: u64, end: u64, write: bool) -> Option<Arc<Allocation>> {
        let shelves = lock(&self.0);
        let last = (start, usize::MAX);
        let fit = |(_, record): (_, &Record)| {
            (end <= record.end && (record.writable || !write))
                .then(|| record.allocation.upgrade())?
        };
        shelves
            .own
            .range(..=last)
            .next_back()
            .and_then(fit)
            .or_else(|| {
                let first = (start.saturating_sub(shelves.longest_foreign), 0);
                shelves.foreign.range(first..=last).rev().find_map(fit)
            })
    }
}
