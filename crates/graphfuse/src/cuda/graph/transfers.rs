//! Choosing the launches for a node's fills and copies.

use graphfuse_plan::Op;
use graphfuse_sys::CUDA_MEMCPY3D;

use crate::Result;
use crate::cuda::command::{MAX_PITCH, copy_params};
use crate::cuda::{Command, Context, Lowering, Program};
use crate::graph::Solid;

/// Commands to run one after another, and the table that they read.
pub(super) enum Launches {
    /// A node of the driver's.
    Plain(Command),
    Program(Box<Program>),
    /// A table's, which holds what they read.
    Borrowed(Box<[Command]>),
}

impl Launches {
    /// `alone` says that the user added the one op as a node, which then stays the driver's own.
    #[inline]
    pub fn new(
        context: &'static Context,
        ops: &[Op],
        alone: bool,
        lowering: Lowering,
    ) -> Result<Self> {
        if let ([op], true, Lowering::Fastest) = (ops, alone, lowering)
            && let Some(command) = Command::plain(&op.flattened())
        {
            return Ok(Self::Plain(command));
        }
        let program = Program::in_graph(context, ops, lowering)?;
        Ok(Self::Program(program.into()))
    }

    #[inline]
    pub fn commands(&self) -> &[Command] {
        match self {
            Self::Plain(command) => std::slice::from_ref(command),
            Self::Program(program) => &program.commands,
            Self::Borrowed(commands) => commands,
        }
    }

    /// Such a node must never be disabled: driver 580 then lets the nodes after it start before those
    /// before it have ended. Disabled kernels and copies keep their order.
    pub fn has_fill_node(&self) -> bool {
        self.commands()
            .iter()
            .any(|it| matches!(it, Command::Fill(_)))
    }

    /// Whether any fills and copies at all can take its place.
    pub fn is_one_kernel(&self) -> bool {
        matches!(self.commands(), [Command::Kernel { .. }])
    }
}

/// The copy as the driver's own node, if there is one for it. `first` is its first layer, relocated.
pub(super) fn solid_params(solid: &Solid, first: &Op) -> Option<CUDA_MEMCPY3D> {
    let [(dst_height, dst_pitch), (src_height, src_pitch)] = solid.strides;
    (dst_pitch.max(src_pitch) as u64 <= MAX_PITCH).then_some(CUDA_MEMCPY3D {
        dst_height,
        dst_pitch,
        src_height,
        src_pitch,
        depth: solid.layers.len(),
        ..copy_params(first.dst(), first.src()?)
    })
}
