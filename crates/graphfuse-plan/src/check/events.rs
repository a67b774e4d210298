//! What one node of a segment does to one region.

use crate::{NodeId, Region};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Use {
    Read,
    /// May read, write or leave each byte.
    Touch,
    /// Writes every byte, with this pattern if that is known.
    Write(Option<u64>),
    /// A write that the optimised plan leaves out.
    Dropped(Option<u64>),
    /// A read that the optimised plan leaves out, since it takes the bytes to hold this pattern.
    Assumed(u64),
}

#[derive(Clone, Copy)]
pub(super) struct Event {
    pub region: Region,
    pub what: Use,
    pub node: NodeId,
}
