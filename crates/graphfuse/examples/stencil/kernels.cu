// One Jacobi step. `old` has a halo of one cell round the `width` × `height` cells of `next`.
// Both have the same pitch, in bytes.
extern "C" __global__ void relax(float* next, const float* old, size_t pitch, size_t width, size_t height) {
    size_t x = blockIdx.x * (size_t)blockDim.x + threadIdx.x, y = blockIdx.y * (size_t)blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    size_t row = pitch / sizeof(float);
    const float* centre = old + (y + 1) * row + x + 1;
    next[y * row + x] = 0.25f * (*(centre - row) + *(centre + row) + centre[-1] + centre[1]);
}
