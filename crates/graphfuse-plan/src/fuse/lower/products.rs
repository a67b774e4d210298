//! The small products of linear layers, in 16-bit floats.

use graphfuse_codegen::{DType, Launch, Product};

use super::family::Nodes;
use super::recipe::Recipe;
use crate::fuse::statement::tile;
use crate::ir::statement::Form;
use crate::trace::Call;

/// The most bytes that all the blocks fetch. With more, cuBLAS's larger tiles are quicker.
const MOST_FETCHED: u64 = 12 << 20;
/// The same, for more rows than one tile has.
const MOST_FETCHED_AGAIN: u64 = 5 << 20;

/// The bias is added before the sum is rounded, which is variant 0, or after.
pub(super) fn product(
    recipe: &mut Recipe,
    call: &Call,
    nodes: &Nodes,
    variant: usize,
) -> Option<()> {
    let (first, out) = (call.tensor("self")?, call.out(0)?);
    let (inputs, bias) = match call.tensor("mat1") {
        Some(it) => (it, Some(first.broadcast(&out.view.shape)?)),
        None => (first, None),
    };
    let (weights, [rows, columns]) = (
        call.tensor("mat2")?,
        <[_; 2]>::try_from(&out.view.shape[..]).ok()?,
    );
    let (depth, pitch) = (weights.view.shape[0], weights.view.strides[1]);
    let is_plain = ["alpha", "beta"]
        .iter()
        .all(|it| call.number(it).is_none_or(|it| it.to_f64() == 1.0));
    let is_in_vectors = weights.view.strides[0] == 1
        && pitch.is_multiple_of(8)
        && weights.view.start.is_multiple_of(16);
    // A second kernel would add the shares of a sum that is split.
    let is_known = nodes.names.len() <= 1
        && matches!(out.dtype, DType::F16 | DType::BF16)
        && inputs.dtype == out.dtype;
    (is_plain
        && is_in_vectors
        && is_known
        && depth > 0
        && depth.is_multiple_of(16)
        && columns.is_multiple_of(8))
    .then_some(())?;

    let [down, across] = tile(rows, columns);
    let fetched = rows.div_ceil(down) * columns / across * (down + across) * depth * 2;
    let is_small = fetched
        <= if rows == down {
            MOST_FETCHED
        } else {
            MOST_FETCHED_AGAIN
        };
    (is_small && Product::shared_bytes_for(down, across, depth) <= Launch::MOST_SHARED_BYTES)
        .then_some(())?;
    let shape = [rows, columns, depth];
    let inputs = inputs
        .arranged([Some(0), None, Some(1)])
        .broadcast(&shape)?;
    let weights = weights
        .arranged([None, Some(1), Some(0)])
        .broadcast(&shape)?;
    recipe.common = out.dtype;
    let text = ["given(c) ? raw(s) + c : raw(s)", "given(c) ? s + c : s"][variant];
    recipe.add(
        Form::Product,
        &out.reshaped(&[rows, columns])?,
        text,
        &[&inputs, &weights, &bias],
    )
}
