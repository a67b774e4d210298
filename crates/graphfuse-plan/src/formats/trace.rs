//! A trace as JSON, so that tests can run on real captures without a GPU. It may change in any release.

use serde::{Deserialize, Serialize};

use crate::graph::{Edge, EdgeData, Kind};
use crate::schedule::{Operator, Trace};
use crate::{NodeId, Plan, Region};

#[derive(Serialize, Deserialize)]
struct Recording {
    nodes: Vec<Kind>,
    edges: Vec<(u32, u32, [u8; 3])>,
    operators: Vec<Operator>,
    allocations: Vec<Region>,
    device: u32,
}

/// Bodies are left out.
pub fn write(trace: &Trace) -> String {
    let edge =
        |&Edge { from, to, data }: &Edge| (from.0, to.0, [data.from_port, data.to_port, data.kind]);
    let recording = Recording {
        nodes: trace.graph.nodes.iter().map(|it| it.kind.clone()).collect(),
        edges: trace.graph.edges.iter().map(edge).collect(),
        operators: trace.operators.clone(),
        allocations: trace.allocations.clone(),
        device: trace.device,
    };
    serde_json::to_string(&recording).expect("every key is text")
}

/// # Panics
/// May panic unless [`write`] gave the text.
pub fn read(text: &str) -> Trace {
    let it: Recording = serde_json::from_str(text).expect("it is a recorded trace");
    let edge = |(from, to, [from_port, to_port, kind]): (u32, u32, [u8; 3])| Edge {
        from: NodeId(from),
        to: NodeId(to),
        data: EdgeData {
            from_port,
            to_port,
            kind,
        },
    };
    let graph = Plan {
        nodes: it.nodes.into_iter().map(Into::into).collect(),
        edges: it.edges.into_iter().map(edge).collect(),
    };
    Trace::new(graph, it.operators, it.allocations, it.device).expect("a capture has no cycle")
}
