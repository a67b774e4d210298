//! A graph with its operators, and the plan that has one node for each.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::operator::Operator;
use crate::graph::{Accesses, Edge, Kernel, Kind, Node, Transfer};
use crate::optimise::CostModel;
use crate::order::{self, Cycle};
use crate::{NodeId, Plan, Region};

/// What a framework's kernel takes before it has moved a byte, in microseconds.
const KERNEL_US: f64 = 2.0;

/// A graph, and what is known of its nodes.
#[derive(Clone, Debug)]
pub struct Trace {
    /// The graph as it was captured.
    pub graph: Plan,
    /// They need not cover every node.
    pub operators: Vec<Operator>,
    /// The driver's allocations, by ascending address.
    pub allocations: Vec<Region>,
    /// The GPU that it runs on.
    pub device: u32,
    /// A node for each group, in a legal order.
    pub(crate) plan: Plan,
    pub(crate) groups: Vec<Group>,
    /// Whether its groups have been [timed](Self::set_times).
    pub(crate) is_measured: bool,
}

/// Nodes of the graph that move as one.
#[derive(Clone, Debug, Default)]
pub(crate) struct Group {
    pub nodes: Vec<NodeId>,
    pub edges: Vec<Edge>,
    /// Those that wait for no other of them, and those that no other waits for.
    pub ends: [Vec<NodeId>; 2],
    /// The first of its operators.
    pub operator: Option<usize>,
    /// Why it is a barrier, if its operator is to blame.
    pub doubt: Option<Arc<str>>,
    /// Its microseconds, if they have been measured.
    pub time: Option<f64>,
}

impl Trace {
    /// # Panics
    /// If an operator has a node that the graph lacks.
    pub fn new(
        mut graph: Plan,
        operators: Vec<Operator>,
        allocations: Vec<Region>,
        device: u32,
    ) -> Result<Self, Cycle> {
        let (order, edges) = (order::topological(&graph)?, order::reduce(&graph)?);
        let (mut owners, mut doubts) = (vec![None; order.len()], Vec::new());
        for (index, operator) in operators.iter().enumerate() {
            let name: Arc<str> = operator.to_string().into();
            for &node in &operator.nodes {
                (owners[node as usize], graph[NodeId(node)].name) =
                    (Some(index), Some(name.clone()));
            }
            let is_plain = operator
                .nodes
                .iter()
                .all(|&it| may_move(&graph[NodeId(it)].kind));
            doubts.push(match &operator.accesses {
                Err(doubt) => Some(doubt.clone()),
                Ok(_) => {
                    (!is_plain).then(|| "it does more than read and write its GPU's memory".into())
                }
            });
        }
        // A kernel behind a programmatic edge stays with the one before it.
        let mut leaders = Vec::from_iter(0..operators.len());
        let trusted = |id: NodeId, doubts: &[Option<_>]| {
            owners[id.index()].filter(|&it: &usize| doubts[it].is_none())
        };
        for edge in edges
            .iter()
            .filter(|it| !it.data.is_ordinary() && it.data.orders_ends())
        {
            if let [Some(from), Some(to)] = [edge.from, edge.to].map(|id| trusted(id, &doubts))
                && from + 1 == to
            {
                leaders[to] = leaders[from];
            }
        }
        let (group_of, groups) = loop {
            let leader = |id| trusted(id, &doubts).map(|it| leaders[it]);
            let (group_of, groups) = gather(&order, &edges, leader);
            let frayed = frayed(&groups, &group_of, &edges);
            if frayed.is_empty() {
                break (group_of, groups);
            }
            let nodes = frayed.into_iter().flat_map(|group| &groups[group].nodes);
            for owner in nodes.filter_map(|id| owners[id.index()]) {
                doubts[owner] = Some("other nodes branch from the middle of it, or into it".into());
            }
        };

        let mut trace = Self {
            graph,
            operators,
            allocations,
            device,
            plan: Plan::default(),
            groups,
            is_measured: false,
        };
        for at in 0..trace.groups.len() {
            let mut own = Vec::from_iter(
                trace.groups[at]
                    .nodes
                    .iter()
                    .filter_map(|id| owners[id.index()]),
            );
            own.dedup();
            let (first, doubt) = (
                own.first().copied(),
                own.first().and_then(|&it| doubts[it].clone()),
            );
            (trace.groups[at].operator, trace.groups[at].doubt) = (first, doubt);
            trace.plan.add(trace.stand_in(&trace.groups[at], &own));
        }
        let group = |id: NodeId| NodeId(group_of[id.index()] as u32);
        let between = edges.iter().map(|it| Edge {
            from: group(it.from),
            to: group(it.to),
            ..*it
        });
        trace
            .plan
            .edges
            .extend(between.filter(|it| it.from != it.to));
        trace.plan.edges.sort_unstable();
        trace.plan.edges.dedup();
        order::topological(&trace.plan)?;
        Ok(trace)
    }

