//! Our own kernels, loaded when first needed.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use graphfuse_sys::*;

use super::context::Context;
use super::pieces::Shapes;
use crate::{Result, lock};

/// A kernel of `kernels/batch.cu` or `kernels/wide.cu`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BatchKernel {
    /// A wave whose pieces are in a table.
    Many(Shapes),
    /// A wave whose pieces are in its argument.
    Few(Shapes),
    /// The same with a larger argument.
    Wide(Shapes),
    /// One or two small entries.
    Pair,
    /// A wave whose table is packed into records of this many words.
    Packed(usize),
    Serial,
    Steps,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OwnKernel {
    Batch(BatchKernel),
    Survey { many: bool },
    Sweep,
    Blocks,
    BlocksClaim,
    BlocksMark,
    BlocksSurveyed,
}

/// Each file's PTX, and the kernels in it.
const FILES: [(&str, &[(OwnKernel, &CStr)]); 4] = {
    use {BatchKernel::*, OwnKernel::*, Shapes::*};
    [
        (
            concat!(include_str!("../../kernels/batch.ptx"), "\0"),
            &[
                (Batch(Many(Lines)), c"graphfuse_lines"),
                (Batch(Many(Tiles)), c"graphfuse_tiles"),
                (Batch(Many(Ragged)), c"graphfuse_ragged"),
                (Batch(Few(Lines)), c"graphfuse_few_lines"),
                (Batch(Few(Tiles)), c"graphfuse_few_tiles"),
                (Batch(Few(Ragged)), c"graphfuse_few_ragged"),
                (Batch(Serial), c"graphfuse_serial"),
                (Batch(Steps), c"graphfuse_steps"),
                (Batch(Pair), c"graphfuse_pair"),
                (Batch(Packed(1)), c"graphfuse_packed_1"),
                (Batch(Packed(2)), c"graphfuse_packed_2"),
                (Batch(Packed(4)), c"graphfuse_packed_4"),
            ],
        ),
        (
            concat!(include_str!("../../kernels/wide.ptx"), "\0"),
            &[
                (Batch(Wide(Lines)), c"graphfuse_wide_lines"),
                (Batch(Wide(Tiles)), c"graphfuse_wide_tiles"),
                (Batch(Wide(Ragged)), c"graphfuse_wide_ragged"),
            ],
        ),
        (
            concat!(include_str!("../../kernels/table.ptx"), "\0"),
            &[
                (Survey { many: false }, c"graphfuse_survey"),
                (Survey { many: true }, c"graphfuse_survey_many"),
                (Sweep, c"graphfuse_sweep"),
            ],
        ),
        (
            concat!(include_str!("../../kernels/blocks.ptx"), "\0"),
            &[
                (Blocks, c"graphfuse_blocks"),
                (BlocksClaim, c"graphfuse_blocks_claim"),
                (BlocksMark, c"graphfuse_blocks_mark"),
                (BlocksSurveyed, c"graphfuse_blocks_surveyed"),
            ],
        ),
    ]
};

#[derive(Clone, Copy)]
pub(crate) struct Loaded {
    pub which: OwnKernel,
    /// For any context.
    pub kernel: CUkernel,
    /// For the primary one.
    pub function: CUfunction,
}

#[derive(Default)]
pub(super) struct Kernels {
    files: [OnceLock<Vec<Loaded>>; FILES.len()],
    loading: Mutex<()>,
}

impl Context {
    pub(crate) fn own_kernel(&self, which: OwnKernel) -> Result<CUfunction> {
        let place = FILES.iter().enumerate().find_map(|(file, (_, kernels))| {
            Some((file, kernels.iter().position(|it| it.0 == which)?))
        });
        let (file, index) = place.expect("every kernel is listed");
        let slot = &self.kernels.files[file];
        let _loading = slot.get().is_none().then(|| lock(&self.kernels.loading));
        let loaded = match slot.get() {
            Some(loaded) => loaded,
            None => self.load(file).map(|loaded| slot.get_or_init(|| loaded))?,
        };
        Ok(loaded[index].function)
    }

    /// The one of our kernels that has either handle.
    pub(crate) fn identify(&self, function: CUfunction, kernel: CUkernel) -> Option<Loaded> {
        let mut all = self
            .kernels
            .files
            .iter()
            .filter_map(OnceLock::get)
            .flatten();
        all.find(|it| it.function == function || it.kernel == kernel)
            .copied()
    }

    fn load(&self, file: usize) -> Result<Vec<Loaded>> {
        let (driver, (ptx, kernels)) = (self.enter_relaxed()?, FILES[file]);
        let (mut library, ptx) = (CUlibrary::NULL, ptx.as_ptr().cast());
        // SAFETY: the text ends in a zero, and there are no options.
        unsafe {
            driver.cuLibraryLoadData(
                &mut library,
                ptx,
                null_mut(),
                null_mut(),
                0,
                null_mut(),
                null_mut(),
                0,
            )
        }?;
        let find = |&(which, name): &(_, &CStr)| {
            let (mut kernel, mut function) = Default::default();
            // SAFETY: the library is never unloaded, and the pointers are valid.
            unsafe {
                driver.cuLibraryGetKernel(&mut kernel, library, name.as_ptr())?;
                driver.cuKernelGetFunction(&mut function, kernel)?;
            }
            Ok(Loaded {
                which,
                kernel,
                function,
            })
        };
        kernels.iter().map(find).collect()
    }
}
