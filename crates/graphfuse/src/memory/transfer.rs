//! Moving a buffer's contents to and from the host.
#![allow(unsafe_code)]

use std::ptr::with_exposed_provenance_mut;

use bytemuck::Pod;
use graphfuse_plan::{Op, Region, graph::Place};

use super::held::Locked;
use crate::{Buffer, Device, Error, ErrorKind, Result, cpu};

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
        self.require_writable()?;
        // SAFETY: the slice is only read.
        unsafe { self.transfer(data.as_ptr().expose_provenance(), data.len(), true) }
    }

    /// The elements, row after row.
    pub fn download(&self) -> Result<Vec<T>> {
        let mut data = bytemuck::allocation::try_zeroed_vec(self.len()).map_err(|()| {
            let problem =
                format_args!("the host cannot allocate {} bytes", self.window.bytes()).to_string();
            Error::new(
                ErrorKind::OutOfMemory,
                problem,
                "download one slice at a time",
            )
        })?;
        self.download_into(&mut data)?;
        Ok(data)
    }

    /// Writes the elements into `data`, row after row.
    pub fn download_into(&self, data: &mut [T]) -> Result<()> {
        // SAFETY: the slice is ours alone, and any bytes are a valid `T`.
        unsafe { self.transfer(data.as_mut_ptr().expose_provenance(), data.len(), false) }
    }

    /// Lends [pinned](Device::alloc_pinned) memory as a slice. Launches that use it wait meanwhile.
    pub fn with_slice<R>(&self, use_slice: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        if self.window.allocation.place != Place::Pinned || self.window.allocation.is_foreign() {
            return Err(Error::invalid(
                "only memory from alloc_pinned can be used as a slice",
                "allocate it that way, or use upload and download",
            ));
        }
        self.require_contiguous("with_slice")?;
        let _locked = self.settle()?;
        // SAFETY: the window lies in live, aligned, initialised host memory. Earlier work has ended,
        // and the lock keeps out new work and other slices.
        Ok(use_slice(unsafe {
            std::slice::from_raw_parts_mut(
                with_exposed_provenance_mut(self.address() as usize),
                self.len(),
            )
        }))
    }

    fn settle(&self) -> Result<Locked<'_>> {
        self.window.allocation.refuse_scratch()?;
        let locked = Locked::new(std::slice::from_ref(&self.window.allocation))?;
        self.device()
            .context()
            .map_or(Ok(()), |context| context.wait())?;
        self.window.allocation.state.take_panic()?;
        Ok(locked)
    }

    pub(crate) fn require_writable(&self) -> Result<()> {
        match self.window.allocation.writable {
            true => Ok(()),
            false => Err(Error::broken(crate::check::read_only())),
        }
    }

    /// # Safety
    /// `host` must point at `len` elements that may be read or, unless `up`, written.
    unsafe fn transfer(&self, host: usize, len: usize, up: bool) -> Result<()> {
        if len != self.len() {
            return Err(Error::invalid(
                format_args!(
                    "the slice has {len} elements, but the buffer has {}",
                    self.len()
                ),
                "make them equal, or take a slice or a view of the buffer",
            ));
        }
        let op = self.window.region().and_then(|ours| {
            let host = Region::new(host as u64, ours.row(), ours.rows(), ours.row())?;
            if up {
                Op::copy(ours, host)
            } else {
                Op::copy(host, ours)
            }
        });
        let Some(op) = op.map(Op::flattened) else {
            return Ok(());
        };
        let _locked = self.settle()?;
        // SAFETY: both sides are live until the copy ends, and ours is locked. They are apart,
        // because a slice of our side exists only under that lock.
        unsafe {
            match self.device().context() {
                Some(context) => context.transfer(&op)?,
                None => cpu::run_one(&op),
            }
        }
        Ok(())
    }
}
