//! What can go wrong.

pub(crate) const MAX_STACK_SIZE: usize = u32::MAX as usize;

/// The result of a call that can be refused.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused. The buffer or stack that it was made on is as it was before.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum Error {
    /// A container cannot hold one struct.
    #[error(
        "the container has {remaining} bytes left, but the struct needs {size}\n\
         help: use a larger container, or an earlier position in it"
    )]
    ContainerTooShort { remaining: usize, size: usize },

    /// A container or an address is not aligned for the struct.
    #[error(
        "address {address:#x} is {} bytes past a multiple of {align}, the struct's alignment\n\
         help: start {} bytes later",
        address % align, align - address % align
    )]
    Misaligned { address: usize, align: usize },

    /// An address is null.
    #[error(
        "the address is null\n\
         help: where null is expected, use `from_nullable_address` or `buffer_from_nullable_address`"
    )]
    NullAddress,

    /// An absolute index is not below the limit.
    #[error(
        "index {index} is not below the buffer's limit, {limit}\n\
         help: an index counts elements from the start of the buffer, whatever its position"
    )]
    Index { index: usize, limit: usize },

    /// A new position is past the limit.
    #[error(
        "position {position} is past the buffer's limit, {limit}\n\
         help: raise the limit first, with `set_limit` or `clear`"
    )]
    Position { position: usize, limit: usize },

    /// A new limit is past the capacity.
    #[error(
        "limit {limit} is past the buffer's capacity, {capacity}\n\
         help: a limit counts elements, not bytes; to hold more, allocate a larger buffer"
    )]
    Limit { limit: usize, capacity: usize },

    /// A relative get or put needs more elements than remain.
    #[error(
        "the buffer has {} elements left (position {position}, limit {limit}), but the call needs {wanted}\n\
         help: `flip` a buffer to read what was put; `clear` or `compact` it to make room",
        limit - position
    )]
    #[doc(alias("BufferUnderflowException", "BufferOverflowException"))]
    Exhausted {
        wanted: usize,
        position: usize,
        limit: usize,
    },

    /// A slice does not lie inside its buffer.
    #[error(
        "a slice of {len} elements at offset {offset} does not fit the buffer \
         (position {position}, limit {limit}, capacity {capacity})\n\
         help: the offset counts from the position and may not exceed the limit; \
         the slice must end within the capacity"
    )]
    Slice {
        offset: usize,
        len: usize,
        position: usize,
        limit: usize,
        capacity: usize,
    },

    /// `reset` was called with no mark.
    #[error(
        "the buffer has no mark to reset to (position {position}, limit {limit})\n\
         help: call `mark` first; `flip`, `rewind`, `clear`, `compact` and moving before the mark discard it"
    )]
    #[doc(alias = "InvalidMarkException")]
    NoMark { position: usize, limit: usize },

    /// A capacity's size in bytes does not fit an `isize`.
    #[error(
        "{capacity} elements of {size} bytes are more than the {} bytes that one allocation can have\n\
         help: a capacity counts elements, not bytes; check it for a negative number cast to `usize`",
        isize::MAX
    )]
    CapacityOverflow { capacity: usize, size: usize },

    /// The allocator returned null.
    #[error(
        "could not allocate {size} bytes aligned to {align}\n\
         help: ask for a smaller capacity, or free other memory first"
    )]
    #[doc(alias = "OutOfMemoryError")]
    OutOfMemory { size: usize, align: usize },

    /// A stack has too little room left.
    #[error(
        "the stack has {free} of its {capacity} bytes free, too few for {size} bytes aligned to {align}\n\
         help: allocate on the heap, or on a larger stack from `MemoryStack::new`"
    )]
    StackFull {
        size: usize,
        align: usize,
        free: usize,
        capacity: usize,
    },

    /// A stack's size is above [`MemoryStack::MAX_SIZE`](crate::MemoryStack::MAX_SIZE).
    #[error(
        "a stack of {size} bytes is larger than the limit, {}\n\
         help: allocate buffers of that size on the heap",
        MAX_STACK_SIZE
    )]
    StackTooLarge { size: usize },

    /// A frame was asked for memory while a frame inside it was open.
    #[error(
        "frame {frame} cannot allocate while frame {innermost} is open inside it\n\
         help: allocate from the innermost frame, or before pushing it"
    )]
    OuterFrame { frame: usize, innermost: usize },

    /// A member declared `where non_null` is null.
    #[error(
        "`{path}` is null, but is declared `non_null`\nhelp: set it before passing the struct to C"
    )]
    NullMember { path: String },

    /// `is_null` was given an offset that cannot hold a pointer.
    #[error(
        "`{name}` ({size} bytes) has no pointer-sized member at offset {offset}\n\
         help: pass one of its offset constants; for a member of a nested struct, ask that struct"
    )]
    MemberOffset {
        name: &'static str,
        size: usize,
        offset: usize,
    },
}
