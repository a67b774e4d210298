//! Choosing the launches that run a list of fills and copies.
#![allow(unsafe_code)]

use std::borrow::Cow;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};
use graphfuse_plan::cost::CostModel;
use graphfuse_plan::{Op, Region, Waves, graph::Place};
use graphfuse_sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;

use super::command::Command;
use super::context::Context;
use super::kernels::BatchKernel;
use super::lane::Queue;
use super::memory::Block;
use super::packing::Packed;
use super::pair::{self, Pair};
use super::pieces::{self, BLOCK_SHIFT, CLASSES, Piece};
use super::wave::{LARGE_TABLE, Run, Wave};
use crate::{Error, Result};

/// The pieces that a launch's argument holds.
const INLINE_PIECES: usize = 120;
/// The same for `kernels/wide.cu`.
const WIDE_PIECES: usize = 1000;
/// One block runs waves of up to this many small ops sooner than a launch for each would.
const THIN_WAVE: usize = 2;

/// What the launches should be like.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lowering {
    /// As many as is fastest, the driver's own nodes among them. They may run any number of times at once.
    Fastest,
    /// Exactly one kernel, so that it can replace any other. It may not run twice at once.
    OneKernel,
}

/// Launches to run one after another, and the table that they read. It never changes, so launches
/// that are in flight need no care. It does not hold the memory that it fills and copies.
pub(crate) struct Program {
    pub commands: Vec<Command>,
    table: Option<Block>,
    has_small_table: bool,
}

enum Stage {
    Plain(Command),
    Parallel(Wave),
    Serial(Wave),
}

/// `Step` of `kernels/batch.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Step {
    runs: [Run; CLASSES],
    first_ticket: u32,
    serial: u32,
    unused: u64,
}

fn too_large() -> Error {
    Error::invalid(
        "the batch needs more than 2³¹ blocks, about 32 TiB of writes",
        "split it over several batches",
    )
}

impl Program {
    /// The launches for a stream. `waves` must be those of `ops`.
    pub fn new(context: &'static Context, ops: &[Op], waves: &Waves) -> Result<Self> {
        Self::with_room(context, ops, waves, Lowering::Fastest, INLINE_PIECES)
    }

    /// The same as a graph's nodes. A large argument costs those nothing, and spares a table: the
    /// wait for its records, and the 2 µs that owning anything adds to a foreign graph's launch.
    pub fn as_nodes(
        context: &'static Context,
        ops: &[Op],
        waves: &Waves,
        lowering: Lowering,
    ) -> Result<Self> {
        let room = match context.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? {
            7.. => WIDE_PIECES,
            _ => INLINE_PIECES,
        };
        Self::with_room(context, ops, waves, lowering, room)
    }

    /// The nodes for a batch that runs among a graph's other kernels.
    pub fn in_graph(context: &'static Context, ops: &[Op], lowering: Lowering) -> Result<Self> {
        let lowering = match ops {
            [op] if CostModel::default().is_small_fill(op) => Lowering::OneKernel,
            _ => lowering,
        };
        Self::as_nodes(context, ops, &Waves::new(ops), lowering)
    }

    /// Whether it is one kernel, whose table a node could hold in its argument.
    pub fn is_quicker_as_a_node(&self) -> bool {
        self.has_small_table
    }

    /// Whether its commands point at memory that it owns.
    pub fn has_table(&self) -> bool {
        self.table.is_some()
    }

