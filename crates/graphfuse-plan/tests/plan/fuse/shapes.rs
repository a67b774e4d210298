//! What becomes of the programs that users write.

use std::sync::Arc;

use graphfuse_codegen::{Bytes, DType, Scalar, Step, Value, interpret};
use graphfuse_plan::fuse::{self, Refusal, Tensor, Variant};
use graphfuse_plan::graph::{EdgeData, Kernel};
use graphfuse_plan::optimise::Origin;
use graphfuse_plan::report::{Tuning, explain_trace};
use graphfuse_plan::trace::{Arg, KernelArgs, Trace};

use super::program::{Program, arg, number, sliced, transposed};
use super::{assert_same_results, fused, fusion, interpreted};
use DType::*;

/// It has been run, if the program was.
fn variant(program: &Program) -> Arc<Variant> {
    let (trace, variant) = fused(program);
    let variant = variant.unwrap();
    if !program.memory.bytes.is_empty() {
        let schedule = &trace.candidates(Some(&variant)).all[0].schedule;
        assert_same_results(
            program,
            &trace,
            &interpreted(program, &trace, schedule, 0),
            "",
        );
    }
    variant
}

/// The elements that all its threads load, and those that they store.
fn traffic(variant: &Variant) -> [u64; 2] {
    let mut counts = [0; 2];
    for body in variant.kernels.iter().flat_map(|it| &it.bodies) {
        body.each(|step, turns| {
            counts[0] += u64::from(matches!(step, Step::Let(_, Value::Load(_))))
                * turns
                * body.rows
                * u64::from(body.width);
            counts[1] += u64::from(matches!(step, Step::Store(..)))
                * turns
                * body.rows
                * u64::from(body.width);
        });
    }
    counts
}

/// Gives the sum that the next layer adds to, and the normalised one.
fn residual_norm(it: &mut Program, x: &Tensor, residual: &Tensor, block: [u32; 2]) -> [Tensor; 2] {
    let weight = it.input(&x.view.shape[1..], x.dtype);
    let (sum, wide) = (it.binary("add", x, residual), it.empty(&x.view.shape, F32));
    it.copy(&wide, &sum);
    let squares = it.binary("mul", &wide, &wide);
    let total = it.sum(&squares, block);
    it.free(&squares);
    let factor = it.scale(&total, 1e-3);
    let (scaled, narrow) = (
        it.binary("mul", &wide, &factor),
        it.empty(&x.view.shape, x.dtype),
    );
    it.copy(&narrow, &scaled);
    let out = it.binary("mul", &narrow, &weight);
    [wide, total, factor, scaled, narrow]
        .iter()
        .for_each(|tensor| it.free(tensor));
    [sum, out]
}

pub fn sums() -> Vec<Program> {
    let cases = [
        (5, 17, [16, 1]),
        (3, 127, [32, 1]),
        (2, 129, [32, 1]),
        (1, 576, [128, 1]),
        (3, 2050, [32, 1]),
        (2, 4100, [32, 8]),
        (1, 9001, [512, 1]),
    ];
    let program = |(rows, length, block): (u64, u64, [u32; 2])| {
        let mut it = Program::new(length);
        let [x, residual] =
            [(); 2].map(|()| it.input(&[rows, length], if rows == 3 { F16 } else { BF16 }));
        residual_norm(&mut it, &x, &residual, block);
        let wider = it.input(&[rows, length + 3], F32);
        it.sum(&sliced(&wider, 1, 1, length, 1), block);
        let columns = it.input(&[length % 400, rows + 1], F32);
        let doubled = it.scale(&columns, 2.0);
        it.sum(&transposed(&doubled, 0, 1), [2, 4]);
        it
    };
    cases.map(program).into()
}

/// Runs of 4 and of 8, an odd count, and tiles with and without a rest.
pub fn large() -> Vec<Program> {
    let cases = [
        ([80, 100], F32, false),
        ([520, 1024], F16, false),
        ([725, 727], U8, false),
        ([520, 1016], F16, true),
        ([730, 723], F32, true),
    ];
    let program = |([rows, columns], dtype, is_transposed): ([u64; 2], _, bool)| {
        let mut it = Program::new(rows);
        let (x, out) = (
            it.input(&[rows, columns], dtype),
            it.empty(&[columns, rows], dtype),
        );
        it.copy(
            &out,
            &if is_transposed {
                transposed(&x, 0, 1)
            } else {
                super::program::viewed(&x, 0, &[columns, rows], &[rows, 1])
            },
        );
        it
    };
    cases.map(program).into()
}

