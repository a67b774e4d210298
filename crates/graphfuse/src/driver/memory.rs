//! Allocating memory, and moving bytes between it and the host.

use std::ptr::with_exposed_provenance_mut;

use graphfuse_plan::Region;
use graphfuse_sys::*;

use super::ask;
use super::context::Context;
use crate::error::Result;

/// The largest pitch that the driver's 2D calls take.
pub(crate) const MAX_PITCH: u64 = i32::MAX as u64;

/// A GPU's memory, or pinned host memory. The drop frees it at once.
pub(crate) struct Memory {
    context: &'static Context,
    address: u64,
    bytes: usize,
    is_pinned: bool,
}

impl Memory {
    /// Its contents are unspecified.
    pub fn new(context: &'static Context, bytes: usize, is_pinned: bool) -> Result<Self> {
        let (api, _entered) = (context.api, context.enter_relaxed()?);
        let address = if is_pinned {
            let (mut host, flags) = (
                std::ptr::null_mut(),
                CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP,
            );
            // SAFETY: the address goes to a local. Unified addressing makes it the GPU's too.
            unsafe { api.cuMemHostAlloc(&mut host, bytes, flags) }?;
            host.expose_provenance() as u64
        } else {
            // SAFETY: the address goes to a local.
            ask(|it| unsafe { api.cuMemAlloc(it, bytes) })?
        };
        Ok(Self {
            context,
            address,
            bytes,
            is_pinned,
        })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn zero(&mut self) -> Result<()> {
        if self.is_pinned {
            // SAFETY: we own this many bytes of host memory, and are borrowed mutably.
            unsafe {
                with_exposed_provenance_mut::<u8>(self.address as usize).write_bytes(0, self.bytes)
            };
            return Ok(());
        }
        let (Context { api, service, .. }, _entered) =
            (self.context, self.context.enter_relaxed()?);
        // SAFETY: we own this many bytes, and the context owns the stream.
        unsafe {
            api.cuMemsetD8Async(self.address, 0, self.bytes, *service)?;
            Ok(api.cuStreamSynchronize(*service)?)
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let Self {
            address, is_pinned, ..
        } = *self;
        self.context.destroy(move |api| {
            // SAFETY: `new` got the address from the matching call, and only this drop frees it.
            _ = unsafe {
                match is_pinned {
                    true => api.cuMemFreeHost(with_exposed_provenance_mut(address as usize)),
                    false => api.cuMemFree(address),
                }
            };
        });
    }
}

/// Neither direction waits for other work on the GPU's bytes. The host's are as many, without gaps.
impl Context {
    pub fn upload(&'static self, dst: Region, src: &[u8]) -> Result<()> {
        let host = packed(src.as_ptr().expose_provenance(), src.len(), dst);
        // SAFETY: `host` is the slice, which is borrowed until the copy has ended.
        unsafe { self.copy_and_wait(dst, host) }
    }

    pub fn download(&'static self, dst: &mut [u8], src: Region) -> Result<()> {
        let host = packed(dst.as_mut_ptr().expose_provenance(), dst.len(), src);
        // SAFETY: `host` is the slice, which is borrowed mutably until the copy has ended.
        unsafe { self.copy_and_wait(host, src) }
    }

    /// Like a download, where the address may be anything: it is an error unless it is a GPU's.
    pub fn read(&'static self, dst: &mut [u8], address: u64) -> Result<()> {
        let (api, _entered) = (self.api, self.enter_relaxed()?);
        // SAFETY: the slice has the room that we state, and is borrowed until the wait has ended.
        unsafe {
            api.cuMemcpyDtoHAsync(dst.as_mut_ptr().cast(), address, dst.len(), self.service)?;
            Ok(api.cuStreamSynchronize(self.service)?)
        }
    }

    /// # Safety
    /// A side in ordinary host memory must be ours to read or write.
    unsafe fn copy_and_wait(&'static self, dst: Region, src: Region) -> Result<()> {
        let (api, _entered) = (self.api, self.enter_relaxed()?);
        // SAFETY: the caller vouches for the host's side, and the context owns the stream. We wait
        // even after a failure, for the rows before it.
        unsafe {
            let sent = enqueue_copy(api, dst, src, self.service);
            Ok(sent.and(api.cuStreamSynchronize(self.service))?)
        }
    }

    /// The free and the total bytes.
    pub fn memory(&'static self) -> Result<(u64, u64)> {
        let (mut free, mut total, _entered) = (0, 0, self.enter_relaxed()?);
        // SAFETY: both answers go to locals.
        unsafe { self.api.cuMemGetInfo(&mut free, &mut total) }?;
        Ok((free as u64, total as u64))
    }

    /// Whether the region lies in one of the driver's allocations, as its own nodes require.
    /// Neighbouring ranges that were merged may not.
    pub fn is_in_one_allocation(&'static self, region: Region) -> bool {
        let (api, mut start, mut bytes) = (self.api, 0, 0);
        let Ok(_entered) = self.enter_relaxed() else {
            return false;
        };
        // SAFETY: both answers go to locals, and any address may be asked about.
        let found = unsafe { api.cuMemGetAddressRange(&mut start, &mut bytes, region.start()) };
        found.is_ok() && region.end() <= start + bytes as u64
    }
}

/// Rows that lie too far apart for the driver's 2D call go one by one.
///
/// # Safety
/// The stream must be live, and a side in ordinary host memory be ours until the copy has ended.
#[inline]
pub(super) unsafe fn enqueue_copy(
    api: &Driver,
    dst: Region,
    src: Region,
    stream: CUstream,
) -> Result<(), graphfuse_sys::Error> {
    let at = |side: Region, row| side.start() + row * side.pitch();
    // SAFETY: the caller vouches for the stream and both sides, and the driver copies the parameters.
    unsafe {
        if dst.rows() == 1 || dst.pitch().max(src.pitch()) > MAX_PITCH {
            (0..dst.rows()).try_for_each(|row| {
                api.cuMemcpyAsync(at(dst, row), at(src, row), dst.row() as usize, stream)
            })
        } else {
            api.cuMemcpy3DAsync(&copy_params(dst, src), stream)
        }
    }
}

fn packed(start: usize, len: usize, like: Region) -> Region {
    assert_eq!(len as u64, like.bytes());
    Region::new(start as u64, like.row(), like.rows(), like.row()).expect("a slice lies in memory")
}

pub(super) fn copy_params(dst: Region, src: Region) -> CUDA_MEMCPY3D {
    let pitch = |side: Region| {
        if side.rows() == 1 {
            0
        } else {
            side.pitch() as usize
        }
    };
    CUDA_MEMCPY3D {
        src_memory_type: CU_MEMORYTYPE_UNIFIED,
        src_device: src.start(),
        src_pitch: pitch(src),
        dst_memory_type: CU_MEMORYTYPE_UNIFIED,
        dst_device: dst.start(),
        dst_pitch: pitch(dst),
        width_in_bytes: dst.row() as usize,
        height: dst.rows() as usize,
        depth: 1,
        ..Default::default()
    }
}
