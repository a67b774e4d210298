//! The GPU's memory. No address is ever used twice, so that a use after a free always shows.

use std::collections::BTreeMap;
use std::ptr::with_exposed_provenance_mut;
use std::sync::{LazyLock, Mutex, MutexGuard};

use graphfuse_sys::*;

use crate::call::{Outcome, complain, lock, require};

pub(crate) const TOTAL: usize = 4 << 30;
const ADDRESSES: usize = 1 << 40;
const PAGE: usize = 4096;
pub(crate) const VARIABLE_BYTES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    Device,
    Pinned,
    Pool,
    /// A module's.
    Variable,
}

pub(crate) struct Memory {
    first: u64,
    next: u64,
    pub live: BTreeMap<u64, (usize, Origin)>,
}

pub(crate) fn memory() -> MutexGuard<'static, Memory> {
    static MEMORY: LazyLock<Mutex<Memory>> = LazyLock::new(|| {
        let first = map(0, ADDRESSES, libc::PROT_NONE);
        Mutex::new(Memory {
            first,
            next: first,
            live: BTreeMap::new(),
        })
    });
    lock(&MEMORY)
}

/// Fresh pages, at `address` unless that is 0.
fn map(address: u64, bytes: usize, rights: i32) -> u64 {
    let fixed = if address == 0 { 0 } else { libc::MAP_FIXED };
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | fixed;
    // SAFETY: a fixed address lies in the range that this module has reserved.
    let pages = unsafe {
        libc::mmap(
            with_exposed_provenance_mut(address as usize),
            bytes,
            rights,
            flags,
            -1,
            0,
        )
    };
    assert_ne!(pages, libc::MAP_FAILED);
    pages.expose_provenance() as u64
}

impl Memory {
    pub fn free_bytes(&self) -> usize {
        let on_device = self.live.values().filter(|it| it.1 != Origin::Pinned);
        TOTAL.saturating_sub(on_device.map(|it| it.0).sum())
    }

    /// Addresses with nothing behind them yet.
    pub fn reserve(&mut self, bytes: usize) -> Outcome<u64> {
        require(bytes > 0)?;
        if bytes > TOTAL || bytes > 1 << 20 && bytes > self.free_bytes() {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        let address = self.next;
        self.next += (bytes.next_multiple_of(PAGE) + PAGE) as u64;
        Ok(address)
    }

    pub fn commit(&mut self, address: u64, bytes: usize, origin: Origin) {
        map(address, bytes, libc::PROT_READ | libc::PROT_WRITE);
        // The driver gives no zeros either.
        // SAFETY: the pages have just been mapped.
        unsafe {
            with_exposed_provenance_mut::<u8>(address as usize).write_bytes(0xcd, bytes.min(PAGE))
        };
        self.live.insert(address, (bytes, origin));
    }

    pub fn allocate(&mut self, bytes: usize, origin: Origin) -> Outcome<u64> {
        (self.reserve(bytes)).inspect(|&address| self.commit(address, bytes, origin))
    }

    pub fn free(&mut self, address: u64, origin: Origin) -> Outcome {
        match self.live.remove(&address) {
            Some((bytes, found)) if found == origin => _ = map(address, bytes, libc::PROT_NONE),
            _ => {
                return Err(complain(format_args!(
                    "{address:#x} is not such an allocation"
                )));
            }
        }
        Ok(())
    }

    pub fn find(&self, address: u64) -> Option<(u64, usize, Origin)> {
        let (&start, &(bytes, origin)) = self.live.range(..=address).next_back()?;
        (address < start + bytes as u64).then_some((start, bytes, origin))
    }

    /// Whether it is, or once was, ours.
    pub fn covers(&self, address: u64) -> bool {
        (self.first..self.first + ADDRESSES as u64).contains(&address)
    }
}

/// Every module's every variable is this one.
pub(crate) fn variable() -> u64 {
    static ADDRESS: LazyLock<Outcome<u64>> =
        LazyLock::new(|| memory().allocate(VARIABLE_BYTES, Origin::Variable));
    ADDRESS.unwrap_or_default()
}

/// The first of these bytes, which must lie in one live allocation.
pub(crate) fn touch(address: u64, bytes: usize) -> Outcome<*mut u8> {
    match memory().find(address) {
        Some((start, len, _)) if bytes as u64 <= start + len as u64 - address => {
            Ok(with_exposed_provenance_mut(address as usize))
        }
        _ => Err(complain(format_args!(
            "{bytes} bytes at {address:#x} are not live"
        ))),
    }
}
