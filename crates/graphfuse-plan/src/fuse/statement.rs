//! Making statements.

use graphfuse_codegen::{DType, Formula, Node};

use crate::View;
use crate::ir::reduction::Reduction;
use crate::ir::statement::{Form, Statement, Tensor};
use crate::trace::{Arg, Number};

/// An argument that names an axis, which may count from the end.
pub(super) fn axis(arg: Option<&Arg>, dimensions: usize) -> Option<usize> {
    match arg? {
        Arg::Number(Number::Int(it)) => Some(it.checked_rem_euclid(dimensions as i64)? as usize),
        _ => None,
    }
}

/// The rows and the columns of a product that one block takes. Few rows get many blocks, which fetch weights together.
pub(super) fn tile(rows: u64, columns: u64) -> [u64; 2] {
    let is_wide = columns.is_multiple_of(16) && (rows > 8 || columns > 2048);
    [rows.min(16), if is_wide { 16 } else { 8 }]
}

impl Tensor {
    /// `None` unless it is a tensor on the GPU, of a dtype that formulas know.
    pub(super) fn of(arg: &Arg) -> Option<Self> {
        let Arg::Tensor(view, dtype) = arg else {
            return None;
        };
        let dtype = DType::named(dtype).filter(|it| view.start.is_multiple_of(it.size().into()))?;
        Some(Self {
            view: view.clone(),
            dtype,
        })
    }

    /// It, repeated to have this shape.
    pub(super) fn broadcast(&self, shape: &[u64]) -> Option<Self> {
        let added = shape.len().checked_sub(self.view.shape.len())?;
        let mut strides = vec![0; added];
        for ((&own, &stride), &wanted) in self
            .view
            .shape
            .iter()
            .zip(&self.view.strides)
            .zip(&shape[added..])
        {
            strides.push(if own == 1 {
                0
            } else {
                (own == wanted).then_some(stride)?
            });
        }
        Some(self.with(self.view.start, shape.into(), strides))
    }

    pub(super) fn with(&self, start: u64, shape: Vec<u64>, strides: Vec<u64>) -> Self {
        let view = View {
            start,
            shape,
            strides,
            item_size: self.view.item_size,
        };
        Self {
            view,
            dtype: self.dtype,
        }
    }

    /// Contiguous, with the last axis changing fastest.
    pub(super) fn contiguous(start: u64, shape: &[u64], dtype: DType) -> Self {
        let view = View {
            start,
            shape: shape.into(),
            strides: (1..=shape.len())
                .map(|axis| shape[axis..].iter().product())
                .collect(),
            item_size: dtype.size(),
        };
        Self { view, dtype }
    }

    /// `None` unless it is contiguous, and has as many elements.
    pub(super) fn reshaped(&self, shape: &[u64]) -> Option<Self> {
        let [plain, wanted] = [&self.view.shape[..], shape]
            .map(|it| Self::contiguous(self.view.start, it, self.dtype));
        let is_contiguous = (0..self.view.shape.len()).all(|axis| {
            self.view.shape[axis] == 1 || self.view.strides[axis] == plain.view.strides[axis]
        });
        (is_contiguous && wanted.view.numel() == self.view.numel()).then_some(wanted)
    }

    /// With these of its axes, in this order. `None` stands for a new one of length 1.
    pub(super) fn arranged(&self, axes: impl IntoIterator<Item = Option<usize>>) -> Self {
        let axis = |it: Option<usize>| {
            it.map_or((1, 0), |it| (self.view.shape[it], self.view.strides[it]))
        };
        let (shape, strides) = axes.into_iter().map(axis).unzip();
        self.with(self.view.start, shape, strides)
    }

    /// `length` of its places along an axis, from `first` on.
    pub(super) fn narrowed(&self, axis: usize, first: u64, length: u64) -> Self {
        let mut it = self.clone();
        it.view.start += first * it.view.strides[axis] * u64::from(it.view.item_size);
        it.view.shape[axis] = length;
        it
    }

    /// Its first element's address, divided by its size.
    pub(super) fn first_element(&self) -> i64 {
        (self.view.start / u64::from(self.view.item_size)) as i64
    }
}

impl Statement {
    /// An elementwise one.
    pub(super) fn new(
        out: Tensor,
        operands: Vec<Option<Tensor>>,
        formula: &Formula,
    ) -> Option<Self> {
        Self::of_form(Form::Elementwise, out, operands, formula)
    }

    /// `None` if a result would depend on the order of the threads. It keeps only the operands that it uses.
    pub(super) fn of_form(
        form: Form,
        out: Tensor,
        operands: Vec<Option<Tensor>>,
        formula: &Formula,
    ) -> Option<Self> {
        let mut is_used =
            Vec::from_iter((0..operands.len()).map(|at| at < 2 && form == Form::Product));
        let mut new = Self {
            formula: formula.cast(out.dtype),
            out,
            operands,
            form,
            begins: None,
        };
        new.each(|it| {
            if let Node::Operand(at) = it {
                is_used[*at] = true;
            }
        });
        new.operands
            .iter_mut()
            .zip(is_used)
            .filter(|it| !it.1)
            .for_each(|it| *it.0 = None);
        let out = &new.written().view;
        let is_same = |it: &View| {
            let mut axes = (out.shape.iter().zip(&out.strides)).zip(&it.strides);
            new.form == Form::Elementwise
                && (it.start, it.item_size, &it.shape) == (out.start, out.item_size, &out.shape)
                && axes.all(|((&length, own), theirs)| length == 1 || own == theirs)
        };
        let is_safe = new
            .operands()
            .all(|(_, it)| is_same(&it.view) || !it.view.overlaps(out));
        (is_safe && out.is_nested() && new.out.view.is_nested()).then_some(new)
    }

    /// Its reduction, if one thread would take too long for that.
    pub(super) fn long_reduction(&self) -> Option<&Reduction> {
        const MOST_ALONE: u64 = 16;
        match &self.form {
            Form::Reduce(it) if it.order.length() > MOST_ALONE => Some(it),
            _ => None,
        }
    }

    /// How often its formula or its step is worked out.
    pub(super) fn elements(&self) -> u64 {
        match self.form {
            Form::Reduce(_) | Form::Product => self
                .operands()
                .map(|it| it.1.view.numel())
                .max()
                .unwrap_or(1),
            _ => self.out.view.numel(),
        }
    }

    /// Whether this operand can only come from memory.
    pub(super) fn loads(&self, operand: usize) -> bool {
        matches!(
            (&self.form, operand),
            (Form::Gather(_), 0) | (Form::Product, 1)
        )
    }

    /// Whether it may fail an assertion, as PyTorch's kernel would.
    pub(super) fn may_fail(&self) -> bool {
        let mut found = false;
        self.each(|it| found |= matches!(it, Node::Apply(op, _) if op.may_fail()));
        found
    }

    /// About how many instructions its formulas take.
    pub(super) fn weight(&self) -> u64 {
        let mut weight = 1;
        self.each(|it| {
            weight += if let Node::Apply(op, _) = it {
                op.weight()
            } else {
                0
            }
        });
        weight
    }
}
