//! Turning a graph into its optimised form in place, wholly or not at all.
//!
//! Kept nodes keep their handles, and with them all that a plan does not hold. Everything that is
//! likely to fail, such as allocating tables, happens before the first change.

#[cfg(test)]
mod tests;

use std::collections::HashSet;

use graphfuse_plan::graph::{Kind, Node, NodePath};
use graphfuse_plan::optimise::{Fate, Map, Optimised, Origin};
use graphfuse_plan::{NodeId, Plan};
use graphfuse_sys::{CUgraph, CUgraphEdgeData, CUgraphNode};

use super::read::{Handles, Link};
use crate::Result;

/// The changes that the driver can make to a graph. One that fails changes nothing.
pub(super) trait Editor {
    /// A node that is ready to be added.
    type Work;

    /// At least one node, to be run in turn, for a fill, a copy, a batch or an empty node.
    fn lower(&mut self, kind: &Kind) -> Result<Vec<Self::Work>>;
    fn add(&mut self, graph: CUgraph, work: &Self::Work) -> Result<CUgraphNode>;
    /// Removes a node and its edges.
    fn destroy(&mut self, node: CUgraphNode) -> Result<()>;
    fn links(&mut self, graph: CUgraph) -> Result<Vec<Link>>;
    fn connect(&mut self, graph: CUgraph, link: Link) -> Result<()>;
    fn disconnect(&mut self, graph: CUgraph, link: Link) -> Result<()>;
}

/// Whether this is a disabled fill or copy, for which the graph gets an empty node. Driver 580 loses
/// the order through a small fill that `cuGraphNodeSetEnabled` has disabled.
pub(super) fn is_left_out(node: &Node) -> bool {
    !node.enabled && !matches!(node.kind, Kind::Kernel(_))
}

/// A rewrite that has yet to be made.
pub(super) struct Rewrite<'a, W> {
    levels: Vec<Level<'a, W>>,
}

/// A node that the optimiser made, and the driver's nodes that run it.
pub(super) struct Added<W> {
    /// Its place in the optimised plan.
    pub at: NodePath,
    pub work: Vec<W>,
    pub nodes: Vec<CUgraphNode>,
}

/// One graph or body that changes.
struct Level<'a, W> {
    handles: &'a Handles,
    old: &'a Plan,
    new: &'a Plan,
    map: &'a Map,
    added: Vec<Added<W>>,
    destroyed: Vec<NodeId>,
}

impl<'a, W> Rewrite<'a, W> {
    pub fn prepare(
        editor: &mut impl Editor<Work = W>,
        handles: &'a Handles,
        plan: &'a Plan,
        optimised: &'a Optimised,
    ) -> Result<Self> {
        let mut levels = Vec::new();
        let mut open = vec![(Vec::new(), handles, plan, &optimised.plan, &optimised.map)];
        while let Some((within, handles, old, new, map)) = open.pop() {
            let mut added = Vec::new();
            for (node, origin) in new.ids().zip(&map.origins) {
                let id = match origin {
                    Origin::Kept(id) if !is_left_out(&old[*id]) => id,
                    _ => {
                        let kind = if new[node].enabled {
                            &new[node].kind
                        } else {
                            &Kind::Empty
                        };
                        let at = NodePath {
                            within: within.clone(),
                            node,
                        };
                        added.push(Added {
                            at,
                            work: editor.lower(kind)?,
                            nodes: Vec::new(),
                        });
                        continue;
                    }
                };
                for (index, body) in old[*id].kind.bodies().iter().enumerate() {
                    open.push((
                        [&within[..], &[(node, index as u32)]].concat(),
                        &handles.bodies[id][index],
                        body,
                        &new[node].kind.bodies()[index],
                        &map.bodies[id][index],
                    ));
                }
            }
            if !added.is_empty() || new.nodes.len() != old.nodes.len() || new.edges != old.edges {
                levels.push(Level {
                    handles,
                    old,
                    new,
                    map,
                    added,
                    destroyed: Vec::new(),
                });
            }
        }
        Ok(Self { levels })
    }

