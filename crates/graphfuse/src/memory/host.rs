//! Moving a buffer's contents to and from the host.
#![allow(unsafe_code)]

use std::ptr::with_exposed_provenance_mut;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use graphfuse_plan::{Op, Region, graph::Place};

use super::buffer::{Buffer, read_only};
use super::bytes::run_one;
use super::held::{Held, Locked, Use};
use crate::device::Gpu;
use crate::{Device, Error, ErrorKind, Result};

impl Device {
    /// A new buffer that holds a copy of `data`.
    pub fn upload<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        let buffer = self.alloc(data.len())?;
        buffer.upload(data)?;
        Ok(buffer)
    }
}

/// Each of these first waits for all the work that graphfuse has launched on the device. None waits
/// for another library's work: synchronize its stream first.
impl<T: Pod> Buffer<T> {
    /// Overwrites the elements, row after row.
    pub fn upload(&self, data: &[T]) -> Result<()> {
        let Some(ours) = self.region_to_write(data.len())? else {
            return Ok(());
        };
        let (_locked, data) = (self.settle(true, false)?, cast_slice(data));
        match self.device().gpu() {
            Some(gpu) => gpu.context.upload(ours, data)?,
            // SAFETY: the slice is borrowed, and our side is locked for writing. The two are apart,
            // because a slice of our side exists only under that lock.
            None => unsafe { copy(ours, packed(data.as_ptr().expose_provenance(), ours)) },
        }
        Ok(())
    }

    /// The elements, row after row.
    pub fn download(&self) -> Result<Vec<T>> {
        let mut data = self.zeroed_copy()?;
        self.download_into(&mut data)?;
        Ok(data)
    }

    /// Writes the elements into `data`, row after row.
    pub fn download_into(&self, data: &mut [T]) -> Result<()> {
        let Some(ours) = self.region_for(data.len())? else {
            return Ok(());
        };
        let (_locked, data) = (self.settle(false, false)?, cast_slice_mut(data));
        match self.device().gpu() {
            Some(gpu) => gpu.context.download(data, ours)?,
            // SAFETY: the slice is borrowed mutably, and any bytes are a valid `T`. Our side is locked
            // against writers, of which a mutable slice of it would be one.
            None => unsafe { copy(packed(data.as_mut_ptr().expose_provenance(), ours), ours) },
        }
        Ok(())
    }

    /// Lends [pinned](Device::alloc_pinned) memory as a slice. Launches that use it wait meanwhile.
    ///
    /// Another library's graph does not wait. So while one exists that has captured graphfuse's writes
    /// to the memory, the slice is a private copy, of which the changed elements are written back.
    pub fn with_slice<R>(&self, use_slice: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        if self.window.allocation.place != Place::Pinned || self.window.allocation.is_foreign() {
            return Err(Error::invalid(
                "only memory from alloc_pinned can be used as a slice",
                "allocate it that way, or use upload and download",
            ));
        }
        self.require_contiguous("with_slice")?;
        let _locked = self.settle(true, true)?;
        if let Some(gpu) = self
            .device()
            .gpu()
            .filter(|_| self.window.allocation.is_exposed())
        {
            return self.with_copy(gpu, use_slice);
        }
        // SAFETY: the window lies in live, aligned, initialised host memory. Earlier work has ended, no
        // graph of another library's writes it, and the lock keeps out new work and other slices.
        Ok(use_slice(unsafe {
            std::slice::from_raw_parts_mut(self.first(), self.len())
        }))
    }

    /// The memory must be a GPU's pinned memory, and locked for writing.
    fn with_copy<R>(&self, gpu: &Gpu, use_slice: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        let (mut before, mut lent) = (self.zeroed_copy()?, self.zeroed_copy()?);
        if let Some(ours) = self.window.region() {
            gpu.context.download(cast_slice_mut(&mut before), ours)?;
        }
        lent.copy_from_slice(&before);
        let result = use_slice(&mut lent);
        for (index, (old, new)) in before.iter().zip(&lent).enumerate() {
            if bytemuck::bytes_of(old) != bytemuck::bytes_of(new) {
                // SAFETY: the element lies in the window, to which no thread has a reference. A GPU may
                // write it meanwhile, which a volatile access allows for.
                unsafe { self.first().add(index).write_volatile(*new) };
            }
        }
        Ok(result)
    }

    fn first(&self) -> *mut T {
        with_exposed_provenance_mut(self.address() as usize)
    }

    pub(crate) fn zeroed_copy(&self) -> Result<Vec<T>> {
        bytemuck::allocation::try_zeroed_vec(self.len()).map_err(|()| {
            let problem = format!("the host cannot allocate {} bytes", self.window.bytes());
            Error::new(
                ErrorKind::OutOfMemory,
                problem,
                "download one slice at a time",
            )
        })
    }

    /// Locks the memory, and waits for the device.
    fn settle(&self, writes: bool, runs_user_code: bool) -> Result<Locked> {
        let allocation = &self.window.allocation;
        allocation.refuse_scratch()?;
        allocation.state.refuse_in_callback()?;
        let locked = Held::from_iter([Use::new(allocation, writes)]).lock_for(runs_user_code)?;
        self.device().gpu().map_or(Ok(()), Gpu::wait)?;
        allocation.state.take_panic().map(|()| locked)
    }

    /// The bytes that an upload of `len` elements overwrites, if there are any.
    pub(crate) fn region_to_write(&self, len: usize) -> Result<Option<Region>> {
        if !self.window.allocation.writable {
            return Err(Error::broken(read_only()));
        }
        self.region_for(len)
    }

    /// The bytes that go to or come from a slice of `len` elements, if there are any.
    pub(crate) fn region_for(&self, len: usize) -> Result<Option<Region>> {
        if len != self.len() {
            return Err(Error::invalid(
                format_args!(
                    "the slice has {len} elements, but the buffer has {}",
                    self.len()
                ),
                "make them equal, or take a slice or a view of the buffer",
            ));
        }
        Ok(self.window.region().map(Region::flattened))
    }
}

/// The same rows without gaps.
pub(crate) fn packed(start: usize, like: Region) -> Region {
    Region::new(start as u64, like.row(), like.rows(), like.row()).expect("a slice lies in memory")
}

/// # Safety
/// As for [`run_one`].
unsafe fn copy(dst: Region, src: Region) {
    // SAFETY: the caller vouches for both sides.
    unsafe { run_one(&Op::copy(dst, src).expect("the shapes are the same")) }
}
