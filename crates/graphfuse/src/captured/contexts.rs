//! The contexts that a graph's nodes run in.
//!
//! The driver tells a kernel's context, but not a fill's or a copy's. So those are taken to run where
//! the kernels on their GPU do.

use std::collections::{BTreeMap, BTreeSet};

use crate::Result;
use crate::device::Gpu;
use crate::driver::{ContextKind, Entered, NodeContext};

#[derive(Clone, Default)]
pub(super) struct Contexts {
    /// The GPUs that have kernels.
    ordinals: BTreeSet<u32>,
    /// By the GPU's ordinal.
    green: BTreeMap<u32, NodeContext>,
    /// Whether some GPU's kernels are in several contexts, or in one that our kernels cannot join.
    pub is_unclear: bool,
}

impl Contexts {
    pub fn of(kernels: &BTreeSet<NodeContext>) -> Self {
        let ordinals = BTreeSet::from_iter(kernels.iter().map(|it| it.ordinal));
        let of_kind = |kind| kernels.iter().filter(move |it| it.kind == kind);
        Self {
            green: of_kind(ContextKind::Green)
                .map(|&it| (it.ordinal, it))
                .collect(),
            is_unclear: ordinals.len() < kernels.len()
                || of_kind(ContextKind::Other).next().is_some(),
            ordinals,
        }
    }

    /// Whether all kernels run in one context, of this GPU.
    pub fn are_all_on(&self, gpu: &Gpu) -> bool {
        !self.is_unclear && self.ordinals.iter().all(|&it| it == gpu.context.ordinal)
    }

    /// Enters so that new nodes on this GPU run where the others do.
    pub fn enter(&self, gpu: &Gpu) -> Result<Entered> {
        let green = self.green.get(&gpu.context.ordinal).copied();
        Ok(gpu.context.enter_relaxed()?.for_nodes_in(green))
    }
}
