//! Reading a file that may be a plan file or a dump.

use std::path::Path;

use crate::Plan;
use crate::dump::Dump;
use crate::file::{Buffer, PlanFile, Refusal};
use crate::graph::NodePath;
use crate::rules::Violation;

/// A graph, and what its source says beyond its nodes and edges.
#[derive(Clone, Debug, Default)]
pub struct Input {
    /// The graph. A plan file's nodes form one chain.
    pub plan: Plan,
    /// The memory that the graph owns, on the host too. A dump has none.
    pub buffers: Vec<Buffer>,
    /// The rules that fills and copies break although the driver took them.
    pub broken: Vec<(NodePath, Violation)>,
    /// The number of fills and copies that a dump gave without their addresses.
    pub without_addresses: usize,
    /// The opaque copies that read host memory which the graph does not own.
    pub opaque_from_host: Vec<NodePath>,
}

/// Either kind of file.
#[derive(Debug)]
pub enum Source {
    /// A plan file.
    Plan(PlanFile),
    /// A dump of the driver's.
    Dump(Dump),
}

impl Source {
    /// The two are told apart by how the text starts. The error leaves out the path.
    pub fn read(path: &Path) -> Result<Self, Refusal> {
        let refuse = |error: &dyn std::fmt::Display| Refusal(vec![error.to_string()]);
        let text = crate::text::read(path).map_err(|error| refuse(&error))?;
        match Dump::is_meant(&text) {
            true => Dump::parse(&text)
                .map(Self::Dump)
                .map_err(|error| refuse(&error)),
            false => PlanFile::parse(&text, path.parent().unwrap_or(Path::new(""))).map(Self::Plan),
        }
    }
}

/// Reads a plan file or a dump as a graph.
pub fn read(path: &Path) -> Result<Input, Refusal> {
    Source::read(path).map(|source| match source {
        Source::Plan(plan) => plan.into(),
        Source::Dump(dump) => dump.into(),
    })
}

impl From<Plan> for Input {
    fn from(plan: Plan) -> Self {
        Self {
            plan,
            ..Self::default()
        }
    }
}

impl From<PlanFile> for Input {
    fn from(file: PlanFile) -> Self {
        Self {
            plan: Plan::from(&file),
            buffers: file.buffers,
            ..Self::default()
        }
    }
}

impl From<Dump> for Input {
    fn from(dump: Dump) -> Self {
        Self {
            plan: dump.plan,
            buffers: Vec::new(),
            broken: dump.broken,
            without_addresses: dump.without_addresses,
            opaque_from_host: dump.opaque_from_host,
        }
    }
}
