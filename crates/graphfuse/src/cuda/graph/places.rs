//! Giving one of an instance's nodes new values, at next to no cost beside the driver's call.
//!
//! Should the driver refuse, the caller makes an ordinary update, which explains a failure.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use graphfuse_plan::{NodeId, Region};
use graphfuse_sys::*;

use super::params;
use super::spot::Spot;
use crate::Signature;
use crate::cuda::command::fill_params;
use crate::cuda::{Exec, refuse_in_callback};
use crate::entry::Repeat;
use crate::graph::Addresses;
use crate::kernel::{Call, MOST_PARAMS};

/// The nodes of one level of an instance.
#[derive(Clone, Copy)]
pub(crate) struct Places<'a> {
    pub(super) exec: &'a Exec,
    pub(super) addresses: &'a Addresses,
    pub(super) spots: &'a Vec<Spot>,
}

impl Places<'_> {
    /// `None` if the node was left out.
    pub fn body(self, id: NodeId, index: usize) -> Option<Self> {
        let Spot::Bodies(bodies) = &self.spots[id.index()] else {
            return None;
        };
        let spots = &bodies[index];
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
        let (
            Self {
                exec, addresses, ..
            },
            Spot::Node(node),
        ) = (self, &self.spots[id.index()])
        else {
            return None;
        };
        // Driver 580 crashes on this update from a thread without a context.
        if !addresses.is_empty() || !exec.graph.context.is_current() {
            return set_carefully::<S>(exec, addresses, *node, call, args);
        }
        let mut pointers = [MaybeUninit::<*const u8>::uninit(); MOST_PARAMS];
        let mut slots = pointers.iter_mut();
        S::each(args, |given| {
            let slot = slots.next().expect("no signature is longer");
            slot.write(given.bytes().as_ptr());
        });
        set_kernel(
            exec,
            *node,
            &params::kernel(call, pointers.as_mut_ptr().cast()),
        )
    }

    /// Gives a value to a node that is the driver's own fill of `dst`, with the same element size.
    #[inline(always)]
    pub fn set_value(self, id: NodeId, dst: Region, repeat: Repeat) -> Option<()> {
        // SAFETY: the instance is borrowed, and its node holds the memory.
        unsafe { self.fill_call(id, dst, repeat.period)?.make(repeat.value) }
    }

    /// The call that [`set_value`](Self::set_value) makes.
    #[inline(always)]
    pub fn fill_call(self, id: NodeId, dst: Region, period: usize) -> Option<FillCall> {
        let (&Spot::Plain { node, .. }, true) =
            (&self.spots[id.index()], self.addresses.is_empty())
        else {
            return None;
        };
        let context = self.exec.graph.context;
        Some(FillCall {
            driver: context.driver,
            context: context.raw,
            exec: self.exec.raw,
            node,
            params: fill_params(dst.flattened(), 0, period as u8),
        })
    }
}

/// The driver's update of a fill node, lacking only the value.
#[derive(Clone)]
pub(crate) struct FillCall {
    driver: &'static Driver,
    context: CUcontext,
    exec: CUgraphExec,
    node: CUgraphNode,
    params: CUDA_MEMSET_NODE_PARAMS,
}

impl FillCall {
    /// # Safety
    /// The instance must be live, and the node still hold the memory that the call fills.
    #[inline(always)]
    pub unsafe fn make(&mut self, value: u64) -> Option<()> {
        // The call names its context, so none is entered.
        refuse_in_callback().ok()?;
        self.params.value = value as u32;
        let (exec, node, params) = (self.exec, self.node, &self.params);
        // SAFETY: passed on to the caller. The driver copies the parameters.
        unsafe { (self.driver).cuGraphExecMemsetNodeSetParams(exec, node, params, self.context) }
            .ok()
    }
}

/// Enters the context, and gives memory that the graph allocates its real addresses.
#[cold]
#[inline(never)]
fn set_carefully<S: Signature>(
    exec: &Exec,
    addresses: &Addresses,
    node: CUgraphNode,
    call: &Call,
    args: &S::Args<'_>,
) -> Option<()> {
    let _entered = exec.graph.context.enter().ok()?;
    let mut call = call.clone();
    call.arguments.pack::<S>(args);
    params::with_kernel(&call, addresses, |it| set_kernel(exec, node, it))
}

#[inline(always)]
fn set_kernel(exec: &Exec, node: CUgraphNode, params: &CUDA_KERNEL_NODE_PARAMS) -> Option<()> {
    let (driver, params) = (exec.graph.context.driver, params::first_form(params));
    // SAFETY: both callers are in the context, and pass a node of this instance and a live pointer
    // to each argument, which the driver copies.
    unsafe { driver.cuGraphExecKernelNodeSetParams_v1(exec.raw, node, params) }.ok()
}
