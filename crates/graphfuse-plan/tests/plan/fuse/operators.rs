//! The model's norms, lookups and products. Each does what the threads of PyTorch's kernel do, one after another.

use graphfuse_codegen::{Bytes, DType, Scalar};
use graphfuse_plan::fuse::Tensor;
use graphfuse_plan::graph::Kernel;
use graphfuse_plan::trace::{Arg, Number};

use super::program::{Program, arg, integer, number, sliced, viewed};

fn kernel(name: &str, [across, down]: [u32; 2], blocks: u32) -> Kernel {
    Kernel {
        name: name.into(),
        block: [across, down, 1],
        grid: [1, blocks, 1],
        ..Kernel::default()
    }
}

/// Each of the first half takes in its partner in the second, until one is left.
fn halved<T: Copy>(lanes: &[T], join: impl Fn(T, T) -> T) -> T {
    let mut lanes = lanes.to_vec();
    while lanes.len() > 1 {
        let upper = lanes.split_off(lanes.len() / 2);
        lanes = lanes
            .into_iter()
            .zip(upper)
            .map(|(a, b)| join(a, b))
            .collect();
    }
    lanes[0]
}

/// What each of so many lanes makes of the runs that it takes in turn.
fn shares<T: Copy, S: Copy>(
    row: &[T],
    [lanes, run]: [usize; 2],
    start: S,
    step: impl Fn(S, T) -> S,
) -> Vec<S> {
    let share = |lane| {
        row.chunks(run)
            .skip(lane)
            .step_by(lanes)
            .flatten()
            .fold(start, |state, &it| step(state, it))
    };
    (0..lanes).map(share).collect()
}

impl Program {
    fn floats(&self, of: &Tensor) -> Vec<f32> {
        of.view
            .addresses()
            .map(|it| self.memory.read(it, of.dtype).to_f64() as f32)
            .collect()
    }

    fn put(&mut self, to: &Tensor, values: impl IntoIterator<Item = f32>) {
        for (address, value) in to.view.addresses().zip(values) {
            self.memory
                .write(address, Scalar::from(value).cast(to.dtype));
        }
    }

    /// An input with different numbers below `end`, unless there are too few.
    pub fn indices(&mut self, count: u64, end: u64) -> Tensor {
        let (tensor, mut all) = (
            self.input(&[count], DType::I64),
            Vec::from_iter(0..end as i64),
        );
        self.rng.shuffle(&mut all);
        for (address, &value) in tensor.view.addresses().zip(all.iter().cycle()) {
            self.before.write(address, value.into());
            self.memory.write(address, value.into());
        }
        tensor
    }

    /// Between each place of `few` along the axis, and the one of `many` that the index names.
    fn move_slices(&mut self, [few, many, index]: [&Tensor; 3], axis: usize, is_stored: bool) {
        for (at, place) in (0..).zip(self.floats(index)) {
            let mut pair = [
                sliced(few, axis, at, 1, 1),
                sliced(many, axis, place as u64, 1, 1),
            ];
            pair.rotate_left(is_stored.into());
            for (to, from) in pair[0].view.addresses().zip(pair[1].view.addresses()) {
                self.memory.write(to, self.memory.read(from, few.dtype));
            }
        }
    }

    pub fn index_select(&mut self, table: &Tensor, axis: usize, index: &Tensor) -> Tensor {
        let mut shape = table.view.shape.clone();
        shape[axis] = index.view.numel();
        let out = self.empty(&shape, table.dtype);
        self.move_slices([&out, table, index], axis, false);
        let args = [
            ("self", arg(table)),
            ("dim", integer(axis as i64)),
            ("index", arg(index)),
        ];
        self.call("index_select", &args, arg(&out), Kernel::default());
        out
    }

    pub fn index_copy(&mut self, cache: &Tensor, axis: usize, index: &Tensor, source: &Tensor) {
        self.move_slices([source, cache, index], axis, true);
        let args = [
            ("self", arg(cache)),
            ("dim", integer(axis as i64)),
            ("index", arg(index)),
            ("source", arg(source)),
        ];
        self.call("index_copy_", &args, arg(cache), Kernel::default());
    }

