//! `index_select`, `gather` and indexing by one tensor, which are loads, and `index_copy_`, which is a store.

use graphfuse_codegen::DType;

use super::call::base_name;
use super::recipe::Recipe;
use crate::fuse::statement::axis;
use crate::ir::statement::{Form, Lookup, Tensor};
use crate::trace::{Arg, Call};

/// The indices, and the axis of `self` that they count along.
pub(in crate::fuse) fn indices(call: &Call) -> Option<(Tensor, usize)> {
    let (index, axis) = match call.arg("indices") {
        Some(Arg::List(all)) => {
            let (last, before) = all.split_last()?;
            (
                Tensor::of(last).filter(|_| before.iter().all(|it| *it == Arg::None))?,
                before.len(),
            )
        }
        _ => (
            call.tensor("index")?,
            axis(call.arg("dim"), call.tensor("self")?.view.shape.len())?,
        ),
    };
    matches!(index.dtype, DType::I32 | DType::I64).then_some((index, axis))
}

/// `copy` is what becomes of an element.
pub(super) fn index(recipe: &mut Recipe, call: &Call, copy: &str) -> Option<()> {
    let (whole, out, (index, axis)) = (call.tensor("self")?, call.out(0)?, indices(call)?);
    let (name, axes, length) = (
        base_name(&call.overload)?,
        whole.view.shape.len(),
        *whole.view.shape.get(axis)?,
    );
    let along = |rank: usize, own: usize| {
        index.arranged((0..rank).map(|it| it.checked_sub(axis).filter(|it| *it < own)))
    };
    let own = index.view.shape.len();
    recipe.common = out.dtype;
    let wrapped = if name == "index" {
        "raw(b) < 0 ? raw(b) + raw(c) : raw(b)"
    } else {
        "raw(b)"
    };
    let lookup = Lookup {
        axis,
        index: recipe.formula(
            &format!("checked({wrapped}, raw(c))"),
            &[&whole, &index, &length],
        )?,
    };
    let (whole, index) = match name {
        "gather" => (whole, Some(index.clone()).filter(|_| own == axes)?),
        "index_copy" => {
            let source = call
                .tensor("source")
                .filter(|it| out == whole && it.view.shape.len() == axes)?;
            let numbered = Tensor::contiguous(out.view.start, &source.view.shape, out.dtype);
            let index = along(axes, own).broadcast(&source.view.shape)?;
            return recipe.add(
                Form::Scatter(lookup, out),
                &numbered,
                copy,
                &[&source, &index],
            );
        }
        "index_select" => (whole, along(axes, own)),
        // The indices' axes take the place of the one that they count along.
        _ => {
            let more = own.checked_sub(1)?;
            let spread = (0..=axis)
                .map(Some)
                .chain(vec![None; more])
                .chain((axis + 1..axes).map(Some));
            (whole.arranged(spread), along(axes + more, own))
        }
    };
    (length > 0 && whole.view.shape.len() == out.view.shape.len()).then_some(())?;
    recipe.add(
        Form::Gather(lookup),
        &out,
        copy,
        &[&whole, &index.broadcast(&out.view.shape)?],
    )
}
