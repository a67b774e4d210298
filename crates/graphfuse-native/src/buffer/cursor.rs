//! Moving a buffer's position, limit and mark.

use std::ops::{Deref, DerefMut};

use super::{Buffer, Cursor};
use crate::{Error, Result};

impl<T, S: Deref<Target = [T]>> Buffer<S> {
    /// How many elements the memory holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.storage.len()
    }

    /// The index of the next element to get or put.
    #[inline]
    pub fn position(&self) -> usize {
        self.cursor.position
    }

    /// The index of the first element that may not be used.
    #[inline]
    pub fn limit(&self) -> usize {
        self.cursor.limit
    }

    /// How many elements lie between the position and the limit.
    #[inline]
    pub fn remaining(&self) -> usize {
        self.cursor.remaining
    }

    /// Whether the position is below the limit.
    #[inline]
    #[doc(alias = "hasRemaining")]
    pub fn has_remaining(&self) -> bool {
        self.cursor.remaining > 0
    }

    /// Moves the position, and discards a mark beyond it.
    ///
    /// # Errors
    /// If `position` is past the limit.
    #[inline]
    pub fn set_position(&mut self, position: usize) -> Result<&mut Self> {
        let Cursor { mark, limit, .. } = self.cursor;
        if position > limit {
            return Err(Error::Position { position, limit });
        }
        self.cursor = Cursor::new(position, limit);
        self.cursor.mark = mark.filter(|&mark| mark <= position);
        Ok(self)
    }

    /// Moves the limit. A position beyond it moves back to it, and a mark beyond it is discarded.
    ///
    /// # Errors
    /// If `limit` is past the capacity.
    #[inline]
    pub fn set_limit(&mut self, limit: usize) -> Result<&mut Self> {
        let capacity = self.capacity();
        if limit > capacity {
            return Err(Error::Limit { limit, capacity });
        }
        let position = self.position().min(limit);
        self.cursor.limit = limit;
        self.set_position(position)
    }

    /// Remembers the position for [`reset`](Self::reset).
    #[inline]
    pub fn mark(&mut self) -> &mut Self {
        self.cursor.mark = Some(self.cursor.position);
        self
    }

    /// Moves the position back to the mark, which stays.
    ///
    /// # Errors
    /// If there is no mark.
    #[inline]
    pub fn reset(&mut self) -> Result<&mut Self> {
        let (position, limit) = (self.position(), self.limit());
        self.set_position(self.cursor.mark.ok_or(Error::NoMark { position, limit })?)
    }

    /// Makes the whole capacity remain, and discards the mark. The elements do not change.
    #[inline]
    pub fn clear(&mut self) -> &mut Self {
        self.cursor = Cursor::new(0, self.capacity());
        self
    }

    /// Makes the elements before the position remain, and discards the mark.
    #[inline]
    pub fn flip(&mut self) -> &mut Self {
        self.cursor = Cursor::new(0, self.cursor.position);
        self
    }

    /// Moves the position to 0, and discards the mark.
    #[inline]
    pub fn rewind(&mut self) -> &mut Self {
        self.cursor = Cursor::new(0, self.cursor.limit);
        self
    }
}

impl<T: Copy, S: DerefMut<Target = [T]>> Buffer<S> {
    /// Moves the remaining elements to the start, ready for more to be put after them: the
    /// position follows them, the limit is the capacity, and the mark is discarded.
    pub fn compact(&mut self) -> &mut Self {
        let kept = self.remaining();
        self.storage.copy_within(self.cursor.range(), 0);
        self.cursor = Cursor::new(kept, self.capacity());
        self
    }
}
