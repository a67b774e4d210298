//! The launches that run a list of fills and copies, with their arguments and their table.

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};
use graphfuse_plan::cost::CostModel;
use graphfuse_plan::{Op, Waves, room};

use super::command::Command;
use super::kernels::{BatchKernel, INLINE_PIECES, WIDE_PIECES};
use super::packing::Packed;
use super::pieces::{BLOCK_SHIFT, CLASSES, Piece};
use super::stages::{Lowering, Stage, stages};
use super::wave::{LARGE_TABLE, Run, Wave};
use crate::device::{Gpu, PooledMemory};
use crate::{Error, Result};

/// Launches to run one after another, and the table that they read. It never changes, so launches
/// that are in flight need no care. It does not hold the memory that it fills and copies.
pub(crate) struct Program {
    pub commands: Vec<Command>,
    table: Option<PooledMemory>,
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
    pub fn new(gpu: &'static Gpu, ops: &[Op], waves: &Waves, lowering: Lowering) -> Result<Self> {
        Self::with_room(gpu, ops, waves, lowering, INLINE_PIECES)
    }

    /// The same as a graph's nodes. A large argument costs those nothing, and spares a table: the
    /// wait for its records, and the 2 µs that owning anything adds to a foreign graph's launch.
    pub fn as_nodes(
        gpu: &'static Gpu,
        ops: &[Op],
        waves: &Waves,
        lowering: Lowering,
    ) -> Result<Self> {
        let room = match gpu.context.architecture {
            70.. => WIDE_PIECES,
            _ => INLINE_PIECES,
        };
        Self::with_room(gpu, ops, waves, lowering, room)
    }

    /// The nodes for a batch that runs among a graph's other kernels.
    pub fn in_graph(gpu: &'static Gpu, ops: &[Op], lowering: Lowering) -> Result<Self> {
        let lowering = match ops {
            [op] if CostModel::default().is_small_fill(op) => Lowering::OneKernel,
            _ => lowering,
        };
        Self::as_nodes(gpu, ops, &Waves::try_new(ops)?, lowering)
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
        gpu: &'static Gpu,
        ops: &[Op],
        waves: &Waves,
        lowering: Lowering,
        room: usize,
    ) -> Result<Self> {
        // The table, and a copy of it that is sorted, packed or sent.
        room::ensure::<[Piece; 2]>(ops.len())?;
        let mut table = Vec::new();
        let mut stages = stages(gpu, ops, waves, lowering, &mut table).ok_or_else(too_large)?;
        if lowering == Lowering::OneKernel && stages.len() > 1 {
            return Self::stepped(gpu, &stages, table);
        }
        if lowering == Lowering::OneKernel && stages.is_empty() {
            stages.push(Stage::Parallel(Wave::default()));
        }
        if let [Stage::Parallel(wave)] = &stages[..]
            && table.len() >= LARGE_TABLE
            && let Some(packed) = Packed::new(&table, wave.shapes)
        {
            let memory = PooledMemory::new(gpu, cast_slice(&packed.words))?;
            let (fields, runs) = (bytes_of(&packed.fields), bytes_of(&wave.runs));
            let argument = [bytes_of(&memory.address), fields, &[0; 8], runs].concat();
            let which = BatchKernel::Packed(packed.record_words);
            let command = kernel(gpu, which, wave.blocks, argument)?;
            return Ok(Self::of(command, Some(memory)));
        }
        let is_inline = |wave: &Wave| wave.pieces.len() <= room;
        let needs_table = stages.iter().any(|stage| match stage {
            Stage::Plain(_) => false,
            Stage::Parallel(wave) => !is_inline(wave),
            Stage::Serial(_) => true,
        });
        let memory = needs_table
            .then(|| PooledMemory::new(gpu, cast_slice(&table)))
            .transpose()?;
        let has_small_table =
            needs_table && matches!(stages[..], [Stage::Parallel(_)]) && table.len() <= WIDE_PIECES;
        let address = memory.as_ref().map_or(0, |memory| memory.address);
        let from_table = |which, wave: &Wave| {
            let argument = [bytes_of(&[address, 0]), bytes_of(&wave.runs)].concat();
            kernel(gpu, which, wave.blocks, argument)
        };
        let commands = stages.into_iter().map(|stage| match stage {
            Stage::Plain(command) => Ok(command),
            Stage::Serial(wave) => from_table(BatchKernel::Serial, &wave),
            Stage::Parallel(wave) if !is_inline(&wave) => {
                from_table(BatchKernel::Many(wave.shapes), &wave)
            }
            Stage::Parallel(wave) => {
                let (which, room) = match wave.pieces.len() {
                    _ if wave.is_short() => (BatchKernel::FewBytes, INLINE_PIECES),
                    ..=INLINE_PIECES => (BatchKernel::Few(wave.shapes), INLINE_PIECES),
                    _ => (BatchKernel::Wide(wave.shapes), WIDE_PIECES),
                };
                let mut argument = [
                    bytes_of(&wave.runs_alone()),
                    cast_slice(&table[wave.pieces]),
                ]
                .concat();
                argument.resize(size_of_val(&wave.runs) + room * size_of::<Piece>(), 0);
                kernel(gpu, which, wave.blocks.max(1), argument)
            }
        });
        Ok(Self {
            commands: commands.collect::<Result<_>>()?,
            table: memory,
            has_small_table,
        })
    }

    /// All stages in one launch. Its table is the pieces, then the steps, then two counters.
    fn stepped(gpu: &'static Gpu, stages: &[Stage], table: Vec<Piece>) -> Result<Self> {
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
        let memory = PooledMemory::new(gpu, &contents)?;
        let argument = [
            memory.address,
            memory.address + steps,
            memory.address + progress,
            stages.len() as u64,
        ];
        let command = kernel(
            gpu,
            BatchKernel::Steps,
            tickets,
            bytes_of(&argument).to_vec(),
        )?;
        Ok(Self::of(command, Some(memory)))
    }

    fn of(command: Command, table: Option<PooledMemory>) -> Self {
        Self {
            commands: vec![command],
            table,
            has_small_table: false,
        }
    }
}

fn kernel(gpu: &Gpu, which: BatchKernel, blocks: u32, argument: Vec<u8>) -> Result<Command> {
    Ok(Command::Kernel {
        function: which.function(gpu)?,
        blocks,
        threads: if which == BatchKernel::FewBytes { 4 } else { 1 } << BLOCK_SHIFT,
        shared_bytes: 0,
        argument,
    })
}
