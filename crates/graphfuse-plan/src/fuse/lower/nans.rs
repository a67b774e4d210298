//! Which payload a double keeps where two NaNs meet. Narrower floats always give the same NaN.
//!
//! In PyTorch's kernels that follows from the order in which its compiler happened to put the operands, and it may
//! have picked another for the last block, which has code of its own.

use graphfuse_codegen::{Formula, Op};

use crate::ir::statement::Statement;

/// One for the full blocks, and one for the last.
pub(super) const ORDERS: usize = Formula::NAN_ORDERS * Formula::NAN_ORDERS;
/// The elements in a block of PyTorch's kernel for contiguous doubles.
const BLOCK: u64 = 1024;
/// PyTorch cuts a longer tensor into several launches.
const MOST_IN_A_LAUNCH: u64 = 1 << 28;

pub(super) fn in_order(statement: Statement, order: usize) -> Option<Statement> {
    if order == 0 {
        return Some(statement);
    }
    let (in_full, change) = (order % Formula::NAN_ORDERS, order / Formula::NAN_ORDERS);
    let [full, last] = [in_full, in_full ^ change].map(|it| statement.formula.with_nan_order(it));
    let numel = statement.out.view.numel();
    let formula = match numel / BLOCK * BLOCK {
        _ if full == last => full,
        _ if numel >= MOST_IN_A_LAUNCH => return None,
        0 => last,
        end if end == numel => full,
        end => {
            let sides = [
                Formula::position(1, None),
                Formula::constant((end as i64).into()),
            ];
            Formula::select(&Formula::apply(Op::named("lt")?, &sides)?, &full, &last)
        }
    };
    Some(Statement {
        formula,
        ..statement
    })
}
