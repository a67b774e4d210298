// Kernels of the graph tests that need compute capability 9.0.

static __device__ void store_ranks(unsigned* out) {
    unsigned rank, size;
    asm("mov.u32 %0, %%cluster_ctarank; mov.u32 %1, %%cluster_nctarank;" : "=r"(rank), "=r"(size));
    out[blockIdx.x] = 10 * size + rank;
}

extern "C" __global__ void cluster_ranks(unsigned* out) { store_ranks(out); }
extern "C" __global__ void __cluster_dims__(2) ranks_of_two(unsigned* out) { store_ranks(out); }
extern "C" __global__ void __cluster_dims__(4) ranks_of_four(unsigned* out) { store_ranks(out); }

// It lets the next kernel start long before it writes.
extern "C" __global__ void write_late(unsigned* x) {
    asm volatile("griddepcontrol.launch_dependents;");
    for (long long start = clock64(); clock64() - start < 200000;) {}
    *x += 7;
}

extern "C" __global__ void double_after(unsigned* x) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    *x *= 2;
}
