//! Memory: who owns it, who may touch it now, and typed windows on it.

mod allocation;
mod buffer;
mod gate;
mod held;
mod registry;
mod transfer;

pub use allocation::Access;
pub(crate) use allocation::Allocation;
pub use buffer::Buffer;
pub(crate) use buffer::{Window, within};
pub(crate) use held::Held;
pub(crate) use registry::Registry;
