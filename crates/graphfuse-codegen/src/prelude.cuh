// What every generated kernel starts with. The tests compile it for the host too, and then supply the GPU's part.

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef short i16;
typedef unsigned u32;
typedef int i32;
typedef unsigned long long u64;
typedef long long i64;
typedef float f32;
typedef double f64;

#define INLINE static __device__ __forceinline__

#ifdef __CUDACC__
#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

// A GPU divides by zero without a trap. The compiler must neither rule that out nor narrow the division.
INLINE i32 hidden(i32 a) { asm("mov.b32 %0, %0;" : "+r"(a)); return a; }
INLINE i64 hidden(i64 a) { asm("mov.b64 %0, %0;" : "+l"(a)); return a; }
#define QUOTIENT(a, b) hidden(a) / hidden(b)
#define REMAINDER(a, b) hidden(a) % hidden(b)

extern __shared__ __align__(16) u8 room[];

INLINE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

static __device__ __noinline__ void fail_an_assertion() { assert(!"an index or a probability is out of range"); }

#if __CUDA_ARCH__ >= 800
// The second level of cache is coherent, so this is right even while an earlier kernel writes there.
INLINE void prefetch_line(const void *from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }
INLINE void start_copy(void *to, const void *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((u32)__cvta_generic_to_shared(to)), "l"(from) : "memory");
}
INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// One warp multiplies the inputs by eight columns of weights. `sums` has 16 rows, which are COLUMNS apart.
template <bool IS_BFLOAT, int INPUTS, int COLUMNS, int DEPTH>
INLINE void multiply_in_warp(const u16 *inputs, const u16 *weights, f32 *sums) {
    const u32 lane = threadIdx.x % 32;
    const u32 left = __cvta_generic_to_shared(inputs + lane % 16 % INPUTS * (DEPTH + 8) + lane / 16 * 8);
    const u32 right = __cvta_generic_to_shared(weights + lane % 8 * (DEPTH + 8) + lane / 8 % 2 * 8);
    f32 c[4] = {};
#pragma unroll 18
    for (u32 at = 0; at < 2 * DEPTH; at += 32) {
        u32 a[4], b[2];
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(left + at) : "memory");
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(b[0]), "=r"(b[1]) : "r"(right + at) : "memory");
#define MULTIPLY(T)                                                                                                       \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." T "." T ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
        if (IS_BFLOAT) MULTIPLY("bf16"); else MULTIPLY("f16");
    }
    for (int at = 0; at < 4; at++) sums[(lane / 4 + at / 2 * 8) * COLUMNS + lane % 4 * 2 + at % 2] = c[at];
}
#define HAS_TILES
#endif

// The compiler would do these on a float's bits if it had just been an integer, and a NaN would come out otherwise.
INLINE f32 op_neg(f32 a) { asm("neg.f32 %0, %0;" : "+f"(a)); return a; }
INLINE f32 op_abs(f32 a) { asm("abs.f32 %0, %0;" : "+f"(a)); return a; }
INLINE f64 op_neg(f64 a) { asm("neg.f64 %0, %0;" : "+d"(a)); return a; }
INLINE f64 op_abs(f64 a) { asm("abs.f64 %0, %0;" : "+d"(a)); return a; }
INLINE f32 fence(f32 a, u32 zero) { asm("or.b32 %0, %0, %1;" : "+f"(a) : "r"(zero)); return a; }
INLINE f64 fence(f64 a, u32 zero) { asm("or.b64 %0, %0, %1;" : "+d"(a) : "l"((u64)zero << 32)); return a; }
INLINE f32 from_float16(u16 a) { f32 b; asm("cvt.f32.f16 %0, %1;" : "=f"(b) : "h"(a)); return b; }
INLINE u16 to_float16(f32 a) { u16 b; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(b) : "f"(a)); return b; }
#endif

INLINE f32 from_bfloat16(u16 a) { return __uint_as_float((u32)a << 16); }
INLINE u16 to_bfloat16(f32 a) {
#if __CUDA_ARCH__ >= 800
    // The instruction for a pair is several times as fast as that for one.
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(pair) : "f"(a));
    return pair >> 16;
