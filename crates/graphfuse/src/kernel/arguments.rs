//! Arguments without their types, checked so that they can be lent as slices.

use std::sync::Arc;

use super::check::CheckedArgs;
use super::given::{Packed, Reader, Span};
use super::param::{Signature, count_buffers, each_buffer};
use crate::memory::Use;

/// No span that is written shares a byte with another.
///
/// One allocation holds the number of spans, the spans, and then the [bytes](Self::bytes).
#[derive(Clone)]
pub(crate) struct Arguments(Box<[u64]>);

/// Where the bytes of [`Arguments`] start, after this many spans.
const fn words_before_bytes(spans: usize) -> usize {
    1 + spans * (size_of::<Packed>() / size_of::<u64>())
}

impl Arguments {
    #[inline(always)]
    pub fn new<S: Signature>(CheckedArgs(args): CheckedArgs<'_, '_, S>) -> Self {
        let buffers = count_buffers::<S>(args);
        let words = words_before_bytes(buffers) + S::BYTES.div_ceil(size_of::<u64>());
        let mut this = Self(vec![buffers as u64; words].into());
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

    /// Undoes a [`pack`](Self::pack), given the [`bytes`](Self::bytes) before it.
    pub fn restore(&mut self, bytes: &[u8]) {
        let start = words_before_bytes(self.packed().len());
        bytemuck::cast_slice_mut(&mut self.0[start..]).copy_from_slice(bytes);
    }

    /// Whether the buffers among `args` are these, which have its signature and these `uses`.
    #[inline(always)]
    pub fn has_buffers_of<S: Signature>(&self, uses: &[Use], args: &S::Args<'_>) -> bool {
        let buffers = count_buffers::<S>(args);
        if self.0[0] != buffers as u64 {
            return false;
        }
        let (spans, mut same) = (
            self.0[1..words_before_bytes(buffers)].as_chunks::<5>().0,
            true,
        );
        each_buffer::<S>(
            args,
            #[inline(always)]
            |index, lent, span| {
                same = same
                    && Span::unpack(&spans[index]) == span
                    && Arc::ptr_eq(&uses[index].allocation, &lent.window.allocation);
            },
        );
        same
    }

    /// Takes the values of `args`, which must have this signature and these buffers.
    #[inline(always)]
    pub fn pack<S: Signature>(&mut self, args: &S::Args<'_>) {
        let words = &mut self.0[words_before_bytes(count_buffers::<S>(args))..];
        let mut rest = &mut bytemuck::cast_slice_mut(words)[..S::BYTES];
        S::each(
            args,
            #[inline(always)]
            |_, given| {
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
