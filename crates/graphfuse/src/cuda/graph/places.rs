//! Giving one of an instance's nodes new values, at next to no cost beside the driver's call.
//!
//! Should the driver refuse, the caller makes an ordinary update, which explains a failure.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use graphfuse_plan::{NodeId, Op};
use graphfuse_sys::{CUDA_KERNEL_NODE_PARAMS, CUgraphExec, CUgraphNode};

use super::params;
use super::spot::Spot;
use crate::Signature;
use crate::cuda::{Command, Context, refuse_in_callback};
use crate::graph::Addresses;
use crate::kernel::{Call, MOST_PARAMS};

/// The nodes of one level of an instance.
pub(crate) struct Places<'a> {
    pub(super) context: &'static Context,
    pub(super) exec: CUgraphExec,
    pub(super) addresses: &'a Addresses,
    pub(super) spots: &'a [Spot],
}

impl Places<'_> {
    /// `None` if the node was left out.
    pub fn body(self, id: NodeId, index: usize) -> Option<Self> {
        let Spot::Bodies(bodies) = &self.spots[id.index()] else {
            return None;
        };
        let spots = &bodies[index][..];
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

    /// Gives `op` to a node that is the driver's own fill of the same bytes, with the same element size.
    #[inline(always)]
    pub fn set_value(self, id: NodeId, op: &Op) -> Option<()> {
        let (Spot::Plain { node, .. }, Some(Command::Fill(fill)), true) = (
            &self.spots[id.index()],
            Command::plain(&op.flattened()),
            self.addresses.is_empty(),
        ) else {
            return None;
        };
        // The call names its context, so none is entered.
        refuse_in_callback().ok()?;
        let Context { driver, raw, .. } = self.context;
        // SAFETY: the node is this instance's, and the driver copies the parameters.
        unsafe { driver.cuGraphExecMemsetNodeSetParams(self.exec, *node, &fill, *raw) }.ok()
    }
}
