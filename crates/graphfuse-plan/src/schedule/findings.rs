//! What a trace tells of its graph.

use super::trace::Trace;
use crate::graph::{Access, Kind};
use crate::optimise::{CostModel, Origin};
use crate::order::{self, Hazard};
use crate::profile::{Profile, Source};
use crate::{NodeId, Region};

impl Trace {
    /// How messages refer to a node of the operators' plan.
    pub(crate) fn label(&self, id: NodeId) -> String {
        let group = &self.groups[id.index()];
        let node = || format!("node {}", group.nodes[0].0);
        group
            .operator
            .map_or_else(node, |it| self.operators[it].to_string())
    }

    /// All the bytes that it is known to write, and whether that is all.
    pub fn writes(&self) -> (Vec<Region>, bool) {
        let (mut writes, mut is_all) = (Vec::new(), true);
        for node in &self.plan.nodes {
            is_all &= node
                .kind
                .each_access(|it| writes.extend(it.writes.then_some(it.region)));
        }
        for node in &self.graph.nodes {
            node.kind
                .each_access(|it| writes.extend(it.writes.then_some(it.region)));
        }
        (writes, is_all)
    }

    /// Whether a kernel of it waits for other processes, which must then launch it as often.
    pub fn has_collectives(&self) -> bool {
        (self.graph.nodes.iter())
            .any(|node| matches!(&node.kind, Kind::Kernel(it) if it.name.contains("nccl")))
    }

    /// Groups that share bytes, one writing, with no order between them.
    pub(crate) fn races(&self) -> Vec<Hazard> {
        let tight = |id: NodeId| {
            let operator = self.groups[id.index()]
                .operator
                .map(|it| &self.operators[it]);
            let mut accesses = Vec::new();
            self.plan[id].kind.each_access(|access| {
                let is_same_span = |it: &&Region| {
                    (it.start(), it.end()) == (access.region.start(), access.region.end())
                };
                let rows = operator.and_then(|it| it.gapped.iter().find(is_same_span));
                accesses.push(Access {
                    region: *rows.unwrap_or(&access.region),
                    ..access
                });
            });
            accesses
        };
        let mut races = order::hazards(&self.plan)
            .expect("a trace has no cycle")
            .found;
        races.retain(|it| {
            let second = tight(it.second);
            tight(it.first)
                .iter()
                .any(|a| second.iter().any(|b| a.conflicts_with(b)))
        });
        races
    }

    /// What each of the graph's nodes stands for, and then what a new one does.
    pub fn sources(&self) -> impl Fn(Origin) -> Source + use<> {
        let mut sources = Vec::from_iter(self.graph.ids().map(|id| Source {
            node: Some(id),
            ..Source::default()
        }));
        for operator in &self.operators {
            for &node in &operator.nodes {
                sources[node as usize].name = Some(operator.name.to_string());
                sources[node as usize].line = operator.line.trim_start_matches("at ").into();
            }
        }
        move |origin| match origin {
            Origin::Kept(id) => sources[id.index()].clone(),
            Origin::Batch => Source {
                name: Some("fused fills and copies".into()),
                ..Source::default()
            },
            Origin::Join => Source::default(),
        }
    }

    /// Takes its groups' times from a profile of the graph as it was captured.
    pub fn set_times(&mut self, profile: &Profile) {
        let mut spans = vec![[0.0; 2]; self.graph.nodes.len()];
        for it in profile.nodes() {
            it.node
                .into_iter()
                .for_each(|node| spans[node as usize] = [it.start_us, it.start_us + it.time_us]);
        }
        let gap = profile.mean_gap_us();
        for group in &mut self.groups {
            let spans = group.nodes.iter().map(|id| spans[id.index()]);
            let [start, end] = spans
                .reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])])
                .unwrap_or_default();
            group.time = Some(gap + end - start);
        }
        self.is_measured = true;
    }

    /// Each group's microseconds, measured or guessed.
    pub(crate) fn times(&self) -> Vec<f64> {
        let (cost, groups) = (
            CostModel::default(),
            self.groups.iter().zip(&self.plan.nodes),
        );
        groups
            .map(|(it, node)| it.time.unwrap_or_else(|| cost.load(node, 0.0).latency))
            .collect()
    }
}
