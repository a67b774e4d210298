//! A fill or copy whose shape has passed the rules.

use serde::{Deserialize, Serialize};

use crate::Region;

/// Where the bytes of an [`Op`] come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// A little-endian value of 1, 2, 4 or 8 bytes, repeated.
    Value {
        /// The value, which fits its element.
        value: u64,
        /// The bytes in one element.
        element_size: u8,
    },
    /// Other memory, with as many rows of as many bytes as the destination.
    Memory(Region),
}

/// A fill or a copy.
///
/// A fill's address, row and pitch are multiples of its element size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "(Region, Source)", into = "(Region, Source)")]
pub struct Op {
    dst: Region,
    // Flat rather than a `Source`, because batches hold millions.
    src_or_value: u64,
    src_pitch: u64,
    /// Zero for a copy.
    element_size: u8,
}

impl TryFrom<(Region, Source)> for Op {
    type Error = &'static str;

    fn try_from((dst, source): (Region, Source)) -> Result<Self, Self::Error> {
        match source {
            Source::Value {
                value,
                element_size,
            } => Self::fill(dst, value, element_size),
            Source::Memory(src) => Self::copy(dst, src).filter(|_| !dst.overlaps(&src)),
        }
        .ok_or("a fill or copy breaks the rules")
    }
}

impl From<Op> for (Region, Source) {
    fn from(op: Op) -> Self {
        (op.dst, op.source())
    }
}

impl Op {
    /// `None` if the element size, the alignment or the value is one that the rules refuse.
    #[inline]
    pub fn fill(dst: Region, value: u64, element_size: u8) -> Option<Self> {
        let size = u64::from(element_size);
        let valid = matches!(size, 1 | 2 | 4 | 8)
            && (dst.start | dst.row | dst.pitch) & (size - 1) == 0
            && value <= largest_value(size);
        valid.then_some(Self {
            dst,
            src_or_value: value,
            src_pitch: 0,
            element_size,
        })
    }

    /// `None` if the two regions differ in shape. They may still overlap: see
    /// [`check_apart`](crate::rules::check_apart).
    #[inline]
    pub fn copy(dst: Region, src: Region) -> Option<Self> {
        ((dst.row, dst.rows) == (src.row, src.rows)).then_some(Self {
            dst,
            src_or_value: src.start,
            src_pitch: src.pitch,
            element_size: 0,
        })
    }

    /// The bytes written.
    #[inline]
    pub fn dst(&self) -> Region {
        self.dst
    }

    /// The bytes read, if this is a copy.
    #[inline]
    pub fn src(&self) -> Option<Region> {
        match self.source() {
            Source::Memory(src) => Some(src),
            Source::Value { .. } => None,
        }
    }

    /// Where the bytes come from.
    #[inline]
    pub fn source(&self) -> Source {
        match self.element_size {
            0 => Source::Memory(Region {
                start: self.src_or_value,
                pitch: self.src_pitch,
                ..self.dst
            }),
            element_size => Source::Value {
                value: self.src_or_value,
                element_size,
            },
        }
    }

    /// A fill's value repeated to eight bytes: the byte at address `a` becomes byte `a % 8` of it.
    #[inline]
    pub fn pattern(&self) -> Option<u64> {
        let repeat = match self.element_size {
            0 => return None,
            1 => 0x0101_0101_0101_0101,
            2 => 0x0001_0001_0001_0001,
            4 => 0x0000_0001_0000_0001,
            _ => 1,
        };
        Some(self.src_or_value * repeat)
    }

    /// Gives a fill another value, of which it keeps the low bytes that fit. A copy stays as it is.
    #[inline]
    pub fn set_value(&mut self, value: u64) {
        if self.element_size != 0 {
            self.src_or_value = value & largest_value(self.element_size.into());
        }
    }

    /// The same work as one long row, if no side has gaps.
    #[inline]
    pub fn flattened(self) -> Self {
        if !self.dst.is_contiguous() || self.src().is_some_and(|src| !src.is_contiguous()) {
            return self;
        }
        let dst = self.dst.flattened();
        Self {
            dst,
            src_pitch: if self.element_size == 0 { dst.row } else { 0 },
            ..self
        }
    }

    /// The bytes written and, for a copy, those read.
    pub fn sides(&self) -> impl Iterator<Item = Region> + use<> {
        std::iter::once(self.dst()).chain(self.src())
    }

    /// The same work with each side's first address sent through `place`.
    ///
    /// `None` if a new address breaks a fill's alignment or leaves the address space.
    pub fn moved(&self, place: impl Fn(u64) -> u64) -> Option<Self> {
        let moved = |region: Region| {
            Region::new(place(region.start), region.row, region.rows, region.pitch)
        };
        match self.source() {
            Source::Value {
                value,
                element_size,
            } => Self::fill(moved(self.dst)?, value, element_size),
            Source::Memory(src) => Self::copy(moved(self.dst)?, moved(src)?),
        }
    }

    /// Whether the order of the two matters: one writes a byte that the other reads or writes.
    pub fn conflicts(&self, other: &Self) -> bool {
        self.dst.overlaps(&other.dst)
            || other.src().is_some_and(|src| self.dst.overlaps(&src))
            || self.src().is_some_and(|src| other.dst.overlaps(&src))
    }
}

/// The largest value that an element of 1 to 8 bytes holds.
#[inline]
pub(crate) fn largest_value(element_size: u64) -> u64 {
    u64::MAX >> (64 - 8 * element_size)
}
