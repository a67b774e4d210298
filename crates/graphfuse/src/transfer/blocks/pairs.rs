//! What a pair of indices means, and the log of those that were skipped.

use bytemuck::{Pod, Zeroable};

use crate::{Error, Result, Skipped};

const LOGGED: usize = 64;
pub(super) const MAX_PAIRS: usize = 1 << 20;

/// An index of a [`BlockCopy`](crate::BlockCopy)'s pairs in device memory: `i32` or `i64`.
pub trait BlockIndex: Pod + Into<i64> + sealed::Sealed {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for i32 {}
    impl Sealed for i64 {}
}

impl BlockIndex for i32 {}
impl BlockIndex for i64 {}

/// Pairs in device memory.
#[derive(Clone, Copy)]
pub(super) struct Placed {
    pub address: u64,
    pub count: usize,
    /// Whether an index has 64 bits.
    pub wide: bool,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Log {
    pub skipped: u64,
    /// A pair's place, its source and its destination.
    records: [[i64; 3]; LOGGED],
}

pub(super) fn check_count(count: usize) -> Result<()> {
    if count <= MAX_PAIRS {
        return Ok(());
    }
    Err(Error::invalid(
        format_args!("there are {count} pairs, but the limit is {MAX_PAIRS}"),
        "split them over several calls",
    ))
}

/// `None` for a pair that does nothing.
pub(super) fn check(place: usize, [src, dst]: [i64; 2], blocks: u32) -> Result<Option<[i32; 2]>> {
    if src == dst {
        return Ok(None);
    }
    for (side, index) in [("source", src), ("destination", dst)] {
        if !(0..blocks.into()).contains(&index) {
            return Err(Error::invalid(
                format_args!("its {side} is block {index}, but a layer has {blocks} blocks"),
                "count blocks from 0; to pad a list, use pairs of two equal indices",
            )
            .at_entry(place));
        }
    }
    Ok(Some([src as i32, dst as i32]))
}

impl Log {
    pub fn push(&mut self, place: usize, [src, dst]: [i64; 2]) {
        if let Some(record) = self.records.get_mut(self.skipped as usize) {
            *record = [place as i64, src, dst];
        }
        self.skipped += 1;
    }

    pub fn explain(mut self, blocks: u32) -> Skipped {
        let records = &mut self.records[..self.skipped.min(LOGGED as u64) as usize];
        records.sort_unstable();
        let reason =
            |&[place, src, dst]: &[i64; 3]| check(place as usize, [src, dst], blocks).err();
        Skipped {
            count: self.skipped,
            reasons: records.iter().filter_map(reason).collect(),
            excess_count: None,
        }
    }
}
