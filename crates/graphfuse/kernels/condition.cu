// Gives a conditional node its value, so that users' kernels need only write a word of memory.

// The driver supplies it when it loads the module.
extern "C" __device__ void cudaGraphSetConditional(unsigned long long handle, unsigned value);

struct Condition {
    unsigned long long handle;
    const unsigned* value;
};

extern "C" __global__ void graphfuse_condition(const Condition condition) {
    cudaGraphSetConditional(condition.handle, *condition.value);
}