#[test]
fn a_norm_with_its_residual_sum_is_one_kernel() {
    for (shape, block) in [
        ([1, 576], [128, 1]),
        ([8, 4096], [32, 16]),
        ([600, 64], [32, 1]),
        ([4096, 4096], [32, 1]),
    ] {
        let mut it = if shape[0] < 10 {
            Program::new(0)
        } else {
            Program::unrun()
        };
        let [x, residual] = [(); 2].map(|()| it.input(&shape, BF16));
        residual_norm(&mut it, &x, &residual, block);
        let variant = variant(&it);
        assert_eq!(
            (
                variant.kernels.len(),
                traffic(&variant)[1] / shape[0] / shape[1]
            ),
            (1, if shape[1] == 576 { 3 } else { 2 }),
            "{shape:?}"
        );
    }
}

#[test]
fn a_simulator_of_300_operators_takes_at_most_three_launches() {
    let mut it = Program::new(0);
    let (state, action) = (it.input(&[64, 6], F32), it.input(&[64, 2], F32));
    while it.capture.operators.len() < 300 {
        let mut columns = Vec::from_iter((0..6).map(|at| sliced(&state, 1, at, 1, 1)));
        for at in 0..6 {
            let force = it.binary(
                "mul",
                &columns[(at + 1) % 6],
                &sliced(&action, 1, at as u64 % 2, 1, 1),
            );
            let (step, old) = (it.scale(&force, 0.01), columns[at].clone());
            columns[at] = it.binary("add", &old, &step);
            [force, step].iter().for_each(|tensor| it.free(tensor));
        }
        let next = it.cat(&columns, 1);
        it.copy(&state, &next);
        columns
            .iter()
            .chain([&next])
            .for_each(|tensor| it.free(tensor));
    }
    let observed = it.scale(&sliced(&state, 1, 0, 3, 1), 2.0);
    it.cat(&[observed, action], 1);
    assert!(variant(&it).kernels.len() <= 3);
}

#[test]
fn a_step_of_adam_reads_and_writes_each_tensor_once() {
    let (mut it, sizes) = (Program::unrun(), [64, 1000, 4096, 1 << 16, 1 << 22, 12]);
    let [weights, gradients, means, squares] =
        [(); 4].map(|()| sizes.map(|size| it.input(&[size], F32)));
    let (roots, steps) = (
        sizes.map(|size| it.empty(&[size], F32)),
        sizes.map(|_| it.input(&[], F32)),
    );
    let list = |all: &[Tensor]| Arg::List(all.iter().map(arg).collect());
    let mut call = |name: &str, args: &[Arg], result: Arg| {
        let args = Vec::from_iter(args.iter().map(|it| ("self", it.clone())));
        it.call(
            &format!("_foreach_{name}"),
            &args,
            result,
            Kernel::default(),
        );
    };
    call("add_.Scalar", &[list(&steps), number(1.0)], Arg::None);
    call(
        "lerp_.Scalar",
        &[list(&means), list(&gradients), number(0.1)],
        Arg::None,
    );
    call("mul_.Scalar", &[list(&squares), number(0.999)], Arg::None);
    call(
        "addcmul_.Scalar",
        &[
            list(&squares),
            list(&gradients),
            list(&gradients),
            number(0.001),
        ],
        Arg::None,
    );
    call("sqrt", &[list(&squares)], list(&roots));
    call("div_.List", &[list(&roots), list(&steps)], Arg::None);
    call("add_.Scalar", &[list(&roots), number(1e-8)], Arg::None);
    call(
        "addcdiv_.Scalar",
        &[list(&weights), list(&means), list(&roots), number(-0.01)],
        Arg::None,
    );
    roots.iter().for_each(|tensor| it.free(tensor));
    let (variant, elements) = (variant(&it), sizes.iter().sum::<u64>());
    // Each thread also loads its step count, and the largest tensor has a launch to itself.
    let [loads, stores] = traffic(&variant);
    assert_eq!(
        (loads / elements, stores, variant.kernels.len()),
        (4, 3 * elements + 6, 3)
    );
}

#[test]
fn a_result_is_stored_only_if_something_may_read_it() {
    let stored = |after: fn(&mut Program, &Tensor)| {
        let mut it = Program::new(0);
        let x = it.input(&[8], F32);
        let half = it.scale(&x, 0.5);
        it.binary("add", &half, &x);
        after(&mut it, &half);
        traffic(&variant(&it))[1] / 8
    };
    fn barrier(it: &mut Program) {
        let other = it.input(&[1], F32);
        it.opaque_into(&[], &other).barrier_reason = Some("it is unknown".into());
    }
    assert_eq!(stored(|it, half| it.free(half)), 1);
    assert_eq!(stored(|it, half| (it.free(half), barrier(it)).0), 1);
    assert_eq!(stored(|_, _| ()), 2);
    assert_eq!(stored(|it, half| (it.escape(half), it.free(half)).0), 2);
    assert_eq!(stored(|it, half| (barrier(it), it.free(half)).0), 2);
    assert_eq!(
        stored(|it, half| (it.opaque(&[half], &[1]), it.free(half)).1),
        2
    );
}

