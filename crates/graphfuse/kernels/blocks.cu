// Copying blocks by pairs of indices, in every layer at once, with the effect of running in order.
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
#define INLINE_PAIRS 128
#define LOGGED 64
#define FEW_PAIRS 1024
#define MAX_PAIRS (1 << 20)
#define MAX_WRITERS (1 << 24)
#define INLINE static __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK, 4)

// The same few bytes of every block of one layer: what a warp moves in one go.
struct Strip {
    u8 *start;
    u64 pitch;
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
    const void *pairs;  // Null if they are in `inline_pairs`.
    u32 strip_count, pair_count, blocks;
    u32 wide;  // Whether an index has 64 bits.
    int inline_pairs[INLINE_PAIRS][2];
};

struct Pair {
    long long src, dst;
};

INLINE Pair load_pair(const Args &args, u32 index) {
    if (!args.pairs) return {args.inline_pairs[index][0], args.inline_pairs[index][1]};
    if (args.wide) return ((const Pair *)args.pairs)[index];
    const int *narrow = (const int *)args.pairs + 2 * index;
    return {narrow[0], narrow[1]};
}

INLINE bool runs(Pair pair, u32 blocks) {
    return pair.src != pair.dst && (u64)pair.src < blocks && (u64)pair.dst < blocks;
}

template <class T> INLINE void move_as(const Strip &strip, u32 src, u32 dst) {
    const T *from = (const T *)(strip.start + src * strip.pitch) + threadIdx.x % 32;
    T *to = (T *)(strip.start + dst * strip.pitch) + threadIdx.x % 32;
    T data[UNROLL];
#pragma unroll
    for (u32 u = 0; u < UNROLL; u++)
        if (threadIdx.x % 32 + 32 * u < strip.count) data[u] = from[32 * u];
#pragma unroll
    for (u32 u = 0; u < UNROLL; u++)
        if (threadIdx.x % 32 + 32 * u < strip.count) to[32 * u] = data[u];
}

INLINE void move(const Strip &strip, u32 src, u32 dst) {
    if (strip.size == 16) move_as<uint4>(strip, src, dst);
    else if (strip.size == 4) move_as<u32>(strip, src, dst);
    else move_as<u8>(strip, src, dst);
}

// Whether the pair runs. If it is out of range and `logs`, the log gets it.
INLINE bool admit(const Args &args, u32 index, Pair pair, bool logs) {
    if (runs(pair, args.blocks)) return true;
    if (pair.src != pair.dst && logs) {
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
    Strip next = args.strips[at];
    bool any = survey();

    for (u32 own = warp; any && own < args.strip_count; own += warps) {
        Strip strip = args.strips[own];
        for (u32 first = 0; first < args.pair_count; first += 32) {
            if (!suspects(first)) continue;
            u32 i = first + threadIdx.x % 32;
            Pair pair = i < args.pair_count ? load_pair(args, i) : Pair{};
            for (u32 left = __ballot_sync(~0u, runs(pair, args.blocks) && is_tangled(i, pair)); left; left &= left - 1) {
                u32 lane = __ffs(left) - 1;
                move(strip, __shfl_sync(~0u, (u32)pair.src, lane), __shfl_sync(~0u, (u32)pair.dst, lane));
            }
        }
    }

    u32 index_step = warps / args.strip_count, at_step = warps % args.strip_count;
    while (index < args.pair_count) {
        Strip strip = next;
        Pair pair = load_pair(args, index);
        bool moves = runs(pair, args.blocks) && !(any && is_tangled(index, pair));
        index += index_step, at += at_step;
        if (at >= args.strip_count) index++, at -= args.strip_count;
        next = args.strips[at];
        if (moves) move(strip, pair.src, pair.dst);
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
        for (u32 i = threadIdx.x; i < args.pair_count; i += BLOCK) {
            Pair pair = load_pair(args, i);
            if (runs(pair, args.blocks)) any |= written.touch(pair.src, false);
        }
        return __syncthreads_or(any);
    };
    auto is_tangled = [&](u32, Pair pair) { return written.is_contested(pair.src) || written.is_contested(pair.dst); };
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
    Pair pair = i < args.pair_count ? load_pair(args, i) : Pair{};
    if (!runs(pair, args.blocks)) return;
    for (u32 side = 0; side < 2; side++) {
        u32 block = (u32)(side ? pair.src : pair.dst) % MAX_WRITERS, other = args.survey->writers[block];
        if (other == i || other >= args.pair_count) continue;
        Pair theirs = load_pair(args, other);
        if (!runs(theirs, args.blocks) || (u32)theirs.dst % MAX_WRITERS != block) continue;
        atomicOr(&args.survey->tangled[i / 32], 1u << i % 32);
        atomicOr(&args.survey->tangled[other / 32], 1u << other % 32);
        args.survey->any = 1;
    }
}

KERNEL graphfuse_blocks_surveyed(const Args args) {
    auto suspects = [&](u32 i) { return args.survey->tangled[i / 32]; };
    copy_blocks(args, [&] { return args.survey->any; }, suspects, [&](u32 i, Pair) { return suspects(i) >> i % 32 & 1; });
}
