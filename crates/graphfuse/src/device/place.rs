//! Where the memory at an address lives.

use std::ops::Range;

use graphfuse_plan::graph::Place;

use crate::driver::{Context, MemoryKind, Pointer};
use crate::{Error, Result};

/// It is an error if this GPU cannot reach it.
pub(crate) fn place_of(context: &'static Context, address: u64) -> Result<Place> {
    let _entered = context.enter_relaxed()?;
    let pointer = Pointer::briefly(address)?;
    match pointer.kind() {
        MemoryKind::Managed => Ok(Place::Managed),
        MemoryKind::Device(ordinal) if ordinal == context.ordinal || pointer.is_reachable() => {
            Ok(Place::Device(ordinal))
        }
        MemoryKind::Pinned if pointer.is_reachable() => Ok(Place::Pinned),
        MemoryKind::Unknown if HostMappings::now().lack(address) => Err(Error::invalid(
            format_args!("no memory is mapped at {address:#x}"),
            "it has been freed or unmapped: take the address again from memory that is alive",
        )),
        _ => Err(Error::invalid(
            format_args!(
                "{address:#x} is not memory that cuda:{} can reach",
                context.ordinal
            ),
            "wrap it on the device that holds it; ordinary host memory belongs to the CPU",
        )),
    }
}

/// Whether all of `bytes` is pinned host memory that the context's kernels can reach.
pub(crate) fn is_pinned(context: &'static Context, bytes: Range<u64>) -> Result<bool> {
    let (_entered, mut next) = (context.enter_relaxed()?, bytes.start);
    while next < bytes.end {
        let pointer = Pointer::in_full(next)?;
        if pointer.kind() != MemoryKind::Pinned || !pointer.is_reachable() {
            return Ok(false);
        }
        // Memory is pinned by the page.
        next = pointer.run().map_or((next | 0xFFF) + 1, |run| run.end);
    }
    Ok(true)
}

/// The addresses that this process can read, in order. Only Linux tells. The driver has one answer
/// for ordinary host memory and for none at all.
pub(crate) struct HostMappings(Option<Vec<Range<u64>>>);

impl HostMappings {
    pub fn now() -> Self {
        let readable = |line: &str| {
            let (range, _) = line
                .split_once(' ')
                .filter(|(_, rights)| rights.starts_with('r'))?;
            let (start, end) = range.split_once('-')?;
            Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
        };
        let text = std::fs::read("/proc/self/maps").ok();
        Self(text.map(|text| {
            String::from_utf8_lossy(&text)
                .lines()
                .filter_map(readable)
                .collect()
        }))
    }

    /// Whether `address` is known to be none of them.
    pub fn lack(&self, address: u64) -> bool {
        self.0.as_ref().is_some_and(|ranges| {
            let next = ranges.get(ranges.partition_point(|range| range.end <= address));
            !next.is_some_and(|range| range.contains(&address))
        })
    }
}

#[test]
#[cfg(target_os = "linux")]
fn the_heap_is_mapped_and_the_first_page_is_not() {
    let (byte, mappings) = (Box::new(0u8), HostMappings::now());
    assert!(!mappings.lack(std::ptr::from_ref(&*byte).addr() as u64));
    assert!(mappings.lack(8) && mappings.lack(u64::MAX));
}
