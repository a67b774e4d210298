//! Fills and copies: batches, tables and block copies.

mod batch;
mod blocks;
mod check;
mod entry;
mod gpu;
mod skipped;
mod table;

pub use batch::Batch;
pub(crate) use batch::{batch_kind, too_many};
pub use blocks::{BlockCopy, BlockIndex, BlockMap};
pub(crate) use check::{Checker, plain_copy, plain_fill, shape};
pub use entry::{CopyParams, Entry};
pub(crate) use entry::{Form, Repeat, unchecked_fill};
pub(crate) use gpu::{Command, Lowering, Program, Routine, read_back};
pub use skipped::Skipped;
pub(crate) use table::SharedTable;
pub use table::{Descriptor, Table, TableBuilder};
