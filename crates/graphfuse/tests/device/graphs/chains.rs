//! Dependent launch: chains of small kernels that wait, with batches between them.

use graphfuse::{
    Buffer, Device, Entry, Executable, Graph, In, InOut, Kernel, Launch, Module, Node, Result,
    Update,
};

use super::kit::{Bump, Kit, PTX, bump, in_place, one, refused, run};
use crate::{Outcome, cases};

tests! {
    Both: [
        random_chains_give_the_models_bytes_through_updates,
        a_wait_that_cannot_be_right_is_refused,
    ],
    Hopper: [
        a_chain_gets_an_edge_for_each_link_where_that_pays,
        a_lone_fill_or_copy_joins_only_where_that_pays,
        a_kernel_that_triggers_early_is_still_waited_for,
        an_update_never_leaves_an_edge_into_what_does_not_wait,
        code_for_an_older_gpu_keeps_plain_edges,
        a_chain_is_profiled_and_exported,
        a_wait_is_inserted_into_cuda_c,
        an_inserted_wait_keeps_every_bit_of_a_float,
    ],
}

pub fn waiting(device: &Device) -> Result<Kernel<Bump>> {
    // SAFETY: it touches only the elements that its rule has checked.
    unsafe { bump(&Module::from_ptx(PTX)).insert_wait().declare(device) }
}

fn chain(
    device: &Device,
    x: &Buffer<u32>,
    kernels: &[(&Kernel<Bump>, Launch)],
) -> Result<(Graph, Vec<Node>)> {
    let mut graph = device.graph();
    let nodes = kernels
        .iter()
        .map(|&(kernel, launch)| graph.kernel(kernel, launch, (x, 1, 1)));
    nodes.collect::<Result<_>>().map(|nodes| (graph, nodes))
}

fn a_chain_gets_an_edge_for_each_link_where_that_pays(device: &Device) -> Outcome {
    let (kit, waits, x) = (Kit::new(device)?, waiting(device)?, device.alloc(1)?);
    assert!(waits.waits() && !kit.bump.waits());
    let (small, plain) = ((&waits, one()), (&kit.bump, one()));
    for (kernels, edges) in [
        (vec![small; 4], 3),
        (vec![plain; 4], 0),
        (vec![plain, small, plain, small], 2),
        (vec![small, (&waits, Launch::new(256, 256)), small], 2),
        (vec![small, (&waits, Launch::new(257, 256)), small], 0),
        (vec![small, (&waits, one().priority(-1)), small], 0),
        (vec![small, (&kit.opaque, one()), small], 0),
    ] {
        x.upload(&[0])?;
        let mut step = chain(device, &x, &kernels)?.0.build()?;
        assert_eq!(step.dependent_launches(), edges, "{kernels:?}");
        assert_eq!(
            run(&mut step, &x)?,
            [(5u32.pow(kernels.len() as u32) - 1) / 4]
        );
    }
    let (mut as_given, _) = chain(device, &x, &[small; 4])?;
    as_given.optimize(false);
    assert_eq!(as_given.build()?.dependent_launches(), 0);
    Ok(())
}

fn a_lone_fill_or_copy_joins_only_where_that_pays(device: &Device) -> Outcome {
    let (waits, x) = (waiting(device)?, device.alloc(64)?);
    for (to, from, len, edges) in [(0, 32, 8, 2), (1, 32, 8, 0), (0, 33, 8, 0), (0, 32, 7, 0)] {
        let mut model = Vec::from_iter(0..64);
        x.upload(&model)?;
        let mut graph = device.graph();
        graph.kernel(&waits, one(), (&x, 64, 0))?;
        graph.copy(x.slice(to..to + len)?, x.slice(from..from + len)?)?;
        graph.kernel(&waits, one(), (&x, 64, 0))?;
        let mut step = graph.build()?;
        model.copy_within(from..from + len, to);
        model.iter_mut().for_each(|it| *it *= 25);
        assert_eq!(
            (run(&mut step, &x)?, step.dependent_launches()),
            (model, edges)
        );
    }
    // The long fill's kernel would have too many threads.
    let bytes = device.alloc::<u8>(1 << 18)?;
    let words = bytes.cast::<u32>()?;
    for (len, kernels, edges) in [(1001, 1, 0), (1001, 2, 2), (200_001, 2, 1)] {
        let mut graph = device.graph();
        graph.fill(bytes.slice(1..1 + len)?, 1)?;
        for _ in 0..kernels {
            graph.kernel(&waits, one(), (&words, 2, 0))?;
        }
        let mut step = graph.build()?;
        assert_eq!(
            (run(&mut step, &words)?[1], step.dependent_launches()),
            (0x0101_0101 * 5u32.pow(kernels), edges)
        );
    }
    Ok(())
}

