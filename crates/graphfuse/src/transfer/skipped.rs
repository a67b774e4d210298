//! What the device left undone.

use crate::Error;

/// What a [`Table`](crate::Table) left undone.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Skipped {
    /// The number of bad entries.
    pub count: u64,
    /// Why, for up to 64 of them, in the order of their indices.
    pub reasons: Vec<Error>,
    /// The highest count that was above the table's capacity. Only the entries that exist were run.
    pub excess_count: Option<u32>,
}

impl Skipped {
    /// Whether every entry ran.
    pub fn is_empty(&self) -> bool {
        self.count == 0 && self.excess_count.is_none()
    }
}
