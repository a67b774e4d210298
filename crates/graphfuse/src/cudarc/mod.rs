//! Slices, streams and captured graphs of [cudarc](https://docs.rs/cudarc).
//!
//! | cudarc | graphfuse |
//! |---|---|
//! | `&CudaContext` | [`Device::try_from`](crate::Device) |
//! | `&Arc<CudaStream>` | [`Stream::try_from`](crate::Stream) |
//! | `CudaSlice<T>` | [`Shared::new`], which both libraries take |
//! | `CudaGraph` | [`CapturedGraph::from`](crate::CapturedGraph), or [`capture()`] in the first place |

mod capture;
mod convert;
mod shared;

pub use capture::capture;
pub use shared::Shared;
