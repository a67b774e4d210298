//! Block copies by pairs of indices.

use graphfuse::Buffer;
use pyo3::prelude::*;

use crate::call::call;
use crate::device::{Stream, open};
use crate::error::Result;
use crate::rows::Rows;
use crate::shared::Shared;

#[pyclass(frozen, module = "graphfuse._native")]
pub(crate) struct BlockCopy(Shared<State>);

struct State {
    copy: graphfuse::BlockCopy,
    /// The last pairs on the GPU. Callers reuse one array, and wrapping it costs more than a launch.
    pairs: Option<(usize, Buffer<u8>)>,
}

#[pymethods]
impl BlockCopy {
    #[new]
    fn new(py: Python<'_>, device: Option<u32>, layers: Vec<Rows>) -> Result<Self> {
        call(py, |_| -> Result<_> {
            let device = open(device)?;
            let layers = layers.into_iter().map(|layer| layer.wrap(&device));
            Ok(device.block_copy(layers.collect::<Result<Vec<_>>>()?)?)
        })
        .map(|copy| Self(Shared::new(State { copy, pairs: None })))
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

    /// `pairs` is one row of indices, which have 64 bits if `wide` and else 32. `storage` tells apart
    /// owners that can hand an address on while we hold them.
    fn run_indirect(
        &self,
        py: Python<'_>,
        pairs: Rows,
        wide: bool,
        storage: usize,
        stream: Option<&Stream>,
    ) -> Result<()> {
        self.0.with(py, |State { copy, pairs: last }| {
            let (stream, now) = (Stream::or_default(stream, copy.device())?, pairs.region()?);
            let pairs = match last {
                Some((owner, last))
                    if (*owner, last.address(), last.len() as u64)
                        == (storage, now.start(), now.row()) =>
                {
                    last
                }
                _ => &mut last.insert((storage, pairs.wrap(copy.device())?)).1,
            };
            Ok(match wide {
                true => copy.run_indirect_on(&pairs.cast::<[i64; 2]>()?, stream),
                false => copy.run_indirect_on(&pairs.cast::<[i32; 2]>()?, stream),
            }?)
        })
    }

    fn skipped(&self, py: Python<'_>) -> Result<(u64, Vec<String>)> {
        let skipped = self.0.with(py, |state| Ok(state.copy.skipped()?))?;
        let reasons = skipped.reasons.iter().map(ToString::to_string);
        Ok((skipped.count, reasons.collect()))
    }
}