#[test]
fn a_graph_whose_results_are_all_dropped_has_no_kernel() {
    let mut it = Program::new(0);
    let x = it.input(&[8], F32);
    let unused = it.scale(&x, 0.5);
    it.free(&unused);
    assert_eq!(
        (&variant(&it).origins[..], &variant(&it).places[..]),
        (&[Origin::Join][..], &[None][..])
    );
}

#[test]
fn indices_go_past_32_bits() {
    struct Places(Vec<u64>);
    impl Bytes for Places {
        fn read(&self, address: u64, dtype: DType) -> Scalar {
            Scalar::new(dtype, address)
        }
        fn write(&mut self, address: u64, value: Scalar) {
            self.0.extend([address, value.bits]);
        }
    }
    let mut it = Program::unrun();
    let (x, out) = (
        it.input(&[1 << 17, (1 << 16) + 8], I64),
        it.empty(&[(1 << 16) + 8, 1 << 17], I64),
    );
    it.copy(&out, &transposed(&x, 0, 1));
    let (kernel, mut places) = (variant(&it).kernels[0].clone(), Places(Vec::new()));
    (1..=128)
        .for_each(|back| interpret(&kernel.bodies[0], kernel.bodies[0].rows - back, &mut places));
    let last = [&out, &x].map(|it| it.view.span().unwrap().end() - 8);
    assert!(
        places.0.chunks(2).any(|it| it == last) && kernel.launch.code.contains("const u64 thread")
    );
}

#[test]
fn only_a_generated_kernel_starts_early_and_only_where_the_gpu_can() {
    let mut it = Program::new(0);
    let mut x = it.input(&[8], F32);
    for _ in 0..3 {
        let product = it.opaque(&[&x], &[8]);
        x = it.scale(&product, 0.5);
    }
    for has_dependent_launch in [true, false] {
        it.capture.has_dependent_launch = has_dependent_launch;
        let (trace, variant) = fused(&it);
        let schedule = &trace.candidates(variant.as_ref()).all[0].schedule;
        for edge in &schedule.plan.edges {
            let is_generated = matches!(schedule.origins[edge.to.index()], Origin::Generated(_));
            assert_eq!(
                edge.data == EdgeData::PROGRAMMATIC,
                is_generated && has_dependent_launch
            );
        }
        assert_eq!(schedule.plan.edges.len(), 5);
    }
}

#[test]
fn a_list_whose_tensors_share_memory_keeps_its_kernel() {
    let mut it = Program::unrun();
    let [x, y] = [(); 2].map(|()| arg(&it.input(&[8], F32)));
    let args = [
        ("self", Arg::List(vec![x.clone(), y.clone()])),
        ("other", Arg::List(vec![y, x])),
    ];
    it.call("_foreach_mul_.List", &args, Arg::None, Kernel::default());
    let fusion = fusion(&Trace::new(&it.finish()).unwrap());
    assert_eq!(
        (fusion.variant.is_none(), &fusion.refusals[..]),
        (true, &[(0, Refusal::Aliased)][..])
    );
}

#[test]
fn a_formula_that_has_not_matched_is_not_used_and_the_report_says_so() {
    let mut it = Program::new(0);
    let x = it.input(&[8], F32);
    let half = it.scale(&x, 0.5);
    let (sum, trace) = (it.binary("add", &half, &x), |it: &Program| {
        Trace::new(&it.finish()).unwrap()
    });
    it.free(&half);
    it.binary("sub", &sum, &x);
    let (trace, mut formulas) = (trace(&it), [Some(0), Some(0), None].into_iter());
    let matches = fuse::Matches::from_iter(fuse::samples(&trace).into_iter().zip(&mut formulas));
    let fusion = fuse::fuse(&trace, &matches.into(), Default::default());
    let candidate = &trace.candidates(fusion.variant.as_ref()).all[0];
    let report = explain_trace(
        Default::default(),
        &trace,
        Tuning {
            candidate: Some(candidate),
            refusals: &fusion.refusals,
            ..Tuning::default()
        },
    );
    let text = Vec::from_iter(report.to_string().split_whitespace().map(String::from)).join(" ");
    for wanted in [
        "2 operators fused into 1 generated kernel",
        "generated mul, add at model.py:1, 2: 1 kernel in place of 2 nodes",
        "aten::sub at model.py:3 keeps its 1 node, since no formula has matched",
    ] {
        assert!(text.contains(wanted), "{text}");
    }
    let source = &trace.sources(&candidate.schedule)[0];
    assert_eq!(
        (source.name.as_deref(), &*source.line),
        (Some("generated mul, add"), "model.py:1, 2")
    );
}

