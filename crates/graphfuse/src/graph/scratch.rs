//! The lives of the memory that a graph allocates and frees each time it runs.

use std::sync::Arc;

use graphfuse_plan::graph::{Edge, Kind};
use graphfuse_plan::{NodeId, Plan, Region};

use super::addresses::number;
use super::level::{Item, Level, Payload};
use super::new_node::NewNode;
use crate::memory::{Allocation, Use};
use crate::{Error, Result};

/// The nodes between which one allocation exists.
#[derive(Clone)]
pub(super) struct Scratch {
    pub alloc: NodeId,
    pub free: Option<NodeId>,
    pub memory: Arc<Allocation>,
}

impl Scratch {
    pub fn node(&self, kind: fn(Option<Region>) -> Kind, payload: Payload) -> NewNode {
        let region = Region::linear(self.memory.start, self.memory.bytes.max(1));
        NewNode::new(kind(region), payload, [Use::new(&self.memory, true)])
    }
}

/// The allocations of any graph that `item` uses, each once.
pub(super) fn used_by(item: &Item) -> Vec<&Arc<Allocation>> {
    let mut used = Vec::new();
    item.each_use(&mut |Use { allocation, .. }| {
        used.extend(allocation.scratch_of().map(|_| allocation))
    });
    used.sort_unstable_by_key(|memory| Arc::as_ptr(memory));
    used.dedup_by_key(|memory| Arc::as_ptr(memory));
    used
}

/// Refuses `item` as node `at` of the graph `id`, if memory of that graph does not exist there.
#[inline]
pub(super) fn check_live(
    plan: &Plan,
    id: u64,
    all: &[Scratch],
    at: NodeId,
    item: &Item,
) -> Result<()> {
    if all.is_empty() {
        return Ok(());
    }
    for memory in used_by(item)
        .into_iter()
        .filter(|it| it.scratch_of() == Some(id))
    {
        let Scratch { alloc, free, .. } = all[number(memory.start)];
        let (verb, node) = match free {
            _ if at < alloc => ("allocates only later", alloc),
            Some(free) if free < at => ("has freed", free),
            _ => continue,
        };
        return Err(Error::invalid(
            format_args!("it uses memory that {} {verb}", plan.label(node)),
            "use a buffer from Graph::alloc only between its alloc and its free",
        ));
    }
    Ok(())
}

/// The edges that keep every use of the outermost graph's allocations inside their lives.
///
/// Accesses alone would not: order may be explicit, and a programmatic edge lets a kernel outlast the next.
pub(super) fn edges(plan: &Plan, level: &Level, all: &[Scratch]) -> Result<Vec<Edge>> {
    let (mut edges, mut freed) = (Vec::new(), Vec::new());
    for (id, item) in level.unless_flat() {
        for memory in used_by(item) {
            if memory.scratch_of() != Some(level.id) {
                return Err(Error::invalid(
                    "it uses a buffer from another graph's alloc, which exists only while that graph runs",
                    "allocate it in this graph, or make this graph a child of that one",
                )
                .at(plan.label(id)));
            }
            let Scratch { alloc, free, .. } = all[number(memory.start)];
            edges.extend((id != alloc).then(|| Edge::new(alloc, id)));
            edges.extend(
                free.filter(|&free| free != id)
                    .map(|free| Edge::new(id, free)),
            );
        }
        // The driver reuses memory only where the allocation follows the free.
        match item.payload {
            Payload::Free if level.infers_order => freed.push(id),
            Payload::Alloc => edges.extend(freed.drain(..).map(|free| Edge::new(free, id))),
            _ => {}
        }
    }
    Ok(edges)
}
