//! Typed formulas and index maps, the kernels that are made of them, an interpreter, and rendering to CUDA C.
//!
//! This crate is internal: its interface follows the needs of `graphfuse` and may change in any release.
#![forbid(unsafe_code)]

// Each imports only those above it.

mod scalar;

mod op;

mod formula;

mod parse;

mod index;

mod body;

mod interpret;

mod launch;

mod render;

pub use body::{Access, Body, Lane, Product, Register, Step, Value};
pub use formula::{Formula, Node};
pub use index::{Index, Variable};
pub use interpret::{Bytes, Memory, dot, interpret};
pub use launch::{Launch, PRELUDE, RenderedBody};
pub use op::Op;
pub use parse::{Binding, parse};
pub use render::render;
pub use scalar::{DType, Scalar};
