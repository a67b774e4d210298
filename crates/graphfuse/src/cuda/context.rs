//! A GPU's primary context, and making it the calling thread's.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::CStr;
use std::marker::PhantomData;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use graphfuse_sys::*;

use super::kernels::Kernels;
use super::lane::Lanes;
use super::memory::SpareBlocks;
use super::reclaim::Garbage;
use crate::{Error, ErrorKind, Result};

/// Retained for the life of the process.
pub(crate) struct Context {
    pub driver: &'static Driver,
    pub raw: CUcontext,
    pub device: CUdevice,
    pub ordinal: u32,
    pub name: String,
    /// Of its compute capability.
    pub(super) major: i32,
    /// For uploads, downloads and zeroing, each of which is waited for at once.
    pub(super) service: CUstream,
    pub(super) kernels: Kernels,
    pub(super) lanes: Mutex<Lanes>,
    pub(super) garbage: Mutex<Garbage>,
    pub(super) spare: Mutex<SpareBlocks>,
}

thread_local!(static IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

/// Runs code that the driver has called. In it, driver calls are errors and frees are put off.
/// `work` must not unwind.
pub(crate) fn as_callback<R>(work: impl FnOnce() -> R) -> R {
    let outer = IN_CALLBACK.replace(true);
    let result = work();
    IN_CALLBACK.set(outer);
    result
}

#[inline]
pub(crate) fn refuse_in_callback() -> Result<()> {
    match IN_CALLBACK.get() {
        false => Ok(()),
        true => Err(Error::new(
            ErrorKind::Busy,
            "the driver forbids its own calls inside a host callback",
            "send the request to another thread, or make it after the launch",
        )),
    }
}

pub(crate) fn count() -> Result<u32> {
    refuse_in_callback()?;
    let mut count = 0;
    // SAFETY: the pointer is valid.
    unsafe {
        driver()
            .map_err(|cause| Error::unavailable(&cause))?
            .cuDeviceGetCount(&mut count)
    }?;
    Ok(count as u32)
}

/// Whether a thread without a context keeps ours after a call, as it would the CUDA runtime's.
static THREADS_KEEP_OURS: AtomicBool = AtomicBool::new(true);

/// From now on, no call gives a thread a context. The runtime would take it for its current device.
pub fn leave_threads_as_found() {
    THREADS_KEEP_OURS.store(false, Ordering::Relaxed);
}

/// While this lives, the context is the thread's current one.
pub(crate) struct Entered {
    pub driver: &'static Driver,
    pushed: bool,
    /// The thread's own capture mode, if we changed it.
    mode: Option<CUstreamCaptureMode>,
    _this_thread: PhantomData<*const ()>,
}

impl Entered {
    /// With `may_stay`, a thread that has no context [may keep](THREADS_KEEP_OURS) this one.
    #[inline(always)]
    pub fn new(driver: &'static Driver, context: CUcontext, may_stay: bool) -> Result<Self> {
        refuse_in_callback()?;
        let (mut current, mut pushed) = (CUcontext::NULL, false);
        // SAFETY: the pointer is valid, and the driver checks the context.
        unsafe {
            driver.cuCtxGetCurrent(&mut current)?;
            if current.is_null() && may_stay && THREADS_KEEP_OURS.load(Ordering::Relaxed) {
                driver.cuCtxSetCurrent(context)?;
            } else if current != context {
                driver.cuCtxPushCurrent(context)?;
                pushed = true;
            }
        }
        Ok(Self {
            driver,
            pushed,
            mode: None,
            _this_thread: PhantomData,
        })
    }

    fn relax(mut self) -> Result<Self> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is valid.
        unsafe { self.driver.cuThreadExchangeStreamCaptureMode(&mut mode) }?;
        self.mode = Some(mode);
        Ok(self)
    }
}

impl std::ops::Deref for Entered {
    type Target = Driver;

    #[inline]
    fn deref(&self) -> &Driver {
        self.driver
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the pointers are valid, and this undoes what this thread did.
        unsafe {
            if let Some(mode) = &mut self.mode {
                _ = self.driver.cuThreadExchangeStreamCaptureMode(mode);
            }
            if self.pushed {
                _ = self.driver.cuCtxPopCurrent(&mut CUcontext::default());
            }
        }
    }
}

impl Context {
    pub fn open(ordinal: u32) -> Result<Self> {
        let count = count()?;
        if ordinal >= count {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format_args!(
                    "there is no cuda:{ordinal}: the driver sees {count} GPU(s), counted from 0"
                ),
                "`graphfuse devices` lists them; CUDA_VISIBLE_DEVICES may hide some",
            ));
        }
        let driver = driver()?;
        let (mut device, mut raw, mut service, mut name) =
            (0, CUcontext::NULL, CUstream::NULL, [0u8; 256]);
        let mut major = 0;
        // SAFETY: the pointers are valid, and the name has the room that we state.
        unsafe {
            driver.cuDeviceGet(&mut device, ordinal as i32)?;
            driver.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device)?;
            let asked = CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
            driver.cuDeviceGetAttribute(&mut major, asked, device)?;
            driver.cuDevicePrimaryCtxRetain(&mut raw, device)?;
            Entered::new(driver, raw, true)?
                .relax()?
                .cuStreamCreate(&mut service, CU_STREAM_NON_BLOCKING)?;
        }
        Ok(Self {
            driver,
            raw,
            device,
            ordinal,
            name: CStr::from_bytes_until_nul(&name)
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            major,
            service,
            kernels: Kernels::default(),
            lanes: Mutex::default(),
            garbage: Mutex::default(),
            spare: Mutex::default(),
        })
    }

    #[inline(always)]
    pub fn enter(&self) -> Result<Entered> {
        Entered::new(self.driver, self.raw, true)
    }

    /// Enters for a drop, which may come on any thread and must leave it as it was.
    pub fn enter_to_free(&self) -> Result<Entered> {
        Entered::new(self.driver, self.raw, false)?.relax()
    }

    /// Whether the thread's current context is another on this GPU, such as a green one.
    #[inline]
    pub fn is_displaced(&self) -> Result<bool> {
        refuse_in_callback()?;
        let (mut current, mut device) = (CUcontext::NULL, 0);
        // SAFETY: the pointers are valid.
        unsafe {
            self.driver.cuCtxGetCurrent(&mut current)?;
            let is_other = !current.is_null() && current != self.raw;
            Ok(
                is_other
                    && self.driver.cuCtxGetDevice(&mut device).is_ok()
                    && device == self.device,
            )
        }
    }

    /// Whether this thread may call the driver in this context without entering it.
    #[inline(always)]
    pub fn is_current(&self) -> bool {
        let mut current = CUcontext::NULL;
        // SAFETY: the pointer is valid.
        !IN_CALLBACK.get()
            && unsafe { self.driver.cuCtxGetCurrent(&mut current) }.is_ok()
            && current == self.raw
    }

    /// Enters for allocating, waiting and other work beside the user's streams, which would
    /// otherwise invalidate a capture that is under way.
    pub fn enter_relaxed(&self) -> Result<Entered> {
        self.enter()?.relax()
    }

    pub fn attribute(&self, attribute: CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the pointer is valid.
        unsafe {
            self.enter()?
                .cuDeviceGetAttribute(&mut value, attribute, self.device)
        }?;
        Ok(value)
    }
}
