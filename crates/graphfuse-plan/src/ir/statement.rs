//! What an operator does, exactly where a formula is known for it.

use std::sync::Arc;

use graphfuse_codegen::{DType, Formula, Node};

use super::reduction::Reduction;
use super::view::View;

/// A view, and the type of its elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tensor {
    /// Its elements.
    pub view: View,
    /// Their type.
    pub dtype: DType,
}

/// Sets every element of a tensor, and touches nothing but its operands.
#[derive(Clone, Debug, PartialEq)]
pub struct Statement {
    /// No two of its elements share an address.
    pub out: Tensor,
    /// By their numbers in the formula. Each has the shape of `out`, unless the form says otherwise, and is apart
    /// from it or the same view.
    pub operands: Vec<Option<Tensor>>,
    /// It has the type of `out`.
    pub formula: Formula,
    /// Which elements the formula gets, and where its value goes.
    pub form: Form,
    /// What it and the operator's later statements write whole, as the parts of a `cat` do.
    pub begins: Option<View>,
}

/// How a [`Statement`]'s elements depend on its operands'.
#[derive(Clone, Debug, PartialEq)]
pub enum Form {
    /// Each on those at its own place.
    Elementwise,
    /// Operand 0 has its own length along the axis, and the index says where to read it.
    Gather(Lookup),
    /// `out` only numbers the elements. They go to this tensor, where the index says. The others stay.
    Scatter(Lookup, Tensor),
    /// The operands have more axes, which make up a row. The formula gets the last states.
    Reduce(Arc<Reduction>),
    /// `out` has two axes, and operands 0 and 1 a third, along which they are contiguous. The formula gets the sum of
    /// their products as its state. The first is the same in every column, and the second in every row.
    Product,
}

/// A place along one axis that operands decide.
#[derive(Clone, Debug, PartialEq)]
pub struct Lookup {
    /// The axis.
    pub axis: usize,
    /// It fails unless it lies within the axis.
    pub index: Formula,
}

/// A statement, or captured nodes. Among work that may be reordered, it is known by its place in the capture's order.
#[derive(Clone, Debug, Default)]
pub struct Unit {
    /// `None` for captured nodes, which are not sure to write any byte.
    pub statement: Option<Statement>,
    /// A statement has one for each of its [operands](Statement::operands).
    pub reads: Vec<Touch>,
    /// A statement has one.
    pub writes: Vec<Touch>,
}

/// Bytes that lie within one of the allocator's blocks, or within none.
#[derive(Clone, Debug)]
pub struct Touch {
    /// The bytes.
    pub view: View,
    /// The index of the trace's value that had them last.
    pub value: Option<usize>,
}

impl Statement {
    /// The tensor that its values go to.
    pub fn written(&self) -> &Tensor {
        match &self.form {
            Form::Scatter(_, to) => to,
            _ => &self.out,
        }
    }

    /// Visits every step of all its formulas.
    pub fn each(&self, mut visit: impl FnMut(&Node)) {
        self.formula.each(&mut visit);
        match &self.form {
            Form::Gather(it) | Form::Scatter(it, _) => it.index.each(&mut visit),
            Form::Reduce(it) => it.step.iter().for_each(|it| it.each(&mut visit)),
            Form::Elementwise | Form::Product => {}
        }
    }

    /// One that its formulas use.
    pub(crate) fn operand(&self, number: usize) -> &Tensor {
        self.operands[number].as_ref().expect("a formula uses it")
    }

    /// Each operand with its number.
    pub fn operands(&self) -> impl Iterator<Item = (usize, &Tensor)> {
        self.operands
            .iter()
            .enumerate()
            .filter_map(|(at, it)| Some((at, it.as_ref()?)))
    }
}

impl Unit {
    /// Whether no byte of `view` keeps what it held before the unit's operator.
    pub fn surely_writes(&self, view: &View) -> bool {
        self.statement.as_ref().is_some_and(|it| {
            !matches!(it.form, Form::Scatter(..))
                && it.begins.as_ref().unwrap_or(&it.out.view).contains(view)
        })
    }
}
