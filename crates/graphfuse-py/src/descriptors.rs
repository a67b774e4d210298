//! Checking descriptors against the arrays that came with them.
//!
//! The library would accept any memory that is wrapped at the moment, another batch's too.

use std::fmt::Display;

use graphfuse::{Buffer, CUDA_MEMSET_NODE_PARAMS, CopyParams, Device, Entry, internal};
use graphfuse_plan::rules::{self, Rule, Violation};
use graphfuse_plan::{Op, Region};
use pyo3::pybacked::PyBackedBytes;

use crate::error::{Error, Result};
use crate::rows::Rows;

/// Descriptors that have passed, and the memory that they point into.
pub(crate) struct Descriptors {
    bytes: PyBackedBytes,
    are_copies: bool,
    _memory: Vec<Buffer<u8>>,
}

/// Arrays by ascending start: each start, and the array that reaches furthest from there.
struct Areas(Vec<(u64, Region)>);

impl Areas {
    fn new<'a>(arrays: impl Iterator<Item = &'a Rows>) -> Result<Self> {
        let mut regions = arrays.map(Rows::region).collect::<Result<Vec<_>>>()?;
        regions.sort_unstable_by_key(Region::start);
        let furthest = regions.iter().scan(None::<Region>, |best, &region| {
            let further = best.filter(|best| best.end() >= region.end());
            Some((region.start(), *best.insert(further.unwrap_or(region))))
        });
        Ok(Self(furthest.collect()))
    }

    fn check(&self, side: Region, field: &'static str, kind: &str) -> Verdict {
        let start = side.start();
        let before = &self.0[..self.0.partition_point(|area| area.0 <= start)];
        let Some((_, array)) = before.last().filter(|area| start < area.1.end()) else {
            return Err(Violation::new(
                Rule::Bounds,
                field,
                format_args!("is {start:#x}, which lies in no {kind} of `memory`"),
                "list the array that it points into in `memory`",
            ));
        };
        rules::check_bounds(
            field,
            start - array.start(),
            side.end() - start,
            array.bytes(),
            format_args!("the array at {:#x}", array.start()),
        )
    }
}

type Verdict = std::result::Result<(), Violation>;

fn entries(bytes: &[u8], are_copies: bool) -> impl ExactSizeIterator<Item = Entry> {
    let size = match are_copies {
        true => size_of::<CopyParams>(),
        false => size_of::<CUDA_MEMSET_NODE_PARAMS>(),
    };
    bytes.chunks_exact(size).map(move |bytes| match are_copies {
        true => bytemuck::pod_read_unaligned::<CopyParams>(bytes).into(),
        false => bytemuck::pod_read_unaligned::<CUDA_MEMSET_NODE_PARAMS>(bytes).into(),
    })
}

fn check(entries: impl Iterator<Item = Entry>, memory: &[Rows]) -> Result<()> {
    let writable = Areas::new(memory.iter().filter(|array| array.is_writable()))?;
    let readable = Areas::new(memory.iter())?;
    let check = |op: Op| {
        writable.check(op.dst(), "dst", "writable array")?;
        op.src()
            .map_or(Ok(()), |src| readable.check(src, "src", "array"))?;
        rules::check_apart(&op)
    };
    for (index, entry) in entries.enumerate() {
        let refuse =
            |why: &dyn Display| Error::invalid(format_args!("descriptors[{index}]: {why}"));
        let op = internal::shape(&entry).map_err(|why| refuse(&why))?;
        op.map_or(Ok(()), check).map_err(|why| refuse(&why))?;
    }
    Ok(())
}

impl Descriptors {
    /// Each of `memory` is one row.
    pub fn new(
        device: &Device,
        bytes: PyBackedBytes,
        are_copies: bool,
        memory: Vec<Rows>,
    ) -> Result<Self> {
        check(entries(&bytes, are_copies), &memory)?;
        let memory = memory.into_iter().map(|array| array.wrap(device));
        Ok(Self {
            bytes,
            are_copies,
            _memory: memory.collect::<Result<_>>()?,
        })
    }

    pub fn entries(&self) -> impl ExactSizeIterator<Item = Entry> {
        entries(&self.bytes, self.are_copies)
    }
}
