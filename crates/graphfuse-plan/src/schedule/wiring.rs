//! From a plan of operators back to the graph's own nodes.

use std::collections::HashSet;

use super::trace::Trace;
use crate::graph::Edge;
use crate::optimise::{Fate, Map, Optimised, Origin, Reason, Segment};
use crate::{NodeId, Plan};

/// What a driver's graph should hold.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wiring {
    /// Edges within a branch come first, since the driver continues a stream along a node's first edge.
    pub plan: Plan,
    /// For each node of the plan.
    pub origins: Vec<Origin>,
    /// The nodes that get a high priority.
    pub urgent: Vec<NodeId>,
}

impl Trace {
    /// The graph as it was captured.
    pub fn original(&self) -> Wiring {
        Wiring {
            plan: self.graph.clone(),
            origins: self.graph.ids().map(Origin::Kept).collect(),
            urgent: Vec::new(),
        }
    }

    /// The first `count` groups with those of `edges` that join them.
    pub(super) fn rewired(&self, count: usize, edges: &[Edge]) -> Wiring {
        let within = edges.iter().filter(|it| it.from.max(it.to).index() < count);
        let plan = Plan {
            nodes: self.plan.nodes[..count].to_vec(),
            edges: within.copied().collect(),
        };
        let origins = plan.ids().map(Origin::Kept).collect();
        self.expand(
            &plan,
            &Map {
                origins,
                ..Map::default()
            },
        )
        .0
    }

    /// Also gives what each node of `plan` has become.
    pub(super) fn expand(&self, plan: &Plan, map: &Map) -> (Wiring, Vec<Vec<NodeId>>) {
        let (mut wiring, mut places) = (Wiring::default(), vec![NodeId(0); self.graph.nodes.len()]);
        let (mut parts, mut ends) = (Vec::new(), Vec::new());
        for (node, &origin) in plan.nodes.iter().zip(&map.origins) {
            let Origin::Kept(id) = origin else {
                let id = wiring.plan.add(node.clone());
                wiring.origins.push(origin);
                parts.push(vec![id]);
                ends.push([vec![id], vec![id]]);
                continue;
            };
            let group = &self.groups[id.index()];
            for &old in &group.nodes {
                places[old.index()] = wiring.plan.add(self.graph[old].clone());
                wiring.origins.push(Origin::Kept(old));
            }
            let place = |id: &NodeId| places[id.index()];
            let moved = |it: &Edge| Edge {
                from: place(&it.from),
                to: place(&it.to),
                ..*it
            };
            wiring.plan.edges.extend(group.edges.iter().map(moved));
            parts.push(group.nodes.iter().map(place).collect());
            ends.push(
                group
                    .ends
                    .each_ref()
                    .map(|it| it.iter().map(place).collect()),
            );
        }
        let branches = map.segments.iter().flat_map(|it| &it.branches);
        let along: HashSet<_> = branches
            .flat_map(|it| it.windows(2))
            .map(|it| (it[0], it[1]))
            .collect();
        let mut edges = plan.edges.clone();
        edges.sort_by_key(|it| !along.contains(&(it.from, it.to)));
        for edge in edges {
            for &from in &ends[edge.from.index()][1] {
                let first = ends[edge.to.index()][0].iter();
                wiring
                    .plan
                    .edges
                    .extend(first.map(|&to| Edge { from, to, ..edge }));
            }
        }
        (wiring, parts)
    }

    /// What `optimised`, which is of the operators' plan, makes of the graph's own nodes.
    pub(crate) fn outcome(&self, optimised: &Optimised) -> Optimised {
        let (wiring, parts) = self.expand(&optimised.plan, &optimised.map);
        let mut fates = vec![Fate::Removed; self.graph.nodes.len()];
        let first = |id: NodeId| self.groups[id.index()].nodes[0];
        for (group, &fate) in self.groups.iter().zip(&optimised.map.fates) {
            for (at, id) in group.nodes.iter().enumerate() {
                fates[id.index()] = fate;
                let fate = &mut fates[id.index()];
                fate.renumber(|node| parts[node.index()][at]);
                if let Fate::Kept { reason, .. } = fate {
                    *reason = match *reason {
                        Reason::Conflict { with } => Reason::Conflict { with: first(with) },
                        Reason::Alone { after, before } => Reason::Alone {
                            after: after.map(first),
                            before: before.map(first),
                        },
                        other => other,
                    };
                }
            }
        }
        let nodes = |branch: &Vec<NodeId>| {
            branch
                .iter()
                .flat_map(|id| parts[id.index()].clone())
                .collect()
        };
        let segment = |it: &Segment| Segment {
            branches: it.branches.iter().map(nodes).collect(),
            ..Segment::default()
        };
        let mut outcome = Optimised::untouched(wiring.plan);
        outcome.map = Map {
            fates,
            origins: wiring.origins,
            segments: optimised.map.segments.iter().map(segment).collect(),
            ..Map::default()
        };
        outcome.estimate = optimised.estimate;
        outcome
    }
}
