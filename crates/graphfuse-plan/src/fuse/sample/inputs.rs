//! The values that a formula is tried on.

use fastrand::Rng;
use graphfuse_codegen::{Bytes, DType, Memory, Scalar};

use crate::fuse::lower::Family;
use crate::fuse::lower::call::{base_name, reduced_axes};
use crate::fuse::lower::indexing::indices;
use crate::ir::statement::Tensor;
use crate::trace::{Arg, Call, Number};

/// Where formulas branch or saturate. Each is tried with both signs, and the first four with both neighbours.
const EDGES: [f64; 14] = [
    0.0,
    1.0,
    3.0,
    0.5,
    2.0,
    6.0,
    1.5,
    2.5,
    20.0,
    88.5,
    104.0,
    3e9,
    1e19,
    f64::INFINITY,
];

/// Gives each tensor among the call's arguments its values.
pub(super) fn fill(memory: &mut Memory, call: &Call, family: Family, round: u64) {
    let (mut tensors, mut numbers) = (Vec::new(), Vec::new());
    let mut open = Vec::from_iter(call.args.iter().rev().map(|it| (&*it.0, &it.1)));
    while let Some((name, arg)) = open.pop() {
        match arg {
            Arg::List(all) => open.extend(all.iter().rev().map(|it| (name, it))),
            Arg::Number(Number::Float(it)) | Arg::HostScalar(Number::Float(it), _) => {
                numbers.push(f64::from_bits(*it))
            }
            Arg::Number(Number::Int(it)) | Arg::HostScalar(Number::Int(it), _) => {
                numbers.push(*it as f64)
            }
            _ => tensors.extend(Tensor::of(arg).map(|it| (name, it))),
        }
    }
    numbers.retain(|it| !EDGES[..4].contains(&it.abs()));
    numbers.truncate(3);
    let has_doubles = tensors.iter().any(|it| it.1.dtype == DType::F64);
    let (largest, mut rng) = (
        tensors
            .iter()
            .map(|it| it.1.view.numel())
            .max()
            .unwrap_or(0),
        Rng::with_seed(round),
    );
    for (place, (name, tensor)) in (0..).zip(tensors) {
        let (dtype, awkward) = (tensor.dtype, awkward(tensor.dtype, &numbers));
        let mut it = Filler {
            memory,
            tensor,
            awkward,
            rng: &mut rng,
            round,
        };
        match (family, name) {
            (Family::Elementwise | Family::Glu | Family::Cat, _) => {
                it.in_pairs(family, place, has_doubles)
            }
            (Family::Index, "index" | "indices") => it.with_indices(call),
            (Family::NllLoss, "target") => {
                let (classes, ignored) = (
                    call.tensor("self").map_or(1, |it| it.view.shape[1]),
                    call.number("ignore_index"),
                );
                it.each(|it, _| {
                    ignored
                        .filter(|_| it.rng.u8(..8) == 0)
                        .unwrap_or(Scalar::new(dtype, it.rng.u64(..classes)))
                });
            }
            // This one's sum with what is drawn carries into the upper half of the counter.
            (Family::Random, "offset") => it.each(|_, _| ((5i64 << 34) - 16).into()),
            (Family::Random, "p") => it.each(|it, at| {
                if at % 50 < 2 {
                    (at % 50) as f64
                } else {
                    it.rng.f64()
                }
                .into()
            }),
            (Family::Random | Family::Index | Family::Transposition, _) => it.with_any_bits(),
            (Family::Reduce, _) => it.in_rows(call),
            (Family::Product, "mat2") => it.for_a_product(&[1, 0], true),
            (Family::Product, _) if name == "mat1" || call.arg("mat1").is_none() => {
                it.for_a_product(&[0, 1], false)
            }
            // Statistics, weights and biases.
            _ if it.tensor.view.numel() < largest => it.each(|it, _| (it.rng.f64() * 3.0).into()),
            _ => it.each(|it, _| it.rarely_awkward(largest).unwrap_or(it.spread())),
        }
    }
}

struct Filler<'a> {
    memory: &'a mut Memory,
    tensor: Tensor,
    awkward: Vec<Scalar>,
    rng: &'a mut Rng,
    round: u64,
}

