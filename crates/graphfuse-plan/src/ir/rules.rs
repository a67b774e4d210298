//! What makes a fill or a copy valid, and the words for each way that it is not.
//!
//! These are the driver's rules and two more: the driver accepts an extent that overflows 64 bits
//! and a value wider than its element, and then writes bytes that nobody asked for.

use std::fmt;

use crate::op::largest_value;
use crate::region::span;
use crate::{Op, Region};

/// A rule that a fill or a copy can break.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rule {
    /// An element is 1, 2 or 4 bytes.
    ElementSize,
    /// Width and height are at least 1.
    Empty,
    /// A fill's address and pitch are multiples of its element size.
    Alignment,
    /// A pitch is at least a row.
    Pitch,
    /// A fill's value fits its element.
    Value,
    /// The last byte's address fits 64 bits.
    Overflow,
    /// Every byte lies in one live allocation.
    Bounds,
    /// A destination may be written.
    ReadOnly,
    /// A copy's two sides share no byte.
    Overlap,
    /// A copy's two sides have the same shape.
    Shape,
}

/// One broken rule: the field, what is wrong with it, and how to mend it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// The rule that was broken.
    pub rule: Rule,
    /// The field to look at, as the descriptor or the plan file spells it.
    pub field: &'static str,
    /// What is wrong, with the numbers.
    pub problem: String,
    /// How to mend it.
    pub help: String,
}

impl Violation {
    #[doc(hidden)]
    #[cold]
    pub fn new(
        rule: Rule,
        field: &'static str,
        problem: impl fmt::Display,
        help: impl fmt::Display,
    ) -> Self {
        Self {
            rule,
            field,
            problem: format!("{field} {problem}"),
            help: help.to_string(),
        }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\nhelp: {}", self.problem, self.help)
    }
}

impl std::error::Error for Violation {}

/// A fill as it was given: the fields of `CUDA_MEMSET_NODE_PARAMS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Fill {
    pub dst: u64,
    pub pitch: u64,
    pub value: u64,
    pub element_size: u64,
    pub width: u64,
    pub height: u64,
}

/// A copy as it was given. Its width counts bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Copy {
    pub dst: u64,
    pub dst_pitch: u64,
    pub src: u64,
    pub src_pitch: u64,
    pub width: u64,
    pub height: u64,
}

impl Fill {
    /// Checks all but the bounds, and gives every rule that is broken.
    ///
    /// `dst_field` is what the input calls the destination's address.
    #[inline(always)]
    pub fn check(&self, dst_field: &'static str) -> Result<Op, Vec<Violation>> {
        let op = || {
            let size = matches!(self.element_size, 1 | 2 | 4).then_some(self.element_size)?;
            let dst = Region::new(
                self.dst,
                self.width.checked_mul(size)?,
                self.height,
                self.pitch,
            )?;
            Op::fill(dst, self.value, size as u8)
        };
        op().ok_or_else(|| self.explain(dst_field))
    }

    /// The bytes from the first written to the last, if that has a meaning.
    pub fn span(&self) -> Option<u64> {
        span(
            self.width.checked_mul(self.element_size)?,
            self.height,
            self.pitch,
        )
    }

    #[cold]
    fn explain(self, dst_field: &'static str) -> Vec<Violation> {
        let Self {
            dst,
            pitch,
            value,
            element_size: size,
            width,
            height,
        } = self;
        let mut broken = empty(width, height);
        if !matches!(size, 1 | 2 | 4) {
            let help = match size {
                8 | 16 | 32 => {
                    "it counts bytes, not bits; fill a wider type as several 4-byte elements"
                }
                _ => "set it to the size in bytes of the value to repeat",
            };
            let problem = format_args!("is {size}, but must be 1, 2 or 4");
            broken.push(Violation::new(
                Rule::ElementSize,
                "element_size",
                problem,
                help,
            ));
            return broken;
        }
        if value > largest_value(size) {
            let largest = largest_value(size);
            broken.push(Violation::new(
                Rule::Value,
                "value",
                format_args!(
                    "is {value:#x}, but an element of size {size} holds at most {largest:#x}"
                ),
                format_args!(
                    "use a larger element size, or {:#x} for the low bytes",
                    value & largest
                ),
            ));
        }
        if dst % size != 0 {
            broken.push(Violation::new(
                Rule::Alignment,
                dst_field,
                format_args!(
                    "is {}, which is not a multiple of the element size, {size}",
                    Address(dst)
                ),
                format_args!(
                    "it counts bytes: start at {}, or fill smaller elements",
                    Address(dst - dst % size)
                ),
            ));
        }
        let row = u128::from(width) * u128::from(size);
        if height > 1 && u128::from(pitch) < row {
            let help = match pitch.checked_mul(size).filter(|_| pitch >= width) {
                Some(bytes) => format!("pitch counts bytes, not elements; did you mean {bytes}?"),
                None => format!(
                    "pitch is the bytes from one row's start to the next: use {row} or more"
                ),
            };
            let problem = format_args!(
                "is {pitch} bytes, but a row is {row} (width {width} × element size {size})"
            );
            broken.push(Violation::new(Rule::Pitch, "pitch", problem, help));
        } else if height > 1 && pitch % size != 0 {
            broken.push(Violation::new(
                Rule::Alignment,
                "pitch",
                format_args!(
                    "is {pitch} bytes, which is not a multiple of the element size, {size}"
                ),
                format_args!(
                    "use a pitch such as {}, or fill smaller elements",
                    pitch - pitch % size
                ),
            ));
        }
        broken.extend(overflow(dst_field, dst, row, height, pitch));
        broken
    }
}

