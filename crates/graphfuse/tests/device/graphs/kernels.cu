// The kernels of the graph tests. `kit.rs` declares them, each with its twin.

#define EACH(i, n) \
    for (size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; i < (n); i += gridDim.x * (size_t)blockDim.x)

extern "C" __global__ void bump(unsigned* x, unsigned n, unsigned k) {
    EACH(i, n) x[i] = x[i] * 5 + k;
}

extern "C" __global__ void mix(unsigned* dst, const unsigned* src, unsigned n, unsigned k) {
    EACH(i, n) dst[i] = dst[i] * 3 + src[i] + k;
}

extern "C" __global__ void count_down(unsigned* counter) {
    EACH(i, 1) counter[i] -= counter[i] != 0;
}

extern "C" __global__ void number_tile(unsigned* tile, size_t pitch, unsigned width, unsigned height) {
    EACH(i, (size_t)width * height) tile[i / width * (pitch / 4) + i % width] = i + 1;
}

struct Mixed {
    unsigned long long wide;
    unsigned narrow[4];
};

extern "C" __global__ void echo(unsigned char a, double b, unsigned short c, Mixed d, unsigned long long* out) {
    out[0] = a, out[1] = __double_as_longlong(b), out[2] = c, out[3] = d.wide, out[4] = d.narrow[3];
}

extern "C" __global__ void reverse(unsigned* x, unsigned n) {
    extern __shared__ unsigned staged[];
    EACH(i, n) staged[i] = x[i];
    __syncthreads();
    EACH(i, n) x[i] = staged[n - 1 - i];
}

// Each block waits until all have arrived, which ends only if they are resident together.
extern "C" __global__ void meet(unsigned* arrived) {
    atomicAdd(arrived, 1);
    while (atomicAdd(arrived, 0) < gridDim.x) {}
}

extern "C" __global__ void fault() {
    __trap();
}

extern "C" __global__ void pause(unsigned cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}

// Each thread waits for the flag, though not for ever, and then reads the last word of its chunk.
extern "C" __global__ void consume(const volatile unsigned* flag, const volatile unsigned* data, unsigned words, unsigned* seen) {
    for (long long start = clock64(); !*flag && clock64() - start < 200000000;) {}
    bool is_set = *flag;
    __threadfence();
    seen[threadIdx.x] = is_set ? data[(threadIdx.x + 1) * (size_t)words - 1] : ~0u;
}

struct Digits {
    const unsigned* at[20];
};

// The first element of each buffer is one more decimal digit.
extern "C" __global__ void add_up(unsigned* sum, Digits digits, const unsigned* last) {
    unsigned number = 0;
    for (int i = 0; i < 20 && digits.at[i]; i++) number = 10 * number + *digits.at[i];
    *sum = last ? 10 * number + *last : number;
}
