//! Reading a DLPack capsule.
//!
//! The capsule is not consumed. It goes on owning the tensor, and frees it when Python drops it.
#![allow(unsafe_code)]

use std::ffi::c_void;

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

const READ_ONLY: u64 = 1;
/// Writing to a copy would not change the array.
const IS_COPY: u64 = 2;

/// `DLTensor`, which is also how an unversioned capsule starts.
#[repr(C)]
pub(crate) struct RawTensor {
    pub data: usize,
    /// Its kind and its ordinal.
    pub device: [i32; 2],
    pub dimensions: i32,
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *const i64,
    pub strides: *const i64,
    pub offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: RawTensor,
}

/// What a capsule says. Strides count elements, and are absent if the array is compact.
#[pyclass(frozen, get_all, module = "graphfuse._native")]
pub(crate) struct Tensor {
    address: u64,
    shape: Vec<i64>,
    strides: Option<Vec<i64>>,
    code: u8,
    bits: u8,
    lanes: u16,
    writable: bool,
}

#[pyfunction]
pub(crate) fn read_dlpack(capsule: &Bound<'_, PyCapsule>) -> PyResult<Tensor> {
    // SAFETY: a capsule of either name points at that struct until it is consumed or dropped, and
    // every version starts with its number. The lists have an element for each dimension.
    unsafe {
        let (tensor, flags) = match capsule.pointer_checked(Some(c"dltensor_versioned")) {
            Ok(pointer) if pointer.cast::<u32>().read() == 1 => {
                let versioned = pointer.cast::<Versioned>().as_ref();
                (&versioned.tensor, versioned.flags)
            }
            Ok(_) => return Err(PyBufferError::new_err("it is not of DLPack version 1")),
            Err(_) => {
                let pointer = capsule.pointer_checked(Some(c"dltensor"))?;
                (pointer.cast::<RawTensor>().as_ref(), 0)
            }
        };
        let dimensions = usize::try_from(tensor.dimensions)?;
        let list = |first: *const i64| {
            (!first.is_null()).then(|| std::slice::from_raw_parts(first, dimensions).to_vec())
        };
        Ok(Tensor {
            address: (tensor.data as u64).wrapping_add(tensor.offset),
            shape: list(tensor.shape).unwrap_or_default(),
            strides: list(tensor.strides),
            code: tensor.code,
            bits: tensor.bits,
            lanes: tensor.lanes,
            writable: flags & (READ_ONLY | IS_COPY) == 0,
        })
    }
}
