//! The DOT file that `cuGraphDebugDotPrint` and `cudaGraphDebugDotPrint` write, under any flags,
//! and the one that graphfuse draws.

mod drawing;
mod label;
mod record;
mod syntax;
mod transfer;

use std::collections::HashMap;

use crate::graph::{Edge, MAX_DEPTH, Node, NodePath};
use crate::order::{self, Cycle};
use crate::rules::Violation;
use crate::{NodeId, Plan, lift};
use syntax::{Cluster, File, quote};

const FOREIGN: &str = "a dump is the unchanged file that cuGraphDebugDotPrint, \
    cudaGraphDebugDotPrint or PyTorch's debug_dump wrote";

/// What a dump says of a graph.
///
/// It names no devices, so all device memory is put on device 0. It has no edge data, so every
/// edge is an ordinary one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dump {
    /// The graph. Nodes keep the order of the file, and so the driver's numbers.
    pub plan: Plan,
    /// The rules that fills and copies break although the driver took them. Such nodes are opaque.
    pub broken: Vec<(NodePath, Violation)>,
    /// The number of fills and copies that were written without their addresses.
    pub without_addresses: usize,
    /// The opaque copies that read host memory. Other copies say so themselves.
    pub opaque_from_host: Vec<NodePath>,
    /// Whether the driver wrote it, and not graphfuse.
    pub is_captured: bool,
}

/// Why a file is not a dump.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}\nhelp: {help}")]
pub struct DumpError {
    /// The line, counted from 1.
    pub line: usize,
    problem: String,
    help: &'static str,
}

impl DumpError {
    fn new(line: usize, problem: impl Into<String>, help: &'static str) -> Self {
        Self {
            line,
            problem: problem.into(),
            help,
        }
    }
}

impl Dump {
    /// Whether `text` should be read as a dump. If not, it starts as a plan file does.
    pub fn is_meant(text: &str) -> bool {
        let mut lines = text.lines().map(str::trim_start);
        let first = lines.find(|line| !line.is_empty() && !line.starts_with(['#', '/']));
        !first.is_some_and(|line| line.starts_with('{'))
    }

    /// How many nodes `text` has, at a glance: each has a shape or a colour.
    pub fn count_nodes(text: &str) -> usize {
        (text.matches("shape=").count()).max(text.matches("fillcolor=").count())
    }

    /// Reads a dump.
    pub fn parse(text: &str) -> Result<Self, DumpError> {
        let mut clusters = match syntax::parse(text)? {
            File::Dump(clusters) => clusters.into_iter(),
            File::Drawing(all, subgraphs) => return drawing::read(&all, &subgraphs),
        };
        // The driver writes the outermost graph first.
        let root = clusters.next();
        let root = root.ok_or_else(|| DumpError::new(1, "there is no CUDA graph here", FOREIGN))?;
        let mut reader = Reader::default();
        for cluster in clusters {
            if let Some(first) = reader.unused.get(cluster.number) {
                let problem = format!("this graph was already given on line {}", first.line);
                return Err(DumpError::new(cluster.line, problem, FOREIGN));
            }
            reader.unused.insert(cluster.number, cluster);
        }
        reader.dump.plan = reader.plan(&root)?;
        reader.dump.is_captured = true;
        match reader.unused.values().map(|cluster| cluster.line).min() {
            Some(line) => Err(DumpError::new(line, "no node runs this graph", FOREIGN)),
            None => Ok(reader.dump),
        }
    }
}

#[derive(Default)]
struct Reader<'a> {
    dump: Dump,
    /// The driver gives each node its own copy of a body, so a body is taken out when it is used.
    unused: HashMap<&'a str, Cluster<'a>>,
    within: Vec<(NodeId, u32)>,
}

impl Reader<'_> {
    fn plan(&mut self, cluster: &Cluster<'_>) -> Result<Plan, DumpError> {
        let mut plan = Plan::default();
        let mut ids = HashMap::with_capacity(cluster.nodes.len());
        for text in &cluster.nodes {
            let refuse = |problem: String| {
                let problem = format!("node {}: {problem}", quote(text.id));
                DumpError::new(text.line, problem, FOREIGN)
            };
            let described = label::describe(text).map_err(refuse)?;
            let id = plan.add(Node::from(described.kind));
            if ids.insert(text.id, id).is_some() {
                return Err(refuse("it is given twice".into()));
            }
            // Reports count nodes by position, so one that the file numbers otherwise keeps its name.
            let number = text.id.rsplit('_').next().and_then(|n| n.parse().ok());
            plan[id].name = (number != Some(id.0)).then(|| text.id.into());

            self.dump.without_addresses += usize::from(described.lacks_addresses);
            let path = || NodePath {
                within: self.within.clone(),
                node: id,
            };
            let broken = described.broken.into_iter();
            self.dump
                .broken
                .extend(broken.map(|violation| (path(), violation)));
            self.dump
                .opaque_from_host
                .extend(described.opaque_from_host.then(path));
            for (index, number) in described.bodies.iter().enumerate() {
                let body = self.unused.remove(number.as_str()).ok_or_else(|| {
                    let name = quote(&format!("graph_{number}"));
                    refuse(format!("its body {name} is missing, or already in use"))
                })?;
                if self.within.len() == MAX_DEPTH {
                    let problem = format!("graphs nest deeper than the limit of {MAX_DEPTH}");
                    let help = "dump one of the inner graphs instead";
                    return Err(DumpError::new(text.line, problem, help));
                }
                self.within.push((id, index as u32));
                plan[id].kind.bodies_mut()[index] = self.plan(&body)?;
                self.within.pop();
            }
        }
        for edge in &cluster.edges {
            let [from, to] = edge.ends.map(|end| {
                ids.get(end).copied().ok_or_else(|| {
                    let problem = format!("{} is not a node of this graph", quote(end));
                    DumpError::new(edge.line, problem, FOREIGN)
                })
            });
            plan.connect(from?, to?);
        }
        refuse_cycle(&plan, |edge| cluster.edges[edge].line)?;
        lift::match_frees(&mut plan);
        Ok(plan)
    }
}

/// `line` gives that of an edge, by its index.
fn refuse_cycle(plan: &Plan, line: impl Fn(usize) -> usize) -> Result<(), DumpError> {
    let Err(Cycle { nodes }) = order::topological(plan) else {
        return Ok(());
    };
    let closes = |edge: &Edge| (edge.from, edge.to) == (nodes[nodes.len() - 1].0, nodes[0].0);
    let line = plan.edges.iter().position(closes).map_or(1, line);
    Err(DumpError::new(line, "this edge closes a cycle", FOREIGN))
}
