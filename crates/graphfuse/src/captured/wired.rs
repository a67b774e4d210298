//! Giving a driver's graph one wiring of a trace after another.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use graphfuse_plan::NodeId;
use graphfuse_plan::graph::Kind;
use graphfuse_plan::optimise::Origin;
use graphfuse_plan::schedule::{Trace, Wiring};

use super::contexts::Contexts;
use super::editor::{Addition, DriverEditor};
use super::read::read;
use super::rewrite::{Editor, edges_of};
use crate::device::Gpu;
use crate::driver::{Body, Edge, Graph, KernelCache, Node};
use crate::transfer::Lowering;
use crate::{Error, Result};

/// The priority of the longest path. Any above the default will do.
const URGENT: i32 = -1;

type ByHandle = HashMap<usize, Node>;

/// A graph as it was captured.
pub(super) struct Pristine {
    pub gpu: &'static Gpu,
    pub trace: Trace,
    pub contexts: Contexts,
    /// A clone that nothing changes, and its nodes in the trace's order.
    pub graph: Graph,
    pub nodes: Vec<Node>,
}

/// What one graph holds of a trace now. It names nodes by their handles, since its owner may edit it.
pub(super) struct Wired {
    /// For each of the trace's nodes, unless it has been fused.
    kept: Vec<Option<usize>>,
    added: Vec<usize>,
    urgent: HashSet<usize>,
    edges: HashSet<[usize; 2]>,
}

impl Pristine {
    /// A graph of its own with this wiring, and its nodes for each of the wiring's.
    pub fn wired(&mut self, wiring: &Wiring) -> Result<(Graph, Vec<Vec<Node>>)> {
        let mut clone = self.graph.try_clone(&self.gpu.context.enter_relaxed()?)?;
        clone.mirror(&mut self.graph)?;
        let runs = Wired::new(&clone, self).rewire(&mut clone, self, wiring)?;
        Ok((clone, runs))
    }
}

impl Wired {
    /// For a graph that is as captured, and calls its nodes as the pristine one does.
    pub fn new(graph: &Graph, pristine: &Pristine) -> Self {
        let handle = |id: NodeId| graph.handle(pristine.nodes[id.index()]);
        let captured = &pristine.trace.graph;
        Self {
            kept: captured.ids().map(|id| Some(handle(id))).collect(),
            added: Vec::new(),
            urgent: HashSet::new(),
            edges: captured
                .edges
                .iter()
                .map(|it| [it.from, it.to].map(handle))
                .collect(),
        }
    }

    /// The graph's nodes by their handles and its edges, if the nodes are those that it was left with.
    fn list(&self, graph: &mut Graph) -> Result<Option<(ByHandle, Vec<Edge>)>> {
        graph.forget_nodes();
        let nodes = graph.nodes(Body::default())?;
        let named = HashMap::from_iter(nodes.iter().map(|&it| (graph.handle(it), it)));
        let mut ours = self.kept.iter().flatten().chain(&self.added);
        let is_same = ours.clone().count() == nodes.len() && ours.all(|it| named.contains_key(it));
        is_same
            .then(|| Ok((named, graph.edges(&nodes)?)))
            .transpose()
    }

    /// Whether the graph still has the nodes and the edges that it was left with.
    pub fn has_its_shape(&self, graph: &mut Graph) -> Result<bool> {
        let listed = self.list(graph)?;
        let is_ours = |it: &Edge| {
            self.edges
                .contains(&[it.from, it.to].map(|node| graph.handle(node)))
        };
        Ok(listed
            .is_some_and(|(_, edges)| edges.len() == self.edges.len() && edges.iter().all(is_ours)))
    }

