// Checking and running a table of descriptors that an earlier kernel wrote.
//
// A survey checks the entries, counts their tiles and, if ordered, marks those that conflict with an
// earlier one. `graphfuse_sweep` runs the unmarked ones at once, then the marked ones in order.
// The sweep checks each entry again as it reads it, so that a table which changes meanwhile can
// spoil the result but never reach outside the regions.

#define BLOCK_SHIFT 8
#define UNROLL 4
#include "piece.cuh"

#define WARPS (BLOCK / 32)
#define TILE_SLOTS (32 * UNROLL)
#define LOGGED 64
#define ALL 0xffffffffu

// Sorted by start. `reach` is the highest end so far.
struct Area {
    u64 start, reach;
};

struct Log {
    u64 skipped;
    u32 excess_count;  // The highest count that was over the capacity.
    u32 any_late, finished, unused;
    u64 records[LOGGED][7];  // An index, and the descriptor as it was.
};

struct Args {
    const u64 *entries;
    const u32 *count;
    const Area *writable, *readable;
    Log *log;
    u64 *before;  // By entry: twice the tiles before it in its group of BLOCK, plus one if it is skipped.
    u64 *totals;  // By group: its tiles.
    u32 *late;    // By entry. All are 0 between launches.
    u32 writable_count, readable_count, capacity, copies, ordered, unused;
};

struct Side {
    u64 start, end, pitch;  // The pitch is 0 for one row. A side that is absent ends at 0.
};

struct Entry {
    Side dst, src;
    u64 row, rows, pattern;
};

INLINE bool make_side(Side &side, u64 start, u64 row, u64 rows, u64 pitch) {
    if (rows == 1) pitch = 0;
    u64 last_row = start + (rows - 1) * pitch;
    side = {start, last_row + row, pitch};
    return row && rows && (rows == 1 || pitch >= row) && !__umul64hi(rows - 1, pitch) && last_row >= start && side.end > last_row;
}

// Reads an entry once, into `words`, and applies the rules that concern it alone. Where only its
// order is at stake, `Word` need not be volatile.
template <class Word = volatile u64> INLINE bool read_entry(const Args &args, u32 index, u64 (&words)[6], Entry &e) {
    const Word *from = args.entries + (u64)index * (args.copies ? 6 : 5);
#pragma unroll
    for (u32 i = 0; i < 6; i++) words[i] = i < 5 || args.copies ? from[i] : 0;
    e = {};
    if (args.copies) {
        e.row = words[4], e.rows = words[5];
        return make_side(e.dst, words[0], e.row, e.rows, words[1]) & make_side(e.src, words[2], e.row, e.rows, words[3]);
    }
    u64 value = (u32)words[2], size = words[2] >> 32;
    e.row = words[3] * size, e.rows = words[4];
    e.pattern = value * (size == 1 ? 0x0101010101010101 : size == 2 ? 0x0001000100010001 : 0x0000000100000001);
    return (size == 1 || size == 2 || size == 4) && value >> 8 * size == 0 && !__umul64hi(words[3], size) &&
           make_side(e.dst, words[0], e.row, e.rows, words[1]) && ((e.dst.start | e.dst.pitch) & (size - 1)) == 0;
}

INLINE bool inside(const Area *areas, u32 count, const Side &side) {
    u32 low = 0;
    while (low < count) {
        u32 middle = (low + count) / 2;
        if (__ldg(&areas[middle].start) <= side.start) low = middle + 1;
        else count = middle;
    }
    return low && __ldg(&areas[low - 1].reach) >= side.end;
}

INLINE bool read_checked(const Args &args, u32 index, u64 (&words)[6], Entry &e) {
    return read_entry(args, index, words, e) && inside(args.writable, args.writable_count, e.dst) &&
           (!args.copies || inside(args.readable, args.readable_count, e.src));
}

