//! Reading a `CUgraph` into a plan.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use graphfuse_plan::graph::{
    Batch, Condition, Conditional, Edge, Kernel, Kind, MAX_DEPTH, NodePath, Place,
};
use graphfuse_plan::input::Input;
use graphfuse_plan::rules::Violation;
use graphfuse_plan::{NodeId, Plan, Region, lift};
use graphfuse_sys as sys;

use super::addresses::AddressMap;
use super::contexts::Contexts;
use crate::driver::{
    Body, CopySide, Description, Graph, KernelCache, KernelNode, Node, NodeContext,
};
use crate::transfer::{read_back, unchecked_fill};
use crate::{Device, Error, Result};

/// A graph as a plan, and the way back.
pub(crate) struct Reading {
    pub input: Input,
    pub handles: Handles,
    pub(super) contexts: Contexts,
    pub(super) addresses: AddressMap,
}

/// What the driver's graph calls one plan and its nodes.
#[derive(Default)]
pub(crate) struct Handles {
    pub body: Body,
    /// By [`NodeId`].
    pub nodes: Vec<Node>,
    pub bodies: BTreeMap<NodeId, Vec<Handles>>,
}

impl Handles {
    /// Visits every node at every depth, each before those in its bodies.
    pub fn each(&self, visit: &mut impl FnMut(NodePath, Node)) {
        self.each_within(&mut Vec::new(), visit);
    }

    fn each_within(&self, within: &mut Vec<(NodeId, u32)>, visit: &mut impl FnMut(NodePath, Node)) {
        for (node, &handle) in (0..).map(NodeId).zip(&self.nodes) {
            let path = NodePath {
                within: within.clone(),
                node,
            };
            visit(path, handle);
            for (index, body) in (0..).zip(self.bodies.get(&node).into_iter().flatten()) {
                within.push((node, index));
                body.each_within(within, visit);
                within.pop();
            }
        }
    }
}

/// Reads a graph and all that is nested in it. A node that cannot be read is a barrier.
///
/// With `opens_batches`, our own batch kernels are read as the fills and copies that they do.
pub(crate) fn read(graph: &mut Graph, opens_batches: bool) -> Result<Reading> {
    let mut reader = Reader {
        graph,
        kernels: KernelCache::default(),
        addresses: AddressMap::default(),
        within: Vec::new(),
        input: Input::default(),
        contexts: BTreeSet::new(),
        opens_batches,
    };
    let (plan, handles) = reader.body(Body::default())?;
    Ok(Reading {
        input: Input {
            plan,
            is_captured: true,
            ..reader.input
        },
        handles,
        contexts: Contexts::of(&reader.contexts),
        addresses: reader.addresses,
    })
}

impl Reading {
    /// Reads a fill or copy node again, and gives what it does now.
    pub(super) fn transfer(&mut self, graph: &mut Graph, node: Node) -> Option<Kind> {
        self.addresses.refresh();
        let description = graph.describe(node, &mut KernelCache::default()).ok()?;
        Some(transfer(&description, &mut self.addresses, &mut Vec::new())?.0)
    }
}

struct Reader<'a> {
    graph: &'a mut Graph,
    kernels: KernelCache,
    addresses: AddressMap,
    within: Vec<(NodeId, u32)>,
    /// The findings. Its plan stays empty.
    input: Input,
    /// Those of the kernels that are not ours.
    contexts: BTreeSet<NodeContext>,
    opens_batches: bool,
}

