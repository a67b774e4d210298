//! Writing an operator as several statements, whose partial results lie in scratch memory.

use graphfuse_codegen::{Binding, DType, Formula, Node, Scalar, parse};

use crate::ir::reduction::{Order, Reduction};
use crate::ir::statement::{Form, Statement, Tensor};

/// The place of `s` among a formula's arguments.
const STATES: usize = (b's' - b'a') as usize;
const MOST_STATES: usize = 3;

/// What a letter in a formula stands for: `a` for the first, and so on.
pub(super) trait Argument {
    fn tensor(&self) -> Option<&Tensor> {
        None
    }

    fn formula(&self, at: usize) -> Option<Formula> {
        self.tensor()
            .map(|it| Formula::new(it.dtype, Node::Operand(at)))
    }
}

impl Argument for Tensor {
    fn tensor(&self) -> Option<&Tensor> {
        Some(self)
    }
}

impl Argument for Option<Tensor> {
    fn tensor(&self) -> Option<&Tensor> {
        self.as_ref()
    }
}

impl Argument for Formula {
    fn formula(&self, _: usize) -> Option<Formula> {
        Some(self.clone())
    }
}

impl Argument for Scalar {
    fn formula(&self, _: usize) -> Option<Formula> {
        Some(Formula::constant(*self))
    }
}

impl Argument for u64 {
    fn formula(&self, _: usize) -> Option<Formula> {
        Some(Formula::constant((*self as i64).into()))
    }
}

pub(super) type Arguments<'a> = &'a [&'a dyn Argument];

/// A reduction's formulas, one for each state, with `#` between them. What the first has up to its last `;` holds for
/// all. The states are `s`, `t` and `u`, and another lane's `v`, `w` and `x`.
#[derive(Clone, Copy)]
pub(super) struct Reducer<'a> {
    pub start: &'a [Scalar],
    pub step: &'a str,
    pub join: &'a str,
}

const ZEROS: [Scalar; MOST_STATES] = [Scalar {
    dtype: DType::F32,
    bits: 0,
}; MOST_STATES];

impl<'a> Reducer<'a> {
    /// Its states are floats that begin at 0.
    pub fn from_zero(step: &'a str, join: &'a str) -> Self {
        Self {
            start: &ZEROS[..step.split('#').count()],
            step,
            join,
        }
    }

    /// One or two sums.
    pub fn sums(step: &'a str) -> Self {
        Self::from_zero(
            step,
            if step.contains('#') {
                "s + v # t + w"
            } else {
                "s + v"
            },
        )
    }
}

/// The rows of some tensors.
pub(super) struct Rows<'a> {
    /// They are broadcast to it.
    pub shape: &'a [u64],
    /// Those that a row lies along, from its outermost on.
    pub axes: &'a [usize],
    pub order: Order,
}

impl Rows<'_> {
    /// With a length of 1 along a row's axes.
    pub fn kept(&self) -> Vec<u64> {
        let length = |axis: usize| {
            if self.axes.contains(&axis) {
                1
            } else {
                self.shape[axis]
            }
        };
        (0..self.shape.len()).map(length).collect()
    }
}

pub(in crate::fuse) struct Recipe {
    pub statements: Vec<Statement>,
    /// Of the scratch memory that it has taken.
    pub end: u64,
    /// What its formulas compute in.
    pub(super) common: DType,
}

impl Recipe {
    pub(super) fn new(scratch: u64) -> Self {
        Self {
            statements: Vec::new(),
            end: scratch,
            common: DType::F32,
        }
    }

    pub(super) fn temporary(&mut self, shape: &[u64], dtype: DType) -> Tensor {
        let tensor = Tensor::contiguous(self.end, shape, dtype);
        self.end += (tensor.view.numel() * u64::from(dtype.size())).next_multiple_of(256);
        tensor
    }

    fn binding(&self, arguments: Arguments, states: &[Scalar]) -> Binding {
        let mut all = Vec::from_iter(arguments.iter().enumerate().map(|(at, it)| it.formula(at)));
        all.resize(STATES + 2 * MOST_STATES, None);
        for (at, it) in states.iter().enumerate() {
            all[STATES + at] = Some(Formula::new(it.dtype, Node::State(at)));
            all[STATES + MOST_STATES + at] =
                Some(Formula::new(it.dtype, Node::State(states.len() + at)));
        }
        Binding {
            arguments: all,
            common: self.common,
        }
    }

    /// A product's sum is `s`.
    pub(super) fn formula(&self, text: &str, arguments: Arguments) -> Option<Formula> {
        parse(text, &self.binding(arguments, &ZEROS[..1]))
    }

