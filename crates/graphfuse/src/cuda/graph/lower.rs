//! Turning an optimised plan into the driver's graph.
//!
//! A child's nodes are added to the graph around it. They then run without a child node's overhead,
//! can be updated one by one, and may be conditionals, which the driver refuses in a child.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use graphfuse_plan::graph::{Condition, Edge, Kind, Node, Transfer};
use graphfuse_plan::{NodeId, Op, order};
use graphfuse_sys::*;

use super::params;
use super::spot::{Launched, Spot};
use super::transfers::{Launches, plain, solid_params};
use crate::cuda::{Command, Context, LoadedFunction, Lowering, RawGraph, pointer};
use crate::graph::{Addresses, Item, Payload, View};
use crate::kernel::Call;
use crate::{Module, Result};

/// How to lower.
#[derive(Clone, Copy)]
pub(crate) struct Style {
    /// Whether captured graphs are optimised.
    pub(super) optimise: bool,
    /// Whether each of the optimiser's batches is one kernel, so that any update fits it.
    pub(super) flexible: bool,
    /// Whether disabled nodes are left out, rather than disabled in the instance.
    pub(super) omit_disabled: bool,
    /// Whether nobody will update it, and instances of it may run at once.
    pub(super) exported: bool,
}

impl Style {
    pub fn new(optimise: bool) -> Self {
        Self {
            optimise,
            flexible: false,
            omit_disabled: false,
            exported: false,
        }
    }

    /// A captured graph is optimised on its own, as if nothing could watch it. Only inferred order,
    /// which makes it a barrier, ensures that.
    pub(super) fn fit_for(mut self, view: View<'_>) -> Self {
        self.optimise &= view.infers_all_order();
        self
    }
}

/// What came of lowering, beside the graph.
#[derive(Default)]
pub(super) struct Lowered {
    /// By the ids of the optimised plan.
    pub spots: Vec<Spot>,
    pub addresses: Addresses,
    /// The nodes that an instance must disable.
    pub disabled: Vec<CUgraphNode>,
    pub has_priorities: bool,
    /// The kernels at either end of a programmatic edge, which disabling one of them changes.
    pub programmatic: std::collections::HashSet<CUgraphNode>,
    /// Modules and events that the graph still names after an update has replaced them in its instance.
    named: Vec<Arc<dyn Send + Sync>>,
}

struct Lowerer {
    context: &'static Context,
    style: Style,
    lowered: Lowered,
    /// The kernel that gives a conditional its value.
    setter: Option<CUfunction>,
}

/// What a new node follows.
#[derive(Clone, Copy)]
struct After<'a> {
    graph: CUgraph,
    nodes: &'a [CUgraphNode],
    /// Empty if all edges are ordinary.
    data: &'a [CUgraphEdgeData],
}

impl<'a> After<'a> {
    fn new(graph: CUgraph, nodes: &'a [CUgraphNode]) -> Self {
        Self {
            graph,
            nodes,
            data: &[],
        }
    }
}

pub(super) fn lower(
    context: &'static Context,
    view: View<'_>,
    style: Style,
) -> Result<(RawGraph, Lowered)> {
    let _entered = context.enter_relaxed()?;
    let graph = RawGraph::new(context)?;
    let mut lowerer = Lowerer {
        context,
        style,
        lowered: Lowered::default(),
        setter: None,
    };
    lowerer.lowered.spots = lowerer.level(view, After::new(graph.raw, &[]))?.0;
    Ok((graph, lowerer.lowered))
}