    /// A wave of up to `room` pieces travels in its launch's argument.
    fn with_room(
        context: &'static Context,
        ops: &[Op],
        waves: &Waves,
        lowering: Lowering,
        room: usize,
    ) -> Result<Self> {
        if let Some(command) = as_pair(context, ops, waves, lowering)? {
            return Ok(Self::of(command, None));
        }
        let mut table = Vec::new();
        let mut stages = stages(context, ops, waves, lowering, &mut table).ok_or_else(too_large)?;
        if lowering == Lowering::OneKernel && stages.len() > 1 {
            return Self::stepped(context, &stages, table);
        }
        if lowering == Lowering::OneKernel && stages.is_empty() {
            stages.push(Stage::Parallel(Wave::default()));
        }
        if let [Stage::Parallel(wave)] = &stages[..]
            && table.len() >= LARGE_TABLE
            && let Some(packed) = Packed::new(&table, wave.shapes)
        {
            let block = Block::new(context, 0, cast_slice(&packed.words))?;
            let (fields, runs) = (bytes_of(&packed.fields), bytes_of(&wave.runs));
            let argument = [bytes_of(&block.address), fields, &[0; 8], runs].concat();
            let which = BatchKernel::Packed(packed.record_words);
            let command = kernel(context, which, wave.blocks, argument)?;
            return Ok(Self::of(command, Some(block)));
        }
        let is_inline = |wave: &Wave| wave.pieces.len() <= room;
        let needs_table = stages.iter().any(|stage| match stage {
            Stage::Plain(_) => false,
            Stage::Parallel(wave) => !is_inline(wave),
            Stage::Serial(_) => true,
        });
        let block = needs_table
            .then(|| Block::new(context, 0, cast_slice(&table)))
            .transpose()?;
        let has_small_table =
            needs_table && matches!(stages[..], [Stage::Parallel(_)]) && table.len() <= WIDE_PIECES;
        let address = block.as_ref().map_or(0, |block| block.address);
        let from_table = |which, wave: &Wave| {
            let argument = [bytes_of(&[address, 0]), bytes_of(&wave.runs)].concat();
            kernel(context, which, wave.blocks, argument)
        };
        let commands = stages.into_iter().map(|stage| match stage {
            Stage::Plain(command) => Ok(command),
            Stage::Serial(wave) => from_table(BatchKernel::Serial, &wave),
            Stage::Parallel(wave) if !is_inline(&wave) => {
                from_table(BatchKernel::Many(wave.shapes), &wave)
            }
            Stage::Parallel(wave) => {
                let (which, room) = match wave.pieces.len() {
                    ..=INLINE_PIECES => (BatchKernel::Few(wave.shapes), INLINE_PIECES),
                    _ => (BatchKernel::Wide(wave.shapes), WIDE_PIECES),
                };
                let mut argument = [
                    bytes_of(&wave.runs_alone()),
                    cast_slice(&table[wave.pieces]),
                ]
                .concat();
                argument.resize(size_of_val(&wave.runs) + room * size_of::<Piece>(), 0);
                kernel(context, which, wave.blocks.max(1), argument)
            }
        });
        Ok(Self {
            commands: commands.collect::<Result<_>>()?,
            table: block,
            has_small_table,
        })
    }

    /// All stages in one launch. Its table is the pieces, then the steps, then two counters.
    fn stepped(context: &'static Context, stages: &[Stage], table: Vec<Piece>) -> Result<Self> {
        let mut contents = cast_slice(&table).to_vec();
        drop(table);
        let (steps, mut tickets) = (contents.len() as u64, 0u32);
        for stage in stages {
            let (Stage::Parallel(wave) | Stage::Serial(wave)) = stage else {
                unreachable!("not in this lowering")
            };
            let serial = matches!(stage, Stage::Serial(_)).into();
            contents.extend(bytes_of(&Step {
                runs: wave.runs,
                first_ticket: tickets,
                serial,
                unused: 0,
            }));
            tickets = i32::try_from(tickets + wave.blocks).map_err(|_| too_large())? as u32;
        }
        let progress = contents.len() as u64;
        contents.extend([0; 8]);
        let block = Block::new(context, 0, &contents)?;
        let argument = [
            block.address,
            block.address + steps,
            block.address + progress,
            stages.len() as u64,
        ];
        let command = kernel(
            context,
            BatchKernel::Steps,
            tickets,
            bytes_of(&argument).to_vec(),
        )?;
        Ok(Self::of(command, Some(block)))
    }

    fn of(command: Command, table: Option<Block>) -> Self {
        Self {
            commands: vec![command],
            table,
            has_small_table: false,
        }
    }

    /// # Safety
    /// The program, and the memory that its ops touch, must be among the submission's `uses`.
    #[inline]
    pub unsafe fn enqueue(&self, queue: &Queue) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.commands
            .iter()
            .try_for_each(|command| unsafe { command.enqueue(queue) })
    }
}

fn kernel(
    context: &Context,
    which: BatchKernel,
    blocks: u32,
    argument: Vec<u8>,
) -> Result<Command> {
    Ok(Command::Kernel {
        function: context.batch_kernel(which)?,
        blocks,
        threads: match which {
            BatchKernel::Pair => pair::THREADS,
            _ => 1 << BLOCK_SHIFT,
        },
        argument,
    })
}

