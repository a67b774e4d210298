// Sums each piece of memory up in 64 bits, so that two states can be compared without a copy of either.

typedef unsigned long long u64;

struct Piece {
    u64 start, bytes, digest;
};

// For one address it is a bijection, so a change within one word always shows.
static u64 mixed(u64 word, u64 address) {
    word += address * 0x9e3779b97f4a7c15;
    word = (word ^ word >> 32) * 0xd6e8feb86659fd93;
    word = (word ^ word >> 32) * 0xd6e8feb86659fd93;
    return word ^ word >> 32;
}

// A block takes one piece, whose digest must be zero.
extern "C" __global__ void graphfuse_digest(Piece* pieces) {
    Piece& piece = pieces[blockIdx.x];
    const u64 start = piece.start, end = start + piece.bytes;
    const u64 first = min((start + 15) / 16 * 16, end), last = max(end / 16 * 16, first);
    u64 sum = 0;
#pragma unroll 4
    for (u64 at = first + 16 * threadIdx.x; at < last; at += 16 * blockDim.x) {
        const ulonglong2 words = *(const ulonglong2*)at;
        sum += mixed(words.x, at) + mixed(words.y, at + 8);
    }
    if (start + threadIdx.x < first) sum += mixed(*(const unsigned char*)(start + threadIdx.x), start + threadIdx.x);
    if (last + threadIdx.x < end) sum += mixed(*(const unsigned char*)(last + threadIdx.x), last + threadIdx.x);
    for (int half = 16; half; half /= 2) sum += __shfl_down_sync(~0u, sum, half);
    if (threadIdx.x % 32 == 0) atomicAdd(&piece.digest, sum);
}
