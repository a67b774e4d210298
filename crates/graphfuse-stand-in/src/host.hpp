// What generated kernels need of a GPU, on the host. A block's threads are coroutines that switch at each barrier.

#include <ucontext.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <vector>

#define __device__
#define __forceinline__ inline
#define __noinline__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
#define __sinf sinf
#define __cosf cosf
#define HAS_TILES
// These round as the interpreter does.
#define expf(a) float(exp(double(a)))
#define rsqrtf(a) float(1 / sqrt(double(a)))
#define IN_PLACE
#define QUOTIENT(a, b) b == 0 ? -1 : b == -1 ? op_neg(a) : a / b
#define REMAINDER(a, b) b == 0 ? -1 : b == -1 ? 0 : a % b

static struct { unsigned x; } threadIdx, blockIdx;
static ucontext_t scheduler, coroutines[512];

template <class To, class From> To bits_as(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
#define __uint_as_float bits_as<float, unsigned>
#define __float_as_uint bits_as<unsigned, float>
#define __longlong_as_double bits_as<double, long long>
#define __double_as_longlong bits_as<long long, double>
#define __fadd_rn(a, b) a + b
#define __fsub_rn(a, b) a - b
#define __fmul_rn(a, b) a * b
#define __fdiv_rn(a, b) a / b
#define __fmaf_rn fmaf
#define __dadd_rn __fadd_rn
#define __dsub_rn __fsub_rn
#define __dmul_rn __fmul_rn
#define __ddiv_rn __fdiv_rn
#define __fma_rn fma

template <class T> T saturated(double a) {
    const T lowest = T(1ull << (8 * sizeof(T) - 1));
    return a != a ? 0 : a <= lowest ? lowest : a >= -double(lowest) ? ~lowest : T(a);
}
#define __float2int_rz saturated<int>
#define __double2int_rz saturated<int>
#define __float2ll_rz saturated<long long>
#define __double2ll_rz saturated<long long>

inline float op_neg(float a) { return -a; }
inline double op_neg(double a) { return -a; }
inline float op_abs(float a) { return fabsf(a); }
inline double op_abs(double a) { return fabs(a); }
inline float fence(float a, unsigned) { return a; }
inline double fence(double a, unsigned) { return a; }
inline float from_float16(unsigned short a) { return bits_as<_Float16>(a); }
inline unsigned short to_float16(float a) { return bits_as<unsigned short>(_Float16(a)); }
inline void wait_for_earlier_kernels() {}
inline void __syncthreads() { swapcontext(&coroutines[threadIdx.x], &scheduler); }

template <class T> T __shfl_sync(unsigned, T value, unsigned lane) {
    static T values[512];
    values[threadIdx.x] = value;
    __syncthreads();
    value = values[threadIdx.x / 32 * 32 + lane % 32];
    __syncthreads();
    return value;
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, unsigned flip) { return __shfl_sync(mask, value, threadIdx.x ^ flip); }

alignas(16) static unsigned char room[99 << 10];
inline void fail_an_assertion() { abort(); }
inline void prefetch_line(const void *) {}
inline void start_copy(void *to, const void *from) { memcpy(to, from, 16); }
inline void finish_copies() {}

template <bool IS_BFLOAT, int INPUTS, int COLUMNS, int DEPTH>
void multiply_in_warp(const unsigned short *inputs, const unsigned short *weights, float *sums) {
    const auto value = [](unsigned short it) -> double { return IS_BFLOAT ? bits_as<float>(unsigned(it) << 16) : from_float16(it); };
    for (unsigned at = threadIdx.x % 32; at < INPUTS * 8; at += 32) {
        double sum = 0;
        for (int term = 0; term < DEPTH; term++) {
            sum += value(inputs[at / 8 * (DEPTH + 8) + term]) * value(weights[at % 8 * (DEPTH + 8) + term]);
            if (term % 16 == 15) sum = float(sum);
        }
        sums[at / 8 * COLUMNS + at % 8] = sum;
    }
}

// The last block and the last thread run first.
inline void launch(void (*kernel)(), unsigned blocks, unsigned threads, bool has_barriers) {
    static char stacks[512][1 << 17];
    static void (*running)();
    static unsigned left;
    for (blockIdx.x = blocks; blockIdx.x--;) {
        running = kernel, left = has_barriers ? threads : 0;
        std::vector<bool> has_ended(threads);
        for (threadIdx.x = threads; threadIdx.x--;) {
            if (!has_barriers) {
                kernel();
                continue;
            }
            ucontext_t &own = coroutines[threadIdx.x];
            getcontext(&own);
            own.uc_stack.ss_sp = stacks[threadIdx.x], own.uc_stack.ss_size = sizeof stacks[0], own.uc_link = &scheduler;
            makecontext(&own, [] { running(), left--; }, 0);
        }
        while (left) {
            for (threadIdx.x = threads; threadIdx.x--;) {
                const unsigned before = left;
                if (!has_ended[threadIdx.x]) swapcontext(&scheduler, &coroutines[threadIdx.x]);
                if (left < before) has_ended[threadIdx.x] = true;
            }
        }
    }
}
