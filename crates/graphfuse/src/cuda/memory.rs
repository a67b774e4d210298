//! The driver's memory calls.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use graphfuse_plan::{Op, Region, graph::Place};
use graphfuse_sys::*;

use super::command::{MAX_PITCH, copy_params};
use super::context::{Context, Entered};
use super::mappings::HostMappings;
use crate::{Error, ErrorKind, Result, lock};

/// Freeing stalls the whole GPU, so blocks up to this many bytes in all are kept for the next table.
const SPARE_LIMIT: usize = 64 << 20;

#[derive(Default)]
pub(super) struct SpareBlocks {
    /// By the logarithm of their size.
    addresses: [Vec<u64>; 27],
    bytes: usize,
}

/// Device memory for graphfuse's own tables, which no user's address can name.
pub(crate) struct Block {
    context: &'static Context,
    pub address: u64,
    bytes: usize,
}

impl Block {
    /// At least `bytes` bytes, which start with `contents`.
    pub fn new(context: &'static Context, bytes: usize, contents: &[u8]) -> Result<Self> {
        let needed = bytes.max(contents.len()).max(1024);
        let bytes = if needed > SPARE_LIMIT {
            needed
        } else {
            needed.next_power_of_two()
        };
        let _entered = context.enter_relaxed()?;
        let spare = lock(&context.spare).take(bytes);
        let address = spare.map_or_else(|| context.reserve(bytes, false), Ok)?;
        let block = Self {
            context,
            address,
            bytes,
        };
        block.write(contents)?;
        Ok(block)
    }

    /// Overwrites the first bytes. It does not wait for work that uses them.
    pub fn write(&self, contents: &[u8]) -> Result<()> {
        assert!(contents.len() <= self.bytes);
        // SAFETY: both sides are live and long enough.
        unsafe {
            self.context.transfer_bytes(
                self.address,
                contents.as_ptr().expose_provenance() as u64,
                contents.len(),
            )
        }
    }

    /// Reads the first bytes. It does not wait for work that uses them.
    pub fn read(&self, contents: &mut [u8]) -> Result<()> {
        assert!(contents.len() <= self.bytes);
        self.context.read(self.address, contents)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Self {
            context,
            address,
            bytes,
        } = *self;
        context.retire(move || {
            if !lock(&context.spare).keep(address, bytes) {
                // SAFETY: `reserve` gave the address, and its last use has ended.
                unsafe { context.free(address, false) };
            }
        });
    }
}

impl SpareBlocks {
    fn take(&mut self, bytes: usize) -> Option<u64> {
        let address =
            (bytes <= SPARE_LIMIT).then(|| self.addresses[bytes.ilog2() as usize].pop())??;
        self.bytes -= bytes;
        Some(address)
    }

    fn keep(&mut self, address: u64, bytes: usize) -> bool {
        let room = self.bytes + bytes <= SPARE_LIMIT;
        if room {
            self.bytes += bytes;
            self.addresses[bytes.ilog2() as usize].push(address);
        }
        room
    }
}

impl Context {
    /// Zeroed memory, to be given to [`free`](Self::free).
    pub fn allocate(&self, bytes: usize, pinned: bool) -> Result<u64> {
        let driver = self.enter_relaxed()?;
        self.collect();
        let address = self.reserve(bytes, pinned)?;
        // SAFETY: the bytes are new, and ours alone. If the wait fails, they leak.
        unsafe {
            if pinned {
                with_exposed_provenance_mut::<u8>(address as usize).write_bytes(0, bytes);
            } else {
                driver.cuMemsetD8Async(address, 0, bytes, self.service)?;
                driver.cuStreamSynchronize(self.service)?;
            }
        }
        Ok(address)
    }

    fn reserve(&self, bytes: usize, pinned: bool) -> Result<u64> {
        let attempt = || -> Result<u64> {
            let (mut address, mut host) = (0, null_mut());
            // SAFETY: the pointers are valid. Unified addressing gives pinned memory one address.
            unsafe {
                match pinned {
                    true => self.driver.cuMemHostAlloc(
                        &mut host,
                        bytes,
                        CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP,
                    )?,
                    false => self.driver.cuMemAlloc(&mut address, bytes)?,
                }
            }
            Ok(if pinned {
                host.expose_provenance() as u64
            } else {
                address
            })
        };
        // Dropped buffers may only be waiting for their last launch.
        attempt().or_else(|error| match error.kind() {
            ErrorKind::OutOfMemory if self.synchronize().is_ok() => attempt(),
            _ => Err(error),
        })
    }

