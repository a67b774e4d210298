// CUB's batched fill and copy behind a C interface, for peers.py.
//
// Each function takes device arrays. With no scratch memory it only reports how much it needs.

#include <cub/device/device_copy.cuh>
#include <cub/device/device_memcpy.cuh>
#include <thrust/iterator/constant_iterator.h>
#include <thrust/iterator/transform_iterator.h>

struct Repeat {
    __host__ __device__ auto operator()(unsigned value) const { return thrust::constant_iterator<unsigned>(value); }
};

extern "C" int fill(void *scratch, size_t *scratch_bytes, unsigned *values, unsigned **dsts, unsigned *words, unsigned count,
                    cudaStream_t stream) {
    auto sources = thrust::make_transform_iterator(values, Repeat{});
    return cub::DeviceCopy::Batched(scratch, *scratch_bytes, sources, dsts, words, count, stream);
}

extern "C" int copy(void *scratch, size_t *scratch_bytes, void **srcs, void **dsts, unsigned *bytes, unsigned count,
                    cudaStream_t stream) {
    return cub::DeviceMemcpy::Batched(scratch, *scratch_bytes, srcs, dsts, bytes, count, stream);
}
