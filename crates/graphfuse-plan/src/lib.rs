//! The rules, file formats and optimiser behind graphfuse, as plain data.
//!
//! This crate is internal: its interface follows the needs of `graphfuse` and may change in any release.
#![forbid(unsafe_code)]

pub mod check;
pub mod cost;
mod describe;
pub mod dot;
pub mod dump;
pub mod file;
pub mod graph;
pub mod input;
pub mod lift;
mod op;
pub mod optimise;
pub mod order;
mod region;
pub mod report;
pub mod room;
pub mod rules;
pub mod text;
mod waves;

pub use graph::{NodeId, Plan};
pub use op::{Op, Source};
pub use region::Region;
pub use waves::Waves;
