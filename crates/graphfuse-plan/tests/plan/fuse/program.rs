//! A model of eager PyTorch: each call runs at once, element by element, and is recorded as the tracer would.

use std::sync::Arc;

use fastrand::Rng;
use graphfuse_codegen::{Bytes, DType, Memory, Scalar};
use graphfuse_plan::fuse::Tensor;
use graphfuse_plan::graph::{Kernel, Kind};
use graphfuse_plan::trace::{Allocation, Allocator, Arg, Call, Capture, Change, Number, Operator};
use graphfuse_plan::{NodeId, Region, View};

pub const START: u64 = 1 << 32;

pub struct Program {
    pub rng: Rng,
    /// Before any call, and after all so far. Only a program that is run has bytes.
    pub before: Memory,
    pub memory: Memory,
    pub capture: Capture,
    allocator: Allocator,
    free: Vec<Region>,
    end: u64,
    time: u32,
    is_run: bool,
}

pub fn arg(it: &Tensor) -> Arg {
    Arg::Tensor(it.view.clone(), it.dtype.name().into())
}

pub fn number(it: f64) -> Arg {
    Arg::Number(Number::Float(it.to_bits()))
}

pub fn integer(it: i64) -> Arg {
    Arg::Number(Number::Int(it))
}

/// With `strides`, and the other axes as they are.
pub fn viewed(it: &Tensor, first: u64, shape: &[u64], strides: &[u64]) -> Tensor {
    let start = it.view.start + first * u64::from(it.view.item_size);
    Tensor {
        view: View {
            start,
            shape: shape.into(),
            strides: strides.into(),
            ..it.view
        },
        dtype: it.dtype,
    }
}

pub fn sliced(it: &Tensor, axis: usize, first: u64, length: u64, step: u64) -> Tensor {
    let (mut shape, mut strides) = (it.view.shape.clone(), it.view.strides.clone());
    (shape[axis], strides[axis]) = (length, strides[axis] * step);
    viewed(it, first * it.view.strides[axis], &shape, &strides)
}

pub fn transposed(it: &Tensor, a: usize, b: usize) -> Tensor {
    let mut it = it.clone();
    it.view.shape.swap(a, b);
    it.view.strides.swap(a, b);
    it
}

fn expanded(it: &Tensor, shape: &[u64]) -> Tensor {
    let own = it
        .view
        .shape
        .iter()
        .zip(&it.view.strides)
        .map(|(&length, &stride)| if length == 1 { 0 } else { stride });
    viewed(
        it,
        0,
        shape,
        &Vec::from_iter(
            vec![0; shape.len() - it.view.shape.len()]
                .into_iter()
                .chain(own),
        ),
    )
}

/// What a captured kernel does that has no formula: each element depends on every byte that it reads.
pub fn scramble(memory: &mut Memory, operator: &Operator) {
    let mut state = 0u64;
    for view in &operator.reads {
        let dtype =
            [DType::U8, DType::I16, DType::I32, DType::I64][view.item_size.ilog2() as usize];
        view.addresses().for_each(|it| {
            state = (state ^ memory.read(it, dtype).bits).wrapping_mul(0x100_0000_01b3)
        });
    }
    let mut rng = Rng::with_seed(state);
    operator.writes[0]
        .addresses()
        .for_each(|it| memory.write(it, (rng.f32() - 0.5).into()));
}

impl Program {
    pub fn new(seed: u64) -> Self {
        let memory = Memory {
            start: START,
            bytes: Vec::new(),
        };
        let capture = Capture {
            has_dependent_launch: true,
            ..Capture::default()
        };
        let allocator = Allocator::default();
        Self {
            rng: Rng::with_seed(seed),
            before: memory.clone(),
            memory,
            capture,
            allocator,
            free: Vec::new(),
            end: START,
            time: 1,
            is_run: true,
        }
    }

    /// It only records, so its tensors may have any size.
    pub fn unrun() -> Self {
        Self {
            is_run: false,
            ..Self::new(0)
        }
    }

