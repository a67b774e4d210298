//! Solves `A x = b` by conjugate gradients, in one launch: the loop is a while node, and the device
//! itself decides when to stop. The answer is checked against direct elimination.
#![allow(unsafe_code)]

use graphfuse::{Device, In, InOut, Kernel, Launch, Module, Result};

/// `A` has this on its diagonal, and -1 beside it.
const DIAGONAL: f64 = 2.01;
const UNKNOWNS: usize = 10_000;

type Read = In<f64>;
type Write = InOut<f64>;

struct Kernels {
    multiply: Kernel<(Write, Read, usize, f64)>,
    dot: Kernel<(Write, Read, Read, usize)>,
    add_scaled: Kernel<(Write, Read, usize, f64, Read, Read)>,
    scale_and_add: Kernel<(Write, Read, usize, Read, Read)>,
    decide: Kernel<(InOut<u32>, Read, f64, u32)>,
}

fn declare(device: &Device) -> Result<Kernels> {
    const LENGTHS: &str = "vectors have n elements, and scalars one";
    let module = Module::from_ptx(include_str!("kernels.ptx"));
    let multiply = module
        .kernel::<(Write, Read, usize, f64)>("multiply")
        .require(LENGTHS, |_, (out, v, n, _)| [out.len(), v.len()] == [n, n])
        .cpu(|_, (out, v, n, diagonal)| {
            let at = |i: usize| v.get(i).unwrap_or(&0.0);
            (0..n).for_each(|i| out[i] = diagonal * v[i] - at(i.wrapping_sub(1)) - at(i + 1));
        });
    let dot = module
        .kernel::<(Write, Read, Read, usize)>("dot")
        .require(LENGTHS, |_, (out, a, b, n)| {
            [out.len(), a.len(), b.len()] == [1, n, n]
        })
        .require("it is one block of 256", |launch, _| {
            *launch == Launch::new(1, 256)
        })
        .cpu(|_, (out, a, b, _)| out[0] = a.iter().zip(b).map(|(a, b)| a * b).sum());
    let add_scaled = module
        .kernel::<(Write, Read, usize, f64, Read, Read)>("add_scaled")
        .require(LENGTHS, |_, (y, x, n, _, above, below)| {
            [y, x, above, below].map(|it| it.len()) == [n, n, 1, 1]
        })
        .cpu(|_, (y, x, n, sign, above, below)| {
            (0..n).for_each(|i| y[i] += sign * above[0] / below[0] * x[i])
        });
    let scale_and_add = module
        .kernel::<(Write, Read, usize, Read, Read)>("scale_and_add")
        .require(LENGTHS, |_, (y, x, n, above, below)| {
            [y, x, above, below].map(|it| it.len()) == [n, n, 1, 1]
        })
        .cpu(|_, (y, x, n, above, below)| {
            (0..n).for_each(|i| y[i] = x[i] + above[0] / below[0] * y[i])
        });
    let decide = module
        .kernel::<(InOut<u32>, Read, f64, u32)>("decide")
        .require(
            "the state has two words, and the scalar one",
            |_, (state, squared, ..)| [state.len(), squared.len()] == [2, 1],
        )
        .cpu(|_, (state, squared, tolerance, most)| {
            state[1] += 1;
            state[0] = (squared[0] > tolerance * tolerance && state[1] < most).into();
        });
    // SAFETY: each kernel touches only the elements that its rules have checked.
    unsafe {
        Ok(Kernels {
            multiply: multiply.declare(device)?,
            dot: dot.declare(device)?,
            add_scaled: add_scaled.declare(device)?,
            scale_and_add: scale_and_add.declare(device)?,
            decide: decide.declare(device)?,
        })
    }
}

/// The solution, and the rounds that it took.
fn solve(device: &Device, b: &[f64]) -> Result<(Vec<f64>, u32)> {
    let (kernels, n) = (declare(device)?, b.len());
    let (wide, block, thread) = (Launch::over(n), Launch::new(1, 256), Launch::new(1, 1));
    let (b, x, state) = (device.upload(b)?, device.alloc(n)?, device.alloc::<u32>(2)?);

    // The working vectors exist only while the graph runs.
    let mut graph = device.graph();
    let (r, p, ap) = (graph.alloc(n)?, graph.alloc(n)?, graph.alloc(n)?);
    let (rr, next_rr, pap) = (graph.alloc(1)?, graph.alloc(1)?, graph.alloc(1)?);

    // No edges are given. The two `add_scaled` share no written byte, so they may run side by side.
    let mut round = device.graph();
    round.kernel(&kernels.multiply, wide, (&ap, &p, n, DIAGONAL))?;
    round.kernel(&kernels.dot, block, (&pap, &p, &ap, n))?;
    round.kernel(&kernels.add_scaled, wide, (&x, &p, n, 1.0, &rr, &pap))?;
    round.kernel(&kernels.add_scaled, wide, (&r, &ap, n, -1.0, &rr, &pap))?;
    round.kernel(&kernels.dot, block, (&next_rr, &r, &r, n))?;
    round.kernel(&kernels.scale_and_add, wide, (&p, &r, n, &next_rr, &rr))?;
    round.kernel(&kernels.decide, thread, (&state, &next_rr, 1e-10, 1000))?;
    round.copy(&rr, &next_rr)?;

    let (go_on, rounds) = (state.slice(..1)?, state.slice(1..)?);
    graph.zero(&x)?;
    graph.copy(&r, &b)?;
    graph.copy(&p, &b)?;
    graph.fill(&go_on, 1)?;
    graph.zero(&rounds)?;
    graph.kernel(&kernels.dot, block, (&rr, &r, &r, n))?;
    graph.named("iterate").run_while(&go_on, round)?;

    graph.build()?.launch()?;
    Ok((x.download()?, rounds.download()?[0]))
}

/// Gaussian elimination, which for a tridiagonal matrix is one sweep down and one up.
fn eliminate(b: &[f64]) -> Vec<f64> {
    let (mut x, mut pivots) = (b.to_vec(), vec![DIAGONAL; b.len()]);
    for i in 1..b.len() {
        pivots[i] -= 1.0 / pivots[i - 1];
        x[i] += x[i - 1] / pivots[i - 1];
    }
    for i in (0..b.len()).rev() {
        x[i] = (x[i] + x.get(i + 1).unwrap_or(&0.0)) / pivots[i];
    }
    x
}

fn main() -> Result<()> {
    let b = Vec::from_iter((0..UNKNOWNS).map(|i| (0.37 * i as f64).sin()));
    let exact = eliminate(&b);
    for device in [Ok(Device::cpu()), Device::cuda(0)] {
        let Ok(device) = device.inspect_err(|why| println!("cuda: skipped, because {why}")) else {
            continue;
        };
        let (x, rounds) = solve(&device, &b)?;
        let errors = x.iter().zip(&exact).map(|(x, exact)| (x - exact).abs());
        let error = errors.max_by(f64::total_cmp).unwrap_or(0.0);
        println!("{device}: {rounds} rounds, and at most {error:.1e} from elimination's answer");
        assert!(error < 1e-8);
    }
    Ok(())
}
