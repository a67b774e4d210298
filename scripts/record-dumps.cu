// Records the driver's DOT dumps that the dump reader is tested on. Needs a GPU and CUDA 13:
//
//     nvcc -arch=sm_90 scripts/record-dumps.cu -lcuda -o record-dumps && ./record-dumps FOLDER
//
// Each graph is written under several sets of flags, with NAME.json beside them: the counts that the
// driver's API gives for the same graph, and the addresses that its nodes were given. Nothing is launched.

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdio>
#include <map>
#include <string>
#include <vector>

namespace demo {
template <typename T, int N> __global__ void scale(T *data, T factor) { data[threadIdx.x] *= factor * N; }
} // namespace demo
extern "C" __global__ void plain(float *data, float value) { data[threadIdx.x] = value; }
// Without the verbose flag, only its shape tells this kernel from a fill.
extern "C" __global__ void MEMSET(float *data, float value) { data[threadIdx.x] = value; }

static int failures;
static std::string folder;
static CUcontext context;
static std::map<std::string, CUdeviceptr> addresses;
// The API of driver 580 names a conditional node's bodies only when it creates them.
static std::map<CUgraphNode, std::vector<CUgraph>> bodies;

static bool succeeded(int status, int line) {
    if (status != 0) {
        std::fprintf(stderr, "line %d: CUDA status %d\n", line, status);
        failures++;
    }
    return status == 0;
}
#define OK(call) succeeded((call), __LINE__)

// Adds each node after the one before.
struct Chain {
    CUgraph graph = nullptr;
    CUgraphNode last = nullptr;

    Chain() { OK(cuGraphCreate(&graph, 0)); }
    explicit Chain(CUgraph body) : graph(body) {}

    CUgraphNode add(CUgraphNodeParams &params) {
        CUgraphNode node = nullptr;
        if (OK(cuGraphAddNode(&node, graph, last ? &last : nullptr, nullptr, last ? 1 : 0, &params))) {
            last = node;
        } else {
            std::fprintf(stderr, "  while adding a node of type %d\n", params.type);
        }
        return node;
    }

    static CUgraphNodeParams of(CUgraphNodeType type) {
        CUgraphNodeParams params = {};
        params.type = type;
        return params;
    }

    CUgraphNode kernel(void (*symbol)(float *, float), dim3 grid = 1, dim3 block = 32, unsigned shared = 0) {
        float value = 2;
        void *arguments[] = {&addresses["a"], &value};
        auto params = of(CU_GRAPH_NODE_TYPE_KERNEL);
        auto &k = params.kernel;
        OK(cudaGetFuncBySymbol(&k.func, reinterpret_cast<const void *>(symbol)));
        k.gridDimX = grid.x, k.gridDimY = grid.y, k.gridDimZ = grid.z;
        k.blockDimX = block.x, k.blockDimY = block.y, k.blockDimZ = block.z;
        k.sharedMemBytes = shared;
        k.kernelParams = arguments;
        return add(params);
    }

    CUgraphNode fill(CUdeviceptr dst, unsigned value, unsigned size, size_t width, size_t height = 1, size_t pitch = 0) {
        auto params = of(CU_GRAPH_NODE_TYPE_MEMSET);
        params.memset = {dst, pitch, value, size, width, height, context};
        return add(params);
    }

    void copy(const CUDA_MEMCPY3D &shape) {
        auto params = of(CU_GRAPH_NODE_TYPE_MEMCPY);
        params.memcpy.copyCtx = context;
        params.memcpy.copyParams = shape;
        add(params);
    }

    void child(CUgraph inner) {
        auto params = of(CU_GRAPH_NODE_TYPE_GRAPH);
        params.graph.graph = inner;
        add(params);
    }

    std::vector<CUgraph> conditional(CUgraph root, CUgraphConditionalNodeType type, unsigned size) {
        auto params = of(CU_GRAPH_NODE_TYPE_CONDITIONAL);
        OK(cuGraphConditionalHandleCreate(&params.conditional.handle, root, context, 0, CU_GRAPH_COND_ASSIGN_DEFAULT));
        params.conditional.type = type;
        params.conditional.size = size;
        params.conditional.ctx = context;
        CUgraphNode node = add(params);
        if (!node) return std::vector<CUgraph>(size);
        return bodies[node] = {params.conditional.phGraph_out, params.conditional.phGraph_out + size};
    }
};

static CUDA_MEMCPY3D device_copy(CUdeviceptr dst, CUdeviceptr src, size_t width) {
    CUDA_MEMCPY3D shape = {};
    shape.srcMemoryType = shape.dstMemoryType = CU_MEMORYTYPE_DEVICE;
    shape.srcDevice = src, shape.dstDevice = dst;
    shape.WidthInBytes = width, shape.Height = shape.Depth = 1;
    return shape;
}