/// The launch for one or two small independent entries, if [`Pair`] is the fastest way to run them.
fn as_pair(
    context: &Context,
    ops: &[Op],
    waves: &Waves,
    lowering: Lowering,
) -> Result<Option<Command>> {
    let Some(pair) = Pair::new(ops).filter(|_| waves.len() == 1) else {
        return Ok(None);
    };
    let stays_plain = matches!(ops, [op] if lowering == Lowering::Fastest && plain_if_faster(context, op, true).is_some());
    // Over the bus, single bytes are slow.
    let mut sides = ops.iter().flat_map(sides);
    if stays_plain || pair.blocks() > 2 && sides.any(|side| is_remote(context, side)) {
        return Ok(None);
    }
    let argument = bytes_of(&pair).to_vec();
    kernel(context, BatchKernel::Pair, pair.blocks(), argument).map(Some)
}

fn sides(op: &Op) -> impl Iterator<Item = Region> + use<> {
    std::iter::once(op.dst()).chain(op.src())
}

fn is_remote(context: &Context, side: Region) -> bool {
    context.place_of(side.start()).is_ok_and(|place| {
        !matches!(place, Place::Managed) && place != Place::Device(context.ordinal)
    })
}

fn stages(
    context: &Context,
    ops: &[Op],
    waves: &Waves,
    lowering: Lowering,
    table: &mut Vec<Piece>,
) -> Option<Vec<Stage>> {
    let is_thin = |wave: &&[u32]| {
        wave.len() <= THIN_WAVE
            && wave
                .iter()
                .all(|&index| pieces::fits_a_block(&ops[index as usize]))
    };
    let (mut stages, mut waves) = (Vec::new(), waves.iter().peekable());
    while let Some(wave) = waves.next() {
        if waves.peek().is_some_and(is_thin) && is_thin(&wave) {
            let first = table.len();
            for &index in wave
                .iter()
                .chain(std::iter::from_fn(|| waves.next_if(is_thin)).flatten())
            {
                pieces::cut(&ops[index as usize], |_, piece| table.push(piece));
            }
            stages.push(Stage::Serial(Wave::serial(first..table.len())?));
            continue;
        }
        let mut rest = Cow::Borrowed(wave);
        if lowering == Lowering::Fastest {
            let plain =
                |index: u32| plain_if_faster(context, &ops[index as usize], wave.len() == 1);
            if wave.iter().any(|&index| plain(index).is_some()) {
                rest.to_mut().retain(|&index| {
                    plain(index)
                        .map(|command| stages.push(Stage::Plain(command)))
                        .is_none()
                });
            }
        }
        if !rest.is_empty() {
            stages.push(Stage::Parallel(Wave::append(table, ops, &rest)?));
        }
    }
    Some(stages)
}

/// The driver's own node, where `graphfuse bench --suite shapes` finds it no slower than our kernel.
#[inline]
fn plain_if_faster(context: &Context, op: &Op, alone: bool) -> Option<Command> {
    // A copy engine crosses the bus a tenth faster than a kernel, which pays for a node of its own.
    let may_cross = op.dst().bytes() >= if alone { 64 << 10 } else { 4 << 20 };
    if !alone && !may_cross {
        return None;
    }
    let op = op.flattened();
    let crosses = || {
        (may_cross && op.src().is_some() && op.dst().row() >= 512)
            && sides(&op).any(|side| is_remote(context, side))
    };
    let is_faster = alone && suits_the_driver(&op) || crosses();
    (is_faster && sides(&op).all(|side| context.is_in_one_allocation(side)))
        .then(|| Command::plain(&op))?
}

/// The driver spends a block on each row, and gives large or unaligned copies to a copy engine, which
/// within the device is slower than a kernel.
fn suits_the_driver(op: &Op) -> bool {
    let dst = op.dst();
    let is_aligned = |side: Region| {
        let rows = if side.rows() > 1 {
            side.row() | side.pitch()
        } else {
            0
        };
        (side.start() | rows).is_multiple_of(16)
    };
    let aligned = is_aligned(dst) && op.src().is_none_or(is_aligned);
    let few_rows = dst.rows() <= if aligned { 1024 } else { 1536 };
    match op.src() {
        None => few_rows || dst.row() >= 4096,
        Some(_) if aligned && dst.rows() == 1 => dst.bytes() <= 256 << 20,
        Some(_) => few_rows && dst.bytes() <= 64 << 10,
    }
}
