//! A block copy's table and launch on a GPU. This mirrors `kernels/blocks.cu`.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut, cast_slice};
use graphfuse_plan::Region;
use graphfuse_sys::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;

use super::pairs::{Log, MAX_PAIRS, Placed};
use crate::cuda::{Block, Command, Context, Lane, OwnKernel};
use crate::memory::Held;
use crate::{Error, Result};

const THREADS: u32 = 256;
const BLOCKS_PER_PROCESSOR: u64 = 4;
/// The loads that a warp has in flight.
const STRIP: u64 = 128;
const INLINE_PAIRS: usize = 128;
const FEW_PAIRS: usize = 1024;
const MAX_WRITERS: u32 = 1 << 24;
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
    survey: u64,
    pairs: u64,
    strip_count: u32,
    pair_count: u32,
    blocks: u32,
    wide: u32,
}

/// Launches on different streams share only the log, so any number may run at once.
pub(super) struct Launcher {
    context: &'static Context,
    /// The log, then the strips.
    table: Arc<Block>,
    /// The scratch memory of the last launch of many pairs, for the next one on its stream.
    survey: Option<(Arc<Lane>, Arc<Block>)>,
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
        // Loading may wait for the GPU, which a launch should not.
        context.own_kernel(OwnKernel::Blocks)?;
        Ok(Self {
            context,
            table: Block::new(context, 0, &contents)?.into(),
            survey: None,
            strip_count: strip_count as u32,
            blocks,
            largest_grid: BLOCKS_PER_PROCESSOR * processors as u64,
        })
    }

    /// Launches checked pairs, of which there is at least one.
    ///
    /// # Safety
    /// `held` must hold the layers.
    pub unsafe fn launch_from_host(
        &mut self,
        lane: &Arc<Lane>,
        held: &Arc<Held>,
        pairs: &[[i32; 2]],
    ) -> Result<()> {
        let upload =
            (pairs.len() > INLINE_PAIRS).then(|| Block::new(self.context, 0, cast_slice(pairs)));
        let upload = upload.transpose()?;
        let placed = Placed {
            address: upload.as_ref().map_or(0, |it| it.address),
            count: pairs.len(),
            wide: false,
        };
        let inline = if upload.is_none() { pairs } else { &[] };
        // SAFETY: passed on to the caller, and the upload holds the pairs.
        unsafe { self.launch(lane, (held.clone(), upload), placed, inline) }
    }

    /// There is at least one pair.
    ///
    /// # Safety
    /// `memory` must hold the layers and the pairs.
    pub unsafe fn launch(
        &mut self,
        lane: &Arc<Lane>,
        memory: impl Send + Sync + 'static,
        pairs: Placed,
        inline: &[[i32; 2]],
    ) -> Result<()> {
        let survey = (pairs.count > FEW_PAIRS)
            .then(|| self.survey_for(lane))
            .transpose()?;
        let args = Args {
            strips: self.table.address + size_of::<Log>() as u64,
            log: self.table.address,
            survey: survey.as_ref().map_or(0, |it| it.address),
            pairs: pairs.address,
            strip_count: self.strip_count,
            pair_count: pairs.count as u32,
            blocks: self.blocks,
            wide: pairs.wide.into(),
        };
        let warps = u64::from(self.strip_count) * pairs.count as u64;
        let moving = warps.div_ceil(THREADS as u64 / 32).min(self.largest_grid) as u32;
        let surveying = args.pair_count.div_ceil(THREADS);
        let kernels: &[_] = match survey {
            None => &[(OwnKernel::Blocks, moving)],
            Some(_) => &[
                (OwnKernel::BlocksClaim, surveying),
                (OwnKernel::BlocksMark, surveying),
                (OwnKernel::BlocksSurveyed, moving),
            ],
        };
        lane.submit(&Arc::new((memory, self.table.clone(), survey)), |queue| {
            kernels.iter().try_for_each(|&(which, blocks)| {
                let mut argument = [bytes_of(&args), cast_slice(inline)].concat();
                argument.resize(size_of::<Args>() + size_of::<[[i32; 2]; INLINE_PAIRS]>(), 0);
                let (function, threads) = (self.context.own_kernel(which)?, THREADS);
                let command = Command::Kernel {
                    function,
                    blocks,
                    threads,
                    argument,
                };
                // SAFETY: the submission holds the layers, the pairs, the table and the scratch memory.
                unsafe { command.enqueue(queue) }
            })
        })
    }

    /// Scratch memory that nothing uses while the next launch on `lane` runs.
    fn survey_for(&mut self, lane: &Arc<Lane>) -> Result<Arc<Block>> {
        let runs_in_turn = !lane.is_per_thread() && !lane.is_captured()?;
        if let Some((_, block)) =
            (self.survey.as_ref()).filter(|it| runs_in_turn && Arc::ptr_eq(&it.0, lane))
        {
            return Ok(block.clone());
        }
        let bytes = 8 + MAX_PAIRS / 8 + 4 * self.blocks.min(MAX_WRITERS) as usize;
        let block = Arc::new(Block::new(self.context, bytes, &[])?);
        if runs_in_turn {
            self.survey = Some((lane.clone(), block.clone()));
        }
        Ok(block)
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
