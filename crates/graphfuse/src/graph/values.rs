//! The updates that loops make on every step: new values for a kernel or a fill, over the same bytes.
//!
//! They change no order and no rewrite, so they go straight to the driver. All else is [replaced](super::update).

use std::sync::Arc;

use bytemuck::Pod;
use graphfuse_plan::graph::{Kind, Transfer};
use graphfuse_plan::optimise::{Fate, Map};
use graphfuse_plan::{NodeId, Plan, Region, Source};

use super::executable::{Backend, Ways};
use super::{Executable, Level, Node, Payload, Update, Work};
use crate::cuda::Places;
use crate::entry::{Form, Repeat};
use crate::memory::Window;
use crate::{Buffer, Entry, Kernel, Launch, Result, Signature, check};

/// One level of an executable, in each of its parts.
struct Parts<'a> {
    level: &'a mut Level,
    map: &'a Map,
    running: &'a mut Plan,
    given: Option<&'a mut Plan>,
    /// `None` on the CPU.
    places: Option<Places<'a>>,
}

/// A change of values. It gives `None`, and does nothing, unless it fits the node and the driver takes it.
trait Values {
    fn set(self, parts: Parts<'_>, id: NodeId, kept: NodeId) -> Option<()>;
}

struct KernelValues<'a, 'b, S: Signature>(&'a Kernel<S>, &'a Launch, &'a S::Args<'b>);

/// A value, and the bytes that it fills.
struct FillValue<'a>(Target<'a>, Repeat);

#[derive(Clone, Copy)]
enum Target<'a> {
    Buffer(&'a Window),
    Descriptor(Region),
}

impl<S: Signature> Values for KernelValues<'_, '_, S> {
    #[inline(always)]
    fn set(self, parts: Parts<'_>, id: NodeId, kept: NodeId) -> Option<()> {
        let (Self(kernel, launch, args), item) = (self, &mut parts.level.items[id.index()]);
        let Payload::Kernel(call) = &mut item.payload else {
            return None;
        };
        let fits = Arc::ptr_eq(&call.function, &kernel.function)
            && call.launch == *launch
            && call.arguments.has_buffers_of::<S>(&item.memory, args)
            && kernel.broken_rule(&call.launch, args).is_none();
        fits.then_some(())?;
        if let Some(places) = parts.places {
            places.set_values::<S>(kept, call, args)?;
        }
        call.arguments.pack::<S>(args);
        Some(())
    }
}

impl<'a> FillValue<'a> {
    #[inline]
    fn of(entry: &'a Entry) -> Option<Self> {
        if let &Form::Fill {
            ref dst,
            value,
            period,
        } = &entry.0
        {
            return Some(Self(Target::Buffer(dst), Repeat { value, period }));
        }
        let op = check::shape(entry).ok()??;
        let Source::Value {
            value,
            element_size,
        } = op.source()
        else {
            return None;
        };
        let period = element_size.into();
        Some(Self(Target::Descriptor(op.dst()), Repeat { value, period }))
    }
}

impl Values for FillValue<'_> {
    #[inline(always)]
    fn set(self, parts: Parts<'_>, id: NodeId, kept: NodeId) -> Option<()> {
        let Self(target, Repeat { value, period }) = self;
        let Kind::Transfer(Transfer { op, .. }) = &mut parts.running[kept].kind else {
            return None;
        };
        let memory = parts.level.items[id.index()].memory.first()?;
        // The op has passed the rules, so a fill of the same bytes and element does too.
        let same_bytes = match target {
            Target::Buffer(it) => Arc::ptr_eq(&it.allocation, memory) && it.is(op.dst()),
            Target::Descriptor(it) => memory.scratch_of().is_none() && it == op.dst(),
        };
        let same_element = matches!(op.source(), Source::Value { element_size, .. } if period == element_size as usize);
        (same_bytes && same_element && !parts.map.follows_values).then_some(())?;
        if let Some(places) = parts.places {
            places.set_value(kept, op.dst(), Repeat { value, period })?;
        }
        op.set_value(value);
        if let Some(given) = parts.given
            && let Kind::Transfer(given) = &mut given[id].kind
        {
            given.op = *op;
        }
        Some(())
    }
}

impl Parts<'_> {
    /// `None` if the body was left out.
    fn inside(self, &(id, body): &(NodeId, u32)) -> Option<Self> {
        let (kept, body) = (self.map.fates[id.index()].node()?, body as usize);
        Some(Self {
            level: &mut self.level.items[id.index()].payload.bodies_mut()[body],
            map: &self.map.bodies[&id][body],
            running: &mut self.running[kept].kind.bodies_mut()[body],
            given: self.given.map(|plan| &mut plan[id].kind.bodies_mut()[body]),
            places: match self.places {
                Some(places) => Some(places.body(kept, body)?),
                None => None,
            },
        })
    }

    #[inline(always)]
    fn set(self, id: NodeId, values: impl Values) -> Option<()> {
        match self.map.fates[id.index()] {
            Fate::Kept { node, .. } => values.set(self, id, node),
            _ => None,
        }
    }
}

