// Reading a piece from a packed table. src/transfer/gpu/packing.rs writes it.

struct Field {
    u64 least, mask;
    u32 position, shift;

    template <class Word> __device__ u64 of(Word bits) const { return least + ((u64)(bits & (Word)mask) << shift); }
    // A field of no bits may stand past the record's end.
    template <class Word> __device__ u64 in(Word record) const { return of(record >> position % (8 * sizeof(Word))); }
};

struct PackedArgs {
    const void *records;
    Field dst, row, src_pitch, src;
    u64 unused;
    Wave wave;
};

template <class Word> INLINE Piece unpack(const PackedArgs &args, Word record) {
    return {args.dst.in(record), args.src.in(record), (u32)args.row.in(record), 1, 0, (u32)args.src_pitch.in(record)};
}

INLINE Piece unpack(const PackedArgs &args, ulonglong2 record) {
    Piece piece = unpack(args, record.x);
    piece.src = args.src.of(record.y);
    return piece;
}
