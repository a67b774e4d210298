//! Which blocks move, as memory that is read at each launch.

use std::fmt;

use bytemuck::Pod;

use super::pairs::Form;
use crate::Buffer;
use crate::memory::Window;

/// An index of a [`BlockMap`]: `i32` or `i64`.
pub trait BlockIndex: Pod + Into<i64> + sealed::Sealed {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for i32 {}
    impl Sealed for i64 {}
}

impl BlockIndex for i32 {}
impl BlockIndex for i64 {}

/// Tells a [`BlockCopy`](crate::BlockCopy) which blocks to move. It lies in the device's memory, where an
/// earlier kernel may write it, and every launch reads it afresh.
///
/// An index that is out of range is left out, and [reported](crate::BlockCopy::skipped).
///
/// ```
/// use graphfuse::{BlockMap, Device};
///
/// let device = Device::best()?;
/// let (steps, zero) = (device.upload(&[7, 8, 9])?, device.upload(&[0])?);
/// let mut reset = device.block_copy_between([steps.rows(1, 3, 1)?], [&zero])?;
/// reset.apply(&BlockMap::mask(&device.upload(&[1, 0, 1])?))?;
/// assert_eq!(steps.download()?, [0, 8, 0]);
/// # Ok::<(), graphfuse::Error>(())
/// ```
#[derive(Clone)]
pub struct BlockMap {
    pub(super) window: Window,
    pub(super) form: Form,
    pub(super) index_size: usize,
}

impl BlockMap {
    /// Each is `[source, destination]`. They take effect in order, and `[-1, -1]` does nothing.
    pub fn pairs<I: BlockIndex>(pairs: &Buffer<[I; 2]>) -> Self {
        Self::new::<I>(&pairs.window, Form::Pairs)
    }

    /// Block `i` takes what source block `indices[i]` held before the launch, or stays if that is -1.
    /// There is an index for each block.
    pub fn gather<I: BlockIndex>(indices: &Buffer<I>) -> Self {
        Self::new::<I>(&indices.window, Form::Gather)
    }

    /// Block `i` takes source block `i`, or the only one, unless `mask[i]` is zero. There is a byte for
    /// each block, and the sources are [another cache's](crate::Device::block_copy_between).
    pub fn mask(mask: &Buffer<u8>) -> Self {
        Self::new::<u8>(&mask.window, Form::Mask)
    }

    fn new<I>(window: &Window, form: Form) -> Self {
        Self {
            window: window.clone(),
            form,
            index_size: size_of::<I>(),
        }
    }
}

impl fmt::Debug for BlockMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "BlockMap({} at {:#x})",
            self.form.noun(),
            self.window.start
        )
    }
}
