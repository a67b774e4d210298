//! Arrays of structs with a cursor.

mod access;
mod cursor;
mod slices;
mod uninit;

use std::ops::{Deref, Range};

pub use uninit::{UninitBuffer, UninitStorage};

/// An array of structs with a position, a limit and a mark.
///
/// `mark <= position <= limit <= capacity` always holds, and all four count elements. A buffer is
/// also the slice of its *remaining* elements, those from the position to the limit: `buffer[0]`,
/// `len`, `iter`, `par_iter` and `as_ptr` all start at the position.
///
/// `S` is the memory, which may be anything that dereferences to a slice. The buffer can be
/// written if `S` can.
///
/// ```
/// let mut buffer = graphfuse_native::Buffer::new(vec![0_u32; 8]);
/// buffer.put(1)?.put_slice(&[2, 3])?.flip();
/// assert_eq!(*buffer.get_next()?, 1);
/// assert_eq!(buffer[..], [2, 3]);
/// # Ok::<(), graphfuse_native::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias(
    "StructBuffer",
    "CustomBuffer",
    "iterator",
    "stream",
    "parallelStream",
    "spliterator"
))]
pub struct Buffer<S> {
    pub(crate) storage: S,
    pub(crate) cursor: Cursor,
}

#[derive(Clone, Copy)]
pub(crate) struct Cursor {
    mark: Option<usize>,
    /// Kept in place of the position. With a length that it did not compute, the compiler unrolls
    /// loops over a buffer exactly as it does those over a plain slice.
    remaining: usize,
    limit: usize,
}

impl Cursor {
    /// At the start, with no mark.
    #[inline]
    fn up_to(limit: usize) -> Self {
        Self {
            mark: None,
            remaining: limit,
            limit,
        }
    }

    #[inline]
    fn position(&self) -> usize {
        self.limit - self.remaining
    }

    /// The indices of the remaining elements.
    #[inline]
    fn range(&self) -> Range<usize> {
        self.position()..self.limit
    }
}

impl<T, S: Deref<Target = [T]>> Buffer<S> {
    /// A buffer over all of `storage`, at position 0 and with no mark.
    #[inline]
    pub fn new(storage: S) -> Self {
        Self {
            cursor: Cursor::up_to(storage.len()),
            storage,
        }
    }

    /// The whole memory, whatever the position and limit.
    #[inline]
    #[doc(alias = "address0")]
    pub fn storage(&self) -> &S {
        &self.storage
    }

    /// Gives up the cursor and returns the memory.
    #[inline]
    pub fn into_storage(self) -> S {
        self.storage
    }

    /// The size of one element in bytes.
    #[inline]
    pub fn sizeof(&self) -> usize {
        size_of::<T>()
    }
}
