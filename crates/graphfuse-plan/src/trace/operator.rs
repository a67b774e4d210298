//! What is known of some of a graph's nodes, beyond what the driver tells.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Call;
use crate::describe::printable;
use crate::graph::Kernel;
use crate::{Op, View};

/// One call that put nodes into a graph, as its framework recorded it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Operator {
    /// What its framework calls it.
    pub name: Arc<str>,
    /// Where the program made the call, such as `at model.py:12`. It may be empty.
    pub line: Arc<str>,
    /// Indices of the graph's own nodes. No other operator has them.
    pub nodes: Vec<u32>,
    /// When it ran, on the allocator's clock.
    pub times: Range<u32>,
    /// The tensors that it may read.
    pub reads: Vec<View>,
    /// The tensors that it may read or write.
    pub writes: Vec<View>,
    /// What it does with them.
    pub effect: Effect,
    /// Its arguments and results, if a formula might be known for it.
    pub call: Option<Arc<Call>>,
    /// Why its framework cannot vouch that those are all.
    pub barrier_reason: Option<Arc<str>>,
    /// Whether it is the framework's own, and so waits for no other process.
    pub is_builtin: bool,
    /// Whether it draws random numbers, and so reads the generator's seed and offset.
    pub is_random: bool,
    /// Whether it allocates a workspace whether or not its kernels need one, as cuBLAS's calls do.
    pub has_spare_workspace: bool,
}

/// How well an operator is understood.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    /// Its accesses are upper bounds. It is not sure to write any byte.
    #[default]
    Opaque,
    /// It does this fill or copy and no more, so it surely writes the destination.
    Transfer(Op),
}

/// Kernels that a framework cannot be asked to run by themselves, or with a given seed. Each touches only the tensors
/// whose addresses are among its arguments.
const RELAUNCHED: [&str; 5] = [
    "nchwToNhwcKernel",
    "nhwcToNchwKernel",
    "fused_dropout_kernel",
    "distribution_elementwise_grid_stride_kernel",
    "bernoulli_tensor_cuda_kernel",
];

impl Operator {
    /// Whether a formula is matched with this kernel of it by launching that on other memory.
    pub fn may_relaunch(&self, kernel: &Kernel) -> bool {
        self.call.is_some()
            && kernel.attributes == Default::default()
            && (kernel.is_pytorchs() || kernel.name.starts_with("_ZN5cudnn"))
            && RELAUNCHED.iter().any(|it| kernel.name.contains(it))
    }

    /// Whether a kernel of it may have a barrier over its whole grid, as cuDNN's persistent ones do.
    pub fn may_wait_for_own_blocks(&self, kernel: &Kernel) -> bool {
        self.barrier_reason.is_none() && (!self.is_builtin || kernel.name.contains("ersist"))
    }
}

impl fmt::Display for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(printable(&format!("{} {}", self.name, self.line), 300).trim_end())
    }
}
