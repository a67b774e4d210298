// Moving the bytes of one piece: a fill or copy small enough for 32-bit sizes.
//
// The unit of work is a slot, 16 aligned bytes of the destination. A thread handles UNROLL slots.
// src/cuda/pieces.rs cuts entries into pieces, and mirrors these constants and structs.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

#ifndef BLOCK_SHIFT
#define BLOCK_SHIFT 8
#endif
#ifndef UNROLL
#define UNROLL 4
#endif
#ifndef MINB
#define MINB 5
#endif
#ifndef LD
#define LD ""
#endif
#ifndef ST
#define ST ""
#endif
#define BLOCK (1u << BLOCK_SHIFT)
#define INLINE static __device__ __forceinline__
#define KERNEL extern "C" __global__ void

struct __align__(16) Piece {
    u64 dst;
    u64 src;  // For a fill, the value repeated to eight bytes.
    u32 row, rows;
    u32 dst_pitch;  // 0 for one row.
    u32 src_pitch;  // 0 for a fill.
};

// Addresses arrive as integers, so the compiler cannot tell that they are global.
INLINE uint4 load16(u64 at) {
    uint4 v;
    asm volatile("ld.global" LD ".v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(at) : "memory");
    return v;
}
INLINE u32 load1(u64 at) {
    u32 v;
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(v) : "l"(at) : "memory");
    return v;
}
INLINE void store16(u64 at, uint4 v) {
    asm volatile("st.global" ST ".v4.u32 [%4], {%0,%1,%2,%3};" ::"r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(at) : "memory");
}
INLINE void store4(u64 at, u32 v) { asm volatile("st.global.u32 [%1], %0;" ::"r"(v), "l"(at) : "memory"); }
INLINE void store1(u64 at, u32 v) { asm volatile("st.global.u8 [%1], %0;" ::"r"(v), "l"(at) : "memory"); }

INLINE uint4 pattern(const Piece &p) {
    return make_uint4((u32)p.src, (u32)(p.src >> 32), (u32)p.src, (u32)(p.src >> 32));
}

// The slots that the worst-aligned row touches.
template <class Size> INLINE Size slots_per_row(u64 dst, Size row, u32 pitch) {
    u32 grain = (pitch | 16) & -(pitch | 16);
    return (((u32)dst & (grain - 1)) + 16 - grain + row + 15) / 16;
}

// Every address, row and pitch is a multiple of 16.
template <bool ONE_ROW> INLINE void move_aligned(const Piece &p, u32 first, u32 stride) {
    u32 per_row = p.row / 16, slots = ONE_ROW ? per_row : per_row * p.rows;
    uint4 data[UNROLL];
    u32 rows[UNROLL];
#pragma unroll
    for (u32 u = 0; u < UNROLL; u++) {
        u32 slot = first + u * stride, r = rows[u] = ONE_ROW ? 0 : slot / per_row;
        data[u] = pattern(p);
        if (p.src_pitch && slot < slots) data[u] = load16(p.src + (u64)r * p.src_pitch + (slot - r * per_row) * 16);
    }
#pragma unroll
    for (u32 u = 0; u < UNROLL; u++) {
        u32 slot = first + u * stride, r = rows[u];
        if (slot < slots) store16(p.dst + (u64)r * p.dst_pitch + (slot - r * per_row) * 16, data[u]);
    }
}

// Bytes `skip..skip + 16` of the 32 in `a` and `b`.
INLINE uint4 shifted(uint4 a, uint4 b, u32 skip) {
    if (skip & 8) a = make_uint4(a.z, a.w, b.x, b.y), b.x = b.z, b.y = b.w;
    if (skip & 4) a = make_uint4(a.y, a.z, a.w, b.x), b.x = b.y;
    u32 bits = (skip & 3) * 8;
    return make_uint4(__funnelshift_r(a.x, a.y, bits), __funnelshift_r(a.y, a.z, bits),
                      __funnelshift_r(a.z, a.w, bits), __funnelshift_r(a.w, b.x, bits));
}

// The bytes at `from` whose bits are set in `mask`.
INLINE uint4 load_masked(u64 from, u32 mask) {
    u32 words[4] = {};
#pragma unroll
    for (u32 i = 0; i < 16; i++) words[i / 4] |= (mask >> i & 1 ? load1(from + i) : 0) << i % 4 * 8;
    return make_uint4(words[0], words[1], words[2], words[3]);
}

INLINE void store_masked(u64 to, uint4 data, u32 mask) {
    u32 words[4] = {data.x, data.y, data.z, data.w};
#pragma unroll
    for (u32 w = 0; w < 4; w++) {
        u32 bytes = mask >> 4 * w & 15;
        if (bytes == 15) {
            store4(to + 4 * w, words[w]);
        } else if (bytes) {
#pragma unroll
            for (u32 b = 0; b < 4; b++)
                if (bytes >> b & 1) store1(to + 4 * w + b, words[w] >> 8 * b);
        }
    }
}

// Any alignment. A slot's source is two aligned loads and a shift, except at the two ends of the
// piece, where those would read bytes that may not exist.
INLINE void move_ragged(const Piece &p, u32 first, u32 stride) {
    u32 per_row = slots_per_row(p.dst, p.row, p.dst_pitch), slots = per_row * p.rows;
    u64 src_end = p.src + (u64)(p.rows - 1) * p.src_pitch + p.row;
#pragma unroll 1
    for (u32 pair = 0; pair < UNROLL; pair += 2) {
        u64 to[2], from[2];
        u32 mask[2];
        bool wide[2];
        uint4 low[2], high[2];
#pragma unroll
        for (u32 u = 0; u < 2; u++) {
            u32 slot = first + (pair + u) * stride, r = slot / per_row;
            u64 row_start = p.dst + (u64)r * p.dst_pitch;
            int offset = (int)((slot - r * per_row) * 16 - ((u32)row_start & 15));
            int begin = max(-offset, 0), end = max(min((int)p.row - offset, 16), 0);
            mask[u] = slot < slots ? ((1u << end) - 1) & (~0u << begin) : 0;
            to[u] = row_start + offset;
            from[u] = p.src + (u64)r * p.src_pitch + offset;
            u64 below = from[u] & ~15ull, above = (from[u] + 15) & ~15ull;
            wide[u] = p.src_pitch && mask[u] && below >= p.src && above + 16 <= src_end;
            low[u] = high[u] = pattern(p);
            if (wide[u]) low[u] = load16(below);
            if (wide[u] && above != below) high[u] = load16(above);
        }
#pragma unroll
        for (u32 u = 0; u < 2; u++) {
            if (!mask[u]) continue;
            uint4 data = low[u];
            if (p.src_pitch) data = wide[u] ? shifted(low[u], high[u], (u32)from[u] & 15) : load_masked(from[u], mask[u]);
            if (mask[u] == 0xffff) store16(to[u], data);
            else store_masked(to[u], data, mask[u]);
        }
    }
}

// Handles slots `first`, `first + stride` and so on, UNROLL of them.
INLINE void move(const Piece &p, u32 first, u32 stride) {
    u32 low_bits = (u32)p.dst | p.row | p.dst_pitch | (p.src_pitch ? (u32)p.src | p.src_pitch : 0);
    if (__builtin_expect((low_bits & 15) == 0 && p.rows == 1, 1)) move_aligned<true>(p, first, stride);
    else if ((low_bits & 15) == 0) move_aligned<false>(p, first, stride);
    else move_ragged(p, first, stride);
}