    /// `x` has two axes and 16-bit floats. The weights and the bias are new inputs.
    pub fn linear(&mut self, x: &Tensor, columns: u64) -> Tensor {
        let (rows, depth) = (x.view.shape[0], x.view.shape[1]);
        let (weights, bias) = (
            self.input(&[columns, depth], x.dtype),
            self.input(&[columns], x.dtype),
        );
        let ([inputs, all, biases], out) = (
            [x, &weights, &bias].map(|it| self.floats(it)),
            self.empty(&[rows, columns], x.dtype),
        );
        let sum = |a: &[f32], b: &[f32]| {
            let terms = Vec::from_iter(a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)));
            terms.chunks(16).fold(0.0, |sum: f32, more| {
                more.iter().fold(sum.into(), |a: f64, b| a + b) as f32
            })
        };
        let row = |input| {
            all.chunks(depth as usize)
                .zip(&biases)
                .map(move |(column, bias)| sum(input, column) + bias)
        };
        self.put(&out, inputs.chunks(depth as usize).flat_map(row));
        let args = [
            ("self", arg(&bias)),
            ("mat1", arg(x)),
            (
                "mat2",
                arg(&viewed(&weights, 0, &[depth, columns], &[1, depth])),
            ),
        ];
        self.call("addmm", &args, arg(&out), Kernel::default());
        out
    }

    /// Of the last axis, whose length is a multiple of 4. Also gives the means and the inverse deviations.
    pub fn layer_norm(&mut self, x: &Tensor) -> [Tensor; 3] {
        let (shape, last) = (&x.view.shape, x.view.shape.len() - 1);
        let (values, kept) = (self.floats(x), [&shape[..last], &[1]].concat());
        let results = [
            self.empty(shape, x.dtype),
            self.empty(&kept, DType::F32),
            self.empty(&kept, DType::F32),
        ];
        let step = |[mean, squares, count]: [f32; 3], it: f32| {
            let new = (it - mean).mul_add(1.0 / (count + 1.0), mean);
            [new, (it - mean).mul_add(it - new, squares), count + 1.0]
        };
        let join = |a: [f32; 3], b: [f32; 3]| {
            let (count, gap) = (a[2] + b[2], a[0] - b[0]);
            let [own, other] = [a[2], b[2]].map(|it| it * (1.0 / count));
            if count > 0.0 {
                [
                    b[0].mul_add(other, own * a[0]),
                    own.mul_add(b[2] * (gap * gap), a[1] + b[1]),
                    count,
                ]
            } else {
                [0.0; 3]
            }
        };
        let mut all = [Vec::new(), Vec::new(), Vec::new()];
        for row in values.chunks(shape[last] as usize) {
            let warps = Vec::from_iter(
                shares(row, [128, 4], [0.0; 3], step)
                    .chunks(32)
                    .map(|it| halved(it, join)),
            );
            let [mean, squares, count] = halved(&warps, join);
            let scale = f64::from(squares / count + 0.25).sqrt().recip() as f32;
            all[0].extend(row.iter().map(|it| scale * (it - mean)));
            all[1].push(mean);
            all[2].push(scale);
        }
        results
            .iter()
            .zip(all)
            .for_each(|(to, values)| self.put(to, values));
        let args = [
            ("input", arg(x)),
            (
                "normalized_shape",
                Arg::List(vec![integer(shape[last] as i64)]),
            ),
            ("eps", number(0.25)),
        ];
        self.call(
            "native_layer_norm",
            &args,
            Arg::List(results.iter().map(arg).collect()),
            kernel("vectorized_layer_norm", [32, 4], 1),
        );
        results
    }

    /// Of the last axis, by one warp.
    pub fn softmax(&mut self, x: &Tensor) -> Tensor {
        let (values, length) = (
            self.floats(x),
            x.view.shape[x.view.shape.len() - 1] as usize,
        );
        let (out, lanes) = (
            self.empty(&x.view.shape, x.dtype),
            length.next_power_of_two().min(32),
        );
        let row = |row: &[f32]| {
            let most = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let powers = Vec::from_iter(row.iter().map(|it| f64::from(it - most).exp() as f32));
            let sum = halved(&shares(&powers, [lanes, 1], 0.0, |a, b| a + b), |a, b| {
                a + b
            });
            powers.into_iter().map(move |it| it / sum)
        };
        self.put(&out, values.chunks(length).flat_map(row));
        self.call(
            "_softmax",
            &[("self", arg(x)), ("dim", integer(-1))],
            arg(&out),
            kernel("softmax_warp", [lanes as u32, 4], 1),
        );
        out
    }

    /// Both have three axes. Gives the gradients of the input, of the weight and of the bias.
    pub fn batch_norm_backward(&mut self, gradient: &Tensor, x: &Tensor) -> [Tensor; 3] {
        let [batch, channels, length] = [0, 1, 2].map(|axis| x.view.shape[axis]);
        let statistics = [0, 1].map(|_| self.input(&[channels], DType::F32));
        let [means, scales] = statistics.each_ref().map(|it| self.floats(it));
        let planes = Vec::from_iter(
            (0..channels).map(|at| [gradient, x].map(|it| self.floats(&sliced(it, 1, at, 1, 1)))),
        );
        let results = [
            self.empty(&x.view.shape, x.dtype),
            self.empty(&[channels], DType::F32),
            self.empty(&[channels], DType::F32),
        ];
        let across = length.next_power_of_two().clamp(32, 512) as usize;
        let rounded = |it: f32| Scalar::from(it).cast(x.dtype).to_f64() as f32;
        for (channel, [gradients, values]) in planes.into_iter().enumerate() {
            let (mean, scale, mut lanes) = (means[channel], scales[channel], [[0f32; 2]; 1024]);
            for (at, (gradient, value)) in gradients.iter().zip(&values).enumerate() {
                let [dot, sum] = &mut lanes[at / length as usize % (512 / across) * across
                    + at % length as usize % across];
                *dot = match x.dtype {
                    DType::F32 => (value - mean).mul_add(*gradient, *dot),
                    _ => *dot + rounded((value - mean) * gradient),
                };
                *sum += gradient;
            }
            let join = |a: [f32; 2], b: [f32; 2]| [a[0] + rounded(b[0]), a[1] + rounded(b[1])];
            let [dot, sum] = halved(
                &Vec::from_iter(lanes.chunks(32).map(|it| halved(it, join))),
                join,
            );
            let share = 1.0 / (batch * length) as f32;
            let one = |(it, value): (&f32, &f32)| {
                ((-(dot * share * scale * scale)).mul_add(value - mean, *it) - sum * share) * scale
            };
            self.put(
                &sliced(&results[0], 1, channel as u64, 1, 1),
                gradients.iter().zip(&values).map(one),
            );
            self.put(&sliced(&results[1], 0, channel as u64, 1, 1), [dot * scale]);
            self.put(&sliced(&results[2], 0, channel as u64, 1, 1), [sum]);
        }
        let args = [
            ("grad_out", arg(gradient)),
            ("input", arg(x)),
            ("save_mean", arg(&statistics[0])),
            ("save_invstd", arg(&statistics[1])),
            ("train", Arg::Number(Number::Bool(true))),
        ];
        let kernel = kernel(
            "batch_norm_backward_kernel",
            [across as u32, 512 / across as u32],
            1,
        );
        self.call(
            "native_batch_norm_backward",
            &args,
            Arg::List(results.iter().map(arg).collect()),
            kernel,
        );
        results
    }

    /// Of the first of two axes, which is not contiguous. Blocks of so many lanes share each column.
    pub fn split_sum(&mut self, x: &Tensor, lanes: u32, blocks: u32) -> Tensor {
        let columns =
            Vec::from_iter((0..x.view.shape[1]).map(|at| self.floats(&sliced(x, 1, at, 1, 1))));
        let (out, add) = (self.empty(&x.view.shape[1..], x.dtype), |a: f32, b: f32| {
            a + b
        });
        let sum = |column: &Vec<f32>| {
            let all = (lanes * blocks) as usize;
            let sums = shares(column, [4 * all, 1], 0.0, add);
            let threads = Vec::from_iter(
                (0..all).filter_map(|it| sums[it..].iter().copied().step_by(all).reduce(add)),
            );
            let staged = Vec::from_iter(threads.chunks(lanes as usize).map(|it| halved(it, add)));
            halved(&shares(&staged, [lanes as usize, 1], 0.0, add), add)
        };
        self.put(&out, columns.iter().map(sum));
        let args = [("self", arg(x)), ("dim", Arg::List(vec![integer(0)]))];
        self.call(
            "sum.dim_IntList",
            &args,
            arg(&out),
            kernel("reduce_kernel", [32, lanes], blocks),
        );
        out
    }
}
