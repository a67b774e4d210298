//! Warnings about reads of bytes that nothing writes.
//!
//! A node with undeclared accesses may write anything, so it silences them.

use rangemap::RangeMap;

use super::note::Note;
use super::side::{ACYCLIC, each_plan};
use crate::graph::{Access, Condition, Kind, Node, NodePath};
use crate::{NodeId, Plan, Region, order};

/// Visits a node's accesses in their order, without its bodies'. Gives `false` if it may write other bytes too.
fn own_accesses(node: &Node, mut visit: impl FnMut(Access)) -> bool {
    match &node.kind {
        _ if !node.enabled => true,
        Kind::Conditional(it) => {
            it.value.into_iter().for_each(|region| {
                visit(Access {
                    region,
                    writes: false,
                })
            });
            !it.bodies.is_empty()
        }
        Kind::Child(_)
        | Kind::Alloc(_)
        | Kind::Free(_)
        | Kind::EventRecord
        | Kind::SemaphoreSignal => true,
        kind => kind.each_access(visit),
    }
}

fn may_write(plan: &Plan, bytes: Region) -> bool {
    plan.nodes.iter().filter(|it| it.enabled).any(|node| {
        let mut writes = false;
        let is_known = own_accesses(node, |it| writes |= it.writes && it.region.overlaps(&bytes));
        !is_known || writes || node.kind.bodies().iter().any(|it| may_write(it, bytes))
    })
}

/// While nodes whose bodies leave the value as it is.
pub(super) fn endless_loops(root: &Plan) -> Option<Note> {
    let mut nodes = Vec::new();
    each_plan(root, &mut |plan, path| {
        let is_endless = |&id: &NodeId| match &plan[id].kind {
            Kind::Conditional(it) if plan[id].enabled && it.condition == Condition::While => {
                (it.value.zip(it.bodies.first()))
                    .is_some_and(|(value, body)| !may_write(body, value))
            }
            _ => false,
        };
        nodes.extend(plan.ids().filter(is_endless).map(path));
    });
    let finding =
        "nothing in the body writes the value, so once the loop begins, only other work can end it";
    let help = "pass the value to a kernel of the body as InOut, or fill it or copy to it there";
    (!nodes.is_empty()).then(|| Note::about(root, "endless_loop", nodes, finding).help(help))
}

/// Nodes that read an allocation node's memory, of which none of those bytes has been written.
pub(super) fn reads(root: &Plan) -> Option<Note> {
    let mut walk = Walk::default();
    if root
        .nodes
        .iter()
        .any(|it| matches!(it.kind, Kind::Alloc(Some(_))))
    {
        walk.level(root);
    }
    walk.found.sort_unstable();
    let finding = "it reads memory that the graph allocates, where nothing has written yet, so the values are unspecified";
    let help = "fill the buffer first; the memory of an allocation node does not start as zeros";
    (!walk.found.is_empty()).then(|| Note::about(root, "unwritten", walk.found, finding).help(help))
}

#[derive(Default)]
struct Walk {
    /// What has been allocated and not yet written. A write counts with the gaps between its rows.
    unwritten: RangeMap<u64, ()>,
    within: Vec<(NodeId, u32)>,
    found: Vec<NodePath>,
}

impl Walk {
    fn level(&mut self, plan: &Plan) {
        for id in order::topological(plan)
            .expect(ACYCLIC)
            .into_iter()
            .filter(|&id| plan[id].enabled)
        {
            match plan[id].kind {
                Kind::Alloc(Some(it)) => self.unwritten.insert(it.start()..it.end(), ()),
                Kind::Free(Some(it)) => self.unwritten.remove(it.start()..it.end()),
                _ => self.node(id, &plan[id]),
            }
        }
    }

    fn node(&mut self, id: NodeId, node: &Node) {
        let (unwritten, mut reads_any) = (&mut self.unwritten, false);
        let is_known = own_accesses(node, |Access { region, writes }| match writes {
            true => unwritten.remove(region.start()..region.end()),
            false => {
                reads_any |= (unwritten.get_key_value(&region.start()))
                    .is_some_and(|(run, ())| region.end() <= run.end)
            }
        });
        if !is_known {
            unwritten.clear();
        }
        self.found.extend(reads_any.then(|| NodePath {
            within: self.within.clone(),
            node: id,
        }));
        for (index, body) in (0..).zip(node.kind.bodies()) {
            self.within.push((id, index));
            self.level(body);
            self.within.pop();
        }
    }
}
