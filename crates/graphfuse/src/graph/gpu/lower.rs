//! Turning an optimised plan into the driver's graph.
//!
//! A child's nodes are added to the graph around it. They then run without a child node's overhead,
//! can be updated one by one, and may be conditionals, which the driver refuses in a child.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use graphfuse_plan::graph::{Condition, Edge, EdgeData, Kind, Node as PlanNode, Transfer};
use graphfuse_plan::{NodeId, Op, order};

use super::chains;
use super::lowered::{Launched, Launches, LoweredNode, plain, with_operation};
use crate::Result;
use crate::device::{Gpu, Library};
use crate::driver::{After, Body, Entered, Graph, Node, Operation};
use crate::graph::addresses::Addresses;
use crate::graph::level::{Item, Payload};
use crate::graph::view::View;
use crate::transfer::{Command, Lowering, Program};

/// The kernel that gives a conditional its value.
static CONDITION: Library = Library::new(
    concat!(include_str!("../../../kernels/condition.ptx"), "\0"),
    &["graphfuse_condition"],
);

/// How to lower.
#[derive(Clone, Copy, Default)]
pub(super) struct Style {
    /// Whether captured graphs are optimised.
    pub optimise: bool,
    /// Whether [`chains`] get programmatic edges.
    pub chains: bool,
    /// Whether each of the optimiser's batches is one kernel, so that any update fits it.
    pub flexible: bool,
    /// Whether disabled nodes are left out, rather than disabled in the instance.
    pub omit_disabled: bool,
    /// Whether nobody will update it, and instances of it may run at once.
    pub exported: bool,
}

impl Style {
    /// A captured graph is optimised on its own, as if nothing could watch it. Only inferred order,
    /// which makes it a barrier, ensures that.
    pub fn fit_for(mut self, view: View<'_>) -> Self {
        self.optimise &= view.infers_all_order();
        self
    }
}

/// The driver's graph, and how it came to be.
pub(super) struct Lowered {
    /// Before `nodes`, which hold what it points at.
    pub graph: Graph,
    /// By the ids of the optimised plan.
    pub nodes: Vec<LoweredNode>,
    pub addresses: Addresses,
    /// The nodes that an instance must disable.
    pub disabled: Vec<Node>,
    pub has_priorities: bool,
    /// The kernels at either end of a programmatic edge, which disabling one of them changes.
    pub programmatic: HashSet<Node>,
    /// The kernels in [`chains`], and whether a programmatic edge leads into each.
    pub chained: HashMap<Node, bool>,
}

pub(super) struct Lowerer {
    pub gpu: &'static Gpu,
    entered: Entered,
    style: Style,
    pub lowered: Lowered,
}

pub(super) fn lower(gpu: &'static Gpu, view: View<'_>, style: Style) -> Result<Lowered> {
    let entered = gpu.context.enter_relaxed()?;
    let lowered = Lowered {
        graph: Graph::new(&entered)?,
        nodes: Vec::new(),
        addresses: Addresses::default(),
        disabled: Vec::new(),
        has_priorities: false,
        programmatic: HashSet::new(),
        chained: HashMap::new(),
    };
    let mut lowerer = Lowerer {
        gpu,
        entered,
        style,
        lowered,
    };
    lowerer.lowered.nodes = lowerer.level(view, After::default())?.0;
    Ok(lowerer.lowered)
}

fn edge_data(view: View<'_>, edge: &Edge) -> EdgeData {
    // Without one of its kernels, the edge must carry the order that they would have kept.
    match view.plan[edge.from].enabled && view.plan[edge.to].enabled {
        true => edge.data,
        false => EdgeData::default(),
    }
}

