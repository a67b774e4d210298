//! The CUDA back end: everything that calls the driver.

mod command;
mod context;
mod exec;
mod kernels;
mod lane;
mod memory;
mod pieces;
mod program;
mod reclaim;
mod replay;
mod sweep;
mod wave;

pub(crate) use command::{Command, copy_params};
pub(crate) use context::{Context, count, refuse_in_callback};
pub(crate) use exec::{Exec, RawGraph};
pub(crate) use lane::{Lane, Queue};
pub(crate) use memory::Block;
pub(crate) use program::{Lowering, Program};
pub(crate) use reclaim::keep_alive;
pub(crate) use replay::Replay;
pub(crate) use sweep::Sweep;
