//! Sums, means, extremes and norms, in the orders that `Reduce.cuh` and `MultiTensorApply.cuh` in PyTorch's headers have.

use graphfuse_codegen::{DType, Scalar};

use super::call::{base_name, reduced_axes};
use super::family::{Deciding, Nodes};
use super::recipe::{Recipe, Reducer, Rows, block_tree, halves};
use crate::ir::reduction::{Ends, Order};
use crate::ir::statement::Tensor;
use crate::trace::Call;

/// From this length on, PyTorch reads a row in vectors.
const VECTORISED_ROW: u64 = 128;
/// The elements that one block takes of a tensor in a list.
pub(in crate::fuse) const CHUNK: u64 = 1 << 16;

/// The type that it computes in, its first states, its step, its join and its result. `b` is a mean's factor.
fn formulas(call: &Call, input: DType, out: DType) -> Option<(DType, Vec<Scalar>, [String; 3])> {
    let name = base_name(&call.overload)?;
    let (is_max, wide) = (name.ends_with("max"), out.computed_in());
    let top = (1 << (8 * input.size() - u8::from(input != DType::U8))) - 1i128;
    let last = match input.is_float() {
        true => Scalar::from(if is_max {
            f64::NEG_INFINITY
        } else {
            f64::INFINITY
        }),
        false if input == DType::Bool => (!is_max).into(),
        false if is_max => (if input == DType::U8 { 0 } else { !(top as i64) }).into(),
        false => (top as i64).into(),
    };
    let (beats, zero) = (if is_max { '>' } else { '<' }, vec![Scalar::new(wide, 0)]);
    let texts = |step: &str, join: &str, result: &str| [step, join, result].map(String::from);
    Some(match name {
        "sum" if out != DType::Bool => (wide, zero, texts("s + a", "s + v", "s")),
        "mean" => (wide, zero, texts("s + a", "s + v", "s * b")),
        "linalg_vector_norm" | "norm" => match call.number("ord")?.to_f64() {
            2.0 => (wide, zero, texts("fma(a, a, s)", "s + v", "sqrt(s)")),
            1.0 => (wide, zero, texts("s + abs(a)", "s + v", "s")),
            _ => return None,
        },
        "all" => (
            DType::Bool,
            vec![true.into()],
            texts("s && a", "s && v", "s"),
        ),
        "any" => (
            DType::Bool,
            vec![false.into()],
            texts("s || a", "s || v", "s"),
        ),
        "argmax" | "argmin" => {
            let pick = |value: &str, place: &str| {
                format!(
                    "k = s != s ? {value} == {value} || raw(t) < {place} : s == {value} ? raw(t) < {place} : s {beats} {value}; \
                     k ? s : {value} # k ? raw(t) : {place}"
                )
            };
            let start = vec![last.cast(input.computed_in()), 0i64.into()];
            (
                input.computed_in(),
                start,
                texts(&pick("a", "position"), &pick("v", "raw(w)"), "raw(t)"),
            )
        }
        "amax" | "amin" | "max" | "min" => {
            let pick = |other: char| format!("s != s || s {beats} {other} ? s : {other}");
            (
                input,
                vec![last.cast(input)],
                texts(&pick('a'), &pick('v'), "s"),
            )
        }
        _ => return None,
    })
}

