//! Matching formulas against the framework's own kernels, on this GPU.
//!
//! The framework runs each [`Sample`] at once, on its caller's thread. The formulas are compiled and tried later.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard};

use graphfuse_codegen::{Launch, render};
use graphfuse_plan::Region;
use graphfuse_plan::fuse::{Matches, Sample, Statement, body_alone, relaunches};
use graphfuse_plan::trace::{Call, Trace};

use super::super::driver_editor::Unedited;
use super::super::read::read;
use super::compiler::Compiler;
use crate::Result;
use crate::device::{Gpu, PerDevice, PooledMemory};
use crate::driver::Stream;
use crate::mutex::lock;

/// Calls for a framework to make.
pub struct SampleCalls<'a> {
    /// The `CUstream` to make them on. It lives as long as the process.
    pub stream: *mut c_void,
    /// The GPU's memory that holds all their tensors.
    pub memory: Region,
    /// In order.
    pub calls: &'a [Call],
    /// Whether each result is then copied, bit for bit, to where its call has it.
    pub places_results: bool,
}

/// Makes the calls, and tells whether it could.
pub type Framework<'a> = &'a mut dyn FnMut(SampleCalls<'_>) -> bool;

enum Trial {
    /// What the framework has left in the sample's memory.
    Open(Arc<[u8]>),
    Done(Option<usize>),
}

fn trials(gpu: &Gpu) -> MutexGuard<'static, HashMap<Sample, Trial>> {
    static TRIALS: PerDevice<Mutex<HashMap<Sample, Trial>>> = PerDevice::new();
    lock(TRIALS.of_gpu(gpu).get_or_init(Mutex::default))
}

/// Has the framework run each sample that neither this process nor the cache knows.
#[allow(unsafe_code)]
pub(super) fn open(
    compiler: &Compiler,
    (trace, captured): (&Trace, &mut Unedited),
    samples: &[Sample],
    framework: Framework<'_>,
) -> Result<()> {
    static STREAMS: PerDevice<Mutex<Option<Stream>>> = PerDevice::new();
    let (gpu, mut new) = (compiler.gpu, Vec::new());
    for sample in samples.iter().filter(|it| !trials(gpu).contains_key(it)) {
        match compiler.cache.get(&sample.key()) {
            Some(formula) => {
                _ = trials(gpu).insert(
                    sample.clone(),
                    Trial::Done(formula.first().map(|&it| it.into())),
                )
            }
            None => new.push(sample),
        }
    }
    let Some(bytes) = new.iter().map(|it| it.bytes()).max() else {
        return Ok(());
    };
    let (mut stream, _relaxed) = (
        lock(STREAMS.of_gpu(gpu).get_or_init(Mutex::default)),
        gpu.context.enter_relaxed()?,
    );
    let stream = match &mut *stream {
        Some(it) => it,
        none => none.insert(Stream::new(gpu.context)?),
    };
    let scratch = PooledMemory::unspecified(gpu, bytes as usize)?;
    let relaunches = relaunches(trace, scratch.address);
    for sample in new {
        let (calls, mut bytes) = (
            Vec::from_iter(sample.calls(scratch.address)),
            sample.memory(scratch.address).bytes,
        );
        let memory =
            Region::linear(scratch.address, sample.bytes()).expect("a sample has a result");
        let mut run = |calls, places_results| {
            framework(SampleCalls {
                stream: stream.expose(),
                memory,
                calls,
                places_results,
            })
        };
        scratch.write(&bytes)?;
        let mut is_same = match relaunches.get(sample) {
            Some(it) => {
                let (node, queue) = (captured.nodes[it.node.index()], stream.queue()?);
                // SAFETY: the arguments are the node's, but for the addresses of all that its kernel touches. Those
                // point at tensors of the same layouts in `scratch`, which outlives the wait below.
                let launch = |it: &Vec<_>| unsafe { captured.graph.launch_like(node, it, &queue) };
                it.arguments.iter().try_for_each(launch).is_ok()
            }
            None => !sample.is_relaunched() && run(&calls, true),
        };
        stream.queue()?.synchronize()?;
        scratch.read(&mut bytes)?;

        if is_same && !sample.is_relaunched() {
            let capture = stream.begin_capture()?;
            let has_run = run(&calls[..1], false);
            let made = capture.end().and_then(|mut graph| read(&mut graph, false));
            is_same = has_run
                && made.is_ok_and(|it| {
                    sample.has_nodes(&Vec::from_iter(
                        it.input.plan.nodes.iter().map(|it| &it.kind),
                    ))
                });
        }
        trials(gpu).entry(sample.clone()).or_insert(if is_same {
            Trial::Open(bytes.into())
        } else {
            Trial::Done(None)
        });
    }
    Ok(())
}