    fn block(&mut self, shape: &[u64], dtype: DType, may_reuse: bool) -> (Tensor, Region) {
        let bytes = (shape.iter().product::<u64>() * u64::from(dtype.size())).next_multiple_of(64);
        let found = self
            .free
            .iter()
            .rposition(|it| may_reuse && it.bytes() >= bytes)
            .map(|at| self.free.remove(at));
        self.free
            .extend(found.and_then(|it| Region::linear(it.start() + bytes, it.bytes() - bytes)));
        let block = Region::linear(found.map_or(self.end, |it| it.start()), bytes).unwrap();
        self.end = self.end.max(block.end());
        for it in [&mut self.before, &mut self.memory]
            .into_iter()
            .filter(|_| self.is_run)
        {
            it.bytes.resize((self.end - START) as usize, 0x3c);
        }
        self.allocator.blocks.push(block);
        let strides = (1..=shape.len())
            .map(|axis| shape[axis..].iter().product())
            .collect();
        (
            Tensor {
                view: View {
                    start: block.start(),
                    shape: shape.into(),
                    strides,
                    item_size: dtype.size(),
                },
                dtype,
            },
            block,
        )
    }

    /// One from before the capture, with random values.
    pub fn input(&mut self, shape: &[u64], dtype: DType) -> Tensor {
        let tensor = self.block(shape, dtype, false).0;
        for address in tensor.view.addresses().take_while(|_| self.is_run) {
            let value = if dtype == DType::Bool {
                self.rng.bool().into()
            } else {
                Scalar::from(self.rng.f64() * 6.0 - 3.0).cast(dtype)
            };
            self.before.write(address, value);
            self.memory.write(address, value);
        }
        tensor
    }

    pub fn empty(&mut self, shape: &[u64], dtype: DType) -> Tensor {
        let (tensor, block) = self.block(shape, dtype, true);
        self.allocator.changes.push(Change {
            time: self.time,
            block,
            allocates: true,
        });
        tensor
    }

    pub fn free(&mut self, tensor: &Tensor) {
        let at = self
            .allocator
            .blocks
            .iter()
            .position(|it| it.span().contains(&tensor.view.start))
            .unwrap();
        let block = self.allocator.blocks.remove(at);
        self.allocator.changes.push(Change {
            time: self.time,
            block,
            allocates: false,
        });
        self.free.push(block);
        self.time += 1;
    }

    /// The program has asked for its address.
    pub fn escape(&mut self, tensor: &Tensor) {
        self.allocator.escaped.extend(tensor.view.span());
    }

    pub fn finish(&self) -> Capture {
        let region = Region::linear(START, self.end - START).unwrap();
        let allocator = Some(Allocator {
            segments: vec![region],
            ..self.allocator.clone()
        });
        Capture {
            allocator,
            allocations: vec![Allocation {
                region,
                device: Some(0),
            }],
            ..self.capture.clone()
        }
    }

    fn note(
        &mut self,
        name: &str,
        [reads, writes]: [Vec<View>; 2],
        call: Option<Call>,
        kernel: Kernel,
    ) -> &mut Operator {
        let graph = &mut self.capture.graph;
        let id = graph.add(Kind::Kernel(
            Kernel {
                name: format!("_ZN2at6native{}", kernel.name).into(),
                ..kernel
            }
            .into(),
        ));
        id.0.checked_sub(1)
            .into_iter()
            .for_each(|it| graph.connect(NodeId(it), id));
        let (name, line) = (
            name.split('.').next().unwrap().into(),
            format!("at model.py:{}", id.0 + 1).into(),
        );
        let (nodes, times, call) = (vec![id.0], self.time..self.time + 1, call.map(Arc::new));
        self.capture.operators.push(Operator {
            name,
            line,
            nodes,
            times,
            reads,
            writes,
            call,
            is_builtin: true,
            ..Operator::default()
        });
        self.time += 1;
        self.capture.operators.last_mut().unwrap()
    }

    /// Only records it. The first argument is `self`.
    pub fn call(&mut self, overload: &str, args: &[(&str, Arg)], result: Arg, kernel: Kernel) {
        fn views(arg: &Arg) -> Vec<View> {
            match arg {
                Arg::Tensor(view, _) => vec![view.clone()],
                Arg::List(all) => all.iter().flat_map(views).collect(),
                _ => Vec::new(),
            }
        }
        let written = views(if result == Arg::None {
            &args[0].1
        } else {
            &result
        });
        let (overload, read) = (
            format!("aten::{overload}"),
            args.iter().flat_map(|it| views(&it.1)).collect(),
        );
        let call = Call {
            overload: overload.clone(),
            args: args.iter().map(|it| (it.0.into(), it.1.clone())).collect(),
            result,
        };
        self.note(&overload, [read, written], Some(call), kernel);
    }

