// Kernels of another library's, for graphs that graphfuse did not build.

__constant__ unsigned setting[16];

// Each byte becomes 3 * itself + `add`, so that the order of any two writers shows.
extern "C" __global__ void mix(unsigned char *bytes, unsigned count, unsigned add) {
#pragma unroll 1
    for (unsigned at = threadIdx.x; at < count; at += blockDim.x) bytes[at] = 3 * bytes[at] + add;
}

// Reads through the constant cache.
extern "C" __global__ void report(unsigned *out) { *out = setting[0]; }