static void count(CUgraph graph, std::map<std::string, size_t> &kinds, size_t &edges) {
    static const char *const names[] = {
        "kernel",           "memcpy",         "memset",    "host",     "graph",        "empty",      "event_wait", "event_record",
        "semaphore_signal", "semaphore_wait", "mem_alloc", "mem_free", "batch_mem_op", "conditional"};
    size_t size = 0;
    OK(cuGraphGetEdges(graph, nullptr, nullptr, nullptr, &size));
    edges += size;
    OK(cuGraphGetNodes(graph, nullptr, &size));
    if (size == 0) return;
    std::vector<CUgraphNode> nodes(size);
    OK(cuGraphGetNodes(graph, nodes.data(), &size));
    for (CUgraphNode node : nodes) {
        CUgraphNodeType type;
        OK(cuGraphNodeGetType(node, &type));
        kinds[type <= CU_GRAPH_NODE_TYPE_CONDITIONAL ? names[type] : "other"]++;
        CUgraph inner;
        if (type == CU_GRAPH_NODE_TYPE_GRAPH && OK(cuGraphChildGraphNodeGetGraph(node, &inner))) count(inner, kinds, edges);
        for (CUgraph body : bodies[node]) count(body, kinds, edges);
    }
}

template <typename Map> static std::string json(const Map &map) {
    std::string text;
    for (const auto &[key, value] : map) text += (text.empty() ? "\"" : ", \"") + key + "\": " + std::to_string(value);
    return "{" + text + "}";
}

static void record(const std::string &name, CUgraph graph) {
    const std::map<std::string, unsigned> flavours = {
        {"plain", 0},
        {"verbose", CU_GRAPH_DEBUG_DOT_FLAGS_VERBOSE},
        {"handles", CU_GRAPH_DEBUG_DOT_FLAGS_HANDLES},
        {"params", CU_GRAPH_DEBUG_DOT_FLAGS_KERNEL_NODE_PARAMS | CU_GRAPH_DEBUG_DOT_FLAGS_MEMCPY_NODE_PARAMS |
                       CU_GRAPH_DEBUG_DOT_FLAGS_MEMSET_NODE_PARAMS}};
    const std::string stem = folder + "/" + name;
    for (const auto &[flavour, flags] : flavours) OK(cuGraphDebugDotPrint(graph, (stem + "." + flavour + ".dot").c_str(), flags));
    OK(cudaGraphDebugDotPrint(graph, (stem + ".runtime.dot").c_str(), cudaGraphDebugDotFlagsVerbose));

    std::map<std::string, size_t> kinds;
    size_t edges = 0;
    count(graph, kinds, edges);
    FILE *file = std::fopen((stem + ".json").c_str(), "w");
    if (!OK(file == nullptr)) return;
    std::fprintf(file, "{\n  \"kinds\": %s,\n  \"edges\": %zu,\n  \"addresses\": %s\n}\n", json(kinds).c_str(), edges,
                 json(addresses).c_str());
    std::fclose(file);
}

static void add_kernels(Chain &chain) {
    CUgraphNode first = chain.kernel(demo::scale<float, 4>, {4, 2, 3}, {8, 4}, 256);
    chain.last = nullptr;
    CUgraphNode second = chain.kernel(plain, 8);
    chain.last = nullptr;
    CUgraphNode third = chain.kernel(MEMSET);
    CUgraphEdgeData data = {};
    data.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    data.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    OK(cuGraphAddDependencies(chain.graph, &first, &second, &data, 1));
    data = {};
    data.from_port = CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER;
    OK(cuGraphAddDependencies(chain.graph, &second, &third, &data, 1));

    CUkernelNodeAttrValue value = {};
    value.clusterDim = {2, 1, 1};
    OK(cuGraphKernelNodeSetAttribute(second, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &value));
    value = {};
    value.priority = -1;
    OK(cuGraphKernelNodeSetAttribute(third, CU_LAUNCH_ATTRIBUTE_PRIORITY, &value));
}

static void add_copies(Chain &chain) {
    const CUdeviceptr a = addresses["a"], b = addresses["b"];
    chain.copy(device_copy(b, a, 4096));

    auto shape = device_copy(b + 8192, a + 8192, 48);
    shape.Height = 5, shape.srcPitch = 128, shape.dstPitch = 256;
    shape.srcXInBytes = 16, shape.srcY = 2, shape.dstXInBytes = 32, shape.dstY = 3;
    chain.copy(shape);
    shape.srcDevice = a + 65536, shape.dstDevice = b + 65536;
    shape.Depth = 3, shape.srcHeight = 10, shape.dstHeight = 12, shape.srcZ = 1, shape.dstZ = 2;
    chain.copy(shape);

    for (const char *host : {"pinned", "pageable"}) {
        shape = device_copy(b + 200000, 0, 1000);
        shape.srcMemoryType = CU_MEMORYTYPE_HOST;
        shape.srcHost = reinterpret_cast<void *>(addresses[host]);
        chain.copy(shape);
    }
    shape = device_copy(0, a, 2000);
    shape.dstMemoryType = CU_MEMORYTYPE_HOST;
    shape.dstHost = reinterpret_cast<void *>(addresses["pinned"]);
    chain.copy(shape);

    for (const char *src : {"a", "pinned", "managed"}) {
        shape = device_copy(b + 300000, addresses[src], 512);
        shape.srcMemoryType = shape.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
        chain.copy(shape);
    }

    const CUDA_ARRAY_DESCRIPTOR descriptor = {64, 4, CU_AD_FORMAT_FLOAT, 1};
    shape = device_copy(0, a, 256);
    shape.Height = 4, shape.srcPitch = 256, shape.dstMemoryType = CU_MEMORYTYPE_ARRAY;
    OK(cuArrayCreate(&shape.dstArray, &descriptor));
    chain.copy(shape);
}