/// PyTorch's kernels read a row in vectors of 16 bytes, which is variant 0, or of four elements.
pub(super) fn reduce(
    recipe: &mut Recipe,
    call: &Call,
    nodes: &Nodes,
    variant: usize,
) -> Option<()> {
    let (input, out) = (call.tensor("self")?, call.out(0)?);
    let ((axes, is_of_columns), shape) = (reduced_axes(call, &input)?, &input.view.shape);
    let Deciding {
        block: [across, down],
        grid: [has_own_blocks, blocks],
        ..
    } = nodes.deciding?;
    // A copy of floats would have another layout, and so another order.
    let is_direct = nodes.names.iter().all(|it| !it.contains("elementwise"));
    let (common, start, [step, join, result]) = formulas(call, input.dtype, out.dtype)?;
    (is_direct || !common.is_float()).then_some(())?;
    let length = axes.iter().map(|&it| shape[it]).product::<u64>();
    let (across, down) = match is_of_columns {
        true if length >= u64::from(16 * down).min(256) => (1, down),
        true => (1, 1),
        false => (across, if has_own_blocks == 1 { down } else { 1 }),
    };
    // A NaN in bfloat16 loses its payload on the way through some of a row's lanes, and not through others.
    (common != DType::BF16 || across == 1).then_some(())?;
    let (lanes, blocks) = (across * down, u64::from(blocks));
    let is_run = input
        .arranged(axes.iter().map(|&it| Some(it)))
        .reshaped(&[length])
        .is_some();
    // The number of an element goes by its axes, and not by their strides.
    (start.len() == 1 || blocks == 1 && (axes.len() == 1 || axes.is_sorted() && is_run))
        .then_some(())?;
    let upper = halves(down).map(|it| it + across.ilog2());
    let mut order = Order {
        sets: 4,
        blocks,
        ..Order::of_line(length, lanes, 1, halves(across).chain(upper.clone()))
    };
    if is_run && !is_of_columns && length >= VECTORISED_ROW {
        let run = [16 / u64::from(input.dtype.size()), 4][variant].clamp(2, 8);
        (u64::from(lanes) >= run).then_some(())?;
        order = Order {
            run,
            sets: run,
            ends: Ends::Aligned,
            ..order
        };
    }

    let (rows, reducer) = (
        Rows {
            shape,
            axes: &axes,
            order,
        },
        Reducer {
            start: &start,
            step: &step,
            join: &join,
        },
    );
    let (kept, count) = (rows.kept(), out.view.numel());
    let mut longer = (0..out.view.shape.len()).filter(|&it| out.view.shape[it] > 1);
    let out = out.arranged(
        kept.iter()
            .map(|&it| if it > 1 { longer.next() } else { None }),
    );
    (out.view.shape == kept).then_some(())?;
    let factor = Scalar::from(count as f32 / (count * length) as f32);
    recipe.common = common;
    if blocks == 1 {
        return recipe.reduce_into((&out, &result), &rows, reducer, &[&input, &factor]);
    }
    let shares = recipe.temporary(&[&[blocks][..], &kept].concat(), common);
    recipe.reduce_into((&shares, "s"), &rows, reducer, &[&input])?;
    let order = Order::of_line(blocks, lanes, 1, upper.chain(halves(across)));
    let (rows, step) = (
        Rows {
            shape: &shares.view.shape,
            axes: &[0],
            order,
        },
        join.replace('v', "a"),
    );
    let out = out.arranged([None].into_iter().chain((0..kept.len()).map(Some)));
    recipe.reduce_into(
        (&out, &result),
        &rows,
        Reducer {
            step: &step,
            ..reducer
        },
        &[&shares, &factor],
    )
}

/// One tensor's part of `_foreach_norm`: a block sums each chunk, and another sums those.
pub(super) fn list_norm(recipe: &mut Recipe, call: &Call) -> Option<()> {
    const LANES: u32 = 512;
    let (input, out) = (
        call.tensor("self").filter(|it| it.view.is_dense())?,
        call.out(0)?,
    );
    let (_, _, [step, _, result]) =
        formulas(call, input.dtype, out.dtype).filter(|_| input.dtype.is_float())?;
    let (numel, size) = (input.view.numel(), u64::from(input.view.item_size));
    let run = if numel.is_multiple_of(4) && input.view.start.is_multiple_of(4 * size) {
        4
    } else {
        1
    };
    let shares = recipe.temporary(&[numel.div_ceil(CHUNK), 1], DType::F32);
    for (first, chunks, length) in [(0, numel / CHUNK, CHUNK), (numel / CHUNK, 1, numel % CHUNK)] {
        if chunks * length > 0 {
            let part = Tensor::contiguous(
                input.view.start + first * CHUNK * size,
                &[chunks, length],
                input.dtype,
            );
            let order = Order {
                sets: 4,
                ..Order::of_line(length, LANES, run, block_tree(LANES))
            };
            let (rows, to) = (
                Rows {
                    shape: &part.view.shape,
                    axes: &[1],
                    order,
                },
                shares.narrowed(0, first, chunks),
            );
            recipe.reduce_into((&to, "s"), &rows, Reducer::sums(&step), &[&part])?;
        }
    }
    let order = Order::of_line(shares.view.numel(), LANES, 1, block_tree(LANES));
    let rows = Rows {
        shape: &shares.view.shape,
        axes: &[0],
        order,
    };
    recipe.reduce_into(
        (&out.reshaped(&[1, 1])?, &result),
        &rows,
        Reducer::sums("s + a"),
        &[&shares],
    )
}
