// Running a table of pieces that the host prepared.

#include "piece.cuh"

#define CLASSES 14
#ifndef INLINE_PIECES
#define INLINE_PIECES 16
#endif

// Independent pieces, sorted into classes by the threads that each needs: from 2 to a million.
// A thread finds its piece by shifting its index, so one load separates it from its data.
struct Wave {
    u32 first_block[CLASSES + 1];
    u32 first_piece[CLASSES + 1];
};

struct Step {
    Wave wave;
    u32 first_ticket;
    u32 serial;  // One block runs the wave's pieces one after another.
};

INLINE Piece load_piece(const Piece *pieces, u32 index) {
    const uint4 *halves = (const uint4 *)(pieces + index);
    uint4 a = __ldg(halves), b = __ldg(halves + 1);
    return {a.x | (u64)a.y << 32, a.z | (u64)a.w << 32, b.x, b.y, b.z, b.w};
}

template <class Fetch> INLINE void run_wave(const Wave &wave, u32 block, Fetch fetch) {
    u32 c = 0, first_block = 0, first_piece = wave.first_piece[0], end_piece = wave.first_piece[1];
#pragma unroll
    for (u32 i = 1; i < CLASSES; i++) {
        if (block >= wave.first_block[i])
            c = i, first_block = wave.first_block[i], first_piece = wave.first_piece[i], end_piece = wave.first_piece[i + 1];
    }
    block -= first_block;
    u32 lanes_shift = min(c + 1, BLOCK_SHIFT), blocks_shift = 2 * (c + 1 - lanes_shift), lanes = 1u << lanes_shift;
    u32 index = first_piece + (block >> blocks_shift << (BLOCK_SHIFT - lanes_shift)) + (threadIdx.x >> lanes_shift);
    if (index >= end_piece) return;
    u32 tile = block & ((1u << blocks_shift) - 1);
    move(fetch(index), tile * BLOCK * UNROLL + (threadIdx.x & (lanes - 1)), lanes);
}

INLINE void run_serial(const Piece *pieces, u32 first, u32 end) {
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
    Wave wave;
};

KERNEL __launch_bounds__(BLOCK, MINB) graphfuse_wave(const TableArgs args) {
    run_wave(args.wave, blockIdx.x, [&](u32 index) { return load_piece(args.pieces, index); });
}

KERNEL __launch_bounds__(BLOCK) graphfuse_serial(const TableArgs args) {
    run_serial(args.pieces, args.wave.first_piece[0], args.wave.first_piece[CLASSES]);
}

// A few pieces travel with the launch, which saves an upload and a load.
struct InlineArgs {
    Piece pieces[INLINE_PIECES];
    Wave wave;
    u64 unused;
};

KERNEL __launch_bounds__(BLOCK, MINB) graphfuse_inline(const InlineArgs args) {
    run_wave(args.wave, blockIdx.x, [&](u32 index) { return args.pieces[index]; });
}

struct StepsArgs {
    const Piece *pieces;
    const Step *steps;
    u32 *progress;  // Tickets taken, and tickets done. Both are 0 between launches.
    u64 count;
};

// Any number of dependent steps in one launch. A block takes a ticket once it runs and waits only
// for lower tickets, so it never waits for a block that has no room to start.
KERNEL __launch_bounds__(BLOCK, 4) graphfuse_steps(const StepsArgs args) {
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
    if (step.serial) run_serial(args.pieces, step.wave.first_piece[0], step.wave.first_piece[CLASSES]);
    else run_wave(step.wave, shared_ticket - step.first_ticket, [&](u32 index) { return load_piece(args.pieces, index); });
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        if (atomicAdd(&args.progress[1], 1) == gridDim.x - 1) args.progress[0] = args.progress[1] = 0;
    }
}