fn a_kernel_that_triggers_early_is_still_waited_for(device: &Device) -> Outcome {
    let [late, double] = ["write_late", "double_after"].map(|name| {
        let kernel = Module::from_ptx(include_str!("hopper.ptx")).kernel::<(InOut<u32>,)>(name);
        kernel.require("one thread has an element", |launch, (x,)| {
            launch.threads() == 1 && !x.is_empty()
        })
    });
    // SAFETY: each touches the first element, and the second waits before that.
    let (late, double) = unsafe { (late.declare(device)?, double.waits().declare(device)?) };
    let (waits, [x, seen], mut graph) = (
        waiting(device)?,
        [(); 2].map(|()| device.alloc(4).unwrap()),
        device.graph(),
    );
    let single = Launch::new(1, 1);
    graph.zero(&x)?;
    graph.kernel(&late, single, (&x,))?;
    graph.kernel(&double, single, (&x,))?;
    graph.kernel(&late, single, (&x,))?;
    graph.kernel(&waits, single, (&x, 1, 1))?;
    graph.kernel(&late, single, (&x,))?;
    graph.copy(&seen, &x)?;
    graph.kernel(&double, single, (&seen,))?;
    let mut step = graph.build()?;
    assert_eq!(step.dependent_launches(), 4);
    for _ in 0..100 {
        assert_eq!(run(&mut step, &seen)?[0], 2 * (5 * (2 * 7 + 7) + 1 + 7));
    }
    Ok(())
}

fn an_update_never_leaves_an_edge_into_what_does_not_wait(device: &Device) -> Outcome {
    let (kit, waits, x) = (Kit::new(device)?, waiting(device)?, device.alloc(1)?);
    let build = || -> Result<(Executable, Vec<Node>)> {
        x.upload(&[0])?;
        chain(device, &x, &[(&waits, one()); 3])
            .and_then(|(graph, nodes)| Ok((graph.build()?, nodes)))
    };
    let (mut step, nodes) = build()?;
    in_place(step.kernel(nodes[1], &waits, Launch::new(2, 32), (&x, 1, 2)));
    in_place(step.kernel(nodes[0], &kit.bump, one(), (&x, 1, 1)));
    assert_eq!((run(&mut step, &x)?[0], step.dependent_launches()), (36, 2));

    for (kernel, launch, edges) in [(&kit.bump, one(), 1), (&waits, Launch::new(1024, 256), 0)] {
        let (mut step, nodes) = build()?;
        let update = step.kernel(nodes[1], kernel, launch, (&x, 1, 1))?;
        assert!(
            matches!(&update, Update::Rebuilt(why) if why.contains("programmatic edge")),
            "{update:?}"
        );
        assert_eq!(
            (run(&mut step, &x)?[0], step.dependent_launches()),
            (31, edges)
        );
    }
    for index in 0..3 {
        let (mut step, nodes) = build()?;
        assert!(matches!(step.disable(nodes[index])?, Update::Rebuilt(_)));
        assert_eq!(
            (run(&mut step, &x)?[0], step.dependent_launches()),
            (6, usize::from(index != 1))
        );
    }
    Ok(())
}

fn code_for_an_older_gpu_keeps_plain_edges(device: &Device) -> Outcome {
    // SAFETY: it touches only what its rule has checked, and is not compiled for 9.0.
    let old = unsafe { bump(&Module::from_ptx(PTX)).waits().declare(device) }?;
    let (graph, _) = chain(device, &device.alloc(1)?, &[(&old, one()); 2])?;
    assert_eq!(
        (old.waits(), graph.build()?.dependent_launches()),
        (false, 0)
    );
    Ok(())
}