impl Copy {
    /// Checks all but the bounds and the overlap, and gives every rule that is broken.
    ///
    /// `fields` are what the input calls the destination's and the source's address.
    #[inline(always)]
    pub fn check(&self, fields: [&'static str; 2]) -> Result<Op, Vec<Violation>> {
        let side = |start, pitch| Region::new(start, self.width, self.height, pitch);
        let op = || {
            Op::copy(
                side(self.dst, self.dst_pitch)?,
                side(self.src, self.src_pitch)?,
            )
        };
        op().ok_or_else(|| self.explain(fields))
    }

    /// The bytes from the first to the last of the destination and of the source.
    pub fn spans(&self) -> [Option<u64>; 2] {
        [self.dst_pitch, self.src_pitch].map(|pitch| span(self.width, self.height, pitch))
    }

    #[cold]
    fn explain(self, [dst_field, src_field]: [&'static str; 2]) -> Vec<Violation> {
        let Self { width, height, .. } = self;
        let mut broken = empty(width, height);
        for (field, start, pitch_field, pitch) in [
            (dst_field, self.dst, "dst_pitch", self.dst_pitch),
            (src_field, self.src, "src_pitch", self.src_pitch),
        ] {
            if height > 1 && pitch < width {
                broken.push(Violation::new(
                    Rule::Pitch,
                    pitch_field,
                    format_args!("is {pitch} bytes, but a row is {width}"),
                    format_args!(
                        "pitch is the bytes from one row's start to the next: use {width} or more"
                    ),
                ));
            }
            broken.extend(overflow(field, start, width.into(), height, pitch));
        }
        broken.dedup();
        broken
    }
}

fn empty(width: u64, height: u64) -> Vec<Violation> {
    [
        ("width", width, "leave out an entry that has nothing to do"),
        ("height", height, "use 1 for a single row"),
    ]
    .into_iter()
    .filter(|&(_, count, _)| count == 0)
    .map(|(field, _, help)| {
        Violation::new(Rule::Empty, field, "is 0, but must be at least 1", help)
    })
    .collect()
}

fn overflow(
    start_field: &'static str,
    start: u64,
    row: u128,
    height: u64,
    pitch: u64,
) -> Option<Violation> {
    let above = u128::from(height.saturating_sub(1)) * u128::from(pitch);
    if above.saturating_add(row).saturating_add(start.into()) <= u64::MAX.into() {
        return None;
    }
    let (field, problem) = if above >= row.max(start.into()) {
        ("height", format!("{height} × a pitch of {pitch}"))
    } else if row >= start.into() {
        ("width", format!("of {row} bytes"))
    } else {
        (start_field, Address(start).to_string())
    };
    Some(Violation::new(
        Rule::Overflow,
        field,
        format_args!("{problem} puts the last byte past the end of a 64-bit address"),
        "look for a negative number that was cast to an unsigned one",
    ))
}

/// Checks that `span` bytes from `offset` lie within the `size` bytes of `container`.
pub fn check_bounds(
    field: &'static str,
    offset: u64,
    span: u64,
    size: u64,
    container: impl fmt::Display,
) -> Result<(), Violation> {
    let end = u128::from(offset) + u128::from(span);
    if end <= size.into() {
        return Ok(());
    }
    let help = match size.checked_sub(offset) {
        Some(room @ 1..) => format!(
            "there is room for {room} bytes from there: lower the width, the height or the start"
        ),
        _ => format!("start below byte {size}, or make the memory larger"),
    };
    let problem =
        format_args!("puts bytes {offset}..{end} out of bounds: {container} has {size} bytes");
    Err(Violation::new(Rule::Bounds, field, problem, help))
}

/// Checks that a copy does not write a byte that it reads.
#[inline(always)]
pub fn check_apart(op: &Op) -> Result<(), Violation> {
    match op.src() {
        Some(src) if src.overlaps(&op.dst()) => Err(Violation::new(
            Rule::Overlap,
            "dst",
            format_args!(
                "overlaps src (they start {} bytes apart), but a copy may not write a byte that it reads",
                src.start().abs_diff(op.dst().start())
            ),
            "copy through a second buffer, in two steps",
        )),
        _ => Ok(()),
    }
}

/// Shows offsets in decimal, as people type them, and addresses in hexadecimal.
struct Address(u64);

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 >> 40 == 0 {
            write!(f, "{}", self.0)
        } else {
            write!(f, "{:#x}", self.0)
        }
    }
}
