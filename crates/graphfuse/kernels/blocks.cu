// Copying blocks in every layer at once: by pairs, with the effect of running in order, or by a map that
// names a source for each block.
//
// A pair is tangled if it shares a block with another, and one of the two writes it. The others are
// spread over the whole grid. The tangled ones are walked in order, each strip by one warp, so that
// the same thread makes every access to a byte.
//
// Among up to FEW_PAIRS, each thread block finds the tangled ones for itself. All come to the same
// answer, so none waits for another. Among more, two launches find them for a third.
// src/transfer/blocks/launch.rs mirrors these constants and structs.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

#define BLOCK 256
#define UNROLL 4
#define HELD 8
#define INLINE_INDICES 256
#define LOGGED 64
#define FEW_PAIRS 1024
#define MAX_PAIRS (1 << 20)
#define MAX_WRITERS (1 << 24)
#define INLINE static __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK, 4)

// The same few bytes of every block of one layer: what a warp moves in one go.
struct Strip {
    u8 *dst;
    const u8 *src;
    u64 dst_pitch, src_pitch;
    u32 count;  // At most 32 * UNROLL.
    u32 size;   // Of what it counts: 16, 4 or 1 bytes.
};

struct Log {
    u64 skipped;
    long long records[LOGGED][3];
};

// What the launches for many pairs hand on. It may start with any contents.
struct Survey {
    u32 any, unused;
    u32 tangled[MAX_PAIRS / 32];
    u32 writers[1];  // By block, modulo MAX_WRITERS: a pair that writes it, if there is one.
};

struct Args {
    const Strip *strips;
    Log *log;
    Survey *survey;
    const void *indices;  // Null if they are in `inline_indices`.
    u32 strip_count, pair_count, blocks, source_blocks;
    u32 index_size;  // 4 or 8 bytes, or 1 for a mask.
    u32 apart;       // Whether the sources are another cache's.
    u32 shift;       // For a map: see its two kernels.
    u32 unused;
    int inline_indices[INLINE_INDICES];
};

struct Pair {
    long long src, dst;
};

INLINE Pair load_pair(const Args &args, u32 index) {
    if (!args.indices) return {args.inline_indices[2 * index], args.inline_indices[2 * index + 1]};
    if (args.index_size == 8) return ((const Pair *)args.indices)[index];
    const int *narrow = (const int *)args.indices + 2 * index;
    return {narrow[0], narrow[1]};
}

// What a map says of a block.
INLINE Pair load_source(const Args &args, u32 block) {
    long long src;
    if (!args.indices) src = args.inline_indices[block];
    else if (args.index_size == 8) src = ((const long long *)args.indices)[block];
    else if (args.index_size == 4) src = ((const int *)args.indices)[block];
    else src = ((const u8 *)args.indices)[block] ? (long long)min(block, args.source_blocks - 1) : -1;
    return {src, src == -1 ? -1 : (long long)block};
}

INLINE bool pads(const Args &args, Pair pair) { return pair.src == pair.dst && (!args.apart || pair.src == -1); }

INLINE bool runs(const Args &args, Pair pair) {
    return !pads(args, pair) && (u64)pair.src < args.source_blocks && (u64)pair.dst < args.blocks;
}

// A strip of one pair.
struct Move {
    u8 *to;
    const u8 *from;
    u32 count, size;
};

INLINE Move aim(const Strip &strip, u32 src, u32 dst) {
    return {strip.dst + dst * strip.dst_pitch, strip.src + src * strip.src_pitch, strip.count, strip.size};
}

template <class T> INLINE void move_as(const Move &strip) {
    const T *from = (const T *)strip.from + threadIdx.x % 32;
    T *to = (T *)strip.to + threadIdx.x % 32;
    T data[UNROLL];
#pragma unroll
    for (u32 u = 0; u < UNROLL; u++)
        if (threadIdx.x % 32 + 32 * u < strip.count) data[u] = from[32 * u];
#pragma unroll
    for (u32 u = 0; u < UNROLL; u++)
        if (threadIdx.x % 32 + 32 * u < strip.count) to[32 * u] = data[u];
}

INLINE void move(const Move &strip) {
    if (strip.size == 16) move_as<uint4>(strip);
    else if (strip.size == 4) move_as<u32>(strip);
    else move_as<u8>(strip);
}

// Whether the pair runs. If it is out of range and `logs`, the log gets it.
INLINE bool admit(const Args &args, u32 index, Pair pair, bool logs) {
    if (runs(args, pair)) return true;
    if (!pads(args, pair) && logs) {
        u64 slot = atomicAdd(&args.log->skipped, 1);
        long long *record = args.log->records[slot % LOGGED];
        if (slot < LOGGED) record[0] = index, record[1] = pair.src, record[2] = pair.dst;
    }
    return false;
}

