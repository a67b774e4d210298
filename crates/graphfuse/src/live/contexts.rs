//! The contexts that a graph's nodes run in.
//!
//! The driver tells a kernel's context, but not a fill's or a copy's. So those are taken to run where
//! the kernels on their GPU do.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};

use graphfuse_sys::*;

use super::places;
use super::read::ask;
use crate::Result;
use crate::cuda::{Context, Entered};

#[derive(Clone, Default)]
pub(super) struct Contexts {
    /// By the GPU's ordinal.
    green: BTreeMap<u32, CUcontext>,
    /// Whether some GPU's kernels are in several contexts, or in one that our kernels cannot join.
    pub is_unclear: bool,
}

impl Contexts {
    pub fn of(driver: &'static Driver, kernels: &BTreeSet<CUcontext>) -> Self {
        let (mut contexts, mut seen) = (Self::default(), BTreeSet::new());
        for &raw in kernels.iter().filter(|it| !it.is_null()) {
            let classify = || -> Result<bool> {
                let entered = Entered::new(driver, raw, false)?;
                // SAFETY: the pointers are valid. Drivers without green contexts lack the second call.
                let (ordinal, green) = unsafe {
                    let ordinal = ask(|it| entered.cuCtxGetDevice(it))? as u32;
                    (
                        ordinal,
                        ask(|it| entered.cuStreamGetGreenCtx(CUstream::NULL, it)),
                    )
                };
                let is_green = green.is_ok_and(|it| !it.is_null());
                contexts.green.extend(is_green.then_some((ordinal, raw)));
                let primary = places::active_context(driver, ordinal)?;
                Ok(seen.insert(ordinal) && primary.is_some_and(|it| is_green || it.raw == raw))
            };
            let is_clear = { classify }().unwrap_or(false);
            contexts.is_unclear |= !is_clear;
        }
        contexts
    }

    /// Where new nodes on this GPU belong.
    pub fn within(&self, context: &Context) -> CUcontext {
        self.green
            .get(&context.ordinal)
            .copied()
            .unwrap_or(context.raw)
    }
}