/// Tries the formulas of the samples that are open, each one's first before any second. All have been [opened](open).
pub(super) fn close(
    compiler: &Compiler,
    samples: &[Sample],
    go_on: impl Fn() -> Result<()>,
) -> Result<Matches> {
    let gpu = compiler.gpu;
    let expected = |sample| match &trials(gpu)[sample] {
        Trial::Open(bytes) => Some((sample, bytes.clone())),
        Trial::Done(_) => None,
    };
    let open = Vec::from_iter(samples.iter().filter_map(expected));
    if let Some(bytes) = open.iter().map(|it| it.0.bytes_with_scratch()).max() {
        let (scratch, stream) = (
            PooledMemory::unspecified(gpu, bytes as usize)?,
            Stream::new(gpu.context)?,
        );
        let with_formulas = |(sample, expected): (_, _)| {
            (
                sample,
                expected,
                Sample::formulas(sample, scratch.address).into_iter(),
            )
        };
        let mut open = Vec::from_iter(open.into_iter().map(with_formulas));
        let settle = |sample: &Sample, formula: Option<usize>| {
            trials(gpu).insert(sample.clone(), Trial::Done(formula));
            if sample.has_versioned_kernels() {
                compiler
                    .cache
                    .put(&sample.key(), &Vec::from_iter(formula.map(|it| it as u8)));
            }
        };
        while !open.is_empty() {
            go_on()?;
            let mut round = Vec::new();
            for (sample, expected, mut formulas) in std::mem::take(&mut open) {
                let launch_alone =
                    |it: &Statement| Some(Launch::new(&[&render(&body_alone(it)?, 0)]));
                let launches =
                    |all: &[Statement]| all.iter().map(launch_alone).collect::<Option<Vec<_>>>();
                match formulas.find_map(|(at, all)| Some((at, launches(&all)?, all))) {
                    Some(next) => round.push((sample, expected, formulas, next)),
                    None => settle(sample, None),
                }
            }
            let mut commands = compiler
                .commands(&Vec::from_iter(round.iter().flat_map(|it| &it.3.1)), 0)?
                .into_iter();
            for (sample, expected, formulas, (formula, launches, statements)) in round {
                let (mut bytes, queue) = (
                    sample.memory_before(&statements, scratch.address, &expected),
                    stream.queue()?,
                );
                scratch.write(&bytes)?;
                let launched = commands
                    .by_ref()
                    .take(launches.len())
                    .try_for_each(|it| queue.enqueue(&it.operation()));
                queue.synchronize().and(launched)?;
                scratch.read(&mut bytes)?;
                match *bytes == *expected {
                    true => settle(sample, Some(formula)),
                    false => open.push((sample, expected, formulas)),
                }
            }
        }
    }
    let trials = trials(gpu);
    let outcome = |sample: &Sample| match trials[sample] {
        Trial::Done(formula) => (sample.clone(), formula),
        Trial::Open(_) => (sample.clone(), None),
    };
    Ok(samples.iter().map(outcome).collect())
}