fn a_chain_is_profiled_and_exported(device: &Device) -> Outcome {
    let (waits, x, mut graph) = (waiting(device)?, device.alloc(2)?, device.graph());
    for value in [1, 2] {
        graph.fill(x.slice(..1)?, value)?;
        graph.kernel(&waits, one(), (&x, 2, 0))?;
    }
    let mut step = graph.build()?;
    assert_eq!(step.dependent_launches(), 3);
    assert_eq!(step.profile()?.nodes().len(), 4);
    x.upload(&[0, 1])?;
    let (raw, mut outer) = (step.to_raw()?, device.graph());
    // SAFETY: the graph is live and keeps its memory alive. It is destroyed once it has been copied.
    unsafe {
        outer.import(raw, ())?;
        crate::raw::cuda().cuGraphDestroy(graphfuse_sys::CUgraph(raw))?;
    }
    assert_eq!(run(&mut outer.build()?, &x)?, [10, 25]);
    Ok(())
}

fn a_wait_is_inserted_into_cuda_c(device: &Device) -> Outcome {
    let module = Module::from_cuda(include_str!("kernels.cu"), &[]);
    // SAFETY: it touches only the elements that its rule has checked.
    let (waits, x) = (
        unsafe { bump(&module).insert_wait().declare(device) }?,
        device.alloc(1)?,
    );
    let mut step = chain(device, &x, &[(&waits, one()); 3])?.0.build()?;
    assert_eq!((run(&mut step, &x)?[0], step.dependent_launches()), (31, 2));
    Ok(())
}

fn an_inserted_wait_keeps_every_bit_of_a_float(device: &Device) -> Outcome {
    // Its loads are non-coherent, and its products may or may not be fused with the sums.
    let source = r#"extern "C" __global__ void mix(float* __restrict__ y, const float* __restrict__ x) {
        int i = threadIdx.x;
        float sum = 0;
        for (int at = 0; at < 64; at++) {
            float product = x[i] * x[(i + at) % 256];
            sum += product + x[at] * x[i];
            y[i] = y[i] * x[at] - product;
        }
        y[i] += expf(sum / 64) * rsqrtf(x[i]) + sinf(sum) / x[i] + (float)((double)sum * x[i] + 1);
    }"#;
    let mut rng = fastrand::Rng::with_seed(1);
    let x = device.upload(&[(); 256].map(|()| 0.25 + rng.f32() / 2.0))?;
    for options in [&[][..], &["--fmad=false"], &["--use_fast_math"]] {
        let module = Module::from_cuda(source, options);
        let mut found = Vec::new();
        for waits in [false, true] {
            let mut kernel = (module.kernel::<(InOut<f32>, In<f32>)>("mix"))
                .require("all have 256", |launch, (y, x)| {
                    *launch == Launch::new(1, 256) && [y.len(), x.len()] == [256; 2]
                });
            if waits {
                kernel = kernel.insert_wait();
            }
            // SAFETY: every index is under 256.
            let (kernel, y) = (
                unsafe { kernel.declare(device) }?,
                device.upload(&[1.0; 256])?,
            );
            kernel.launch(Launch::new(1, 256), (&y, &x))?;
            let y = y.download()?;
            assert!(kernel.waits() == waits && y.iter().all(|it| it.is_normal()));
            found.push(Vec::from_iter(y.into_iter().map(f32::to_bits)));
        }
        assert_eq!(found[0], found[1], "{options:?}");
    }
    Ok(())
}

fn a_wait_that_cannot_be_right_is_refused(device: &Device) -> Outcome {
    let (module, binary) = (Module::from_ptx(PTX), Module::from_binary(b"\x7fELF"));
    let idle = Module::from_ptx(
        ".version 8.0 .target sm_90 .entry idle() { ret; } // griddepcontrol.wait",
    );
    // SAFETY: none is loaded.
    unsafe {
        refused(
            bump(&module).barrier().insert_wait().declare(device),
            &["a barrier starts only once"],
        );
        refused(
            bump(&binary).insert_wait().declare(device),
            &["cannot be inserted into a cubin"],
        );
        refused(
            idle.kernel::<()>("idle").waits().declare(device),
            &["has no griddepcontrol.wait"],
        );
        let cooperates = module
            .kernel::<(InOut<u32>, u32)>("reverse")
            .insert_wait()
            .declare(device);
        refused(
            cooperates,
            &["kernel \"reverse\"", "lockstep of sm_60", "compute_70"],
        );
    }
    Ok(())
}

