//! Copies.

use crate::*;

handles! {
    /// Texture memory, whose layout only the driver knows.
    CUarray
}

structs! {
    /// A copy of rows. Each side's memory type says which of its three addresses counts.
    CUDA_MEMCPY2D {
        src_x_in_bytes "srcXInBytes": usize,
        src_y "srcY": usize,
        src_memory_type "srcMemoryType": CUmemorytype,
        src_host "srcHost": *const c_void,
        src_device "srcDevice": CUdeviceptr,
        src_array "srcArray": CUarray,
        src_pitch "srcPitch": usize,
        dst_x_in_bytes "dstXInBytes": usize,
        dst_y "dstY": usize,
        dst_memory_type "dstMemoryType": CUmemorytype,
        dst_host "dstHost": *mut c_void,
        dst_device "dstDevice": CUdeviceptr,
        dst_array "dstArray": CUarray,
        dst_pitch "dstPitch": usize,
        width_in_bytes "WidthInBytes": usize,
        height "Height": usize,
    }
    /// A copy of layers of rows, and the parameters of every copy node.
    CUDA_MEMCPY3D {
        src_x_in_bytes "srcXInBytes": usize,
        src_y "srcY": usize,
        src_z "srcZ": usize,
        src_lod "srcLOD": usize,
        src_memory_type "srcMemoryType": CUmemorytype,
        src_host "srcHost": *const c_void,
        src_device "srcDevice": CUdeviceptr,
        src_array "srcArray": CUarray,
        reserved0: *mut c_void,
        src_pitch "srcPitch": usize,
        src_height "srcHeight": usize,
        dst_x_in_bytes "dstXInBytes": usize,
        dst_y "dstY": usize,
        dst_z "dstZ": usize,
        dst_lod "dstLOD": usize,
        dst_memory_type "dstMemoryType": CUmemorytype,
        dst_host "dstHost": *mut c_void,
        dst_device "dstDevice": CUdeviceptr,
        dst_array "dstArray": CUarray,
        reserved1: *mut c_void,
        dst_pitch "dstPitch": usize,
        dst_height "dstHeight": usize,
        width_in_bytes "WidthInBytes": usize,
        height "Height": usize,
        depth "Depth": usize,
    }
}

entry_points! {
    copy:
    cuMemcpy(dst: CUdeviceptr, src: CUdeviceptr, bytes: usize);
    cuMemcpyHtoD v2(dst: CUdeviceptr, src: *const c_void, bytes: usize);
    cuMemcpyDtoH v2(dst: *mut c_void, src: CUdeviceptr, bytes: usize);
    cuMemcpyDtoD v2(dst: CUdeviceptr, src: CUdeviceptr, bytes: usize);
    cuMemcpy2D v2(copy: *const CUDA_MEMCPY2D);
    cuMemcpy2DUnaligned v2(copy: *const CUDA_MEMCPY2D);
    cuMemcpy3D v2(copy: *const CUDA_MEMCPY3D);

    cuMemcpyAsync(dst: CUdeviceptr, src: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemcpyHtoDAsync v2(dst: CUdeviceptr, src: *const c_void, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync v2(dst: *mut c_void, src: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemcpyDtoDAsync v2(dst: CUdeviceptr, src: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemcpy2DAsync v2(copy: *const CUDA_MEMCPY2D, stream: CUstream);
    cuMemcpy3DAsync v2(copy: *const CUDA_MEMCPY3D, stream: CUstream);
}
