//! One argument without its type.

use graphfuse_plan::Region;

use crate::memory::Window;

/// One argument as the caller passed it, or one part of a list.
pub enum Given<'a> {
    /// A value's bytes.
    Value(&'a [u8]),
    /// A buffer.
    Memory(Lent<'a>),
    /// A list that does not fit its parameter.
    TooMany {
        /// Its buffers.
        len: usize,
        /// How many would fit.
        room: usize,
    },
}

impl<'a> Given<'a> {
    /// What the kernel receives: the value, or the buffer's address.
    #[inline]
    pub(crate) fn bytes(&self) -> &'a [u8] {
        match *self {
            Self::Value(bytes) => bytes,
            Self::Memory(Lent { window, .. }) => bytemuck::bytes_of(&window.start),
            Self::TooMany { .. } => &[],
        }
    }
}

/// A buffer, and what its parameter allows.
pub struct Lent<'a> {
    pub(super) window: &'a Window,
    pub(super) writes: bool,
    pub(super) gaps: bool,
}

/// Where a buffer argument lies. It may be empty.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: u64,
    pub row: usize,
    pub rows: usize,
    pub pitch: usize,
    pub writes: bool,
    /// Where its address lies in the arguments' bytes.
    pub(super) offset: u32,
}

/// A [`Span`] as it is stored.
pub(super) type Packed = [u64; 5];

impl Span {
    #[inline(always)]
    pub(super) fn new(lent: &Lent<'_>, offset: u32) -> Self {
        let window = lent.window;
        Self {
            start: window.start,
            row: window.row,
            rows: window.rows,
            pitch: window.pitch,
            writes: lent.writes,
            offset,
        }
    }

    #[inline(always)]
    pub(super) fn pack(self) -> Packed {
        let rest = u64::from(self.offset) << 1 | u64::from(self.writes);
        [
            self.start,
            self.row as u64,
            self.rows as u64,
            self.pitch as u64,
            rest,
        ]
    }

    #[inline(always)]
    pub(super) fn unpack(&[start, row, rows, pitch, rest]: &Packed) -> Self {
        Self {
            start,
            row: row as usize,
            rows: rows as usize,
            pitch: pitch as usize,
            writes: rest & 1 == 1,
            offset: (rest >> 1) as u32,
        }
    }

    pub fn bytes(&self) -> usize {
        self.row * self.rows
    }

    #[inline]
    pub fn region(&self) -> Option<Region> {
        let [row, rows, pitch] = [self.row, self.rows, self.pitch].map(|size| size as u64);
        Region::new(self.start, row, rows, pitch)
    }
}

/// Hands out arguments in order.
pub struct Reader<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) spans: std::slice::Iter<'a, Packed>,
}

impl<'a> Reader<'a> {
    pub(super) fn value(&mut self, size: usize) -> &'a [u8] {
        self.bytes.split_off(..size).expect("as many as were given")
    }

    /// Passes over the next pointer if it is null, which no buffer's address is.
    pub(super) fn skip_null(&mut self) -> bool {
        let rest = self.bytes.strip_prefix(&0u64.to_ne_bytes());
        rest.inspect(|rest| self.bytes = rest).is_some()
    }

    pub(super) fn span(&mut self) -> Span {
        self.value(size_of::<u64>());
        Span::unpack(self.spans.next().expect("as many as were given"))
    }
}
