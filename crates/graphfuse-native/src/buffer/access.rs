//! Getting and putting a buffer's elements.

use std::ops::{Deref, DerefMut, Range};

use super::{Buffer, Cursor};
use crate::{Error, Result};

impl Cursor {
    #[inline]
    fn exhausted(&self, wanted: usize) -> Error {
        Error::Exhausted {
            wanted,
            position: self.position,
            limit: self.limit,
        }
    }

    /// The position, if an element remains. This is the same comparison as the bounds check that
    /// follows it, so the compiler makes only one.
    #[inline]
    fn current(&self) -> Result<usize> {
        if self.position >= self.limit {
            return Err(self.exhausted(1));
        }
        Ok(self.position)
    }

    #[inline]
    fn below_limit(&self, index: usize) -> Result<usize> {
        let limit = self.limit;
        if index >= limit {
            return Err(Error::Index { index, limit });
        }
        Ok(index)
    }

    /// Moves past the next element, and returns its index.
    #[inline]
    pub(super) fn next(&mut self) -> Result<usize> {
        let index = self.position;
        // The compiler moves these stores out of a loop only if they come before the check.
        (self.position, self.remaining) = (index.wrapping_add(1), self.remaining.wrapping_sub(1));
        if index >= self.limit {
            (self.position, self.remaining) = (index, 0);
            return Err(self.exhausted(1));
        }
        Ok(index)
    }

    /// Moves past the next `wanted` elements, and returns their indices.
    #[inline]
    pub(super) fn advance(&mut self, wanted: usize) -> Result<Range<usize>> {
        if wanted > self.remaining {
            return Err(self.exhausted(wanted));
        }
        self.position += wanted;
        self.remaining -= wanted;
        Ok(self.position - wanted..self.position)
    }
}

impl<T, S: Deref<Target = [T]>> Buffer<S> {
    /// The element at the position, which does not move.
    ///
    /// # Errors
    /// If no element remains.
    #[inline]
    pub fn current(&self) -> Result<&T> {
        Ok(&self.storage[..self.cursor.limit][self.cursor.current()?])
    }

    /// The element at the position, which moves past it.
    ///
    /// # Errors
    /// If no element remains.
    #[inline]
    #[doc(alias = "get")]
    pub fn get_next(&mut self) -> Result<&T> {
        Ok(&self.storage[..self.cursor.limit][self.cursor.next()?])
    }

    /// The element at `index`, counted from the start of the buffer.
    ///
    /// # Errors
    /// If `index` is not below the limit.
    #[inline]
    #[doc(alias = "get")]
    pub fn get_at(&self, index: usize) -> Result<&T> {
        Ok(&self.storage[..self.cursor.limit][self.cursor.below_limit(index)?])
    }

    /// Fills `destination` from the position, which moves past what was copied.
    ///
    /// # Errors
    /// If too few elements remain. Nothing is copied then.
    #[inline]
    pub fn get_slice(&mut self, destination: &mut [T]) -> Result<&mut Self>
    where
        T: Copy,
    {
        destination.copy_from_slice(&self.storage[self.cursor.advance(destination.len())?]);
        Ok(self)
    }
}

impl<T: Copy, S: DerefMut<Target = [T]>> Buffer<S> {
    /// [`current`](Self::current), for writing.
    #[inline]
    pub fn current_mut(&mut self) -> Result<&mut T> {
        Ok(&mut self.storage[..self.cursor.limit][self.cursor.current()?])
    }

    /// [`get_next`](Self::get_next), for writing.
    #[inline]
    pub fn get_next_mut(&mut self) -> Result<&mut T> {
        Ok(&mut self.storage[..self.cursor.limit][self.cursor.next()?])
    }

    /// [`get_at`](Self::get_at), for writing.
    #[inline]
    pub fn get_at_mut(&mut self, index: usize) -> Result<&mut T> {
        Ok(&mut self.storage[..self.cursor.limit][self.cursor.below_limit(index)?])
    }

    /// Writes `value` at the position, which moves past it.
    ///
    /// # Errors
    /// If no element remains.
    #[inline]
    pub fn put(&mut self, value: T) -> Result<&mut Self> {
        self.apply(|element| *element = value)
    }

    /// Writes `value` at `index`, counted from the start of the buffer.
    ///
    /// # Errors
    /// If `index` is not below the limit.
    #[inline]
    #[doc(alias = "put")]
    pub fn put_at(&mut self, index: usize, value: T) -> Result<&mut Self> {
        self.apply_at(index, |element| *element = value)
    }

    /// Copies `source` to the position, which moves past it. Passing `&other_buffer` copies that
    /// buffer's remaining elements and leaves its position alone.
    ///
    /// # Errors
    /// If too few elements remain. Nothing is copied then.
    #[inline]
    #[doc(alias = "put")]
    pub fn put_slice(&mut self, source: &[T]) -> Result<&mut Self> {
        self.storage[self.cursor.advance(source.len())?].copy_from_slice(source);
        Ok(self)
    }

    /// Calls `action` on the element at the position, which moves past it.
    ///
    /// # Errors
    /// If no element remains.
    #[inline]
    pub fn apply(&mut self, action: impl FnOnce(&mut T)) -> Result<&mut Self> {
        action(self.get_next_mut()?);
        Ok(self)
    }

    /// Calls `action` on the element at `index`, counted from the start of the buffer.
    ///
    /// # Errors
    /// If `index` is not below the limit.
    #[inline]
    pub fn apply_at(&mut self, index: usize, action: impl FnOnce(&mut T)) -> Result<&mut Self> {
        action(self.get_at_mut(index)?);
        Ok(self)
    }

    /// Calls `action` on each remaining element. The position does not move.
    #[inline]
    #[doc(alias = "forEach")]
    pub fn for_each(&mut self, action: impl FnMut(&mut T)) {
        self.iter_mut().for_each(action);
    }
}
