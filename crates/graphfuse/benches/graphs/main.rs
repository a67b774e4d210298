//! What graphs cost beside the driver's own calls, and what the optimiser wins. `docs/graphs.md` has
//! the figures. Without a GPU, only the host's part runs.
#![allow(unsafe_code)]

mod raw;

use std::process::Command;
use std::time::Instant;

use graphfuse::{Buffer, Device, Executable, Graph, InOut, Kernel, Launch, Module, Node};
use raw::Raw;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const PTX: &str = include_str!("../../tests/device/graphs/kernels.ptx");
/// Every fill and kernel works on this many words, a kernel in one block.
const WORDS: usize = 1024;
const LANES: usize = 8;
const BLOCK: u32 = 1024;
const VALUE: u32 = 0x0102_0304;

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    /// Kernels on one buffer.
    Dependent,
    /// Kernels, each on its own buffer.
    Independent,
    /// Kernels that take turns on a few buffers.
    Interleaved,
    /// A fill and a kernel on each buffer.
    Pairs,
    /// A fill of each buffer.
    Fills,
}

const SHAPES: [Shape; 4] = [
    Shape::Dependent,
    Shape::Independent,
    Shape::Pairs,
    Shape::Fills,
];
/// The argument with which it runs itself, before a shape's index and a number of nodes.
const ONCE: &str = "--build-once";

impl Shape {
    fn name(self) -> &'static str {
        match self {
            Self::Dependent => "dependent kernels",
            Self::Independent => "independent kernels",
            Self::Interleaved => "kernels on 8 buffers in turn",
            Self::Pairs => "nodes of (fill, kernel)",
            Self::Fills => "fills",
        }
    }

    /// Whether graphfuse is left to find its edges. Any other shape is given as a chain, as by a capture.
    fn is_inferred(self) -> bool {
        matches!(self, Self::Dependent | Self::Interleaved)
    }

    /// Each step's buffer, and whether it has a fill and a kernel.
    fn steps(self, nodes: usize) -> impl Iterator<Item = (usize, bool, bool)> {
        let count = if self == Self::Pairs {
            nodes / 2
        } else {
            nodes
        };
        (0..count).map(move |step| match self {
            Self::Dependent => (0, false, true),
            Self::Independent => (step, false, true),
            Self::Interleaved => (step % LANES, false, true),
            Self::Pairs => (step, true, true),
            Self::Fills => (step, true, false),
        })
    }
}

struct Bench {
    device: Device,
    bump: Kernel<(InOut<u32>, u32, u32)>,
    pool: Buffer<u32>,
    /// With gaps between them, so that fills do not merge.
    parts: Vec<Buffer<u32>>,
}

impl Bench {
    fn new(device: Device, parts: usize) -> Outcome<Self> {
        let bump = Module::from_ptx(PTX)
            .kernel::<(InOut<u32>, u32, u32)>("bump")
            .require("n is within x", |_, (x, n, _)| n as usize <= x.len())
            .cpu(|_, _| unreachable!("the CPU only builds"));
        // SAFETY: it touches `n` elements.
        let bump = unsafe { bump.declare(&device) }?;
        let pool = device.alloc(parts * (WORDS + 64))?;
        let part = |index| pool.slice(index * (WORDS + 64)..index * (WORDS + 64) + WORDS);
        let parts = (0..parts).map(part).collect::<Result<_, _>>()?;
        Ok(Self {
            device,
            bump,
            pool,
            parts,
        })
    }

    /// With `chained`, an edge joins each node to the last, as in a capture. Also gives the last node.
    fn graph(
        &self,
        shape: Shape,
        nodes: usize,
        chained: bool,
        optimise: bool,
    ) -> Outcome<(Graph, Node)> {
        let (mut graph, mut last) = (self.device.graph(), None);
        graph.optimise(optimise);
        for (part, with_fill, with_kernel) in shape.steps(nodes) {
            let x = &self.parts[part];
            let fill = with_fill.then(|| graph.fill(x, VALUE));
            let kernel = with_kernel
                .then(|| graph.kernel(&self.bump, Launch::new(1, BLOCK), (x, WORDS as u32, 1)));
            for node in fill.into_iter().chain(kernel) {
                let node = node?;
                if let Some(last) = last.replace(node).filter(|_| chained) {
                    graph.edge(last, node)?;
                }
            }
        }
        Ok((graph, last.ok_or("no nodes")?))
    }

    fn built(&self, shape: Shape, nodes: usize, optimise: bool) -> Outcome<(Executable, Node)> {
        let (graph, last) = self.graph(shape, nodes, !shape.is_inferred(), optimise)?;
        Ok((graph.build()?, last))
    }

    fn chain<'a>(&self, raw: &'a Raw, shape: Shape, nodes: usize) -> Outcome<raw::Chain<'a>> {
        let mut chain = raw.chain()?;
        for (part, with_fill, with_kernel) in shape.steps(nodes) {
            let lane = if shape.is_inferred() { part } else { 0 };
            chain.add(lane, self.parts[part].address(), with_fill, with_kernel)?;
        }
        Ok(chain)
    }
}

