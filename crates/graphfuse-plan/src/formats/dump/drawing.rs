//! Reading back what [`Dot`](crate::dot::Dot) has drawn.
//!
//! A name says where a node lies: `n3_0_2` is node 2 in body 0 of node 3.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::syntax::{Cluster, EdgeText, NodeText, quote, unbroken};
use super::{Dump, DumpError, refuse_cycle};
use crate::graph::{Condition, Conditional, Edge, EdgeData, Kind, MAX_DEPTH, Node};
use crate::{NodeId, Plan, describe, dot};

const EDITED: &str = "write the drawing again with to_dot, and leave it unchanged";

/// One graph or body.
#[derive(Default)]
struct Level<'a> {
    nodes: BTreeMap<u32, &'a NodeText<'a>>,
    edges: Vec<([u32; 2], &'a EdgeText<'a>)>,
}

/// The prefix of a node's level, and its index there.
fn place(id: &str, line: usize) -> Result<(&str, u32), DumpError> {
    let prefix = id.trim_end_matches(|c: char| c.is_ascii_digit());
    let stranger = |_| DumpError::new(line, format!("{} is no node's name", quote(id)), EDITED);
    Ok((prefix, id[prefix.len()..].parse().map_err(stranger)?))
}

pub(super) fn read(all: &Cluster<'_>, subgraphs: &[&str]) -> Result<Dump, DumpError> {
    let bodies = subgraphs
        .iter()
        .filter_map(|it| it.strip_prefix("cluster_"));
    let mut levels = HashMap::from_iter(bodies.map(|prefix| (prefix, Level::default())));
    for node in &all.nodes {
        let (prefix, index) = place(node.id, node.line)?;
        let level = levels.entry(prefix).or_default();
        if level.nodes.insert(index, node).is_some() {
            let problem = format!("{} is given twice", quote(node.id));
            return Err(DumpError::new(node.line, problem, EDITED));
        }
    }
    for edge in &all.edges {
        let [from, to] = edge.ends.map(|end| place(end, edge.line));
        let (from, to) = (from?, to?);
        // The others tie a node to its bodies.
        if from.0 == to.0 {
            let level = levels.entry(from.0).or_default();
            level.edges.push(([from.1, to.1], edge));
        }
    }
    let mut dump = Dump::default();
    dump.plan = plan("n", 0, &mut levels, &mut dump.without_addresses)?;
    let strays = levels.values().flat_map(|level| level.nodes.values());
    match strays.map(|node| node.line).min() {
        Some(line) => Err(DumpError::new(line, "no node runs this one", EDITED)),
        None => Ok(dump),
    }
}

fn plan(
    prefix: &str,
    depth: usize,
    levels: &mut HashMap<&str, Level<'_>>,
    without_addresses: &mut usize,
) -> Result<Plan, DumpError> {
    let (level, mut plan) = (levels.remove(prefix).unwrap_or_default(), Plan::default());
    for (expected, (index, text)) in (0..).zip(level.nodes) {
        let refuse = |problem: &dyn std::fmt::Display| {
            let problem = format!("node {}: {problem}", quote(text.id));
            DumpError::new(text.line, problem, EDITED)
        };
        if index != expected {
            return Err(refuse(&"the node before it is missing"));
        }
        if depth > MAX_DEPTH {
            return Err(refuse(&format_args!(
                "it lies over {MAX_DEPTH} graphs deep"
            )));
        }
        let mut node = match text.facts {
            "" => {
                let node =
                    from_label(text.label).ok_or_else(|| refuse(&"its label names no kind"))?;
                let lacks = matches!(node.kind, Kind::OpaqueFill(_) | Kind::OpaqueCopy(_));
                *without_addresses += usize::from(lacks);
                node
            }
            facts => dot::read_facts(&unbroken(facts)).map_err(|error| refuse(&error))?,
        };
        let inner = |body: usize| format!("{prefix}{index}_{body}_");
        if let Kind::Conditional(it) = &mut node.kind {
            let count = (0..).take_while(|&body| levels.contains_key(&*inner(body)));
            it.bodies = vec![Plan::default(); count.count()];
        }
        for (number, body) in node.kind.bodies_mut().iter_mut().enumerate() {
            *body = self::plan(&inner(number), depth + 1, levels, without_addresses)?;
        }
        plan.add(node);
    }
    for &(ends, text) in &level.edges {
        if ends.iter().any(|&end| end as usize >= plan.nodes.len()) {
            return Err(DumpError::new(
                text.line,
                "an end of this edge is missing",
                EDITED,
            ));
        }
        let (from_port, kind) = match text.label.strip_prefix("from port ") {
            Some(port) => (port.parse().unwrap_or(u8::MAX), 0),
            None if text.label == "programmatic" => (1, 1),
            None => (0, 0),
        };
        let ([from, to], to_port) = (ends.map(NodeId), 0);
        let data = EdgeData {
            from_port,
            to_port,
            kind,
        };
        plan.edges.push(Edge { from, to, data });
    }
    refuse_cycle(&plan, |edge| level.edges[edge].1.line)?;
    Ok(plan)
}

/// A node of a drawing without facts, as far as its label tells: `3: memset`, and further lines.
fn from_label(label: &str) -> Option<Node> {
    let label = unbroken(label);
    let (_, noun) = label.split("\\n").next()?.split_once(": ")?;
    let (condition, bodies) = (Condition::If, Vec::new());
    let kinds = [
        Kind::OpaqueFill(Arc::default()),
        Kind::OpaqueCopy(Arc::default()),
        Kind::Kernel(Arc::default()),
        Kind::Host(None),
        Kind::Child(Box::default()),
        Kind::Conditional(Conditional {
            condition,
            value: None,
            bodies,
        }),
        Kind::Empty,
        Kind::EventRecord,
        Kind::EventWait,
        Kind::Alloc(None),
        Kind::Free(None),
        Kind::MemOps,
        Kind::SemaphoreSignal,
        Kind::SemaphoreWait,
    ];
    let kind = kinds
        .into_iter()
        .find(|it| describe::noun(it.name()) == noun);
    Some(Node {
        enabled: !label.ends_with("\\ndisabled"),
        ..kind.unwrap_or_else(|| Kind::Other(noun.into())).into()
    })
}
