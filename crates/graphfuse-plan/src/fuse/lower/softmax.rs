//! Softmax, its logarithm, and the loss that makes those a cross entropy, forward and backward.

use graphfuse_codegen::{DType, Formula, Scalar};

use super::family::Deciding;
use super::recipe::{Recipe, Reducer, Rows, block_tree, halves};
use crate::fuse::statement::axis;
use crate::ir::reduction::{Ends, Order};
use crate::ir::statement::{Form, Lookup};
use crate::trace::Call;

pub(super) fn softmax(recipe: &mut Recipe, call: &Call, kernel: Deciding) -> Option<()> {
    let (input, out) = (call.tensor("self").or(call.tensor("output"))?, call.out(0)?);
    let (shape, is_log, lanes) = (
        &input.view.shape,
        call.overload.contains("log"),
        kernel.block[0],
    );
    let axis = axis(call.arg("dim"), shape.len())?;
    let (length, run) = (shape[axis], 16 / u64::from(input.dtype.size()));
    let order = match kernel.name {
        "softmax_warp" => Order::of_line(length, lanes, 1, halves(lanes)),
        "SoftMaxForwardReg" => Order::of_line(length, lanes, 1, block_tree(u32::MAX)),
        // Another kernel takes a row's first elements apart, unless every row is aligned.
        _ if !(length.is_multiple_of(run) && input.view.start.is_multiple_of(16)) => return None,
        "wardSmem" => Order::of_line(length, lanes, run, block_tree(u32::MAX)),
        _ => Order {
            ends: Ends::Singly,
            ..Order::of_line(length, lanes, run, block_tree(u32::MAX))
        },
    };
    let rows = Rows {
        shape,
        axes: &[axis],
        order,
    };

    if let Some(gradient) = call.tensor("grad_output") {
        // The product is rounded, since a kernel of its own makes it.
        recipe.common = gradient.dtype;
        let term = if is_log {
            "wide(b)"
        } else {
            "wide(r(b * raw(a)))"
        };
        let step = format!("raw(s) + {term}");
        let reducer = Reducer {
            join: "raw(s) + raw(v)",
            ..Reducer::sums(&step)
        };
        let result = recipe.temporary(&rows.kept(), DType::F32);
        recipe.reduce_into((&result, "raw(s)"), &rows, reducer, &[&input, &gradient])?;
        let text = format!(
            "fma(-{}(raw(a)), raw(c), {term})",
            if is_log { "exp" } else { "wide" }
        );
        return recipe.map(&out, &text, &[&input, &gradient, &result]);
    }
    // Whichever maximum a row with a NaN is given, all its results are the same NaN.
    let reducer = Reducer {
        start: &[f32::NEG_INFINITY.into()],
        step: "max(s, a)",
        join: "max(s, v)",
    };
    let [most] = recipe.reduce(&rows, reducer, &[&input])?;
    // Some kernels round a subnormal power only once it is added. The sum is at least 1, so far too large to show that.
    let [sum] = recipe.reduce(&rows, Reducer::sums("s + exp(a - b)"), &[&input, &most])?;
    recipe.map(
        &out,
        if is_log {
            "a - b - log(c)"
        } else {
            "exp(a - b) / c"
        },
        &[&input, &most, &sum],
    )
}

/// With no weights, and reduced to a mean or a sum.
pub(super) fn nll_loss(recipe: &mut Recipe, call: &Call, kernel: Deciding) -> Option<()> {
    let (input, ignored) = (call.tensor("self")?, call.number("ignore_index")?);
    let ([count, classes], None) = (
        <[_; 2]>::try_from(&input.view.shape[..]).ok()?,
        call.tensor("weight"),
    ) else {
        return None;
    };
    let target = call
        .tensor("target")
        .filter(|it| it.dtype == DType::I64)?
        .arranged([Some(0), None]);
    let is_mean = Scalar::from(call.number("reduction").filter(|it| it.bits != 0)?.bits == 1);
    let checked = "checked(raw(b) == raw(c) ? 0 : raw(b), raw(d))";

    if let Some(gradient) = call.tensor("grad_output") {
        recipe.common = input.dtype;
        let (class, total) = (
            Formula::position(1, Some(classes)),
            call.tensor("total_weight")?,
        );
        // The forward pass has checked the targets.
        let text = "raw(b) == raw(d) && raw(b) != raw(c) ? r(-(e ? r(a / f) : a)) : 0";
        let out = call.out(0)?.reshaped(&[count, classes])?;
        return recipe.map(
            &out,
            text,
            &[&gradient, &target, &ignored, &class, &is_mean, &total],
        );
    }
    let picked = recipe.temporary(&[count, 1], input.dtype);
    let index = recipe.formula(checked, &[&input, &target, &ignored, &classes])?;
    recipe.add(
        Form::Gather(Lookup { axis: 1, index }),
        &picked,
        "raw(a)",
        &[&input, &target],
    )?;
    let order = Order::of_line(count, kernel.block[0], 1, halves(kernel.block[0]));
    let reducer = Reducer::sums("k = raw(b) == raw(c); k ? s : s - a # k ? t : t + 1");
    let [sum, total] = recipe.reduce(
        &Rows {
            shape: &[count, 1],
            axes: &[0],
            order,
        },
        reducer,
        &[&picked, &target, &ignored],
    )?;
    recipe.map(&call.out(1)?.reshaped(&[1, 1])?, "a", &[&total])?;
    recipe.map(
        &call.out(0)?.reshaped(&[1, 1])?,
        "c ? a / b : a",
        &[&sum, &total, &is_mean],
    )
}
