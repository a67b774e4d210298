//! Timing each node of a graph by small kernels that note the time before it and after it.
//!
//! That needs no profiler's library, and leaves nothing behind that would slow later launches.

use std::sync::Arc;

use graphfuse_plan::Region;
use graphfuse_plan::graph::{EdgeData, Kind};
use graphfuse_plan::order;
use graphfuse_plan::profile::{self, Source};
use graphfuse_sys::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;

use super::read::read;
use crate::device::{Gpu, GpuStream, LastStream, Library, Retiring};
use crate::driver::{After, Body, Edge, Entered, Event, Graph, Instance, Memory, Node, Operation};
use crate::transfer::Command;
use crate::{Profile, Result};

static STAMP: Library = Library::new(
    concat!(include_str!("../../kernels/stamp.ptx"), "\0"),
    &["graphfuse_stamp"],
);

/// The launches of one profile, which its graph as given and as it runs share.
pub(crate) const LAUNCHES: usize = 24;
/// The stamps in the chain that shows what one costs.
const CALIBRATION: usize = 33;

/// Launches an instance, waits for it, and gives its microseconds.
pub(crate) type Run<'a> = &'a mut dyn FnMut(&mut Instance) -> Result<f64>;

/// A [`Run`] on `stream`, after the launches that `last` knows of. `guard` lasts until the launch is made.
pub(crate) fn run_on<G>(
    stream: &GpuStream,
    last: &mut LastStream,
    instance: &mut Instance,
    guard: G,
) -> Result<f64> {
    let [start, end] = [
        Arc::new(Event::new(stream.gpu.context)?),
        Arc::new(Event::new(stream.gpu.context)?),
    ];
    stream.submit(|queue| {
        if queue.is_captured {
            return Err(crate::device::waited_in_capture());
        }
        last.move_to(stream, queue)?;
        queue.enqueue(&Operation::Record(&start))?;
        last.launch(instance, stream, queue)?;
        queue.enqueue(&Operation::Record(&end))
    })?;
    drop(guard);
    stream.synchronize()?;
    Ok(end.since(&start)?.unwrap_or_default().as_secs_f64() * 1e6)
}

/// Without the lowest and the highest. A median would keep the steps of a coarse clock.
pub(crate) fn typical(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    let middle = &samples[1..samples.len() - 1];
    middle.iter().sum::<f64>() / middle.len() as f64
}

struct Stamps {
    gpu: &'static Gpu,
    memory: Retiring<Memory>,
    count: usize,
}

impl Stamps {
    fn add(
        &mut self,
        graph: &mut Graph,
        entered: &Entered,
        after: &[Node],
    ) -> Result<(Node, usize)> {
        let argument = (self.memory.address() + 8 * self.count as u64)
            .to_ne_bytes()
            .into();
        let command = Command::Kernel {
            function: STAMP.function(self.gpu, 0)?,
            blocks: 1,
            threads: 1,
            shared_bytes: 0,
            argument,
        };
        self.count += 1;
        Ok((
            graph.add(
                entered,
                &command.operation(),
                After::new(Body::default(), after),
            )?,
            self.count - 1,
        ))
    }

    /// In microseconds from the first.
    fn fetch(&self) -> Result<Vec<f64>> {
        let mut nanos = vec![0u64; self.count];
        let region =
            Region::linear(self.memory.address(), 8 * self.count as u64).expect("there is a stamp");
        self.gpu
            .context
            .download(bytemuck::cast_slice_mut(&mut nanos), region)?;
        Ok(nanos
            .iter()
            .map(|it| it.wrapping_sub(nanos[0]) as i64 as f64 / 1e3)
            .collect())
    }
}

