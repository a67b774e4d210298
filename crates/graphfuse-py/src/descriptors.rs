//! Checking descriptors against the arrays that came with them.
//!
//! The library would accept any memory that is wrapped at the moment, another batch's too.

use graphfuse::{Buffer, CUDA_MEMSET_NODE_PARAMS, CopyParams, Device, Entry, Pod};
use graphfuse_plan::rules::{self, Rule, Violation};
use graphfuse_plan::{Op, Region};

use crate::error::{Error, Result};
use crate::rows::Rows;

/// Descriptors that have passed, and the memory that they point into.
pub(crate) struct Descriptors {
    fills: Vec<CUDA_MEMSET_NODE_PARAMS>,
    copies: Vec<CopyParams>,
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

    fn check(&self, side: Region, field: &'static str, kind: &str) -> Verdict<()> {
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

type Verdict<T> = std::result::Result<T, Violation>;
type Shape = std::result::Result<Op, Vec<Violation>>;

fn fill_shape(fill: &CUDA_MEMSET_NODE_PARAMS) -> Shape {
    rules::Fill {
        dst: fill.dst,
        pitch: fill.pitch as u64,
        value: fill.value.into(),
        element_size: fill.element_size.into(),
        width: fill.width as u64,
        height: fill.height as u64,
    }
    .check("dst")
}

fn copy_shape(copy: &CopyParams) -> Shape {
    rules::Copy {
        dst: copy.dst,
        dst_pitch: copy.dst_pitch as u64,
        src: copy.src,
        src_pitch: copy.src_pitch as u64,
        width: copy.width as u64,
        height: copy.height as u64,
    }
    .check(["dst", "src"])
}

fn read<T: Pod>(bytes: &[u8], memory: &[Rows], shape: fn(&T) -> Shape) -> Result<Vec<T>> {
    let writable = Areas::new(memory.iter().filter(|array| array.is_writable()))?;
    let readable = Areas::new(memory.iter())?;
    let check = |descriptor| {
        let op = shape(descriptor).map_err(|mut broken| broken.swap_remove(0))?;
        writable.check(op.dst(), "dst", "writable array")?;
        op.src()
            .map_or(Ok(()), |src| readable.check(src, "src", "array"))?;
        rules::check_apart(&op)
    };
    let descriptors = bytemuck::pod_collect_to_vec(bytes);
    for (index, descriptor) in descriptors.iter().enumerate() {
        check(descriptor)
            .map_err(|broken| Error::invalid(format_args!("descriptors[{index}]: {broken}")))?;
    }
    Ok(descriptors)
}

impl Descriptors {
    /// Each of `memory` is one row.
    pub fn new(device: &Device, bytes: &[u8], copies: bool, memory: Vec<Rows>) -> Result<Self> {
        let (fills, copies) = match copies {
            false => (read(bytes, &memory, fill_shape)?, Vec::new()),
            true => (Vec::new(), read(bytes, &memory, copy_shape)?),
        };
        let memory = memory.into_iter().map(|array| array.wrap(device));
        Ok(Self {
            fills,
            copies,
            _memory: memory.collect::<Result<_>>()?,
        })
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let fills = self.fills.iter().map(Entry::from);
        fills.chain(self.copies.iter().map(Entry::from))
    }
}
