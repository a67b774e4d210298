//! Devices, their streams and events, and freeing behind fences.

mod completion;
mod event;
mod fences;
mod gpu;
mod handle;
mod library;
mod place;
mod pool;
mod stream;

pub use completion::Completion;
pub use event::Event;
pub(crate) use gpu::{Gpu, Retiring};
pub use handle::Device;
pub(crate) use handle::{PerDevice, State};
pub(crate) use library::Library;
pub(crate) use place::{HostMappings, is_pinned, place_of};
pub(crate) use pool::PooledMemory;
pub(crate) use stream::{GpuStream, LastStream, waited_in_capture};
