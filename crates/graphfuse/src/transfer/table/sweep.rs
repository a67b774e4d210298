//! The launches and the scratch memory of a table that the GPU writes. This mirrors `kernels/table.cu`.

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut, cast_slice};

use super::layout::{Layout, Log};
use crate::Result;
use crate::device::{Gpu, Library, PooledMemory};
use crate::transfer::gpu::Command;

static KERNELS: Library = Library::new(
    concat!(include_str!("../../../kernels/table.ptx"), "\0"),
    &[
        "graphfuse_survey",
        "graphfuse_survey_many",
        "graphfuse_sweep",
    ],
);

const BLOCK: usize = 256;
const FEW_ENTRIES: usize = 3072;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Args {
    entries: u64,
    count: u64,
    writable: u64,
    readable: u64,
    log: u64,
    before: u64,
    totals: u64,
    late: u64,
    writable_count: u32,
    readable_count: u32,
    capacity: u32,
    copies: u32,
    ordered: u32,
    unused: u32,
}

/// Two launches, which share scratch memory and so may not run twice at once.
pub(crate) struct Sweep {
    pub commands: [Command; 2],
    /// It starts with the log.
    scratch: PooledMemory,
}

impl Sweep {
    pub fn new(gpu: &'static Gpu, layout: &Layout) -> Result<Self> {
        let capacity = layout.capacity;
        let mut contents = bytes_of(&Log::zeroed()).to_vec();
        let mut place = |part: &[u8]| {
            contents.extend(part);
            (contents.len() - part.len()) as u64
        };
        let writable = place(cast_slice(&layout.writable.0));
        let readable = place(cast_slice(&layout.readable.0));
        let before = contents.len() as u64;
        let totals = before + 8 * capacity as u64;
        let late = totals + 8 * capacity.div_ceil(BLOCK) as u64;
        contents.resize(late as usize + 4 * capacity, 0);
        let scratch = PooledMemory::new(gpu, &contents)?;

        let log = scratch.address;
        let args = Args {
            entries: layout.entries,
            count: layout.count,
            writable: log + writable,
            readable: log + readable,
            log,
            before: log + before,
            totals: log + totals,
            late: log + late,
            writable_count: layout.writable.0.len() as u32,
            readable_count: layout.readable.0.len() as u32,
            capacity: capacity as u32,
            copies: layout.copies.into(),
            ordered: layout.ordered.into(),
            unused: 0,
        };
        // The count is not known here, so the grids are as large as the GPU runs at once.
        let processors = gpu.context.processors as usize;
        let comparisons = if layout.ordered {
            capacity.div_ceil(32)
        } else {
            0
        };
        let jobs = capacity.div_ceil(BLOCK) * (1 + comparisons);
        let many = layout.ordered && capacity > FEW_ENTRIES;
        let survey = KERNELS.function(gpu, many.into())?;
        let sweep = KERNELS.function(gpu, 2)?;
        let commands = [
            (survey, jobs.clamp(1, 4 * processors)),
            (sweep, 2 * processors),
        ]
        .map(|(function, blocks)| Command::Kernel {
            function,
            blocks: blocks as u32,
            threads: BLOCK as u32,
            shared_bytes: 0,
            argument: bytes_of(&args).to_vec(),
        });
        Ok(Self { commands, scratch })
    }

    /// The log so far, which starts afresh. No launch may be in flight.
    pub fn take_log(&self) -> Result<Log> {
        let mut log = Log::zeroed();
        self.scratch.read(bytes_of_mut(&mut log))?;
        if log.skipped != 0 || log.excess_count != 0 {
            self.scratch.write(bytes_of(&Log::zeroed()))?;
        }
        Ok(log)
    }
}
