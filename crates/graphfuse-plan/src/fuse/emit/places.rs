//! Between an element's place in a result, and its address in a tensor.

use graphfuse_codegen::Index;

use crate::View;
use crate::ir::statement::Tensor;

/// Where `operand` has the element that is at `place` in the order of `out`'s memory.
pub(super) fn element_of(out: &View, operand: &Tensor, place: &Index) -> Index {
    let mut order = Vec::from_iter(0..out.shape.len());
    order.sort_by_key(|&axis| out.strides[axis]);
    let axes = order
        .into_iter()
        .map(|axis| (operand.view.strides[axis], out.shape[axis]));
    offset(axes, place).shifted(operand.first_element())
}

/// From the first element of a row to that at `place` in it. A row lies along the axes that `out` lacks.
pub(super) fn along_row(out: &View, operand: &View, place: &Index) -> Index {
    let axes = operand
        .strides
        .iter()
        .copied()
        .zip(operand.shape.iter().copied());
    offset(axes.skip(out.shape.len()).rev(), place)
}

fn offset(axes: impl Iterator<Item = (u64, u64)>, place: &Index) -> Index {
    let (mut offset, mut below) = (Index::default(), 1);
    for (stride, length) in joined(axes.filter(|it| it.1 > 1)) {
        if stride > 0 {
            offset = offset.plus(&place.quotient(below).remainder(length), stride as i64);
        }
        below *= length;
    }
    offset
}

/// Strides and lengths, innermost first, with each axis that continues the one before it joined to that.
fn joined(axes: impl IntoIterator<Item = (u64, u64)>) -> Vec<(u64, u64)> {
    let mut joined: Vec<(u64, u64)> = Vec::new();
    for (stride, length) in axes {
        match joined.last_mut() {
            Some(inner) if inner.0 * inner.1 == stride => inner.1 *= length,
            _ => joined.push((stride, length)),
        }
    }
    joined
}

/// The place in `out` of an `element` of `operand`, and the conditions under which `out` has it.
pub(super) fn place_in(
    out: &Tensor,
    operand: &Tensor,
    element: &Index,
) -> (Index, Vec<(Index, u64)>) {
    let (axes, is_inside) = (joined(out.view.axes()), out.view.contains(&operand.view));
    // Counted from the operand's start, an element's digits are simple. That will do if no axis of `out` then carries.
    let offset = out.first_element() - operand.first_element();
    let carries = |(&(stride, length), &(outer, _)): (&(u64, u64), &(u64, u64))| {
        !outer.is_multiple_of(stride)
            || offset.rem_euclid(outer as i64) as u64 + stride * (length - 1) >= outer
    };
    let mut start = if is_inside || axes.iter().zip(axes.iter().skip(1)).any(carries) {
        0
    } else {
        offset
    };
    let (mut rest, mut place) = (
        element.clone().shifted(start - out.first_element()),
        Index::default(),
    );
    let (mut conditions, mut below) = (Vec::new(), out.view.numel());
    for (stride, length) in axes.into_iter().rev() {
        let along = rest
            .quotient(stride)
            .shifted(-start.div_euclid(stride as i64));
        (rest, start, below) = (
            rest.remainder(stride),
            start.rem_euclid(stride as i64),
            below / length,
        );
        place = place.plus(
            &if is_inside {
                along.clone()
            } else {
                along.clamped(length)
            },
            below as i64,
        );
        conditions.push((along, length));
    }
    conditions.push((rest.shifted(-start), 1));
    conditions.retain(|it| !is_inside && it.0.is_within(it.1) != Some(true));
    (place, conditions)
}
