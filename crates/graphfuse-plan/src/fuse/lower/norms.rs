//! Layer, RMS and group norms, forward and backward.

use graphfuse_codegen::{DType, Scalar};

use super::family::Deciding;
use super::recipe::{Recipe, Reducer, Rows, block_tree, halves};
use crate::ir::reduction::Order;
use crate::ir::statement::Tensor;
use crate::trace::{Arg, Call};

/// A float counts no further.
pub(super) const MOST_COUNTED: u64 = 1 << 24;
/// Welford's mean, sum of squared deviations and count, as batch norm and group norm update them.
pub(super) const WELFORD_STEP: &str =
    "d = a - s; m = s + d / (u + 1); m # fma(d, a - m, t) # u + 1";

/// Also RMS norm, which has no mean and no bias.
pub(super) fn layer_norm(
    recipe: &mut Recipe,
    call: &Call,
    kernel: Deciding,
    variant: usize,
) -> Option<()> {
    const LANES: u32 = 128;
    let (input, Arg::List(normalised)) = (call.tensor("input")?, call.arg("normalized_shape")?)
    else {
        return None;
    };
    let (shape, weight, has_mean) = (
        &input.view.shape,
        call.tensor("weight"),
        !call.overload.contains("rms"),
    );
    let all = Vec::from_iter(0..shape.len());
    let (leading, axes) = all.split_at(shape.len().checked_sub(normalised.len())?);
    let length = shape[leading.len()..].iter().product::<u64>();
    let rows = |tree: Vec<u32>| {
        let is_known = length.is_multiple_of(4) && length < MOST_COUNTED;
        is_known.then(|| Rows {
            shape,
            axes,
            order: Order::of_line(length, LANES, 4, tree),
        })
    };

    let Some(gradient) = call.tensor("grad_out") else {
        let (rows, scale) = (
            rows(vec![4, 3, 2, 1, 0, 6, 5])?,
            call.out(1 + usize::from(has_mean))?,
        );
        let least = [DType::F32, input.dtype][variant];
        let epsilon = call.number("eps").or(epsilon_of(least))?;
        let (mean, squares) = if has_mean {
            let reducer = Reducer::from_zero(
                "d = a - s; m = fma(d, 1 / (u + 1), s); m # fma(d, a - m, t) # u + 1",
                "n = u + x; k = u * (1 / n); d = s - v; \
                 n > 0 ? fma(v, x * (1 / n), k * s) : 0 # n > 0 ? fma(k, x * (d * d), t + w) : 0 # n",
            );
            let [mean, squares] = recipe.reduce(&rows, reducer, &[&input])?;
            recipe.map(&call.out(1)?, "a", &[&mean])?;
            (Some(mean), squares)
        } else {
            let [squares] = recipe.reduce(&rows, Reducer::sums("fma(a, a, s)"), &[&input])?;
            (None, squares)
        };
        recipe.map(&scale, "rsqrt(a / b + c)", &[&squares, &length, &epsilon])?;
        let text = "x = given(b) ? a - b : a; \
                    given(d) ? (given(e) ? fma(d, c * x, e) : d * (c * x)) : given(e) ? fma(c, x, e) : c * x";
        return recipe.map(
            &call.out(0)?,
            text,
            &[&input, &mean, &scale, &weight, &call.tensor("bias")],
        );
    };

    let (mean, scale) = (call.tensor("mean"), call.tensor("rstd")?);
    let Some(out) = call.out(0) else {
        let (count, lanes) = (input.view.numel() / length, kernel.block[1]);
        // A lane takes eight neighbouring rows at once.
        let order = Order::of_line(count, lanes, 8, halves(lanes));
        let reducer = Reducer::sums("fma(d, b * (given(c) ? a - c : a), s) # t + b");
        let sums: [_; 2] = recipe.reduce(
            &Rows {
                shape,
                axes: leading,
                order,
            },
            reducer,
            &[&input, &gradient, &mean, &scale],
        )?;
        let mut wanted = sums
            .iter()
            .zip(1..)
            .filter_map(|(sum, at)| Some((sum, call.out(at)?)));
        return wanted
            .try_for_each(|(sum, out)| recipe.map(&out.broadcast(&sum.view.shape)?, "a", &[sum]));
    };
    let reducer =
        Reducer::sums("g = given(e) ? b * e : b; fma(d, g * (given(c) ? a - c : a), s) # t + g");
    let [dot, sum] = recipe.reduce(
        &rows(block_tree(LANES).collect())?,
        reducer,
        &[&input, &gradient, &mean, &scale, &weight],
    )?;
    let (first, second) = [("b", "e"), ("e", "b")][variant];
    let text = format!(
        "p = -((given(c) ? a - c : a) * d * f); q = given(e) ? fma({first}, h * {second}, p) : fma(b, h, p); \
         (given(c) ? q - g : q) * (1 / h * d)"
    );
    recipe.map(
        &out,
        &text,
        &[
            &input, &gradient, &mean, &scale, &weight, &dot, &sum, &length,
        ],
    )
}

fn epsilon_of(dtype: DType) -> Option<Scalar> {
    let one = Scalar::from(1.0).cast(dtype);
    dtype
        .is_float()
        .then(|| (Scalar::new(dtype, one.bits + 1).to_f64() - 1.0).into())
}

