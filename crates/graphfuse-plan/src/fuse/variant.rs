//! The trace of a graph in which generated kernels stand for operators.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use graphfuse_codegen::{Body, Launch};

use super::sample::Matches;
use super::units::Refusal;
use crate::graph::{Accesses, Edge, Kernel, Kind, Node};
use crate::ir::Origin;
use crate::order::Cycle;
use crate::trace::{Operator, Trace};
use crate::{NodeId, Plan, Region};

/// The most operators and lines in a generated kernel's name.
const MOST_NAMED: usize = 8;

/// A trace with some operators fused. The passes after this one see ordinary declared kernels.
#[derive(Clone, Debug)]
pub struct Variant {
    /// As if the graph had been captured so.
    pub trace: Trace,
    /// What each node of its graph is.
    pub origins: Vec<Origin>,
    /// By their numbers in the origins.
    pub kernels: Arc<[Generated]>,
    /// For each captured node, the node that does its work, unless nothing needs that.
    pub places: Vec<Option<NodeId>>,
    /// Blocks that outlive the capture, and once held a result that is no longer stored. Bytes of them that the
    /// program never writes have other leftovers now. Each has the first group of the original that may use it.
    pub leftovers: Vec<(Option<NodeId>, Region)>,
    /// What it was made with.
    pub matches: Arc<Matches>,
}

/// A generated kernel.
#[derive(Clone, Debug, PartialEq)]
pub struct Generated {
    /// Its code and its argument.
    pub launch: Launch,
    /// What that was rendered from, if [that was asked for](super::Options::keeps_bodies).
    pub bodies: Vec<Body>,
    /// Such as `generated add, silu`.
    pub name: Arc<str>,
    /// Such as `at model.py:12, 13`.
    pub line: Arc<str>,
    /// The indices of the captured operators that it computes.
    pub operators: Vec<usize>,
}

/// All that has come of fusing a trace.
#[derive(Clone, Debug, Default)]
pub struct Fusion {
    /// `None` if every operator keeps its kernels.
    pub variant: Option<Arc<Variant>>,
    /// By the operators' indices.
    pub refusals: Vec<(usize, Refusal)>,
    /// Why the checker left some operators as they are, if it did.
    pub objection: Option<crate::check::Objection>,
}

/// What takes one turn in a fused segment.
pub(super) enum Turn {
    /// These of a group's nodes, with what they touch if that is less than their operator does.
    Captured(NodeId, Range<usize>, Option<Box<Accesses>>),
    Generated(Launch, Vec<Body>, BTreeSet<usize>, Box<Accesses>),
}

/// Each segment that has turns runs them one after another. The other groups keep their edges.
pub(super) fn assemble(
    original: &Trace,
    segments: &[Vec<NodeId>],
    turns: Vec<Option<Vec<Turn>>>,
) -> Result<Variant, Cycle> {
    let mut built = Builder {
        original,
        graph: Plan::default(),
        operators: Vec::new(),
        origins: Vec::new(),
        kernels: Vec::new(),
        places: vec![None; original.graph.nodes.len()],
    };
    let (mut ends, mut turns, mut fused_in) =
        (Vec::<[Vec<NodeId>; 2]>::new(), turns, HashMap::new());
    for (at, members) in segments
        .iter()
        .enumerate()
        .filter(|it| turns[it.0].is_some())
    {
        fused_in.extend(members.iter().map(|&id| (id, at)));
    }
    // The index of each group's ends, which a fused segment's groups share.
    let (mut ends_of, mut segments_ends) = (Vec::new(), vec![0; segments.len()]);
    for (id, group) in original.plan.ids().zip(&original.groups) {
        let segment = fused_in.get(&id).copied();
        let own = match segment {
            Some(at) => turns[at].take().inspect(|_| segments_ends[at] = ends.len()),
            None => Some(vec![Turn::Captured(id, 0..group.nodes.len(), None)]),
        };
        ends_of.push(segment.map_or(ends.len(), |at| segments_ends[at]));
        ends.extend(own.map(|it| built.chain(it)));
    }
    let mut between = BTreeSet::new();
    for edge in &original.plan.edges {
        let [from, to] = [edge.from, edge.to].map(|id| ends_of[id.index()]);
        if from != to && between.insert((from, to, edge.data)) {
            built.connect(&ends[from][1], &ends[to][0], *edge);
        }
    }
    let Builder {
        graph,
        operators,
        origins,
        kernels,
        places,
        ..
    } = built;
    let (operators, accesses) = operators.into_iter().unzip();
    let mut trace = Trace {
        graph,
        operators,
        args: Arc::default(),
        accesses,
        values: Vec::new(),
        unnamed: Vec::new(),
        allocations: original.allocations.clone(),
        device: original.device,
        has_dependent_launch: original.has_dependent_launch,
        plan: Plan::default(),
        groups: Vec::new(),
    };
    trace.contract()?;
    Ok(Variant {
        trace,
        origins,
        kernels: kernels.into(),
        places,
        leftovers: Vec::new(),
        matches: Arc::default(),
    })
}

struct Builder<'a> {
    original: &'a Trace,
    graph: Plan,
    operators: Vec<(Operator, Result<Accesses, Arc<str>>)>,
    origins: Vec<Origin>,
    kernels: Vec<Generated>,
    places: Vec<Option<NodeId>>,
}