// The pitch of an image in which both sides are upright, or 0.
INLINE u64 common_pitch(const Side &a, const Side &b) {
    u64 small = min(a.pitch, b.pitch), large = max(a.pitch, b.pitch);
    return !small || small == large ? large : large % small ? 0 : small;
}

// False only if the sides share no byte. Tiles of one image are told apart by their columns.
INLINE bool may_meet(const Side &a, u64 a_row, const Side &b, u64 b_row) {
    if (a.start >= b.end || b.start >= a.end) return false;
    u64 pitch = common_pitch(a, b);
    if (!pitch) return true;
    bool a_first = a.start <= b.start;
    u64 column = (a_first ? b.start - a.start : a.start - b.start) % pitch;
    return column < (a_first ? a_row : b_row) || (a_first ? b_row : a_row) > pitch - column;
}

INLINE bool copies_onto_itself(const Entry &e) {
    if (!may_meet(e.dst, e.row, e.src, e.row)) return false;
    if (e.dst.pitch == e.src.pitch) return true;
    for (u64 r = 0; r < e.rows; r++) {
        u64 start = e.dst.start + r * e.dst.pitch, last = start + e.row - 1;
        if (start < e.src.end && last >= e.src.start && (last - e.src.start) % e.src.pitch < 2 * e.row - 1) return true;
    }
    return false;
}

// A tile is one warp's work: several short rows, or a stretch of a long one.
struct Tiling {
    u64 per_row, count;
    u32 rows;
};

INLINE Tiling tiling(const Entry &e) {
    u64 slots = slots_per_row(e.dst.start, e.row, (u32)e.dst.pitch), per_row = (slots + TILE_SLOTS - 1) / TILE_SLOTS;
    if (slots > TILE_SLOTS / 2 || (e.dst.pitch | e.src.pitch) >> 32) return {per_row, per_row * e.rows, 1};
    u32 rows = TILE_SLOTS / (u32)slots;
    return {1, (e.rows + rows - 1) / rows, rows};
}

INLINE void run_tile(const Entry &e, const Tiling &t, u64 tile) {
    u64 band = e.rows == 1 ? 0 : tile / t.per_row, r = band * t.rows, dst = e.dst.start + r * e.dst.pitch;
    u64 cut = (tile - band * t.per_row) * TILE_SLOTS * 16, lead = dst & 15;
    u64 begin = cut ? cut - lead : 0, end = min(cut + TILE_SLOTS * 16 - lead, e.row);
    if (begin >= end) return;
    u32 rows = (u32)min((u64)t.rows, e.rows - r);
    Piece p = {dst + begin, e.pattern, (u32)(end - begin), rows, rows > 1 ? (u32)e.dst.pitch : 0, 0};
    if (e.src.end) p.src = e.src.start + r * e.src.pitch + begin, p.src_pitch = rows > 1 ? (u32)e.src.pitch : 16;
    move(p, threadIdx.x & 31, 32);
}

INLINE u64 warp_scan(u64 value) {
#pragma unroll
    for (u32 by = 1; by < 32; by *= 2) {
        u64 below = __shfl_up_sync(ALL, value, by);
        if ((threadIdx.x & 31) >= by) value += below;
    }
    return value;
}

// Checks one group of entries, logs the bad ones and counts the tiles. A bad entry has one, idle.
INLINE void survey_group(const Args &args, u32 group, u32 count) {
    __shared__ u64 warp_totals[WARPS];
    u32 index = group * BLOCK + threadIdx.x;
    u64 tiles = 0, words[6];
    bool skip = false;
    if (index < count) {
        Entry e;
        bool valid = read_checked(args, index, words, e);
        tiles = valid ? tiling(e).count : 1;
        skip = !valid || copies_onto_itself(e);
    }
    if (skip) {
        u64 slot = atomicAdd(&args.log->skipped, 1);
        if (slot < LOGGED) {
            args.log->records[slot][0] = index;
#pragma unroll
            for (u32 i = 0; i < 6; i++) args.log->records[slot][i + 1] = words[i];
        }
    }
    u64 through = warp_scan(tiles);
    if ((threadIdx.x & 31) == 31) warp_totals[threadIdx.x / 32] = through;
    __syncthreads();
    for (u32 warp = 0; warp < threadIdx.x / 32; warp++) through += warp_totals[warp];
    if (index < count) args.before[index] = 2 * (through - tiles) + skip;
    if (threadIdx.x == BLOCK - 1) args.totals[group] = through;
}

