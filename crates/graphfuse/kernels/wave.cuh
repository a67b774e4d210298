// Finding each thread its piece of a wave. src/transfer/gpu/wave.rs mirrors the structs.

// Small blocks that each move 4 KiB keep the memory's accesses closest to address order.
#define BLOCK_SHIFT 7
#define UNROLL 2
#include "piece.cuh"

#define CLASSES 14

// Pieces that each get the same number of threads: part of a block, or a power of two of blocks.
// A thread finds its piece by shifting its index, so one load separates it from its data.
struct __align__(16) Run {
    u32 first_block, first_piece, end_piece;
    u32 style;  // The logarithm of a piece's threads, and these flags:
};
#define ONE_SLOT 256  // Each thread takes one slot, so that little work still spreads over the GPU.
#define STREAMING 512

// Independent pieces. The run of the largest, which has the most blocks, is first here and last in the grid.
struct Wave {
    Run runs[CLASSES];
};

template <Shapes SHAPES, class Fetch> INLINE void run_wave(const Wave &wave, u32 block, Fetch fetch) {
    u32 thread = SHAPES == BYTES ? threadIdx.x / 4 : threadIdx.x;
    Run run = wave.runs[0];
#pragma unroll 1
    for (u32 i = 1; block < run.first_block; i++) run = wave.runs[i];
    block -= run.first_block;
    u32 threads_shift = run.style & 255, lanes_shift = min(threads_shift, BLOCK_SHIFT);
    u32 blocks_shift = threads_shift - lanes_shift, lanes = 1u << lanes_shift;
    u32 index = run.first_piece + (block >> blocks_shift << (BLOCK_SHIFT - lanes_shift)) + (thread >> lanes_shift);
    if (index >= run.end_piece) return;
    u32 tile = (block & ((1u << blocks_shift) - 1)) * BLOCK, stride = 1u << threads_shift;
    if (!(run.style & ONE_SLOT)) tile *= UNROLL, stride = lanes;
    move<SHAPES>(fetch(index), tile + (thread & (lanes - 1)), stride, run.style & STREAMING);
}
