//! The CPU back end.

mod bytes;
mod graph;

pub(crate) use bytes::{Progress, run, run_here, run_one};
pub(crate) use graph::Runner;
