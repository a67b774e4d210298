//! The CPU back end.

mod bytes;

pub(crate) use bytes::{run, run_here, run_one};