/// The variant's first bit says whether the statistics are used before they are rounded, and its second which of two
/// products is contracted.
pub(super) fn group_norm(
    recipe: &mut Recipe,
    call: &Call,
    kernel: Deciding,
    variant: usize,
) -> Option<()> {
    let [batch, channels, area, groups] =
        ["N", "C", "HxW", "group"].map(|it| call.number(it).map(|it| it.bits));
    let (batch, area, groups) = (batch?, area.filter(|&it| it > 1)?, groups?);
    let each = channels?.checked_div(groups)?;
    let shape = &[batch, groups, each, area];
    let [by_group, by_channel, weights] = [
        [batch, groups, 1, 1],
        [batch, groups, each, 1],
        [1, groups, each, 1],
    ];
    let optional = |it: Option<Tensor>, shape: &[u64]| {
        it.map_or(Some(None), |it| it.reshaped(shape).map(Some))
    };
    let (input, weight) = (
        call.tensor("input")?.reshaped(shape)?,
        optional(call.tensor("weight"), &weights)?,
    );
    let (lanes, length) = (
        kernel.block[0],
        Some(each * area).filter(|&it| it < MOST_COUNTED)?,
    );
    let order = |length, lanes| Order::of_line(length, lanes, 1, block_tree(lanes));

    let Some(gradient) = call.tensor("grad_out") else {
        let reducer = Reducer::from_zero(
            WELFORD_STEP,
            "d = v - s; k = x / (u + x); u == 0 ? v : x == 0 ? s : fma(d, k, s) \
             # u == 0 ? w : x == 0 ? t : fma(d * d * u, k, t + w) # u + x",
        );
        let [wide_mean, squares] = recipe.reduce(
            &Rows {
                shape,
                axes: &[2, 3],
                order: order(length, lanes),
            },
            reducer,
            &[&input],
        )?;
        let wide_scale = recipe.partial(
            &by_group,
            "rsqrt(a / b + c)",
            &[&squares, &length, &call.number("eps")?.cast(input.dtype)],
        )?;
        let (mean, scale) = (
            call.out(1)?.reshaped(&by_group)?,
            call.out(2)?.reshaped(&by_group)?,
        );
        recipe.map(&mean, "a", &[&wide_mean])?;
        recipe.map(&scale, "a", &[&wide_scale])?;
        let (mean, scale) = if variant.is_multiple_of(2) {
            (mean, scale)
        } else {
            (wide_mean, wide_scale)
        };
        let shift = ["(given(e) ? e : 0) - k * b", "fma(-k, b, given(e) ? e : 0)"][variant / 2];
        let text = format!(
            "k = given(d) ? c * d : c; given(d) || given(e) ? fma(k, a, {shift}) : (a - b) * c"
        );
        let bias = optional(call.tensor("bias"), &weights)?;
        return recipe.map(
            &call.out(0)?.reshaped(shape)?,
            &text,
            &[&input, &mean, &scale, &weight, &bias],
        );
    };

    let (mean, scale) = (
        call.tensor("mean")?.reshaped(&by_group)?,
        call.tensor("rstd")?.reshaped(&by_group)?,
    );
    let (gradient, rows) = (
        gradient.reshaped(shape)?,
        Rows {
            shape,
            axes: &[3],
            order: order(area, lanes),
        },
    );
    let [dots, sums] = recipe.reduce(
        &rows,
        Reducer::sums("fma(b, a, s) # t + b"),
        &[&input, &gradient],
    )?;
    if let Some(out) = call.out(0) {
        let rows = Rows {
            shape: &by_channel,
            axes: &[2],
            order: order(each, if each < 512 { 32 } else { 512 }),
        };
        let reducer = Reducer::sums("k = given(c) ? c : 1; fma(a, k, s) # fma(b, k, t)");
        let [dot, sum] = recipe.reduce(&rows, reducer, &[&dots, &sums, &weight])?;
        let slope = recipe.partial(
            &by_group,
            "fma(c, b, -a) * d * d * d * (1 / e)",
            &[&dot, &sum, &mean, &scale, &length],
        )?;
        let shift = recipe.partial(
            &by_group,
            "fma(a, -c, -(d * b * (1 / e)))",
            &[&slope, &sum, &mean, &scale, &length],
        )?;
        let text = ["fma(k, b, e * a) + f", "fma(e, a, k * b) + f"][variant / 2];
        let text = format!("k = given(d) ? c * d : c; {text}");
        recipe.map(
            &out.reshaped(shape)?,
            &text,
            &[&input, &gradient, &scale, &weight, &slope, &shift],
        )?;
    }
    if call.out(1).or(call.out(2)).is_some() {
        let rows = Rows {
            shape: &by_channel,
            axes: &[0],
            order: Order::of_line(batch, 1, 1, []),
        };
        let reducer = Reducer::sums("fma(fma(b, -c, a), d, s) # t + b");
        let totals: [_; 2] = recipe.reduce(&rows, reducer, &[&dots, &sums, &mean, &scale])?;
        let mut wanted = totals
            .iter()
            .zip(1..)
            .filter_map(|(total, at)| Some((total, call.out(at)?)));
        wanted.try_for_each(|(total, out)| recipe.map(&out.reshaped(&weights)?, "a", &[total]))?;
    }
    Some(())
}
