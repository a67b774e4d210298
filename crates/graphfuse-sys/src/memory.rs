//! Allocating memory and asking about pointers.

use crate::*;

/// An address that the GPU can use.
pub type CUdeviceptr = u64;

enums! {
    /// Where one side of a copy lives.
    CUmemorytype {
        CU_MEMORYTYPE_HOST = 1,
        CU_MEMORYTYPE_DEVICE = 2,
        CU_MEMORYTYPE_ARRAY = 3,
        CU_MEMORYTYPE_UNIFIED = 4,
    }
    /// A property that `cuPointerGetAttribute` reads.
    CUpointer_attribute {
        CU_POINTER_ATTRIBUTE_CONTEXT = 1,
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3,
        CU_POINTER_ATTRIBUTE_HOST_POINTER = 4,
        CU_POINTER_ATTRIBUTE_BUFFER_ID = 7,
        CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
        CU_POINTER_ATTRIBUTE_MAPPED = 13,
        CU_POINTER_ATTRIBUTE_ACCESS_FLAGS = 16,
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE = 17,
        CU_POINTER_ATTRIBUTE_MAPPING_SIZE = 18,
        CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR = 19,
        CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID = 20,
    }
    /// A counter of the memory that a device holds for allocation nodes. Each is a `u64` of bytes.
    CUgraphMem_attribute {
        CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT = 0,
        CU_GRAPH_MEM_ATTR_USED_MEM_HIGH = 1,
        CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT = 2,
        CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH = 3,
    }
    /// The kind of memory in a pool.
    CUmemAllocationType {
        CU_MEM_ALLOCATION_TYPE_INVALID = 0,
        CU_MEM_ALLOCATION_TYPE_PINNED = 1,
    }
    /// How a pool can be shared with another process.
    CUmemAllocationHandleType {
        CU_MEM_HANDLE_TYPE_NONE = 0,
    }
    /// What the `id` of a [`CUmemLocation`] counts.
    CUmemLocationType {
        CU_MEM_LOCATION_TYPE_INVALID = 0,
        CU_MEM_LOCATION_TYPE_DEVICE = 1,
        CU_MEM_LOCATION_TYPE_HOST = 2,
    }
    /// What a location may do with an allocation.
    CUmemAccess_flags {
        CU_MEM_ACCESS_FLAGS_PROT_NONE = 0,
        CU_MEM_ACCESS_FLAGS_PROT_READ = 1,
        CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3,
    }
}

constants! {
    /// A flag of `cuMemHostAlloc`.
    u32 {
        CU_MEMHOSTALLOC_PORTABLE = 1,
        CU_MEMHOSTALLOC_DEVICEMAP = 2,
        CU_MEMHOSTALLOC_WRITECOMBINED = 4,
    }
}

structs! {
    /// A device or the host.
    CUmemLocation {
        type_ "type": CUmemLocationType,
        id: i32,
    }
    /// One location's access to an allocation.
    CUmemAccessDesc {
        location: CUmemLocation,
        flags: CUmemAccess_flags,
    }
    /// Where an allocation node takes its memory from.
    CUmemPoolProps {
        alloc_type "allocType": CUmemAllocationType,
        handle_types "handleTypes": CUmemAllocationHandleType,
        location: CUmemLocation,
        win32_security_attributes "win32SecurityAttributes": *mut c_void,
        max_size "maxSize": usize,
        /// Leave zero. Newer drivers give these bytes a meaning.
        spare: [u8; 56],
    }
}

entry_points! {
    memory:
    cuMemGetInfo v2(free: *mut usize, total: *mut usize);
    cuMemAlloc v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemAllocPitch v2(
        address: *mut CUdeviceptr, pitch: *mut usize, row_bytes: usize, rows: usize, element_size: u32
    );
    cuMemFree v2(address: CUdeviceptr);
    cuMemAllocAsync(address: *mut CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemFreeAsync(address: CUdeviceptr, stream: CUstream);

    cuMemAllocHost v2(host: *mut *mut c_void, bytes: usize);
    cuMemHostAlloc(host: *mut *mut c_void, bytes: usize, flags: u32);
    cuMemHostGetDevicePointer v2(address: *mut CUdeviceptr, host: *mut c_void, flags: u32);
    cuMemFreeHost(host: *mut c_void);

    cuMemGetAddressRange v2(base: *mut CUdeviceptr, bytes: *mut usize, address: CUdeviceptr);
    cuPointerGetAttribute(value: *mut c_void, attribute: CUpointer_attribute, address: CUdeviceptr);
    cuPointerGetAttributes(
        count: u32, attributes: *mut CUpointer_attribute, values: *mut *mut c_void, address: CUdeviceptr
    );

    cuDeviceGraphMemTrim(device: CUdevice);
    cuDeviceGetGraphMemAttribute(device: CUdevice, attribute: CUgraphMem_attribute, value: *mut c_void);
    cuDeviceSetGraphMemAttribute(device: CUdevice, attribute: CUgraphMem_attribute, value: *mut c_void);
}