/// The microseconds that `work` takes, without those of dropping its result.
fn micros<T>(work: impl FnOnce() -> Outcome<T>) -> Outcome<f64> {
    let start = Instant::now();
    let _result = work()?;
    Ok(start.elapsed().as_secs_f64() * 1e6)
}

/// The microseconds for each of `calls` calls, with one `finish` after all.
fn each(
    calls: u32,
    mut call: impl FnMut(u32) -> Outcome,
    finish: impl FnOnce() -> Outcome,
) -> Outcome<f64> {
    Ok(micros(|| (0..calls).try_for_each(&mut call).and_then(|()| finish()))? / f64::from(calls))
}

/// Each contender's median. They take turns, after a round that does not count, and in a new order each
/// time, since each inherits the heap that the last one left.
fn race<const N: usize>(
    rounds: usize,
    contenders: [&mut dyn FnMut() -> Outcome<f64>; N],
) -> Outcome<[f64; N]> {
    let mut times = [const { Vec::new() }; N];
    let (mut order, mut random) = (Vec::from_iter(0..N), fastrand::Rng::with_seed(1));
    for _ in 0..=rounds {
        random.shuffle(&mut order);
        for &at in &order {
            times[at].push(contenders[at]()?);
        }
    }
    Ok(times.map(|mut times| {
        *times[1..]
            .select_nth_unstable_by(rounds / 2, f64::total_cmp)
            .1
    }))
}

/// Prints the microseconds of one build for the CPU.
fn build_once(shape: Shape, nodes: usize) -> Outcome {
    let bench = Bench::new(Device::cpu(), nodes)?;
    let time = micros(|| Ok(bench.graph(shape, nodes, false, true)?.0.build()?))?;
    println!("{time}");
    Ok(())
}

/// Each build has a process of its own. In one, the small would reuse the pages of the large.
fn on_the_host() -> Outcome {
    println!(
        "\n| added, ordered, optimised and checked, ms | 10,000 | 100,000 | growth |\n|---|---|---|---|"
    );
    for (index, shape) in SHAPES.into_iter().enumerate() {
        let build = |nodes: &str| {
            let mut child = Command::new(std::env::current_exe()?);
            let output = child.args([ONCE, &index.to_string(), nodes]).output()?;
            Ok(String::from_utf8(output.stdout)?.trim().parse()?)
        };
        let [small, large] = race(9, [&mut || build("10000"), &mut || build("100000")])?;
        println!(
            "| {} | {:.1} | {:.0} | {:.1}× |",
            shape.name(),
            small / 1e3,
            large / 1e3,
            large / small
        );
    }
    Ok(())
}

fn launching_and_updating(bench: &Bench, raw: &Raw) -> Outcome {
    println!("\n| µs for each | driver | graphfuse | ratio |\n|---|---|---|---|");
    let (stream, x) = (bench.device.default_stream()?, &bench.parts[0]);
    for (name, shape, nodes, updates, launches) in [
        ("launch 1 kernel", Shape::Dependent, 1, false, true),
        ("launch 100 kernels", Shape::Dependent, 100, false, true),
        (
            "update a kernel's value and launch it",
            Shape::Dependent,
            1,
            true,
            true,
        ),
        (
            "update a fill's value and launch it",
            Shape::Fills,
            1,
            true,
            true,
        ),
        (
            "update 1 of 100 kernels and launch them",
            Shape::Dependent,
            100,
            true,
            true,
        ),
        (
            "update a kernel's value, alone",
            Shape::Dependent,
            1,
            true,
            false,
        ),
        ("update a fill's value, alone", Shape::Fills, 1, true, false),
    ] {
        // Where an instance lies in memory moves its times by a few percent, so several are made and kept.
        let (mut all, mut kept) = (Vec::new(), Vec::new());
        for _ in 0..15 {
            let (mut chain, (mut step, node)) = (
                bench.chain(raw, shape, nodes)?,
                bench.built(shape, nodes, true)?,
            );
            chain.instantiate()?;
            let theirs = |k: u32| {
                match shape {
                    _ if !updates => {}
                    Shape::Fills => chain.set_last_fill(x.address(), VALUE + k)?,
                    _ => chain.set_last_kernel(x.address(), k)?,
                }
                if launches { chain.launch() } else { Ok(()) }
            };
            let mut ours = |k: u32| {
                match shape {
                    _ if !updates => {}
                    Shape::Fills => _ = step.fill(node, x, VALUE + k)?,
                    _ => {
                        _ = step.kernel(
                            node,
                            &bench.bump,
                            Launch::new(1, BLOCK),
                            (x, WORDS as u32, k),
                        )?
                    }
                }
                Ok(if launches {
                    step.launch_on(stream)
                } else {
                    Ok(())
                }?)
            };
            let calls = if nodes == 1 { 1000 } else { 20 };
            let times = race(
                15,
                [
                    &mut || each(calls, theirs, || raw.synchronize()),
                    &mut || each(calls, &mut ours, || Ok(stream.synchronize()?)),
                ],
            )?;
            all.push(times);
            kept.push((chain, step));
        }
        all.sort_by(|a, b| (a[1] / a[0]).total_cmp(&(b[1] / b[0])));
        let [theirs, ours] = all[all.len() / 2];
        println!(
            "| {name} | {theirs:.3} | {ours:.3} | {:.3} |",
            ours / theirs
        );
    }
    Ok(())
}

