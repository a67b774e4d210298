//! A GPU's primary context, and making it the calling thread's.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::marker::PhantomData;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use graphfuse_sys::*;

use super::ask;
use crate::error::{Error, ErrorKind, Result};
use crate::mutex::lock;

/// Retained for the life of the process.
pub(crate) struct Context {
    pub(super) api: &'static Driver,
    pub(super) raw: CUcontext,
    pub(super) device: CUdevice,
    pub ordinal: u32,
    pub name: String,
    /// The 90 of `sm_90`.
    pub architecture: i32,
    pub processors: u32,
    /// For uploads, downloads and zeroing, each of which is waited for at once.
    pub(super) service: CUstream,
    /// What was dropped where the driver could not be called.
    postponed: Mutex<Vec<Destroy>>,
}

type Destroy = Box<dyn FnOnce(&Driver) + Send>;

thread_local!(static IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

/// Whether a thread without a context keeps ours after a call, as it would the CUDA runtime's.
static THREADS_KEEP_OURS: AtomicBool = AtomicBool::new(true);

/// From now on, no call gives a thread a context. The runtime would take it for its current device.
pub fn leave_threads_as_found() {
    THREADS_KEEP_OURS.store(false, Ordering::Relaxed);
}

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

/// The driver, for calls that need no context.
#[inline]
pub(super) fn api() -> Result<&'static Driver> {
    refuse_in_callback()?;
    driver().map_err(Error::unavailable)
}

pub(crate) fn count() -> Result<u32> {
    let api = api()?;
    // SAFETY: the count goes to a local.
    Ok(ask(|it| unsafe { api.cuDeviceGetCount(it) })? as u32)
}

/// While this lives, some context is the thread's current one.
struct Current {
    api: &'static Driver,
    pushed: bool,
    _this_thread: PhantomData<*const ()>,
}

impl Current {
    /// With `may_stay`, a thread that has no context [may keep](THREADS_KEEP_OURS) this one.
    ///
    /// # Safety
    /// The context must not have been destroyed.
    #[inline(always)]
    unsafe fn new(api: &'static Driver, context: CUcontext, may_stay: bool) -> Result<Self> {
        refuse_in_callback()?;
        // SAFETY: the answer goes to a local.
        let current = ask(|it| unsafe { api.cuCtxGetCurrent(it) })?;
        let stays = current.is_null() && may_stay && THREADS_KEEP_OURS.load(Ordering::Relaxed);
        let pushed = !stays && current != context;
        if stays {
            // SAFETY: the caller promises a live context.
            unsafe { api.cuCtxSetCurrent(context) }?;
        } else if pushed {
            // SAFETY: the caller promises a live context, and the drop pops it.
            unsafe { api.cuCtxPushCurrent(context) }?;
        }
        Ok(Self {
            api,
            pushed,
            _this_thread: PhantomData,
        })
    }
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: this is the thread that pushed, and the answer goes to a local.
            _ = unsafe { self.api.cuCtxPopCurrent(&mut CUcontext::default()) };
        }
    }
}

/// While this lives, a primary context is the thread's current one.
pub(crate) struct Entered {
    pub context: &'static Context,
    /// Where nodes that are added or changed meanwhile run.
    pub(super) within: CUcontext,
    /// The thread's own capture mode, if we changed it.
    mode: Option<CUstreamCaptureMode>,
    _current: Current,
}

