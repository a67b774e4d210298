//! Batch norm, forward and backward, in the order that `Normalization.cuh` in PyTorch's headers has.

use graphfuse_codegen::Scalar;

use super::family::Nodes;
use super::norms::{MOST_COUNTED, WELFORD_STEP};
use super::recipe::{Recipe, Reducer, Rows, block_tree};
use crate::ir::reduction::Order;
use crate::ir::statement::Tensor;
use crate::trace::Call;

/// Of the input, the mean, the weight `w`, the inverse deviation `k` and the bias `y`.
const TRANSFORMS: [&str; 4] = [
    "fma(w * (a - b), k, y)",
    "fma(w, (a - b) * k, y)",
    "fma(a - b, w * k, y)",
    "fma(a, w * k, fma(-(b * w), k, y))",
];

pub(super) fn batch_norm(
    recipe: &mut Recipe,
    call: &Call,
    nodes: &Nodes,
    variant: usize,
) -> Option<()> {
    let input = call.tensor("input")?;
    let shape = &input.view.shape;
    let by_channel = |it: Option<Tensor>| {
        it.map(|it| it.arranged((0..shape.len()).map(|axis| (axis == 1).then_some(0))))
    };
    let (named, out) = (
        |name| by_channel(call.tensor(name)),
        |at| by_channel(call.out(at)),
    );
    let (weight, length) = (
        named("weight"),
        input.view.numel().checked_div(*shape.get(1)?)?,
    );
    let axes = Vec::from_iter((0..shape.len()).filter(|&it| it != 1));
    let rows = |tree: Vec<u32>| {
        let [across, down] = nodes.deciding.filter(|_| length < MOST_COUNTED)?.block;
        let order = Order {
            lengths: [shape[0], length / shape[0]],
            lanes: [down, across],
            ..Order::of_line(0, 1, 1, tree)
        };
        Some(Rows {
            shape,
            axes: &axes,
            order,
        })
    };

    if let Some(gradient) = call.tensor("grad_out") {
        let (mean, scale) = (
            named("save_mean").filter(|_| call.number("train").is_some_and(Scalar::is_true))?,
            named("save_invstd")?,
        );
        // PyTorch rounds each product to the input's dtype, and each partial sum that goes to another lane.
        let [step, join] = match input.dtype.size() {
            2 => [
                "s + wide(R((a - c) * b)) # t + b",
                "s + wide(R(v)) # t + wide(R(w))",
            ],
            _ => ["fma(a - c, b, s) # t + b", "s + v # t + w"],
        }
        .map(|it| it.replace('R', input.dtype.name()));
        let reducer = Reducer::from_zero(&step, &join);
        let [dot, sum] = recipe.reduce(
            &rows(block_tree(u32::MAX).collect())?,
            reducer,
            &[&input, &gradient, &mean],
        )?;
        for (to, text) in [(out(1), "a * c"), (out(2), "b")] {
            to.map_or(Some(()), |to| recipe.map(&to, text, &[&dot, &sum, &scale]))?;
        }
        let text =
            "(fma(-(f * (1 / h) * d * d), a - c, b) - g * (1 / h)) * (d * (given(e) ? e : 1))";
        return call.out(0).map_or(Some(()), |to| {
            recipe.map(
                &to,
                text,
                &[
                    &input, &gradient, &mean, &scale, &weight, &dot, &sum, &length,
                ],
            )
        });
    }

    let (epsilon, is_training) = (
        call.number("eps").or(call.number("epsilon"))?,
        call.number("training")?.is_true(),
    );
    let running = named("running_mean").zip(named("running_var"));
    let (mean, scale, scale_text) = if !is_training {
        let (mean, variance) = running?;
        out(1).map_or(Some(()), |to| recipe.map(&to, "raw(a)", &[&mean]))?;
        out(2).map_or(Some(()), |to| {
            recipe.map(&to, "rsqrt(a + b)", &[&variance, &epsilon])
        })?;
        (mean, variance, "rsqrt(d + f)")
    } else if nodes.keeps_statistics {
        // cuDNN finds the statistics and applies them in one kernel.
        (
            out(1).filter(|_| !call.overload.contains("cudnn"))?,
            out(2)?,
            "d",
        )
    } else {
        let reducer = Reducer::from_zero(
            WELFORD_STEP,
            "k = 1 / max(u + x, 1); d = s - v; fma(u, s, x * v) * k # t + fma(d * d * u * x, k, w) # u + x",
        );
        let [mean, squares] = recipe.reduce(&rows((0..10).collect())?, reducer, &[&input])?;
        recipe.map(&out(1)?, "a", &[&mean])?;
        recipe.map(&out(2)?, "rsqrt(a / b + c)", &[&squares, &length, &epsilon])?;
        if let Some((old_mean, old_variance)) = running {
            let (momentum, unbiased) = (
                call.number("momentum")?,
                Scalar::from(length as f64 / (length as f64 - 1.0)),
            );
            recipe.map(
                &old_mean,
                "fma(a, c, (1 - c) * b)",
                &[&mean, &old_mean, &momentum],
            )?;
            recipe.map(
                &old_variance,
                "fma(a / d * e, c, (1 - c) * b)",
                &[&squares, &old_variance, &momentum, &length, &unbiased],
            )?;
        }
        (out(1)?, out(2)?, "d")
    };
    let text = format!(
        "w = given(c) ? c : 1; k = {scale_text}; y = given(e) ? e : 0; {}",
        TRANSFORMS[variant]
    );
    recipe.map(
        &call.out(0)?,
        &text,
        &[&input, &mean, &weight, &scale, &named("bias"), &epsilon],
    )
}