impl Filler<'_> {
    /// With the last axis changing fastest.
    fn each(&mut self, mut value: impl FnMut(&mut Self, u64) -> Scalar) {
        let (mut lines, dtype) = (self.tensor.view.clone(), self.tensor.dtype);
        let (length, step) = (
            lines.shape.pop().unwrap_or(1),
            lines.strides.pop().unwrap_or(0) * u64::from(dtype.size()),
        );
        for (line, first) in (0..).zip(lines.addresses()) {
            for at in 0..length {
                let value = value(self, line * length + at).cast(dtype);
                self.memory.write(first + at * step, value);
            }
        }
    }

    fn any_awkward(&mut self) -> Scalar {
        self.awkward[self.rng.usize(..self.awkward.len())]
    }

    /// One such value spoils a whole row, so every other round has about three among `count`.
    fn rarely_awkward(&mut self, count: u64) -> Option<Scalar> {
        (self.round % 2 == 1 && self.rng.u64(..count.max(12)) < 3).then(|| self.any_awkward())
    }

    /// Of many sizes, so that a few decide each sum, and the order shows.
    fn spread(&mut self) -> Scalar {
        let size = self.rng.u16(..).leading_zeros();
        ((self.rng.f64() - 0.4) * f64::from(2 + size * size)).into()
    }

    fn with_any_bits(&mut self) {
        if let Some(span) = self.tensor.view.span() {
            self.rng.fill(
                &mut self.memory.bytes[(span.start() - self.memory.start) as usize..]
                    [..span.bytes() as usize],
            );
            let first = self
                .tensor
                .view
                .addresses()
                .step_by(2)
                .zip(&self.awkward)
                .filter(|_| span.bytes() > 8);
            first.for_each(|(address, &value)| self.memory.write(address, value));
        }
    }

    /// Every two tensors get every pair of awkward values.
    fn in_pairs(&mut self, family: Family, place: u64, has_doubles: bool) {
        // A prime, so that the third tensor and those after it also meet each of the others in every pair.
        const SIDE: u64 = 73;
        let (dtype, count, round) = (self.tensor.dtype, self.tensor.view.numel(), self.round);
        let pick = |it: &Self, at: u64| it.awkward[(at % SIDE) as usize % it.awkward.len()];
        self.each(|it, at| match family {
            Family::Elementwise if count == 1 && round % 2 == 1 => it.any_awkward(),
            Family::Elementwise if count > 1 && at < (SIDE * SIDE).min(count * 2 / 3) => {
                match place {
                    0 => pick(it, at),
                    _ => pick(it, at / SIDE + round * 19 + (place - 1) * at),
                }
            }
            // Which of two NaNs a double keeps may differ from one place in PyTorch's unrolled loops to the next.
            Family::Elementwise | Family::Glu
                if has_doubles && dtype.is_float() && count > 1 && it.rng.u8(..3) == 0 =>
            {
                it.any_nan()
            }
            Family::Glu if it.rng.u8(..3) == 0 => it.any_awkward(),
            Family::Cat if at % 2 == 0 => pick(it, at / 2 + 7 * place),
            _ => ordinary(dtype, it.rng),
        });
    }

    fn any_nan(&mut self) -> Scalar {
        let dtype = self.tensor.dtype;
        Scalar::new(
            dtype,
            Scalar::from(f64::INFINITY).cast(dtype).bits | self.rng.u64(..) | 1,
        )
    }

    /// In range, and all different where they say what is written.
    fn with_indices(&mut self, call: &Call) {
        let length = call
            .tensor("self")
            .zip(indices(call))
            .map_or(1, |(whole, it)| whole.view.shape[it.1]) as i64;
        let mut all = Vec::from_iter(if call.arg("indices").is_some() {
            -length..length
        } else {
            0..length
        });
        self.rng.shuffle(&mut all);
        self.each(|_, at| all[at as usize % all.len()].into());
    }

    fn in_rows(&mut self, call: &Call) {
        let (axes, name) = (
            reduced_axes(call, &self.tensor).unwrap_or_default().0,
            base_name(&call.overload).unwrap_or(""),
        );
        let (count, length) = (
            self.tensor.view.numel(),
            axes.iter()
                .map(|&it| self.tensor.view.shape[it])
                .product::<u64>(),
        );
        let kept = (0..self.tensor.view.shape.len()).filter(|it| !axes.contains(it));
        self.tensor = self
            .tensor
            .arranged(kept.chain(axes.iter().copied()).map(Some));
        let (dtype, mut earlier) = (self.tensor.dtype, 0.0);
        self.each(|it, at| {
            let (kind, is_rare) = (
                (at / length + it.round) % 4,
                it.rng.u64(..length.max(8)) < 3,
            );
            match name {
                "all" | "any" if is_rare && kind == 3 => it.any_awkward(),
                "all" | "any" => ((name == "all") != (is_rare && kind == 1)).into(),
                _ if !dtype.is_float() => ordinary(dtype, it.rng),
                "sum" | "mean" | "linalg_vector_norm"
                    if kind == 3 && count > 8 && it.rng.u64(..count) < 8 =>
                {
                    it.any_awkward()
                }
                // Large values that cancel leave only the errors of rounding, which show the order even in 16 bits.
                "sum" | "mean" if at % 4 == 2 => (-earlier).into(),
                "sum" | "mean" if at % 4 == 1 => {
                    earlier = Scalar::from((it.rng.f64() - 0.5) * 16384.0)
                        .cast(dtype)
                        .to_f64();
                    earlier.into()
                }
                "sum" | "mean" => ((it.rng.f64() - 0.5) / 64.0).into(),
                "linalg_vector_norm" => it.spread(),
                // Which of several NaNs or zeros is the extreme shows the order.
                _ if kind == 0 && is_rare => it.any_nan(),
                _ if kind == 1 || kind == 2 && !is_rare => [0.0, -0.0][it.rng.usize(..2)].into(),
                _ => it.spread(),
            }
        });
    }

    /// `axes` end with the one that is summed. In the first round, three in four terms are large, and cancel with one at
    /// the other end. That leaves the errors of rounding, which show the order.
    fn for_a_product(&mut self, axes: &[usize], is_weights: bool) {
        self.tensor = self.tensor.arranged(axes.iter().map(|&it| Some(it)));
        let (count, depth) = (self.tensor.view.numel(), self.tensor.view.shape[1]);
        let mut line = vec![0.0; depth as usize];
        self.each(|it, at| {
            let (own, value) = ((at % depth) as usize, it.rng.f64() - 0.5);
            let other = depth as usize - 1 - own;
            line[own] = match (it.round, is_weights) {
                (1.., true) => return it.rarely_awkward(count / 8).unwrap_or(value.into()),
                (1.., false) => value,
                _ if own.min(other) % 4 == 0 => value / 4.0,
                (_, true) if own > other => -line[other],
                (_, false) if own > other => line[other],
                _ => value * 256.0,
            };
            line[own].into()
        });
    }
}

