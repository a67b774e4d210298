//! Buffers whose memory has not been written yet.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::DerefMut;
use std::{fmt, slice};

use super::{Buffer, Cursor};
use crate::field::zeroed;
use crate::{Field, Result};

/// Memory that an [`UninitBuffer`] can be over: the C heap's, or a stack frame's.
pub trait UninitStorage: Sealed + DerefMut<Target = [MaybeUninit<Self::Element>]> {
    /// The struct.
    type Element: Field;
    /// The same memory, once written.
    type Init: DerefMut<Target = [Self::Element]>;

    /// # Safety
    /// Every element must have been written.
    #[doc(hidden)]
    unsafe fn into_init(self) -> Self::Init;
}

pub trait Sealed {}

impl<T> Sealed for &mut [MaybeUninit<T>] {}

impl<'a, T: Field> UninitStorage for &'a mut [MaybeUninit<T>] {
    type Element = T;
    type Init = &'a mut [T];

    #[inline]
    unsafe fn into_init(self) -> &'a mut [T] {
        // SAFETY: the elements are initialised, and `MaybeUninit<T>` is laid out as `T` is.
        unsafe { slice::from_raw_parts_mut(self.as_mut_ptr().cast(), self.len()) }
    }
}

/// A buffer from `malloc`, which can be written but not read.
///
/// [`flip`](Self::flip) or [`fill_with`](Self::fill_with) turns it into a [`Buffer`].
///
/// ```
/// # mod graphfuse { pub use graphfuse_native as native; }
/// use graphfuse::native::{Error, MemoryStack};
///
/// MemoryStack::with_thread(|frame| {
///     let mut numbers = frame.malloc_buffer::<u32>(3)?;
///     numbers.put(1)?.put(2)?;
///     assert_eq!(numbers.flip()[..], [1, 2]);
///     Ok::<(), Error>(())
/// })?;
/// # Ok::<(), Error>(())
/// ```
pub struct UninitBuffer<S> {
    storage: S,
    /// The elements before the position are initialised, and the limit is the capacity.
    cursor: Cursor,
}

impl<S: UninitStorage> UninitBuffer<S> {
    #[inline]
    pub(crate) fn new(storage: S) -> Self {
        Self {
            cursor: Cursor::new(0, storage.len()),
            storage,
        }
    }

    /// How many elements the memory holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.cursor.limit
    }

    /// How many elements have been put.
    #[inline]
    pub fn position(&self) -> usize {
        self.cursor.position
    }

    /// Writes the next element.
    ///
    /// # Errors
    /// If the buffer is full.
    #[inline]
    pub fn put(&mut self, value: S::Element) -> Result<&mut Self> {
        self.storage[..self.cursor.limit][self.cursor.next()?].write(value);
        Ok(self)
    }

    /// Writes the next elements.
    ///
    /// # Errors
    /// If they do not all fit. Nothing is written then.
    #[inline]
    pub fn put_slice(&mut self, source: &[S::Element]) -> Result<&mut Self> {
        let slots = &mut self.storage[self.cursor.advance(source.len())?];
        for (slot, value) in slots.iter_mut().zip(source) {
            slot.write(*value);
        }
        Ok(self)
    }

    /// A buffer in which the elements put so far remain. The rest of the capacity is zeroed, since
    /// raising the limit makes it readable.
    #[inline]
    pub fn flip(self) -> Buffer<S::Init> {
        let cursor = Cursor::new(0, self.position());
        Buffer {
            cursor,
            ..self.fill_with(|_| zeroed())
        }
    }

    /// Writes each element not yet put with `element(index)`. All of the new buffer remains.
    #[inline]
    pub fn fill_with(mut self, mut element: impl FnMut(usize) -> S::Element) -> Buffer<S::Init> {
        let position = self.position();
        for (index, slot) in self.storage.iter_mut().enumerate().skip(position) {
            slot.write(element(index));
        }
        // SAFETY: the elements before the position were put, and the loop wrote the others.
        unsafe { self.assume_init() }
    }

    /// The address of the element at the position, for C to write through.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut S::Element {
        self.storage[self.cursor.position..].as_mut_ptr().cast()
    }

    /// Makes the buffer readable once C has written it. All of the new buffer remains.
    ///
    /// # Safety
    /// Every element up to the capacity must have been written.
    #[inline]
    pub unsafe fn assume_init(self) -> Buffer<S::Init> {
        // SAFETY: the caller makes the same promise.
        Buffer::new(unsafe { self.storage.into_init() })
    }
}

impl<S: UninitStorage> fmt::Debug for UninitBuffer<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UninitBuffer")
            .field("position", &self.position())
            .field("capacity", &self.capacity())
            .finish()
    }
}
