//! Nodes, regions and edges, the rules for them, and how a rewritten plan maps to its original.

pub(crate) mod describe;
pub mod graph;
pub mod lift;
mod map;
pub(crate) mod op;
pub(crate) mod parallel;
mod reason;
pub(crate) mod reduction;
pub(crate) mod region;
pub mod room;
pub mod rules;
pub mod statement;
pub mod view;

pub use map::{Counts, Fate, Map, Origin, Segment};
pub use reason::Reason;