    fn stand_in(&self, group: &Group, operators: &[usize]) -> Node {
        let first = &self.graph[group.nodes[0]];
        let operators = operators.iter().map(|&it| &self.operators[it]);
        let is_trusted = group.operator.is_some() && group.doubt.is_none();
        let exact = operators.clone().next().and_then(|it| it.exact);
        let kind = match (&first.kind, &group.nodes[..], exact) {
            (Kind::Kernel(it), [_], Some(op))
                if is_trusted && it.attributes == Default::default() =>
            {
                Kind::Transfer(Transfer::on_device(op, self.device))
            }
            // The driver's own fill or copy tells best what it touches.
            (Kind::Transfer(it), [_], _) if group.doubt.is_none() || it.device().is_none() => {
                first.kind.clone()
            }
            _ if is_trusted => Kind::Kernel(Arc::new(self.as_kernel(group, operators))),
            (
                Kind::Kernel(_)
                | Kind::Batch(_)
                | Kind::Transfer(_)
                | Kind::OpaqueFill(_)
                | Kind::OpaqueCopy(_),
                ..,
            ) => {
                let nanos = (KERNEL_US * 1e3) as u64;
                Kind::Kernel(Arc::new(Kernel {
                    nanos,
                    ..Kernel::default()
                }))
            }
            (Kind::Child(_) | Kind::Conditional(_), ..) => Kind::Other(first.kind.name().into()),
            (kind, ..) => kind.clone(),
        };
        Node {
            kind,
            ..first.clone()
        }
    }

    fn as_kernel<'a>(
        &self,
        group: &Group,
        operators: impl Iterator<Item = &'a Operator>,
    ) -> Kernel {
        let (mut reads, mut writes) = (Vec::new(), Vec::new());
        for accesses in operators.flat_map(|it| &it.accesses) {
            reads.extend(accesses.reads());
            writes.extend(accesses.writes());
        }
        for id in &group.nodes {
            self.graph[*id]
                .kind
                .each_access(|it| if it.writes { &mut writes } else { &mut reads }.push(it.region));
        }
        for regions in [&mut reads, &mut writes] {
            regions.sort_unstable_by_key(|it: &Region| (it.start(), it.end()));
            regions.dedup();
        }
        // Writes hold workspaces, and reads hold tables, of which a kernel may use next to nothing.
        let sum = |regions: &[Region]| regions.iter().map(|it| it.bytes() as f64).sum::<f64>();
        let bytes = 2.0 * sum(&reads).min(4.0 * sum(&writes));
        let micros = KERNEL_US * group.nodes.len() as f64 + bytes / CostModel::default().bandwidth;
        Kernel {
            accesses: Some(Accesses::new(reads, writes)),
            nanos: (micros * 1e3) as u64,
            ..Kernel::default()
        }
    }
}

fn may_move(kind: &Kind) -> bool {
    match kind {
        Kind::Kernel(it) => !(it.attributes.other || it.attributes.sets_condition),
        Kind::Batch(it) => it.is_lowered,
        Kind::Transfer(it) => it.device().is_some(),
        Kind::OpaqueFill(it) | Kind::OpaqueCopy(it) => it.device.is_some() && it.accesses.is_some(),
        other => *other == Kind::Empty,
    }
}

/// Each node's group, and the groups: one for each leader, and one for each node without.
fn gather(
    order: &[NodeId],
    edges: &[Edge],
    leader: impl Fn(NodeId) -> Option<usize>,
) -> (Vec<usize>, Vec<Group>) {
    let (mut group_of, mut groups, mut led) = (vec![0; order.len()], Vec::new(), BTreeMap::new());
    for &id in order {
        let group = leader(id).map_or(groups.len(), |it| *led.entry(it).or_insert(groups.len()));
        groups.resize_with(groups.len().max(group + 1), Group::default);
        groups[group].nodes.push(id);
        group_of[id.index()] = group;
    }
    let mut is_inner = vec![[false; 2]; order.len()];
    for edge in edges
        .iter()
        .filter(|it| group_of[it.from.index()] == group_of[it.to.index()])
    {
        (is_inner[edge.to.index()][0], is_inner[edge.from.index()][1]) = (true, true);
        groups[group_of[edge.to.index()]].edges.push(*edge);
    }
    for group in &mut groups {
        let end = |end: usize| {
            group
                .nodes
                .iter()
                .copied()
                .filter(|id| !is_inner[id.index()][end])
                .collect()
        };
        group.ends = [0, 1].map(end);
    }
    (group_of, groups)
}

/// The groups that cannot stand as one node without adding order or losing an edge's data. Between
/// any other two, all of the first's last nodes lead to all of the second's first, or nothing does.
fn frayed(groups: &[Group], group_of: &[usize], edges: &[Edge]) -> Vec<usize> {
    let mut between: BTreeMap<_, Vec<&Edge>> = BTreeMap::new();
    for edge in edges {
        let pair = [edge.from, edge.to].map(|id| group_of[id.index()]);
        if pair[0] != pair[1] {
            between.entry(pair).or_default().push(edge);
        }
    }
    let mut frayed = Vec::new();
    for (pair, edges) in between {
        let (last, first) = (&groups[pair[0]].ends[1], &groups[pair[1]].ends[0]);
        let is_whole = edges.len() == last.len() * first.len()
            && edges.iter().all(|it| {
                last.contains(&it.from) && first.contains(&it.to) && it.data == edges[0].data
            });
        if !is_whole {
            frayed.extend(pair.into_iter().filter(|&it| groups[it].nodes.len() > 1));
        }
    }
    frayed
}
