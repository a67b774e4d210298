//! A range of addresses that stays valid for as long as anything holds it.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use graphfuse_plan::{Region, graph::Place};

use super::registry::Registry;
use crate::device::{Gpu, PerDevice, State};
use crate::mutex::{Owner, lock};
use crate::{Error, ErrorKind, Result, driver};

/// What every allocation's address is a multiple of, on both devices.
pub(crate) const ALIGNMENT: usize = 256;

/// What graphfuse may do with another library's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Copy from it.
    Read,
    /// Copy from it, copy to it and fill it.
    ReadWrite,
}

/// Launches hold no reference to this. Instead, a GPU's memory is freed only once all the work that
/// was under way at the drop has finished.
pub(crate) struct Allocation {
    pub state: &'static State,
    pub start: u64,
    pub bytes: u64,
    pub writable: bool,
    pub place: Place,
    /// The row and the rows of a pitched allocation, the rest of which is padding.
    pub pitched: OnceLock<(usize, usize)>,
    exposures: AtomicUsize,
    storage: Storage,
}

enum Storage {
    Heap {
        _memory: Heap,
    },
    Driver {
        _memory: driver::Memory,
    },
    Foreign {
        _owner: Owner,
    },
    /// It exists only while the graph with this id runs, and its addresses are made up.
    Scratch(u64),
    Nothing,
}

struct Heap {
    base: usize,
    layout: Layout,
}

/// While this lives, a graph that another library launches may write the allocation at any time.
pub(crate) struct Exposure(Arc<Allocation>);

impl Exposure {
    pub(super) fn new(allocation: &Arc<Allocation>) -> Self {
        allocation.exposures.fetch_add(1, Ordering::AcqRel);
        Self(allocation.clone())
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        self.0.exposures.fetch_sub(1, Ordering::AcqRel);
    }
}

fn registry(state: &State) -> &'static Mutex<Registry<Allocation>> {
    static REGISTRIES: PerDevice<Mutex<Registry<Allocation>>> = PerDevice::new();
    REGISTRIES.of(state).get_or_init(Mutex::default)
}

impl Allocation {
    /// Zeroed memory of the device or, if `pinned`, host memory that the device can reach.
    pub fn new(state: &'static State, bytes: usize, pinned: bool) -> Result<Arc<Self>> {
        let (start, storage) = match &state.gpu {
            _ if bytes == 0 => (ALIGNMENT as u64, Storage::Nothing),
            None => state.refuse_in_callback().and_then(|()| on_heap(bytes))?,
            Some(gpu) => on_gpu(gpu, bytes, pinned)
                .map_err(|error| error.at(format_args!("allocating {bytes} bytes")))?,
        };
        let mut allocation = Self::of(state, start, bytes as u64, storage);
        if pinned {
            allocation.place = Place::Pinned;
        }
        Ok(allocation.register())
    }

    /// # Safety
    /// As for [`Device::wrap`](crate::Device::wrap).
    pub unsafe fn foreign(
        state: &'static State,
        start: u64,
        bytes: u64,
        access: Access,
        place: Place,
        owner: Owner,
    ) -> Arc<Self> {
        let mut allocation = Self::of(state, start, bytes, Storage::Foreign { _owner: owner });
        (allocation.writable, allocation.place) = (access == Access::ReadWrite, place);
        allocation.register()
    }

    /// Stands for many pieces of memory that lie within `bytes`. No descriptor can name it.
    ///
    /// # Safety
    /// As for [`Device::wrap`](crate::Device::wrap), for each window that is made of it.
    pub unsafe fn spanning(state: &'static State, bytes: Range<u64>, owner: Owner) -> Arc<Self> {
        let storage = Storage::Foreign { _owner: owner };
        Arc::new(Self::of(
            state,
            bytes.start,
            bytes.end - bytes.start,
            storage,
        ))
    }

