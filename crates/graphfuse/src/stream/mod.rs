//! Queues of work on either device, and recording what is put on one.

mod capture;
mod handle;
mod recording;
mod task;

pub(crate) use capture::{Captured, capture};
pub use handle::Stream;
pub(crate) use task::{Action, CpuCode, CpuTask};
