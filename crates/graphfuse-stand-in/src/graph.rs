//! Graphs: their nodes and edges, their clones and what they hold.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::without_provenance_mut;
use std::sync::Arc;

use graphfuse_sys::*;

use crate::call::{Outcome, require};
use crate::context::new_handle;
use crate::objects::{Graph, Node, Objects, objects};
use crate::work::{UserObject, Work, host};

pub(crate) fn graph_handle(graph: usize) -> CUgraph {
    CUgraph(without_provenance_mut(graph))
}

impl Objects {
    pub fn add_node(
        &mut self,
        graph: usize,
        after: Vec<(usize, CUgraphEdgeData)>,
        work: Work,
    ) -> Outcome<usize> {
        for (index, &(node, _)) in after.iter().enumerate() {
            require(
                self.nodes.get(node)?.graph == graph
                    && after[..index].iter().all(|it| it.0 != node),
            )?;
        }
        let found = self.graphs.get_mut(graph)?;
        found.allocates |= matches!(work, Work::Alloc(..) | Work::Free(_));
        let node = self.nodes.add(Node { graph, work, after });
        found.nodes.insert(node);
        Ok(node)
    }

    /// The edges into a node.
    pub fn after(&self, node: usize) -> Outcome<Vec<(usize, CUgraphEdgeData)>> {
        let all = self.nodes.get(node)?.after.iter().copied();
        Ok(all.filter(|it| self.nodes.0.contains_key(&it.0)).collect())
    }

    pub fn destroy_graph(&mut self, graph: usize) -> Outcome {
        (self.graphs.remove(graph)?.nodes.into_iter()).try_for_each(|it| self.forget_node(it))
    }

    fn forget_node(&mut self, node: usize) -> Outcome {
        let work = self.nodes.remove(node)?.work;
        (work.bodies().iter()).try_for_each(|it| self.destroy_graph(it.0.addr()))
    }

    /// Such a graph has no clone, and one instance at a time.
    pub fn is_single(&self, graph: usize) -> Outcome<bool> {
        let graph = self.graphs.get(graph)?;
        Ok(graph.allocates || !graph.conditions.is_empty())
    }

    /// A graph that allocates keeps its nodes and edges.
    fn require_editable(&self, graph: usize) -> Outcome {
        match self.graphs.get(graph)?.allocates {
            true => Err(CUDA_ERROR_NOT_SUPPORTED),
            false => Ok(()),
        }
    }

    pub fn clone_graph(&mut self, graph: usize) -> Outcome<usize> {
        if self.is_single(graph)? {
            return Err(CUDA_ERROR_NOT_SUPPORTED);
        }
        let Graph { nodes, held, .. } = self.graphs.get(graph)?;
        let twins: HashMap<_, _> = nodes.iter().map(|&it| (it, new_handle())).collect();
        let clone = Graph {
            nodes: twins.values().copied().collect(),
            twins: twins.clone(),
            held: held.clone(),
            ..Graph::default()
        };
        let graph = self.graphs.add(clone);
        for (&original, &twin) in &twins {
            let (mut work, mut after) = (
                self.nodes.get(original)?.work.clone(),
                self.after(original)?,
            );
            after.iter_mut().for_each(|it| it.0 = twins[&it.0]);
            if let Work::Child(child) = &mut work {
                *child = graph_handle(self.clone_graph(child.0.addr())?);
            }
            self.nodes.0.insert(twin, Node { graph, work, after });
        }
        Ok(graph)
    }
}

/// Answers a call that gives a list, or with no room only its length.
///
/// # Safety
/// `room` must be null, or have room for `count` elements.
unsafe fn give<T: Copy>(all: impl Iterator<Item = T>, room: *mut T, count: usize) {
    for (index, item) in all.take(count).enumerate().filter(|_| !room.is_null()) {
        // SAFETY: the caller promises room for this many.
        unsafe { room.add(index).write(item) };
    }
}

