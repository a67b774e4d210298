//! The CUDA back end: everything that calls the driver.

mod command;
mod context;
mod event;
mod exec;
mod graph;
mod kernels;
mod lane;
mod mappings;
mod memory;
mod module;
mod packing;
mod pair;
mod pieces;
mod program;
mod read_back;
mod reclaim;
mod replay;
mod retiring;
mod stages;
mod sweep;
mod wave;

pub(crate) use command::{Command, copy_params};
pub use context::leave_threads_as_found;
pub(crate) use context::{Context, Entered, as_callback, count, refuse_in_callback};
pub(crate) use event::RawEvent;
pub(crate) use exec::{Exec, RawGraph, nodes_of, pointer};
pub(crate) use graph::{
    Capturing, Edit, FillCall, Imported, Instance, Places, Semaphore, Style, launched_in_capture,
};
pub(crate) use kernels::OwnKernel;
pub(crate) use lane::{Lane, Queue, waited_in_capture};
pub(crate) use mappings::HostMappings;
pub(crate) use memory::Block;
pub(crate) use module::{LoadedFunction, LoadedModule, compiled_cluster};
pub(crate) use program::{Lowering, Program};
pub(crate) use reclaim::keep_alive;
pub(crate) use replay::Replay;
pub(crate) use retiring::Retiring;
pub(crate) use sweep::Sweep;
