//! Who must precede whom: among a batch's entries, and among a plan's nodes.

mod index;
pub mod order;
pub mod programmatic;
pub(crate) mod waves;