// `survey` tells whether any pair is tangled. Then `suspects` may rule out some of the 32 pairs from an
// index, and `is_tangled` has the last word on a pair that runs.
template <class A, class B, class C> INLINE void copy_blocks(const Args &args, A survey, B suspects, C is_tangled) {
    u32 warp = threadIdx.x / 32 * gridDim.x + blockIdx.x, warps = BLOCK / 32 * gridDim.x;
    u32 index = warp / args.strip_count, at = warp % args.strip_count;
    // The first strip arrives during the survey.
    Strip strip = args.strips[at];
    bool any = survey();

    for (u32 own = warp; any && own < args.strip_count; own += warps) {
        strip = args.strips[own];
        for (u32 first = 0; first < args.pair_count; first += 32) {
            if (!suspects(first)) continue;
            u32 i = first + threadIdx.x % 32;
            Pair pair = i < args.pair_count ? load_pair(args, i) : Pair{-1, -1};
            for (u32 left = __ballot_sync(~0u, runs(args, pair) && is_tangled(i, pair)); left; left &= left - 1) {
                u32 lane = __ffs(left) - 1;
                move(aim(strip, __shfl_sync(~0u, (u32)pair.src, lane), __shfl_sync(~0u, (u32)pair.dst, lane)));
            }
        }
    }

    if (any) strip = args.strips[at];
    u32 index_step = warps / args.strip_count, at_step = warps % args.strip_count;
    while (index < args.pair_count) {
        Pair pair = load_pair(args, index);
        Move now = aim(strip, pair.src, pair.dst);
        bool moves = runs(args, pair) && !(any && is_tangled(index, pair));
        index += index_step, at += at_step;
        if (at >= args.strip_count) index++, at -= args.strip_count;
        strip = args.strips[at];
        if (moves) move(now);
    }
}

#define CONTESTED 0x80000000u

// The blocks that pairs write, as a hash table that is at most a quarter full. A slot holds 0, or a
// block's index plus one, with CONTESTED if another pair touches it too.
struct Written {
    u32 *slots, bits;

    // The block's slot, or the empty one that ends the search. With `claims`, that becomes the block's.
    __device__ u32 *find(u32 block, bool claims, u32 &old) const {
        for (u32 at = block * 0x9e3779b1 >> (32 - bits);; at = (at + 1) & ((1u << bits) - 1)) {
            old = claims ? atomicCAS(&slots[at], 0, block + 1) : ((volatile u32 *)slots)[at];
            if (!old || (old & ~CONTESTED) == block + 1) return &slots[at];
        }
    }
    // Whether the block was written already, which makes it contested.
    __device__ bool touch(u32 block, bool writes) const {
        u32 old, *slot = find(block, writes, old);
        if (old) atomicOr(slot, CONTESTED);
        return old;
    }
    __device__ bool is_contested(u32 block) const {
        u32 old;
        find(block, false, old);
        return old & CONTESTED;
    }
};

KERNEL graphfuse_blocks(const Args args) {
    __shared__ u32 slots[4 * FEW_PAIRS];
    const Written written = {slots, 32u - __clz(min(8 * args.pair_count, 4 * FEW_PAIRS) - 1)};
    auto survey = [&] {
        for (u32 i = threadIdx.x; i < 1u << written.bits; i += BLOCK) slots[i] = 0;
        __syncthreads();
        bool any = false;
        for (u32 i = threadIdx.x; i < args.pair_count; i += BLOCK) {
            Pair pair = load_pair(args, i);
            if (admit(args, i, pair, blockIdx.x == 0)) any |= written.touch(pair.dst, true);
        }
        __syncthreads();
        for (u32 i = threadIdx.x; !args.apart && i < args.pair_count; i += BLOCK) {
            Pair pair = load_pair(args, i);
            if (runs(args, pair)) any |= written.touch(pair.src, false);
        }
        return __syncthreads_or(any);
    };
    auto is_tangled = [&](u32, Pair pair) {
        return (!args.apart && written.is_contested(pair.src)) || written.is_contested(pair.dst);
    };
    copy_blocks(args, survey, [](u32) { return true; }, is_tangled);
}

// The first of three launches, with a thread for each pair.
KERNEL graphfuse_blocks_claim(const Args args) {
    u32 i = blockIdx.x * BLOCK + threadIdx.x;
    if (i >= args.pair_count) return;
    if (i == 0) args.survey->any = 0;
    if (i % 32 == 0) args.survey->tangled[i / 32] = 0;
    Pair pair = load_pair(args, i);
    if (admit(args, i, pair, true)) args.survey->writers[(u32)pair.dst % MAX_WRITERS] = i;
}

// The second. A writer that is left over from another launch does not name the block in turn.
KERNEL graphfuse_blocks_mark(const Args args) {
    u32 i = blockIdx.x * BLOCK + threadIdx.x;
    Pair pair = i < args.pair_count ? load_pair(args, i) : Pair{-1, -1};
    if (!runs(args, pair)) return;
    for (u32 side = 0; side < (args.apart ? 1 : 2); side++) {
        u32 block = (u32)(side ? pair.src : pair.dst) % MAX_WRITERS, other = args.survey->writers[block];
        if (other == i || other >= args.pair_count) continue;
        Pair theirs = load_pair(args, other);
        if (!runs(args, theirs) || (u32)theirs.dst % MAX_WRITERS != block) continue;
        atomicOr(&args.survey->tangled[i / 32], 1u << i % 32);
        atomicOr(&args.survey->tangled[other / 32], 1u << other % 32);
        args.survey->any = 1;
    }
}