impl Executable {
    /// Replaces `node` as [`Graph::kernel`](crate::Graph::kernel) would have added it.
    ///
    /// It is quickest where only values change, not the kernel, its launch or its buffers.
    #[inline(always)]
    pub fn kernel<S: Signature>(
        &mut self,
        node: Node,
        kernel: &Kernel<S>,
        launch: Launch,
        args: S::Args<'_>,
    ) -> Result<Update> {
        match self.set(node, KernelValues(kernel, &launch, &args)) {
            Some(()) => Ok(Update::InPlace),
            None => self.any_kernel(node, kernel, launch, args),
        }
    }

    #[cold]
    #[inline(never)]
    fn any_kernel<S: Signature>(
        &mut self,
        node: Node,
        kernel: &Kernel<S>,
        launch: Launch,
        args: S::Args<'_>,
    ) -> Result<Update> {
        match self.set_inside(node, KernelValues(kernel, &launch, &args)) {
            Some(()) => Ok(Update::InPlace),
            None => self.replace(node, Work::kernel(&self.device, kernel, launch, args)),
        }
    }

    /// Replaces `node` as [`Graph::entry`](crate::Graph::entry) would have added it.
    ///
    /// It is quickest where only a fill's value changes.
    pub fn entry(&mut self, node: Node, entry: impl Into<Entry>) -> Result<Update> {
        let entry = entry.into();
        match FillValue::of(&entry).and_then(|fill| self.set(node, fill)) {
            Some(()) => Ok(Update::InPlace),
            None => self.any_entry(node, entry),
        }
    }

    #[cold]
    #[inline(never)]
    fn any_entry(&mut self, node: Node, entry: Entry) -> Result<Update> {
        match FillValue::of(&entry).and_then(|fill| self.set_inside(node, fill)) {
            Some(()) => Ok(Update::InPlace),
            None => self.replace(node, Work::entry(&self.device, entry)),
        }
    }

    /// Replaces `node` as [`Graph::zero`](crate::Graph::zero) would have added it.
    #[inline(always)]
    pub fn zero<T: Pod>(&mut self, node: Node, dst: impl AsRef<Buffer<T>>) -> Result<Update> {
        self.repeat(node, &dst.as_ref().window, Repeat::zero::<T>())
    }

    /// Replaces `node` as [`Graph::fill`](crate::Graph::fill) would have added it.
    #[inline(always)]
    pub fn fill<T: Pod>(
        &mut self,
        node: Node,
        dst: impl AsRef<Buffer<T>>,
        value: T,
    ) -> Result<Update> {
        self.repeat(node, &dst.as_ref().window, Repeat::of(&value))
    }

    #[inline(always)]
    fn repeat(&mut self, node: Node, dst: &Window, repeat: Repeat) -> Result<Update> {
        match self.refill(node, dst, repeat) {
            Some(()) => Ok(Update::InPlace),
            None => self.any_repeat(node, dst, repeat),
        }
    }

    /// Makes no [`Entry`] unless it must, since that would count a reference.
    #[cold]
    #[inline(never)]
    fn any_repeat(&mut self, node: Node, dst: &Window, repeat: Repeat) -> Result<Update> {
        match self.set(node, FillValue(Target::Buffer(dst), repeat)) {
            Some(()) => {
                self.remember(node, dst, repeat);
                Ok(Update::InPlace)
            }
            None => self.any_entry(node, Entry::repeating(dst, repeat)),
        }
    }

    /// For a node of the outermost graph.
    #[inline(always)]
    fn set(&mut self, node: Node, values: impl Values) -> Option<()> {
        (node.graph == self.level.id).then_some(())?;
        self.parts().0.set(node.id, values)
    }

    /// For a node of any other.
    fn set_inside(&mut self, node: Node, values: impl Values) -> Option<()> {
        let (parts, ways) = self.parts();
        let mut way = ways.get(&node.graph)?.iter();
        way.try_fold(parts, Parts::inside)?.set(node.id, values)
    }

    #[inline(always)]
    fn parts(&mut self) -> (Parts<'_>, &Ways) {
        let parts = Parts {
            level: &mut self.level,
            map: &self.optimised.map,
            running: &mut self.optimised.plan,
            given: self.given.as_mut(),
            places: match &self.backend {
                Backend::Cuda(instance) => Some(instance.places()),
                Backend::Cpu(_) => None,
            },
        };
        (parts, &self.ways)
    }
}
