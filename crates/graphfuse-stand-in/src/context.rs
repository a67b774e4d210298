//! The GPU and its contexts.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CString, c_char};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use graphfuse_sys::*;

use crate::call::{Outcome, complain, lock, require};

pub(crate) const PRIMARY: usize = 16;
/// What `cuCtxCreate` makes with this flag, which the driver has no use for, is a green context.
const GREEN_FLAG: u32 = 1 << 31;

/// Each other context, and whether it is green.
static OTHERS: Mutex<BTreeMap<usize, bool>> = Mutex::new(BTreeMap::new());

thread_local!(static STACK: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) });

/// A number that no other handle has had.
pub(crate) fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(PRIMARY + 16);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

fn with_stack<R: Default>(work: impl FnOnce(&mut Vec<usize>) -> R) -> R {
    STACK
        .try_with(|stack| work(&mut stack.borrow_mut()))
        .unwrap_or_default()
}

pub(crate) fn current() -> Outcome<usize> {
    with_stack(|stack| stack.last().copied()).ok_or(CUDA_ERROR_INVALID_CONTEXT)
}

/// For calls that would work in, or crash on, whichever context the thread has.
pub(crate) fn require_primary() -> Outcome {
    match current() {
        Ok(PRIMARY) => Ok(()),
        _ => Err(complain("the primary context is not current")),
    }
}

pub(crate) fn require_live(context: usize) -> Outcome {
    match context == PRIMARY || lock(&OTHERS).contains_key(&context) {
        true => Ok(()),
        false => Err(complain("the context is not live")),
    }
}

/// The GPU's compute capability is 9.0 or, if `GRAPHFUSE_STAND_IN_OLDER` is set, 8.0.
pub(crate) fn major() -> i32 {
    9 - i32::from(std::env::var_os("GRAPHFUSE_STAND_IN_OLDER").is_some())
}

calls! {
    fn cuInit(_flags: u32) {}

    fn cuDriverGetVersion(version: &mut i32) {
        *version = 13_020;
    }

    fn cuDeviceGetCount(count: &mut i32) {
        *count = 1;
    }

    fn cuDeviceGet(device: &mut CUdevice, ordinal: i32) {
        require(ordinal == 0)?;
        *device = 0;
    }

    fn cuDeviceGetName(name: *mut c_char, room: i32, _device: CUdevice) {
        let ours = c"Stand-in".to_bytes_with_nul();
        require(room as usize >= ours.len())?;
        // SAFETY: the caller has this much room.
        unsafe { name.copy_from(ours.as_ptr().cast(), ours.len()) };
    }

    fn cuDeviceGetAttribute(value: &mut i32, which: CUdevice_attribute, _device: CUdevice) {
        *value = match which {
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => major(),
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => 0,
            CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => 132,
            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK => 48 << 10,
            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => 227 << 10,
            CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH => 1,
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        };
    }

    fn cuDevicePrimaryCtxRetain(context: &mut usize, _device: CUdevice) {
        *context = PRIMARY;
    }

    fn cuDevicePrimaryCtxGetState(_device: CUdevice, _flags: &mut u32, active: &mut i32) {
        *active = 1;
    }

    fn cuCtxCreate_v2(context: &mut usize, flags: u32, _device: CUdevice) {
        *context = new_handle();
        lock(&OTHERS).insert(*context, flags == GREEN_FLAG);
        with_stack(|stack| stack.push(*context));
    }

    fn cuCtxDestroy_v2(context: usize) {
        require(lock(&OTHERS).remove(&context).is_some())?;
        with_stack(|stack| stack.retain(|&it| it != context));
    }

    fn cuCtxGetCurrent(context: &mut usize) {
        *context = current().unwrap_or(0);
    }

    fn cuCtxSetCurrent(context: usize) {
        with_stack(|stack| {
            stack.pop();
            stack.extend((context != 0).then_some(context));
        });
    }

    fn cuCtxPushCurrent_v2(context: usize) {
        require_live(context)?;
        with_stack(|stack| stack.push(context));
    }

    fn cuCtxPopCurrent_v2(context: &mut usize) {
        *context = with_stack(Vec::pop).unwrap_or(0);
    }

    fn cuCtxGetDevice(device: &mut CUdevice) {
        *device = current().map(|_| 0)?;
    }

    fn cuStreamGetGreenCtx(_stream: CUstream, green: &mut usize) {
        let context = current()?;
        *green = if lock(&OTHERS).get(&context) == Some(&true) { context } else { 0 };
    }
}

#[unsafe(no_mangle)]
extern "system" fn cuGetErrorName(status: CUresult, name: &mut *const c_char) -> CUresult {
    static NAMES: Mutex<BTreeMap<u32, CString>> = Mutex::new(BTreeMap::new());
    let text = || CString::new(format!("{status:?}")).unwrap_or_default();
    *name = lock(&NAMES).entry(status.0).or_insert_with(text).as_ptr();
    CUDA_SUCCESS
}

#[unsafe(no_mangle)]
extern "system" fn cuGetErrorString(_status: CUresult, text: &mut *const c_char) -> CUresult {
    *text = c"the stand-in has no words for it".as_ptr();
    CUDA_SUCCESS
}