    /// Whether each captured node that is left still does what it did.
    pub fn has_its_parameters(&self, graph: &mut Graph, pristine: &mut Pristine) -> Result<bool> {
        graph.forget_nodes();
        let (reading, mut cache) = (read(graph, true)?, KernelCache::default());
        let nodes = reading.handles.nodes.iter().zip(reading.input.plan.nodes);
        let mut now: HashMap<_, _> = nodes
            .map(|(&node, it)| (graph.handle(node), (node, it.kind)))
            .collect();
        let was = pristine.nodes.iter().zip(&pristine.trace.graph.nodes);
        for (handle, (&twin, was)) in self.kept.iter().zip(was) {
            let Some(handle) = handle else { continue };
            let Some((node, mut kind)) = now.remove(handle) else {
                return Ok(false);
            };
            if let (Kind::Kernel(kernel), Kind::Kernel(_)) = (&mut kind, &was.kind) {
                if self.urgent.contains(handle) {
                    Arc::make_mut(kernel).attributes.priority -= URGENT;
                }
                if graph.arguments(node, &mut cache)?
                    != pristine.graph.arguments(twin, &mut cache)?
                {
                    return Ok(false);
                }
            }
            if kind != was.kind && was.kind.bodies().is_empty() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// After an error the graph may do anything, until a later call succeeds.
    pub fn rewire(
        &mut self,
        graph: &mut Graph,
        pristine: &mut Pristine,
        wiring: &Wiring,
    ) -> Result<Vec<Vec<Node>>> {
        let (named, old_edges) = self.list(graph)?.ok_or_else(|| {
            Error::invalid(
                "the graph's nodes have been changed",
                "edit it before it is rewired",
            )
        })?;
        let (body, entered) = (Body::default(), pristine.contexts.enter(pristine.gpu)?);
        let mut editor = DriverEditor {
            graph,
            lowering: Lowering::Fastest,
            contexts: &pristine.contexts,
        };
        old_edges
            .into_iter()
            .try_for_each(|edge| editor.disconnect(body, edge))?;
        while let Some(handle) = self.added.last() {
            editor.destroy(named[handle])?;
            self.added.pop();
        }
        for handle in self.urgent.clone() {
            editor.graph.set_priority(named[&handle], 0)?;
            self.urgent.remove(&handle);
        }

        let (mut runs, mut is_wanted) = (Vec::new(), vec![false; self.kept.len()]);
        for (node, origin) in wiring.plan.nodes.iter().zip(&wiring.origins) {
            let &Origin::Kept(id) = origin else {
                let (additions, mut run) = (editor.lower(&node.kind)?, Vec::new());
                for program in additions.iter().filter_map(Addition::program) {
                    editor.graph.keep_alive(body, program)?;
                }
                for addition in &additions {
                    run.push(editor.add(body, addition)?);
                    self.added.push(editor.graph.handle(run[run.len() - 1]));
                }
                runs.push(run);
                continue;
            };
            let kept = match (self.kept[id.index()], &node.kind) {
                (Some(handle), _) => named[&handle],
                (None, Kind::Kernel(_)) => {
                    let twin = pristine.nodes[id.index()];
                    editor
                        .graph
                        .add_kernel_like(&entered, &mut pristine.graph, twin)?
                }
                (None, kind) => {
                    let additions = editor.lower(kind)?;
                    editor.add(body, &additions[0])?
                }
            };
            (self.kept[id.index()], is_wanted[id.index()]) =
                (Some(editor.graph.handle(kept)), true);
            runs.push(vec![kept]);
        }
        for (slot, _) in self.kept.iter_mut().zip(is_wanted).filter(|it| !it.1) {
            slot.map_or(Ok(()), |handle| editor.destroy(named[&handle]))?;
            *slot = None;
        }
        for node in wiring.urgent.iter().map(|id| runs[id.index()][0]) {
            editor.graph.set_priority(node, URGENT)?;
            self.urgent.insert(editor.graph.handle(node));
        }
        let edges = edges_of(&wiring.plan, &runs);
        self.edges = edges
            .iter()
            .map(|it| [it.from, it.to].map(|node| editor.graph.handle(node)))
            .collect();
        edges
            .into_iter()
            .try_for_each(|edge| editor.connect(body, edge))?;
        Ok(runs)
    }
}
