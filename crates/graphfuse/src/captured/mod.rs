//! Explaining and optimising a `CUgraph` that somebody else has made.

mod addresses;
mod contexts;
mod decision;
mod editor;
mod exec;
mod following;
mod graph;
mod read;
mod rewrite;

pub use exec::CapturedExec;
pub use graph::CapturedGraph;
pub(crate) use graph::optimise;
pub(crate) use read::read;