    /// Each graph or body that changes, and what it gains.
    pub fn additions(&self) -> impl Iterator<Item = (CUgraph, &[Added<W>])> {
        (self.levels.iter()).map(|level| (level.handles.graph, &level.added[..]))
    }

    /// After an error the graph does what it did. If the very first change was refused it is
    /// untouched; otherwise fills, copies and empty nodes may have new handles.
    pub fn commit(mut self, editor: &mut impl Editor<Work = W>) -> Result<Vec<Added<W>>> {
        for at in 0..self.levels.len() {
            let Err(error) = self.levels[at].commit(editor) else {
                continue;
            };
            let mut begun = self.levels[..=at].iter();
            return Err(match begun.try_for_each(|level| level.undo(editor)) {
                Ok(()) => error.at("the graph is left as it was"),
                Err(_) => error.at("the graph is damaged and must be captured again, since the driver also refused to restore it"),
            });
        }
        Ok(self.levels.into_iter().flat_map(|it| it.added).collect())
    }
}

impl<W> Level<'_, W> {
    fn commit(&mut self, editor: &mut impl Editor<Work = W>) -> Result<()> {
        // Removing comes first: where the driver forbids it, nothing added could be taken back.
        for (id, fate) in self.old.ids().zip(&self.map.fates).rev() {
            if !matches!(fate, Fate::Kept { .. }) || is_left_out(&self.old[id]) {
                editor.destroy(self.handles.nodes[id.index()])?;
                self.destroyed.push(id);
            }
        }
        let graph = self.handles.graph;
        let kept = |origin: &Origin| match origin {
            Origin::Kept(id) => std::slice::from_ref(&self.handles.nodes[id.index()]),
            Origin::Batch | Origin::Join => &[],
        };
        let mut runs: Vec<_> = self.map.origins.iter().map(kept).collect();
        for added in &mut self.added {
            for work in &added.work {
                added.nodes.push(editor.add(graph, work)?);
            }
            runs[added.at.node.index()] = &added.nodes;
        }
        wire(editor, graph, self.new, &runs)
    }

    fn undo(&self, editor: &mut impl Editor<Work = W>) -> Result<()> {
        let graph = self.handles.graph;
        for &node in self.added.iter().flat_map(|added| &added.nodes) {
            editor.destroy(node)?;
        }
        let mut runs: Vec<_> = self.handles.nodes.iter().map(|&node| vec![node]).collect();
        for &id in self.destroyed.iter().rev() {
            let work = editor.lower(&self.old[id].kind)?;
            let nodes = work.iter().map(|work| editor.add(graph, work));
            runs[id.index()] = nodes.collect::<Result<_>>()?;
        }
        wire(editor, graph, self.old, &runs)
    }
}

/// Gives `graph` the edges of `plan` and no others. Each of the plan's nodes is a run of the graph's.
fn wire(
    editor: &mut impl Editor,
    graph: CUgraph,
    plan: &Plan,
    runs: &[impl AsRef<[CUgraphNode]>],
) -> Result<()> {
    let inside = runs.iter().flat_map(|run| run.as_ref().windows(2));
    let inside = inside.map(|pair| (pair[0], pair[1], CUgraphEdgeData::default()));
    let between = plan.edges.iter().map(|edge| {
        let [from, to] = [edge.from, edge.to].map(|id| runs[id.index()].as_ref());
        let data = CUgraphEdgeData {
            from_port: edge.data.from_port,
            to_port: edge.data.to_port,
            type_: edge.data.kind,
            reserved: [0; 5],
        };
        (from[from.len() - 1], to[0], data)
    });
    let wanted: Vec<Link> = inside.chain(between).collect();
    let mut missing: HashSet<Link> = wanted.iter().copied().collect();
    for link in editor.links(graph)? {
        if !missing.remove(&link) {
            editor.disconnect(graph, link)?;
        }
    }
    let mut missing = wanted.into_iter().filter(|link| missing.remove(link));
    missing.try_for_each(|link| editor.connect(graph, link))
}
