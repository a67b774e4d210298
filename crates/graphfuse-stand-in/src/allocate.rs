//! The calls that allocate memory and ask about it.

use std::ffi::c_void;

use graphfuse_sys::*;

use crate::call::{Outcome, list};
use crate::capture::refuse_in_capture;
use crate::context::{PRIMARY, current};
use crate::memory::{Origin, TOTAL, memory};

/// # Safety
/// `answer` must have room for the attribute.
unsafe fn answer(question: CUpointer_attribute, address: u64, answer: *mut c_void) -> Outcome {
    let (start, bytes, origin) = memory().find(address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let (value, size) = match question {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE if origin == Origin::Pinned => {
            (CU_MEMORYTYPE_HOST.0.into(), 4)
        }
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE => (CU_MEMORYTYPE_DEVICE.0.into(), 4),
        CU_POINTER_ATTRIBUTE_IS_MANAGED | CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => (0, 4),
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE => ((origin == Origin::Device).into(), 4),
        CU_POINTER_ATTRIBUTE_CONTEXT if origin == Origin::Pool => (0, 8),
        CU_POINTER_ATTRIBUTE_CONTEXT => (PRIMARY as u64, 8),
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE => ((origin == Origin::Pool).into(), 8),
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER => (current().map(|_| address)?, 8),
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR | CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR => {
            (start, 8)
        }
        CU_POINTER_ATTRIBUTE_RANGE_SIZE | CU_POINTER_ATTRIBUTE_MAPPING_SIZE => (bytes as u64, 8),
        CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID => (start, 8),
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    };
    // SAFETY: the caller promises room for this attribute's size.
    unsafe {
        answer
            .cast::<u8>()
            .copy_from(u64::to_le_bytes(value).as_ptr(), size)
    };
    Ok(())
}

calls! {
    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) {
        (*free, *total) = (memory().free_bytes(), TOTAL);
    }

    fn cuMemAlloc_v2(address: &mut u64, bytes: usize) {
        refuse_in_capture()?;
        *address = memory().allocate(bytes, Origin::Device)?;
    }

    fn cuMemHostAlloc(address: &mut u64, bytes: usize, _flags: u32) {
        refuse_in_capture()?;
        *address = memory().allocate(bytes, Origin::Pinned)?;
    }

    fn cuMemFree_v2(address: u64) {
        refuse_in_capture()?;
        memory().free(address, Origin::Device)?;
    }

    fn cuMemFreeHost(address: u64) {
        refuse_in_capture()?;
        memory().free(address, Origin::Pinned)?;
    }

    fn cuDeviceGraphMemTrim(_device: CUdevice) {}

    fn cuMemGetAddressRange_v2(start: &mut u64, bytes: &mut usize, address: u64) {
        (*start, *bytes, _) = memory().find(address).ok_or(CUDA_ERROR_NOT_FOUND)?;
    }

    fn cuPointerGetAttribute(value: *mut c_void, question: CUpointer_attribute, address: u64) {
        // SAFETY: the driver asks the same of its caller.
        unsafe { answer(question, address, value) }?;
    }

    fn cuPointerGetAttributes(count: u32, questions: *const CUpointer_attribute, values: *const *mut c_void, address: u64) {
        // SAFETY: the driver asks for two lists of this length, and room for each answer.
        unsafe {
            for (&question, &value) in list(questions, count as usize).iter().zip(list(values, count as usize)) {
                _ = answer(question, address, value);
            }
        }
    }
}