const LEN: usize = 96;

/// One node over parts of a pool, and its effect on a model of that.
#[derive(Clone, Copy, Debug)]
enum Step {
    Bump {
        at: usize,
        len: usize,
        k: u32,
        waits: bool,
    },
    Fill {
        at: usize,
        len: usize,
        value: u32,
    },
    /// Copies the first words to later ones, and then clears the first.
    Move {
        to: usize,
        len: usize,
    },
}

impl Step {
    fn random(rng: &mut fastrand::Rng, is_kernel: bool) -> Self {
        // Most cover the middle, and so depend on one another.
        let at = rng.usize(..LEN / 2);
        let (len, value) = (rng.usize(LEN / 3..=LEN - at), rng.u32(..));
        match rng.u8(..4) {
            chance if is_kernel => Self::Bump {
                at,
                len,
                k: value,
                waits: chance > 0,
            },
            0 => Self::Move {
                to: LEN / 2 + at / 2,
                len: len / 4,
            },
            _ => Self::Fill { at, len, value },
        }
    }

    fn apply(self, pool: &mut [u32]) {
        match self {
            Self::Bump { at, len, k, .. } => pool[at..][..len]
                .iter_mut()
                .for_each(|it| *it = it.wrapping_mul(5).wrapping_add(k)),
            Self::Fill { at, len, value } => pool[at..][..len].fill(value),
            Self::Move { to, len } => {
                pool.copy_within(..len, to);
                pool[..len].fill(0);
            }
        }
    }
}

fn random_chains_give_the_models_bytes_through_updates(device: &Device) -> Outcome {
    let (kernels, mut edges) = ([Kit::new(device)?.bump, waiting(device)?], 0);
    for seed in cases(300) {
        let (mut rng, pool, mut model) =
            (fastrand::Rng::with_seed(seed), device.alloc(LEN)?, [0; LEN]);
        let part = |at: usize, len: usize| pool.slice(at..at + len).unwrap();
        macro_rules! verb {
            ($step:expr, $on:ident $(, $node:expr)?) => {
                match $step {
                    Step::Bump { at, len, k, waits } => $on.kernel($($node,)? &kernels[usize::from(waits)], one(), (&part(at, len), len as u32, k)),
                    Step::Fill { at, len, value } => $on.fill($($node,)? part(at, len), value),
                    Step::Move { to, len } => $on.batch($($node,)? [Entry::copy(part(to, len), part(0, len)), Entry::zero(part(0, len))]),
                }
            };
        }
        let (mut graph, mut nodes) = (device.graph(), Vec::new());
        for _ in 0..rng.usize(2..12) {
            let is_kernel = rng.u8(..3) > 0;
            let step = Step::random(&mut rng, is_kernel);
            nodes.push((verb!(step, graph)?, step, true));
        }
        let mut built = graph.build()?;
        edges += built.dependent_launches();
        for _ in 0..6 {
            nodes
                .iter()
                .filter(|it| it.2)
                .for_each(|it| it.1.apply(&mut model));
            assert_eq!(run(&mut built, &pool)?, model, "seed {seed}: {nodes:?}");
            let index = rng.usize(..nodes.len());
            let (node, step, is_enabled) = &mut nodes[index];
            match rng.u8(..4) {
                0 if std::mem::replace(is_enabled, false) => built.disable(*node),
                0 => built.enable(*node).inspect(|_| *is_enabled = true),
                _ => {
                    *step = Step::random(&mut rng, matches!(step, Step::Bump { .. }));
                    verb!(*step, built, *node)
                }
            }?;
        }
    }
    assert_eq!(edges > 20, kernels[1].waits(), "{edges} edges");
    Ok(())
}