    /// The operands are as the form needs them.
    pub(super) fn add(
        &mut self,
        form: Form,
        out: &Tensor,
        text: &str,
        arguments: Arguments,
    ) -> Option<()> {
        let operands = arguments.iter().map(|it| it.tensor().cloned()).collect();
        let statement =
            Statement::of_form(form, out.clone(), operands, &self.formula(text, arguments)?);
        statement.map(|it| self.statements.push(it))
    }

    pub(super) fn map(&mut self, out: &Tensor, text: &str, arguments: Arguments) -> Option<()> {
        let operands = operands(arguments, |it| it.broadcast(&out.view.shape))?;
        let statement = Statement::new(out.clone(), operands, &self.formula(text, arguments)?);
        statement.map(|it| self.statements.push(it))
    }

    /// The same, into a temporary of floats.
    pub(super) fn partial(
        &mut self,
        shape: &[u64],
        text: &str,
        arguments: Arguments,
    ) -> Option<Tensor> {
        let out = self.temporary(shape, DType::F32);
        self.map(&out, text, arguments).map(|()| out)
    }

    /// `out` has the shape that is [kept](Rows::kept). It may have an axis before those, for the blocks, and one after.
    /// `result` is a formula of the states.
    pub(super) fn reduce_into(
        &mut self,
        (out, result): (&Tensor, &str),
        rows: &Rows,
        reducer: Reducer,
        arguments: Arguments,
    ) -> Option<()> {
        let binding = self.binding(arguments, reducer.start);
        let formulas = |text: &str| -> Option<Vec<_>> {
            let shared = &text[..text.split('#').next()?.rfind(';').map_or(0, |it| it + 1)];
            let parts = text[shared.len()..].split('#').zip(reducer.start);
            parts
                .map(|(it, state)| {
                    Some(parse(&format!("{shared}{it}"), &binding)?.cast(state.dtype))
                })
                .collect()
        };
        let reduction = Reduction {
            start: reducer.start.into(),
            step: formulas(reducer.step)?,
            join: formulas(reducer.join)?,
            order: rows.order.clone().trimmed(),
        };
        let (before, along) = (
            usize::from(rows.order.blocks > 1),
            rows.axes.iter().map(|&it| Some(it)),
        );
        let own = |axis: usize| {
            axis.checked_sub(before)
                .filter(|it| *it < rows.shape.len() && !rows.axes.contains(it))
        };
        let shape = Vec::from_iter(
            out.view
                .shape
                .iter()
                .copied()
                .chain(rows.axes.iter().map(|&it| rows.shape[it])),
        );
        let axes = (0..out.view.shape.len()).map(own).chain(along);
        let operands = operands(arguments, |it| {
            it.broadcast(rows.shape)?
                .arranged(axes.clone())
                .broadcast(&shape)
        })?;
        let form = Form::Reduce(reduction.into());
        let statement = Statement::of_form(form, out.clone(), operands, &parse(result, &binding)?);
        statement.map(|it| self.statements.push(it))
    }

    /// Gives the first `N` states, which have one type, in the shape that is [kept](Rows::kept).
    pub(super) fn reduce<const N: usize>(
        &mut self,
        rows: &Rows,
        reducer: Reducer,
        arguments: Arguments,
    ) -> Option<[Tensor; N]> {
        let axes = rows.shape.len();
        let all = self.temporary(
            &[rows.kept(), vec![N as u64]].concat(),
            reducer.start[0].dtype,
        );
        let result = ["s", "raw(r) == 0 ? s : t"][N - 1];
        let mut arguments = arguments.to_vec();
        let (unused, which) = (None::<Tensor>, Formula::position(1, Some(N as u64)));
        arguments.resize(STATES - 1, &unused);
        arguments.push(&which);
        self.reduce_into((&all, result), rows, reducer, &arguments)?;
        Some(std::array::from_fn(|at| {
            all.narrowed(axes, at as u64, 1)
                .arranged((0..axes).map(Some))
        }))
    }
}

fn operands(
    arguments: Arguments,
    view: impl Fn(&Tensor) -> Option<Tensor>,
) -> Option<Vec<Option<Tensor>>> {
    arguments
        .iter()
        .map(|it| it.tensor().map_or(Some(None), |it| view(it).map(Some)))
        .collect()
}

/// Halves are joined within each warp, and then over the warps, as if there were 32. One warp has no second round.
pub(super) fn block_tree(lanes: u32) -> impl Iterator<Item = u32> {
    (0..5)
        .rev()
        .chain((5..10).rev().filter(move |_| lanes > 32))
}

/// Halves are joined until one lane is left.
pub(super) fn halves(lanes: u32) -> impl Iterator<Item = u32> + Clone {
    (0..lanes.ilog2()).rev()
}