    /// Stands for the memory of an allocation node. No descriptor can name it.
    pub fn scratch(state: &'static State, graph: u64, start: u64, bytes: u64) -> Arc<Self> {
        Arc::new(Self::of(state, start, bytes, Storage::Scratch(graph)))
    }

    /// One of the device's that holds `bytes`, and that is writable if `write` asks for it.
    pub fn find(state: &State, bytes: Range<u64>, write: bool) -> Option<Arc<Self>> {
        lock(registry(state)).find(bytes, write)
    }

    /// The id of the graph that allocates it, if one does.
    #[inline]
    pub fn scratch_of(&self) -> Option<u64> {
        match self.storage {
            Storage::Scratch(graph) => Some(graph),
            _ => None,
        }
    }

    /// All but a graph's own nodes must ask this before they use a buffer's address.
    #[inline]
    pub fn refuse_scratch(&self) -> Result<()> {
        match self.scratch_of() {
            None => Ok(()),
            Some(_) => Err(Error::invalid(
                "the buffer comes from Graph::alloc, and exists only while that graph runs",
                "use it in that graph's nodes, and copy what must last to a buffer from Device::alloc",
            )),
        }
    }

    /// Whether the host may touch the bytes directly, so that work on them needs a lock.
    #[inline]
    pub fn is_host_memory(&self) -> bool {
        self.place == Place::Pinned || self.state.gpu.is_none() && self.scratch_of().is_none()
    }

    /// Only a holder of the lock can begin an [`Exposure`].
    pub(super) fn is_exposed(&self) -> bool {
        self.exposures.load(Ordering::Acquire) > 0
    }

    fn of(state: &'static State, start: u64, bytes: u64, storage: Storage) -> Self {
        Self {
            state,
            start,
            bytes,
            writable: true,
            place: Place::Device(state.device().ordinal().unwrap_or(0)),
            pitched: OnceLock::new(),
            exposures: 0.into(),
            storage,
        }
    }

    fn register(self) -> Arc<Self> {
        let (bytes, it) = (self.start..self.start + self.bytes, Arc::new(self));
        lock(registry(it.state)).insert(&it, bytes, it.writable, it.is_foreign());
        it
    }

    pub fn is_foreign(&self) -> bool {
        matches!(self.storage, Storage::Foreign { .. })
    }

    #[inline]
    pub fn holds(&self, region: &Region) -> bool {
        self.start <= region.start() && region.end() <= self.start + self.bytes
    }
}

fn on_gpu(gpu: &Gpu, bytes: usize, pinned: bool) -> Result<(u64, Storage)> {
    gpu.collect();
    let mut memory = gpu.allocate(bytes, pinned)?;
    memory.zero()?;
    Ok((memory.address(), Storage::Driver { _memory: memory }))
}

fn on_heap(bytes: usize) -> Result<(u64, Storage)> {
    let failed = || {
        Error::new(
            ErrorKind::OutOfMemory,
            format_args!("the host cannot allocate {bytes} bytes"),
            "ask for less",
        )
    };
    // With a small alignment the zeros come from the operating system, a page at a time as needed.
    let layout = Layout::array::<u8>(bytes.saturating_add(ALIGNMENT)).map_err(|_| failed())?;
    // SAFETY: the size is not zero.
    match unsafe { alloc::alloc_zeroed(layout) }.expose_provenance() {
        0 => Err(failed()),
        base => Ok((
            base.next_multiple_of(ALIGNMENT) as u64,
            Storage::Heap {
                _memory: Heap { base, layout },
            },
        )),
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: `on_heap` allocated it with this layout, and the CPU's work holds its memory until it ends.
        unsafe { alloc::dealloc(with_exposed_provenance_mut(self.base), self.layout) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        lock(registry(self.state)).remove(self, self.start);
        if let (Some(gpu), Storage::Driver { .. } | Storage::Foreign { .. }) =
            (&self.state.gpu, &self.storage)
        {
            let storage = std::mem::replace(&mut self.storage, Storage::Nothing);
            gpu.retire(move || drop(storage));
        }
    }
}
