//! The CUDA back end: everything that calls the driver.

mod command;
mod context;
mod event;
mod exec;
mod graph;
mod kernels;
mod lane;
mod memory;
mod module;
mod packing;
mod pair;
mod pieces;
mod program;
mod reclaim;
mod replay;
mod retiring;
mod stages;
mod sweep;
mod wave;

pub(crate) use command::{Command, copy_params};
pub(crate) use context::{Context, as_callback, count, refuse_in_callback};
pub(crate) use event::RawEvent;
pub(crate) use exec::{Exec, RawGraph, nodes_of, pointer};
pub(crate) use graph::{
    Capturing, Edit, FillCall, Imported, Instance, Places, Semaphore, Style, launched_in_capture,
};
pub(crate) use lane::{Lane, Queue, waited_in_capture};
pub(crate) use memory::Block;
pub(crate) use module::{LoadedFunction, LoadedModule};
pub(crate) use program::{Lowering, Program};
pub(crate) use reclaim::keep_alive;
pub(crate) use replay::Replay;
pub(crate) use retiring::Retiring;
pub(crate) use sweep::Sweep;
