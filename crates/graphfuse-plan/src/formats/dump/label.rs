//! What a node's label says that it does.
//!
//! A label is a record if the flags asked for that kind's parameters, and otherwise a few lines:
//! the node's number, then its kind or its kernel's name.

use std::sync::Arc;

use super::record::{Field, Record};
use super::syntax::{NodeText, quote, unbroken};
use super::transfer;
use crate::graph::{Condition, Conditional, Kernel, Kind, Opaque};
use crate::rules::Violation;
use crate::{Plan, Region, lift};

/// A node whose bodies are still to be read.
pub(super) struct Described {
    /// With an empty plan in the place of each body.
    pub kind: Kind,
    /// The `N` of each body's `graph_N`.
    pub bodies: Vec<String>,
    pub broken: Vec<Violation>,
    /// Whether this is a fill or copy that was written without its parameters.
    pub lacks_addresses: bool,
    /// Whether this is an opaque copy out of host memory.
    pub opaque_from_host: bool,
}

pub(super) fn describe(node: &NodeText<'_>) -> Result<Described, String> {
    let label = unbroken(node.label);
    let mut described = Described {
        kind: Kind::Empty,
        bodies: Vec::new(),
        broken: Vec::new(),
        lacks_addresses: false,
        opaque_from_host: false,
    };
    described.kind = match label.trim_start().starts_with('{') {
        true => described.read_record(&Record::new(&label))?,
        false => described.read_lines(&label, node.shape)?,
    };
    Ok(described)
}

impl Described {
    fn read_record(&mut self, record: &Record<'_>) -> Result<Kind, String> {
        if !record.cells().any(|cell| cell == "ID") {
            return Err("its label has no ID field".into());
        }
        Ok(match record.cells().next().unwrap_or_default() {
            "KERNEL" => {
                let call = record.rows("ID").find_map(|row| row.get(1).copied());
                let mut kernel = kernel(Field("the kernel's name", call).text()?)?;
                let attribute = |name| record.pair(name, 0).1.and_then(|text| text.parse().ok());
                kernel.attributes.priority = attribute("priority").unwrap_or(0);
                kernel.attributes.cooperative = attribute("cooperative").unwrap_or(0) != 0;
                Kind::Kernel(Arc::new(kernel))
            }
            "MEMSET" => transfer::fill(record, &mut self.broken)?,
            "MEMCPY" => {
                let kind = transfer::copy(record, &mut self.broken)?;
                self.opaque_from_host =
                    matches!(kind, Kind::OpaqueCopy(_)) && transfer::reads_host(record);
                kind
            }
            "MEM_ALLOC" => {
                let field = |name| record.column("bytesize", name, 0).number();
                Kind::Alloc(Region::linear(field("dptr")?, field("bytesize")?))
            }
            "MEM_FREE" => lift::free(record.column("dptr", "dptr", 0).number().ok()),
            "CONDITIONAL" => {
                let condition = match record.pair("Conditional Type", 0).text()? {
                    "IF" => Condition::If,
                    "WHILE" => Condition::While,
                    "SWITCH" => Condition::Switch,
                    other => return Err(format!("{} is no known condition", quote(other))),
                };
                self.bodies = record.cells().filter_map(graph_number).collect();
                let bodies = vec![Plan::default(); self.bodies.len()];
                Kind::Conditional(Conditional {
                    condition,
                    value: None,
                    bodies,
                })
            }
            word => plain_kind(word)?,
        })
    }

    fn read_lines(&mut self, label: &str, shape: &str) -> Result<Kind, String> {
        let lines = label.split(['\n', '\r']).map(str::trim);
        let mut lines = lines.filter(|line| !line.is_empty());
        let numbered = |line: &&str| line.starts_with(|c: char| c.is_ascii_digit());
        let Some(word) = lines.next().filter(numbered).and(lines.next()) else {
            return Err("its label does not give a number and then a kind".into());
        };
        // A kernel may be called `MEMSET` or `graph_2`, so the shape decides first.
        if shape == "octagon" {
            let launch = lines.find(|line| line.starts_with(LAUNCH));
            let call = [word, launch.unwrap_or_default()].concat();
            return Ok(Kind::Kernel(Arc::new(kernel(&call)?)));
        }
        if let Some(number) = graph_number(word) {
            self.bodies.push(number);
            return Ok(Kind::Child(Box::default()));
        }
        let opaque = match word {
            "MEMSET" => Kind::OpaqueFill,
            "MEMCPY" => Kind::OpaqueCopy,
            _ => return plain_kind(word),
        };
        self.lacks_addresses = true;
        // `(value,bytes)` or `(direction,bytes)`.
        let size = lines.find_map(|line| line.strip_suffix(')')?.rsplit_once(','));
        self.opaque_from_host = size.is_some_and(|(direction, _)| direction.starts_with("(Hto"));
        let bytes = size.map(|(_, bytes)| Field("the size", Some(bytes.trim())).number());
        Ok(opaque(Arc::new(Opaque {
            bytes: bytes.transpose()?,
            ..Opaque::default()
        })))
    }
}

/// A kind whose parameters a plan does not hold.
fn plain_kind(word: &str) -> Result<Kind, String> {
    let in_keyword = |c: char| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_';
    Ok(match word {
        "EMPTY" => Kind::Empty,
        "HOST" => Kind::Host(None),
        "EVENT_RECORD" => Kind::EventRecord,
        "EVENT_WAIT" => Kind::EventWait,
        "EXT_SEMAS_SIGNAL" => Kind::SemaphoreSignal,
        "EXT_SEMAS_WAIT" => Kind::SemaphoreWait,
        "BATCH_MEM_OP" => Kind::MemOps,
        "MEM_ALLOC" => Kind::Alloc(None),
        "MEM_FREE" => Kind::Free(None),
        _ if word.chars().all(in_keyword) => Kind::Other(word.into()),
        _ => return Err(format!("{} is not a kind of node", quote(word))),
    })
}

fn graph_number(word: &str) -> Option<String> {
    word.strip_prefix("graph_").map(str::to_owned)
}

const LAUNCH: &str = r"\<\<\<";

/// Reads `name`, or `name<<<{4,2,3},128,0>>>` with its escapes.
fn kernel(call: &str) -> Result<Kernel, String> {
    let (name, launch) = call.rsplit_once(LAUNCH).unwrap_or((call, ""));
    let mut kernel = Kernel {
        name: name.trim().replace('\\', "").into(),
        ..Kernel::default()
    };
    if launch.is_empty() {
        return Ok(kernel);
    }
    let launch = launch.replace(['\\', '>', ' '], "");
    let mut read = || {
        let (grid, rest) = dimensions(&launch)?;
        let (block, shared) = dimensions(rest)?;
        (kernel.grid, kernel.block) = (grid, block);
        kernel.shared_bytes = shared.parse().ok()?;
        Some(())
    };
    read().ok_or_else(|| format!("{} is not a grid, a block and a size", quote(&launch)))?;
    Ok(kernel)
}

/// Takes `8,` or `{4,2},` off the front.
fn dimensions(text: &str) -> Option<([u32; 3], &str)> {
    let (numbers, rest) = match text.strip_prefix('{') {
        Some(text) => text.split_once("},")?,
        None => text.split_once(',')?,
    };
    let mut sizes = [1; 3];
    for (axis, number) in numbers.split(',').enumerate() {
        *sizes.get_mut(axis)? = number.parse().ok()?;
    }
    Some((sizes, rest))
}
