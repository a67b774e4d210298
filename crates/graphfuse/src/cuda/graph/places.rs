//! Giving one of an instance's nodes new values, at next to no cost beside the driver's call.
//!
//! Should the driver refuse, the caller makes an ordinary update, which explains a failure.
#![allow(unsafe_code)]

use std::mem::{MaybeUninit, replace};

use graphfuse_plan::{NodeId, Op, Source};
use graphfuse_sys::{CUDA_KERNEL_NODE_PARAMS, CUgraphExec, CUgraphNode};

use super::params;
use super::spot::{Nodes, Spot};
use super::transfers::Launches;
use crate::Signature;
use crate::cuda::{Command, Context, refuse_in_callback};
use crate::graph::Addresses;
use crate::kernel::{Call, MOST_PARAMS};

/// The nodes of one level of an instance.
pub(crate) struct Places<'a> {
    pub(super) context: &'static Context,
    pub(super) exec: CUgraphExec,
    pub(super) addresses: &'a Addresses,
    pub(super) spots: &'a mut [Spot],
}

impl Places<'_> {
    /// `None` if the node was left out.
    pub fn body(self, id: NodeId, index: usize) -> Option<Self> {
        let Spot::Bodies(bodies) = &mut self.spots[id.index()] else {
            return None;
        };
        let spots = &mut bodies[index][..];
        Some(Self { spots, ..self })
    }

    /// Gives `args` to the node that runs `call`, whose signature and buffers they must have.
    #[inline(always)]
    pub fn set_values<S: Signature>(
        self,
        id: NodeId,
        call: &Call,
        args: &S::Args<'_>,
    ) -> Option<()> {
        let Spot::Node(node) = self.spots[id.index()] else {
            return None;
        };
        // Driver 580 crashes on this update from a thread without a context.
        if !self.addresses.is_empty() || !self.context.is_current() {
            return self.set_carefully::<S>(node, call, args);
        }
        let mut pointers = [MaybeUninit::<*const u8>::uninit(); MOST_PARAMS];
        let mut slots = pointers.iter_mut();
        S::each(args, |given| {
            let slot = slots.next().expect("no signature is longer");
            slot.write(given.bytes().as_ptr());
        });
        self.set_kernel(node, &params::kernel(call, pointers.as_mut_ptr().cast()))
    }

    /// Enters the context, and gives memory that the graph allocates its real addresses.
    #[cold]
    #[inline(never)]
    fn set_carefully<S: Signature>(
        &self,
        node: CUgraphNode,
        call: &Call,
        args: &S::Args<'_>,
    ) -> Option<()> {
        let _entered = self.context.enter().ok()?;
        let mut call = call.clone();
        call.arguments.pack::<S>(args);
        params::with_kernel(&call, self.addresses, |it| self.set_kernel(node, it))
    }

    #[inline(always)]
    fn set_kernel(&self, node: CUgraphNode, params: &CUDA_KERNEL_NODE_PARAMS) -> Option<()> {
        let driver = self.context.driver;
        let params = params::first_form(params);
        // SAFETY: both callers are in the context, and pass a node of this instance and a live pointer
        // to each argument, which the driver copies.
        unsafe { driver.cuGraphExecKernelNodeSetParams_v1(self.exec, node, params) }.ok()
    }

    /// Gives the value of `op` to a node that is the driver's own fill of the same bytes.
    #[inline(always)]
    pub fn set_value(self, id: NodeId, op: &Op) -> Option<()> {
        let Spot::Launches {
            launches: Launches::Plain(Command::Fill(fill)),
            nodes: Nodes::One(node),
            ..
        } = &mut self.spots[id.index()]
        else {
            return None;
        };
        let value = match op.source() {
            Source::Value {
                value,
                element_size,
            } if fill.element_size == u32::from(element_size) => value as u32,
            _ => return None,
        };
        // The call names its context, so none is entered.
        refuse_in_callback().ok()?;
        let (Context { driver, raw, .. }, old) = (self.context, replace(&mut fill.value, value));
        // SAFETY: the node is this instance's, and the driver copies the parameters.
        if unsafe { driver.cuGraphExecMemsetNodeSetParams(self.exec, *node, fill, *raw) }.is_err() {
            fill.value = old;
            return None;
        }
        Some(())
    }
}
