//! A block copy's table and launch on a GPU. This mirrors `kernels/blocks.cu`.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut, cast_slice};
use graphfuse_plan::Region;

use super::pairs::{Log, MAX_PAIRS, Placed};
use crate::device::{Gpu, GpuStream, LastStream, Library, PooledMemory};
use crate::memory::Held;
use crate::transfer::gpu::Command;
use crate::{Error, Result, Stream};

static KERNELS: Library = Library::new(
    concat!(include_str!("../../../kernels/blocks.ptx"), "\0"),
    &[
        "graphfuse_blocks",
        "graphfuse_blocks_claim",
        "graphfuse_blocks_mark",
        "graphfuse_blocks_surveyed",
    ],
);

/// In the order of [`KERNELS`].
#[derive(Clone, Copy)]
enum Kernel {
    Move,
    Claim,
    Mark,
    MoveSurveyed,
}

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

/// Where one call's launches go. `held` has the layers, and the pairs if they are the user's memory.
pub(super) struct Target<'a> {
    pub call: &'a str,
    pub stream: &'a Stream,
    pub on_gpu: &'a GpuStream,
    pub held: &'a Arc<Held>,
}

/// Launches on different streams share only the log, so any number may run at once.
pub(super) struct Launcher {
    gpu: &'static Gpu,
    /// The log, then the strips.
    table: Arc<PooledMemory>,
    /// The scratch memory of the last launch of many pairs, for the next one on its stream.
    survey: Option<(LastStream, Arc<PooledMemory>)>,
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
    pub fn new(gpu: &'static Gpu, layers: &[Region], blocks: u32) -> Result<Self> {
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
        // Loading may wait for the GPU, which a launch should not.
        KERNELS.function(gpu, Kernel::Move as usize)?;
        Ok(Self {
            gpu,
            table: PooledMemory::new(gpu, &contents)?.into(),
            survey: None,
            strip_count: strip_count as u32,
            blocks,
            largest_grid: BLOCKS_PER_PROCESSOR * u64::from(gpu.context.processors),
        })
    }

    /// Launches checked pairs, of which there is at least one.
    pub fn launch_from_host(&mut self, target: Target<'_>, pairs: &[[i32; 2]]) -> Result<()> {
        let upload =
            (pairs.len() > INLINE_PAIRS).then(|| PooledMemory::new(self.gpu, cast_slice(pairs)));
        let upload = upload.transpose()?.map(Arc::new);
        let placed = Placed {
            address: upload.as_ref().map_or(0, |it| it.address),
            count: pairs.len(),
            wide: false,
        };
        let inline = if upload.is_none() { pairs } else { &[] };
        self.launch(target, placed, inline, upload)
    }

    /// There is at least one pair. They are `inline`, in the `upload` or in the target's memory.
    pub fn launch(
        &mut self,
        target: Target<'_>,
        pairs: Placed,
        inline: &[[i32; 2]],
        upload: Option<Arc<PooledMemory>>,
    ) -> Result<()> {
        let survey = (pairs.count > FEW_PAIRS).then(|| self.survey_for(target.on_gpu));
        let survey = survey.transpose()?;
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
            None => &[(Kernel::Move, moving)],
            Some(_) => &[
                (Kernel::Claim, surveying),
                (Kernel::Mark, surveying),
                (Kernel::MoveSurveyed, moving),
            ],
        };
        let keep = || {
            (
                target.held.clone(),
                self.table.clone(),
                upload.clone(),
                survey.clone(),
            )
        };
        target
            .stream
            .submit(target.call, target.held, keep, |queue| {
                kernels.iter().try_for_each(|&(which, blocks)| {
                    let mut argument = [bytes_of(&args), cast_slice(inline)].concat();
                    argument.resize(size_of::<Args>() + size_of::<[[i32; 2]; INLINE_PAIRS]>(), 0);
                    let (function, threads) =
                        (KERNELS.function(self.gpu, which as usize)?, THREADS);
                    queue.enqueue(
                        &Command::Kernel {
                            function,
                            blocks,
                            threads,
                            argument,
                        }
                        .operation(),
                    )
                })
            })
    }

    /// Scratch memory that nothing uses while the next launch on `stream` runs.
    fn survey_for(&mut self, stream: &GpuStream) -> Result<Arc<PooledMemory>> {
        let runs_in_turn = !stream.is_per_thread() && !stream.is_captured()?;
        if let Some((_, memory)) =
            (self.survey.as_ref()).filter(|it| runs_in_turn && it.0.is(stream))
        {
            return Ok(memory.clone());
        }
        let bytes = 8 + MAX_PAIRS / 8 + 4 * self.blocks.min(MAX_WRITERS) as usize;
        let memory = Arc::new(PooledMemory::unspecified(self.gpu, bytes)?);
        if runs_in_turn {
            self.survey = Some((LastStream::of(stream), memory.clone()));
        }
        Ok(memory)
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