impl Lowerer {
    /// Adds a level's nodes, its roots after `outer`. Also gives the node that ends each of them.
    fn level(&mut self, view: View<'_>, outer: After<'_>) -> Result<(Vec<LoweredNode>, Vec<Node>)> {
        let count = view.plan.nodes.len();
        let mut edges = Cow::Borrowed(&view.plan.edges[..]);
        if !edges.is_sorted_by(|a, b| (a.to, a.from) < (b.to, b.from)) {
            // The driver takes one edge between two nodes, and an ordinary one says the most.
            let edges = edges.to_mut();
            edges.sort_unstable();
            edges.dedup_by_key(|edge| (edge.to, edge.from));
        }
        let special = || edges.iter().filter(|edge| !edge.data.is_ordinary());
        let has_special = special().next().is_some();
        let links = match self.style.chains && outer.body == Body::default() {
            true => chains::find(view, &edges),
            false => Vec::new(),
        };

        let mut lowered = Vec::from_iter((0..count).map(|_| LoweredNode::Fixed));
        let mut ends = vec![Node::default(); count];
        let (mut nodes, mut data) = (Vec::new(), Vec::new());
        let (mut rest, mut next) = (&edges[..], 0);
        for id in order::topological(view.plan).expect("cycles are refused") {
            if std::mem::replace(&mut next, id.0 + 1) != id.0 {
                rest = &edges[edges.partition_point(|edge| edge.to < id)..];
            }
            let into;
            (into, rest) = rest.split_at(rest.iter().take_while(|edge| edge.to == id).count());
            let mut after = outer;
            if let [edge] = into {
                after.nodes = std::slice::from_ref(&ends[edge.from.index()]);
            } else if !into.is_empty() {
                nodes.clear();
                nodes.extend(into.iter().map(|edge| ends[edge.from.index()]));
                after.nodes = &nodes;
            }
            if has_special && into.iter().any(|edge| !edge.data.is_ordinary()) {
                data.clear();
                data.extend(into.iter().map(|edge| edge_data(view, edge)));
                after.data = &data;
            }
            let added = match links.get(id.index()) {
                Some(&Some(link)) => self.in_chain(view, id, after, link),
                _ => self.node(view, id, after),
            };
            let end;
            (lowered[id.index()], end) = added.map_err(|error| view.blame(id, error))?;
            ends[id.index()] = end;
        }
        if has_special {
            let kernels = special().flat_map(|edge| [edge.from, edge.to]);
            (self.lowered.programmatic).extend(kernels.map(|id| ends[id.index()]));
        }
        Ok((lowered, ends))
    }

    /// Adds a child or a body. Also gives the nodes that nothing in it follows.
    fn inner(&mut self, view: View<'_>, outer: After<'_>) -> Result<(Vec<LoweredNode>, Vec<Node>)> {
        let (lowered, ends) = self.level(view, outer)?;
        let mut ends = Vec::from_iter(ends.into_iter().map(Some));
        for edge in &view.plan.edges {
            ends[edge.from.index()] = None;
        }
        Ok((lowered, ends.into_iter().flatten().collect()))
    }

    /// Also gives the one node of the driver's that later ones follow.
    #[inline(always)]
    pub fn node(
        &mut self,
        view: View<'_>,
        id: NodeId,
        after: After<'_>,
    ) -> Result<(LoweredNode, Node)> {
        let (node, item) = view.node(id);
        if let (true, Some(Payload::Kernel(call))) = (node.enabled, item.map(|it| &it.payload)) {
            self.lowered.has_priorities |= call.launch.priority != 0;
            let arguments = self.lowered.addresses.arguments(&call.arguments);
            let node = self.add(&call.operation(&arguments), after)?;
            Ok((LoweredNode::Single(node), node))
        } else if let Kind::Transfer(Transfer { op, .. }) = &node.kind
            && self.lowering(node, item) == Lowering::Fastest
            && let Some(command) = plain(&self.lowered.addresses, op)
            && let Ok(node) = self.add(&command.operation(), after)
        {
            let is_fill = op.src().is_none();
            Ok((LoweredNode::Plain { node, is_fill }, node))
        } else {
            self.any_node(view, id, after)
        }
    }

    #[inline(never)]
    fn any_node(
        &mut self,
        view: View<'_>,
        id: NodeId,
        after: After<'_>,
    ) -> Result<(LoweredNode, Node)> {
        let (node, item) = view.node(id);
        let payload = item.map_or(&Payload::Ops, |item| &item.payload);
        let can_disable = matches!(
            payload,
            Payload::Ops
                | Payload::Copy3d(_)
                | Payload::Routine(_)
                | Payload::Kernel(_)
                | Payload::Host(_)
        );
        if matches!(node.kind, Kind::Empty)
            || !node.enabled && (self.style.omit_disabled || !can_disable)
        {
            return self.empty(after);
        }
        let (lowering, addresses) = (self.lowering(node, item), &self.lowered.addresses);
        let (lowered, end) = match (&node.kind, payload) {
            (kind, Payload::Ops) => self.ops(kind.ops(), lowering, after)?,
            (_, Payload::Copy3d(copy)) => {
                let own = (copy.operation(&addresses.op(&copy.layers[0])))
                    .filter(|_| lowering == Lowering::Fastest);
                match own.and_then(|it| self.add(&it, after).ok()) {
                    Some(node) => (LoweredNode::Copy3d(node), node),
                    None => self.ops(&copy.layers, lowering, after)?,
                }
            }
            (_, Payload::Routine(it)) => self.launches(Launches::Routine(it.clone()), after)?,
            (_, Payload::Child(_)) => self.inline(view.body(id, 0), after)?,
            (Kind::Conditional(it), _) => {
                let bodies = (0..it.bodies.len()).map(|index| view.body(id, index));
                self.conditional(it.condition, addresses.value_of(it), bodies, after)?
            }
            (Kind::Alloc(Some(region)), _) => {
                let (node, real) =
                    (self.lowered.graph).add_allocation(&self.entered, region.bytes(), after)?;
                self.lowered.addresses.set(region.start(), real);
                (LoweredNode::Fixed, node)
            }
            (Kind::Free(Some(region)), _) => {
                let free = Operation::Free(addresses.real(region.start()));
                (LoweredNode::Fixed, self.add(&free, after)?)
            }
            (_, payload) => {
                let add = |it: &Operation<'_>| self.lowered.graph.add(&self.entered, it, after);
                let added =
                    with_operation(payload, (node.enabled, self.style.optimise), addresses, add)?;
                self.lowered.has_priorities |=
                    matches!(payload, Payload::Kernel(it) if it.launch.priority != 0);
                (LoweredNode::Single(added), added)
            }
        };
        // A disabled host node has been given nothing to do.
        if !node.enabled && !matches!(payload, Payload::Host(_)) {
            self.lowered.disabled.extend(lowered.nodes());
        }
        Ok((lowered, end))
    }

