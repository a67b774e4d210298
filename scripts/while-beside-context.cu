// Shows, with no graphfuse code, that compute-sanitizer faults in a while node once a second context has work.
//
//     nvcc -arch=native -o loop while-beside-context.cu -lcuda
//     compute-sanitizer ./loop [while] [context]
//
// Only the run with both words, under the sanitizer, fails.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <cuda.h>
#include <cuda_runtime.h>

#define CHECK(call)                                                \
    if (int status = (call)) {                                     \
        printf("round %d: %s gave %d\n", round_, #call, status);   \
        exit(1);                                                   \
    }

static int round_;

__global__ void count(cudaGraphConditionalHandle handle, unsigned *turns, bool loops) {
    bool again = ++*turns % 8;
    if (loops) cudaGraphSetConditional(handle, again);
}

int main(int argc, char **argv) {
    bool loops = atoi(argv[1]);
    int launches = atoi(argv[2]), neighbour = atoi(argv[3]);
    unsigned *turns;
    cudaStream_t stream;
    cudaGraph_t graph;
    CHECK(cudaMalloc(&turns, 4));
    CHECK(cudaMemset(turns, 0, 4));
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaGraphCreate(&graph, 0));

    cudaGraph_t body = graph;
    cudaGraphConditionalHandle handle = 0;
    if (loops) {
        CHECK(cudaGraphConditionalHandleCreate(&handle, graph, 1, cudaGraphCondAssignDefault));
        CUgraphNodeParams params = {CU_GRAPH_NODE_TYPE_CONDITIONAL};
        params.conditional = {handle, CU_GRAPH_COND_TYPE_WHILE, 1};
        CHECK(cuCtxGetCurrent(&params.conditional.ctx));
        CUgraphNode node;
        CHECK(cuGraphAddNode_v2(&node, graph, nullptr, nullptr, 0, &params));
        body = params.conditional.phGraph_out[0];
    }
    CHECK(cudaStreamBeginCaptureToGraph(stream, body, nullptr, nullptr, 0, cudaStreamCaptureModeGlobal));
    count<<<1, 1, 0, stream>>>(handle, turns, loops);
    CHECK(cudaStreamEndCapture(stream, &body));
    cudaGraphExec_t instance;
    CHECK(cudaGraphInstantiate(&instance, graph));

    for (round_ = 0; round_ < (neighbour ? 4 : 200); round_++) {
        for (int launch = 0; launch < launches; launch++) CHECK(cudaGraphLaunch(instance, stream));
        if (neighbour) {
            CUcontext other;
            CHECK(cuCtxCreate_v4(&other, nullptr, 0, 0));
            CHECK(cuGraphLaunch(instance, stream));
            CHECK(cuCtxDestroy(other));
        }
        CHECK(cudaStreamSynchronize(stream));
    }
    puts("no fault");
}
