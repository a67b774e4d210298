// What the card itself allows for the shapes on which a batch stays under one plain fill or copy.
//
//     nvcc -O2 -std=c++17 -arch=native benchmarks/limits.cu -o limits && ./limits
//
// Each shape is compiled into kernels of its own, which read no table and check nothing. They try several
// block sizes, amounts of work and kinds of store, and the best is shown. docs/performance.md has the figures.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

typedef unsigned u32;
typedef unsigned long long u64;

constexpr u32 MIB = 1 << 20;

void check(cudaError_t status) {
    if (status) fprintf(stderr, "%s\n", cudaGetErrorString(status)), exit(1);
}

// BYTES in rows of ROW. With no PITCH, half of the rows are followed by a gap of 128 bytes, unevenly.
template <u32 ROW, u32 PITCH, u32 BYTES = 256 * MIB> struct Shape {
    static constexpr u32 row = ROW, rows = BYTES / ROW, slots = (ROW + 15) / 16;
    static __device__ u64 start(u32 r) { return PITCH ? (u64)r * PITCH : (u64)r * ROW + (r + (r * r * 2654435761u >> 31)) / 2 * 128ull; }
};

enum Store { ORDINARY, STREAMING, PREFETCHED };

// A thread moves `UNROLL` slots of 16 bytes, or of 8 at the end of a row.
template <class S, bool COPY, u32 UNROLL, Store STORE> __global__ void slots(char *dst, const char *src) {
    u64 at[UNROLL];
    u32 left[UNROLL];
    uint4 data[UNROLL];
#pragma unroll
    for (u32 u = 0; u < UNROLL; u++) {
        u32 slot = (blockIdx.x * UNROLL + u) * blockDim.x + threadIdx.x, r = slot / S::slots, c = slot % S::slots;
        at[u] = S::start(r) + c * 16, left[u] = r < S::rows ? S::row - c * 16 : 0;
        if (STORE == PREFETCHED && S::row % 32 && left[u] && left[u] <= 16) asm volatile("prefetch.global.L2 [%0];" ::"l"(dst + at[u]));
        data[u] = COPY && left[u] ? *(const uint4 *)(src + at[u]) : make_uint4(1, 1, 1, 1);
    }
#pragma unroll
    for (u32 u = 0; u < UNROLL; u++) {
        if (left[u] >= 16 && STORE == STREAMING) __stcs((uint4 *)(dst + at[u]), data[u]);
        else if (left[u] >= 16) *(uint4 *)(dst + at[u]) = data[u];
        else if (left[u]) *(uint2 *)(dst + at[u]) = make_uint2(data[u].x, data[u].y);
    }
}

// A thread hands one row to the bulk copy unit of compute capability 9.0.
template <class S> __global__ void bulk_fill(char *dst, const char *) {
#if __CUDA_ARCH__ >= 900
    __shared__ uint4 row[S::slots];
    for (u32 c = threadIdx.x; c < S::slots; c += blockDim.x) row[c] = make_uint4(1, 1, 1, 1);
    asm volatile("fence.proxy.async;");
    __syncthreads();
    u32 r = blockIdx.x * blockDim.x + threadIdx.x;
    if (r >= S::rows) return;
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(dst + S::start(r)),
                 "r"((u32)__cvta_generic_to_shared(row)), "n"(S::slots * 16));
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;");
#endif
}

struct Bench {
    char *dst, *src;
    cudaStream_t stream;
    cudaEvent_t begin, end;
    int major;

    // The median microseconds of one launch, replayed from a graph.
    float time(const std::function<void()> &launch) {
        cudaGraph_t graph;
        cudaGraphExec_t exec;
        check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        launch();
        check(cudaStreamEndCapture(stream, &graph));
        check(cudaGraphInstantiate(&exec, graph));
        std::vector<float> samples(5);
        for (float &ms : samples) {
            check(cudaGraphLaunch(exec, stream));
            check(cudaEventRecord(begin, stream));
            for (int i = 0; i < 20; i++) check(cudaGraphLaunch(exec, stream));
            check(cudaEventRecord(end, stream));
            check(cudaEventSynchronize(end));
            check(cudaEventElapsedTime(&ms, begin, end));
        }
        check(cudaGraphExecDestroy(exec)), check(cudaGraphDestroy(graph));
        std::sort(samples.begin(), samples.end());
        return samples[2] * 1000 / 20;
    }

    template <class S, bool COPY> void measure(const char *name) {
        std::vector<std::pair<float, std::string>> times;
        auto run = [&](void (*kernel)(char *, const char *), u32 threads, std::string how) {
            for (u32 block : {64, 128, 256, 512}) {
                float us = time([&] { kernel<<<(threads + block - 1) / block, block, 0, stream>>>(dst, src); });
                times.push_back({us, how + ", blocks of " + std::to_string(block)});
            }
        };
        auto stores = [&](auto unroll) {
            u32 threads = (S::rows * S::slots + unroll - 1) / unroll;
            std::string how = std::to_string(unroll) + " slots";
            run(slots<S, COPY, unroll(), ORDINARY>, threads, how);
            run(slots<S, COPY, unroll(), STREAMING>, threads, how + ", streaming");
            if (S::row % 32) run(slots<S, COPY, unroll(), PREFETCHED>, threads, how + ", prefetched");
        };
        stores(std::integral_constant<u32, 1>()), stores(std::integral_constant<u32, 2>()), stores(std::integral_constant<u32, 4>());
        if (!COPY && S::row % 16 == 0 && major >= 9) run(bulk_fill<S>, S::rows, "bulk");

        size_t bytes = (size_t)S::row * S::rows;
        float plain = time([&] {
            check(COPY ? cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDeviceToDevice, stream) : cudaMemsetAsync(dst, 1, bytes, stream));
        });
        auto [best, how] = *std::min_element(times.begin(), times.end());
        printf("| %s-%s | %.1f | %.0f%% | %s |\n", COPY ? "copy" : "fill", name, best, 100 * plain / best, how.c_str());
    }

    template <class S> void both(const char *name) { measure<S, false>(name), measure<S, true>(name); }
};

__global__ void scramble(u32 *words) {
    u32 i = blockIdx.x * blockDim.x + threadIdx.x;
    words[i] = (i ^ i >> 7) * i * 2654435761u;
}

int main() {
    constexpr size_t ROOM = 1024 * MIB;
    Bench bench;
    check(cudaMalloc(&bench.dst, ROOM)), check(cudaMalloc(&bench.src, ROOM));
    for (char *memory : {bench.dst, bench.src}) scramble<<<ROOM / 4 / 256, 256>>>((u32 *)memory);
    check(cudaDeviceSynchronize()), check(cudaStreamCreate(&bench.stream));
    check(cudaEventCreate(&bench.begin)), check(cudaEventCreate(&bench.end));
    check(cudaDeviceGetAttribute(&bench.major, cudaDevAttrComputeCapabilityMajor, 0));

    puts("| shape | best, µs | of plain | kernel |\n|---|--:|--:|---|");
    bench.both<Shape<1024, 1024, 497759232>>("gpt2");
    bench.both<Shape<1024, 0>>("mix-262144x1KiB");
    bench.both<Shape<128, 0>>("mix-2097152x128B");
    bench.measure<Shape<128, 256>, false>("mix-rows-128/256");
    bench.measure<Shape<128, 512>, false>("mix-rows-128/512");
    bench.measure<Shape<208, 256>, false>("mix-rows-208/256");
    bench.measure<Shape<200, 256>, false>("mix-rows-200/256");
    bench.measure<Shape<1000, 1024>, false>("mix-rows-1000/1024");
}
