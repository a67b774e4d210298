// A stand-in for a language model, in integers, over a paged cache of blocks of 16 tokens.

// Stores the entry of the last token.
extern "C" __global__ void append(unsigned* cache, size_t slot, const unsigned* tokens, size_t position) {
    cache[slot] = tokens[position] * 2654435761u + (unsigned)position;
}

// Picks the next token from every entry so far. One warp.
extern "C" __global__ void attend(unsigned* tokens, size_t length, const unsigned* cache, size_t blocks,
                                  const unsigned* table) {
    unsigned sum = 0;
    for (size_t i = threadIdx.x; i < length; i += 32) {
        // Safe code can put anything in the table, so the kernel must not trust it.
        size_t block = table[i / 16];
        if (block < blocks) sum += cache[block * 16 + i % 16] >> (length - i) % 7;
    }
    for (int half = 16; half > 0; half /= 2) sum += __shfl_down_sync(~0u, sum, half);
    if (threadIdx.x == 0) tokens[length] = sum % 50000;
}