impl Builder<'_> {
    /// Gives the first nodes and the last.
    fn chain(&mut self, turns: Vec<Turn>) -> [Vec<NodeId>; 2] {
        let mut ends: Option<[Vec<NodeId>; 2]> = None;
        for turn in turns {
            let [first, last] = match turn {
                Turn::Captured(group, nodes, accesses) => self.captured(group, nodes, accesses),
                Turn::Generated(launch, bodies, operators, accesses) => {
                    self.generated(launch, bodies, operators, *accesses)
                }
            };
            ends = Some(match ends {
                Some([start, earlier]) => {
                    self.connect(&earlier, &first, Edge::new(NodeId(0), NodeId(0)));
                    [start, last]
                }
                None => [first, last],
            });
        }
        ends.unwrap_or_else(|| {
            let id = self.add(Kind::Empty.into(), Origin::Join);
            [vec![id], vec![id]]
        })
    }

    fn add(&mut self, node: Node, origin: Origin) -> NodeId {
        self.origins.push(origin);
        self.graph.add(node)
    }

    fn connect(&mut self, earlier: &[NodeId], later: &[NodeId], like: Edge) {
        for &from in earlier {
            self.graph
                .edges
                .extend(later.iter().map(|&to| Edge { from, to, ..like }));
        }
    }

    fn captured(
        &mut self,
        id: NodeId,
        own: Range<usize>,
        accesses: Option<Box<Accesses>>,
    ) -> [Vec<NodeId>; 2] {
        let (original, first) = (self.original, self.graph.nodes.len() as u32);
        let group = &original.groups[id.index()];
        let own = &group.nodes[own];
        let kept = HashMap::<_, _>::from_iter(own.iter().copied().zip((first..).map(NodeId)));
        for &old in own {
            self.places[old.index()] =
                Some(self.add(original.graph[old].clone(), Origin::Kept(old)));
        }
        let inner = group.edges.iter().filter_map(|it| {
            Some(Edge {
                from: *kept.get(&it.from)?,
                to: *kept.get(&it.to)?,
                ..*it
            })
        });
        let inner = Vec::from_iter(inner);
        for &at in &group.operators {
            let operator = &original.operators[at];
            let nodes = match original.accesses[at].is_ok() {
                true => operator
                    .nodes
                    .iter()
                    .filter_map(|&it| kept.get(&NodeId(it)))
                    .map(|it| it.0)
                    .collect(),
                // Each node of a barrier is a group of its own.
                false => vec![first],
            };
            self.operators.push((
                Operator {
                    nodes,
                    ..operator.clone()
                },
                accesses
                    .clone()
                    .map_or_else(|| original.accesses[at].clone(), |it| Ok(*it)),
            ));
        }
        let nodes = || (first..).take(own.len()).map(NodeId);
        let inside = [
            BTreeSet::from_iter(inner.iter().map(|it| it.to)),
            inner.iter().map(|it| it.from).collect(),
        ];
        self.graph.edges.extend(inner);
        inside.map(|inside| nodes().filter(|it| !inside.contains(it)).collect())
    }

    fn generated(
        &mut self,
        launch: Launch,
        bodies: Vec<Body>,
        operators: BTreeSet<usize>,
        accesses: Accesses,
    ) -> [Vec<NodeId>; 2] {
        let (id, captured) = (NodeId(self.graph.nodes.len() as u32), || {
            operators.iter().map(|&it| &self.original.operators[it])
        });
        let names = captured().map(|it| match it.name.contains("convolution") {
            true => "transposition",
            false => it.name.trim_start_matches("aten::"),
        });
        let operator = Operator {
            name: format!("generated {}", listed(names, |it| it)).into(),
            line: format!(
                "at {}",
                lines(captured().map(|it| it.line.trim_start_matches("at ")))
            )
            .into(),
            nodes: vec![id.0],
            is_builtin: true,
            ..Operator::default()
        };
        for &old in captured().flat_map(|it| &it.nodes) {
            self.places[old as usize].get_or_insert(id);
        }
        let kernel = Kernel {
            name: Launch::NAME.into(),
            grid: [launch.blocks, 1, 1],
            block: [launch.threads, 1, 1],
            ..Kernel::default()
        };
        let node = Node {
            name: Some(operator.to_string().into()),
            ..Kind::Kernel(kernel.into()).into()
        };
        self.add(node, Origin::Generated(self.kernels.len() as u32));
        let (name, line) = (operator.name.clone(), operator.line.clone());
        self.kernels.push(Generated {
            launch,
            bodies,
            name,
            line,
            operators: operators.into_iter().collect(),
        });
        self.operators.push((operator, Ok(accesses)));
        [vec![id], vec![id]]
    }
}

/// The first few that differ, each as `show` has it.
fn listed<'a>(all: impl Iterator<Item = &'a str>, show: impl FnMut(&'a str) -> &'a str) -> String {
    let mut seen = BTreeSet::new();
    let different = Vec::from_iter(all.filter(|it| seen.insert(*it)));
    let more = different.len().saturating_sub(MOST_NAMED);
    let shown = Vec::from_iter(different.into_iter().take(MOST_NAMED).map(show)).join(", ");
    if more > 0 {
        format!("{shown} and {more} more")
    } else {
        shown
    }
}

/// A line leaves out its file if the one before it has the same.
fn lines<'a>(all: impl Iterator<Item = &'a str>) -> String {
    let mut last = None;
    listed(all, |line| match line.rsplit_once(':') {
        Some((file, number)) if last.replace(file) == Some(file) => number,
        _ => line,
    })
}
