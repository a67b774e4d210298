//! A buffer as a slice, and buffers that share its memory.

use std::ops::{Deref, DerefMut, Range};
use std::{fmt, slice};

use rayon::iter::IntoParallelIterator;

use super::Buffer;
use crate::{Error, Result};

impl<T, S: Deref<Target = [T]>> Buffer<S> {
    /// A buffer over the remaining elements, at its own position 0 and with no mark.
    #[inline]
    pub fn slice(&self) -> Buffer<&[T]> {
        Buffer::new(self)
    }

    /// A buffer over `len` elements that start `offset` after the position. As in LWJGL, it may
    /// reach past the limit.
    ///
    /// # Errors
    /// If `offset` exceeds the limit, or the slice would end past the capacity.
    #[inline]
    pub fn slice_at(&self, offset: usize, len: usize) -> Result<Buffer<&[T]>> {
        Ok(Buffer::new(&self.storage[self.slice_range(offset, len)?]))
    }

    /// A buffer over the same memory, with its own copy of the position, limit and mark.
    #[inline]
    pub fn duplicate(&self) -> Buffer<&[T]> {
        Buffer {
            storage: &self.storage,
            cursor: self.cursor,
        }
    }

    #[inline]
    fn slice_range(&self, offset: usize, len: usize) -> Result<Range<usize>> {
        let (position, limit, capacity) = (self.position(), self.limit(), self.capacity());
        match offset.checked_add(len) {
            Some(end) if offset <= limit && end <= capacity - position => {
                Ok(position + offset..position + end)
            }
            _ => Err(Error::Slice {
                offset,
                len,
                position,
                limit,
                capacity,
            }),
        }
    }
}

impl<T, S: DerefMut<Target = [T]>> Buffer<S> {
    /// [`slice`](Self::slice), for writing.
    #[inline]
    pub fn slice_mut(&mut self) -> Buffer<&mut [T]> {
        Buffer::new(self)
    }

    /// [`slice_at`](Self::slice_at), for writing.
    #[inline]
    pub fn slice_at_mut(&mut self, offset: usize, len: usize) -> Result<Buffer<&mut [T]>> {
        let range = self.slice_range(offset, len)?;
        Ok(Buffer::new(&mut self.storage[range]))
    }

    /// [`duplicate`](Self::duplicate), for writing.
    #[inline]
    pub fn duplicate_mut(&mut self) -> Buffer<&mut [T]> {
        Buffer {
            storage: &mut self.storage,
            cursor: self.cursor,
        }
    }
}

impl<T, S: Deref<Target = [T]>> Deref for Buffer<S> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &self.storage[self.cursor.range()]
    }
}

impl<T, S: DerefMut<Target = [T]>> DerefMut for Buffer<S> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.storage[self.cursor.range()]
    }
}

impl<T, S: Deref<Target = [T]>> AsRef<[T]> for Buffer<S> {
    #[inline]
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T, S: DerefMut<Target = [T]>> AsMut<[T]> for Buffer<S> {
    #[inline]
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<'a, T: 'a, S: Deref<Target = [T]>> IntoIterator for &'a Buffer<S> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, T: 'a, S: DerefMut<Target = [T]>> IntoIterator for &'a mut Buffer<S> {
    type Item = &'a mut T;
    type IntoIter = slice::IterMut<'a, T>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

impl<'a, T: Sync + 'a, S: Deref<Target = [T]>> IntoParallelIterator for &'a Buffer<S> {
    type Item = &'a T;
    type Iter = rayon::slice::Iter<'a, T>;

    fn into_par_iter(self) -> Self::Iter {
        self.as_ref().into_par_iter()
    }
}

impl<'a, T: Send + 'a, S: DerefMut<Target = [T]>> IntoParallelIterator for &'a mut Buffer<S> {
    type Item = &'a mut T;
    type Iter = rayon::slice::IterMut<'a, T>;

    fn into_par_iter(self) -> Self::Iter {
        self.as_mut().into_par_iter()
    }
}

impl<T: fmt::Debug, S: Deref<Target = [T]>> fmt::Debug for Buffer<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("mark", &self.cursor.mark)
            .field("position", &self.position())
            .field("limit", &self.cursor.limit)
            .field("capacity", &self.capacity())
            .field("remaining", &self.as_ref())
            .finish()
    }
}
