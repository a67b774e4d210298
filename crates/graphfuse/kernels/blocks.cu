// Copying blocks by pairs of indices, in every layer at once, with the effect of running in order.
//
// Each thread block first works out which pairs are tangled: those that share a block with another
// pair, where one of the two writes it. All come to the same answer, so none waits for another. The
// other pairs are spread over the whole grid. The tangled ones are walked in order, each strip by one
// warp, so that the same thread makes every access to a byte.
// src/blocks/launch.rs mirrors these constants and structs.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

#define BLOCK 256
#define UNROLL 4
#define INLINE_PAIRS 128
#define LOGGED 64
#define SET_WORDS 2048
#define INLINE static __device__ __forceinline__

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

struct Args {
    const Strip *strips;
    Log *log;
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

// A set of block indices, modulo its size. Mistaking one for another only tangles more pairs.
INLINE u32 word(u32 index) { return index / 32 % SET_WORDS; }
INLINE bool has(const u32 *set, u32 index) { return set[word(index)] >> index % 32 & 1; }
INLINE bool insert(u32 *set, u32 index) { return atomicOr(&set[word(index)], 1u << index % 32) >> index % 32 & 1; }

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

INLINE void report(Log *log, u32 index, Pair pair) {
    u64 slot = atomicAdd(&log->skipped, 1);
    if (slot < LOGGED) log->records[slot][0] = index, log->records[slot][1] = pair.src, log->records[slot][2] = pair.dst;
}

// Finds the blocks that one pair writes and another touches, and tells whether there are any.
INLINE bool survey(const Args &args, u32 *written, u32 *contested) {
    for (u32 i = threadIdx.x; i < min((args.blocks + 31) / 32, SET_WORDS); i += BLOCK) written[i] = contested[i] = 0;
    __syncthreads();
    bool any = false;
    for (u32 i = threadIdx.x; i < args.pair_count; i += BLOCK) {
        Pair pair = load_pair(args, i);
        if (runs(pair, args.blocks)) {
            if (insert(written, pair.dst)) any = true, insert(contested, pair.dst);
        } else if (pair.src != pair.dst && blockIdx.x == 0) {
            report(args.log, i, pair);
        }
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < args.pair_count; i += BLOCK) {
        Pair pair = load_pair(args, i);
        if (runs(pair, args.blocks) && has(written, pair.src)) any = true, insert(contested, pair.src);
    }
    return __syncthreads_or(any);
}

extern "C" __global__ void __launch_bounds__(BLOCK, 4) graphfuse_blocks(const Args args) {
    __shared__ u32 written[SET_WORDS], contested[SET_WORDS];
    u32 warp = threadIdx.x / 32 * gridDim.x + blockIdx.x, warps = BLOCK / 32 * gridDim.x;
    u32 index = warp / args.strip_count, at = warp % args.strip_count;
    // The first strip arrives during the survey.
    Strip next = args.strips[at];
    bool any = survey(args, written, contested);
    auto is_tangled = [&](Pair pair) { return has(contested, pair.src) || has(contested, pair.dst); };

    for (u32 own = warp; any && own < args.strip_count; own += warps) {
        Strip strip = args.strips[own];
        for (u32 first = 0; first < args.pair_count; first += 32) {
            u32 i = first + threadIdx.x % 32;
            Pair pair = i < args.pair_count ? load_pair(args, i) : Pair{};
            for (u32 left = __ballot_sync(~0u, runs(pair, args.blocks) && is_tangled(pair)); left; left &= left - 1) {
                u32 lane = __ffs(left) - 1;
                move(strip, __shfl_sync(~0u, (u32)pair.src, lane), __shfl_sync(~0u, (u32)pair.dst, lane));
            }
        }
    }

    u32 index_step = warps / args.strip_count, at_step = warps % args.strip_count;
    while (index < args.pair_count) {
        Strip strip = next;
        Pair pair = load_pair(args, index);
        index += index_step, at += at_step;
        if (at >= args.strip_count) index++, at -= args.strip_count;
        next = args.strips[at];
        if (runs(pair, args.blocks) && !(any && is_tangled(pair))) move(strip, pair.src, pair.dst);
    }
}
