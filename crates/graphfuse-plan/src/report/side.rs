//! The graph before or after optimising, and what is counted of it.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::words;
use crate::graph::{Kind, NodePath};
use crate::order::{self, Links};
use crate::{NodeId, Plan};

pub(super) const ACYCLIC: &str = "a report is made only of plans without cycles";

/// A plan with no cycle, and how to show its nodes.
#[derive(Clone)]
pub(super) struct Side {
    pub plan: Plan,
    pub totals: Totals,
    pub marks: HashMap<NodePath, Mark>,
    /// In an optimised plan, the first of the original's nodes whose work each node does.
    pub numbers: Option<HashMap<NodePath, NodeId>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Mark {
    pub fate: Fate,
    pub warned: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Fate {
    #[default]
    Kept,
    Rewritten,
    Dropped,
}

impl Side {
    pub fn new(plan: Plan) -> Self {
        Self {
            totals: Totals::of(&plan),
            plan,
            marks: HashMap::new(),
            numbers: None,
        }
    }

    /// The number that the notes know a node by. A new empty node has none.
    pub fn number(&self, path: &NodePath) -> Option<NodeId> {
        (self.numbers.as_ref()).map_or(Some(path.node), |numbers| numbers.get(path).copied())
    }

    pub fn mark(&self, path: &NodePath) -> Mark {
        self.marks.get(path).copied().unwrap_or_default()
    }
}

/// The nodes of a side's plan, or of a body in it, in an order that they can run in.
pub(super) fn in_order(plan: &Plan) -> Vec<NodeId> {
    order::topological(plan).expect(ACYCLIC)
}

/// Gives a node of one plan its path from the outermost.
pub(super) type PathOf<'a> = &'a dyn Fn(NodeId) -> NodePath;

/// Visits `root`, then the bodies of its enabled nodes at every depth.
pub(super) fn each_plan(root: &Plan, visit: &mut dyn FnMut(&Plan, PathOf<'_>)) {
    fn walk(plan: &Plan, within: &[(NodeId, u32)], visit: &mut dyn FnMut(&Plan, PathOf<'_>)) {
        visit(plan, &|node| NodePath {
            within: within.to_vec(),
            node,
        });
        for id in plan.ids().filter(|&id| plan[id].enabled) {
            for (index, body) in (0..).zip(plan[id].kind.bodies()) {
                walk(body, &[within, &[(id, index)]].concat(), visit);
            }
        }
    }
    walk(root, &[], visit);
}

/// Totals over a plan and every body in it, each body once.
#[derive(Clone, Default)]
pub(super) struct Totals {
    pub nodes: usize,
    pub longest_path: usize,
    pub edges: usize,
    pub kinds: BTreeMap<&'static str, usize>,
    pub filled: u64,
    pub copied: u64,
}

impl Totals {
    fn of(plan: &Plan) -> Self {
        let mut totals = Self {
            nodes: plan.total_nodes(),
            longest_path: longest_path(plan),
            kinds: ["kernel", "memset", "memcpy"].map(|kind| (kind, 0)).into(),
            ..Self::default()
        };
        totals.add(plan, true);
        totals
    }

    fn add(&mut self, plan: &Plan, enabled: bool) {
        self.edges += plan.edges.len();
        for node in &plan.nodes {
            let enabled = enabled && node.enabled;
            *self.kinds.entry(node.kind.name()).or_default() += 1;
            for body in node.kind.bodies() {
                self.add(body, enabled);
            }
            match &node.kind {
                _ if !enabled => {}
                Kind::OpaqueFill(_) => self.moved(false, words::bytes_written(&node.kind)),
                Kind::OpaqueCopy(_) => self.moved(true, words::bytes_written(&node.kind)),
                kind => {
                    for op in kind.ops() {
                        self.moved(op.src().is_some(), op.dst().bytes());
                    }
                }
            }
        }
    }

    fn moved(&mut self, copied: bool, bytes: u64) {
        let total = if copied {
            &mut self.copied
        } else {
            &mut self.filled
        };
        *total = total.saturating_add(bytes);
    }
}

/// The most nodes that run one after another. A node counts with the longest of its bodies, once.
fn longest_path(plan: &Plan) -> usize {
    let pairs = plan.edges.iter().map(|edge| (edge.to.0, edge.from.0));
    let before = Links::new(plan.nodes.len(), pairs);
    let mut lengths = vec![0; plan.nodes.len()];
    for node in in_order(plan) {
        let inside = plan[node].kind.bodies().iter().map(longest_path).max();
        let earlier = before
            .of(node.0)
            .iter()
            .map(|&id| lengths[id as usize])
            .max();
        lengths[node.index()] = earlier.unwrap_or(0) + 1 + inside.unwrap_or(0);
    }
    lengths.into_iter().max().unwrap_or(0)
}