KERNEL graphfuse_blocks_surveyed(const Args args) {
    auto suspects = [&](u32 i) { return args.survey->tangled[i / 32]; };
    copy_blocks(args, [&] { return args.survey->any; }, suspects, [&](u32 i, Pair) { return suspects(i) >> i % 32 & 1; });
}

// One strip of the listed blocks. The lanes run on from one block into the next, so short blocks fill a warp.
template <class T> INLINE void move_listed(const Strip &strip, const uint2 *list, u32 listed) {
    for (u32 first = threadIdx.x % 32; first < listed * strip.count; first += 32 * UNROLL) {
        T data[UNROLL], *to[UNROLL] = {};
#pragma unroll
        for (u32 u = 0; u < UNROLL; u++) {
            u32 which = (first + 32 * u) / strip.count, column = first + 32 * u - which * strip.count;
            if (which >= listed) continue;
            uint2 pair = list[which];
            data[u] = ((const T *)(strip.src + pair.x * strip.src_pitch))[column];
            to[u] = (T *)(strip.dst + pair.y * strip.dst_pitch) + column;
        }
#pragma unroll
        for (u32 u = 0; u < UNROLL; u++)
            if (to[u]) *to[u] = data[u];
    }
}

// A map whose sources are another cache's. A warp takes one strip of a group of 1 << shift blocks, up to 32.
KERNEL graphfuse_blocks_map(const Args args) {
    __shared__ uint2 lists[BLOCK / 32][32];
    uint2 *list = lists[threadIdx.x / 32];
    u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32 * gridDim.x + blockIdx.x, warps = BLOCK / 32 * gridDim.x;
    u32 group = warp / args.strip_count, at = warp % args.strip_count;
    while (group <= (args.blocks - 1) >> args.shift) {
        Strip strip = args.strips[at];
        u32 block = (group << args.shift) + lane;
        Pair pair = !(lane >> args.shift) && block < args.blocks ? load_source(args, block) : Pair{-1, -1};
        bool moves = admit(args, block, pair, at == 0);
        u32 moving = __ballot_sync(~0u, moves);
        if (moves) list[__popc(moving & ((1u << lane) - 1))] = make_uint2((u32)pair.src, block);
        __syncwarp();
        if (strip.size == 16) move_listed<uint4>(strip, list, __popc(moving));
        else if (strip.size == 4) move_listed<u32>(strip, list, __popc(moving));
        else move_listed<u8>(strip, list, __popc(moving));
        __syncwarp();
        group += warps / args.strip_count, at += warps % args.strip_count;
        if (at >= args.strip_count) group++, at -= args.strip_count;
    }
}

#define STAYS (~0u)

// 1 << shift columns of a strip, from `first` on. All are loaded, in every block, before any is stored.
template <class T> INLINE void reorder_as(const Args &args, const Strip &strip, u32 first, const u32 (&sources)[HELD]) {
    u32 column = first + (threadIdx.x & ((1u << args.shift) - 1));
    T data[HELD];
#pragma unroll
    for (u32 k = 0; k < HELD; k++)
        if (sources[k] != STAYS && column < strip.count) data[k] = ((const T *)(strip.dst + sources[k] * strip.dst_pitch))[column];
    __syncthreads();
#pragma unroll
    for (u32 k = 0; k < HELD; k++) {
        u32 block = (threadIdx.x + k * blockDim.x) >> args.shift;
        if (sources[k] != STAYS && column < strip.count) ((T *)(strip.dst + block * strip.dst_pitch))[column] = data[k];
    }
}

// A map within one cache. A thread block holds some columns of every block in its registers, so it has
// at least (blocks << shift) / HELD threads, and a multiple of 1 << shift.
extern "C" __global__ void __launch_bounds__(1024, 1) graphfuse_blocks_reorder(const Args args) {
    u64 column = (u64)blockIdx.x << args.shift;
    Strip strip = args.strips[column / (32 * UNROLL)];
    for (u32 block = threadIdx.x; blockIdx.x == 0 && block < args.blocks; block += blockDim.x)
        admit(args, block, load_source(args, block), true);
    u32 sources[HELD];
#pragma unroll
    for (u32 k = 0; k < HELD; k++) {
        u32 block = (threadIdx.x + k * blockDim.x) >> args.shift;
        Pair pair = block < args.blocks ? load_source(args, block) : Pair{-1, -1};
        sources[k] = runs(args, pair) ? (u32)pair.src : STAYS;
    }
    if (strip.size == 16) reorder_as<uint4>(args, strip, column % (32 * UNROLL), sources);
    else if (strip.size == 4) reorder_as<u32>(args, strip, column % (32 * UNROLL), sources);
    else reorder_as<u8>(args, strip, column % (32 * UNROLL), sources);
}