    fn map(&mut self, out: &Tensor, inputs: &[&Tensor], each: impl Fn(&[Scalar]) -> Scalar) {
        let inputs = Vec::from_iter(inputs.iter().map(|it| expanded(it, &out.view.shape)));
        let mut addresses = Vec::from_iter(inputs.iter().map(|it| (it.view.addresses(), it.dtype)));
        for address in out.view.addresses().take_while(|_| self.is_run) {
            let values = Vec::from_iter(
                addresses
                    .iter_mut()
                    .map(|it| self.memory.read(it.0.next().unwrap(), it.1)),
            );
            self.memory.write(address, each(&values).cast(out.dtype));
        }
    }

    pub fn copy(&mut self, to: &Tensor, from: &Tensor) {
        self.map(to, &[from], |it| it[0]);
        self.call(
            "copy_",
            &[("self", arg(to)), ("src", arg(from))],
            arg(to),
            Kernel::default(),
        );
    }

    pub fn fill(&mut self, to: &Tensor, value: f64) {
        self.map(to, &[], |_| value.into());
        self.call(
            "fill_.Scalar",
            &[("self", arg(to)), ("value", number(value))],
            arg(to),
            Kernel::default(),
        );
    }

    /// `add`, `mul`, `sub` or `lt`, into `out`. Both have one dtype, which is no bool.
    pub fn binary_into(&mut self, name: &str, a: &Tensor, b: &Tensor, out: &Tensor) {
        self.map(out, &[a, b], |it| arithmetic(name, it[0], it[1]));
        let (overload, mut args) = (
            format!("{name}{}.Tensor", if out == a { "_" } else { "" }),
            vec![("self", arg(a)), ("other", arg(b))],
        );
        args.extend((name == "add" || name == "sub").then(|| ("alpha", integer(1))));
        self.call(&overload, &args, arg(out), Kernel::default());
    }

    /// `b` is broadcast to `a`.
    pub fn binary(&mut self, name: &str, a: &Tensor, b: &Tensor) -> Tensor {
        let out = self.empty(
            &a.view.shape,
            if name == "lt" { DType::Bool } else { a.dtype },
        );
        self.binary_into(name, a, b, &out);
        out
    }

    /// `a` has floats.
    pub fn scale(&mut self, a: &Tensor, by: f64) -> Tensor {
        let out = self.empty(&a.view.shape, a.dtype);
        self.map(&out, &[a], |it| {
            arithmetic("mul", it[0], Scalar::from(by).cast(a.dtype.computed_in()))
        });
        self.call(
            "mul.Tensor",
            &[("self", arg(a)), ("other", number(by))],
            arg(&out),
            Kernel::default(),
        );
        out
    }

    pub fn select(&mut self, condition: &Tensor, a: &Tensor, b: &Tensor) -> Tensor {
        let out = self.empty(&a.view.shape, a.dtype);
        self.map(&out, &[condition, a, b], |it| {
            if it[0].bits != 0 { it[1] } else { it[2] }
        });
        self.call(
            "where.self",
            &[
                ("condition", arg(condition)),
                ("self", arg(a)),
                ("other", arg(b)),
            ],
            arg(&out),
            Kernel::default(),
        );
        out
    }

    pub fn cat(&mut self, parts: &[Tensor], axis: usize) -> Tensor {
        let (mut shape, mut first) = (parts[0].view.shape.clone(), 0);
        shape[axis] = parts.iter().map(|it| it.view.shape[axis]).sum();
        let out = self.empty(&shape, parts[0].dtype);
        for part in parts {
            self.map(
                &sliced(&out, axis, first, part.view.shape[axis], 1),
                &[part],
                |it| it[0],
            );
            first += part.view.shape[axis];
        }
        let args = [
            ("tensors", Arg::List(parts.iter().map(arg).collect())),
            ("dim", integer(axis as i64)),
        ];
        self.call("cat", &args, arg(&out), Kernel::default());
        out
    }