calls! {
    fn cuGraphCreate(graph: &mut usize, _flags: u32) {
        *graph = objects().graphs.add(Graph::default());
    }

    fn cuGraphDestroy(graph: usize) {
        objects().destroy_graph(graph)?;
    }

    fn cuGraphClone(clone: &mut usize, graph: usize) {
        *clone = objects().clone_graph(graph)?;
    }

    fn cuGraphNodeFindInClone(found: &mut usize, node: usize, clone: usize) {
        *found = *objects().graphs.get(clone)?.twins.get(&node).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    }

    fn cuGraphGetNodes(graph: usize, room: *mut usize, count: &mut usize) {
        let objects = objects();
        let nodes = &objects.graphs.get(graph)?.nodes;
        // SAFETY: the driver asks for the same room.
        unsafe { give(nodes.iter().copied(), room, *count) };
        *count = nodes.len();
    }

    fn cuGraphNodeGetDependencies_v2(node: usize, earlier: *mut usize, data: *mut CUgraphEdgeData, count: &mut usize) {
        let after = objects().after(node)?;
        // SAFETY: the driver asks for the same room.
        unsafe {
            give(after.iter().map(|it| it.0), earlier, *count);
            give(after.iter().map(|it| it.1), data, *count);
        }
        *count = after.len();
    }

    fn cuGraphDestroyNode(node: usize) {
        let objects = &mut *objects();
        let graph = objects.nodes.get(node)?.graph;
        objects.require_editable(graph)?;
        objects.forget_node(node)?;
        objects.graphs.get_mut(graph)?.nodes.remove(&node);
    }

    fn cuGraphGetEdges_v2(graph: usize, from: *mut usize, to: *mut usize, data: *mut CUgraphEdgeData, count: &mut usize) {
        let objects = objects();
        let into = |&to: &usize| objects.after(to).into_iter().flatten().map(move |it| (it, to));
        let edges = Vec::from_iter(objects.graphs.get(graph)?.nodes.iter().flat_map(into));
        // SAFETY: the driver asks for the same room.
        unsafe {
            give(edges.iter().map(|it| it.0.0), from, *count);
            give(edges.iter().map(|it| it.1), to, *count);
            give(edges.iter().map(|it| it.0.1), data, *count);
        }
        *count = edges.len();
    }

    fn cuGraphAddDependencies_v2(graph: usize, from: &usize, to: &usize, data: Option<&CUgraphEdgeData>, count: usize) {
        let mut objects = objects();
        require(count == 1 && objects.nodes.get(*from)?.graph == graph)?;
        let to = objects.nodes.get_mut(*to)?;
        require(to.graph == graph && to.after.iter().all(|it| it.0 != *from))?;
        to.after.push((*from, data.copied().unwrap_or_default()));
    }

    fn cuGraphRemoveDependencies_v2(graph: usize, from: &usize, to: &usize, data: &CUgraphEdgeData, count: usize) {
        let mut objects = objects();
        objects.require_editable(graph)?;
        let after = &mut objects.nodes.get_mut(*to)?.after;
        require(count == 1 && after.contains(&(*from, *data)))?;
        after.retain(|it| it.0 != *from);
    }

    fn cuGraphConditionalHandleCreate(handle: &mut u64, graph: usize, _context: usize, default: u32, _flags: u32) {
        *handle = new_handle() as u64;
        objects().graphs.get_mut(graph)?.conditions.push((*handle, default));
    }

    fn cuUserObjectCreate(object: &mut usize, data: *mut c_void, destroy: CUhostFn, references: u32, _flags: u32) {
        require(references == 1)?;
        *object = objects().user_objects.add(Arc::new(UserObject(host(destroy, data))));
    }

    fn cuUserObjectRelease(object: usize, _references: u32) {
        objects().user_objects.remove(object)?;
    }

    fn cuGraphRetainUserObject(graph: usize, object: usize, _references: u32, flags: u32) {
        require(flags == CU_GRAPH_USER_OBJECT_MOVE)?;
        let objects = &mut *objects();
        objects.graphs.get_mut(graph)?.held.push(objects.user_objects.remove(object)?);
    }
}