    #[inline(always)]
    pub fn add(&mut self, operation: &Operation<'_>, after: After<'_>) -> Result<Node> {
        self.lowered.graph.add(&self.entered, operation, after)
    }

    fn empty(&mut self, after: After<'_>) -> Result<(LoweredNode, Node)> {
        Ok((LoweredNode::Fixed, self.lowered.graph.add_empty(after)?))
    }

    /// A disabled node becomes a kernel, which can be disabled: see [`LoweredNode::has_fill_node`].
    pub fn lowering(&self, node: &PlanNode, item: Option<&Item>) -> Lowering {
        let flexible = item.map_or(self.style.flexible, |item| item.flexible);
        match !node.enabled || flexible && !self.style.exported {
            true => Lowering::OneKernel,
            false => Lowering::Fastest,
        }
    }

    fn ops(
        &mut self,
        ops: &[Op],
        lowering: Lowering,
        after: After<'_>,
    ) -> Result<(LoweredNode, Node)> {
        let (gpu, ops) = (self.gpu, self.lowered.addresses.ops(ops));
        let program = |lowering| Program::in_graph(gpu, &ops, lowering).map(Launches::Program);
        let launches = program(lowering)?;
        if !matches!(
            launches.commands(),
            [Command::Fill { .. } | Command::Copy { .. }]
        ) {
            return self.launches(launches, after);
        }
        // The driver's own nodes refuse some pitches, and a range merged from two allocations.
        (self.launches(launches, after))
            .or_else(|_| self.launches(program(Lowering::OneKernel)?, after))
    }

    fn launches(&mut self, launches: Launches, after: After<'_>) -> Result<(LoweredNode, Node)> {
        let nodes = Command::add_all(
            launches.commands(),
            &self.entered,
            &mut self.lowered.graph,
            after,
        )?;
        let Some(&end) = nodes.last() else {
            return self.empty(after);
        };
        let launched = Launched {
            nodes,
            launches,
            outdated: false,
        };
        Ok((LoweredNode::Launches(launched.into()), end))
    }

    /// Adds a level so that it begins and ends as one, with few edges.
    fn inline(&mut self, view: View<'_>, after: After<'_>) -> Result<(LoweredNode, Node)> {
        let gathered = (after.nodes.len() > 1).then(|| self.empty(after));
        let gathered = gathered.transpose()?.map(|(_, node)| [node]);
        let after = (gathered.as_ref()).map_or(after, |node| After::new(after.body, node));
        let (lowered, ends) = self.inner(view, after)?;
        let end = match ends[..] {
            [] => self.empty(after)?.1,
            [end] => end,
            _ => self.empty(After::new(after.body, &ends))?.1,
        };
        Ok((LoweredNode::Bodies([lowered].into()), end))
    }

    fn conditional<'a>(
        &mut self,
        condition: Condition,
        value: u64,
        views: impl ExactSizeIterator<Item = View<'a>>,
        after: After<'_>,
    ) -> Result<(LoweredNode, Node)> {
        let handle = (self.lowered.graph).add_condition(&self.entered, after.body)?;
        let set = Command::Kernel {
            function: CONDITION.function(self.gpu, 0)?,
            blocks: 1,
            threads: 1,
            shared_bytes: 0,
            argument: bytemuck::bytes_of(&[handle, value]).into(),
        };
        let first = [self.add(&set.operation(), after)?];
        let after = After::new(after.body, &first);
        let (node, bodies) = (self.lowered.graph).add_conditional(
            &self.entered,
            (condition, handle),
            views.len(),
            after,
        )?;
        let mut all = Vec::new();
        for (view, body) in views.zip(bodies) {
            let (lowered, ends) = self.inner(view, After::new(body, &[]))?;
            if condition == Condition::While {
                self.add(&set.operation(), After::new(body, &ends))?;
            }
            all.push(lowered);
        }
        Ok((LoweredNode::Bodies(all.into()), node))
    }
}