impl Entered {
    fn relax(mut self) -> Result<Self> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the old mode goes to a local, and the drop puts it back.
        unsafe {
            self.context
                .api
                .cuThreadExchangeStreamCaptureMode(&mut mode)
        }?;
        self.mode = Some(mode);
        Ok(self)
    }

    /// Has nodes run in `green`, if that is a green context of this GPU.
    pub fn for_nodes_in(mut self, green: Option<NodeContext>) -> Self {
        let fits =
            |it: &NodeContext| (it.kind, it.ordinal) == (ContextKind::Green, self.context.ordinal);
        self.within = green.filter(fits).map_or(self.context.raw, |it| it.raw);
        self
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(mode) = &mut self.mode {
            // SAFETY: this is the thread whose mode it was, and the pointer is to our own field.
            _ = unsafe { self.context.api.cuThreadExchangeStreamCaptureMode(mode) };
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ContextKind {
    Primary,
    Green,
    Other,
}

/// The context that a node of somebody's graph runs in. It lives as long as that graph can be used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeContext {
    pub ordinal: u32,
    pub kind: ContextKind,
    raw: CUcontext,
}

impl NodeContext {
    /// # Safety
    /// The context must not have been destroyed.
    pub(super) unsafe fn new(raw: CUcontext) -> Self {
        let unknown = Self {
            ordinal: 0,
            kind: ContextKind::Other,
            raw,
        };
        // SAFETY: the caller promises a live context.
        unsafe { Self::classify(raw) }.unwrap_or(unknown)
    }

    /// # Safety
    /// The context must not have been destroyed.
    unsafe fn classify(raw: CUcontext) -> Result<Self> {
        let api = api()?;
        // SAFETY: the caller promises a live context.
        let _current = unsafe { Current::new(api, raw, false) }?;
        // SAFETY: the answer goes to a local.
        let ordinal = ask(|it| unsafe { api.cuCtxGetDevice(it) })? as u32;
        // SAFETY: the null stream is always valid. A driver without green contexts lacks the call.
        let green = ask(|it| unsafe { api.cuStreamGetGreenCtx(CUstream::NULL, it) });
        let kind = match Context::if_active(ordinal)? {
            Some(primary) if primary.raw == raw => ContextKind::Primary,
            Some(_) if green.is_ok_and(|it| !it.is_null()) => ContextKind::Green,
            _ => ContextKind::Other,
        };
        Ok(Self { ordinal, kind, raw })
    }
}

impl Context {
    pub fn open(ordinal: u32) -> Result<&'static Self> {
        static OPENED: Mutex<BTreeMap<u32, &Context>> = Mutex::new(BTreeMap::new());
        refuse_in_callback()?;
        let mut opened = lock(&OPENED);
        if let Some(context) = opened.get(&ordinal) {
            return Ok(context);
        }
        let context = Box::leak(Box::new(Self::retain(ordinal)?));
        opened.insert(ordinal, context);
        Ok(context)
    }

    /// A GPU's primary context, if somebody uses it already.
    pub fn if_active(ordinal: u32) -> Result<Option<&'static Self>> {
        let api = api()?;
        // SAFETY: the answer goes to a local, and the driver checks the ordinal.
        let device = ask(|it| unsafe { api.cuDeviceGet(it, ordinal as i32) })?;
        // SAFETY: both answers go to locals.
        let active = ask(|it| unsafe { api.cuDevicePrimaryCtxGetState(device, &mut 0, it) })?;
        (active != 0).then(|| Self::open(ordinal)).transpose()
    }

    fn retain(ordinal: u32) -> Result<Self> {
        let (api, count, mut name) = (api()?, count()?, [0u8; 256]);
        if ordinal >= count {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format_args!(
                    "there is no cuda:{ordinal}: the driver sees {count} GPU(s), counted from 0"
                ),
                "`graphfuse devices` lists them; CUDA_VISIBLE_DEVICES may hide some",
            ));
        }
        // SAFETY: each answer goes to a local, of which the name has the room that we state. The
        // context has just been retained, and is never released.
        unsafe {
            let device = ask(|it| api.cuDeviceGet(it, ordinal as i32))?;
            api.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device)?;
            let attribute = |which| ask(|it| api.cuDeviceGetAttribute(it, which, device));
            let architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            let processors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32;
            let raw = ask(|it| api.cuDevicePrimaryCtxRetain(it, device))?;
            let _current = Current::new(api, raw, true)?;
            let service = ask(|it| api.cuStreamCreate(it, CU_STREAM_NON_BLOCKING))?;
            let name = CStr::from_bytes_until_nul(&name)
                .unwrap_or_default()
                .to_string_lossy()
                .into();
            let postponed = Mutex::default();
            Ok(Self {
                api,
                raw,
                device,
                ordinal,
                name,
                architecture,
                processors,
                service,
                postponed,
            })
        }
    }

    #[inline(always)]
    fn enter_as(&'static self, may_stay: bool) -> Result<Entered> {
        Ok(Entered {
            context: self,
            within: self.raw,
            mode: None,
            // SAFETY: a primary context that we have retained is never released.
            _current: unsafe { Current::new(self.api, self.raw, may_stay) }?,
        })
    }

    #[inline(always)]
    pub fn enter(&'static self) -> Result<Entered> {
        self.enter_as(true)
    }

    /// Enters for allocating, waiting and other work beside the user's streams, which would
    /// otherwise invalidate a capture that is under way.
    pub fn enter_relaxed(&'static self) -> Result<Entered> {
        self.enter()?.relax()
    }

    /// Enters for a drop, which may come on any thread and must leave it as it was. It also destroys
    /// what earlier drops could not.
    pub fn enter_to_free(&'static self) -> Result<Entered> {
        let entered = self.enter_as(false)?.relax()?;
        let postponed = std::mem::take(&mut *lock(&self.postponed));
        postponed.into_iter().for_each(|destroy| destroy(self.api));
        Ok(entered)
    }

    /// Calls `destroy` with the context entered: now or, from a callback, at a later drop.
    pub(super) fn destroy(&'static self, destroy: impl FnOnce(&Driver) + Send + 'static) {
        match self.enter_to_free() {
            Ok(_entered) => destroy(self.api),
            Err(_) => lock(&self.postponed).push(Box::new(destroy)),
        }
    }

    /// Whether the thread's current context is another on this GPU, such as a green one.
    #[inline]
    pub(super) fn is_displaced(&self) -> Result<bool> {
        refuse_in_callback()?;
        // SAFETY: the answer goes to a local.
        let current = ask(|it| unsafe { self.api.cuCtxGetCurrent(it) })?;
        // SAFETY: the answer goes to a local.
        let device = || ask(|it| unsafe { self.api.cuCtxGetDevice(it) });
        Ok(!current.is_null() && current != self.raw && device().is_ok_and(|it| it == self.device))
    }

    pub(super) fn attribute(&self, which: CUdevice_attribute) -> Result<i32> {
        // SAFETY: the answer goes to a local.
        ask(|it| unsafe { self.api.cuDeviceGetAttribute(it, which, self.device) })
    }

    pub fn has_clusters(&self) -> Result<bool> {
        Ok(self.attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? != 0)
    }

    /// The newest CUDA that the driver supports.
    pub fn version(&self) -> Version {
        self.api.version()
    }

    /// Whether this is that `CUcontext`.
    #[cfg(feature = "cudarc")]
    pub fn is(&self, raw: *mut std::ffi::c_void) -> bool {
        self.raw.0 == raw
    }

    /// Waits for all work in the context, whoever launched it.
    pub fn synchronize(&'static self) -> Result<()> {
        let _entered = self.enter_relaxed()?;
        // SAFETY: it takes no argument.
        Ok(unsafe { self.api.cuCtxSynchronize() }?)
    }

    /// Gives back the memory that the driver keeps for allocation nodes.
    pub fn trim_graph_memory(&'static self) {
        // SAFETY: it takes no pointer, and leaves alone what graphs are using.
        self.destroy(|api| _ = unsafe { api.cuDeviceGraphMemTrim(self.device) });
    }
}
