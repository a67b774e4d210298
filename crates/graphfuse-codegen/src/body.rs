//! The work of a generated kernel, as steps that each thread takes.

use crate::index::Index;
use crate::op::Op;
use crate::scalar::{DType, Scalar};

/// A value that a thread holds. Only a loop's running result is set more than once.
pub type Register = usize;

/// One piece of work, for `rows` times `width` threads. A launch runs one or several side by side.
#[derive(Clone, Debug, PartialEq)]
pub struct Body {
    /// The values of [`Row`](crate::Variable::Row).
    pub rows: u64,
    /// The values of [`Lane`](crate::Variable::Lane): a power of two, up to 512.
    pub width: u32,
    /// So many rows have their first lanes in neighbouring threads, then their second ones, and so on. A power of two.
    pub interleaved: u32,
    /// Each register's type.
    pub registers: Vec<DType>,
    /// In order. No two load one element, nor do two with one condition store one.
    pub steps: Vec<Step>,
}

/// One element in memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// Its address, divided by its size.
    pub element: Index,
    /// The address of the tensor that it is part of, which the kernel gets as an argument.
    pub tensor: u64,
    /// A register that is added to the element, this many times. It lies below the second number.
    pub lookup: Option<(Register, [u64; 2])>,
}

/// What a thread does next.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Gives a register its value.
    Let(Register, Value),
    /// Gives the first register the second's value, for the next turn.
    Set(Register, Register),
    /// Makes the first register this element of the [product](Product)'s inputs, where the second is true.
    Stage(Index, Register, Option<Register>),
    /// Writes the first register, where the second is true.
    Store(Access, Register, Option<Register>),
    /// Takes the steps once for each [`Turn`](crate::Variable::Turn). Loops do not nest, and no turn uses what
    /// another has stored.
    Repeat(u64, Vec<Step>),
}

/// What a register may be given.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    /// What memory holds.
    Load(Access),
    /// A number in the code.
    Literal(Scalar),
    /// A number in the kernel's arguments.
    Constant(Scalar),
    /// An index, as a 64-bit integer.
    Index(Index),
    /// Whether an index lies below the bound, and not below 0.
    Within(Index, u64),
    /// A conversion to the register's type.
    Cast(Register),
    /// An operation.
    Apply(Op, Vec<Register>),
    /// The second if the first is true, and else the third.
    Select([Register; 3]),
    /// The same bits, by a way that the compiler cannot follow. It ends one operator's formula, so that nothing
    /// is folded or contracted across two.
    Fence(Register),
    /// The register of another of the row's threads. It is not asked for in a loop.
    OfLane(Register, Lane),
    /// A body has at most one, after all its [`Stage`](Step::Stage)s.
    Product(Product),
}

/// A lane, by the bits of one's own: those are shifted up, only some are kept, and then some are flipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Lane {
    pub shift: u32,
    pub keep: u32,
    pub flip: u32,
}

/// One tile of a product of 16-bit floats, which tensor cores add in `float`, from the first term to the last.
/// The lanes get its elements, row by row.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    /// The first column's first weight, which is aligned to 16 bytes.
    pub weights: Access,
    /// From there to the next column's.
    pub pitch: u64,
    /// That of the inputs and of the weights.
    pub dtype: DType,
    /// The rows of inputs: up to 16.
    pub inputs: u64,
    /// A multiple of 8.
    pub columns: u64,
    /// The terms in each element: a multiple of 16.
    pub depth: u64,
}

impl Access {
    /// One with no lookup.
    pub fn new(element: Index, tensor: u64) -> Self {
        Self {
            element,
            tensor,
            lookup: None,
        }
    }
}

impl Product {
    /// The width of its body, and the threads in its block.
    pub const LANES: u32 = 256;

    /// The shared memory for its weights, its inputs and its sums.
    pub fn shared_bytes_for(inputs: u64, columns: u64, depth: u64) -> u64 {
        2 * (columns + inputs) * (depth + 8) + 4 * 16 * columns
    }
}

impl Body {
    /// Those that it needs. Some may have no row.
    pub fn threads(&self) -> u64 {
        self.rows.next_multiple_of(self.interleaved.into()) * u64::from(self.width)
    }

    /// The row and the lane of a thread.
    pub fn place_of(&self, thread: u64) -> [u64; 2] {
        let (width, rows) = (u64::from(self.width), u64::from(self.interleaved));
        let row = thread / (width * rows) * rows + thread % rows;
        [row.min(self.rows - 1), thread / rows % width]
    }

    /// Its product, if it has one.
    pub fn product(&self) -> Option<&Product> {
        self.steps.iter().find_map(|step| match step {
            Step::Let(_, Value::Product(it)) => Some(it),
            _ => None,
        })
    }

    /// Visits each step that is no loop, with how often a thread takes it.
    pub fn each<'a>(&'a self, mut visit: impl FnMut(&'a Step, u64)) {
        for step in &self.steps {
            match step {
                Step::Repeat(turns, steps) => steps.iter().for_each(|it| visit(it, *turns)),
                _ => visit(step, 1),
            }
        }
    }
}
