//! Memory that a graph allocates and frees each time it runs.
//!
//! Its real address is known only to an instance, and differs in the next one. So its buffers have
//! made-up addresses, which hold the allocation's number and which a back end [relocates](Addresses).

use std::borrow::Cow;
use std::sync::Arc;

use bytemuck::Pod;
use graphfuse_plan::graph::{Edge, Kind};
use graphfuse_plan::{NodeId, Op, Plan, Region};

use super::{Graph, Item, Level, Node, Payload, Work};
use crate::kernel::Arguments;
use crate::memory::Allocation;
use crate::{Buffer, Error, Result};

/// Above every real address.
const FIRST: u64 = 1 << 62;
const OFFSET_BITS: u32 = 42;
const MOST_ALLOCATIONS: usize = 1 << 19;

/// The nodes between which one allocation exists.
#[derive(Clone)]
pub(crate) struct Scratch {
    pub alloc: NodeId,
    free: Option<NodeId>,
    memory: Arc<Allocation>,
}

/// Which of its graph's allocations a made-up address lies in.
pub(crate) fn number(address: u64) -> usize {
    ((address - FIRST) >> OFFSET_BITS) as usize
}

/// Each allocation's real address, by its number.
#[derive(Default)]
pub(crate) struct Addresses(Vec<u64>);

impl Addresses {
    pub fn set(&mut self, made_up: u64, real: u64) {
        let number = number(made_up);
        self.0.resize(self.0.len().max(number + 1), 0);
        self.0[number] = real;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn real(&self, address: u64) -> u64 {
        match address < FIRST {
            true => address,
            false => self.0[number(address)] + address % (1 << OFFSET_BITS),
        }
    }

    #[inline]
    pub fn op(&self, op: &Op) -> Op {
        match self.is_empty() {
            true => *op,
            false => op.moved(|it| self.real(it)).expect("as aligned as before"),
        }
    }

    #[inline]
    pub fn ops<'a>(&self, ops: &'a [Op]) -> Cow<'a, [Op]> {
        match self.is_empty() {
            true => ops.into(),
            false => ops.iter().map(|op| self.op(op)).collect(),
        }
    }

    #[inline]
    pub fn arguments<'a>(&self, arguments: &'a Arguments) -> Cow<'a, Arguments> {
        match self.is_empty() {
            true => Cow::Borrowed(arguments),
            false => Cow::Owned(arguments.moved(|span| span.start = self.real(span.start))),
        }
    }
}

impl Scratch {
    fn work(&self, kind: fn(Option<Region>) -> Kind, payload: Payload) -> Work {
        let region = Region::linear(self.memory.start, self.memory.bytes.max(1));
        Work::new(kind(region), payload, vec![self.memory.clone()])
    }
}

impl Graph {
    /// Adds a node that allocates `len` elements on each launch, and gives their buffer.
    ///
    /// They start with **unspecified values**, and last until [`free`](Self::free) or the graph's end.
    /// Only this graph's nodes, and those of graphs inside it, can use the buffer. Its
    /// [`address`](Buffer::address) is made up.
    #[doc(alias = "cuGraphAddMemAllocNode")]
    pub fn alloc<T: Pod>(&mut self, len: usize) -> Result<Buffer<T>> {
        let (bytes, number) = (len as u128 * size_of::<T>() as u128, self.scratch.len());
        if bytes >= 1 << OFFSET_BITS || number == MOST_ALLOCATIONS {
            return Err(self.refuse(Error::invalid(
                format_args!(
                    "this is allocation {number}, of {bytes} bytes, but a graph makes fewer than {MOST_ALLOCATIONS}, each under 4 TiB"
                ),
                "look for a negative number that was cast to an unsigned one",
            )));
        }
        let start = FIRST + ((number as u64) << OFFSET_BITS);
        let scratch = Scratch {
            alloc: self.next_id(),
            free: None,
            memory: Allocation::scratch(self.device.state, self.level.id, start, bytes as u64),
        };
        self.push(scratch.work(Kind::Alloc, Payload::Alloc));
        let buffer = Buffer::whole(scratch.memory.clone());
        self.scratch.push(scratch);
        Ok(buffer)
    }

    /// Adds a node that frees the allocation that `buffer` lies in, so that a later one can reuse it.
    #[doc(alias = "cuGraphAddMemFreeNode")]
    pub fn free<T: Pod>(&mut self, buffer: &Buffer<T>) -> Result<Node> {
        let memory = &buffer.window.allocation;
        if memory.scratch_of() != Some(self.level.id) {
            return Err(self.refuse(Error::invalid(
                "the buffer does not come from this graph's alloc",
                "other buffers are freed by dropping them",
            )));
        }
        let number = number(memory.start);
        let node = self.add(Ok(self.scratch[number].work(Kind::Free, Payload::Free)))?;
        self.scratch[number].free = Some(node.id);
        Ok(node)
    }

    pub(super) fn free_the_rest(&mut self) {
        for number in 0..self.scratch.len() {
            if self.scratch[number].free.is_none() {
                let node = self.push(self.scratch[number].work(Kind::Free, Payload::Free));
                self.scratch[number].free = Some(node.id);
            }
        }
    }
}

/// The allocations of any graph that `item` uses, each once.
pub(super) fn used_by(item: &Item) -> Vec<&Arc<Allocation>> {
    let mut used = Vec::new();
    item.each_allocation(&mut |memory| used.extend(memory.scratch_of().map(|_| memory)));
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
