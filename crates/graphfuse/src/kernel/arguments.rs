//! Arguments without their types, checked so that they can be lent as slices.

use std::sync::Arc;

use graphfuse_plan::Region;
use graphfuse_plan::graph::Accesses;

use super::Signature;
use crate::memory::{Allocation, Window};
use crate::{Device, Error, Result};

/// One argument, as the caller passed it.
pub enum Given<'a> {
    /// A value's bytes.
    Value(&'a [u8]),
    /// A buffer.
    Memory(Lent<'a>),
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
    offset: usize,
}

impl Span {
    #[inline]
    fn new(lent: &Lent<'_>, offset: usize) -> Self {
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

    pub fn region(&self) -> Option<Region> {
        let [row, rows, pitch] = [self.row, self.rows, self.pitch].map(|size| size as u64);
        Region::new(self.start, row, rows, pitch)
    }
}

/// No span that is written shares a byte with another.
#[derive(Clone)]
pub(crate) struct Arguments {
    /// Every value and address, with no padding between them.
    pub bytes: Vec<u8>,
    pub spans: Vec<Span>,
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
    pub fn new<S: Signature>(
        device: &Device,
        args: &S::Args<'_>,
    ) -> Result<(Self, Vec<Arc<Allocation>>)> {
        let mut this = Self {
            bytes: Vec::with_capacity(S::SIZES.iter().sum()),
            spans: Vec::new(),
        };
        let (mut memory, mut index, mut outcome) = (Vec::new(), 0, Ok(()));
        S::each(args, |given| {
            match given {
                Given::Value(bytes) => this.bytes.extend(bytes),
                Given::Memory(lent) => {
                    let span = Span::new(&lent, this.bytes.len());
                    if outcome.is_ok() {
                        outcome = (check(device, &lent))
                            .and_then(|()| this.check_apart(&span, S::SIZES))
                            .map_err(|error| error.at(format_args!("argument {index}")));
                    }
                    this.bytes.extend(span.start.to_ne_bytes());
                    this.spans.push(span);
                    memory.push(lent.window.allocation.clone());
                }
            }
            index += 1;
        });
        outcome.map(|()| (this, memory))
    }

    fn check_apart(&self, new: &Span, sizes: &[usize]) -> Result<()> {
        let meets = |old: &&Span| {
            (old.writes || new.writes)
                && (old.region().zip(new.region())).is_some_and(|(old, new)| old.overlaps(&new))
        };
        let Some(old) = self.spans.iter().find(meets) else {
            return Ok(());
        };
        let index = (0..).find(|&index| sizes[..index].iter().sum::<usize>() == old.offset);
        Err(Error::invalid(
            format_args!(
                "it shares bytes with argument {}, and one of the two is written",
                index.unwrap_or(0)
            ),
            "pass buffers that lie apart; to work in place, take the buffer once, as InOut",
        ))
    }

    /// Packs `args` into `bytes`, and tells whether their buffers are the same as these.
    #[inline]
    pub fn repack<S: Signature>(
        &self,
        memory: &[Arc<Allocation>],
        args: &S::Args<'_>,
        bytes: &mut Vec<u8>,
    ) -> bool {
        let (mut ours, mut same) = (self.spans.iter().zip(memory), true);
        bytes.clear();
        S::each(args, |given| match given {
            Given::Value(value) => bytes.extend_from_slice(value),
            Given::Memory(lent) => {
                same &= ours.next().is_some_and(|(span, allocation)| {
                    *span == Span::new(&lent, bytes.len())
                        && Arc::ptr_eq(allocation, &lent.window.allocation)
                });
                bytes.extend_from_slice(&lent.window.start.to_ne_bytes());
            }
        });
        same
    }

    /// The same arguments, with each span changed by `change`.
    pub fn moved(&self, mut change: impl FnMut(&mut Span)) -> Self {
        let mut moved = self.clone();
        for span in &mut moved.spans {
            change(span);
            moved.bytes[span.offset..][..size_of::<u64>()]
                .copy_from_slice(&span.start.to_ne_bytes());
        }
        moved
    }

    pub fn accesses(&self) -> Accesses {
        let regions = |writes| {
            let spans = self.spans.iter().filter(|span| span.writes == writes);
            spans.filter_map(Span::region).collect()
        };
        Accesses {
            reads: regions(false),
            writes: regions(true),
        }
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader {
            bytes: &self.bytes,
            spans: self.spans.iter(),
        }
    }
}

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

impl Window {
    /// Whether work for `device` may read it or, if `writes`, write it.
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
