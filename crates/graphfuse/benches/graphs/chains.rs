//! What dependent launch wins, beside the same graph with kernels that do not wait.

use graphfuse::{Buffer, Device, Executable, Graph, InOut, Kernel, Launch, Module, Result};

use crate::shapes::PTX;
use crate::{Outcome, each, median_pair, race};

const KERNELS: usize = 256;

type Bump = Kernel<(InOut<u32>, u32, u32)>;
type Recipe<'a> = &'a dyn Fn(&mut Graph, &Bump, &Buffer<u32>) -> Result<()>;

fn bump(graph: &mut Graph, kernel: &Bump, x: &Buffer<u32>) -> Result<()> {
    graph
        .kernel(kernel, Launch::over(x.len()), (x, x.len() as u32, 1))
        .map(drop)
}

pub fn run(device: &Device) -> Outcome {
    let module = Module::from_ptx(PTX);
    let declaration = || {
        module
            .kernel("bump")
            .require("n is within x", |_, (x, n, _): (&Buffer<u32>, u32, u32)| {
                n as usize <= x.len()
            })
    };
    // SAFETY: it touches `n` elements.
    let kernels: [Bump; 2] = unsafe {
        [
            declaration().declare(device)?,
            declaration().insert_wait().declare(device)?,
        ]
    };
    let row = |name: &str, words: usize, recipe: Recipe<'_>| -> Outcome {
        let stream = device.default_stream()?;
        let build = |kernel, x: &Buffer<u32>| {
            let mut graph = device.graph();
            recipe(&mut graph, kernel, x)?;
            let mut step = graph.build()?;
            x.upload(&vec![1; words])?;
            step.launch()?;
            x.download().map(|output| (step, output))
        };
        // Where an instance and its buffer lie in memory moves its time, so several are made and kept.
        let (mut all, mut kept) = (Vec::new(), Vec::new());
        for _ in 0..7 {
            let x = device.alloc(words)?;
            let ((mut plain, expected), (mut waiting, found)) =
                (build(&kernels[0], &x)?, build(&kernels[1], &x)?);
            assert!(found == expected, "the outputs differ");
            let time = |step: &mut Executable| {
                each(10, |_| Ok(step.launch()?), || Ok(stream.synchronize()?))
            };
            all.push(race(
                7,
                [&mut || time(&mut plain), &mut || time(&mut waiting)],
            )?);
            kept.push((plain, waiting));
        }
        let [before, after] = median_pair(all);
        let (edges, gain) = (kept[0].1.dependent_launches(), before / after);
        println!("| {name} | {words} | {edges} | {before:.1} | {after:.1} | {gain:.2}× |");
        Ok(())
    };

    println!(
        "\n| µs for {KERNELS} kernels | words | programmatic edges | plain | waiting | gain |\n|---|---|---|---|---|---|"
    );
    for words in [256, 8192, 65_536, 262_144, 1 << 20] {
        row("a chain", words, &|graph, kernel, x| {
            (0..KERNELS).try_for_each(|_| bump(graph, kernel, x))
        })?;
    }
    for fills in [1, 4] {
        row(
            &format!("{fills} fills after each"),
            8192,
            &|graph, kernel, x| {
                (0..KERNELS).try_for_each(|_| {
                    bump(graph, kernel, x)?;
                    (0..fills).try_for_each(|at| {
                        graph.fill(x.slice(1024 * at..1024 * at + 64)?, 7).map(drop)
                    })
                })
            },
        )?;
    }
    for (name, from) in [
        ("a copy after each", 64),
        ("an unaligned copy after each", 65),
    ] {
        row(name, 8192, &|graph, kernel, x| {
            (0..KERNELS).try_for_each(|_| {
                bump(graph, kernel, x)?;
                graph
                    .copy(x.slice(..64)?, x.slice(from..from + 64)?)
                    .map(drop)
            })
        })?;
    }
    for (chains, words) in [(4, 8192), (32, 8192), (4, 65_536)] {
        row(
            &format!("{chains} chains side by side"),
            chains * words,
            &|graph, kernel, x| {
                (0..KERNELS).try_for_each(|at| {
                    bump(
                        graph,
                        kernel,
                        &x.slice(at % chains * words..)?.slice(..words)?,
                    )
                })
            },
        )?;
    }
    row(
        "one block on all the words",
        1 << 18,
        &|graph, kernel, x| {
            (0..KERNELS).try_for_each(|_| {
                graph
                    .kernel(kernel, Launch::new(1, 1024), (x, x.len() as u32, 1))
                    .map(drop)
            })
        },
    )
}