/// The context is entered throughout, and every `After` names nodes of its own graph, which is ours.
impl Lowerer {
    /// Adds a level's nodes, its roots after `outer`. Also gives the node that ends each of them.
    fn level(&mut self, view: View<'_>, outer: After<'_>) -> Result<(Vec<Spot>, Vec<CUgraphNode>)> {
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

        let mut spots = Vec::from_iter((0..count).map(|_| Spot::Fixed));
        let mut ends = vec![CUgraphNode::NULL; count];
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
                data.extend(into.iter().map(|edge| self.edge_data(view, edge)));
                after.data = &data;
            }
            ends[id.index()] = (self.node(view, id, after, &mut spots[id.index()]))
                .map_err(|error| view.blame(id, error))?;
        }
        if has_special {
            let kernels = special().flat_map(|edge| [edge.from, edge.to]);
            (self.lowered.programmatic).extend(kernels.map(|id| ends[id.index()]));
        }
        Ok((spots, ends))
    }

    /// Adds a child or a body. Also gives the nodes that nothing in it follows.
    fn inner(&mut self, view: View<'_>, outer: After<'_>) -> Result<(Vec<Spot>, Vec<CUgraphNode>)> {
        let (spots, mut ends) = self.level(view, outer)?;
        for edge in &view.plan.edges {
            ends[edge.from.index()] = CUgraphNode::NULL;
        }
        ends.retain(|end| !end.is_null());
        Ok((spots, ends))
    }

    fn edge_data(&self, view: View<'_>, edge: &Edge) -> CUgraphEdgeData {
        // Without one of its kernels, the edge must carry the order that they would have kept.
        if !(view.plan[edge.from].enabled && view.plan[edge.to].enabled) {
            return CUgraphEdgeData::default();
        }
        CUgraphEdgeData {
            from_port: edge.data.from_port,
            to_port: edge.data.to_port,
            type_: edge.data.kind,
            ..Default::default()
        }
    }

    /// Gives the one node of the driver's that later ones follow.
    #[inline]
    fn node(
        &mut self,
        view: View<'_>,
        id: NodeId,
        after: After<'_>,
        spot: &mut Spot,
    ) -> Result<CUgraphNode> {
        let (node, item) = view.node(id);
        let end;
        if let (true, Some(Payload::Kernel(call))) = (node.enabled, item.map(|it| &it.payload)) {
            end = self.kernel(call, after)?;
            *spot = Spot::Node(end);
        } else if let Kind::Transfer(Transfer { op, .. }) = &node.kind
            && self.lowering(node, item) == Lowering::Fastest
            && let Some(command) = plain(&self.lowered.addresses, op)
            && let Ok(node) = self.command(&command, after)
        {
            let is_fill = op.src().is_none();
            (*spot, end) = (Spot::Plain { node, is_fill }, node);
        } else {
            (*spot, end) = self.any_node(view, id, after)?;
        }
        Ok(end)
    }

    #[inline(never)]
    fn any_node(
        &mut self,
        view: View<'_>,
        id: NodeId,
        after: After<'_>,
    ) -> Result<(Spot, CUgraphNode)> {
        let (node, item) = view.node(id);
        let payload = item.map_or(&Payload::Ops, |item| &item.payload);
        let can_disable = matches!(
            payload,
            Payload::Ops
                | Payload::Solid(_)
                | Payload::Table(_)
                | Payload::Kernel(_)
                | Payload::Host(_)
        );
        if matches!(node.kind, Kind::Empty)
            || !node.enabled && (self.style.omit_disabled || !can_disable)
        {
            return Ok((Spot::Fixed, self.empty(after)?));
        }
        let lowering = self.lowering(node, item);
        let (spot, end) = match (&node.kind, payload) {
            (kind, Payload::Ops) => self.ops(kind.ops(), lowering, after)?,
            (_, Payload::Solid(solid)) => {
                let first = self.lowered.addresses.op(&solid.layers[0]);
                let own = solid_params(solid, &first).filter(|_| lowering == Lowering::Fastest);
                match own.and_then(|copy| self.solid(&copy, after).ok()) {
                    Some(node) => (Spot::Solid(node), node),
                    None => self.ops(&solid.layers, lowering, after)?,
                }
            }
            (_, Payload::Table(table)) => self.launches(Launches::of_table(table), after)?,
            (_, Payload::Child(_)) => {
                let (spots, end) = self.inline(view.body(id, 0), after)?;
                (Spot::Bodies([spots].into()), end)
            }
            (Kind::Conditional(it), &Payload::Conditional { value, .. }) => {
                let bodies = (0..it.bodies.len()).map(|index| view.body(id, index));
                self.conditional(
                    it.condition,
                    self.lowered.addresses.real(value),
                    bodies,
                    after,
                )?
            }
            (Kind::Alloc(Some(region)), _) => (
                Spot::Fixed,
                self.alloc(region.start(), region.bytes(), after)?,
            ),
            (Kind::Free(Some(region)), _) => {
                let address = self.lowered.addresses.real(region.start());
                let mut free =
                    params::node(CU_GRAPH_NODE_TYPE_MEM_FREE, |it| it.free.dptr = address);
                (Spot::Fixed, self.add(&mut free, after)?)
            }
            (_, Payload::Host(_)) if !node.enabled => {
                let node = self.add(&mut params::idle_host(), after)?;
                return Ok((Spot::Node(node), node));
            }
            (_, payload) => self
                .single(payload, after)
                .map(|node| (Spot::Node(node), node))?,
        };
        if !node.enabled {
            self.lowered.disabled.extend(spot.nodes());
        }
        Ok((spot, end))
    }

    fn add(&self, params: &mut CUgraphNodeParams, after: After<'_>) -> Result<CUgraphNode> {
        let (mut node, After { graph, nodes, data }) = (CUgraphNode::NULL, after);
        // SAFETY: the lists are equally long, or the data is absent. The driver copies the parameters.
        unsafe {
            (self.context.driver).cuGraphAddNode(
                &mut node,
                graph,
                pointer(nodes),
                pointer(data),
                nodes.len(),
                params,
            )
        }?;
        Ok(node)
    }

    fn empty(&self, after: After<'_>) -> Result<CUgraphNode> {
        self.add(&mut params::node(CU_GRAPH_NODE_TYPE_EMPTY, |_| {}), after)
    }

    #[inline(always)]
    fn kernel(&mut self, call: &Call, after: After<'_>) -> Result<CUgraphNode> {
        let (named, module) = (&mut self.lowered.named, &params::function(call).module);
        if !(named.last()).is_some_and(|last| std::ptr::addr_eq(&**last, &**module)) {
            named.push(module.clone());
        }
        let After { graph, nodes, data } = after;
        if call.launch.has_attributes() || !(data.is_empty() && self.lowered.addresses.is_empty()) {
            return self.any_kernel(call, after);
        }
        let (driver, mut node) = (self.context.driver, CUgraphNode::NULL);
        params::with_arguments(call, &call.arguments, |kernel| {
            let kernel = params::first_form(kernel);
            // SAFETY: the list has this length. The driver copies the parameters.
            unsafe {
                driver.cuGraphAddKernelNode_v1(
                    &mut node,
                    graph,
                    pointer(nodes),
                    nodes.len(),
                    kernel,
                )
            }
        })?;
        Ok(node)
    }

    #[inline(never)]
    fn any_kernel(&mut self, call: &Call, after: After<'_>) -> Result<CUgraphNode> {
        let node = params::with_kernel(call, &self.lowered.addresses, |kernel| {
            let mut params = params::node(CU_GRAPH_NODE_TYPE_KERNEL, |it| it.kernel = *kernel);
            self.add(&mut params, after)
        })?;
        let driver = self.context.driver;
        for attribute in params::attributes(&call.launch) {
            // SAFETY: the node is a kernel's, and the value of the attribute's type.
            unsafe { driver.cuGraphKernelNodeSetAttribute(node, attribute.id, &attribute.value) }?;
        }
        self.lowered.has_priorities |= call.launch.priority != 0;
        Ok(node)
    }

    fn single(&mut self, payload: &Payload, after: After<'_>) -> Result<CUgraphNode> {
        match payload {
            Payload::Kernel(call) => return self.kernel(call, after),
            Payload::Record(event) | Payload::Wait(event) => {
                self.lowered.named.push(Arc::new(event.clone()))
            }
            _ => {}
        }
        params::with_node(self.context, payload, self.style.optimise, |it| {
            self.add(it, after)
        })
    }

    /// A disabled node becomes a kernel, which can be disabled: see [`Spot::has_fill_node`].
    fn lowering(&self, node: &Node, item: Option<&Item>) -> Lowering {
        let flexible = item.map_or(self.style.flexible, |item| item.flexible);
        match !node.enabled || flexible && !self.style.exported {
            true => Lowering::OneKernel,
            false => Lowering::Fastest,
        }
    }

    fn ops(&self, ops: &[Op], lowering: Lowering, after: After<'_>) -> Result<(Spot, CUgraphNode)> {
        let ops = self.lowered.addresses.ops(ops);
        let launches = Launches::new(self.context, &ops, lowering)?;
        if !matches!(
            launches.commands(),
            [Command::Fill(_) | Command::Copy { .. }]
        ) {
            return self.launches(launches, after);
        }
        // The driver's own nodes refuse some pitches, and a range merged from two allocations.
        self.launches(launches, after).or_else(|_| {
            self.launches(
                Launches::new(self.context, &ops, Lowering::OneKernel)?,
                after,
            )
        })
    }

    fn command(&self, command: &Command, after: After<'_>) -> Result<CUgraphNode> {
        // SAFETY: the context is entered, and the nodes are the graph's.
        unsafe { command.add(self.context, after.graph, after.nodes) }
    }

    fn launches(&self, launches: Launches, after: After<'_>) -> Result<(Spot, CUgraphNode)> {
        let [first, rest @ ..] = launches.commands() else {
            return Ok((Spot::Fixed, self.empty(after)?));
        };
        let mut end = self.command(first, after)?;
        let mut nodes = vec![end];
        for command in rest {
            end = self.command(command, After::new(after.graph, &[end]))?;
            nodes.push(end);
        }
        let launched = Launched {
            nodes,
            launches,
            outdated: false,
        };
        Ok((Spot::Launches(launched.into()), end))
    }

    fn solid(&self, copy: &CUDA_MEMCPY3D, after: After<'_>) -> Result<CUgraphNode> {
        let mut params = params::node(CU_GRAPH_NODE_TYPE_MEMCPY, |it| {
            it.memcpy.copy_ctx = self.context.raw;
            it.memcpy.copy_params = *copy;
        });
        self.add(&mut params, after)
    }

    /// Adds a level so that it begins and ends as one, with few edges.
    fn inline(&mut self, view: View<'_>, after: After<'_>) -> Result<(Vec<Spot>, CUgraphNode)> {
        let gathered = (after.nodes.len() > 1)
            .then(|| self.empty(after))
            .transpose()?
            .map(|node| [node]);
        let after = gathered
            .as_ref()
            .map_or(after, |node| After::new(after.graph, node));
        let (spots, ends) = self.inner(view, after)?;
        let end = match ends[..] {
            [] => self.empty(after)?,
            [end] => end,
            _ => self.empty(After::new(after.graph, &ends))?,
        };
        Ok((spots, end))
    }

    fn alloc(&mut self, made_up: u64, bytes: u64, after: After<'_>) -> Result<CUgraphNode> {
        let mut params = params::node(CU_GRAPH_NODE_TYPE_MEM_ALLOC, |it| {
            it.alloc.bytesize = bytes as usize;
            it.alloc.pool_props.alloc_type = CU_MEM_ALLOCATION_TYPE_PINNED;
            it.alloc.pool_props.location = CUmemLocation {
                type_: CU_MEM_LOCATION_TYPE_DEVICE,
                id: self.context.ordinal as i32,
            };
        });
        let node = self.add(&mut params, after)?;
        // SAFETY: this is the member in use, which the driver has completed.
        self.lowered
            .addresses
            .set(made_up, unsafe { params.params.alloc.dptr });
        Ok(node)
    }

    fn conditional<'a>(
        &mut self,
        condition: Condition,
        value: u64,
        bodies: impl ExactSizeIterator<Item = View<'a>>,
        after: After<'_>,
    ) -> Result<(Spot, CUgraphNode)> {
        let (context, mut handle) = (self.context, 0);
        // SAFETY: the graph is live, and the pointer valid.
        unsafe {
            (context.driver).cuGraphConditionalHandleCreate(
                &mut handle,
                after.graph,
                context.raw,
                0,
                0,
            )
        }?;
        let set = Command::Kernel {
            function: self.setter()?,
            blocks: 1,
            threads: 1,
            argument: bytemuck::bytes_of(&[handle, value]).into(),
        };
        let first = [self.command(&set, after)?];
        let mut params = params::node(CU_GRAPH_NODE_TYPE_CONDITIONAL, |it| {
            it.conditional.handle = handle;
            it.conditional.ctx = context.raw;
            it.conditional.size = bodies.len() as u32;
            it.conditional.type_ = match condition {
                Condition::If => CU_GRAPH_COND_TYPE_IF,
                Condition::While => CU_GRAPH_COND_TYPE_WHILE,
                Condition::Switch => CU_GRAPH_COND_TYPE_SWITCH,
            };
        });
        let node = self.add(&mut params, After::new(after.graph, &first))?;
        let mut all = Vec::new();
        for (index, body) in bodies.enumerate() {
            // SAFETY: the driver has listed this many bodies, which live as long as the node.
            let graph = unsafe { *params.params.conditional.ph_graph_out.add(index) };
            let (spots, ends) = self.inner(body, After::new(graph, &[]))?;
            if condition == Condition::While {
                self.command(&set, After::new(graph, &ends))?;
            }
            all.push(spots);
        }
        Ok((Spot::Bodies(all.into()), node))
    }

    fn setter(&mut self) -> Result<CUfunction> {
        static MODULE: LazyLock<Module> =
            LazyLock::new(|| Module::from_ptx(include_str!("../../../kernels/condition.ptx")));
        if let Some(setter) = self.setter {
            return Ok(setter);
        }
        // SAFETY: it is PTX. The static keeps it loaded.
        let module = unsafe { MODULE.load(self.context) }?;
        Ok(*self
            .setter
            .insert(LoadedFunction::new(module, "graphfuse_condition")?.raw))
    }
}
