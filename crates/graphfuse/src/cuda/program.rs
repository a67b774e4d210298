//! The launches that run a list of fills and copies, with their arguments and their table.
#![allow(unsafe_code)]

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};
use graphfuse_plan::cost::CostModel;
use graphfuse_plan::{Op, Waves, room};

use super::command::Command;
use super::context::Context;
use super::kernels::{BatchKernel, OwnKernel};
use super::lane::Queue;
use super::memory::Block;
use super::packing::Packed;
use super::pair;
use super::pieces::{BLOCK_SHIFT, CLASSES, Piece};
use super::stages::{Stage, as_pair, stages};
use super::wave::{LARGE_TABLE, Run, Wave};
use crate::{Error, Result};

/// The pieces that a launch's argument holds.
pub(super) const INLINE_PIECES: usize = 120;
/// The same for `kernels/wide.cu`.
pub(super) const WIDE_PIECES: usize = 1000;

/// What the launches should be like.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lowering {
    /// As many as is fastest, the driver's own nodes among them. They may run any number of times at once.
    Fastest,
    /// Exactly one kernel, so that it can replace any other. It may not run twice at once.
    OneKernel,
    /// A kernel for each wave, so that each is whole, for any observer, before the next begins. The
    /// optimiser would fuse the driver's own nodes.
    WaveByWave,
}

/// Launches to run one after another, and the table that they read. It never changes, so launches
/// that are in flight need no care. It does not hold the memory that it fills and copies.
pub(crate) struct Program {
    pub commands: Vec<Command>,
    table: Option<Block>,
    has_small_table: bool,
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
    pub fn new(
        context: &'static Context,
        ops: &[Op],
        waves: &Waves,
        lowering: Lowering,
    ) -> Result<Self> {
        Self::with_room(context, ops, waves, lowering, INLINE_PIECES)
    }

    /// The same as a graph's nodes. A large argument costs those nothing, and spares a table: the
    /// wait for its records, and the 2 µs that owning anything adds to a foreign graph's launch.
    pub fn as_nodes(
        context: &'static Context,
        ops: &[Op],
        waves: &Waves,
        lowering: Lowering,
    ) -> Result<Self> {
        let room = match context.major {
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
        Self::as_nodes(context, ops, &Waves::try_new(ops)?, lowering)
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
        if let Some(pair) = as_pair(context, ops, waves, lowering) {
            let argument = bytes_of(&pair).to_vec();
            let command = kernel(context, BatchKernel::Pair, pair.blocks(), argument)?;
            return Ok(Self::of(command, None));
        }
        // The table, and a copy of it that is sorted, packed or sent.
        room::ensure::<[Piece; 2]>(ops.len())?;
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
        function: context.own_kernel(OwnKernel::Batch(which))?,
        blocks,
        threads: match which {
            BatchKernel::Pair => pair::THREADS,
            _ => 1 << BLOCK_SHIFT,
        },
        argument,
    })
}