#else
    u32 bits = __float_as_uint(a);
    return a != a ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
INLINE i32 to_i32(f32 a) { return __float2int_rz(a); }
INLINE i32 to_i32(f64 a) { return __double2int_rz(a); }
INLINE i64 to_i64(f32 a) { return __float2ll_rz(a); }
INLINE i64 to_i64(f64 a) { return __double2ll_rz(a); }

template <class T> INLINE T from_bits(u64 bits) { return (T)bits; }
template <> __device__ __forceinline__ f32 from_bits<f32>(u64 bits) { return __uint_as_float((u32)bits); }
template <> __device__ __forceinline__ f64 from_bits<f64>(u64 bits) { return __longlong_as_double(bits); }

// `zero` is an argument of the kernel, so the compiler does not know that this changes nothing. Two must not cancel.
template <class T> INLINE T fence(T a, u32 zero) { return a | (T)zero; }

// Inlined, a function of doubles could keep another of the NaNs that arise in it, by the code around it.
template <f64 (*F)(f64)> static __device__ __noinline__ f64 called(f64 a) { return F(a); }
template <f64 (*F)(f64, f64)> static __device__ __noinline__ f64 called(f64 a, f64 b) { return F(a, b); }

// The compiler contracts none of these into a multiply-add.
INLINE f32 op_add(f32 a, f32 b) { return __fadd_rn(a, b); }
INLINE f32 op_sub(f32 a, f32 b) { return __fsub_rn(a, b); }
INLINE f32 op_mul(f32 a, f32 b) { return __fmul_rn(a, b); }
INLINE f32 op_div(f32 a, f32 b) { return __fdiv_rn(a, b); }
INLINE f32 op_rem(f32 a, f32 b) { return fmodf(a, b); }
INLINE f32 op_fma(f32 a, f32 b, f32 c) { return __fmaf_rn(a, b, c); }
INLINE f32 op_min(f32 a, f32 b) { return fminf(a, b); }
INLINE f32 op_max(f32 a, f32 b) { return fmaxf(a, b); }
INLINE bool op_signbit(f32 a) { return __float_as_uint(a) >> 31; }
INLINE f64 unless_both_nan(f64 a, f64 b, f64 instead) { return a != a && b != b ? instead : a; }
INLINE f64 op_add(f64 a, f64 b) { return __dadd_rn(a, b); }
INLINE f64 op_sub(f64 a, f64 b) { return __dsub_rn(a, b); }
INLINE f64 op_mul(f64 a, f64 b) { return __dmul_rn(a, b); }
INLINE f64 op_div(f64 a, f64 b) { return __ddiv_rn(a, b); }
INLINE f64 op_rem(f64 a, f64 b) { return called<fmod>(a, b); }
INLINE f64 op_fma(f64 a, f64 b, f64 c) { return __fma_rn(a, b, c); }
INLINE f64 op_min(f64 a, f64 b) { return fmin(a, b); }
INLINE f64 op_max(f64 a, f64 b) { return fmax(a, b); }
INLINE bool op_signbit(f64 a) { return __double_as_longlong(a) < 0; }

// Integers wrap.
#define INTEGER(T, U)                                                                         \
    INLINE T op_add(T a, T b) { return (U)a + (U)b; }                                         \
    INLINE T op_sub(T a, T b) { return (U)a - (U)b; }                                         \
    INLINE T op_mul(T a, T b) { return (U)a * (U)b; }                                         \
    INLINE T op_neg(T a) { return 0 - (U)a; }                                                 \
    INLINE T op_div(T a, T b) { return QUOTIENT(a, b); }                                      \
    INLINE T op_rem(T a, T b) { return REMAINDER(a, b); }                                     \
    INLINE T op_abs(T a) { return a < 0 ? op_neg(a) : a; }                                    \
    INLINE T op_min(T a, T b) { return a < b ? a : b; }                                       \
    INLINE T op_max(T a, T b) { return a < b ? b : a; }                                       \
    INLINE T op_and(T a, T b) { return a & b; }                                               \
    INLINE T op_or(T a, T b) { return a | b; }                                                \
    INLINE T op_xor(T a, T b) { return a ^ b; }                                               \
    INLINE T op_shl(T a, T b) { return (u64)(i64)a << (b & 63); }                             \
    INLINE T op_shr(T a, T b) { return (i64)a >> (b & 63); }                                  \
    INLINE bool op_signbit(T a) { return a < 0; }                                             \
    INLINE T op_power(T a, T b) {                                                             \
        if (b < 0) return a == 1 || (a == -1 && !(b & 1)) ? 1 : a == -1 ? -1 : 0;             \
        T product = 1;                                                                        \
        for (; b; b >>= 1, a = op_mul(a, a)) product = b & 1 ? op_mul(product, a) : product;  \
        return product;                                                                       \
    }                                                                                         \
    INLINE U clamped(U a, U last) { return op_min(op_max((T)a, (T)0), (T)last); }
