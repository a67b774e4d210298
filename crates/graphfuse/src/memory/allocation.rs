//! A range of addresses that stays valid for as long as anything holds it.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr::with_exposed_provenance_mut;
use std::sync::{Arc, Mutex, OnceLock};

use graphfuse_plan::{Region, graph::Place};

use super::gate::Gate;
use crate::device::State;
use crate::{Error, ErrorKind, Result};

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
    /// Present where the host reads and writes the bytes directly.
    pub(super) gate: Option<Gate>,
    storage: Storage,
}

enum Storage {
    Heap {
        base: usize,
        layout: Layout,
    },
    Driver,
    /// The mutex only makes the owner `Sync`.
    Foreign {
        _owner: Mutex<Box<dyn Send>>,
    },
    /// It exists only while the graph with this id runs, and its addresses are made up.
    Scratch(u64),
    Nothing,
}

impl Allocation {
    /// Zeroed memory of the device or, if `pinned`, host memory that the device can reach.
    pub fn new(state: &'static State, bytes: usize, pinned: bool) -> Result<Arc<Self>> {
        let (start, storage) = match &state.cuda {
            _ if bytes == 0 => (ALIGNMENT as u64, Storage::Nothing),
            None => heap(bytes)?,
            Some(context) => {
                let start = context.allocate(bytes, pinned);
                (
                    start.map_err(|error| error.at(format_args!("allocating {bytes} bytes")))?,
                    Storage::Driver,
                )
            }
        };
        let place = if pinned {
            Place::Pinned
        } else {
            Place::Device(state.device().ordinal().unwrap_or(0))
        };
        Ok(Self::register(
            state,
            start,
            bytes as u64,
            true,
            place,
            storage,
        ))
    }

    /// # Safety
    /// As for [`Device::wrap`](crate::Device::wrap).
    pub unsafe fn foreign(
        state: &'static State,
        start: u64,
        bytes: u64,
        access: Access,
        place: Place,
        owner: Box<dyn Send>,
    ) -> Arc<Self> {
        let storage = Storage::Foreign {
            _owner: Mutex::new(owner),
        };
        Self::register(
            state,
            start,
            bytes,
            access == Access::ReadWrite,
            place,
            storage,
        )
    }

    /// Stands for the memory of an allocation node. No descriptor can name it.
    pub fn scratch(state: &'static State, graph: u64, start: u64, bytes: u64) -> Arc<Self> {
        Arc::new(Self {
            state,
            start,
            bytes,
            writable: true,
            place: Place::Device(state.device().ordinal().unwrap_or(0)),
            pitched: OnceLock::new(),
            gate: None,
            storage: Storage::Scratch(graph),
        })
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
    pub fn is_gated(&self) -> bool {
        self.gate.is_some()
    }

    fn register(
        state: &'static State,
        start: u64,
        bytes: u64,
        writable: bool,
        place: Place,
        storage: Storage,
    ) -> Arc<Self> {
        let gate = (state.cuda.is_none() || place == Place::Pinned).then(Gate::default);
        let allocation = Arc::new(Self {
            state,
            start,
            bytes,
            writable,
            place,
            pitched: OnceLock::new(),
            gate,
            storage,
        });
        state.registry.insert(&allocation);
        allocation
    }

    pub fn is_foreign(&self) -> bool {
        matches!(self.storage, Storage::Foreign { .. })
    }

    #[inline]
    pub fn holds(&self, region: &Region) -> bool {
        self.start <= region.start() && region.end() <= self.start + self.bytes
    }
}

fn heap(bytes: usize) -> Result<(u64, Storage)> {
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
            Storage::Heap { base, layout },
        )),
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.state.registry.remove(self);
        let (start, pinned) = (self.start, self.place == Place::Pinned);
        match (
            std::mem::replace(&mut self.storage, Storage::Nothing),
            &self.state.cuda,
        ) {
            // SAFETY: `heap` allocated it with this layout, and CPU work holds its memory until it ends.
            (Storage::Heap { base, layout }, _) => unsafe {
                alloc::dealloc(with_exposed_provenance_mut(base), layout)
            },
            (Storage::Driver, Some(context)) => {
                // SAFETY: `allocate` gave the address, and no new work can name it.
                context.retire(move || unsafe { context.free(start, pinned) })
            }
            (owner @ Storage::Foreign { .. }, Some(context)) => context.retire(move || drop(owner)),
            _ => {}
        }
    }
}
