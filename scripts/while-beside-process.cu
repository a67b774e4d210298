// Shows, with no graphfuse code, that compute-sanitizer faults in a while node when another process has the GPU too.
//
//     nvcc -arch=native -o loop while-beside-process.cu -lcuda
//     ./loop neighbour & compute-sanitizer ./loop while
//
// It does not fault without the neighbour, without the sanitizer, or with `chain` in place of `while`.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <cuda.h>
#include <cuda_runtime.h>

#define CHECK(call)                             \
    if (int status = (call)) {                  \
        printf("%s gave %d\n", #call, status);  \
        exit(1);                                \
    }

#ifndef TURNS
#define TURNS 64
#endif

__global__ void count(cudaGraphConditionalHandle handle, unsigned *turns, bool loops) {
    bool again = ++*turns % TURNS;
    if (loops) cudaGraphSetConditional(handle, again);
}

static void keep_the_gpu_busy() {
    void *bytes;
    CHECK(cudaMalloc(&bytes, 1 << 30));
    auto end = std::chrono::steady_clock::now() + std::chrono::seconds(10);
    while (std::chrono::steady_clock::now() < end) {
        CHECK(cudaMemset(bytes, 0, 1 << 30));
        CHECK(cudaDeviceSynchronize());
    }
}

int main(int argc, char **argv) {
    if (argc != 2) return puts("usage: loop while|chain|neighbour"), 2;
    if (!strcmp(argv[1], "neighbour")) return keep_the_gpu_busy(), 0;
    bool loops = !strcmp(argv[1], "while");
    unsigned *turns;
    cudaStream_t stream;
    cudaGraph_t graph;
    CHECK(cudaMalloc(&turns, 4));
    CHECK(cudaMemset(turns, 0, 4));
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaGraphCreate(&graph, 0));
    cudaGraphConditionalHandle handle = 0;
    auto add_kernel = [&](cudaGraph_t to) {
        CHECK(cudaStreamBeginCaptureToGraph(stream, to, nullptr, nullptr, 0, cudaStreamCaptureModeGlobal));
        for (int turn = 0; turn < (loops ? 1 : 64); turn++) count<<<1, 1, 0, stream>>>(handle, turns, loops);
        CHECK(cudaStreamEndCapture(stream, &to));
    };

    if (loops) CHECK(cudaGraphConditionalHandleCreate(&handle, graph));
    add_kernel(graph);
    if (loops) {
        CUgraphNode first, node;
        size_t nodes = 1;
        CUgraphNodeParams params = {CU_GRAPH_NODE_TYPE_CONDITIONAL};
        params.conditional = {handle, CU_GRAPH_COND_TYPE_WHILE, 1};
        CHECK(cuCtxGetCurrent(&params.conditional.ctx));
        CHECK(cuGraphGetNodes(graph, &first, &nodes));
        CHECK(cuGraphAddNode_v2(&node, graph, &first, nullptr, 1, &params));
        add_kernel(params.conditional.phGraph_out[0]);
    }
    cudaGraphExec_t instance;
    CHECK(cudaGraphInstantiate(&instance, graph));

    for (int launch = 0; launch < 50; launch++) {
        CHECK(cudaGraphLaunch(instance, stream));
        CHECK(cudaStreamSynchronize(stream));
    }
    puts("no fault");
}
