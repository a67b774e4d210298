//! Copying the blocks of a paged cache by pairs of indices.

mod copy;
mod launch;
mod layers;
mod pairs;

pub use copy::BlockCopy;
pub use pairs::BlockIndex;
