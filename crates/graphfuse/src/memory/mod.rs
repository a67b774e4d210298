//! Memory: who owns it, who may touch it now, and typed windows on it.

mod allocation;
mod buffer;
mod bytes;
mod held;
mod host;
mod locks;
mod registry;

use std::sync;

pub use allocation::Access;
pub(crate) use allocation::Allocation;
pub use buffer::Buffer;
pub(crate) use buffer::{Window, read_only, within};
pub(crate) use bytes::{Progress, run, run_here, run_one};
pub(crate) use held::{Held, Use, Uses};
pub(crate) use host::packed;
