//! The shapes of a sample's tensors: as small as leaves PyTorch's kernels and their orders the same.

use graphfuse_codegen::DType;

use crate::View;
use crate::fuse::lower::call::{is_destination, is_foreach, reduced_axes, results};
use crate::fuse::lower::indexing::indices;
use crate::fuse::lower::reductions::CHUNK;
use crate::fuse::lower::{Family, Nodes};
use crate::fuse::statement::axis;
use crate::ir::statement::Tensor;
use crate::trace::{Arg, Call, Number};

/// Enough for every pair of awkward values, and for full blocks and a last one that lacks one element.
const ELEMENTS: u64 = 8191;
/// The values that a tensor with no dimensions takes, each in a call of its own.
const ROUNDS: u64 = 16;
/// With more rows than this, PyTorch reduces each in the same order.
const ROWS: u64 = 17;
/// Enough results to tell two orders apart, even of three elements.
const RESULTS: u64 = 64;
/// PyTorch's kernels tell no alignment beyond this apart.
const ALIGNMENT: u64 = 32;
/// What a generator is taken to have drawn before a sample.
pub(super) const DRAWN: u64 = 12;

/// A view with another shape, and with the order of axes, the gaps and the repeats that `view` has.
fn reshaped(view: &View, shape: Vec<u64>) -> View {
    let mut order = Vec::from_iter(0..shape.len());
    order.sort_by_key(|&axis| (view.strides[axis], view.shape[axis]));
    let (mut strides, mut old, mut new) = (vec![0; shape.len()], 1, 1);
    for axis in order {
        let stride = view.strides[axis];
        if view.shape[axis] > 1 && stride != old && stride != 0 {
            new += 1 + (stride + 15 - new % 16) % 16;
        }
        strides[axis] = if stride == 0 { 0 } else { new };
        if view.shape[axis] > 1 && stride != 0 {
            (old, new) = (stride * view.shape[axis], new * shape[axis]);
        }
    }
    View {
        shape,
        strides,
        ..view.clone()
    }
}

/// Gives each view of a call its sample's shape and strides.
pub(super) type Reshape<'a> = Box<dyn Fn(&View, bool) -> View + 'a>;

/// The call with the numbers that its sample has, what becomes of its views, and how often it is worth making.
pub(super) fn shrunk<'a>(call: &'a Call, nodes: &Nodes) -> Option<(Call, Reshape<'a>, u64)> {
    let (mut small, same): (_, Reshape) = (call.clone(), Box::new(|it, _| it.clone()));
    let first = || Some(Tensor::of(results(call).first()?)?.view);
    let (reshape, rounds) = match Family::of(&call.overload)? {
        Family::Elementwise => elementwise(call, first()?),
        Family::Glu => (glu(call)?, 1),
        Family::Cat => (cat(call, &first()?)?, 1),
        Family::Reduce => reduce(call, nodes, first()?)?,
        Family::ListNorm => {
            let numel = call.tensor("self")?.view.numel();
            let length = numel.min(4 * CHUNK + numel % CHUNK);
            let cut = move |it: &View, is_result: bool| match is_result {
                true => it.clone(),
                false => View {
                    shape: vec![length],
                    strides: vec![1],
                    ..it.clone()
                },
            };
            (Box::new(cut) as Reshape, ROUNDS)
        }
        Family::LayerNorm => (layer_norm(&mut small).map(|()| same)?, 2),
        Family::BatchNorm => (batch_norm(call, nodes)?, 2),
        Family::Softmax => {
            let shape = first()?.shape;
            let shape = with_few_rows(&shape, &[axis(call.arg("dim"), shape.len())?]);
            (
                Box::new(move |it: &View, _| reshaped(it, shape.clone())) as Reshape,
                ROUNDS,
            )
        }
        Family::GroupNorm | Family::Product => (same, 2),
        Family::NllLoss => (same, ROUNDS),
        Family::Index => (index(call)?, 1),
        Family::Random => {
            small.set("drawn", Arg::Number(Number::Int(DRAWN as i64)));
            (same, 1)
        }
        Family::Transposition => (same, 1),
        Family::Convolution => return None,
    };
    Some((small, reshape, rounds))
}

