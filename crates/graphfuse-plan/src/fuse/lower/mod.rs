//! From an operator's call to statements.

// Each imports only those above it.

pub(super) mod call;

mod table;

mod family;

mod nans;

mod elementwise;

mod recipe;

pub(super) mod reductions;

mod norms;

mod batch_norm;

mod softmax;

pub(super) mod random;

pub(super) mod indexing;

mod products;

use graphfuse_codegen::DType;

pub use family::Nodes;
pub(super) use family::{Family, TRANSPOSITION, node_name, split};
pub(super) use recipe::Recipe;

use crate::trace::Call;
use elementwise::{cat, elementwise, in_halves, row_of};
use table::Promotion;

/// cuDNN's kernels multiply by one, which changes a NaN, and round what a convolution takes as TensorFloat-32.
const TRANSPOSITIONS: [&str; 3] = ["a * b", "tf32(a * b)", "raw(a)"];

/// Whether some calls of this overload, such as `aten::add.Tensor`, have a formula.
pub fn has_formula(overload: &str) -> bool {
    Family::of(overload).is_some()
}

/// The ways in which PyTorch may compute a call that is [split](split).
pub(super) struct Variants<'a> {
    call: &'a Call,
    nodes: &'a Nodes,
    family: Family,
    row: Option<(Promotion, Vec<String>)>,
    has_doubles: bool,
}

impl<'a> Variants<'a> {
    pub fn of(call: &'a Call, nodes: &'a Nodes) -> Option<Self> {
        let mut has_doubles = false;
        call.each_tensor(|_, dtype| has_doubles |= dtype == DType::F64.name());
        Some(Self {
            call,
            nodes,
            family: Family::of(&call.overload)?,
            row: row_of(call),
            has_doubles,
        })
    }

    fn nan_orders(&self) -> usize {
        if self.has_doubles { nans::ORDERS } else { 1 }
    }

    pub fn numbers(&self) -> std::ops::Range<usize> {
        use Family::*;
        0..match self.family {
            Elementwise | Glu => self.row.as_ref().map_or(0, |it| it.1.len()) * self.nan_orders(),
            Cat | Index => 2,
            // Which of a double's NaNs the others keep depends on where each lies.
            _ if self.has_doubles => 0,
            Convolution => 0,
            ListNorm | Softmax | NllLoss | Random => 1,
            Reduce | LayerNorm | Product => 2,
            GroupNorm | BatchNorm => 4,
            Transposition => TRANSPOSITIONS.len(),
        }
    }

    /// Its partial results lie from `scratch` on. `None` if it does not apply to the call's types.
    pub fn get(&self, number: usize, scratch: u64) -> Option<Recipe> {
        let by_row = |call: &Call| {
            let (promotion, texts) = self.row.as_ref()?;
            let statements = elementwise(call, *promotion, &texts[number / self.nan_orders()])?;
            statements
                .into_iter()
                .map(|it| nans::in_order(it, number % self.nan_orders()))
                .collect::<Option<_>>()
        };
        let (mut recipe, call, kernel) = (Recipe::new(scratch), self.call, self.nodes.deciding);
        let it = &mut recipe;
        match self.family {
            Family::Elementwise => it.statements = by_row(call)?,
            Family::Glu => it.statements = by_row(&in_halves(call)?)?,
            Family::Cat => it.statements = cat(call, ["r(raw(a))", "a"][number])?,
            Family::Reduce => reductions::reduce(it, call, self.nodes, number)?,
            Family::ListNorm => reductions::list_norm(it, call)?,
            Family::LayerNorm => norms::layer_norm(it, call, kernel?, number)?,
            Family::GroupNorm => norms::group_norm(it, call, kernel?, number)?,
            Family::BatchNorm => batch_norm::batch_norm(it, call, self.nodes, number)?,
            Family::Softmax => softmax::softmax(it, call, kernel?)?,
            Family::NllLoss => softmax::nll_loss(it, call, kernel?)?,
            Family::Random => random::random(it, call, self.nodes)?,
            Family::Index => indexing::index(it, call, ["raw(a)", "a"][number])?,
            Family::Product => products::product(it, call, self.nodes, number)?,
            Family::Convolution => return None,
            Family::Transposition => {
                let (from, to) = (call.tensor("self")?, call.out(0)?);
                it.map(&to, TRANSPOSITIONS[number], &[&from, &1])?
            }
        }
        Some(recipe)
    }
}