    /// Of the last axis, which is contiguous, by blocks of these threads. With several down, they all share a row.
    pub fn sum(&mut self, a: &Tensor, [across, down]: [u32; 2]) -> Tensor {
        let (last, size) = (a.view.shape.len() - 1, u64::from(a.view.item_size));
        let (firsts, length) = (sliced(a, last, 0, 1, 1), a.view.shape[last]);
        let (out, step) = (
            self.empty(&firsts.view.shape, a.dtype),
            a.view.strides[last] * size,
        );
        // A column is shared by the threads that are above one another, if it is long.
        let lanes = match step > size {
            true if length >= u64::from(16 * down).min(256) => [down, 1],
            true => [1, 1],
            false => [across, down],
        };
        let is_in_vectors = step == size && length >= 128;
        for (to, first) in out
            .view
            .addresses()
            .zip(firsts.view.addresses())
            .take_while(|_| self.is_run)
        {
            let row = Vec::from_iter((0..length).map(|at| {
                self.memory
                    .read(first + at * step, a.dtype)
                    .cast(a.dtype.computed_in())
            }));
            self.memory.write(
                to,
                block_sum(
                    &row,
                    is_in_vectors.then_some([(first % 16 / size) as usize, (16 / size) as usize]),
                    lanes.map(|it| it as usize),
                )
                .cast(a.dtype),
            );
        }
        let args = [
            ("self", arg(a)),
            ("dim", Arg::List(vec![integer(-1)])),
            ("keepdim", Arg::Number(Number::Bool(true))),
        ];
        let kernel = Kernel {
            name: "reduce_kernel".into(),
            grid: [out.view.numel() as u32, 1, 1],
            block: [across, down, 1],
            ..Kernel::default()
        };
        self.call("sum.dim_IntList", &args, arg(&out), kernel);
        out
    }

    /// A kernel without a formula. `out` has 32-bit floats.
    pub fn opaque_into(&mut self, inputs: &[&Tensor], out: &Tensor) -> &mut Operator {
        let views = [
            inputs.iter().map(|it| it.view.clone()).collect(),
            vec![out.view.clone()],
        ];
        let operator = self
            .note("aten::mm", views, None, Kernel::default())
            .clone();
        if self.is_run {
            scramble(&mut self.memory, &operator);
        }
        self.capture.operators.last_mut().unwrap()
    }

    pub fn opaque(&mut self, inputs: &[&Tensor], shape: &[u64]) -> Tensor {
        let out = self.empty(shape, DType::F32);
        self.opaque_into(inputs, &out);
        out
    }
}

fn arithmetic(name: &str, a: Scalar, b: Scalar) -> Scalar {
    let ([x, y], [i, j]) = ([a, b].map(Scalar::to_f64), [a, b].map(Scalar::to_i64));
    let (float, integer) = match name {
        "add" => (x + y, i.wrapping_add(j)),
        "sub" => (x - y, i.wrapping_sub(j)),
        "mul" => (x * y, i.wrapping_mul(j)),
        _ => return (x < y).into(),
    };
    if a.dtype.is_float() {
        Scalar::from(float).cast(a.dtype.computed_in())
    } else {
        integer.into()
    }
}

/// What the threads of PyTorch's reduction do, each in turn. `vectors` has the row's first element's place in its
/// vector, and a vector's length.
fn block_sum(row: &[Scalar], vectors: Option<[usize; 2]>, [across, down]: [usize; 2]) -> Scalar {
    let (add, width) = (|a, b| arithmetic("add", a, b), across * down);
    let thread = |lane: usize| {
        let count = vectors.map_or(4, |it| it[1]);
        let (mut sums, mut rest) = (vec![Scalar::new(row[0].dtype, 0); count], row);
        if let Some([shift, _]) = vectors {
            if shift > 0 {
                if (shift..count).contains(&lane) {
                    sums[0] = add(sums[0], row[lane - shift]);
                }
                rest = &row[count - shift..];
            }
            for vector in rest.chunks_exact(count).skip(lane).step_by(width) {
                (0..count).for_each(|at| sums[at] = add(sums[at], vector[at]));
            }
            let last = rest.chunks_exact(count).remainder().get(lane);
            sums[0] = last.map_or(sums[0], |&it| add(sums[0], it));
        } else {
            let own = (lane..row.len()).step_by(width).enumerate();
            own.for_each(|(turn, at)| sums[turn % 4] = add(sums[turn % 4], row[at]));
        }
        sums.into_iter().reduce(add).unwrap()
    };
    let mut shared = Vec::from_iter((0..width).map(thread));
    for (count, step) in [(across, 1), (down, across)] {
        for offset in (0..count.ilog2()).rev().map(|it| step << it) {
            (0..width - offset).for_each(|at| shared[at] = add(shared[at], shared[at + offset]));
        }
    }
    shared[0]
}