#[test]
fn a_result_that_must_come_from_memory_is_read_in_a_later_launch() {
    let mut it = Program::new(0);
    let x = it.input(&[2], F32);
    let product = it.opaque(&[&x], &[2]);
    let part = sliced(&product, 0, 1, 1, 1);
    it.binary_into("add", &part, &sliced(&x, 0, 0, 1, 1), &part);
    let doubled = it.scale(&product, 2.0);
    it.scale(&sliced(&doubled, 0, 1, 1, 1), 3.0);
    it.free(&doubled);
    assert_eq!(variant(&it).kernels.len(), 2);
}

#[test]
fn short_sums_can_be_summed_in_a_loop() {
    let mut it = Program::new(0);
    let x = it.input(&[1100, 4], F32);
    let sums = it.sum(&x, [4, 1]);
    it.sum(&transposed(&sums, 0, 1), [32, 1]);
    it.free(&sums);
    assert_eq!(variant(&it).kernels.len(), 1);
}

/// In the sizes for which threads stand for several lanes, loop, or take neighbouring columns.
pub fn norms_and_products() -> Vec<Program> {
    let mut all = Vec::new();
    let mut add = |build: &dyn Fn(&mut Program)| {
        let mut it = Program::new(all.len() as u64);
        build(&mut it);
        all.push(it);
    };
    for shape in [[3, 96], [2, 4100], [600, 256]] {
        add(&|it| {
            let x = it.input(&shape, BF16);
            let doubled = it.scale(&x, 2.0);
            let [normed, ..] = it.layer_norm(&doubled);
            it.free(&doubled);
            it.softmax(&normed);
        });
    }
    for shape in [[3, 2, 1100], [20, 3, 49], [2, 140, 196]] {
        add(&|it| {
            let [gradient, x] = [0, 1].map(|_| it.input(&shape, F32));
            it.batch_norm_backward(&gradient, &x);
        });
    }
    for (shape, lanes, blocks) in [([1030, 40], 4, 7), ([2708, 3], 8, 22), ([600, 70], 32, 2)] {
        add(&|it| {
            let x = it.input(&shape, F32);
            it.split_sum(&x, lanes, blocks);
        });
    }
    for (shape, columns) in [([1, 576], 24), ([5, 1040], 16), ([37, 64], 32)] {
        add(&|it| {
            let [x, residual] = [0, 1].map(|_| it.input(&shape, BF16));
            let [_, normed] = residual_norm(it, &x, &residual, [32, 1]);
            let product = it.linear(&normed, columns);
            it.free(&normed);
            it.scale(&product, 0.5);
        });
    }
    all
}

#[test]
fn norms_and_products_of_any_size_leave_what_pytorchs_threads_would() {
    for (case, program) in norms_and_products().iter().enumerate() {
        let (trace, variant) = fused(program);
        let schedule = &trace.candidates(variant.as_ref()).all[0].schedule;
        assert_same_results(
            program,
            &trace,
            &interpreted(program, &trace, schedule, 0),
            &format!("case {case}"),
        );
    }
}

/// The expected numbers are what PyTorch prints on a GPU after `manual_seed(0)`.
#[test]
fn random_numbers_are_pytorchs_and_follow_the_generators_offset() {
    for (overload, names, expected) in [
        (
            "uniform_",
            ["from", "to"],
            [0.3990, 0.5167, 0.0249, 0.9401, 0.9459],
        ),
        (
            "normal_",
            ["mean", "std"],
            [-0.9247, -0.4253, -2.6438, 0.1452, -0.1209],
        ),
    ] {
        let mut it = Program::new(0);
        let ([seed, offset], out) = (
            [0, 1].map(|_| it.input(&[1], I64).view.start),
            it.input(&[5], F32),
        );
        let kernel = Kernel {
            name: "grid_stride_kernel".into(),
            grid: [1; 3],
            block: [256, 1, 1],
            ..Kernel::default()
        };
        it.call(
            overload,
            &[
                ("self", arg(&out)),
                (names[0], number(0.0)),
                (names[1], number(1.0)),
            ],
            arg(&out),
            kernel,
        );
        let state = [seed, offset, 8, 1].map(u64::to_le_bytes).concat();
        it.capture.args.push(KernelArgs {
            bytes: vec![state],
            ..KernelArgs::default()
        });
        it.before.write(seed, 0i64.into());
        it.before.write(offset, (-8i64).into());
        let (trace, variant) = fused(&it);
        let memory = interpreted(
            &it,
            &trace,
            &trace.candidates(variant.as_ref()).all[0].schedule,
            0,
        );
        let drawn = Vec::from_iter(
            out.view
                .addresses()
                .map(|it| (memory.read(it, F32).to_f64() * 1e4).round() / 1e4),
        );
        assert_eq!(drawn, expected);
    }
}
