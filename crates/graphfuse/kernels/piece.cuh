// Moving the bytes of one piece: a fill or copy small enough for 32-bit sizes.
//
// The unit of work is a slot, 16 aligned bytes of the destination. A thread handles UNROLL slots.
// src/transfer/gpu/pieces.rs cuts entries into pieces. Whoever includes this defines BLOCK_SHIFT and UNROLL.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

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
    asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(at) : "memory");
    return v;
}
INLINE u32 load1(u64 at) {
    u32 v;
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(v) : "l"(at) : "memory");
    return v;
}
INLINE void store16(u64 at, uint4 v) {
    asm volatile("st.global.v4.u32 [%4], {%0,%1,%2,%3};" ::"r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(at) : "memory");
}
INLINE void stream16(u64 at, uint4 v) {
    asm volatile("st.global.cs.v4.u32 [%4], {%0,%1,%2,%3};" ::"r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(at) : "memory");
}
// Memory is written in 32-byte sectors. For part of one, the card reads the rest back as it evicts
// it, which is twice as slow as asking for it now.
INLINE void prefetch_sector(u64 at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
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

// The row and column of a thread's slots in turn. At most two divisions serve them all.
template <bool ONE_ROW> struct Walk {
    u32 per_row, r, c, r_step, c_step;

    __device__ Walk(u32 per_row, u32 first, u32 stride) : per_row(per_row) {
        if (ONE_ROW) r = r_step = 0;
        else if (per_row & (per_row - 1)) r = first / per_row, r_step = stride / per_row;
        else r = first >> (31 - __clz(per_row)), r_step = stride >> (31 - __clz(per_row));
        c = first - r * per_row, c_step = stride - r_step * per_row;
    }
    __device__ void next() {
        r += r_step, c += c_step;
        if (!ONE_ROW && c >= per_row) r++, c -= per_row;
    }
    __device__ bool within(u32 rows) const { return ONE_ROW ? c < per_row : r < rows; }
    __device__ u64 at(u64 start, u32 pitch) const { return start + (u64)r * pitch + c * 16; }
};

// Every address, row and pitch is a multiple of 16.
template <bool ONE_ROW> INLINE void move_aligned(const Piece &p, u32 first, u32 stride, bool streaming) {
    const Walk<ONE_ROW> start(p.row / 16, first, stride);
    auto each_slot = [&](auto visit) {
        Walk<ONE_ROW> walk = start;
#pragma unroll
        for (u32 u = 0; u < UNROLL; u++, walk.next())
            if (walk.within(p.rows)) visit(u, walk, walk.at(p.dst, p.dst_pitch));
    };
    if (__builtin_expect(((u32)p.dst | p.row | p.dst_pitch) & 16, 0)) {
        each_slot([&](u32, auto walk, u64 to) {
            if (walk.c == (to & 16 ? 0 : walk.per_row - 1)) prefetch_sector(to);
        });
    }
    if (p.src_pitch) {
        uint4 data[UNROLL];
        each_slot([&](u32 u, auto walk, u64) { data[u] = load16(walk.at(p.src, p.src_pitch)); });
        each_slot([&](u32 u, auto, u64 to) { store16(to, data[u]); });
    } else if (ONE_ROW && streaming) {
        each_slot([&](u32, auto, u64 to) { stream16(to, pattern(p)); });
    } else {
        each_slot([&](u32, auto, u64 to) { store16(to, pattern(p)); });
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

// Any alignment. A slot's source is up to two aligned loads and a shift, but single bytes at the two
// ends of the piece. Each load holds a byte of its row, so the gaps between rows need not be mapped.
INLINE void move_ragged(const Piece &p, u32 first, u32 stride) {
    Walk<false> walk(slots_per_row(p.dst, p.row, p.dst_pitch), first, stride);
    u64 src_end = p.src + (u64)(p.rows - 1) * p.src_pitch + p.row;
#pragma unroll 1
    for (u32 pair = 0; pair < UNROLL && walk.within(p.rows); pair += 2) {
        u64 to[2], from[2];
        u32 mask[2];
        bool wide[2];
        uint4 low[2], high[2];
#pragma unroll
        for (u32 u = 0; u < 2; u++, walk.next()) {
            u64 row_start = p.dst + (u64)walk.r * p.dst_pitch;
            int offset = (int)(walk.c * 16 - ((u32)row_start & 15));
            int begin = max(-offset, 0), end = max(min((int)p.row - offset, 16), 0);
            mask[u] = walk.within(p.rows) ? ((1u << end) - 1) & (~0u << begin) : 0;
            to[u] = row_start + offset;
            from[u] = p.src + (u64)walk.r * p.src_pitch + offset;
            int sector = offset - (int)(to[u] & 16);
            if (mask[u] && (sector < 0 || sector + 32 > (int)p.row)) prefetch_sector(to[u] + begin);
            u64 below = from[u] & ~15ull, above = (from[u] + 15) & ~15ull;
            wide[u] = p.src_pitch && mask[u] && below >= p.src && above + 16 <= src_end;
            low[u] = high[u] = pattern(p);
            int skip = (u32)from[u] & 15;
            if (wide[u] && skip + begin < 16) low[u] = load16(below);
            if (wide[u] && skip + end > 16) high[u] = load16(above);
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

// One of the four words of a slot, loaded a byte at a time. It is short, and waits for memory only once.
INLINE void move_word(const Piece &p, u32 slot, u32 word) {
    u32 per_row = slots_per_row(p.dst, p.row, p.dst_pitch), r = slot < per_row ? 0 : slot / per_row;
    if (r >= p.rows) return;
    u64 dst = p.dst + (u64)r * p.dst_pitch, src = p.src + (u64)r * p.src_pitch;
    u32 offset = (slot - r * per_row) * 16 + word * 4 - ((u32)dst & 15), data[4];
#pragma unroll
    for (u32 k = 0; k < 4; k++)
        data[k] = p.src_pitch && offset + k < p.row ? load1(src + (offset + k)) : (u8)(p.src >> ((word & 1) * 32 + k * 8));
    if (offset < p.row && offset + 3 < p.row) return store4(dst + offset, data[0] | data[1] << 8 | data[2] << 16 | data[3] << 24);
#pragma unroll
    for (u32 k = 0; k < 4; k++)
        if (offset + k < p.row) store1(dst + (offset + k), data[k]);
}

// The pieces that a kernel can meet: aligned single rows, any aligned ones, or any at all.
// BYTES also takes any, with one slot for every four threads.
enum Shapes { LINES, TILES, RAGGED, BYTES };

// Handles slots `first`, `first + stride` and so on, UNROLL of them. A `streaming` fill is too large
// for the cache, and leaves it to the table.
template <Shapes SHAPES = RAGGED> INLINE void move(const Piece &p, u32 first, u32 stride, bool streaming = false) {
    u32 low_bits = (u32)p.dst | p.row | p.dst_pitch | (p.src_pitch ? (u32)p.src | p.src_pitch : 0);
    if (SHAPES == BYTES) move_word(p, first, threadIdx.x % 4);
    else if (SHAPES == RAGGED && (low_bits & 15)) move_ragged(p, first, stride);
    else if (SHAPES == LINES || p.rows == 1) move_aligned<true>(p, first, stride, streaming);
    else move_aligned<false>(p, first, stride, streaming);
}