// Compares one group of entries with the 32 from `first`.
INLINE void compare(const Args &args, u32 group, u32 first, u32 count) {
    __shared__ Entry earlier[32];
    u64 words[6];
    u32 index = group * BLOCK + threadIdx.x;
    Entry e, other;
    bool valid = index < count && read_entry<u64>(args, index, words, e);
    if (threadIdx.x < 32) {
        bool there = first + threadIdx.x < count && read_entry<u64>(args, first + threadIdx.x, words, other);
        earlier[threadIdx.x] = there ? other : Entry{};
    }
    __syncthreads();
    for (u32 i = 0; valid && i < 32 && first + i < index; i++) {
        const Entry &o = earlier[i];
        if (may_meet(e.dst, e.row, o.dst, o.row) ||
            (args.copies && (may_meet(e.dst, e.row, o.src, o.row) || may_meet(e.src, e.row, o.dst, o.row)))) {
            args.late[index] = args.log->any_late = 1;
            break;
        }
    }
}

#include "tree.cuh"

// Marks those of the entries `from..to` that conflict with the destination, or the source, of an
// earlier one in the chunk from `first`.
INLINE void look_up(const Args &args, u32 first, bool source, u32 from, u32 to, u32 count) {
    __shared__ Tree tree;
    u64 words[6];
    Entry e;
    build(tree, [&](u32 i) {
        bool there = first + i < count && read_entry<u64>(args, first + i, words, e);
        return there ? Hull{source ? e.src : e.dst, e.row} : Hull{{~0ull, 0, 0}, 0};
    });
    for (u32 index = from + threadIdx.x; index < to; index += BLOCK) {
        if (!read_entry<u64>(args, index, words, e)) continue;
#pragma unroll 1
        for (u32 side = 0; side < (args.copies && !source ? 2 : 1); side++)
            if (meets(tree, index - first, side ? e.src : e.dst, e.row)) args.late[index] = args.log->any_late = 1;
    }
}

// Up to this many entries, comparing every pair is quicker than building trees.
#define FEW_ENTRIES 3072

template <bool MAY_BE_MANY> INLINE void survey(const Args &args) {
    __shared__ u32 shared_count;
    if (threadIdx.x == 0) {
        u32 given = *args.count;
        if (given > args.capacity && blockIdx.x == 0) atomicMax(&args.log->excess_count, given);
        shared_count = min(given, args.capacity);
    }
    __syncthreads();
    u32 count = shared_count, groups = (count + BLOCK - 1) / BLOCK;
    bool many = MAY_BE_MANY && count > FEW_ENTRIES;
    u32 jobs = groups * (1 + (args.ordered && !many ? (count + 31) / 32 : 0));
    // These start from the grid's other end than the trees do.
    for (u32 job = many ? gridDim.x - 1 - blockIdx.x : blockIdx.x; job < jobs; job += gridDim.x) {
        u32 group = job % groups, first = (job / groups - 1) * 32;
        if (job < groups) survey_group(args, group, count);
        else if (first < (group + 1) * BLOCK) compare(args, group, first, count);
        __syncthreads();
    }
    if (!many) return;
    // Several blocks build the same tree, and each looks up a share of the entries from its chunk on.
    u32 chunks = (count + CHUNK - 1) / CHUNK, trees = chunks << args.copies;
    u32 share = max(count * trees / gridDim.x / BLOCK + 1, groups / 16) * BLOCK;
    for (u32 job = blockIdx.x; job / trees * share < count; job += gridDim.x) {
        u32 first = job % chunks * CHUNK, from = first + job / trees * share;
        if (from < count) look_up(args, first, job % trees >= chunks, from, min(from + share, count), count);
        __syncthreads();
    }
}

