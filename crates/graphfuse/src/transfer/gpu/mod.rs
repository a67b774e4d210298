//! The launches that run fills and copies on a GPU.

mod command;
mod kernels;
mod packing;
mod pieces;
mod program;
mod read_back;
mod replay;
mod stages;
mod wave;

pub(super) use command::Chain;
pub(crate) use command::{Command, Routine};
pub(crate) use program::Program;
pub(crate) use read_back::read_back;
pub(super) use replay::Replay;
pub(crate) use stages::Lowering;
