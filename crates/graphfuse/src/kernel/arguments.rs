//! Arguments without their types, checked so that they can be lent as slices.

use std::sync::Arc;

use graphfuse_plan::Region;
use graphfuse_plan::graph::Accesses;
use smallvec::SmallVec;

use super::Signature;
use crate::graph::Memory;
use crate::memory::{Allocation, Window};
use crate::{Device, Error, Result};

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

impl Span {
    #[inline]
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
#[derive(Clone, Default)]
pub(crate) struct Arguments {
    /// Every value and address, with no padding between them.
    pub bytes: SmallVec<[u8; 32]>,
    pub spans: SmallVec<[Span; 2]>,
}

/// Hands out arguments in order.
pub struct Reader<'a> {
    bytes: &'a [u8],
    spans: std::slice::Iter<'a, Span>,
}

impl<'a> Reader<'a> {
    pub(super) fn value(&mut self, size: usize) -> &'a [u8] {
        self.bytes.split_off(..size).expect("as many as were given")
    }

    pub(super) fn span(&mut self) -> Span {
        self.value(size_of::<u64>());
        *self.spans.next().expect("as many as were given")
    }
}

impl Arguments {
    /// Also gives the allocation behind each span.
    #[inline]
    pub fn new<S: Signature>(device: &Device, args: &S::Args<'_>) -> Result<(Self, Memory)> {
        let (mut this, mut memory) = (Self::default(), Memory::new());
        this.take::<S>(device, args, &mut memory)?;
        Ok((this, memory))
    }

    /// The same in place, for arguments that are still empty.
    #[inline]
    pub fn take<S: Signature>(
        &mut self,
        device: &Device,
        args: &S::Args<'_>,
        memory: &mut Memory,
    ) -> Result<()> {
        let (mut index, mut offset, mut outcome) = (0, 0, Ok(()));
        S::each(
            args,
            #[inline(always)]
            |given| {
                if let (Given::Memory(lent), Ok(())) = (given, &outcome) {
                    let span = Span::new(&lent, offset);
                    if let Err(error) = check(device, &lent)
                        .and_then(|()| check_apart(&self.spans, &span, S::SIZES))
                    {
                        outcome = Err(in_argument(error, index));
                    }
                    self.spans.push(span);
                    memory.push(lent.window.allocation.clone());
                }
                offset += S::SIZES[index] as u32;
                index += 1;
            },
        );
        outcome?;
        self.bytes = SmallVec::from_elem(0, S::SIZES.iter().sum());
        self.pack::<S>(args);
        Ok(())
    }

    /// Whether the buffers among `args` are these, whose allocations are `memory`.
    #[inline]
    pub fn has_buffers_of<S: Signature>(
        &self,
        memory: &[Arc<Allocation>],
        args: &S::Args<'_>,
    ) -> bool {
        let (mut ours, mut same) = (self.spans.iter().zip(memory), true);
        S::each(args, |given| {
            if let Given::Memory(lent) = given {
                same &= ours.next().is_some_and(|(span, allocation)| {
                    *span == Span::new(&lent, span.offset)
                        && Arc::ptr_eq(allocation, &lent.window.allocation)
                });
            }
        });
        same
    }

    /// Takes the values of `args`, which must have this signature and these buffers.
    #[inline(always)]
    pub fn pack<S: Signature>(&mut self, args: &S::Args<'_>) {
        let mut rest = &mut self.bytes[..S::SIZES.iter().sum()];
        S::each(args, |given| {
            let bytes = given.bytes();
            let place = rest.split_off_mut(..bytes.len());
            place.expect("the sizes add up").copy_from_slice(bytes);
        });
    }

    /// The same arguments, with each span changed by `change`.
    pub fn moved(&self, mut change: impl FnMut(&mut Span)) -> Self {
        let mut moved = self.clone();
        for span in &mut moved.spans {
            change(span);
            moved.bytes[span.offset as usize..][..size_of::<u64>()]
                .copy_from_slice(&span.start.to_ne_bytes());
        }
        moved
    }

    #[inline]
    pub fn accesses(&self) -> Accesses {
        let mut accesses = Accesses::default();
        for span in &self.spans {
            match span.region() {
                Some(region) if span.writes => accesses.writes.push(region),
                Some(region) => accesses.reads.push(region),
                None => {}
            }
        }
        accesses
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader {
            bytes: &self.bytes,
            spans: self.spans.iter(),
        }
    }
}

#[cold]
fn in_argument(error: Error, index: usize) -> Error {
    error.at(format_args!("argument {index}"))
}

#[inline]
fn check(device: &Device, lent: &Lent<'_>) -> Result<()> {
    lent.window.require_usable(device, lent.writes)?;
    if !lent.gaps && !lent.window.is_contiguous() {
        return Err(Error::invalid(
            format_args!(
                "its rows have {} bytes and lie {} apart, but the parameter takes no gaps",
                lent.window.row, lent.window.pitch
            ),
            "pass one row, or declare the parameter as In2d or InOut2d",
        ));
    }
    Ok(())
}

#[inline]
fn check_apart(earlier: &[Span], new: &Span, sizes: &[usize]) -> Result<()> {
    let meets = |old: &&Span| {
        (old.writes || new.writes)
            && (old.region().zip(new.region())).is_some_and(|(old, new)| old.overlaps(&new))
    };
    let Some(old) = earlier.iter().find(meets) else {
        return Ok(());
    };
    let index = (0..).find(|&index| sizes[..index].iter().sum::<usize>() == old.offset as usize);
    Err(Error::invalid(
        format_args!(
            "it shares bytes with argument {}, and one of the two is written",
            index.unwrap_or(0)
        ),
        "pass buffers that lie apart; to work in place, take the buffer once, as InOut",
    ))
}

impl Window {
    /// Whether work for `device` may read it or, if `writes`, write it.
    #[inline]
    pub(crate) fn require_usable(&self, device: &Device, writes: bool) -> Result<()> {
        if !std::ptr::eq(self.allocation.state, device.state) {
            return Err(Error::invalid(
                format_args!(
                    "it is memory of {}, but the work is for {device}",
                    self.allocation.state.device()
                ),
                format_args!("allocate it on {device}"),
            ));
        }
        if writes && !self.allocation.writable {
            return Err(Error::invalid(
                "it is read-only memory, but may be written",
                "pass other memory, or wrap this with Access::ReadWrite",
            ));
        }
        Ok(())
    }
}
