//! Remembering which fills have taken a new value, so that the next needs only the driver's call.
//!
//! That call is short enough for the checks in [`values`](super::values) to add 3% to it.
#![allow(unsafe_code)]

use std::sync::Arc;

use graphfuse_plan::graph::Kind;
use graphfuse_plan::{NodeId, Plan};

use super::executable::Backend;
use super::{Executable, Node};
use crate::cuda::FillCall;
use crate::entry::Repeat;
use crate::memory::Window;

#[derive(Default)]
pub(super) struct Refills {
    /// How many updates have changed more than a value.
    changes: u64,
    /// By the index of a node of the outermost graph.
    known: Vec<Option<Refill>>,
}

#[derive(Clone)]
struct Refill {
    key: Key,
    kept: NodeId,
    /// `None` on the CPU.
    call: Option<FillCall>,
}

/// All that the checks depended on.
#[derive(Clone, PartialEq)]
struct Key {
    changes: u64,
    graph: u64,
    /// The node holds the allocation, so no other can take its place before the next change.
    allocation: usize,
    start: u64,
    shape: (usize, usize, usize),
    period: usize,
}

impl Refills {
    /// Must come before every change to the plan or the instance, other than that of a value.
    pub fn forget(&mut self) {
        self.changes += 1;
    }

    #[inline(always)]
    fn key(&self, node: Node, dst: &Window, repeat: Repeat) -> Key {
        Key {
            changes: self.changes,
            graph: node.graph,
            allocation: Arc::as_ptr(&dst.allocation).addr(),
            start: dst.start,
            shape: (dst.row, dst.rows, dst.pitch),
            period: repeat.period,
        }
    }
}

#[inline(always)]
fn set_value(plan: &mut Plan, id: NodeId, value: u64) {
    if let Kind::Transfer(transfer) = &mut plan[id].kind {
        transfer.op.set_value(value);
    }
}

impl Executable {
    /// Gives `None`, and does nothing, unless only the value differs from a [remembered](Self::remember) fill.
    #[inline(always)]
    pub(super) fn refill(&mut self, node: Node, dst: &Window, repeat: Repeat) -> Option<()> {
        let key = self.refills.key(node, dst, repeat);
        let known = self.refills.known.get_mut(node.id.index())?.as_mut();
        let Refill { kept, call, .. } = known.filter(|it| it.key == key)?;
        if let Some(call) = call {
            // SAFETY: the instance was up to date, so only a change could have replaced it or the
            // node's memory, and there has been none.
            unsafe { call.make(repeat.value) }?;
        }
        set_value(&mut self.optimised.plan, *kept, repeat.value);
        if let Some(given) = &mut self.given {
            set_value(given, node.id, repeat.value);
        }
        Some(())
    }

    /// `node` must be of the outermost graph, and have just taken this fill as a new value.
    pub(super) fn remember(&mut self, node: Node, dst: &Window, repeat: Repeat) -> Option<()> {
        let (index, key) = (node.id.index(), self.refills.key(node, dst, repeat));
        let kept = self.optimised.map.fates[index].node()?;
        let call = match &self.backend {
            Backend::Cuda(instance) => {
                // Otherwise the next launch may instantiate it again.
                instance.is_up_to_date().then_some(())?;
                Some((instance.places()).fill_call(kept, dst.region()?, repeat.period)?)
            }
            Backend::Cpu(_) => None,
        };
        let known = &mut self.refills.known;
        known.resize(known.len().max(index + 1), None);
        known[index] = Some(Refill { key, kept, call });
        Some(())
    }
}