    /// # Safety
    /// The address must come from [`allocate`](Self::allocate) with the same `pinned`, and never be
    /// used again. The context must be entered.
    pub unsafe fn free(&self, address: u64, pinned: bool) {
        // SAFETY: passed on to the caller.
        _ = unsafe {
            match pinned {
                true => self
                    .driver
                    .cuMemFreeHost(with_exposed_provenance_mut(address as usize)),
                false => self.driver.cuMemFree(address),
            }
        };
    }

    /// Copies between ordinary host memory and any other, and waits for it.
    ///
    /// # Safety
    /// Both sides must be live, and the host's not in use.
    pub unsafe fn transfer(&self, copy: &Op) -> Result<()> {
        let (dst, src) = (copy.dst(), copy.src().expect("a copy"));
        let driver = self.enter_relaxed()?;
        let at = |side: Region, row| side.start() + row * side.pitch();
        // SAFETY: passed on to the caller. We wait even after a failure, for the rows before it.
        unsafe {
            let sent = if dst.rows() == 1 || dst.pitch().max(src.pitch()) > MAX_PITCH {
                (0..dst.rows()).try_for_each(|row| {
                    driver.cuMemcpyAsync(
                        at(dst, row),
                        at(src, row),
                        dst.row() as usize,
                        self.service,
                    )
                })
            } else {
                driver.cuMemcpy3DAsync(&copy_params(dst, src), self.service)
            };
            Ok(sent.and(driver.cuStreamSynchronize(self.service))?)
        }
    }

    /// # Safety
    /// As for [`transfer`](Self::transfer).
    unsafe fn transfer_bytes(&self, dst: u64, src: u64, bytes: usize) -> Result<()> {
        let copy = Region::linear(dst, bytes as u64)
            .zip(Region::linear(src, bytes as u64))
            .and_then(|(dst, src)| Op::copy(dst, src));
        // SAFETY: passed on to the caller.
        copy.map_or(Ok(()), |copy| unsafe { self.transfer(&copy) })
    }

    /// Reads device memory, without waiting for work that uses it. Other addresses are an error.
    pub(super) fn read(&self, address: u64, contents: &mut [u8]) -> Result<()> {
        let (driver, len) = (self.enter_relaxed()?, contents.len());
        // SAFETY: the slice has the room that we state until the wait ends. The driver checks the source.
        unsafe {
            driver.cuMemcpyDtoHAsync(contents.as_mut_ptr().cast(), address, len, self.service)?;
            Ok(driver.cuStreamSynchronize(self.service)?)
        }
    }

    pub fn memory(&self) -> Result<(u64, u64)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are valid.
        unsafe { self.enter_relaxed()?.cuMemGetInfo(&mut free, &mut total) }?;
        Ok((free as u64, total as u64))
    }

    /// Whether the region lies in one of the driver's allocations, as its own nodes require.
    /// Neighbouring ranges that were merged may not.
    pub fn is_in_one_allocation(&self, region: Region) -> bool {
        let (mut start, mut bytes) = (0, 0);
        let ask = |driver: Entered| {
            // SAFETY: the pointers are valid.
            unsafe { driver.cuMemGetAddressRange(&mut start, &mut bytes, region.start()) }.is_ok()
        };
        self.enter_relaxed().is_ok_and(ask) && region.end() <= start + bytes as u64
    }

    /// Where the memory at `address` lives. It is an error if this GPU cannot reach it.
    pub fn place_of(&self, address: u64) -> Result<Place> {
        let (mut kind, mut managed, mut ordinal, mut reachable) =
            (CUmemorytype::default(), 0u32, 0i32, 0u64);
        let mut asked = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        ];
        let mut answers: [*mut c_void; 4] = [
            (&raw mut kind).cast(),
            (&raw mut managed).cast(),
            (&raw mut ordinal).cast(),
            (&raw mut reachable).cast(),
        ];
        // SAFETY: each answer has room for its attribute. An unknown address gives zeros.
        unsafe {
            self.enter_relaxed()?.cuPointerGetAttributes(
                4,
                asked.as_mut_ptr(),
                answers.as_mut_ptr(),
                address,
            )
        }?;
        match kind {
            _ if managed != 0 => Ok(Place::Managed),
            CU_MEMORYTYPE_DEVICE if ordinal as u32 == self.ordinal || reachable == address => {
                Ok(Place::Device(ordinal as u32))
            }
            CU_MEMORYTYPE_HOST if reachable == address => Ok(Place::Pinned),
            CUmemorytype(0) if HostMappings::now().lack(address) => Err(Error::invalid(
                format_args!("no memory is mapped at {address:#x}"),
                "it has been freed or unmapped: take the address again from memory that is alive",
            )),
            _ => Err(Error::invalid(
                format_args!(
                    "{address:#x} is not memory that cuda:{} can reach",
                    self.ordinal
                ),
                "wrap it on the device that holds it; ordinary host memory belongs to the CPU",
            )),
        }
    }
}