impl Reader<'_> {
    fn body(&mut self, body: Body) -> Result<(Plan, Handles)> {
        if self.within.len() > MAX_DEPTH {
            return Err(Error::invalid(
                format_args!("child graphs and conditional bodies nest more than {MAX_DEPTH} deep"),
                "add the innermost nodes to their parents",
            ));
        }
        let nodes = self.graph.nodes(body)?;
        let (mut plan, mut bodies) = (Plan::default(), BTreeMap::new());
        let mut ids = HashMap::with_capacity(nodes.len());
        for (id, &node) in (0..).map(NodeId).zip(&nodes) {
            let (mut kind, inner) = (self.node(id, node))
                .unwrap_or_else(|_| (Kind::Other("unreadable".into()), Vec::new()));
            for ((index, inner), place) in (0..).zip(inner).zip(kind.bodies_mut()) {
                self.within.push((id, index));
                let (inner, handles) = self.body(inner)?;
                self.within.pop();
                *place = inner;
                bodies.entry(id).or_insert_with(Vec::new).push(handles);
            }
            ids.insert(node, plan.add(kind));
        }
        let edges = self.graph.edges(&nodes)?.into_iter();
        plan.edges.extend(edges.map(|it| Edge {
            from: ids[&it.from],
            to: ids[&it.to],
            data: it.data,
        }));
        lift::match_frees(&mut plan);
        Ok((
            plan,
            Handles {
                body,
                nodes,
                bodies,
            },
        ))
    }

    /// What a node does, with its plan's bodies left empty, and the graph's.
    fn node(&mut self, id: NodeId, node: Node) -> Result<(Kind, Vec<Body>)> {
        let (description, mut broken) = (self.graph.describe(node, &mut self.kernels)?, Vec::new());
        if let Some((kind, from_host)) = transfer(&description, &mut self.addresses, &mut broken) {
            let path = || NodePath {
                within: self.within.clone(),
                node: id,
            };
            (self.input.broken).extend(broken.into_iter().map(|rule| (path(), rule)));
            if from_host && matches!(kind, Kind::OpaqueCopy(_)) {
                self.input.opaque_from_host.push(path());
            }
            return Ok((kind, Vec::new()));
        }
        let kind = match description {
            Description::Kernel(kernel) => self.kernel(node, kernel)?,
            Description::Child(body) => return Ok((Kind::Child(Box::default()), vec![body])),
            Description::Conditional(it) => {
                let (condition, inner) = it.unwrap_or((Condition::If, Vec::new()));
                let bodies = vec![Plan::default(); inner.len()];
                return Ok((
                    Kind::Conditional(Conditional {
                        condition,
                        value: None,
                        bodies,
                    }),
                    inner,
                ));
            }
            Description::Alloc(region) => {
                Kind::Alloc(region.inspect(|&it| self.addresses.reserve(it)))
            }
            Description::Free(address) => lift::free(address),
            Description::Other(sys::CU_GRAPH_NODE_TYPE_HOST) => Kind::Host(None),
            Description::Other(sys::CU_GRAPH_NODE_TYPE_EMPTY) => Kind::Empty,
            Description::Other(sys::CU_GRAPH_NODE_TYPE_WAIT_EVENT) => Kind::EventWait,
            Description::Other(sys::CU_GRAPH_NODE_TYPE_EVENT_RECORD) => Kind::EventRecord,
            Description::Other(sys::CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL) => Kind::SemaphoreSignal,
            Description::Other(sys::CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT) => Kind::SemaphoreWait,
            Description::Other(sys::CU_GRAPH_NODE_TYPE_BATCH_MEM_OP) => Kind::MemOps,
            Description::Other(other) => Kind::Other(format!("type {}", other.0).into()),
            Description::Fill(_) | Description::Copy(..) => unreachable!("read above"),
        };
        Ok((kind, Vec::new()))
    }

    fn kernel(&mut self, node: Node, kernel: KernelNode) -> Result<Kind> {
        let KernelNode {
            name,
            context,
            grid,
            block,
            shared_bytes,
        } = kernel;
        if !name.starts_with("graphfuse_") {
            self.contexts.extend(context);
        } else if let Some(batch) =
            (context.filter(|_| self.opens_batches)).and_then(|it| self.own_batch(node, it.ordinal))
        {
            return Ok(Kind::Batch(batch));
        }
        let attributes = self.graph.attributes(node)?;
        Ok(Kind::Kernel(Arc::new(Kernel {
            name,
            grid,
            block,
            shared_bytes,
            accesses: None,
            attributes,
            nanos: 0,
        })))
    }

    /// What the kernel does, if it is one of our batch kernels.
    fn own_batch(&mut self, node: Node, device: u32) -> Option<Batch> {
        let ops = read_back(Device::active_gpu(device).ok()??, self.graph, node)?.into();
        Some(Batch {
            ops,
            device,
            is_lowered: true,
        })
    }
}

/// A fill or copy, and whether it reads host memory. `None` for any other node.
fn transfer(
    description: &Description,
    addresses: &mut AddressMap,
    broken: &mut Vec<Violation>,
) -> Option<(Kind, bool)> {
    match description {
        &Description::Fill(fill) => {
            let place = |dst: Region| addresses.place_of(dst.start()..dst.end());
            Some((
                lift::fill(unchecked_fill(fill), "dst", place, broken),
                false,
            ))
        }
        Description::Copy(extent, sides) => {
            let sides =
                (sides.each_ref()).map(|it| it.as_ref().map(|it| placed(it, *extent, addresses)));
            let from_host =
                sides[0].is_some_and(|src| matches!(src.place, Place::Pinned | Place::Pageable));
            Some((lift::copy(Some(*extent), sides, broken), from_host))
        }
        _ => None,
    }
}

fn placed(given: &CopySide, extent: [u64; 3], addresses: &mut AddressMap) -> lift::Side {
    let CopySide {
        base,
        position,
        pitch,
        plane_rows,
        is_device,
    } = *given;
    let mut side = lift::Side {
        base,
        position,
        pitch,
        plane_rows,
        place: Place::Unknown,
    };
    let regions = side.regions(extent).unwrap_or_default();
    if let Some((first, last)) = regions.first().zip(regions.last()) {
        side.place = match addresses.place_of(first.start()..last.end()) {
            Place::Pageable if is_device => Place::Unmapped,
            place => place,
        };
    }
    side
}
