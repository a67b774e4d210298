//! Copying the blocks of a cache, such as a paged KV cache, by indices.

mod copy;
mod cpu;
mod job;
mod launch;
mod layers;
mod map;
mod pairs;

pub use copy::BlockCopy;
pub use map::{BlockIndex, BlockMap};
