//! Writing a graph of fills and copies as a plan file.

use std::collections::HashSet;

use serde_json::Value;

use super::{Buffer, Refusal};
use crate::graph::Kind;
use crate::{Op, Plan, Region, Source, describe, order};

/// The text of a plan file that leaves `buffers` as running `plan` does.
///
/// Each buffer's `address` is where the plan's nodes find it, in any order. Nodes are written in an
/// order that their edges allow, batches and child graphs entry by entry. Empty and disabled nodes
/// are left out, and any other kind is refused.
pub fn write(plan: &Plan, buffers: &[Buffer]) -> Result<String, Refusal> {
    let refuse = |problem| Refusal(vec![problem]);
    let mut names = HashSet::new();
    let mut entries = Vec::new();
    for Buffer {
        name, bytes, from, ..
    } in buffers
    {
        if !names.insert(name) {
            let help = "give each buffer a name of its own";
            return Err(refuse(format!(
                "two buffers are called {name:?}\nhelp: {help}"
            )));
        }
        let from = from
            .iter()
            .map(|from| field("from", &from.to_string_lossy()));
        let from: String = from.map(|from| format!(", {from}")).collect();
        entries.push(format!(
            r#"{}: {{"bytes": {bytes}{from}}}"#,
            Value::from(&**name)
        ));
    }
    let mut writer = Writer {
        buffers: buffers.iter().collect(),
        nodes: Vec::new(),
    };
    writer.buffers.sort_by_key(|buffer| buffer.address);
    writer.plan(plan).map_err(refuse)?;
    let [buffers, nodes] = [entries, writer.nodes].map(|items| match items.is_empty() {
        true => String::new(),
        false => format!("\n    {}\n  ", items.join(",\n    ")),
    });
    Ok(format!(
        "{{\n  \"version\": 1,\n  \"buffers\": {{{buffers}}},\n  \"nodes\": [{nodes}]\n}}\n"
    ))
}

fn field(key: &str, text: &str) -> String {
    format!(r#""{key}": {}"#, Value::from(text))
}

struct Writer<'a> {
    /// By address.
    buffers: Vec<&'a Buffer>,
    nodes: Vec<String>,
}

impl Writer<'_> {
    fn plan(&mut self, plan: &Plan) -> Result<(), String> {
        for id in order::topological(plan).map_err(|cycle| cycle.to_string())? {
            let node = &plan[id];
            let name = node.name.as_deref();
            match &node.kind {
                _ if !node.enabled => Ok(()),
                Kind::Transfer(_) | Kind::Batch(_) | Kind::Empty => {
                    (node.kind.ops().iter()).try_for_each(|op| self.op(name, op))
                }
                Kind::Child(body) => self.plan(body),
                other => Err(format!(
                    "a plan file cannot hold this {}\nhelp: it holds fills and copies of one or two dimensions; write the graph as DOT instead",
                    describe::noun(other.name())
                )),
            }
            .map_err(|problem| format!("{}: {problem}", plan.label(id)))?;
        }
        Ok(())
    }

    fn op(&mut self, name: Option<&str>, op: &Op) -> Result<(), String> {
        let dst = op.dst();
        let (buffer, offset) = self.locate(dst)?;
        let mut fields = vec![field("dst", buffer)];
        let mut numbers = Vec::new();
        let kind = match op.source() {
            Source::Value {
                element_size: 8,
                value,
            } => {
                return halves(op, value)
                    .iter()
                    .try_for_each(|op| self.op(name, op));
            }
            Source::Value {
                value,
                element_size,
            } => {
                let size = u64::from(element_size);
                if offset % size != 0 {
                    return Err(format!(
                        "the fill starts {offset} bytes into buffer {buffer:?}, which is no multiple of its element size, {size}\nhelp: start the buffer at an aligned address"
                    ));
                }
                numbers.extend([
                    ("offset", offset, 0),
                    ("pitch", dst.pitch(), dst.row()),
                    ("value", value, 0),
                    ("element_size", size, 1),
                    ("width", dst.row() / size, 0),
                ]);
                "memset"
            }
            Source::Memory(src) => {
                let (src_buffer, src_offset) = self.locate(src)?;
                fields.push(field("src", src_buffer));
                numbers.extend([
                    ("dst_offset", offset, 0),
                    ("dst_pitch", dst.pitch(), dst.row()),
                    ("src_offset", src_offset, 0),
                    ("src_pitch", src.pitch(), dst.row()),
                    ("width", dst.row(), 0),
                ]);
                "memcpy"
            }
        };
        numbers.push(("height", dst.rows(), 1));
        numbers.retain(|(_, number, default)| number != default);
        fields.extend((numbers.iter()).map(|(key, number, _)| format!(r#""{key}": {number}"#)));
        let name = name.map_or(String::new(), |name| field("name", name) + ", ");
        let fields = fields.join(", ");
        self.nodes
            .push(format!(r#"{{{name}"{kind}": {{{fields}}}}}"#));
        Ok(())
    }

    /// The name of the buffer that holds `region`, and the offset into it.
    fn locate(&self, region: Region) -> Result<(&str, u64), String> {
        let (start, end) = (region.start(), region.end());
        let after = self
            .buffers
            .partition_point(|buffer| buffer.address <= start);
        match self.buffers[..after].last() {
            Some(buffer) if end - buffer.address <= buffer.bytes => {
                Ok((&buffer.name, start - buffer.address))
            }
            _ => Err(format!(
                "no one buffer holds the bytes from {start:#x} to {end:#x}\nhelp: a plan file names all the memory that it touches"
            )),
        }
    }
}

/// A fill of 8-byte elements as fills of 4-byte ones, which are the widest that a file has.
fn halves(op: &Op, value: u64) -> Vec<Op> {
    let [low, high] = [value & 0xffff_ffff, value >> 32];
    let dst = op.flattened().dst();
    if low == high {
        return Vec::from_iter(Op::fill(dst, low, 4));
    }
    // Each half of each row, or of each column if there are fewer, is a fill one element wide.
    let mut axes = [(dst.rows(), dst.pitch()), (dst.row() / 8, 8)];
    axes.sort_unstable();
    let [(lines, apart), (height, pitch)] = axes;
    let starts = (0..lines).map(|line| dst.start() + line * apart);
    starts
        .flat_map(|start| [(start, low), (start + 4, high)])
        .map(|(start, half)| Op::fill(Region::new(start, 4, height, pitch)?, half, 4))
        .collect::<Option<_>>()
        .expect("each half lies within the fill")
}
