//! What dependent launch wins, beside the same graph with kernels that do not wait.

use graphfuse::{Buffer, Device, Executable, Graph, InOut, Kernel, Launch, Module, Result};

use crate::shapes::PTX;
use crate::{Outcome, each, race};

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
        let (stream, x) = (device.default_stream()?, device.alloc(words)?);
        let build = |kernel| {
            let mut graph = device.graph();
            recipe(&mut graph, kernel, &x)?;
            let mut step = graph.build()?;
            x.upload(&vec![1; words])?;
            step.launch()?;
            x.download().map(|output| (step, output))
        };
        let ((mut plain, expected), (mut waiting, found)) =
            (build(&kernels[0])?, build(&kernels[1])?);
        assert!(found == expected, "the outputs differ");
        let time =
            |step: &mut Executable| each(20, |_| Ok(step.launch()?), || Ok(stream.synchronize()?));
        let [before, after] = race(15, [&mut || time(&mut plain), &mut || time(&mut waiting)])?;
        let (edges, gain) = (waiting.dependent_launches(), before / after);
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
    row("a copy after each", 8192, &|graph, kernel, x| {
        (0..KERNELS).try_for_each(|_| {
            bump(graph, kernel, x)
                .and_then(|()| graph.copy(x.slice(..64)?, x.slice(64..128)?).map(drop))
        })
    })?;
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
