// The steps of the conjugate-gradient method, for a tridiagonal matrix.

#define EACH(i, n) \
    for (size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; i < (n); i += gridDim.x * (size_t)blockDim.x)

extern "C" __global__ void multiply(double* out, const double* v, size_t n, double diagonal) {
    EACH(i, n) out[i] = diagonal * v[i] - (i > 0 ? v[i - 1] : 0) - (i + 1 < n ? v[i + 1] : 0);
}

// One block of 256 threads.
extern "C" __global__ void dot(double* out, const double* a, const double* b, size_t n) {
    __shared__ double sums[256];
    sums[threadIdx.x] = 0;
    EACH(i, n) sums[threadIdx.x] += a[i] * b[i];
    for (unsigned half = 128; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    }
    if (threadIdx.x == 0) *out = sums[0];
}

extern "C" __global__ void add_scaled(double* y, const double* x, size_t n, double sign, const double* above,
                                      const double* below) {
    EACH(i, n) y[i] += sign * *above / *below * x[i];
}

extern "C" __global__ void scale_and_add(double* y, const double* x, size_t n, const double* above,
                                         const double* below) {
    EACH(i, n) y[i] = x[i] + *above / *below * y[i];
}

// `state` is whether to go on, then the rounds so far.
extern "C" __global__ void decide(unsigned* state, const double* squared, double tolerance, unsigned most) {
    EACH(i, 1) {
        state[1] += 1;
        state[0] = *squared > tolerance * tolerance && state[1] < most;
    }
}
