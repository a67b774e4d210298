//! All that a framework and the driver tell of one capture, as plain data.

use serde::{Deserialize, Serialize};

use super::Operator;
use crate::{Plan, Region};

/// The facts that a [`Trace`](super::Trace) is made of.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Capture {
    /// The driver's graph.
    #[serde(skip)]
    pub graph: Plan,
    /// In the order of their calls.
    pub operators: Vec<Operator>,
    /// For each node. It may end early.
    pub args: Vec<KernelArgs>,
    /// Without one, the operators' tensors are all that they touch.
    pub allocator: Option<Allocator>,
    /// The driver's allocations around every address above, in ascending order.
    pub allocations: Vec<Allocation>,
    /// The GPU that it runs on.
    pub device: u32,
    /// Whether that GPU and its driver let a kernel start before the one that it waits for has ended.
    #[serde(default)]
    pub has_dependent_launch: bool,
}

/// What a node's launch parameters show.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KernelArgs {
    /// Whether the driver is too old to show the arguments.
    pub are_unknown: bool,
    /// The words of its arguments that could be addresses. A struct's padding may hold old ones.
    pub words: Vec<u64>,
    /// Those of them that an argument begins with, which are no padding.
    pub pointers: Vec<u64>,
    /// The share of the GPU that its blocks fill, if they all fit at once and may wait for one another.
    pub resident_share: Option<f32>,
    /// Each argument, for a kernel that [may be launched again](super::Operator::may_relaunch).
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub bytes: Vec<Vec<u8>>,
}

/// Memory that the driver gave out in one piece.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    /// Its bytes.
    pub region: Region,
    /// Its GPU, if it is a GPU's ordinary memory.
    pub device: Option<u32>,
}

/// What a framework's allocator did during a capture.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Allocator {
    /// All the memory that it hands blocks out of.
    pub segments: Vec<Region>,
    /// The blocks in use at the end.
    pub blocks: Vec<Region>,
    /// In order.
    pub changes: Vec<Change>,
    /// When the program dropped the block at each address, where the tracer then held it a little longer.
    pub dropped: Vec<(u32, u64)>,
    /// Memory that the program may read at any time, since it has an address or an alias of it.
    pub escaped: Vec<Region>,
}

/// A block was allocated or freed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// When, on the clock that also times the operators.
    pub time: u32,
    /// The block.
    pub block: Region,
    /// Whether it was allocated.
    pub allocates: bool,
}
