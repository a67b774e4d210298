//! Finding the live allocation that an address points into.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

/// Our own allocations never overlap one another. Foreign ones may overlap anything.
pub(super) struct Registry<T> {
    own: Shelf<T>,
    foreign: Shelf<T>,
    longest_foreign: u64,
}

/// Keyed by start, then by identity.
type Shelf<T> = BTreeMap<(u64, usize), Record<T>>;

struct Record<T> {
    end: u64,
    writable: bool,
    allocation: Weak<T>,
}

impl<T> Default for Registry<T> {
    fn default() -> Self {
        Self {
            own: Shelf::new(),
            foreign: Shelf::new(),
            longest_foreign: 0,
        }
    }
}

impl<T> Registry<T> {
    pub fn insert(
        &mut self,
        allocation: &Arc<T>,
        bytes: Range<u64>,
        writable: bool,
        is_foreign: bool,
    ) {
        let shelf = match is_foreign {
            _ if bytes.is_empty() => return,
            false => &mut self.own,
            true => {
                self.longest_foreign = self.longest_foreign.max(bytes.end - bytes.start);
                &mut self.foreign
            }
        };
        let record = Record {
            end: bytes.end,
            writable,
            allocation: Arc::downgrade(allocation),
        };
        shelf.insert((bytes.start, Arc::as_ptr(allocation).addr()), record);
    }

    pub fn remove(&mut self, allocation: &T, start: u64) {
        let key = (start, std::ptr::from_ref(allocation).addr());
        self.own.remove(&key).or_else(|| self.foreign.remove(&key));
    }

    /// An allocation that holds `bytes`, and that is writable if `write` asks for it.
    pub fn find(&self, Range { start, end }: Range<u64>, write: bool) -> Option<Arc<T>> {
        let last = (start, usize::MAX);
        let fit = |(_, record): (_, &Record<T>)| {
            (end <= record.end && (record.writable || !write))
                .then(|| record.allocation.upgrade())?
        };
        (self.own.range(..=last).next_back().and_then(fit)).or_else(|| {
            let first = (start.saturating_sub(self.longest_foreign), 0);
            self.foreign.range(first..=last).rev().find_map(fit)
        })
    }
}
