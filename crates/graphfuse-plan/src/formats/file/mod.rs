//! The plan file: named buffers, and fills and copies that take effect in the order written.

mod nodes;
mod syntax;
mod write;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::graph::{Edge, Kind, Node, Transfer};
use crate::{NodeId, Op, Plan};
use syntax::Object;
pub use write::write;

/// The most bytes that a plan's buffers may have together.
pub const MAX_TOTAL_BYTES: u64 = 1 << 44;
/// What every buffer's address is a multiple of.
pub const BUFFER_ALIGNMENT: u64 = 256;

/// A plan file that has passed every rule.
#[derive(Clone, Debug, Default)]
pub struct PlanFile {
    /// The buffers, in the order written, which is also the order of their addresses.
    pub buffers: Vec<Buffer>,
    /// The nodes' work, at the buffers' made-up addresses.
    pub ops: Vec<Op>,
    /// The nodes' names.
    pub names: Vec<Option<String>>,
}

/// One of a plan's buffers.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// Its key in the file.
    pub name: String,
    /// Its size.
    pub bytes: u64,
    /// The file that holds its first contents. Without one it starts as zeros.
    pub from: Option<PathBuf>,
    /// A made-up address. No two buffers touch.
    pub address: u64,
}

/// Every reason that a file is refused, each with its place and its fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal(pub Vec<String>);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("\n"))
    }
}

impl std::error::Error for Refusal {}

impl PlanFile {
    /// Reads and checks a plan, and the sizes of the files that it names.
    pub fn read(path: &Path) -> Result<Self, Refusal> {
        let text = crate::text::read(path).map_err(|error| Refusal(vec![error.to_string()]))?;
        Self::parse(&text, path.parent().unwrap_or(Path::new("")))
    }

    /// How many nodes `text` has, without keeping any. 0 if it is no plan.
    pub fn count_nodes(text: &str) -> usize {
        serde_json::from_str(text).map_or(0, |syntax::Outline { nodes }| nodes.len())
    }

    /// Checks a plan whose `from` files are relative to `folder`.
    pub fn parse(text: &str, folder: &Path) -> Result<Self, Refusal> {
        let Object::<syntax::File>(file) = serde_json::from_str(text)
            .map_err(|error| Refusal(vec![explain_syntax(&error, text)]))?;

        let mut problems = Vec::new();
        let mut plan = Self::default();
        let mut total = 0u64;
        for (index, (name, buffer)) in (1..).zip(file.buffers.0) {
            let buffer = Buffer {
                name,
                bytes: buffer.bytes.0,
                from: buffer.from.map(|from| folder.join(from)),
                address: total
                    .min(MAX_TOTAL_BYTES)
                    .next_multiple_of(BUFFER_ALIGNMENT)
                    + 2 * BUFFER_ALIGNMENT * index,
            };
            total = total.saturating_add(buffer.bytes);
            if let Err(problem) = buffer.check(total) {
                problems.push(format!("buffer {:?}: {problem}", buffer.name));
            }
            plan.buffers.push(buffer);
        }

        let checker = nodes::Checker::new(&plan.buffers);
        for (index, Object(node)) in file.nodes.into_iter().enumerate() {
            match checker.check(&node) {
                Ok(op) => plan.ops.push(op),
                Err(broken) => {
                    let name = node
                        .name
                        .as_ref()
                        .map(|name| format!(" {name:?}"))
                        .unwrap_or_default();
                    problems.extend(
                        broken
                            .iter()
                            .map(|problem| format!("node {index}{name}: {problem}")),
                    );
                }
            }
            plan.names.push(node.name);
        }
        if problems.is_empty() {
            Ok(plan)
        } else {
            Err(Refusal(problems))
        }
    }

