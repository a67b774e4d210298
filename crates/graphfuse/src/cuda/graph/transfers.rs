//! Choosing the launches for a node's fills and copies.

use graphfuse_plan::Op;
use graphfuse_sys::CUDA_MEMCPY3D;

use crate::Result;
use crate::cuda::command::{MAX_PITCH, copy_params};
use crate::cuda::{Command, Context, Lowering, Program};
use crate::graph::{Addresses, Solid};

/// Commands to run one after another, and the table that they read.
pub(super) enum Launches {
    Program(Program),
    /// A table's, which holds what they read.
    Borrowed(Box<[Command]>),
}

impl Launches {
    pub fn new(context: &'static Context, ops: &[Op], lowering: Lowering) -> Result<Self> {
        Program::in_graph(context, ops, lowering).map(Self::Program)
    }

    #[inline]
    pub fn commands(&self) -> &[Command] {
        match self {
            Self::Program(program) => &program.commands,
            Self::Borrowed(commands) => commands,
        }
    }

    /// Whether any fills and copies at all can take its place.
    pub fn is_one_kernel(&self) -> bool {
        matches!(self.commands(), [Command::Kernel { .. }])
    }
}

/// The driver's own node for an op that the user added as a node, if there is one for it.
#[inline(always)]
pub(super) fn plain(addresses: &Addresses, op: &Op) -> Option<Command> {
    Command::plain(&addresses.op(op).flattened())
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
