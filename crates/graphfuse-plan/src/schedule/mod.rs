//! Rewiring a captured graph by what its operators touch.
//!
//! A framework tells which nodes each [`Operator`] made, and which bytes it touches. A [`Trace`] has a
//! plan with one node for each. The optimiser makes [`Candidate`]s of that, which its checker confirms,
//! and each expands to a [`Wiring`] of the graph's own nodes. Nothing here runs or times a graph: a
//! [`Race`] and [`verify`] say what to run, and are told the result.

mod candidates;
mod findings;
mod hidden;
mod operator;
mod race;
mod trace;
mod verify;
mod wiring;

pub use candidates::Candidate;
pub use hidden::{Allocator, Change};
pub use operator::{Operator, Strided};
pub use race::{Race, Turn};
pub use trace::Trace;
pub use verify::{Runner, Verdict, Verification, verify};
pub use wiring::Wiring;
