//! Saying which memory a table may touch.

use bytemuck::Pod;

use super::layout::{Areas, Layout};
use super::run::Table;
use crate::memory::{Use, Window, read_only};
use crate::{Buffer, CUDA_MEMSET_NODE_PARAMS, CopyParams, Device, Error, Result};

/// To find conflicts, the GPU looks each entry up in a tree of each 1,024 before it.
const MAX_ORDERED: usize = 1 << 16;
const MAX_UNORDERED: usize = 1 << 22;

/// What a [`Table`] holds: [`CUDA_MEMSET_NODE_PARAMS`] or [`CopyParams`].
pub trait Descriptor: Pod + sealed::Sealed {}

mod sealed {
    pub trait Sealed {
        const IS_COPY: bool;
    }
}

impl Descriptor for CUDA_MEMSET_NODE_PARAMS {}
impl sealed::Sealed for CUDA_MEMSET_NODE_PARAMS {
    const IS_COPY: bool = false;
}

impl Descriptor for CopyParams {}
impl sealed::Sealed for CopyParams {
    const IS_COPY: bool = true;
}

/// Gathers the memory that a [`Table`]'s entries may touch. An entry must lie inside one buffer.
#[must_use]
pub struct TableBuilder {
    device: Device,
    entries: Window,
    count: Window,
    capacity: usize,
    copies: bool,
    ordered: bool,
    writable: Vec<Window>,
    readable: Vec<Window>,
}

impl Device {
    /// Starts a [`Table`] that runs the first `count[0]` of `entries`, which are at most 65,536.
    pub fn table<D: Descriptor>(&self, entries: &Buffer<D>, count: &Buffer<u32>) -> TableBuilder {
        TableBuilder {
            device: self.clone(),
            entries: entries.window.clone(),
            count: count.window.clone(),
            capacity: entries.len(),
            copies: D::IS_COPY,
            ordered: true,
            writable: Vec::new(),
            readable: Vec::new(),
        }
    }
}

impl TableBuilder {
    /// Lets entries write and read this buffer.
    pub fn write<T: Pod>(mut self, buffer: impl AsRef<Buffer<T>>) -> Self {
        self.writable.push(buffer.as_ref().window.clone());
        self
    }

    /// Lets entries read this buffer.
    pub fn read<T: Pod>(mut self, buffer: impl AsRef<Buffer<T>>) -> Self {
        self.readable.push(buffer.as_ref().window.clone());
        self
    }

    /// Skips the search for entries that depend on one another, and raises the capacity's limit to 4,194,304.
    ///
    /// Where one entry writes bytes that another touches, the bytes that result are unspecified.
    pub fn unordered(mut self) -> Self {
        self.ordered = false;
        self
    }

    /// Checks the buffers, and prepares the table to run.
    pub fn build(self) -> Result<Table> {
        self.check()?;
        let layout = Layout {
            entries: self.entries.start,
            count: self.count.start,
            capacity: self.capacity,
            copies: self.copies,
            ordered: self.ordered,
            writable: Areas::new(self.writable.iter().filter_map(Window::region)),
            readable: Areas::new(
                self.writable
                    .iter()
                    .chain(&self.readable)
                    .filter_map(Window::region),
            ),
        };
        let read = self.all().map(|it| Use::new(&it.allocation, false));
        let written = (self.writable.iter()).map(|it| Use::new(&it.allocation, true));
        let held = read.chain(written).collect();
        Table::new(self.device, layout, held)
    }

    fn all(&self) -> impl Iterator<Item = &Window> {
        [&self.entries, &self.count]
            .into_iter()
            .chain(&self.writable)
            .chain(&self.readable)
    }

    fn check(&self) -> Result<()> {
        let (capacity, device) = (self.capacity, &self.device);
        (self.all()).try_for_each(|window| window.allocation.refuse_scratch())?;
        if capacity
            > if self.ordered {
                MAX_ORDERED
            } else {
                MAX_UNORDERED
            }
        {
            return Err(Error::invalid(
                format_args!(
                    "the table has room for {capacity} entries, but the limit is {MAX_ORDERED}, or {MAX_UNORDERED} if unordered"
                ),
                "give it a slice of the entries, or call unordered() if no entry depends on another",
            ));
        }
        if self.count.bytes() != size_of::<u32>() {
            return Err(Error::invalid(
                format_args!(
                    "the count has {} elements, but must have 1",
                    self.count.bytes() / 4
                ),
                "take a slice of it",
            ));
        }
        if !self.entries.is_contiguous() {
            return Err(Error::invalid(
                "the entries have gaps between their rows",
                "allocate them with Device::alloc",
            ));
        }
        if let Some(other) = self
            .all()
            .map(|window| window.allocation.state.device())
            .find(|other| other != device)
        {
            return Err(Error::invalid(
                format_args!("a buffer is memory of {other}, but the table is for {device}"),
                format_args!("allocate it on {device}"),
            ));
        }
        for (verb, windows) in [("write", &self.writable), ("read", &self.readable)] {
            for (index, window) in windows.iter().enumerate() {
                self.check_area(window, verb == "write")
                    .map_err(|error| error.at(format_args!("buffer {index} to {verb}")))?;
            }
        }
        Ok(())
    }

    fn check_area(&self, window: &Window, writes: bool) -> Result<()> {
        // The gaps of a whole pitched allocation are padding. Those of a view are somebody's data.
        let is_padded = window.allocation.pitched.get() == Some(&(window.row, window.rows));
        if !window.is_contiguous() && !is_padded {
            return Err(Error::invalid(
                "it is a view with gaps, but entries are checked against a start and an end",
                "give the whole buffer, or each row on its own",
            ));
        }
        if writes && !window.allocation.writable {
            return Err(Error::broken(read_only()));
        }
        let meets = |own: &Window| {
            own.region()
                .zip(window.region())
                .is_some_and(|(a, b)| a.start() < b.end() && b.start() < a.end())
        };
        if writes && (meets(&self.entries) || meets(&self.count)) {
            return Err(Error::invalid(
                "it holds the table's own entries or count, which must not change while they run",
                "give a slice that leaves them out",
            ));
        }
        Ok(())
    }
}

impl std::fmt::Debug for TableBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TableBuilder")
            .field("capacity", &self.capacity)
            .finish_non_exhaustive()
    }
}
