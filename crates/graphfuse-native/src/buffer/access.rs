//! Getting and putting a buffer's elements.

use std::ops::{Deref, DerefMut, Range};

use super::{Buffer, Cursor};
use crate::{Error, Result};

impl Cursor {
    /// The position, if at least `wanted` elements remain.
    #[inline]
    fn require(&self, wanted: usize) -> Result<usize> {
        let (position, limit) = (self.position(), self.limit);
        if wanted > self.remaining {
            return Err(Error::Exhausted {
                wanted,
                position,
                limit,
            });
        }
        Ok(position)
    }

    /// Moves past the next `wanted` elements, and returns their indices.
    #[inline]
    pub(super) fn advance(&mut self, wanted: usize) -> Result<Range<usize>> {
        let position = self.require(wanted)?;
        self.remaining -= wanted;
        Ok(position..position + wanted)
    }

    #[inline]
    pub(super) fn next(&mut self) -> Result<usize> {
        let index = self.require(1);
        // A store on both paths is one that the compiler can move out of a loop.
        self.remaining = self.remaining.saturating_sub(1);
        index
    }
}

impl<T, S: Deref<Target = [T]>> Buffer<S> {
    /// The element at the position, which does not move.
    ///
    /// # Errors
    /// If no element remains.
    #[inline]
    pub fn current(&self) -> Result<&T> {
        Ok(&self.storage[..self.cursor.limit][self.cursor.require(1)?])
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
        let limit = self.cursor.limit;
        self.storage[..limit]
            .get(index)
            .ok_or(Error::Index { index, limit })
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
        Ok(&mut self.storage[..self.cursor.limit][self.cursor.require(1)?])
    }

    /// [`get_next`](Self::get_next), for writing.
    #[inline]
    pub fn get_next_mut(&mut self) -> Result<&mut T> {
        Ok(&mut self.storage[..self.cursor.limit][self.cursor.next()?])
    }

    /// [`get_at`](Self::get_at), for writing.
    #[inline]
    pub fn get_at_mut(&mut self, index: usize) -> Result<&mut T> {
        let limit = self.cursor.limit;
        self.storage[..limit]
            .get_mut(index)
            .ok_or(Error::Index { index, limit })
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
    pub fn put_at(&mut self, index: usize, value: T) -> Result<&mut Self> {
        self.apply_at(index, |element| *element = value)
    }

    /// Copies `source` to the position, which moves past it. Passing `&other_buffer` copies that
    /// buffer's remaining elements and leaves its position alone.
    ///
    /// # Errors
    /// If too few elements remain. Nothing is copied then.
    #[inline]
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
