//! The CUDA driver's structs and entry points, loaded at run time.
//!
//! This crate is internal to graphfuse, and its interface may change in any release. It builds with
//! no CUDA toolkit, starts with no GPU, and serves drivers 12.3 to 13.x. Types, constants and
//! functions keep their C names; fields are in snake case.
//!
//! ```
//! match graphfuse_sys::driver() {
//!     Ok(driver) => {
//!         let mut count = 0;
//!         // SAFETY: the pointer is valid.
//!         unsafe { driver.cuDeviceGetCount(&mut count) }?;
//!         println!("{count} GPUs, CUDA {}", driver.version());
//!     }
//!     Err(reason) => println!("{reason}"),
//! }
//! # Ok::<(), graphfuse_sys::Error>(())
//! ```
#![allow(non_camel_case_types, non_snake_case)]
// `inventory`'s macro names target systems that older compilers do not know.
#![cfg_attr(test, allow(unexpected_cfgs))]

#[macro_use]
mod macros;

mod context;
mod copy;
mod driver;
mod error;
mod exec;
mod fill;
mod graph;
#[cfg(test)]
mod header_check;
mod launch;
mod library;
mod mem_op;
mod memory;
mod module;
mod node;
mod node_params;
pub mod nvrtc;
mod status;
mod stream;
mod version;

use std::ffi::{c_char, c_void};

pub use context::*;
pub use copy::*;
pub use driver::{Driver, driver};
pub use error::Error;
pub use exec::*;
pub use fill::*;
pub use graph::*;
pub use launch::*;
pub use mem_op::*;
pub use memory::*;
pub use module::*;
pub use node_params::*;
pub use status::*;
pub use stream::*;
pub use version::Version;

/// C's `uint64_t`, which the C compiler tells apart from the `unsigned long long` that `u64` stands for.
pub type cuuint64_t = u64;
