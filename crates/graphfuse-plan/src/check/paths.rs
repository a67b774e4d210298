//! The checker's own view of a plan's edges.

use super::{Budget, Fault, Verdict};
use crate::Plan;
use crate::graph::EdgeData;

pub(super) struct Graph {
    /// The nodes, each after all that it waits for.
    pub order: Vec<u32>,
    /// Each edge's first node and whether it is ordinary, sorted within each second node's run.
    sources: Vec<(u32, bool)>,
    starts: Vec<usize>,
}

impl Graph {
    pub fn new(plan: &Plan) -> Verdict<Self> {
        Self::with(plan, EdgeData::is_ordinary)
    }

    /// With another idea of which edges count as ordinary.
    pub fn with(plan: &Plan, counts: impl Fn(EdgeData) -> bool) -> Verdict<Self> {
        let count = plan.nodes.len();
        let (mut starts, mut users) = (vec![0; count + 1], vec![0u32; count]);
        for edge in &plan.edges {
            starts[edge.to.index()] += 1;
            users[edge.from.index()] += 1;
        }
        for node in 0..count {
            starts[node + 1] += starts[node];
        }
        let mut sources = vec![(0, false); plan.edges.len()];
        for edge in &plan.edges {
            starts[edge.to.index()] -= 1;
            sources[starts[edge.to.index()]] = (edge.from.0, counts(edge.data));
        }
        let mut order = Vec::with_capacity(count);
        let mut unused: Vec<u32> = (0..count as u32)
            .filter(|&node| users[node as usize] == 0)
            .collect();
        while let Some(node) = unused.pop() {
            order.push(node);
            let run = &mut sources[starts[node as usize]..starts[node as usize + 1]];
            run.sort_unstable();
            for &mut (from, _) in run {
                users[from as usize] -= 1;
                if users[from as usize] == 0 {
                    unused.push(from);
                }
            }
        }
        Fault::Cycle.unless(order.len() == count, None)?;
        order.reverse();
        Ok(Self {
            order,
            sources,
            starts,
        })
    }

    /// The first node of each edge into `node`, and whether the edge is ordinary.
    pub fn edges_into(&self, node: u32) -> &[(u32, bool)] {
        &self.sources[self.starts[node as usize]..self.starts[node as usize + 1]]
    }

    /// The nodes that have finished before `node` starts, by one edge.
    pub fn waits(&self, node: u32) -> impl Iterator<Item = u32> + Clone {
        self.edges_into(node)
            .iter()
            .filter(|edge| edge.1)
            .map(|edge| edge.0)
    }
}

/// Searches for paths of ordinary edges.
pub(super) struct Search<'a> {
    graph: &'a Graph,
    marks: Vec<Mark>,
    stack: Vec<u32>,
    round: u32,
}

#[derive(Clone, Copy, Default)]
struct Mark {
    /// The edges on the longest path to the node.
    depth: u32,
    /// The node before it on that path, and one further back, as in a skew-binary list.
    parent: u32,
    jump: u32,
    /// The least deep of the nodes that wait for it.
    next: Option<u32>,
    seen: u32,
}

impl<'a> Search<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let mut marks = vec![Mark::default(); graph.order.len()];
        for &node in &graph.order {
            let mark = |node: u32| marks[node as usize];
            marks[node as usize] = match graph.waits(node).max_by_key(|&wait| mark(wait).depth) {
                None => Mark {
                    parent: node,
                    jump: node,
                    ..Mark::default()
                },
                Some(parent) => {
                    let (near, far) = (mark(parent), mark(mark(parent).jump));
                    let even = near.depth - far.depth == far.depth - mark(far.jump).depth;
                    let jump = if even { far.jump } else { parent };
                    Mark {
                        depth: near.depth + 1,
                        parent,
                        jump,
                        ..Mark::default()
                    }
                }
            };
            for wait in graph.waits(node) {
                let depth = |node: u32| marks[node as usize].depth;
                if marks[wait as usize]
                    .next
                    .is_none_or(|next| depth(node) < depth(next))
                {
                    marks[wait as usize].next = Some(node);
                }
            }
        }
        Self {
            graph,
            marks,
            stack: Vec::new(),
            round: 0,
        }
    }

    /// Whether `from` has always finished when `to` starts.
    pub fn precedes(&mut self, from: u32, to: u32, budget: &mut Budget) -> Verdict<bool> {
        let floor = self.marks[from as usize].depth;
        if self
            .graph
            .edges_into(to)
            .binary_search(&(from, true))
            .is_ok()
        {
            return Ok(true);
        }
        // A short branch soon rejoins the longest path, which spares a search along all of that.
        let mark = |node: u32| self.marks[node as usize];
        let mut onward = std::iter::successors(mark(from).next, |&node| mark(node).next).take(32);
        if onward.any(|node| self.back_to(mark(node).depth, to) == node) {
            return Ok(true);
        }
        self.round += 1;
        self.stack.clear();
        self.stack.push(to);
        while let Some(node) = self.stack.pop() {
            let edges = self.graph.edges_into(node);
            if edges.binary_search(&(from, true)).is_ok()
                || (node != from && self.back_to(floor, node) == from)
            {
                return Ok(true);
            }
            budget.spend(4 + edges.len() as u64)?;
            for wait in self.graph.waits(node) {
                let mark = &mut self.marks[wait as usize];
                if mark.depth > floor && mark.seen != self.round {
                    mark.seen = self.round;
                    self.stack.push(wait);
                }
            }
        }
        Ok(false)
    }

    /// The node at `depth` on the longest path to `node`.
    fn back_to(&self, depth: u32, mut node: u32) -> u32 {
        while self.marks[node as usize].depth > depth {
            let Mark { parent, jump, .. } = self.marks[node as usize];
            node = if self.marks[jump as usize].depth < depth {
                parent
            } else {
                jump
            };
        }
        node
    }
}
