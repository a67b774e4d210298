//! A batch that grows call by call, and is prepared when it first runs.

use graphfuse::{Buffer, Device, Entry, internal};
use graphfuse_plan::Region;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::call::call;
use crate::descriptors::Descriptors;
use crate::device::{Stream, open};
use crate::error::Result;
use crate::plain::Tensors;
use crate::rows::Rows;
use crate::shared::Shared;

#[pyclass(frozen, module = "graphfuse._native")]
pub(crate) struct Batch(Shared<State>);

struct State {
    device: Device,
    parts: Vec<Part>,
    prepared: Option<graphfuse::Batch>,
}

enum Part {
    Entries(Vec<Entry>),
    Descriptors(Descriptors),
}

impl State {
    #[inline]
    fn prepared(&mut self) -> Result<&mut graphfuse::Batch> {
        Ok(match &mut self.prepared {
            Some(prepared) => prepared,
            unprepared => {
                let entries = self.parts.iter().flat_map(Part::entries);
                // Told their number, the library takes no more memory than they need.
                let left = self.parts.iter().map(|part| part.entries().len()).sum();
                unprepared.insert(self.device.batch(Counted { entries, left })?)
            }
        })
    }
}

impl Part {
    fn entries(&self) -> Box<dyn ExactSizeIterator<Item = Entry> + '_> {
        match self {
            Self::Entries(entries) => Box::new(entries.iter().cloned()),
            Self::Descriptors(descriptors) => Box::new(descriptors.entries()),
        }
    }
}

struct Counted<I> {
    entries: I,
    left: usize,
}

impl<I: Iterator> Iterator for Counted<I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<I::Item> {
        self.left = self.left.saturating_sub(1);
        self.entries.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

/// `value` has `size` bytes, to which the rows are aligned.
fn fill(dst: Buffer<u8>, value: u64, size: u8) -> Result<Entry> {
    Ok(match size {
        1 => Entry::fill(dst, value as u8),
        2 => Entry::fill(dst.cast()?, value as u16),
        4 => Entry::fill(dst.cast()?, value as u32),
        _ => Entry::fill(dst.cast()?, value),
    })
}

impl Batch {
    fn push(
        &self,
        py: Python<'_>,
        part: impl FnOnce(&Device) -> Result<Part> + Send,
    ) -> Result<()> {
        self.0.with(py, |state| {
            state.parts.push(part(&state.device)?);
            state.prepared = None;
            Ok(())
        })
    }
}

#[pymethods]
impl Batch {
    #[new]
    fn new(py: Python<'_>, device: Option<u32>) -> Result<Self> {
        Ok(Self(Shared::new(State {
            device: call(py, |_| open(device))?,
            parts: Vec::new(),
            prepared: None,
        })))
    }

    fn fill(&self, py: Python<'_>, fills: Vec<(Rows, u64, u8)>) -> Result<()> {
        self.push(py, |device| {
            let entry = |(dst, value, size): (Rows, _, _)| fill(dst.wrap(device)?, value, size);
            let entries = fills.into_iter().map(entry).collect::<Result<_>>();
            entries.map(Part::Entries)
        })
    }

    fn copy(&self, py: Python<'_>, copies: Vec<(Rows, Rows)>) -> Result<()> {
        self.push(py, |device| {
            let entry =
                |(dst, src): (Rows, Rows)| Ok(Entry::copy(dst.wrap(device)?, src.wrap(device)?));
            let entries = copies.into_iter().map(entry).collect::<Result<_>>();
            entries.map(Part::Entries)
        })
    }

    /// Appends copying `src` to `dst`, or else zeroing `dst`, and tells whether it could. `owner` holds both.
    #[allow(unsafe_code)]
    fn push_plain(
        &self,
        py: Python<'_>,
        dst: &Tensors,
        src: Option<&Tensors>,
        owner: Py<PyAny>,
    ) -> Result<bool> {
        self.0.with(py, |state| {
            let device = &state.device;
            let is_pinned =
                |it: Region| internal::is_pinned(device, it.start()..it.end()).unwrap_or(false);
            let Some(ops) = dst.ops(src, device.ordinal(), is_pinned) else {
                return Ok(false);
            };
            // SAFETY: each side lies within a storage that the device reaches. The package holds those
            // with `owner`, or runs the batch only while they are alive.
            state.parts.push(Part::Entries(unsafe {
                internal::entries(device, &ops, owner)
            }));
            state.prepared = None;
            Ok(true)
        })
    }

    fn add(
        &self,
        py: Python<'_>,
        bytes: PyBackedBytes,
        copies: bool,
        memory: Vec<Rows>,
    ) -> Result<()> {
        self.push(py, |device| {
            Descriptors::new(device, bytes, copies, memory).map(Part::Descriptors)
        })
    }

    fn fence(&self, py: Python<'_>) -> Result<()> {
        self.push(py, |_| Ok(Part::Entries(vec![Entry::fence()])))
    }

    fn launches(&self, py: Python<'_>) -> Result<usize> {
        self.0.with(py, |state| Ok(state.prepared()?.launches()?))
    }

    fn run(&self, py: Python<'_>, stream: Option<&Stream>) -> Result<()> {
        self.0.with(py, |state| {
            let stream = Stream::or_default(stream, &state.device)?;
            Ok(state.prepared()?.run_on(stream)?)
        })
    }

    fn replay(&self, py: Python<'_>, stream: Option<&Stream>) -> Result<()> {
        self.0.with(py, |state| {
            let stream = Stream::or_default(stream, &state.device)?;
            Ok(state.prepared()?.replay_on(stream)?)
        })
    }
}
