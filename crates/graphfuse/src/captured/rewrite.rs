//! Turning a graph into its optimised form in place, wholly or not at all.
//!
//! Kept nodes keep their handles, and with them all that a plan does not hold. Everything that is
//! likely to fail, such as allocating tables, happens before the first change.

#[cfg(test)]
mod tests;

use std::collections::HashSet;

use graphfuse_plan::graph::{self, EdgeData, Kind, NodePath};
use graphfuse_plan::optimise::{Fate, Map, Optimised, Origin};
use graphfuse_plan::{NodeId, Plan};

use super::read::Handles;
use crate::Result;
use crate::driver::{Body, Edge, Node};

pub(super) const DAMAGED: &str =
    "the graph is damaged and must be captured again, since the driver also refused to restore it";

/// The changes that the driver can make to a graph. One that fails changes nothing.
pub(super) trait Editor {
    /// A node that is ready to be added.
    type Addition;

    /// At least one node, to be run in turn, for a fill, a copy, a batch or an empty node.
    fn lower(&mut self, kind: &Kind) -> Result<Vec<Self::Addition>>;
    fn add(&mut self, body: Body, addition: &Self::Addition) -> Result<Node>;
    /// Removes a node and its edges.
    fn destroy(&mut self, node: Node) -> Result<()>;
    fn edges(&mut self, body: Body) -> Result<Vec<Edge>>;
    fn connect(&mut self, body: Body, edge: Edge) -> Result<()>;
    fn disconnect(&mut self, body: Body, edge: Edge) -> Result<()>;
}

/// Whether this is a disabled fill or copy, for which the graph gets an empty node. Driver 580 loses
/// the order through a small fill that `cuGraphNodeSetEnabled` has disabled.
pub(super) fn is_left_out(node: &graph::Node) -> bool {
    !node.enabled && !matches!(node.kind, Kind::Kernel(_))
}

/// A rewrite that has yet to be made.
pub(super) struct Rewrite<'a, A> {
    bodies: Vec<BodyRewrite<'a, A>>,
}

/// A node that the optimiser made, and the driver's nodes that run it.
pub(super) struct Added<A> {
    /// Its place in the optimised plan.
    pub at: NodePath,
    pub additions: Vec<A>,
    pub nodes: Vec<Node>,
}

/// One graph or body that changes.
struct BodyRewrite<'a, A> {
    handles: &'a Handles,
    old: &'a Plan,
    new: &'a Plan,
    map: &'a Map,
    added: Vec<Added<A>>,
    destroyed: Vec<NodeId>,
}

impl<'a, A> Rewrite<'a, A> {
    pub fn prepare(
        editor: &mut impl Editor<Addition = A>,
        handles: &'a Handles,
        plan: &'a Plan,
        optimised: &'a Optimised,
    ) -> Result<Self> {
        let mut bodies = Vec::new();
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
                            additions: editor.lower(kind)?,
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
                bodies.push(BodyRewrite {
                    handles,
                    old,
                    new,
                    map,
                    added,
                    destroyed: Vec::new(),
                });
            }
        }
        Ok(Self { bodies })
    }

    /// Each graph or body that changes, and what it gains.
    pub fn gains(&self) -> impl Iterator<Item = (Body, &[Added<A>])> {
        (self.bodies.iter()).map(|it| (it.handles.body, &it.added[..]))
    }

    /// After an error the graph does what it did. If the very first change was refused it is
    /// untouched; otherwise fills, copies and empty nodes may have new handles.
    pub fn commit(mut self, editor: &mut impl Editor<Addition = A>) -> Result<Vec<Added<A>>> {
        for at in 0..self.bodies.len() {
            let Err(error) = self.bodies[at].commit(editor) else {
                continue;
            };
            let mut begun = self.bodies[..=at].iter();
            return Err(match begun.try_for_each(|it| it.undo(editor)) {
                Ok(()) => error.at("the graph is left as it was"),
                Err(_) => error.at(DAMAGED),
            });
        }
        Ok(self.bodies.into_iter().flat_map(|it| it.added).collect())
    }
}

impl<A> BodyRewrite<'_, A> {
    fn commit(&mut self, editor: &mut impl Editor<Addition = A>) -> Result<()> {
        // Removing comes first: where the driver forbids it, nothing added could be taken back.
        for (id, fate) in self.old.ids().zip(&self.map.fates).rev() {
            if !matches!(fate, Fate::Kept { .. }) || is_left_out(&self.old[id]) {
                editor.destroy(self.handles.nodes[id.index()])?;
                self.destroyed.push(id);
            }
        }
        let body = self.handles.body;
        let kept = |origin: &Origin| match origin {
            Origin::Kept(id) => std::slice::from_ref(&self.handles.nodes[id.index()]),
            Origin::Batch | Origin::Join => &[],
        };
        let mut runs: Vec<_> = self.map.origins.iter().map(kept).collect();
        for added in &mut self.added {
            for addition in &added.additions {
                added.nodes.push(editor.add(body, addition)?);
            }
            runs[added.at.node.index()] = &added.nodes;
        }
        wire(editor, body, self.new, &runs)
    }

    fn undo(&self, editor: &mut impl Editor<Addition = A>) -> Result<()> {
        let body = self.handles.body;
        for &node in self.added.iter().flat_map(|added| &added.nodes) {
            editor.destroy(node)?;
        }
        let mut runs: Vec<_> = self.handles.nodes.iter().map(|&node| vec![node]).collect();
        for &id in self.destroyed.iter().rev() {
            let additions = editor.lower(&self.old[id].kind)?;
            let nodes = additions.iter().map(|it| editor.add(body, it));
            runs[id.index()] = nodes.collect::<Result<_>>()?;
        }
        wire(editor, body, self.old, &runs)
    }
}

/// Gives `body` the edges of `plan` and no others. Each of the plan's nodes is a run of the graph's.
fn wire(
    editor: &mut impl Editor,
    body: Body,
    plan: &Plan,
    runs: &[impl AsRef<[Node]>],
) -> Result<()> {
    let wanted = edges_of(plan, runs);
    let mut missing: HashSet<Edge> = wanted.iter().copied().collect();
    for edge in editor.edges(body)? {
        if !missing.remove(&edge) {
            editor.disconnect(body, edge)?;
        }
    }
    let mut missing = wanted.into_iter().filter(|edge| missing.remove(edge));
    missing.try_for_each(|edge| editor.connect(body, edge))
}

/// The edges of `plan`, each of whose nodes is a run of a graph's.
pub(super) fn edges_of(plan: &Plan, runs: &[impl AsRef<[Node]>]) -> Vec<Edge> {
    let inside = runs.iter().flat_map(|run| run.as_ref().windows(2));
    let inside = inside.map(|pair| Edge {
        from: pair[0],
        to: pair[1],
        data: EdgeData::default(),
    });
    let between = plan.edges.iter().map(|edge| {
        let [from, to] = [edge.from, edge.to].map(|id| runs[id.index()].as_ref());
        Edge {
            from: from[from.len() - 1],
            to: to[0],
            data: edge.data,
        }
    });
    inside.chain(between).collect()
}