/// The call with its tensors reshaped, one after another from `end` on. Its floats are at least as `wide`.
pub(super) fn placed(call: &Call, reshape: &Reshape, wide: Option<DType>, end: &mut u64) -> Call {
    let wider = |dtype: &str| {
        let own = DType::named(dtype).filter(|it| it.is_float())?;
        wide.filter(|to| own.size() < to.size())
    };
    let mut place = |view: &mut View, dtype: &mut String, is_result: bool| {
        let alignment = 1 << view.start.trailing_zeros().min(ALIGNMENT.ilog2());
        *view = reshape(view, is_result);
        if let Some(to) = wider(dtype) {
            (view.item_size, *dtype) = (to.size(), to.name().into());
        }
        view.start = *end + alignment.max(u64::from(view.item_size)) % ALIGNMENT;
        *end = view
            .span()
            .map_or(*end, |it| it.end().next_multiple_of(256));
    };
    let name = call.overload.split('.').next().unwrap_or("");
    let is_in_place = name.ends_with('_') && !name.contains("__") || name.contains("::__i");
    let (mut moved, mut destinations) = (call.clone(), Vec::new());
    for (at, (name, arg)) in moved.args.iter_mut().enumerate() {
        let is_destination = is_destination(name) || is_in_place && at == 0;
        if let Arg::Text(dtype) = arg
            && let Some(to) = wider(dtype)
        {
            *dtype = to.name().into();
        }
        arg.change_tensors(&mut |view, dtype| {
            place(view, dtype, is_destination);
            destinations.extend(is_destination.then(|| (view.clone(), dtype.clone())));
        });
    }
    let mut destinations = destinations.into_iter();
    moved
        .result
        .change_tensors(&mut |view, dtype| match destinations.next() {
            Some(given) => (*view, *dtype) = given,
            None => place(view, dtype, true),
        });
    moved
}

/// PyTorch has kernels for operands that are all one run of memory, by their alignment, and one for all others.
fn elementwise<'a>(call: &Call, out: View) -> (Reshape<'a>, u64) {
    let mut views = Vec::new();
    call.each_tensor(|view, dtype| views.push((view.clone(), dtype.to_owned())));
    let steps = |it: &View| {
        Vec::from_iter(
            it.shape
                .iter()
                .zip(&it.strides)
                .filter(|it| *it.0 != 1)
                .map(|it| (*it.0, *it.1)),
        )
    };
    let inputs = call.args.iter().filter(|it| !is_destination(&it.0));
    if !inputs
        .clone()
        .any(|it| matches!(it.1, Arg::Tensor(..) | Arg::List(_)))
    {
        // Its numbers decide the shape.
        return (Box::new(|it, _| it.clone()), 1);
    }
    let views = Vec::from_iter(views.iter().filter(|it| it.0.numel() > 0));
    let is_foreach = is_foreach(call);
    let (is_dense, own) = (out.is_dense(), steps(&out));
    let is_in_step = move |it: &View| is_dense && steps(it) == own;
    // One with no dimensions stays so where that decides its kernel or the promotion.
    let lone = inputs
        .filter_map(|it| Tensor::of(&it.1))
        .filter(|it| it.view.shape.is_empty());
    let takes_scalar =
        is_foreach || call.overload.contains("fill") && call.overload.ends_with(".Tensor");
    let is_alike = views.iter().all(|it| it.0.shape.is_empty())
        || views.iter().all(|it| it.1 == views[0].1 || it.1 == "bool");
    let keeps_scalars = lone.count() > 0 && (takes_scalar || !is_alike);
    // A `_foreach_` kernel has other code for a tensor that it can read in vectors.
    let is_in_vectors = is_foreach && out.numel().is_multiple_of(4);
    let elements = ELEMENTS / if keeps_scalars { 4 } else { 1 } + u64::from(is_in_vectors);
    let has_scalar_lists = is_foreach && out.shape.is_empty();
    let last = views.iter().rev().nth(1).map(|it| it.0.clone());
    let has_destination = call
        .args
        .iter()
        .any(|it| is_destination(&it.0) || it.1 == call.result);
    let reshape = move |it: &View, is_result: bool| {
        let is_scalar = keeps_scalars
            && it.shape.is_empty()
            && !is_result
            && (!has_scalar_lists || Some(it) == last.as_ref());
        match is_scalar || it.numel() == 0 {
            true => it.clone(),
            false => View {
                shape: vec![elements],
                strides: vec![
                    if is_foreach || is_in_step(it) || is_result && !has_destination {
                        1
                    } else {
                        2
                    },
                ],
                ..it.clone()
            },
        }
    };
    (Box::new(reshape), if keeps_scalars { ROUNDS } else { 1 })
}

/// A long axis is cut, and keeps its remainder by 16.
fn cut(length: &u64) -> u64 {
    (*length).min(32 + length % 16)
}

fn cat<'a>(call: &Call, out: &View) -> Option<Reshape<'a>> {
    let (Arg::List(parts), axis) = (
        call.arg("tensors")?,
        axis(call.arg("dim"), out.shape.len())?,
    ) else {
        return None;
    };
    let total = parts
        .iter()
        .filter_map(|it| Tensor::of(it)?.view.shape.get(axis).map(cut))
        .sum();
    Some(Box::new(move |it, is_result| {
        let mut shape = Vec::from_iter(it.shape.iter().map(cut));
        if is_result {
            shape[axis] = total;
        }
        reshaped(it, shape)
    }))
}