KERNEL __launch_bounds__(BLOCK) graphfuse_survey(const Args args) { survey<false>(args); }
KERNEL __launch_bounds__(BLOCK, 4) graphfuse_survey_many(const Args args) { survey<true>(args); }

// Gives each warp of the grid an equal run of all the tiles.
INLINE void run_share(const Args &args, u32 count) {
    u32 lane = threadIdx.x & 31, groups = (count + BLOCK - 1) / BLOCK;
    u64 total = 0;
    for (u32 group = lane; group < groups; group += 32) total += args.totals[group];
    total = __shfl_sync(ALL, warp_scan(total), 31);
    u64 warps = gridDim.x * WARPS, left = (total + warps - 1) / warps;
    u64 tile = (threadIdx.x / 32 * gridDim.x + blockIdx.x) * left;
    if (tile >= total) return;

    u32 group = 0;
    for (u32 passed = 32; passed == 32 && group < groups; group += passed) {
        u64 through = warp_scan(group + lane < groups ? args.totals[group + lane] : 0);
        passed = __popc(__ballot_sync(ALL, through <= tile));
        if (passed) tile -= __shfl_sync(ALL, through, passed - 1);
    }
    u32 index = group * BLOCK - 1;
#pragma unroll
    for (u32 i = 0; i < WARPS; i++) {
        u32 at = group * BLOCK + i * 32 + lane;
        index += __popc(__ballot_sync(ALL, at < count && args.before[at] / 2 <= tile));
    }
    if (index >= count) return;
    for (tile -= args.before[index] / 2; left && index < count; index++, tile = 0) {
        u64 words[6];
        Entry e;
        bool held_back = (args.before[index] & 1) | args.late[index], valid = read_checked(args, index, words, e);
        Tiling t = valid ? tiling(e) : Tiling{1, 1, 1};
        if (tile >= t.count) return;
        u64 end = tile + min(left, t.count - tile);
        left -= end - tile;
        for (; valid && !held_back && tile < end; tile++) run_tile(e, t, tile);
    }
}

// Runs the marked entries in order, in one block, and clears the marks.
INLINE void run_late(const Args &args, u32 count) {
    __shared__ bool due[BLOCK];
    for (u32 first = 0; first < args.capacity; first += BLOCK) {
        u32 mine = first + threadIdx.x;
        bool marked = mine < args.capacity && args.late[mine];
        if (marked) args.late[mine] = 0;
        due[threadIdx.x] = marked && mine < count && !(args.before[mine] & 1);
        if (!__syncthreads_or(marked)) continue;
        for (u32 i = 0; i < BLOCK; i++) {
            if (!due[i]) continue;
            u64 words[6];
            Entry e;
            if (read_checked(args, first + i, words, e)) {
                Tiling t = tiling(e);
                for (u64 tile = threadIdx.x / 32; tile < t.count; tile += WARPS) run_tile(e, t, tile);
            }
            __syncthreads();
        }
        __syncthreads();
    }
}

KERNEL __launch_bounds__(BLOCK, 2) graphfuse_sweep(const Args args) {
    u32 count = __shfl_sync(ALL, min(*args.count, args.capacity), 0);
    bool any_late = args.log->any_late;
    run_share(args, count);
    if (!__syncthreads_or(any_late)) return;
    __threadfence();
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(&args.log->finished, 1) == gridDim.x - 1)) return;
    __threadfence();
    run_late(args, count);
    if (threadIdx.x == 0) args.log->any_late = args.log->finished = 0;
}
