//! The report on a graph whose operators are known.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::memory::Memory;
use super::note::Note;
use super::side::ACYCLIC;
use super::{Report, Verdict, explain, warnings, words};
use crate::graph::{Accesses, Kernel, Kind, NodePath};
use crate::input::Input;
use crate::optimise::{Estimate, Optimised, Reason};
use crate::schedule::{Candidate, Trace};
use crate::{NodeId, Plan, order};

/// Each barrier's cost takes a pass over the graph, so only this many get one.
const MOST_PRICED: usize = 64;
const UNDECLARED: &str = "nothing says which bytes it touches";

/// What is known of a rewired graph's speed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Timing {
    /// Only the cost model's guess.
    Guessed,
    /// The microseconds of a launch, as captured and as it is now.
    Measured([f64; 2]),
}

/// Reports on what `candidate` makes of a trace, or on the trace alone. `input` has no plan.
pub fn explain_trace(
    input: Input,
    trace: &Trace,
    candidate: Option<&Candidate>,
    timing: Timing,
) -> Report {
    let optimised = match candidate {
        Some(it) => trace.outcome(&it.optimised),
        None => Optimised::untouched(trace.graph.clone()),
    };
    let mut report = explain(
        Input {
            plan: trace.graph.clone(),
            ..input
        },
        &optimised,
    );
    let generic = [
        Reason::Barrier,
        Reason::Off,
        Reason::Alone {
            after: None,
            before: None,
        },
        Reason::Conflict { with: NodeId(0) },
    ];
    report
        .blockers
        .retain(|note| generic.iter().all(|it| it.name() != note.code));
    report.blockers.splice(..0, barriers(trace));
    report.warnings.retain(|note| note.code != "unordered");
    report.warnings.extend(races(trace));
    if let Timing::Measured([before_us, after_us]) = timing {
        report.estimate = Estimate {
            before_us,
            after_us,
        };
    }
    report.verdict = if candidate.is_some() {
        Verdict::Gain
    } else {
        Verdict::NothingToGain
    };
    report.timing = Some(timing);
    report
}

fn first_node(trace: &Trace, id: NodeId) -> NodePath {
    trace.groups[id.index()].nodes[0].into()
}

fn races(trace: &Trace) -> impl Iterator<Item = Note> {
    trace.races().into_iter().map(|it| {
        let [first, second] = [it.first, it.second].map(|id| trace.label(id));
        let (finding, help) = warnings::unordered(&it, &Memory::new(Vec::new()));
        let nodes = [it.first, it.second].map(|id| first_node(trace, id));
        Note::new(
            "unordered",
            nodes.into(),
            format!("{first} and {second}: {finding}"),
        )
        .help(help)
    })
}

/// A message for each two operators that share bytes, one writing, with no order between them.
pub fn race_warnings(trace: &Trace) -> Vec<String> {
    races(trace).map(|it| it.to_string()).collect()
}

/// A note for each line of the program that makes barriers, the dearest first.
fn barriers(trace: &Trace) -> Vec<Note> {
    let mut lines: BTreeMap<_, Vec<NodeId>> = BTreeMap::new();
    for (id, group) in trace.plan.ids().zip(&trace.groups) {
        if trace.plan[id].kind.is_barrier() {
            let label = group.operator.map(|_| trace.label(id));
            lines
                .entry((label, group.doubt.clone()))
                .or_default()
                .push(id);
        }
    }
    let with_all = longest_path(trace, &[]);
    let mut notes = Vec::new();
    for (at, ((label, doubt), ids)) in lines.into_iter().enumerate() {
        let cost = (at < MOST_PRICED).then(|| (with_all - longest_path(trace, &ids)).max(0.0));
        let nodes = Vec::from_iter(ids.iter().map(|&id| first_node(trace, id)));
        let subject = label.unwrap_or_else(|| words::nodes(&trace.graph, &nodes));
        let (why, count) = (
            doubt.as_deref().unwrap_or(UNDECLARED),
            words::counted(nodes.len(), "node"),
        );
        let how = if trace.is_measured {
            ""
        } else {
            "an estimated "
        };
        let price = cost.map(|it| format!(", which costs {how}{} at most", words::micros(it)));
        let message = format!(
            "{subject} is a barrier, since {why}: nothing moves across its {count}{}",
            price.unwrap_or_default()
        );
        let note = Note {
            cost_us: cost.filter(|_| trace.is_measured),
            ..Note::new(Reason::Barrier.name(), nodes, message)
        };
        notes.push((
            cost.unwrap_or(0.0),
            note.help("if it only reads and writes memory, declare which"),
        ));
    }
    notes.sort_by(|a, b| b.0.total_cmp(&a.0));
    notes.into_iter().map(|it| it.1).collect()
}

/// In microseconds, if nodes waited only for their data and for barriers, and the `freed` for nothing.
fn longest_path(trace: &Trace, freed: &[NodeId]) -> f64 {
    let (plan, mut ends) = (&trace.plan, trace.times());
    let (own, mut loose) = (
        ends.clone(),
        Plan {
            nodes: plan.nodes.clone(),
            edges: Vec::new(),
        },
    );
    let idle = Kind::Kernel(
        Kernel {
            accesses: Some(Accesses::default()),
            ..Kernel::default()
        }
        .into(),
    );
    freed.iter().for_each(|&id| loose[id].kind = idle.clone());
    for edge in order::infer(&loose).expect(ACYCLIC) {
        let to = edge.to.index();
        ends[to] = ends[to].max(ends[edge.from.index()] + own[to]);
    }
    ends.into_iter().fold(0.0, f64::max)
}
