//! The tests of the plan crate, as one binary.

mod file;
mod graphs;
mod order;
mod regions;
mod rules;
mod waves;
