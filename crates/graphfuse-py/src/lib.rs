//! `graphfuse._native`: the Rust library, for the Python package in `python/graphfuse`.
//!
//! That package reads arrays and streams, and is the only caller. What it passes as an address or a
//! handle is trusted here.
//!
//! Every call into the library releases the GIL first. The library drops an array's owner on any
//! thread, and PyO3 then only queues the reference for the next thread that holds the GIL. So no
//! thread waits for the GIL while it holds one of the library's locks, or inside a driver callback.

mod batch;
mod blocks;
mod descriptors;
mod device;
mod dlpack;
mod error;
mod graphs;
mod rows;
mod shared;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        batch::Batch,
        blocks::BlockCopy,
        device::{Stream, device_of, synchronize},
        dlpack::read_dlpack,
        graphs::{report_file, report_graph},
        rows::overlap,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
