//! Fills.
#![allow(unsafe_code)]

use crate::*;

structs! {
    /// A fill: `height` rows of `width` elements, each set to `value`.
    ///
    /// This is the 40-byte C struct that the CUDA driver takes for a memset node, so a buffer of
    /// them can be handed to C or written by a kernel. Row `r` starts at `dst + r × pitch`. The
    /// bytes between rows keep their values, and the last row need not have its full pitch.
    ///
    /// Every byte written must lie inside one allocation. The struct itself holds any values;
    /// its rules are checked when it is put to use.
    #[doc(alias("CUDA_MEMSET_NODE_PARAMS_v1", "CUDA_MEMSET_NODE_PARAMS_st", "cudaMemsetParams"))]
    #[derive(PartialEq, Eq, Hash)]
    CUDA_MEMSET_NODE_PARAMS {
        /// The address of the first element. It must be a multiple of `element_size`.
        dst: u64 where non_null,
        /// The distance from the start of one row to the start of the next, in **bytes**.
        ///
        /// It is ignored when `height` is 1. Otherwise it must be at least
        /// `width × element_size`, and a multiple of `element_size`.
        pitch: usize,
        /// The bits that each element gets.
        ///
        /// It must fit in `element_size` bytes. The driver accepts a wider value and then writes
        /// bytes that are neither the value nor its low part, so graphfuse refuses one. For an
        /// `f32`, pass [`f32::to_bits`].
        value: u32,
        /// The size of an element in bytes: 1, 2 or 4.
        element_size "elementSize": u32,
        /// The length of a row, in **elements**. It must be at least 1.
        width: usize,
        /// The number of rows: 1 for a contiguous fill, and never 0.
        height: usize,
    }
}

const _: () = assert!(size_of::<CUDA_MEMSET_NODE_PARAMS>() == 3 * size_of::<usize>() + 16);

// SAFETY: every field is an integer.
unsafe impl bytemuck::Zeroable for CUDA_MEMSET_NODE_PARAMS {}
// SAFETY: it is `repr(C)` and all integers, and the assertion above rules out padding.
unsafe impl bytemuck::Pod for CUDA_MEMSET_NODE_PARAMS {}

entry_points! {
    fill:
    cuMemsetD8 v2(dst: CUdeviceptr, value: u8, count: usize);
    cuMemsetD16 v2(dst: CUdeviceptr, value: u16, count: usize);
    cuMemsetD32 v2(dst: CUdeviceptr, value: u32, count: usize);

    cuMemsetD8Async(dst: CUdeviceptr, value: u8, count: usize, stream: CUstream);
    cuMemsetD16Async(dst: CUdeviceptr, value: u16, count: usize, stream: CUstream);
    cuMemsetD32Async(dst: CUdeviceptr, value: u32, count: usize, stream: CUstream);

    cuMemsetD2D8Async(
        dst: CUdeviceptr, pitch: usize, value: u8, width: usize, height: usize, stream: CUstream
    );
    cuMemsetD2D16Async(
        dst: CUdeviceptr, pitch: usize, value: u16, width: usize, height: usize, stream: CUstream
    );
    cuMemsetD2D32Async(
        dst: CUdeviceptr, pitch: usize, value: u32, width: usize, height: usize, stream: CUstream
    );
}

#[cfg(test)]
mod tests {
    use graphfuse_native::NativeStruct;

    #[test]
    fn validate_refuses_a_null_dst() {
        let mut fill = super::CUDA_MEMSET_NODE_PARAMS::default();
        let message = fill.validate().unwrap_err().to_string();
        assert!(message.starts_with("`CUDA_MEMSET_NODE_PARAMS.dst` is null"));
        assert_eq!(fill.set_dst(256).validate(), Ok(()));
    }
}
