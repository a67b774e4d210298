//! A block copy's table and launch on a GPU. This mirrors `kernels/blocks.cu`.

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut, cast_slice};
use graphfuse_plan::Region;
use graphfuse_sys::{CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, CUfunction};

use super::pairs::{Log, Placed};
use crate::cuda::{Block, Command, Context};
use crate::{Error, Result};

const THREADS: u32 = 256;
const BLOCKS_PER_PROCESSOR: u64 = 4;
/// The loads that a warp has in flight.
const STRIP: u64 = 128;
const INLINE_PAIRS: usize = 128;
const MAX_STRIPS: u64 = 1 << 24;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Strip {
    start: u64,
    pitch: u64,
    count: u32,
    size: u32,
}

/// The inline pairs follow it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Args {
    strips: u64,
    log: u64,
    pairs: u64,
    strip_count: u32,
    pair_count: u32,
    blocks: u32,
    wide: u32,
}

/// Launches share only the log, so any number may run at once.
pub(super) struct Launcher {
    context: &'static Context,
    function: CUfunction,
    /// The log, then the strips.
    table: Block,
    strip_count: u32,
    blocks: u32,
    largest_grid: u64,
}

/// The widest access that suits every block of the layer.
fn access_size(layer: &Region) -> u64 {
    match (layer.start() | layer.row() | layer.pitch()).trailing_zeros() {
        4.. => 16,
        2.. => 4,
        _ => 1,
    }
}

impl Launcher {
    /// There is at least one layer.
    pub fn new(context: &'static Context, layers: &[Region], blocks: u32) -> Result<Self> {
        let strips = |layer: &Region| layer.row().div_ceil(STRIP * access_size(layer));
        let strip_count: u64 = layers.iter().map(strips).sum();
        if strip_count > MAX_STRIPS {
            return Err(Error::invalid(
                "one block has more than 32 GiB over all layers, or 2 GiB at odd addresses",
                "copy blocks this large with a batch",
            ));
        }
        let mut contents = bytes_of(&Log::zeroed()).to_vec();
        for layer in layers {
            let size = access_size(layer);
            for offset in (0..layer.row()).step_by((STRIP * size) as usize) {
                contents.extend(bytes_of(&Strip {
                    start: layer.start() + offset,
                    pitch: layer.pitch(),
                    count: STRIP.min((layer.row() - offset) / size) as u32,
                    size: size as u32,
                }));
            }
        }
        let processors = context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        Ok(Self {
            context,
            function: context.blocks_kernel()?,
            table: Block::new(context, 0, &contents)?,
            strip_count: strip_count as u32,
            blocks,
            largest_grid: BLOCKS_PER_PROCESSOR * processors as u64,
        })
    }

    /// The launch for checked pairs, and their upload if they are too many to travel with it.
    pub fn with_host_pairs(&self, pairs: &[[i32; 2]]) -> Result<(Command, Option<Block>)> {
        let mut placed = Placed {
            address: 0,
            count: pairs.len(),
            wide: false,
        };
        if pairs.len() <= INLINE_PAIRS {
            return Ok((self.command(placed, pairs), None));
        }
        let upload = Block::new(self.context, 0, cast_slice(pairs))?;
        placed.address = upload.address;
        Ok((self.command(placed, &[]), Some(upload)))
    }

    /// There is at least one pair.
    pub fn command(&self, pairs: Placed, inline: &[[i32; 2]]) -> Command {
        let args = Args {
            strips: self.table.address + size_of::<Log>() as u64,
            log: self.table.address,
            pairs: pairs.address,
            strip_count: self.strip_count,
            pair_count: pairs.count as u32,
            blocks: self.blocks,
            wide: pairs.wide.into(),
        };
        let mut argument = [bytes_of(&args), cast_slice(inline)].concat();
        argument.resize(size_of::<Args>() + size_of::<[[i32; 2]; INLINE_PAIRS]>(), 0);
        let warps = u64::from(self.strip_count) * pairs.count as u64;
        Command::Kernel {
            function: self.function,
            blocks: warps.div_ceil(THREADS as u64 / 32).min(self.largest_grid) as u32,
            threads: THREADS,
            argument,
        }
    }

    /// The log so far, which starts afresh. No launch may be in flight.
    pub fn take_log(&self) -> Result<Log> {
        let mut log = Log::zeroed();
        self.table.read(bytes_of_mut(&mut log))?;
        if log.skipped != 0 {
            self.table.write(bytes_of(&Log::zeroed()))?;
        }
        Ok(log)
    }
}
