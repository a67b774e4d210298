//! A block copy's table and launches on a GPU. This mirrors `kernels/blocks.cu`.

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};

use super::layers::{Layer, Layers};
use super::pairs::{Bounds, Form, List, MAX_PAIRS};
use crate::device::{Gpu, Library, PooledMemory};
use crate::transfer::gpu::Command;
use crate::{Error, Result};

static KERNELS: Library = Library::new(
    concat!(include_str!("../../../kernels/blocks.ptx"), "\0"),
    &[
        "graphfuse_blocks",
        "graphfuse_blocks_claim",
        "graphfuse_blocks_mark",
        "graphfuse_blocks_surveyed",
        "graphfuse_blocks_map",
        "graphfuse_blocks_reorder",
    ],
);

/// In the order of [`KERNELS`].
#[derive(Clone, Copy)]
enum Kernel {
    Move,
    Claim,
    Mark,
    MoveSurveyed,
    Map,
    Reorder,
}

const THREADS: u32 = 256;
const WARPS: u64 = THREADS as u64 / 32;
const BLOCKS_PER_PROCESSOR: u64 = 4;
/// The loads that a warp has in flight.
const STRIP: u64 = 128;
/// The loads that a thread holds while it reorders.
const HELD: u32 = 8;
pub(super) const INLINE_INDICES: usize = 256;
const FEW_PAIRS: usize = 1024;
const MAX_WRITERS: u32 = 1 << 24;
const MAX_STRIPS: u64 = 1 << 24;
const MAX_GRID: u64 = 1 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Strip {
    dst: u64,
    src: u64,
    dst_pitch: u64,
    src_pitch: u64,
    count: u32,
    size: u32,
}

/// The inline indices follow it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Args {
    strips: u64,
    log: u64,
    survey: u64,
    indices: u64,
    strip_count: u32,
    pair_count: u32,
    blocks: u32,
    source_blocks: u32,
    index_size: u32,
    apart: u32,
    shift: u32,
    unused: u32,
}

/// It never changes, so any number of its launches may run at once.
pub(super) struct Launcher {
    pub gpu: &'static Gpu,
    strips: PooledMemory,
    strip_count: u32,
    bounds: Bounds,
}

/// The widest access that suits every block of the layer and of its source.
fn access_size(layer: &Layer) -> u64 {
    let Layer { dst, src } = layer;
    match (dst.start() | dst.row() | dst.pitch() | src.start() | layer.src_pitch()).trailing_zeros()
    {
        4.. => 16,
        2.. => 4,
        _ => 1,
    }
}

impl Launcher {
    pub fn new(gpu: &'static Gpu, layers: &Layers) -> Result<Self> {
        let strips = |layer: &Layer| layer.dst.row().div_ceil(STRIP * access_size(layer));
        let strip_count: u64 = layers.all.iter().map(strips).sum();
        if strip_count > MAX_STRIPS {
            return Err(Error::invalid(
                "one block has more than 32 GiB over all layers, or 2 GiB at odd addresses",
                "copy blocks this large with a batch",
            ));
        }
        let mut strips = Vec::new();
        for layer @ Layer { dst, src } in &layers.all {
            let size = access_size(layer);
            strips.extend(
                (0..dst.row())
                    .step_by((STRIP * size) as usize)
                    .map(|offset| Strip {
                        dst: dst.start() + offset,
                        src: src.start() + offset,
                        dst_pitch: dst.pitch(),
                        src_pitch: layer.src_pitch(),
                        count: STRIP.min((dst.row() - offset) / size) as u32,
                        size: size as u32,
                    }),
            );
        }
        // Loading may wait for the GPU, which a launch should not.
        KERNELS.function(gpu, Kernel::Move as usize)?;
        Ok(Self {
            gpu,
            strips: PooledMemory::new(gpu, cast_slice(&strips))?,
            strip_count: strip_count as u32,
            bounds: layers.bounds,
        })
    }

    /// The scratch memory that the list's launches need to themselves, if any.
    pub fn survey_bytes(&self, list: List) -> Option<usize> {
        let bytes = 8 + MAX_PAIRS / 8 + 4 * self.bounds.blocks.min(MAX_WRITERS) as usize;
        (list.form == Form::Pairs && list.count > FEW_PAIRS).then_some(bytes)
    }

    /// The list is not empty. It is `inline` if its address is null.
    pub fn commands(
        &self,
        list: List,
        inline: &[i32],
        log: u64,
        survey: Option<u64>,
    ) -> Result<Vec<Command>> {
        let (
            Bounds {
                blocks,
                source_blocks,
                is_apart,
            },
            strips,
        ) = (self.bounds, u64::from(self.strip_count));
        let resident = BLOCKS_PER_PROCESSOR * u64::from(self.gpu.context.processors);
        let command = |which: Kernel, grid: u64, threads, shift| {
            let args = Args {
                strips: self.strips.address,
                log,
                survey: survey.unwrap_or(0),
                indices: list.address,
                strip_count: self.strip_count,
                pair_count: list.count as u32,
                blocks,
                source_blocks,
                index_size: list.index_size as u32,
                apart: is_apart.into(),
                shift,
                unused: 0,
            };
            let mut argument = [bytes_of(&args), cast_slice(inline)].concat();
            argument.resize(size_of::<Args>() + size_of::<[i32; INLINE_INDICES]>(), 0);
            let function = KERNELS.function(self.gpu, which as usize)?;
            Ok(Command::Kernel {
                function,
                blocks: grid as u32,
                threads,
                shared_bytes: 0,
                argument,
            })
        };
        let grid = |groups: u64| (groups * strips).div_ceil(WARPS);
        let (moving, surveying) = (
            grid(list.count as u64).min(resident),
            (list.count as u64).div_ceil(THREADS.into()),
        );
        match list.form {
            Form::Pairs if survey.is_none() => Ok(vec![command(Kernel::Move, moving, THREADS, 0)?]),
            Form::Pairs => [
                (Kernel::Claim, surveying),
                (Kernel::Mark, surveying),
                (Kernel::MoveSurveyed, moving),
            ]
            .into_iter()
            .map(|(which, grid)| command(which, grid, THREADS, 0))
            .collect(),
            _ if is_apart => {
                // Groups stay small, and so quick, for as long as all of them run at once.
                let grid = |shift: u32| grid(blocks.div_ceil(1 << shift).into());
                let shift = (0..5).find(|&shift| grid(shift) <= resident).unwrap_or(5);
                Ok(vec![command(
                    Kernel::Map,
                    grid(shift).min(MAX_GRID),
                    THREADS,
                    shift,
                )?])
            }
            _ => {
                // Many blocks get more threads, so that a load still has whole sectors.
                let threads = (blocks * 4)
                    .div_ceil(HELD)
                    .next_power_of_two()
                    .clamp(THREADS, 1024);
                let shift = (threads * HELD / blocks).min(STRIP as u32).ilog2();
                let threads = (blocks << shift)
                    .div_ceil(HELD)
                    .next_multiple_of(32.max(1 << shift));
                Ok(vec![command(
                    Kernel::Reorder,
                    (strips * STRIP) >> shift,
                    threads,
                    shift,
                )?])
            }
        }
    }
}
