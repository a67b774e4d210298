//! Checking what a node is to do. Adding and updating both start here.

use std::sync::Arc;

use bytemuck::Pod;
use graphfuse_plan::graph::{Kind, MAX_DEPTH, Transfer};
use graphfuse_plan::{Op, room};

use super::host::HostNode;
use super::level::{Item, Payload};
use super::mem_op::{self, MemOp};
use super::volume::{Copy3d, Volume};
use crate::kernel::CheckedArgs;
use crate::memory::{Use, Uses, Window};
use crate::stream::{Action, CpuTask};
use crate::transfer::{Checker, Form, SharedTable, batch_kind, limited};
use crate::{
    BlockCopy, BlockMap, Device, Entry, Error, Event, Kernel, Launch, Result, Signature, Table,
};

/// A node that has passed every rule that does not depend on its place.
pub(super) struct NewNode {
    pub kind: Kind,
    pub item: Item,
}

#[inline]
fn checker(device: &Device) -> Checker {
    let mut checker = Checker::new(device);
    checker.in_graph = true;
    checker
}

impl NewNode {
    #[inline(always)]
    pub fn new(kind: Kind, payload: Payload, uses: impl IntoIterator<Item = Use>) -> Self {
        Self::with_uses(kind, payload, uses.into_iter().collect())
    }

    #[inline(always)]
    fn with_uses(kind: Kind, payload: Payload, uses: Uses) -> Self {
        let item = Item {
            payload,
            uses,
            flexible: false,
        };
        Self { kind, item }
    }

    /// A fill or copy that has passed the rules, in buffers that may be used. A fill has no `src`.
    #[inline(always)]
    pub fn transfer(op: Op, dst: &Window, src: Option<&Window>) -> Self {
        let mut uses = Uses::new();
        uses.push(Use::new(&dst.allocation, true));
        if let Some(src) = src {
            uses.push(Use::new(&src.allocation, false));
        }
        let (dst, src) = (dst.allocation.place, src.unwrap_or(dst).allocation.place);
        Self::with_uses(
            Kind::Transfer(Transfer { op, dst, src }),
            Payload::Ops,
            uses,
        )
    }

    pub fn entry(device: &Device, entry: Entry) -> Result<Self> {
        let mut checker = checker(device);
        if let Form::Pattern { dst, value } = entry.0 {
            let kind = batch_kind(device, checker.check_pattern(dst, &value)?.0.into());
            return Ok(Self::with_uses(kind, Payload::Ops, checker.into_uses()));
        }
        let kind = match checker.check(entry)? {
            Some(checked) => Kind::Transfer(Transfer {
                op: checked.op,
                dst: checker.place(checked.owners[0]),
                src: checker.place(checked.owners[1]),
            }),
            None => batch_kind(device, Arc::default()),
        };
        Ok(Self::with_uses(kind, Payload::Ops, checker.into_uses()))
    }

    pub fn batch(device: &Device, entries: impl IntoIterator<Item: Into<Entry>>) -> Result<Self> {
        let (mut checker, mut ops) = (checker(device), Vec::new());
        let entries = entries.into_iter();
        limited(entries.size_hint().0)?;
        for (index, entry) in entries.enumerate() {
            room::reserve(&mut ops, 1)?;
            match entry.into() {
                Entry(Form::Pattern { dst, value }) => checker
                    .check_pattern(dst, &value)
                    .map(|it| ops.extend(it.0)),
                entry => checker
                    .check(entry)
                    .map(|it| ops.extend(it.map(|it| it.op))),
            }
            .map_err(|error| error.at_entry(index))?;
            limited(ops.len().max(index + 1))?;
        }
        let uses = checker.held().all().into();
        Ok(Self::with_uses(
            batch_kind(device, ops.into()),
            Payload::Ops,
            uses,
        ))
    }

    pub fn copy_3d<T: Pod>(device: &Device, dst: &Volume<T>, src: &Volume<T>) -> Result<Self> {
        match Copy3d::new(device, dst, src)? {
            Some(copy) => Ok(Self::new(
                copy.kind(),
                Payload::Copy3d(copy.into()),
                [dst.to_use(true), src.to_use(false)],
            )),
            None => Self::batch(device, [] as [Entry; 0]),
        }
    }

    pub fn table(device: &Device, table: &Table) -> Result<Self> {
        let table = table.share(device)?;
        let uses = table.held.all().into();
        Ok(Self::with_uses(
            SharedTable::kind(),
            Payload::Routine(table),
            uses,
        ))
    }

    pub fn block_copy(device: &Device, copy: &BlockCopy, map: &BlockMap) -> Result<Self> {
        let job = copy.job(device, map)?;
        let (kind, uses) = (job.kind(), job.held.all().into());
        Ok(Self::with_uses(kind, Payload::Routine(Arc::new(job)), uses))
    }

    pub fn mem_ops(device: &Device, ops: impl IntoIterator<Item = MemOp>) -> Result<Self> {
        let (words, uses) = mem_op::check_all(device, ops)?;
        Ok(Self::with_uses(Kind::MemOps, Payload::MemOps(words), uses))
    }

    /// Unless its accesses are `declared`, it is a barrier.
    pub fn host<S: Signature>(
        device: &Device,
        args: S::Args<'_>,
        declared: bool,
        closure: impl FnMut(S::Views<'_>) + Send + 'static,
    ) -> Result<Self> {
        let args = CheckedArgs::<S>::new(device, &args)?;
        let (host, mut accesses) = (HostNode::new(device, args, closure)?, Default::default());
        args.list(&mut accesses);
        let kind = Kind::Host(declared.then(|| Arc::new(accesses)));
        Ok(Self::with_uses(
            kind,
            Payload::Host(host.into()),
            args.uses(),
        ))
    }

    pub fn recorded(CpuTask { kind, held, action }: CpuTask) -> Self {
        let payload = match action {
            Action::Ops => Payload::Ops,
            Action::Record(event) => Payload::Record(event),
            Action::Wait(event) => Payload::Wait(event),
            Action::Run(code) => Payload::Recorded(code),
        };
        Self::with_uses(kind, payload, held.all().into())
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
        args: CheckedArgs<'_, '_, S>,
    ) -> Self {
        let (kind, call) = (kernel.describe(&launch, args), kernel.call(launch, args));
        Self::with_uses(kind, Payload::Kernel(call), args.uses())
    }

    pub fn record(device: &Device, event: &Event) -> Result<Self> {
        event.require_on(device)?;
        Ok(Self::new(
            Kind::EventRecord,
            Payload::Record(event.clone()),
            [],
        ))
    }

    pub fn wait(device: &Device, event: &Event) -> Result<Self> {
        event.require_on(device)?;
        Ok(Self::new(Kind::EventWait, Payload::Wait(event.clone()), []))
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
