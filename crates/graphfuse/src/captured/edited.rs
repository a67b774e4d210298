//! Somebody's graph, which we edit and they may too.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use graphfuse_plan::graph::Kind;
use graphfuse_plan::tune::Schedule;

use super::editor::{Contents, URGENT};
use super::original::Original;
use super::read::read;
use crate::driver::{Body, Graph, KernelCache, Node};
use crate::{Error, Result};

pub(super) struct EditedGraph {
    graph: Graph,
    /// `None` once its owner has added or removed a node.
    contents: Option<Contents>,
    /// As we left them, by the handles of their ends.
    edges: HashSet<[usize; 2]>,
}

impl EditedGraph {
    /// `graph` is as captured, and these are its nodes.
    pub fn new(graph: Graph, nodes: &[Node]) -> Result<Self> {
        let contents = Some(Contents::as_captured(Body::default(), nodes));
        let mut edited = Self {
            graph,
            contents,
            edges: HashSet::new(),
        };
        edited.edges = edited.edges()?;
        Ok(edited)
    }

    fn edges(&mut self) -> Result<HashSet<[usize; 2]>> {
        let nodes = self.graph.nodes(Body::default())?;
        let edges = self.graph.edges(&nodes)?.into_iter();
        Ok(edges
            .map(|it| [it.from, it.to].map(|node| self.graph.handle(node)))
            .collect())
    }

    /// Lists the nodes again, since a handle that its owner has destroyed must not reach the driver.
    fn relist(&mut self) -> Result<()> {
        let Some(Contents {
            kept,
            added,
            urgent,
            ..
        }) = &mut self.contents
        else {
            return Ok(());
        };
        let count = kept.iter().flatten().count() + added.len();
        let ours = kept.iter_mut().flatten().chain(added).chain(urgent);
        let ours = Vec::from_iter(ours.map(|it| (self.graph.handle(*it), it)));
        self.graph.forget_nodes();
        let listed = self.graph.nodes(Body::default());
        let nodes = HashMap::<_, _>::from_iter(
            listed
                .iter()
                .flatten()
                .map(|&it| (self.graph.handle(it), it)),
        );
        let mut ours = ours.into_iter();
        if nodes.len() != count
            || !ours.all(|(handle, node)| nodes.get(&handle).map(|&new| *node = new).is_some())
        {
            self.contents = None;
        }
        listed.map(drop)
    }

    /// After an error it is untouched or as captured, unless the error says that it is damaged.
    pub fn apply(&mut self, original: &mut Original, schedule: &Schedule) -> Result<()> {
        self.relist()?;
        let contents = (self.contents.as_mut()).ok_or_else(|| {
            Error::invalid(
                "the graph's nodes have been changed",
                "edit it before it is rewired",
            )
        })?;
        let applied = original.apply(&mut self.graph, contents, schedule);
        self.edges = self.edges()?;
        applied.map(drop)
    }

    /// Makes it, its instances and their launches hold `value`.
    pub fn keep_alive(&mut self, value: Arc<dyn Send + Sync>) -> Result<()> {
        self.graph.keep_alive(Body::default(), value)
    }

    /// Whether it still has the nodes and the edges that we left it with.
    pub fn has_its_shape(&mut self) -> Result<bool> {
        self.relist()?;
        Ok(self.contents.is_some() && self.edges()? == self.edges)
    }

    /// Whether each captured node that is left still does what it did. It must [have its shape](Self::has_its_shape).
    pub fn has_its_parameters(&mut self, original: &mut Original) -> Result<bool> {
        let Some(Contents { kept, urgent, .. }) = &self.contents else {
            return Ok(false);
        };
        let (reading, mut cache) = (read(&mut self.graph, true)?, KernelCache::default());
        let mut now = HashMap::<_, _>::from_iter(
            reading
                .handles
                .nodes
                .into_iter()
                .zip(reading.input.plan.nodes),
        );
        for node in urgent {
            if let Some(Kind::Kernel(kernel)) = now.get_mut(node).map(|it| &mut it.kind) {
                Arc::make_mut(kernel).attributes.priority -= URGENT;
            }
        }
        let (unedited, captured) = (&mut original.unedited, &original.trace.graph.nodes);
        for ((node, &twin), was) in kept.iter().zip(&unedited.nodes).zip(captured) {
            let Some(node) = *node else { continue };
            let is_same = now[&node].kind == was.kind || !was.kind.bodies().is_empty();
            if !is_same
                || matches!(was.kind, Kind::Kernel(_))
                    && self.graph.arguments(node, &mut cache)?
                        != unedited.graph.arguments(twin, &mut cache)?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