INTEGER(i32, u32)
INTEGER(i64, u64)

template <class T> INLINE bool op_eq(T a, T b) { return a == b; }
template <class T> INLINE bool op_ne(T a, T b) { return a != b; }
template <class T> INLINE bool op_lt(T a, T b) { return a < b; }
template <class T> INLINE bool op_le(T a, T b) { return a <= b; }

template <class T, int N> struct alignas(sizeof(T) * N) Vector { T at[N]; };
template <int N> struct Words { u64 at[N]; };

template <class T> INLINE T op_checked(T a, T count) {
    if (a >= 0 && a < count) return a;
    fail_an_assertion();
    return 0;
}

INLINE f32 op_tf32(f32 a) { return __uint_as_float(__float_as_uint(a) + (fabsf(a) <= 3.4028235e38f ? 0x1000 : 0)); }

INLINE Vector<u64, 2> philox(u64 key, u64 upper, u64 lower) {
    u32 a = lower, b = lower >> 32, c = upper, d = upper >> 32, low = key, high = key >> 32;
#pragma unroll
    for (int round = 0; round < 10; round++, low += 0x9e3779b9, high += 0xbb67ae85) {
        const u64 first = (u64)a * 0xd2511f53u, second = (u64)c * 0xcd9e8d57u;
        a = (u32)(second >> 32) ^ b ^ low, b = second, c = (u32)(first >> 32) ^ d ^ high, d = first;
    }
    return {{(u64)b << 32 | a, (u64)d << 32 | c}};
}
INLINE i64 op_philox_low(i64 key, i64 upper, i64 lower) { return philox(key, upper, lower).at[0]; }
INLINE i64 op_philox_high(i64 key, i64 upper, i64 lower) { return philox(key, upper, lower).at[1]; }

#ifdef HAS_TILES
// Shared memory has the inputs, the weights and the sums. With their padding, eight rows lie in different banks.
template <bool IS_BFLOAT, int INPUTS, int COLUMNS, int DEPTH> struct Tile {
    static const u32 THREADS = 256, PITCH = DEPTH + 8;
    INLINE u16 *weights() { return (u16 *)room + INPUTS * PITCH; }

    INLINE void prefetch(const u16 *from, u64 pitch) {
        const u32 LINES = (DEPTH + 63) / 64;
        for (u32 at = threadIdx.x; at < COLUMNS * LINES; at += THREADS) prefetch_line(from + at / LINES * pitch + at % LINES * 64);
    }

    INLINE void fetch(const u16 *from, u64 pitch) {
        const u32 RUNS = DEPTH / 8, EACH = THREADS / COLUMNS, column = threadIdx.x / EACH;
#pragma unroll 8
        for (u32 at = threadIdx.x % EACH; at < RUNS; at += EACH) start_copy(weights() + column * PITCH + at * 8, from + column * pitch + at * 8);
    }

    // Every thread of the block must call it.
    INLINE f32 multiply() {
        f32 *const sums = (f32 *)(weights() + COLUMNS * PITCH);
        const u32 column = threadIdx.x / 32 * 8;
        finish_copies();
        __syncthreads();
        if (column < COLUMNS) multiply_in_warp<IS_BFLOAT, INPUTS, COLUMNS, DEPTH>((u16 *)room, weights() + column * PITCH, sums + column);
        __syncthreads();
        return sums[threadIdx.x % (INPUTS * COLUMNS)];
    }
};
#endif