    /// The nodes' work once buffer `i` really lies at `addresses[i]`.
    ///
    /// # Panics
    /// If an address is missing, or is not a multiple of [`BUFFER_ALIGNMENT`].
    pub fn ops_at<'a>(&'a self, addresses: &'a [u64]) -> impl Iterator<Item = Op> + 'a {
        let place = |address| {
            let index = self
                .buffers
                .partition_point(|buffer| buffer.address <= address)
                - 1;
            addresses[index] + (address - self.buffers[index].address)
        };
        self.ops
            .iter()
            .map(move |op| op.moved(place).expect("buffers are aligned"))
    }
}

impl Buffer {
    fn check(&self, total: u64) -> Result<(), String> {
        let bytes = self.bytes;
        if bytes == 0 {
            return Err(
                "bytes is 0, but must be at least 1\nhelp: leave out a buffer that holds nothing"
                    .into(),
            );
        }
        if total > MAX_TOTAL_BYTES {
            return Err(format!(
                "bytes is {bytes}, which takes the plan past the limit of {} TiB\nhelp: make the buffers smaller",
                MAX_TOTAL_BYTES >> 40
            ));
        }
        let Some(from) = &self.from else {
            return Ok(());
        };
        match from.metadata() {
            Err(error) => Err(format!(
                "from {from:?} cannot be read: {error}\nhelp: the path is relative to the plan"
            )),
            Ok(file) if !file.is_file() => Err(format!(
                "from {from:?} is not a plain file\nhelp: name a file of {bytes} bytes"
            )),
            Ok(file) if file.len() != bytes => Err(format!(
                "from {from:?} has {0} bytes, but the buffer has {bytes}\nhelp: the two must be equal; set bytes to {0}, or name another file",
                file.len()
            )),
            Ok(_) => Ok(()),
        }
    }
}

/// Adds the likely cause to the parser's message, from the text that it stopped at.
fn explain_syntax(error: &serde_json::Error, text: &str) -> String {
    let line = text
        .lines()
        .nth(error.line().saturating_sub(1))
        .unwrap_or("");
    let at = line
        .get(error.column().saturating_sub(1)..)
        .and_then(|rest| rest.chars().next());
    let help = match at {
        _ if text.trim().is_empty() => {
            r#"the file is empty; the smallest plan is {"buffers": {}, "nodes": []}"#
        }
        _ if text.trim_start().starts_with("digraph") => {
            return "this is a drawing or a dump of a graph, and not a plan file\n\
                    help: graphfuse inspect and graphfuse bench take it; only a plan can be run or checked"
                .into();
        }
        _ if text.starts_with(r#"{"graphfuse_report""#) => {
            return "this is a saved report, and not a plan file\nhelp: graphfuse inspect opens it"
                .into();
        }
        _ if error.is_eof() => {
            "the file ends early: it was cut off, or a quote or bracket is not closed"
        }
        _ if error.is_data() => {
            "a plan has \"buffers\" and \"nodes\", each key once; docs/plan-format.md lists every key"
        }
        Some('/' | '#') => "JSON has no comments; give the node a \"name\" instead",
        Some('x' | 'X') => "JSON has no hexadecimal numbers; write the number in decimal",
        Some('\'' | '“' | '”' | '‘' | '’') => "JSON needs straight double quotes",
        Some('\u{a0}' | '\u{200b}' | '\u{feff}') => {
            "there is an invisible character here, such as a no-break space; type it again"
        }
        Some('\0') => "the file holds zero bytes; save it as UTF-8",
        _ => "a plan is strict JSON: double quotes, commas between items, and none after the last",
    };
    format!("{error}\nhelp: {help}")
}

/// The file's nodes as one chain, at the buffers' made-up addresses on device 0.
impl From<&PlanFile> for Plan {
    fn from(file: &PlanFile) -> Self {
        let nodes = file.ops.iter().zip(&file.names).map(|(&op, name)| Node {
            name: name.as_deref().map(Arc::from),
            kind: Kind::Transfer(Transfer::on_device(op, 0)),
            enabled: true,
        });
        let edges = (1..file.ops.len() as u32).map(|to| Edge::new(NodeId(to - 1), NodeId(to)));
        Self {
            nodes: nodes.collect(),
            edges: edges.collect(),
        }
    }
}
