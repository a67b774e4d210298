//! graphfuse's own kernels, loaded when first needed.

use std::sync::Mutex;

use super::gpu::Gpu;
use super::handle::PerDevice;
use crate::Result;
use crate::driver::{Function, load_library};
use crate::mutex::lock;
use crate::ptx::Ptx;

/// One file of PTX, which stays loaded.
pub(crate) struct Library {
    /// It ends in a zero.
    ptx: &'static str,
    names: &'static [&'static str],
    waits: bool,
    loaded: PerDevice<Vec<Function>>,
    loading: Mutex<()>,
}

impl Library {
    pub const fn new(ptx: &'static str, names: &'static [&'static str]) -> Self {
        Self {
            ptx,
            names,
            waits: false,
            loaded: PerDevice::new(),
            loading: Mutex::new(()),
        }
    }

    /// Makes each kernel wait first for the one before it. None may count on a warp's lockstep.
    pub const fn waiting(mut self) -> Self {
        self.waits = true;
        self
    }

    /// The kernel whose name has this index.
    pub fn function(&'static self, gpu: &Gpu, index: usize) -> Result<&'static Function> {
        let slot = self.loaded.of_gpu(gpu);
        if slot.get().is_none() {
            let _alone = lock(&self.loading);
            if slot.get().is_none() {
                let waiting = self.waits.then(|| Ptx::new(self.ptx).with_all_waiting());
                let text = waiting.as_deref().unwrap_or(self.ptx);
                _ = slot.set(load_library(gpu.context, text, self.names)?);
            }
        }
        Ok(&self.loaded(gpu)[index])
    }

    /// All its kernels, or none if none has been needed yet.
    pub fn loaded(&'static self, gpu: &Gpu) -> &'static [Function] {
        self.loaded.of_gpu(gpu).get().map_or(&[], Vec::as_slice)
    }
}
