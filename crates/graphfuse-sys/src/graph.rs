//! Graphs, their edges, and the objects that they keep alive.

use crate::*;

handles! {
    /// A graph that can be edited.
    CUgraph
    /// A node of a [`CUgraph`].
    CUgraphNode
    /// A kernel node, as other kernels name it to update it.
    CUgraphDeviceNode
    /// A reference count with a destructor, which graphs and their launches can hold.
    CUuserObject
}

enums! {
    /// What a node does. A newer driver may report a kind that has no constant here.
    CUgraphNodeType {
        CU_GRAPH_NODE_TYPE_KERNEL = 0,
        CU_GRAPH_NODE_TYPE_MEMCPY = 1,
        CU_GRAPH_NODE_TYPE_MEMSET = 2,
        CU_GRAPH_NODE_TYPE_HOST = 3,
        CU_GRAPH_NODE_TYPE_GRAPH = 4,
        CU_GRAPH_NODE_TYPE_EMPTY = 5,
        CU_GRAPH_NODE_TYPE_WAIT_EVENT = 6,
        CU_GRAPH_NODE_TYPE_EVENT_RECORD = 7,
        CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL = 8,
        CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT = 9,
        CU_GRAPH_NODE_TYPE_MEM_ALLOC = 10,
        CU_GRAPH_NODE_TYPE_MEM_FREE = 11,
        CU_GRAPH_NODE_TYPE_BATCH_MEM_OP = 12,
        CU_GRAPH_NODE_TYPE_CONDITIONAL = 13,
    }
}

constants! {
    /// A value for the `type_` of a [`CUgraphEdgeData`].
    u8 {
        CU_GRAPH_DEPENDENCY_TYPE_DEFAULT = 0,
        CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC = 1,
    }
    /// A value for the `from_port` of a [`CUgraphEdgeData`] that leaves a kernel.
    u8 {
        CU_GRAPH_KERNEL_NODE_PORT_DEFAULT = 0,
        CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC = 1,
        CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER = 2,
    }
    /// A flag of `cuGraphDebugDotPrint`.
    u32 {
        CU_GRAPH_DEBUG_DOT_FLAGS_VERBOSE = 1,
        CU_GRAPH_DEBUG_DOT_FLAGS_RUNTIME_TYPES = 1 << 1,
        CU_GRAPH_DEBUG_DOT_FLAGS_HANDLES = 1 << 10,
        CU_GRAPH_DEBUG_DOT_FLAGS_EXTRA_TOPO_INFO = 1 << 14,
    }
    /// The flag that `cuUserObjectCreate` requires.
    u32 {
        CU_USER_OBJECT_NO_DESTRUCTOR_SYNC = 1,
    }
    /// Makes `cuGraphRetainUserObject` take the caller's references instead of adding its own.
    u32 {
        CU_GRAPH_USER_OBJECT_MOVE = 1,
    }
}

structs! {
    /// What an edge waits for. All zeros is an ordinary edge: the whole of the earlier node.
    #[derive(PartialEq, Eq, Hash)]
    CUgraphEdgeData {
        from_port: u8,
        to_port: u8,
        type_ "type": u8,
        reserved: [u8; 5],
    }
}

entry_points! {
    graph:
    cuGraphCreate(graph: *mut CUgraph, flags: u32);
    cuGraphClone(clone: *mut CUgraph, graph: CUgraph);
    cuGraphNodeFindInClone(found: *mut CUgraphNode, node: CUgraphNode, clone: CUgraph);
    cuGraphDestroy(graph: CUgraph);
    cuGraphDebugDotPrint(graph: CUgraph, path: *const c_char, flags: u32);

    cuGraphGetNodes(graph: CUgraph, nodes: *mut CUgraphNode, count: *mut usize);
    cuGraphGetRootNodes(graph: CUgraph, nodes: *mut CUgraphNode, count: *mut usize);
    cuGraphNodeGetType(node: CUgraphNode, kind: *mut CUgraphNodeType);
    cuGraphDestroyNode(node: CUgraphNode);

    cuGraphGetEdges v2(
        graph: CUgraph, from: *mut CUgraphNode, to: *mut CUgraphNode, edges: *mut CUgraphEdgeData,
        count: *mut usize
    );
    cuGraphNodeGetDependencies v2(
        node: CUgraphNode, earlier: *mut CUgraphNode, edges: *mut CUgraphEdgeData, count: *mut usize
    );
    cuGraphNodeGetDependentNodes v2(
        node: CUgraphNode, later: *mut CUgraphNode, edges: *mut CUgraphEdgeData, count: *mut usize
    );
    cuGraphAddDependencies v2(
        graph: CUgraph, from: *const CUgraphNode, to: *const CUgraphNode, edges: *const CUgraphEdgeData,
        count: usize
    );
    cuGraphRemoveDependencies v2(
        graph: CUgraph, from: *const CUgraphNode, to: *const CUgraphNode, edges: *const CUgraphEdgeData,
        count: usize
    );

    cuUserObjectCreate(
        object: *mut CUuserObject, user_data: *mut c_void, destroy: CUhostFn, references: u32, flags: u32
    );
    cuUserObjectRetain(object: CUuserObject, references: u32);
    cuUserObjectRelease(object: CUuserObject, references: u32);
    cuGraphRetainUserObject(graph: CUgraph, object: CUuserObject, references: u32, flags: u32);
    cuGraphReleaseUserObject(graph: CUgraph, object: CUuserObject, references: u32);
}