/// Launches `graph` that many times, half of them with stamps, which it keeps. Its `disabled` kernels stay off.
/// `before` is the profile of the graph as given, if this is another.
pub(crate) fn profile(
    gpu: &'static Gpu,
    graph: &mut Graph,
    (source, disabled): (impl Fn(Node) -> Source, &[Node]),
    (launches, before): (usize, Option<&Profile>),
    run: Run<'_>,
) -> Result<Profile> {
    let instantiate = |graph: &mut Graph| -> Result<Instance> {
        let mut instance = Instance::new(
            gpu.context,
            graph,
            CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY.into(),
        )?;
        disabled
            .iter()
            .try_for_each(|&node| instance.set_enabled(graph, node, false))?;
        Ok(instance)
    };
    let reading = read(graph, true)?;
    let (plan, nodes) = (&reading.input.plan, &reading.handles.nodes);
    let mut instance = instantiate(graph)?;
    let plain: Vec<f64> = (0..launches / 2)
        .map(|_| run(&mut instance))
        .collect::<Result<_>>()?;
    // A graph that allocates may have only one instance.
    drop(instance);

    let memory = Retiring::new(
        gpu,
        gpu.allocate(8 * (2 * nodes.len() + CALIBRATION), false)?,
    );
    let (mut stamps, entered) = (
        Stamps {
            gpu,
            memory,
            count: 0,
        },
        reading.contexts.enter(gpu)?,
    );
    let mut opening = stamps.add(graph, &entered, &[])?;
    for _ in 1..CALIBRATION {
        opening = stamps.add(graph, &entered, &[opening.0])?;
    }
    let (mut waits, mut waiters) = (vec![Vec::new(); nodes.len()], vec![0; nodes.len()]);
    for edge in &plan.edges {
        waits[edge.to.index()].push(edge);
        waiters[edge.from.index()] += 1;
    }
    let mut around = vec![[opening; 2]; nodes.len()];
    for id in order::topological(plan).expect("the driver has instantiated it") {
        let (node, waits) = (nodes[id.index()], &waits[id.index()]);
        let mut earlier = Vec::from_iter(waits.iter().map(|it| around[it.from.index()][1].0));
        earlier.sort_unstable();
        earlier.dedup();
        // Where branches part or meet, the wait is no part of the node's time.
        let start = match waits[..] {
            [only] if waiters[only.from.index()] == 1 => around[only.from.index()][1],
            [] => stamps.add(graph, &entered, &[opening.0])?,
            _ => stamps.add(graph, &entered, &earlier)?,
        };
        for edge in waits {
            // The driver removes no edge of a graph that allocates, where the new ones then imply it.
            _ = graph.disconnect(
                Body::default(),
                Edge {
                    from: nodes[edge.from.index()],
                    to: node,
                    data: edge.data,
                },
            );
        }
        graph.connect(
            Body::default(),
            Edge {
                from: start.0,
                to: node,
                data: EdgeData::default(),
            },
        )?;
        around[id.index()] = [start, stamps.add(graph, &entered, &[node])?];
    }
    drop(entered);

    let mut instance = instantiate(graph)?;
    let runs: Vec<Vec<f64>> = (0..launches / 2)
        .map(|_| run(&mut instance).and_then(|_| stamps.fetch()))
        .collect::<Result<_>>()?;
    let between = |[start, end]: [usize; 2]| {
        typical(runs[1..].iter().map(|it| it[end] - it[start]).collect())
    };
    let overhead = between([CALIBRATION / 2, CALIBRATION - 1]) / (CALIBRATION / 2) as f64;
    let time = |(it, node): (&[(Node, usize); 2], &graphfuse_plan::graph::Node)| match node.kind {
        Kind::Empty => 0.0,
        _ => (between(it.map(|it| it.1)) - overhead).max(0.0),
    };
    let mut times = Vec::from_iter(around.iter().zip(&plan.nodes).map(time));
    let sources = Vec::from_iter(nodes.iter().map(|&it| source(it)));
    if let Some(before) = before {
        profile::leave_out_waits(&mut times, &sources, before);
    }
    Ok(profile::of(
        plan,
        sources,
        &times,
        typical(plain[1..].into()),
    ))
}
