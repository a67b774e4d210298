//! Nodes that hold whole graphs: children, conditionals, captures and libraries' calls.

use std::sync::Arc;

use graphfuse_plan::Plan;
use graphfuse_plan::graph::{self, Condition, Kind};
use graphfuse_sys::Version;

use super::builder::Graph;
use super::imported::Imported;
use super::level::{Level, Payload};
use super::new_node::NewNode;
use crate::device::{Gpu, Retiring};
use crate::memory::{Held, Use};
use crate::mutex::Owner;
use crate::stream::{self, Captured};
use crate::{Buffer, Device, Error, ErrorKind, LibraryCall, Result, Signature, Stream};

const MOST_BODIES: usize = 1 << 20;

impl NewNode {
    pub fn child(device: &Device, child: Graph) -> Result<Self> {
        let (plan, level) = nested(device, child)?;
        let (kind, payload) = (Kind::Child(plan.into()), Payload::Child(level.into()));
        Self::new(kind, payload, []).within_depth(0)
    }

    pub fn conditional(
        device: &Device,
        condition: Condition,
        value: &Buffer<u32>,
        bodies: impl IntoIterator<Item = Graph>,
    ) -> Result<Self> {
        (value.window.require_usable(device, false)).map_err(|error| error.at("value"))?;
        if value.len() != 1 {
            return Err(Error::invalid(
                format_args!("value has {} elements, but a condition is one", value.len()),
                "pass slice(i..=i) of it",
            ));
        }
        let body = |(index, body): (usize, Graph)| {
            nested(device, body)
                .and_then(|(plan, level)| refuse_all_in_body(&plan, &level).map(|()| (plan, level)))
                .map_err(|error| error.at(format_args!("body {index}")))
        };
        let (plans, bodies): (Vec<_>, Vec<_>) = bodies
            .into_iter()
            .take(MOST_BODIES + 1)
            .enumerate()
            .map(body)
            .collect::<Result<_>>()?;
        if bodies.is_empty() {
            return Err(Error::invalid(
                "a switch has no body",
                "give it at least one",
            ));
        }
        if bodies.len() > MOST_BODIES {
            return Err(Error::invalid(
                format_args!("a switch has at most {MOST_BODIES} bodies"),
                "look for an iterator that never ends, or nest two switches",
            ));
        }
        let version = device.gpu().map(|gpu| gpu.context.version());
        if (condition == Condition::Switch || bodies.len() > 1)
            && let Some(version) = version.filter(|&it| it < Version::new(12, 8))
        {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format_args!(
                    "else and switch need a driver for CUDA 12.8, and this one is for {version}"
                ),
                "update the NVIDIA driver, or use one run_if for each body",
            ));
        }
        let kind = Kind::Conditional(graph::Conditional {
            condition,
            value: value.window.region(),
            bodies: plans,
        });
        let uses = [Use::new(&value.window.allocation, false)];
        Self::new(kind, Payload::Conditional(bodies), uses).within_depth(0)
    }

    pub fn capture(
        device: &Device,
        stream: &Stream,
        work: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<Self> {
        let tasks = match stream::capture(device, stream, work)? {
            Captured::Cpu(tasks) => tasks,
            Captured::Gpu(graph, held) => {
                return Ok(Self::imported(
                    device.gpu().expect("it is no CPU"),
                    Imported::captured(graph, None)?,
                    &held,
                ));
            }
        };
        let (mut graph, mut nodes) = (device.graph(), Vec::new());
        graph.infer_order(false);
        for (task, earlier) in tasks {
            let node = graph.add(Ok(Self::recorded(task)))?;
            earlier
                .iter()
                .try_for_each(|&index| graph.edge(nodes[index], node))?;
            nodes.push(node);
        }
        Self::child(device, graph)
    }

    pub fn call<S: Signature>(
        device: &Device,
        call: &LibraryCall<S>,
        args: S::Args<'_>,
    ) -> Result<Self> {
        let args = call.check(device, &args)?;
        let (kind, uses) = (call.describe(args), args.uses());
        let Some(gpu) = device.gpu() else {
            return Ok(Self::new(kind, Payload::CpuCall(call.on_cpu(args)), uses));
        };
        let record = |stream: &Stream| call.record(stream, args);
        let captured = || {
            let Captured::Gpu(graph, held) = stream::capture(device, &device.stream()?, record)?
            else {
                unreachable!("it is no CPU")
            };
            let graph = Imported::captured(graph, Some(Owner::new(call.clone())))?;
            let uses = uses.into_iter().chain(held.all().iter().cloned());
            Ok(Self::new(
                kind,
                Payload::Call(Arc::new(Retiring::new(gpu, graph))),
                uses,
            ))
        };
        captured().map_err(|error| call.blame(error))
    }

    /// `held` must have all of the graph's memory that safe code can lend as a slice.
    pub fn imported(gpu: &'static Gpu, graph: Imported, held: &Held) -> Self {
        let payload = Payload::Imported(Arc::new(Retiring::new(gpu, graph)));
        Self::new(
            Kind::Other("captured graph".into()),
            payload,
            held.all().iter().cloned(),
        )
    }
}

fn nested(device: &Device, graph: Graph) -> Result<(Plan, Level)> {
    if graph.device != *device {
        return Err(Error::invalid(
            format_args!(
                "the inner graph is for {}, but the outer for {device}",
                graph.device
            ),
            format_args!("make both from {device}"),
        ));
    }
    if let Some(scratch) = graph.scratch.first() {
        return Err(Error::invalid(
            format_args!(
                "the inner graph's {} allocates, which only the outermost graph may",
                graph.plan.label(scratch.alloc)
            ),
            "call alloc on the outermost graph; inner graphs can use its buffer",
        ));
    }
    Ok((graph.plan, graph.level))
}

fn refuse_all_in_body(plan: &Plan, level: &Level) -> Result<()> {
    (plan.ids().zip(&level.items)).try_for_each(|(id, item)| {
        refuse_in_body(&plan[id].kind, &item.payload).map_err(|error| error.at(plan.label(id)))
    })
}

/// The driver runs a conditional's bodies without the host, so they hold only what a GPU does alone.
pub(super) fn refuse_in_body(kind: &Kind, payload: &Payload) -> Result<()> {
    let what = match payload {
        Payload::Child(level) => return refuse_all_in_body(&kind.bodies()[0], level),
        Payload::Imported(graph) | Payload::Call(graph) => {
            (graph.needs_the_host()?).map(|kind| format!("this graph's {kind} node"))
        }
        Payload::Host(_)
        | Payload::Record(_)
        | Payload::Wait(_)
        | Payload::MemOps(_)
        | Payload::Semaphore(_) => Some(payload.noun().into()),
        _ => None,
    };
    what.map_or(Ok(()), |what| {
        Err(Error::invalid(
            format_args!("a conditional's body cannot hold {what}"),
            "put it before or after the conditional; bodies hold kernels, fills, copies, children and conditionals",
        ))
    })
}
