//! Block copies.

use graphfuse::{BlockMap, Buffer, internal};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::call::call;
use crate::device::{Stream, open};
use crate::error::Result;
use crate::rows::Rows;
use crate::shared::Shared;

#[pyclass(frozen, module = "graphfuse._native")]
pub(crate) struct BlockCopy(Shared<State>);

struct State {
    copy: graphfuse::BlockCopy,
    /// The last map on the GPU. Callers reuse one array, and wrapping it costs more than a launch.
    map: Option<(usize, Buffer<u8>)>,
}

/// Bytes on a device that never change.
#[pyclass(frozen, module = "graphfuse._native")]
pub(crate) struct Constant {
    #[pyo3(get)]
    address: u64,
    _memory: Shared<Buffer<u8>>,
}

#[pymethods]
impl Constant {
    #[new]
    fn new(py: Python<'_>, device: Option<u32>, bytes: &[u8]) -> Result<Self> {
        call(py, |_| {
            let memory = open(device)?.upload(bytes)?;
            Ok(Self {
                address: memory.address(),
                _memory: Shared::new(memory),
            })
        })
    }
}

#[pymethods]
impl BlockCopy {
    /// It reports what it skips together with `sibling`.
    #[new]
    fn new(
        py: Python<'_>,
        device: Option<u32>,
        layers: Vec<Rows>,
        sources: Option<Vec<Rows>>,
        sibling: Option<&Self>,
    ) -> Result<Self> {
        let make = |sibling: Option<&graphfuse::BlockCopy>| {
            let device = open(device)?;
            let wrap = |all: Vec<Rows>| {
                (all.into_iter().map(|it| it.wrap(&device))).collect::<Result<Vec<_>>>()
            };
            let (layers, sources) = (wrap(layers)?, sources.map(wrap).transpose()?);
            Ok(internal::block_copy(
                &device,
                &layers,
                sources.as_deref(),
                sibling,
            )?)
        };
        let copy = match sibling {
            Some(sibling) => sibling.0.with(py, |it| make(Some(&it.copy))),
            None => call(py, |_| make(None)),
        }?;
        Ok(Self(Shared::new(State { copy, map: None })))
    }

    /// `pairs` holds 64-bit indices.
    fn run_bytes(&self, py: Python<'_>, pairs: &[u8], stream: Option<&Stream>) -> Result<()> {
        self.run(py, bytemuck::pod_collect_to_vec(pairs), stream)
    }

    fn run(&self, py: Python<'_>, pairs: Vec<[i64; 2]>, stream: Option<&Stream>) -> Result<()> {
        self.0.with(py, |State { copy, .. }| {
            let stream = Stream::or_default(stream, copy.device())?;
            Ok(copy.run_on(&pairs, stream)?)
        })
    }

    /// `indices` have 64 bits.
    fn gather(&self, py: Python<'_>, indices: &[u8], stream: Option<&Stream>) -> Result<()> {
        self.0.with(py, |State { copy, .. }| {
            let stream = Stream::or_default(stream, copy.device())?;
            Ok(copy.gather_on(&bytemuck::pod_collect_to_vec(indices), stream)?)
        })
    }

    /// `map` is one row of `"pairs"`, `"indices"` or a `"mask"`, whose elements have `size` bytes.
    /// `storage` tells apart owners that can hand an address on while we hold them.
    fn apply(
        &self,
        py: Python<'_>,
        map: Rows,
        kind: (PyBackedStr, u8),
        storage: usize,
        stream: Option<&Stream>,
    ) -> Result<()> {
        self.0.with(py, |State { copy, map: last }| {
            let (stream, now) = (Stream::or_default(stream, copy.device())?, map.region()?);
            let bytes = match last {
                Some((owner, last))
                    if (*owner, last.address(), last.len() as u64)
                        == (storage, now.start(), now.row()) =>
                {
                    last
                }
                _ => &mut last.insert((storage, map.wrap(copy.device())?)).1,
            };
            let map = match (&*kind.0, kind.1) {
                ("pairs", 8) => BlockMap::pairs::<i64>(&bytes.cast()?),
                ("pairs", _) => BlockMap::pairs::<i32>(&bytes.cast()?),
                ("indices", 8) => BlockMap::gather::<i64>(&bytes.cast()?),
                ("indices", _) => BlockMap::gather::<i32>(&bytes.cast()?),
                _ => BlockMap::mask(bytes),
            };
            Ok(copy.apply_on(&map, stream)?)
        })
    }

    fn skipped(&self, py: Python<'_>) -> Result<(u64, Vec<String>)> {
        let skipped = self.0.with(py, |state| Ok(state.copy.skipped()?))?;
        let reasons = skipped.reasons.iter().map(ToString::to_string);
        Ok((skipped.count, reasons.collect()))
    }
}
