// Running a table of pieces that the host prepared.

#include "wave.cuh"
#include "packed.cuh"

#define INLINE_PIECES 120  // What fits in the 4 KiB that every GPU allows for arguments.

INLINE Piece load_piece(const Piece *pieces, u32 index) {
    const uint4 *halves = (const uint4 *)(pieces + index);
    uint4 a = __ldg(halves), b = __ldg(halves + 1);
    return {a.x | (u64)a.y << 32, a.z | (u64)a.w << 32, b.x, b.y, b.z, b.w};
}

// One block runs the first run's pieces one after another.
INLINE void run_serial(const Piece *pieces, const Wave &wave) {
    u32 first = wave.runs[0].first_piece, end = wave.runs[0].end_piece;
    Piece next = load_piece(pieces, first);
    for (u32 index = first; index < end; index++) {
        Piece p = next;
        next = load_piece(pieces, min(index + 1, end - 1));
        move(p, threadIdx.x, BLOCK);
        __syncthreads();
    }
}

struct TableArgs {
    const Piece *pieces;
    u64 unused;
    Wave wave;
};

// A few pieces travel with the launch, which saves an upload and a load.
struct InlineArgs {
    Wave wave;
    Piece pieces[INLINE_PIECES];
};

// A short launch spends much of its time fetching instructions, so each set of shapes has its own kernels.
#define WAVE_KERNELS(name, SHAPES, RESIDENT)                                                        \
    KERNEL __launch_bounds__(BLOCK, RESIDENT) graphfuse_##name(const TableArgs args) {              \
        run_wave<SHAPES>(args.wave, blockIdx.x, [&](u32 i) { return load_piece(args.pieces, i); }); \
    }                                                                                               \
    KERNEL __launch_bounds__(BLOCK, RESIDENT) graphfuse_few_##name(const InlineArgs args) {         \
        run_wave<SHAPES>(args.wave, blockIdx.x, [&](u32 i) { return args.pieces[i]; });             \
    }

WAVE_KERNELS(lines, LINES, 16)
WAVE_KERNELS(tiles, TILES, 10)
WAVE_KERNELS(ragged, RAGGED, 10)

KERNEL __launch_bounds__(4 * BLOCK) graphfuse_few_bytes(const InlineArgs args) {
    run_wave<BYTES>(args.wave, blockIdx.x, [&](u32 i) { return args.pieces[i]; });
}

#define PACKED_KERNEL(words, Record)                                                      \
    KERNEL __launch_bounds__(BLOCK, 16) graphfuse_packed_##words(const PackedArgs args) { \
        auto fetch = [&](u32 i) { return unpack(args, __ldg((const Record *)args.records + i)); }; \
        run_wave<LINES>(args.wave, blockIdx.x, fetch);                                    \
    }

PACKED_KERNEL(1, u32)
PACKED_KERNEL(2, u64)
PACKED_KERNEL(4, ulonglong2)

KERNEL __launch_bounds__(BLOCK) graphfuse_serial(const TableArgs args) { run_serial(args.pieces, args.wave); }

struct Step {
    Wave wave;
    u32 first_ticket, serial;
    u64 unused;
};

struct StepsArgs {
    const Piece *pieces;
    const Step *steps;
    u32 *progress;  // Tickets taken, and tickets done. Both are 0 between launches.
    u64 count;
};

// Any number of dependent steps in one launch. A block takes a ticket once it runs and waits only
// for lower tickets, so it never waits for a block that has no room to start.
KERNEL __launch_bounds__(BLOCK, 1024 / BLOCK) graphfuse_steps(const StepsArgs args) {
    __shared__ u32 shared_ticket, shared_step;
    if (threadIdx.x == 0) {
        u32 ticket = atomicAdd(&args.progress[0], 1), low = 0;
        for (u32 high = (u32)args.count; high - low > 1;) {
            u32 middle = (low + high) / 2;
            (args.steps[middle].first_ticket <= ticket ? low : high) = middle;
        }
        u32 needed = args.steps[low].first_ticket;
        while (((volatile u32 *)args.progress)[1] < needed) {}
        __threadfence();
        shared_ticket = ticket, shared_step = low;
    }
    __syncthreads();
    const Step &step = args.steps[shared_step];
    if (step.serial) run_serial(args.pieces, step.wave);
    else run_wave<RAGGED>(step.wave, shared_ticket - step.first_ticket, [&](u32 i) { return load_piece(args.pieces, i); });
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        if (atomicAdd(&args.progress[1], 1) == gridDim.x - 1) args.progress[0] = args.progress[1] = 0;
    }
}
