//! Whole graphs: building them, running them and changing them.

mod addresses;
mod builder;
mod cpu;
mod executable;
mod explain;
mod gpu;
mod host;
mod imported;
mod level;
mod mem_op;
mod nesting;
mod new_node;
mod order;
mod profile;
mod raw;
mod scratch;
mod update;
mod values;
mod verbs;
mod view;
mod volume;

pub use builder::{Graph, Node};
pub use executable::Executable;
pub use mem_op::{MemOp, Until};
pub use update::Update;
pub use volume::Volume;
