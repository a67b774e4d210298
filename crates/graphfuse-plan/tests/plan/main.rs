//! The tests of the plan crate, as one binary.

mod file;
mod regions;
mod rules;
mod waves;