fn ordinary(dtype: DType, rng: &mut Rng) -> Scalar {
    match rng.u8(..8) {
        _ if dtype == DType::Bool => rng.bool().into(),
        0 => Scalar::new(dtype, rng.u64(..)),
        _ if !dtype.is_float() => Scalar::from(rng.i64(-70..70)).cast(dtype),
        1 | 2 => Scalar::from(rng.f64()).cast(dtype),
        _ => Scalar::from((rng.f64() - 0.5) * 2f64.powi(rng.i32(-3..6))).cast(dtype),
    }
}

/// NaNs with payloads, infinities, signed zeros, subnormals, the ends of the range, and each side of every edge.
fn awkward(dtype: DType, numbers: &[f64]) -> Vec<Scalar> {
    if dtype == DType::Bool {
        return [0, 1, 1, 0, 2, 0, 255]
            .map(|it| Scalar::new(dtype, it))
            .into();
    }
    let (bits, sign) = (
        |it: f64| Scalar::from(it).cast(dtype).bits,
        1u64 << (8 * dtype.size() - 1),
    );
    let near = EDGES[..4].iter().chain(numbers).map(|it| bits(it.abs()));
    let mut all = Vec::from_iter(near.flat_map(|it| [it, it + 1, it.saturating_sub(1)]));
    all.extend(EDGES[4..].iter().map(|&it| bits(it)));
    match dtype.is_float() {
        true => {
            let infinity = bits(f64::INFINITY);
            all.extend([
                infinity - 1,
                infinity + 1,
                bits(f64::NAN),
                sign - 2,
                infinity & infinity.wrapping_neg(),
            ]);
        }
        false => all.extend([7, 8, 31, 32, 64]),
    }
    let negated = |it: u64| {
        if dtype.is_float() {
            it ^ sign
        } else {
            it.wrapping_neg()
        }
    };
    let mut all = Vec::from_iter(
        all.into_iter()
            .flat_map(|it| [it, negated(it)])
            .map(|it| Scalar::new(dtype, it)),
    );
    all.push(Scalar::new(dtype, sign));
    all
}
