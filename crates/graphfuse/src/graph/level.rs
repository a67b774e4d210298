//! What a plan leaves out: each node's arguments, closures and memory.

use std::sync::Arc;

use graphfuse_plan::NodeId;
use graphfuse_plan::graph::{Edge, NodePath};

use super::host::HostNode;
use super::imported::Imported;
use super::mem_op::Word;
use super::volume::Copy3d;
use crate::Event;
use crate::device::Retiring;
use crate::driver::Semaphore;
use crate::kernel::KernelCall;
use crate::memory::{Use, Uses};
use crate::stream::CpuCode;
use crate::transfer::Routine;

/// One graph, child or body. It runs parallel to a plan.
#[derive(Clone)]
pub(super) struct Level {
    /// What its nodes' handles know it by.
    pub id: u64,
    pub items: Vec<Item>,
    /// The edges that the user gave.
    pub edges: Vec<Edge>,
    pub infers_order: bool,
    /// Whether no item has ever had bodies or scratch memory, which spares several walks over them.
    pub flat: bool,
}

/// It keeps alive all that its node points at, in values that wait for launches in flight.
#[derive(Clone)]
pub(super) struct Item {
    pub payload: Payload,
    /// Its own, without those of its bodies.
    pub uses: Uses,
    /// Whether its fills and copies run as one kernel, because the driver once refused to update them.
    pub flexible: bool,
}

#[derive(Clone)]
pub(super) enum Payload {
    /// The plan has them.
    Ops,
    Copy3d(Arc<Copy3d>),
    Routine(Arc<dyn Routine>),
    Kernel(KernelCall),
    /// A library's call, as a GPU has captured it.
    Call(Arc<Retiring<Imported>>),
    /// A library's call on the CPU.
    CpuCall(Arc<dyn CpuCode>),
    /// A kernel, a call, a table or a block copy that the CPU has captured.
    Recorded(Arc<dyn CpuCode>),
    Host(Arc<HostNode>),
    Child(Box<Level>),
    Imported(Arc<Retiring<Imported>>),
    /// Its bodies. The plan has its value.
    Conditional(Vec<Level>),
    Empty,
    Record(Event),
    Wait(Event),
    /// Its use is what it allocates.
    Alloc,
    /// Its use is what it frees.
    Free,
    MemOps(Vec<Word>),
    Semaphore(Arc<Retiring<Arc<Semaphore>>>),
}

impl Payload {
    /// What messages call it. An update replaces a node only by one with the same noun.
    pub fn noun(&self) -> &'static str {
        match self {
            Self::Ops | Self::Copy3d(_) => "a fill, copy or batch",
            Self::Routine(it) => it.noun(),
            Self::Kernel(_) | Self::Recorded(_) => "a kernel",
            Self::Call(_) | Self::CpuCall(_) => "a library call",
            Self::Host(_) => "a host closure",
            Self::Child(_) | Self::Imported(_) => "a child graph or capture",
            Self::Conditional(_) => "a conditional",
            Self::Empty => "an empty node",
            Self::Record(_) => "an event record",
            Self::Wait(_) => "an event wait",
            Self::Alloc => "an allocation",
            Self::Free => "a free",
            Self::MemOps(_) => "a list of memory operations",
            Self::Semaphore(_) => "an external semaphore",
        }
    }

    #[inline]
    pub fn bodies(&self) -> &[Level] {
        match self {
            Self::Child(body) => std::slice::from_ref(body),
            Self::Conditional(bodies) => bodies,
            _ => &[],
        }
    }

    pub(super) fn bodies_mut(&mut self) -> &mut [Level] {
        match self {
            Self::Child(body) => std::slice::from_mut(body),
            Self::Conditional(bodies) => bodies,
            _ => &mut [],
        }
    }

    /// How many levels it holds, one within another.
    pub fn depth(&self) -> usize {
        let inner = |body: &Level| body.unless_flat().map(|it| it.1.payload.depth()).max();
        let depths = self
            .bodies()
            .iter()
            .map(|body| 1 + inner(body).unwrap_or(0));
        depths.max().unwrap_or(0)
    }
}

impl Item {
    #[inline(always)]
    pub fn is_flat(&self) -> bool {
        self.payload.bodies().is_empty()
            && self
                .uses
                .iter()
                .all(|it| it.allocation.scratch_of().is_none())
    }

    /// Visits its uses and its bodies'. An allocation may come more than once.
    pub fn each_use<'a>(&'a self, visit: &mut impl FnMut(&'a Use)) {
        self.uses.iter().for_each(&mut *visit);
        for body in self.payload.bodies() {
            body.each_use(visit);
        }
    }
}

impl Level {
    /// The items with their ids, or none if none has bodies or scratch memory.
    pub fn unless_flat(&self) -> impl Iterator<Item = (NodeId, &Item)> {
        let items = if self.flat { &[] } else { &self.items[..] };
        (0..).map(NodeId).zip(items)
    }

    /// Puts `item` in the place of the one at `path`, and gives that.
    pub fn replace(&mut self, path: &NodePath, item: Item) -> Item {
        let level = self.inner(&path.within);
        level.flat &= item.is_flat();
        std::mem::replace(&mut level.items[path.node.index()], item)
    }

    #[inline]
    fn inner(&mut self, way: &[(NodeId, u32)]) -> &mut Self {
        way.iter().fold(self, |level, &(id, body)| {
            &mut level.items[id.index()].payload.bodies_mut()[body as usize]
        })
    }

    pub fn each_use<'a>(&'a self, visit: &mut impl FnMut(&'a Use)) {
        for item in &self.items {
            item.each_use(visit);
        }
    }

    /// Visits every level inside this one, with the way to it.
    pub fn each_inner(
        &self,
        way: &mut Vec<(NodeId, u32)>,
        visit: &mut impl FnMut(&Self, &[(NodeId, u32)]),
    ) {
        for (id, item) in self.unless_flat() {
            for (index, body) in (0..).zip(item.payload.bodies()) {
                way.push((id, index));
                visit(body, way);
                body.each_inner(way, visit);
                way.pop();
            }
        }
    }
}

impl std::ops::Index<&NodePath> for Level {
    type Output = Item;

    #[inline]
    fn index(&self, path: &NodePath) -> &Item {
        let level = (path.within.iter()).fold(self, |level, &(id, body)| {
            &level.items[id.index()].payload.bodies()[body as usize]
        });
        &level.items[path.node.index()]
    }
}

impl std::ops::IndexMut<&NodePath> for Level {
    #[inline]
    fn index_mut(&mut self, path: &NodePath) -> &mut Item {
        &mut self.inner(&path.within).items[path.node.index()]
    }
}
