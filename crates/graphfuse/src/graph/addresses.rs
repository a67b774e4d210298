//! The addresses of memory that a graph allocates each time it runs.
//!
//! The real one is known only to an instance, and differs in the next one. So its buffers have made-up
//! addresses, which hold the allocation's number and which a back end relocates.

use std::borrow::Cow;

use graphfuse_plan::Op;
use graphfuse_plan::graph::Conditional;

use crate::kernel::Arguments;

/// Above every real address.
const FIRST: u64 = 1 << 62;
pub(super) const OFFSET_BITS: u32 = 42;
pub(super) const MOST_ALLOCATIONS: usize = 1 << 19;

/// Where the allocation with this number starts.
pub(super) fn made_up(number: usize) -> u64 {
    FIRST + ((number as u64) << OFFSET_BITS)
}

/// Which of its graph's allocations a made-up address lies in.
pub(super) fn number(address: u64) -> usize {
    ((address - FIRST) >> OFFSET_BITS) as usize
}

/// Each allocation's real address, by its number.
#[derive(Default)]
pub(super) struct Addresses(Vec<u64>);

impl Addresses {
    pub fn set(&mut self, made_up: u64, real: u64) {
        let number = number(made_up);
        self.0.resize(self.0.len().max(number + 1), 0);
        self.0[number] = real;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn real(&self, address: u64) -> u64 {
        match address < FIRST {
            true => address,
            false => self.0[number(address)] + address % (1 << OFFSET_BITS),
        }
    }

    /// Where the value of a conditional that the builder made lies.
    pub fn value_of(&self, conditional: &Conditional) -> u64 {
        self.real(conditional.value.expect("it is one element").start())
    }

    #[inline]
    pub fn op(&self, op: &Op) -> Op {
        match self.is_empty() {
            true => *op,
            false => op.moved(|it| self.real(it)).expect("as aligned as before"),
        }
    }

    #[inline]
    pub fn ops<'a>(&self, ops: &'a [Op]) -> Cow<'a, [Op]> {
        match self.is_empty() {
            true => ops.into(),
            false => ops.iter().map(|op| self.op(op)).collect(),
        }
    }

    #[inline]
    pub fn arguments<'a>(&self, arguments: &'a Arguments) -> Cow<'a, Arguments> {
        match self.is_empty() {
            true => Cow::Borrowed(arguments),
            false => Cow::Owned(arguments.moved(|span| span.start = self.real(span.start))),
        }
    }
}