fn building(bench: &Bench, raw: &Raw) -> Outcome {
    println!(
        "\n| adding and instantiating, ms | driver | optimiser off | optimiser on |\n|---|---|---|---|"
    );
    for (shape, nodes) in [
        (Shape::Dependent, 100),
        (Shape::Dependent, 1000),
        (Shape::Dependent, 10_000),
        (Shape::Interleaved, 100),
        (Shape::Interleaved, 10_000),
        (Shape::Independent, 10_000),
        (Shape::Pairs, 10_000),
        (Shape::Fills, 10_000),
    ] {
        let theirs = || {
            bench
                .chain(raw, shape, nodes)
                .and_then(|mut chain| chain.instantiate().map(|()| chain))
        };
        let ours = |optimise| micros(|| bench.built(shape, nodes, optimise));
        let [theirs, off, on] = race(
            (40_000 / nodes).max(20) + 1,
            [&mut || micros(theirs), &mut || ours(false), &mut || {
                ours(true)
            }],
        )?
        .map(|it| it / 1e3);
        let name = shape.name();
        println!(
            "| {nodes} {name} | {theirs:.2} | {off:.2} ({:.2}×) | {on:.2} ({:.2}×) |",
            off / theirs,
            on / theirs
        );
    }

    println!(
        "\n| a chain of 10,000, ms | the driver instantiates it | graphfuse orders, optimises and checks it |\n|---|---|---|"
    );
    let host = Bench::new(Device::cpu(), 10_000)?;
    for shape in SHAPES {
        let mut theirs = || {
            bench
                .chain(raw, shape, 10_000)
                .and_then(|mut chain| micros(|| chain.instantiate()))
        };
        let mut ours = || {
            host.graph(shape, 10_000, true, true)
                .and_then(|(graph, _)| micros(|| Ok(graph.build()?)))
        };
        let [theirs, ours] = race(5, [&mut theirs, &mut ours])?;
        println!(
            "| {} | {:.1} | {:.1} |",
            shape.name(),
            theirs / 1e3,
            ours / 1e3
        );
    }
    Ok(())
}

fn optimising(bench: &Bench) -> Outcome {
    println!(
        "\n| a chain, µs a launch | as given | optimised | gain | saved | estimate |\n|---|---|---|---|---|---|"
    );
    let stream = bench.device.default_stream()?;
    for (shape, nodes) in [
        (Shape::Pairs, 200),
        (Shape::Independent, 256),
        (Shape::Fills, 256),
        (Shape::Dependent, 256),
    ] {
        let (mut before, mut after) = (
            bench.built(shape, nodes, false)?.0,
            bench.built(shape, nodes, true)?.0,
        );
        let start = Vec::from_iter(0..bench.pool.len() as u32);
        let output = |step: &mut Executable| {
            bench.pool.upload(&start)?;
            step.launch().and_then(|()| bench.pool.download())
        };
        assert!(
            output(&mut before)? == output(&mut after)?,
            "the outputs differ"
        );
        let estimate = after.report().estimated_saving().as_secs_f64() * 1e6;
        let time =
            |step: &mut Executable| each(50, |_| Ok(step.launch()?), || Ok(stream.synchronize()?));
        let [before, after] = race(15, [&mut || time(&mut before), &mut || time(&mut after)])?;
        let (name, gain, saved) = (shape.name(), before / after, before - after);
        println!(
            "| {nodes} {name} | {before:.1} | {after:.1} | {gain:.2}× | {saved:.0} | {estimate:.0} |"
        );
    }
    Ok(())
}

fn main() -> Outcome {
    if let [_, flag, shape, nodes] = &Vec::from_iter(std::env::args())[..]
        && flag == ONCE
    {
        return build_once(SHAPES[shape.parse::<usize>()?], nodes.parse()?);
    }
    match Device::cuda(0) {
        Ok(device) => {
            println!("{}", device.name());
            let (bench, raw) = (Bench::new(device, 10_000)?, Raw::new()?);
            launching_and_updating(&bench, &raw)?;
            optimising(&bench)?;
            building(&bench, &raw)?;
        }
        Err(why) => println!("the GPU's part is skipped, because {why}"),
    }
    on_the_host()
}
