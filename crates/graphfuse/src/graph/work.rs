//! Checking what a node is to do. Adding, updating, capturing and launching all start here.

use std::sync::Arc;

use graphfuse_plan::graph::{self, Condition, Kind, MAX_DEPTH, Transfer};
use graphfuse_plan::{Op, Plan, Waves};

use smallvec::smallvec;

use super::{Graph, Item, Level, Memory, Payload};
use crate::check::Checker;
use crate::kernel::{Arguments, Call, Checked};
use crate::memory::{Held, Window};
use crate::{
    Buffer, Device, Entry, Error, ErrorKind, Event, Kernel, Launch, Result, Signature, Table,
};

/// A node that has passed every rule that does not depend on its place.
pub(crate) struct Work {
    pub kind: Kind,
    pub item: Item,
}

#[inline]
pub(super) fn checker(device: &Device) -> Checker {
    let mut checker = Checker::new(device);
    checker.in_graph = true;
    checker
}

fn batch_of(device: &Device, ops: Arc<[Op]>) -> Kind {
    let device = device.ordinal().unwrap_or(0);
    Kind::Batch(graph::Batch::new(ops, device))
}

impl Work {
    #[inline(always)]
    pub fn new(kind: Kind, payload: Payload, memory: impl Into<Memory>) -> Self {
        let item = Item {
            payload,
            memory: memory.into(),
            flexible: false,
        };
        Self { kind, item }
    }

    /// A fill or copy that has passed the rules, in buffers that may be used. A fill has no `src`.
    #[inline(always)]
    pub fn transfer(op: Op, dst: &Window, src: Option<&Window>) -> Self {
        let mut memory: Memory = smallvec![dst.allocation.clone()];
        if let Some(src) = src {
            memory.push(src.allocation.clone());
        }
        let (dst, src) = (dst.allocation.place, src.unwrap_or(dst).allocation.place);
        Self::new(
            Kind::Transfer(Transfer { op, dst, src }),
            Payload::Ops,
            memory,
        )
    }

    pub fn entry(device: &Device, entry: Entry) -> Result<Self> {
        let mut checker = checker(device);
        let kind = match checker.check(entry)? {
            Some(checked) => Kind::Transfer(Transfer {
                op: checked.op,
                dst: checker.place(checked.owners[0]),
                src: checker.place(checked.owners[1]),
            }),
            None => batch_of(device, Arc::default()),
        };
        Ok(Self::new(kind, Payload::Ops, checker.take_memory()))
    }

    pub fn batch(device: &Device, entries: impl IntoIterator<Item: Into<Entry>>) -> Result<Self> {
        let (mut checker, mut ops) = (checker(device), Vec::new());
        for (index, entry) in entries.into_iter().enumerate() {
            if index == Waves::MAX_ENTRIES {
                return Err(crate::batch::too_many());
            }
            let checked = checker.check(entry.into());
            ops.extend(
                checked
                    .map_err(|error| error.at_entry(index))?
                    .map(|it| it.op),
            );
        }
        Ok(Self::checked_batch(device, &ops, &checker.held()))
    }

    /// `ops` must have been checked against `held`.
    pub fn checked_batch(device: &Device, ops: &[Op], held: &Held) -> Self {
        Self::new(batch_of(device, ops.into()), Payload::Ops, held.all())
    }

    pub fn table(device: &Device, table: &Table) -> Result<Self> {
        if table.device() != device {
            return Err(Error::invalid(
                format_args!(
                    "the table is of {}, but the work is for {device}",
                    table.device()
                ),
                format_args!("build it on {device}"),
            ));
        }
        let (payload, memory) = (
            Payload::Table(table.shared.clone()),
            table.shared.held.all(),
        );
        Ok(Self::new(Kind::Other("table".into()), payload, memory))
    }

    pub fn kernel<S: Signature>(
        device: &Device,
        kernel: &Kernel<S>,
        launch: Launch,
        args: S::Args<'_>,
    ) -> Result<Self> {
        let args = kernel.check(device, &launch, &args)?;
        Ok(Self::checked_kernel(kernel, launch, args))
    }

    /// They must have passed [`Kernel::check`].
    #[inline(always)]
    pub fn checked_kernel<S: Signature>(
        kernel: &Kernel<S>,
        launch: Launch,
        args: Checked<'_, '_, S>,
    ) -> Self {
        let (described, arguments) = (
            kernel.function.describe(&launch, args),
            Arguments::new(args),
        );
        let (memory, function) = (args.memory(), kernel.function.clone());
        let call = Call {
            function,
            launch,
            arguments,
        };
        Self::new(Kind::Kernel(described), Payload::Kernel(call), memory)
    }

    pub fn record(device: &Device, event: &Event) -> Result<Self> {
        event.require_on(device)?;
        Ok(Self::new(
            Kind::EventRecord,
            Payload::Record(event.clone()),
            Vec::new(),
        ))
    }

    pub fn wait(device: &Device, event: &Event) -> Result<Self> {
        event.require_on(device)?;
        Ok(Self::new(
            Kind::EventWait,
            Payload::Wait(event.clone()),
            Vec::new(),
        ))
    }

    pub fn child(device: &Device, child: Graph) -> Result<Self> {
        let (plan, level) = nested(device, child)?;
        let (kind, payload) = (Kind::Child(plan.into()), Payload::Child(level.into()));
        Self::new(kind, payload, Vec::new()).within_depth(0)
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
            .enumerate()
            .map(body)
            .collect::<Result<_>>()?;
        if bodies.is_empty() {
            return Err(Error::invalid(
                "a switch has no body",
                "give it at least one",
            ));
        }
        let version = device.context().map(|context| context.driver.version());
        if (condition == Condition::Switch || bodies.len() > 1)
            && let Some(version) = version.filter(|&it| it < graphfuse_sys::Version::new(12, 8))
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
            bodies: plans,
        });
        let memory = vec![value.window.allocation.clone()];
        let value = value.address();
        Self::new(kind, Payload::Conditional { value, bodies }, memory).within_depth(0)
    }

    /// `outer` levels lie around it.
    pub fn within_depth(self, outer: usize) -> Result<Self> {
        if outer + self.item.payload.depth() <= MAX_DEPTH {
            return Ok(self);
        }
        Err(Error::invalid(
            format_args!("graphs nest at most {MAX_DEPTH} deep"),
            "add the inner graph's nodes to the outer one",
        ))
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
        Payload::Imported(graph) => {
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
