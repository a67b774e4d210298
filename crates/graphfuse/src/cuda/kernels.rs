//! Our own kernels, loaded when first needed.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::sync::Mutex;

use graphfuse_sys::*;

use super::context::Context;
use super::pieces::Shapes;
use crate::{Result, lock};

#[derive(Default)]
pub(super) struct Kernels {
    batch: Mutex<Option<[CUfunction; 12]>>,
    wide: Mutex<Option<[CUfunction; 3]>>,
    table: Mutex<Option<[CUfunction; 2]>>,
    blocks: Mutex<Option<[CUfunction; 1]>>,
}

/// The kernels of `kernels/batch.cu`.
#[derive(Clone, Copy)]
pub(super) enum BatchKernel {
    /// A wave whose pieces are in a table.
    Many(Shapes),
    /// A wave whose pieces are in its argument.
    Few(Shapes),
    /// The same with a larger argument, from `kernels/wide.cu`.
    Wide(Shapes),
    /// One or two small entries.
    Pair,
    /// A wave whose table is packed into records of this many words.
    Packed(usize),
    Serial,
    Steps,
}

impl Context {
    pub(super) fn batch_kernel(&self, kernel: BatchKernel) -> Result<CUfunction> {
        const PTX: &str = concat!(include_str!("../../kernels/batch.ptx"), "\0");
        let names = [
            c"graphfuse_lines",
            c"graphfuse_tiles",
            c"graphfuse_ragged",
            c"graphfuse_few_lines",
            c"graphfuse_few_tiles",
            c"graphfuse_few_ragged",
            c"graphfuse_serial",
            c"graphfuse_steps",
            c"graphfuse_pair",
            c"graphfuse_packed_1",
            c"graphfuse_packed_2",
            c"graphfuse_packed_4",
        ];
        let index = match kernel {
            BatchKernel::Many(shapes) => shapes as usize,
            BatchKernel::Few(shapes) => 3 + shapes as usize,
            BatchKernel::Wide(shapes) => return Ok(self.wide_kernels()?[shapes as usize]),
            BatchKernel::Serial => 6,
            BatchKernel::Steps => 7,
            BatchKernel::Pair => 8,
            BatchKernel::Packed(words) => 9 + words / 2,
        };
        Ok(self.load(&self.kernels.batch, PTX.as_bytes(), names)?[index])
    }

    fn wide_kernels(&self) -> Result<[CUfunction; 3]> {
        const PTX: &str = concat!(include_str!("../../kernels/wide.ptx"), "\0");
        let names = [
            c"graphfuse_wide_lines",
            c"graphfuse_wide_tiles",
            c"graphfuse_wide_ragged",
        ];
        self.load(&self.kernels.wide, PTX.as_bytes(), names)
    }

    /// The survey and the sweep.
    pub(super) fn table_kernels(&self) -> Result<[CUfunction; 2]> {
        const PTX: &str = concat!(include_str!("../../kernels/table.ptx"), "\0");
        self.load(
            &self.kernels.table,
            PTX.as_bytes(),
            [c"graphfuse_survey", c"graphfuse_sweep"],
        )
    }

    pub(crate) fn blocks_kernel(&self) -> Result<CUfunction> {
        const PTX: &str = concat!(include_str!("../../kernels/blocks.ptx"), "\0");
        Ok(self.load(&self.kernels.blocks, PTX.as_bytes(), [c"graphfuse_blocks"])?[0])
    }

    fn load<const N: usize>(
        &self,
        slot: &Mutex<Option<[CUfunction; N]>>,
        ptx: &[u8],
        names: [&CStr; N],
    ) -> Result<[CUfunction; N]> {
        let mut slot = lock(slot);
        if let Some(functions) = *slot {
            return Ok(functions);
        }
        let driver = self.enter_relaxed()?;
        let (mut module, mut functions) = (CUmodule::NULL, [CUfunction::NULL; N]);
        // SAFETY: the text ends in a zero, and the module is never unloaded.
        unsafe {
            driver.cuModuleLoadData(&mut module, ptx.as_ptr().cast())?;
            for (function, name) in functions.iter_mut().zip(names) {
                driver.cuModuleGetFunction(function, module, name.as_ptr())?;
            }
        }
        Ok(*slot.insert(functions))
    }
}
