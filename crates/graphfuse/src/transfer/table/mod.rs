//! A batch whose entries an earlier kernel writes.

mod builder;
mod layout;
mod run;
mod sweep;

pub use builder::{Descriptor, TableBuilder};
pub(crate) use run::SharedTable;
pub use run::Table;
