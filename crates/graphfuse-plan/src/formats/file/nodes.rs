//! Applying the rules to a plan file's nodes.

use std::collections::HashMap;

use super::Buffer;
use super::syntax::{Count, Memcpy, Memset, Node, Object};
use crate::rules::{self, Rule, Violation};
use crate::{Op, Region, Source};

pub struct Checker<'a> {
    buffers: &'a [Buffer],
    by_name: HashMap<&'a str, &'a Buffer>,
}

impl<'a> Checker<'a> {
    pub fn new(buffers: &'a [Buffer]) -> Self {
        Self {
            buffers,
            by_name: buffers
                .iter()
                .map(|buffer| (&*buffer.name, buffer))
                .collect(),
        }
    }

    /// The node's work, or every rule that it breaks.
    pub fn check(&self, node: &Node) -> Result<Op, Vec<String>> {
        let mut broken = Vec::new();
        let op = match (&node.memset, &node.memcpy) {
            (Some(Object(fill)), None) => self.fill(fill, &mut broken),
            (None, Some(Object(copy))) => self.copy(copy, &mut broken),
            (both, _) => {
                let found = if both.is_some() {
                    "both \"memset\" and"
                } else {
                    "neither \"memset\" nor"
                };
                return Err(vec![format!(
                    "has {found} \"memcpy\"\nhelp: give each node exactly one of them"
                )]);
            }
        };
        op.filter(|_| broken.is_empty())
            .ok_or_else(|| broken.iter().map(ToString::to_string).collect())
    }

    fn fill(&self, node: &Memset, broken: &mut Vec<Violation>) -> Option<Op> {
        let fill = rules::Fill {
            dst: node.offset.0,
            pitch: node
                .pitch
                .map_or(node.width.0.saturating_mul(node.element_size.0), |pitch| {
                    pitch.0
                }),
            value: node.value,
            element_size: node.element_size.0,
            width: node.width.0,
            height: node.height.0,
        };
        let op = fill
            .check("offset")
            .map_err(|found| broken.extend(found))
            .ok();
        let base = self.base(
            ["dst", "offset"],
            &node.dst,
            node.offset,
            fill.span(),
            broken,
        )?;
        op?.moved(|offset| base.saturating_add(offset))
    }

    fn copy(&self, node: &Memcpy, broken: &mut Vec<Violation>) -> Option<Op> {
        let copy = rules::Copy {
            dst: node.dst_offset.0,
            dst_pitch: node.dst_pitch.unwrap_or(node.width).0,
            src: node.src_offset.0,
            src_pitch: node.src_pitch.unwrap_or(node.width).0,
            width: node.width.0,
            height: node.height.0,
        };
        let op = copy
            .check(["dst_offset", "src_offset"])
            .map_err(|found| broken.extend(found))
            .ok();
        if node.dst == node.src {
            broken.extend(op.and_then(|op| rules::check_apart(&op).err()));
        }
        let [dst_span, src_span] = copy.spans();
        let dst_base = self.base(
            ["dst", "dst_offset"],
            &node.dst,
            node.dst_offset,
            dst_span,
            broken,
        );
        let src_base = self.base(
            ["src", "src_offset"],
            &node.src,
            node.src_offset,
            src_span,
            broken,
        );
        let at = |base: u64, side: Region| {
            Region::new(
                base.checked_add(side.start())?,
                side.row(),
                side.rows(),
                side.pitch(),
            )
        };
        let Source::Memory(src) = op?.source() else {
            return None;
        };
        Op::copy(at(dst_base?, op?.dst())?, at(src_base?, src)?)
    }

    /// The address of the buffer called `name`, after checking that the bytes lie in it.
    fn base(
        &self,
        [name_field, offset_field]: [&'static str; 2],
        name: &str,
        Count(offset): Count,
        span: Option<u64>,
        broken: &mut Vec<Violation>,
    ) -> Option<u64> {
        const LISTED: usize = 8;
        let Some(buffer) = self.by_name.get(name) else {
            let mut names: Vec<_> = self
                .buffers
                .iter()
                .take(LISTED)
                .map(|b| format!("{:.80}", format!("{:?}", b.name)))
                .collect();
            names.extend((self.buffers.len() > LISTED).then(|| "…".into()));
            broken.push(Violation::new(
                Rule::Bounds,
                name_field,
                format_args!("is {name:?}, but no buffer has that name"),
                format_args!("add it to \"buffers\", which has [{}]", names.join(", ")),
            ));
            return None;
        };
        let container = format_args!("buffer {name:?}");
        broken.extend(span.and_then(|span| {
            rules::check_bounds(offset_field, offset, span, buffer.bytes, container).err()
        }));
        Some(buffer.address)
    }
}
