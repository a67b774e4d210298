// A search tree over the sides of CHUNK entries, which one block builds in its shared memory.
// table.cu includes this after `Side` and `may_meet`.

#define CHUNK 1024
#define OWN (CHUNK / BLOCK)
#define PARENTS (CHUNK / 3)
#define FIRST_TWIG (PARENTS - BLOCK)  // The first node whose children are leaves. Each thread has one.
#define ABSENT 0xffff

// Rows that hold one side, or all the sides below a node. An absent side has no row.
struct Hull {
    Side side;
    u64 row;
};

// The leaves ascend by start. Node n has the four children from 4n + 1. Their fields are listed by
// child and then by parent, so that threads at different nodes use different banks.
struct Tree {
    u64 start[4][PARENTS], end[4][PARENTS], pitch[4][PARENTS], row[4][PARENTS];
    unsigned short earliest[4][PARENTS];  // The first entry below.

    __device__ Hull get(u32 parent, u32 child) const {
        return {{start[child][parent], end[child][parent], pitch[child][parent]}, row[child][parent]};
    }
    __device__ void set(u32 parent, u32 child, const Hull &hull, u32 first) {
        start[child][parent] = hull.side.start, end[child][parent] = hull.side.end;
        pitch[child][parent] = hull.side.pitch, row[child][parent] = hull.row, earliest[child][parent] = first;
    }
};

// `b` starts no lower than `a`.
INLINE Hull join(const Hull &a, const Hull &b) {
    u64 end = max(a.side.end, b.side.end), pitch = common_pitch(a.side, b.side);
    u64 column = pitch ? (b.side.start - a.side.start) % pitch : 0;
    if (a.row >= pitch || b.row >= pitch - column) return {{a.side.start, end, 0}, end - a.side.start};
    return {{a.side.start, end, pitch}, max(a.row, column + b.row)};
}

// A bitonic sort, in which key `k` of a thread has the place `OWN * threadIdx.x + k`.
INLINE void sort(u64 (&keys)[OWN], u64 *shared) {
#pragma unroll 1
    for (u32 run = 2; run <= CHUNK; run *= 2) {
        auto keep = [&](u32 k, u32 apart, u64 own, u64 other) {
            u32 place = OWN * threadIdx.x + k;
            return (!(place & run) == !(place & apart)) == (own < other) ? own : other;
        };
#pragma unroll 1
        for (u32 apart = run / 2; apart >= OWN; apart /= 2) {
            u32 threads = apart / OWN;
            if (threads < 32) {
#pragma unroll
                for (u32 k = 0; k < OWN; k++) keys[k] = keep(k, apart, keys[k], __shfl_xor_sync(ALL, keys[k], threads));
                continue;
            }
#pragma unroll
            for (u32 k = 0; k < OWN; k++) shared[k * BLOCK + threadIdx.x] = keys[k];
            __syncthreads();
#pragma unroll
            for (u32 k = 0; k < OWN; k++) keys[k] = keep(k, apart, keys[k], shared[k * BLOCK + (threadIdx.x ^ threads)]);
            __syncthreads();
        }
#pragma unroll
        for (u32 apart = OWN / 2; apart; apart /= 2) {
#pragma unroll
            for (u32 k = 0; k < OWN; k++) {
                if (k & apart || apart >= run) continue;
                u64 low = keys[k], high = keys[k + apart];
                keys[k] = keep(k, apart, low, high), keys[k + apart] = keep(k + apart, apart, high, low);
            }
        }
    }
}

// `side_of` gives that of each entry of the chunk.
template <class F> INLINE void build(Tree &tree, F side_of) {
    // A key is a start, and the entry in its low bits. No memory lies where the start would not fit.
    const u64 LAST = ~0ull / CHUNK;
    u64 keys[OWN];
#pragma unroll
    for (u32 k = 0; k < OWN; k++) {
        u32 entry = k * BLOCK + threadIdx.x;
        keys[k] = min(side_of(entry).side.start, LAST) * CHUNK + entry;
    }
    sort(keys, &tree.start[0][0]);
#pragma unroll
    for (u32 k = 0; k < OWN; k++)
        tree.set(FIRST_TWIG + threadIdx.x, k, side_of(keys[k] % CHUNK), keys[k] / CHUNK == LAST ? ABSENT : keys[k] % CHUNK);
#pragma unroll 1
    for (u32 width = BLOCK; width > 1; width /= 4) {
        if (threadIdx.x < width) {
            u32 node = width / 3 + threadIdx.x, earliest = tree.earliest[0][node];
            Hull hull = tree.get(node, 0);
#pragma unroll 1
            for (u32 child = 1; child < 4 && tree.earliest[child][node] != ABSENT; child++)
                hull = join(hull, tree.get(node, child)), earliest = min(earliest, (u32)tree.earliest[child][node]);
            tree.set((node - 1) / 4, (node - 1) % 4, hull, earliest);
        }
        __syncthreads();
    }
}

// Whether the side may meet that of one of the first `earlier` entries.
INLINE bool meets(const Tree &tree, u32 earlier, const Side &side, u64 row) {
    // Four bits for each level down to `node`: the children that are yet to be searched.
    u32 node = 0, pending = 0;
    bool found = false;
    do {
        u32 near = 0, hits = 0;
#pragma unroll
        for (u32 child = 0; child < 4; child++)
            near |= ((tree.start[child][node] < side.end) & (side.start < tree.end[child][node])) << child;
        for (; near; near &= near - 1) {
            u32 child = __ffs(near) - 1;
            bool hit = tree.earliest[child][node] < earlier;
            if (tree.pitch[child][node] | side.pitch) {
                Hull hull = tree.get(node, child);
                hit &= may_meet(hull.side, hull.row, side, row);
            }
            hits |= hit << child;
        }
        found = hits && node >= FIRST_TWIG;
        pending = found ? 0 : pending << 4 | hits;
        for (; pending && !(pending & 15); pending >>= 4) node = (node - 1) / 4;
        node = pending ? 4 * node + __ffs(pending) : 0;
        pending &= pending - 1;
    } while (node);
    return found;
}
