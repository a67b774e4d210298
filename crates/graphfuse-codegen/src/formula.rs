//! What a kernel computes for one element, with every rounding.

use std::sync::Arc;

use crate::op::Op;
use crate::scalar::{DType, Scalar};

/// A typed expression. Cloning is cheap.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Formula {
    /// The type of its value.
    pub dtype: DType,
    /// Its last step.
    pub node: Arc<Node>,
}

/// One step of a [`Formula`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// The element of the operand with this number.
    Operand(usize),
    /// The running result of a reduction or a product that has this number.
    State(usize),
    /// The element's place in its result, or in a reduction's row: divided by the first number, modulo the second.
    Position(u64, u64),
    /// A number that PyTorch's source has too, so that the compiler may see it.
    Literal(Scalar),
    /// A number from the call. It reaches the kernel as an argument, as it does PyTorch's.
    Constant(Scalar),
    /// A conversion.
    Cast(Formula),
    /// An operation.
    Apply(Op, Vec<Formula>),
    /// The second if the first is true, and else the third. It keeps every bit.
    Select([Formula; 3]),
}

impl Formula {
    /// One step.
    pub fn new(dtype: DType, node: Node) -> Self {
        Self {
            dtype,
            node: node.into(),
        }
    }

    /// A number from the call.
    pub fn constant(value: Scalar) -> Self {
        Self::new(value.dtype, Node::Constant(value))
    }

    /// A number that the compiler may see.
    pub fn literal(value: impl Into<Scalar>) -> Self {
        let value = value.into();
        Self::new(value.dtype, Node::Literal(value))
    }

    /// The element's place, divided by `step`, and modulo `count` if there is one.
    pub fn position(step: u64, count: Option<u64>) -> Self {
        Self::new(DType::I64, Node::Position(step, count.unwrap_or(1 << 62)))
    }

    /// Its value, if it is a number.
    pub fn value(&self) -> Option<Scalar> {
        match *self.node {
            Node::Literal(it) | Node::Constant(it) => Some(it),
            _ => None,
        }
    }

    /// Converts it.
    #[must_use]
    pub fn cast(&self, to: DType) -> Self {
        let is_narrow = |it: DType| it.is_float() && it.size() == 2;
        match *self.node {
            _ if to == self.dtype => self.clone(),
            Node::Literal(it) => Self::new(to, Node::Literal(it.cast(to))),
            Node::Constant(it) => Self::constant(it.cast(to)),
            _ if (is_narrow(to) || is_narrow(self.dtype))
                && ![to, self.dtype].contains(&DType::F32) =>
            {
                self.cast(DType::F32).cast(to)
            }
            _ => Self::new(to, Node::Cast(self.clone())),
        }
    }

    /// Applies `op` in the type that all the arguments compute in. `None` if it does not take those.
    ///
    /// Exact arithmetic on numbers is done now, as PyTorch does it on the host.
    pub fn apply(op: Op, arguments: &[Self]) -> Option<Self> {
        let dtype = common_dtype(arguments).computed_in();
        let (result, arguments) = (
            op.result(arguments.len(), dtype)?,
            arguments.iter().map(|it| it.cast(dtype)),
        );
        let arguments = Vec::from_iter(arguments);
        let values: Option<Vec<_>> = arguments.iter().map(Self::value).collect();
        Some(
            match values.filter(|_| op.is_exact()).map(|it| op.apply(&it)) {
                Some(value) if arguments.iter().all(Self::is_literal) => {
                    Self::new(result, Node::Literal(value))
                }
                Some(value) => Self::constant(value),
                None => Self::new(result, Node::Apply(op, arguments)),
            },
        )
    }

    /// `then` where `condition` holds, and else `otherwise`.
    pub fn select(condition: &Self, then: &Self, otherwise: &Self) -> Self {
        let dtype = common_dtype(&[then.clone(), otherwise.clone()]);
        Self::new(
            dtype,
            Node::Select([
                condition.cast(DType::Bool),
                then.cast(dtype),
                otherwise.cast(dtype),
            ]),
        )
    }

    /// How many [orders](Self::with_nan_order) there are.
    pub const NAN_ORDERS: usize = 8;

    /// The same formula, but for the payload that a double keeps where two NaNs meet. The three bits of `order` swap
    /// the operands of the last such operation, of those that feed it, and of all before.
    #[must_use]
    pub fn with_nan_order(&self, order: usize) -> Self {
        let node = match &*self.node {
            Node::Cast(it) => Node::Cast(it.with_nan_order(order)),
            Node::Select([condition, then, otherwise]) => Node::Select([
                condition.clone(),
                then.with_nan_order(order),
                otherwise.with_nan_order(order),
            ]),
            Node::Apply(op, all) => {
                let varying = all.iter().filter(|it| it.value().is_none()).count();
                let picks = varying > 1 && !op.nan_order(all[0].dtype).is_empty();
                let inner = if picks { order >> 1 | order & 4 } else { order };
                Node::Apply(
                    op.swapped(picks && order & 1 == 1),
                    all.iter().map(|it| it.with_nan_order(inner)).collect(),
                )
            }
            _ => return self.clone(),
        };
        Self::new(self.dtype, node)
    }

    fn is_literal(&self) -> bool {
        matches!(*self.node, Node::Literal(_))
    }

    /// Its value, given those of its operands and states, and its position.
    pub fn evaluate(
        &self,
        operand: &dyn Fn(usize) -> Scalar,
        states: &[Scalar],
        position: u64,
    ) -> Scalar {
        let value = |it: &Self| it.evaluate(operand, states, position);
        match &*self.node {
            Node::Operand(at) => operand(*at),
            Node::State(at) => states[*at],
            Node::Position(step, count) => Scalar::new(DType::I64, position / step % count),
            Node::Literal(it) | Node::Constant(it) => *it,
            Node::Cast(it) => value(it).cast(self.dtype),
            Node::Apply(op, arguments) => op.apply(&Vec::from_iter(arguments.iter().map(value))),
            Node::Select([condition, then, otherwise]) => value(if value(condition).is_true() {
                then
            } else {
                otherwise
            }),
        }
    }

    /// Visits every step, each after its arguments.
    pub fn each(&self, visit: &mut impl FnMut(&Node)) {
        match &*self.node {
            Node::Cast(it) => it.each(visit),
            Node::Apply(_, all) => all.iter().for_each(|it| it.each(visit)),
            Node::Select(all) => all.iter().for_each(|it| it.each(visit)),
            _ => {}
        }
        visit(&self.node);
    }
}

/// A literal takes the type of the others, as in `T(0.5)`.
fn common_dtype(all: &[Formula]) -> DType {
    let typed = all
        .iter()
        .filter(|it| !it.is_literal())
        .map(|it| it.dtype)
        .reduce(DType::promoted);
    typed
        .or(all.iter().map(|it| it.dtype).max())
        .unwrap_or(DType::F64)
}
