//! The optimiser, its cost model and its checker.

mod generate;
mod interpret;
mod random;
