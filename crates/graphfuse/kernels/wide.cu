// Running pieces that travel in the 32 KiB argument which GPUs allow from compute capability 7.0.

#include "wave.cuh"

#define WIDE_PIECES 1000

struct WideArgs {
    Wave wave;
    Piece pieces[WIDE_PIECES];
};

#define WIDE_KERNEL(name, SHAPES, RESIDENT)                                                 \
    KERNEL __launch_bounds__(BLOCK, RESIDENT) graphfuse_wide_##name(const WideArgs args) {  \
        run_wave<SHAPES>(args.wave, blockIdx.x, [&](u32 i) { return args.pieces[i]; });     \
    }

WIDE_KERNEL(lines, LINES, 16)
WIDE_KERNEL(tiles, TILES, 10)
WIDE_KERNEL(ragged, RAGGED, 10)
