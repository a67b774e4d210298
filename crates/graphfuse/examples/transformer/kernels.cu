// All of a decode step but its matrix products. Each of the three is launched as `operators.rs` requires.

#define WIDTH 256
#define HEAD 32

static __device__ float warp_sum(float x) {
    for (int lanes = 16; lanes; lanes /= 2) x += __shfl_xor_sync(~0u, x, lanes);
    return x;
}

// A warp for each sequence.
extern "C" __global__ void rms_norm(float* out, const float* x) {
    size_t row = blockIdx.x * (size_t)WIDTH;
    float squares = 0;
    for (int i = threadIdx.x; i < WIDTH; i += 32) squares += x[row + i] * x[row + i];
    float scale = rsqrtf(warp_sum(squares) / WIDTH + 1e-5f);
    for (int i = threadIdx.x; i < WIDTH; i += 32) out[row + i] = x[row + i] * scale;
}

// A warp for each head of each sequence. It appends to the caches, which have a row for each position.
extern "C" __global__ void attend(float* q, const float* k, const float* v, float* keys, float* values,
                                  const unsigned* position, unsigned positions) {
    size_t i = blockIdx.x * (size_t)HEAD + threadIdx.x, row = gridDim.x * (size_t)HEAD;
    unsigned last = min(*position, positions - 1);
    keys[last * row + i] = k[i], values[last * row + i] = v[i];
    float query = q[i] * rsqrtf(HEAD), highest = -3e38f, total = 0, mixed = 0;
    for (unsigned at = 0; at <= last; at++) {
        float score = warp_sum(query * keys[at * row + i]), higher = fmaxf(highest, score);
        float fade = expf(highest - higher), weight = expf(score - higher);
        highest = higher, total = total * fade + weight, mixed = mixed * fade + weight * values[at * row + i];
    }
    q[i] = mixed / total;
}

// A thread for each element.
extern "C" __global__ void swiglu(float* gate, const float* up) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    gate[i] = gate[i] / (1 + expf(-gate[i])) * up[i];
}
