//! Explaining and optimising a `CUgraph` that somebody else has made.

mod addresses;
mod chains;
mod contexts;
mod decision;
mod declared;
mod editor;
mod exec;
mod following;
mod graph;
mod read;
mod rewiring;
mod rewrite;
mod snapshot;
pub(crate) mod stamps;
mod tuner;
mod wired;

pub use exec::CapturedExec;
pub use graph::CapturedGraph;
pub(crate) use graph::optimise;
pub(crate) use read::read;
pub use tuner::Tuner;