fn glu<'a>(call: &Call) -> Option<Reshape<'a>> {
    let input = call.tensor("self")?.view;
    let axis = axis(call.arg("dim"), input.shape.len())?;
    Some(Box::new(move |it, _| {
        let (mut shape, half) = (
            Vec::from_iter(it.shape.iter().map(|&it| it.min(3))),
            input.shape[axis] / 2,
        );
        shape[axis] = (2032 + half % 16) * it.shape[axis] / half;
        reshaped(it, shape)
    }))
}

/// Rows keep their length, and there are just enough of them.
fn with_few_rows(shape: &[u64], axes: &[usize]) -> Vec<u64> {
    let (mut shape, mut rows) = (shape.to_vec(), 1);
    for (_, length) in shape
        .iter_mut()
        .enumerate()
        .rev()
        .filter(|it| !axes.contains(&it.0))
    {
        *length = (*length).min(ROWS.div_ceil(rows));
        rows *= *length;
    }
    shape
}

fn reduce<'a>(call: &Call, nodes: &Nodes, out: View) -> Option<(Reshape<'a>, u64)> {
    let input = call.tensor("self")?;
    let (axes, is_of_columns) = reduced_axes(call, &input)?;
    // Then the number of results decides how each is made.
    if is_of_columns || nodes.is_split() {
        return Some((Box::new(|it, _| it.clone()), RESULTS.div_ceil(out.numel())));
    }
    let shape = with_few_rows(&input.view.shape, &axes);
    let kept = (0..shape.len()).filter(|it| out.shape.len() == shape.len() || !axes.contains(it));
    let result = Vec::from_iter(kept.map(|it| if axes.contains(&it) { 1 } else { shape[it] }));
    let rounds = ROWS.div_ceil(result.iter().product());
    (result.len() == out.shape.len()).then_some(())?;
    Some((
        Box::new(move |it, is_result| {
            reshaped(
                it,
                if is_result {
                    result.clone()
                } else {
                    shape.clone()
                },
            )
        }),
        rounds,
    ))
}

/// Contiguous, with few rows, or with few columns for the gradients of the weight and the bias.
fn layer_norm(call: &mut Call) -> Option<()> {
    let (input, Arg::List(normalised)) =
        (call.tensor("input")?.view, call.arg("normalized_shape")?)
    else {
        return None;
    };
    let length = input.shape[input.shape.len().checked_sub(normalised.len())?..]
        .iter()
        .product::<u64>();
    let rows = input.numel().checked_div(length)?;
    let (rows, length) = match call.out(0) {
        Some(_) => (rows.min(ROWS), length),
        None => (rows, length.min(RESULTS + length % 32)),
    };
    let (is_backward, mut results) = (call.arg("grad_out").is_some(), 0..);
    let shaped = |arg: &mut Arg, shape: &[u64]| {
        *arg = Tensor::of(arg).map_or(arg.clone(), |it| {
            (&Tensor::contiguous(it.view.start, shape, it.dtype)).into()
        });
    };
    call.set(
        "normalized_shape",
        Arg::List(vec![Arg::Number(Number::Int(length as i64))]),
    );
    for (name, arg) in &mut call.args {
        match &**name {
            "weight" | "bias" => shaped(arg, &[length]),
            "mean" | "rstd" => shaped(arg, &[rows, 1]),
            _ => shaped(arg, &[rows, length]),
        }
    }
    let Arg::List(all) = &mut call.result else {
        return None;
    };
    for arg in all {
        match results.next() {
            Some(0) => shaped(arg, &[rows, length]),
            _ if is_backward => shaped(arg, &[length]),
            _ => shaped(arg, &[rows, 1]),
        }
    }
    Some(())
}

/// A channel keeps its size only where that decides the order of its statistics.
fn batch_norm<'a>(call: &Call, nodes: &Nodes) -> Option<Reshape<'a>> {
    let (input, is_reduced) = (call.tensor("input")?.view, nodes.decide_an_order());
    let channels = *input.shape.get(1)?;
    let most = if is_reduced {
        ((1 << 18) * channels / input.numel().max(1)).clamp(4, 40)
    } else {
        40
    };
    Some(Box::new(move |it, _| {
        let length = |axis: usize| match it.shape[axis] {
            length if axis == 1 || it.shape.len() == 1 => length.min(most),
            length if is_reduced => length,
            length => length.min(5 + axis as u64),
        };
        reshaped(it, (0..it.shape.len()).map(length).collect())
    }))
}

/// Every axis is cut alike, so the shapes still fit one another.
fn index<'a>(call: &Call) -> Option<Reshape<'a>> {
    let (whole, (_, axis)) = (call.tensor("self")?.view, indices(call)?);
    let is_written = call.arg("source").is_some();
    // A shorter axis must stay so, which its remainder might not.
    let longest = move |it: &View| is_written && it.shape == whole.shape;
    Some(Box::new(move |it, _| {
        let mut shape = Vec::from_iter(it.shape.iter().map(cut));
        if longest(it) {
            shape[axis] = it.shape[axis].min(48);
        }
        reshaped(it, shape)
    }))
}
