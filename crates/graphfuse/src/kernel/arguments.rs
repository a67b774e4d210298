//! Arguments without their types, checked so that they can be lent as slices.

use std::sync::Arc;

use graphfuse_plan::Region;
use graphfuse_plan::graph::{Access, Accesses};

use super::{Checked, Signature};
use crate::graph::Memory;
use crate::memory::{Allocation, Window};

/// One argument, as the caller passed it.
pub enum Given<'a> {
    /// A value's bytes.
    Value(&'a [u8]),
    /// A buffer.
    Memory(Lent<'a>),
}

impl<'a> Given<'a> {
    /// What the kernel receives: the value, or the buffer's address.
    #[inline]
    pub(crate) fn bytes(&self) -> &'a [u8] {
        match *self {
            Self::Value(bytes) => bytes,
            Self::Memory(Lent { window, .. }) => bytemuck::bytes_of(&window.start),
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
    /// Where its address lies in [`Arguments::bytes`].
    offset: u32,
}

/// A [`Span`] as it is stored.
type Packed = [u64; 5];

impl Span {
    #[inline(always)]
    fn new(lent: &Lent<'_>, offset: u32) -> Self {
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
    fn pack(self) -> Packed {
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
    fn unpack(&[start, row, rows, pitch, rest]: &Packed) -> Self {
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

/// No span that is written shares a byte with another.
///
/// One allocation holds the number of spans, the spans, and then the [bytes](Self::bytes).
#[derive(Clone)]
pub(crate) struct Arguments(Box<[u64]>);

/// Where the bytes of [`Arguments`] start, after this many spans.
const fn words_before_bytes(spans: usize) -> usize {
    1 + spans * (size_of::<Packed>() / size_of::<u64>())
}

/// Hands out arguments in order.
pub struct Reader<'a> {
    bytes: &'a [u8],
    spans: std::slice::Iter<'a, Packed>,
}

impl<'a> Reader<'a> {
    pub(super) fn value(&mut self, size: usize) -> &'a [u8] {
        self.bytes.split_off(..size).expect("as many as were given")
    }

    pub(super) fn span(&mut self) -> Span {
        self.value(size_of::<u64>());
        Span::unpack(self.spans.next().expect("as many as were given"))
    }
}

/// Visits each buffer among `args`, with its index among the buffers and its span.
#[inline(always)]
pub(super) fn each_buffer<S: Signature>(
    args: &S::Args<'_>,
    mut visit: impl FnMut(usize, &Lent<'_>, Span),
) {
    let (mut index, mut offset) = (0, 0);
    S::each(
        args,
        #[inline(always)]
        |given| {
            if let Given::Memory(lent) = &given {
                visit(index, lent, Span::new(lent, offset));
                index += 1;
            }
            offset += given.bytes().len() as u32;
        },
    );
}

impl<S: Signature> Checked<'_, '_, S> {
    /// Adds what the buffers read and write to `accesses`.
    #[inline(always)]
    pub fn list(self, accesses: &mut Accesses) {
        for writes in [false, true] {
            each_buffer::<S>(
                self.0,
                #[inline(always)]
                |_, _, span| {
                    if span.writes == writes
                        && let Some(region) = span.region()
                    {
                        accesses.add(Access { region, writes });
                    }
                },
            );
        }
    }

    /// The allocation behind each buffer.
    #[inline(always)]
    pub fn memory(self) -> Memory {
        let mut memory = Memory::new();
        each_buffer::<S>(
            self.0,
            #[inline(always)]
            |_, lent, _| memory.push(lent.window.allocation.clone()),
        );
        memory
    }
}

impl Arguments {
    #[inline(always)]
    pub fn new<S: Signature>(Checked(args): Checked<'_, '_, S>) -> Self {
        let words = words_before_bytes(S::BUFFERS) + S::BYTES.div_ceil(size_of::<u64>());
        let mut this = Self(vec![S::BUFFERS as u64; words].into());
        let spans = this.0[1..].as_chunks_mut().0;
        each_buffer::<S>(
            args,
            #[inline(always)]
            |index, _, span| spans[index] = span.pack(),
        );
        this.pack::<S>(args);
        this
    }

    fn packed(&self) -> &[Packed] {
        &self.0[1..].as_chunks().0[..self.0[0] as usize]
    }

    pub fn spans(&self) -> impl Iterator<Item = Span> {
        self.packed().iter().map(Span::unpack)
    }

    /// Starts with every value and address, with no padding between them.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0[words_before_bytes(self.0[0] as usize)..])
    }

    /// Whether the buffers among `args` are these, which have its signature and the allocations `memory`.
    #[inline(always)]
    pub fn has_buffers_of<S: Signature>(
        &self,
        memory: &[Arc<Allocation>],
        args: &S::Args<'_>,
    ) -> bool {
        let (spans, mut same) = (
            self.0[1..words_before_bytes(S::BUFFERS)].as_chunks::<5>().0,
            true,
        );
        each_buffer::<S>(
            args,
            #[inline(always)]
            |index, lent, span| {
                let ours = Span::unpack(&spans[index]);
                same = same
                    && (ours.start, ours.row, ours.rows, ours.pitch)
                        == (span.start, span.row, span.rows, span.pitch)
                    && Arc::ptr_eq(&memory[index], &lent.window.allocation);
            },
        );
        same
    }

    /// Takes the values of `args`, which must have this signature and these buffers.
    #[inline(always)]
    pub fn pack<S: Signature>(&mut self, args: &S::Args<'_>) {
        let words = &mut self.0[words_before_bytes(S::BUFFERS)..];
        let mut rest = &mut bytemuck::cast_slice_mut(words)[..S::BYTES];
        S::each(
            args,
            #[inline(always)]
            |given| {
                let bytes = given.bytes();
                let place = rest.split_off_mut(..bytes.len());
                place.expect("the sizes add up").copy_from_slice(bytes);
            },
        );
    }

    /// The same arguments, with each span changed by `change`.
    pub fn moved(&self, mut change: impl FnMut(&mut Span)) -> Self {
        let mut moved = self.clone();
        let (spans, bytes) = moved
            .0
            .split_at_mut(words_before_bytes(self.packed().len()));
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(bytes);
        for packed in spans[1..].as_chunks_mut().0 {
            let mut span = Span::unpack(packed);
            change(&mut span);
            *packed = span.pack();
            bytes[span.offset as usize..][..size_of::<u64>()]
                .copy_from_slice(&span.start.to_ne_bytes());
        }
        moved
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader {
            bytes: self.bytes(),
            spans: self.packed().iter(),
        }
    }
}
