//! Arrays of structs with a cursor.

mod access;
mod cursor;
mod slices;
mod uninit;

use std::ops::{Deref, Range};

pub(crate) use uninit::Sealed;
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
/// # mod graphfuse { pub use graphfuse_native as native; }
/// let mut buffer = graphfuse::native::Buffer::new(vec![0_u32; 8]);
/// buffer.put(1)?.put_slice(&[2, 3])?.flip();
/// assert_eq!(*buffer.get_next()?, 1);
/// assert_eq!(buffer[..], [2, 3]);
/// # Ok::<(), graphfuse::native::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias(
    "StructBuffer",
    "CustomBuffer",
    "ELEMENT_FACTORY",
    "getElementFactory",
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
    position: usize,
    limit: usize,
    /// Always `limit - position`. The compiler unrolls a loop over a buffer as it does one over a
    /// plain slice only if the length is a single number that it did not compute.
    remaining: usize,
}

impl Cursor {
    /// With no mark.
    #[inline]
    fn new(position: usize, limit: usize) -> Self {
        Self {
            mark: None,
            position,
            limit,
            remaining: limit - position,
        }
    }

    /// The indices of the remaining elements.
    #[inline]
    fn range(&self) -> Range<usize> {
        self.position..self.position + self.remaining
    }
}

impl<T, S: Deref<Target = [T]>> Buffer<S> {
    /// A buffer over all of `storage`, at position 0 and with no mark.
    #[inline]
    pub fn new(storage: S) -> Self {
        Self {
            cursor: Cursor::new(0, storage.len()),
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
