//! Launching kernels, and the attributes that launches and kernel nodes share.

use std::ptr::without_provenance_mut;

use crate::*;

/// Kernel nodes use the same attributes as launches.
pub type CUkernelNodeAttrID = CUlaunchAttributeID;
/// Kernel nodes use the same attribute values as launches.
pub type CUkernelNodeAttrValue = CUlaunchAttributeValue;

enums! {
    /// Which member of a [`CUlaunchAttributeValue`] is in use.
    CUlaunchAttributeID {
        CU_LAUNCH_ATTRIBUTE_IGNORE = 0,
        CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW = 1,
        CU_LAUNCH_ATTRIBUTE_COOPERATIVE = 2,
        CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4,
        CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE = 5,
        CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
        CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT = 7,
        CU_LAUNCH_ATTRIBUTE_PRIORITY = 8,
        CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP = 9,
        CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN = 10,
        CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION = 11 since 12, 8,
        CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT = 12,
        CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE = 13 since 12, 4,
        CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT = 14 since 12, 5,
    }
    /// How the blocks of a cluster are placed.
    CUclusterSchedulingPolicy {
        CU_CLUSTER_SCHEDULING_POLICY_DEFAULT = 0,
        CU_CLUSTER_SCHEDULING_POLICY_SPREAD = 1,
        CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING = 2,
    }
}

constants! {
    /// An attribute of a kernel node.
    CUlaunchAttributeID {
        CU_KERNEL_NODE_ATTRIBUTE_COOPERATIVE = CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
        CU_KERNEL_NODE_ATTRIBUTE_CLUSTER_DIMENSION = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
        CU_KERNEL_NODE_ATTRIBUTE_PRIORITY = CU_LAUNCH_ATTRIBUTE_PRIORITY,
    }
    /// A key in a launch's `extra` list, which passes all arguments as one buffer.
    *mut c_void {
        CU_LAUNCH_PARAM_END = without_provenance_mut(0),
        CU_LAUNCH_PARAM_BUFFER_POINTER = without_provenance_mut(1),
        CU_LAUNCH_PARAM_BUFFER_SIZE = without_provenance_mut(2),
    }
}

structs! {
    /// The size of a cluster, in blocks. C leaves this struct unnamed.
    CUclusterDim {
        x: u32,
        y: u32,
        z: u32,
    }
    /// An event that a kernel triggers before it ends. C leaves this struct unnamed.
    CUprogrammaticEvent {
        event: CUevent,
        flags: i32,
        trigger_at_block_start "triggerAtBlockStart": i32,
    }
    /// Whether kernels may update a kernel node. C leaves this struct unnamed.
    CUdeviceUpdatableKernelNode {
        device_updatable "deviceUpdatable": i32,
        dev_node "devNode": CUgraphDeviceNode,
    }
    /// One attribute of a launch.
    CUlaunchAttribute {
        id: CUlaunchAttributeID,
        pad: [c_char; 4],
        value: CUlaunchAttributeValue,
    }
    /// The shape, stream and attributes of a launch.
    CUlaunchConfig {
        grid_dim_x "gridDimX": u32,
        grid_dim_y "gridDimY": u32,
        grid_dim_z "gridDimZ": u32,
        block_dim_x "blockDimX": u32,
        block_dim_y "blockDimY": u32,
        block_dim_z "blockDimZ": u32,
        shared_mem_bytes "sharedMemBytes": u32,
        h_stream "hStream": CUstream,
        attrs: *mut CUlaunchAttribute,
        num_attrs "numAttrs": u32,
    }
}

unions! {
    /// The value of an attribute. One with no member here can still be read and written back whole.
    CUlaunchAttributeValue {
        pad: [c_char; 64],
        cooperative: i32,
        cluster_dim "clusterDim": CUclusterDim,
        cluster_scheduling_policy_preference "clusterSchedulingPolicyPreference": CUclusterSchedulingPolicy,
        programmatic_stream_serialization_allowed "programmaticStreamSerializationAllowed": i32,
        programmatic_event "programmaticEvent": CUprogrammaticEvent,
        priority: i32,
        device_updatable_kernel_node "deviceUpdatableKernelNode": CUdeviceUpdatableKernelNode [since 12, 4],
    }
}

entry_points! {
    launch:
    cuLaunchKernel(
        function: CUfunction, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
    cuLaunchKernelEx(
        config: *const CUlaunchConfig, function: CUfunction, arguments: *mut *mut c_void,
        extra: *mut *mut c_void
    );
}