static void add_nested(Chain &chain) {
    const CUdeviceptr b = addresses["b"] + 400000;
    Chain inner, outer;
    inner.fill(b, 1, 1, 100);
    inner.fill(b + 256, 2, 1, 100);
    outer.kernel(plain);
    outer.child(inner.graph);
    outer.child(Chain().graph);
    chain.child(outer.graph);

    auto branches = chain.conditional(chain.graph, CU_GRAPH_COND_TYPE_IF, 2);
    Chain(branches[0]).kernel(plain);
    Chain(branches[1]).fill(b, 3, 1, 100);

    Chain loop(chain.conditional(chain.graph, CU_GRAPH_COND_TYPE_WHILE, 1)[0]);
    for (unsigned i = 0; i < 4; i++) loop.fill(b + 1024 * i, i, 4, 16);
    Chain(loop.conditional(chain.graph, CU_GRAPH_COND_TYPE_IF, 1)[0]).child(inner.graph);

    auto cases = chain.conditional(chain.graph, CU_GRAPH_COND_TYPE_SWITCH, 3);
    Chain(cases[0]).kernel(plain);
    Chain(cases[2]).copy(device_copy(b, addresses["a"], 64));
}

static void add_others(Chain &chain) {
    auto params = Chain::of(CU_GRAPH_NODE_TYPE_EMPTY);
    chain.add(params);
    params = Chain::of(CU_GRAPH_NODE_TYPE_HOST);
    params.host.fn = [](void *) {};
    chain.add(params);

    CUevent event;
    OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    params = Chain::of(CU_GRAPH_NODE_TYPE_EVENT_RECORD);
    params.eventRecord.event = event;
    chain.add(params);
    params = Chain::of(CU_GRAPH_NODE_TYPE_WAIT_EVENT);
    params.eventWait.event = event;
    chain.add(params);

    CUstreamBatchMemOpParams operations[2] = {};
    operations[0].writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
    operations[1].waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
    operations[0].writeValue.address = operations[1].waitValue.address = addresses["a"];
    params = Chain::of(CU_GRAPH_NODE_TYPE_BATCH_MEM_OP);
    params.memOp = {context, 2, operations, 0};
    chain.add(params);

    params = Chain::of(CU_GRAPH_NODE_TYPE_MEM_ALLOC);
    params.alloc.poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    params.alloc.poolProps.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    params.alloc.bytesize = 4096;
    chain.add(params);
    const CUdeviceptr scratch = addresses["scratch"] = params.alloc.dptr;
    chain.fill(scratch, 0, 1, 4096);
    params = Chain::of(CU_GRAPH_NODE_TYPE_MEM_FREE);
    params.free.dptr = scratch;
    chain.add(params);
}

int main(int argc, char **argv) {
    if (argc != 2) return std::fprintf(stderr, "usage: %s FOLDER\n", argv[0]), 2;
    folder = argv[1];
    if (!OK(cudaSetDevice(0)) || !OK(cuCtxGetCurrent(&context))) return 1;
    static char pageable[4096];
    void *pinned = nullptr;
    OK(cuMemAlloc(&addresses["a"], 1 << 20));
    OK(cuMemAlloc(&addresses["b"], 1 << 20));
    OK(cuMemAllocManaged(&addresses["managed"], 4096, CU_MEM_ATTACH_GLOBAL));
    OK(cuMemAllocHost(&pinned, 4096));
    addresses["pinned"] = reinterpret_cast<CUdeviceptr>(pinned);
    addresses["pageable"] = reinterpret_cast<CUdeviceptr>(pageable);
    const CUdeviceptr a = addresses["a"];

    record("empty", Chain().graph);

    // A value wider than its element, two unordered fills that meet, and an edge to an older node.
    Chain faults;
    CUgraphNode older = faults.fill(a + 8192, 0x1ff, 1, 64);
    faults.last = nullptr;
    faults.fill(a, 1, 4, 256);
    faults.last = nullptr;
    CUgraphNode newer = faults.fill(a + 512, 2, 4, 256);
    OK(cuGraphAddDependencies(faults.graph, &newer, &older, nullptr, 1));
    record("faults", faults.graph);

    Chain kinds;
    add_kernels(kinds);
    kinds.fill(a, 0xdeadbeef, 4, 1024);
    kinds.fill(a + 8192, 0xabcd, 2, 24, 16, 128);
    add_copies(kinds);
    add_nested(kinds);
    add_others(kinds);
    record("kinds", kinds.graph);

    // A real semaphore has to come from another API, such as Vulkan, so these nodes have none.
    Chain semaphores;
    for (auto type : {CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL, CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT}) {
        auto params = Chain::of(type);
        semaphores.add(params);
    }
    record("semaphores", semaphores.graph);
    return failures != 0;
}
