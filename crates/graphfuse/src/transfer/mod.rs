//! Fills and copies: batches, tables, block copies, and transfers that do not block.

mod batch;
mod blocks;
mod check;
mod entry;
mod gpu;
mod pattern;
mod skipped;
mod staged;
mod table;

pub use batch::Batch;
pub(crate) use batch::{batch_kind, limited};
pub use blocks::{BlockCopy, BlockIndex, BlockMap};
pub(crate) use check::{Checker, plain_copy, plain_fill, shape};
pub use entry::{CopyParams, Entry};
pub(crate) use entry::{Form, Repeat, unchecked_fill};
pub(crate) use gpu::{Command, Lowering, Program, Routine, read_back};
pub use skipped::Skipped;
pub use staged::Download;
pub(crate) use table::SharedTable;
pub use table::{Descriptor, Table, TableBuilder};
