//! Structs that live in a container's bytes.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::{fmt, slice};

use crate::address::check_aligned;
use crate::field::zero_gaps_of_each;
use crate::{Buffer, Container, ContainerMut, Error, Field, Result};

/// The memory of a [`Buffer`] over a container, from
/// [`NativeStruct::view_buffer`](crate::NativeStruct::view_buffer).
#[derive(Clone)]
pub struct SliceView<T, C> {
    container: C,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Field, C: Container> SliceView<T, C> {
    /// Views as many elements as fit.
    #[inline]
    pub(crate) fn new(container: C) -> Result<Self> {
        let len = container
            .bytes()
            .len()
            .checked_div(size_of::<T>())
            .unwrap_or(0);
        Self::with_len(container, len)
    }

    #[inline]
    fn with_len(container: C, len: usize) -> Result<Self> {
        let bytes = container.bytes();
        let (remaining, size) = (bytes.len(), len * size_of::<T>());
        if remaining < size {
            return Err(Error::ContainerTooShort { remaining, size });
        }
        // An empty `Vec<u8>` has the address 1, which is no reason to refuse it.
        if len > 0 {
            check_aligned(bytes.as_ptr().cast::<T>())?;
        }
        Ok(Self {
            container,
            len,
            element: PhantomData,
        })
    }

    /// Where `len` elements start in `bytes`. `Container` is a safe trait, so its bytes are checked
    /// on each use; the compiler lifts that out of loops.
    #[inline]
    fn start(bytes: *const [u8], len: usize) -> *const T {
        let start = if len == 0 {
            std::ptr::dangling()
        } else {
            bytes.cast::<T>()
        };
        let fits = start.is_aligned() & (len * size_of::<T>() <= bytes.len());
        assert!(fits, "the container's bytes moved or shrank under a view");
        start
    }
}

impl<T: Field, C: ContainerMut> SliceView<T, C> {
    /// Lends the elements, then zeroes their padding: assigning a struct may leave its padding
    /// uninitialised, and the container's owner can read every byte.
    fn edit<R>(&mut self, action: impl FnOnce(&mut [T]) -> R) -> R {
        struct ZeroGaps<T: Field>(*mut T, usize);

        impl<T: Field> Drop for ZeroGaps<T> {
            fn drop(&mut self) {
                let (start, size) = (self.0.cast::<MaybeUninit<u8>>(), self.1 * size_of::<T>());
                // SAFETY: these are the bytes that `edit` borrows, and its loan of them is over.
                zero_gaps_of_each::<T>(unsafe { slice::from_raw_parts_mut(start, size) });
            }
        }

        const {
            assert!(
                T::GAPS_KNOWN,
                "a struct with a field that is not `Field::DENSE` is read-only in a byte container"
            );
        }
        let bytes: *mut [u8] = self.container.bytes_mut();
        let elements = ZeroGaps(Self::start(bytes, self.len).cast_mut(), self.len);
        // SAFETY: as in `deref`. The guard initialises the padding again, even on a panic.
        action(unsafe { slice::from_raw_parts_mut(elements.0, elements.1) })
    }
}

impl<T: Field, C: Container> Deref for SliceView<T, C> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        let start = Self::start(self.container.bytes(), self.len);
        // SAFETY: the elements are aligned and inside the borrowed bytes, and any bytes are a `Field`.
        unsafe { slice::from_raw_parts(start, self.len) }
    }
}

impl<T: Field, C: ContainerMut> DerefMut for SliceView<T, C> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        const {
            assert!(
                T::DENSE,
                "a struct with padding is written into a byte container through `edit`"
            );
        }
        let bytes: *mut [u8] = self.container.bytes_mut();
        // SAFETY: as in `deref`, and whatever is written to a dense `T` is initialised bytes.
        unsafe { slice::from_raw_parts_mut(Self::start(bytes, self.len).cast_mut(), self.len) }
    }
}

impl<T: Field + fmt::Debug, C: Container> fmt::Debug for SliceView<T, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: Field, C: Container> Buffer<SliceView<T, C>> {
    /// The container, which shows every write made through the buffer.
    #[inline]
    #[doc(alias = "__getContainer")]
    pub fn container(&self) -> &C {
        &self.storage.container
    }

    /// Ends the view and returns the container.
    #[inline]
    pub fn into_container(self) -> C {
        self.storage.container
    }
}

impl<T: Field, C: ContainerMut> Buffer<SliceView<T, C>> {
    /// The container's bytes, for writes that the buffer then shows.
    #[inline]
    pub fn container_bytes_mut(&mut self) -> &mut [u8] {
        self.storage.container.bytes_mut()
    }

    /// Writes structs that have padding, as [`View::edit`] does. The buffer keeps the position,
    /// limit and mark that `action` leaves. The padding of the whole capacity is zeroed, so make
    /// many writes in one call.
    pub fn edit<R>(&mut self, action: impl FnOnce(&mut Buffer<&mut [T]>) -> R) -> R {
        let cursor = &mut self.cursor;
        self.storage.edit(|storage| {
            let capacity = storage.len();
            let mut buffer = Buffer {
                storage,
                cursor: *cursor,
            };
            let result = action(&mut buffer);
            // `action` could have swapped in a buffer of another size.
            if buffer.limit() <= capacity {
                *cursor = buffer.cursor;
            }
            result
        })
    }
}

/// One struct in a container's bytes, from [`NativeStruct::view`](crate::NativeStruct::view).
///
/// It owns the container, or the borrow of it, and dereferences to the struct.
#[derive(Clone)]
pub struct View<T, C>(SliceView<T, C>);

impl<T: Field, C: Container> View<T, C> {
    #[inline]
    pub(crate) fn new(container: C) -> Result<Self> {
        SliceView::with_len(container, 1).map(Self)
    }

    /// The container, which shows every write made through the view.
    #[inline]
    #[doc(alias = "__getContainer")]
    pub fn container(&self) -> &C {
        &self.0.container
    }

    /// Ends the view and returns the container.
    #[inline]
    pub fn into_container(self) -> C {
        self.0.container
    }
}

impl<T: Field, C: ContainerMut> View<T, C> {
    /// The container's bytes, for writes that the view then shows.
    #[inline]
    pub fn container_bytes_mut(&mut self) -> &mut [u8] {
        self.0.container.bytes_mut()
    }

    /// Writes a struct that has padding, and then zeroes the padding.
    ///
    /// ```
    /// # use graphfuse_native::{ByteBuffer, NativeStruct, native_struct};
    /// native_struct! { struct Padded { tag: u8, word: u64 } }
    ///
    /// let mut view = Padded::view(ByteBuffer::allocate(16).unwrap()).unwrap();
    /// view.edit(|padded| padded.tag = 1);
    /// ```
    ///
    /// Writing such a struct directly does not build, because it could leave uninitialised bytes
    /// in the container:
    ///
    /// ```compile_fail,E0080
    /// # use graphfuse_native::{ByteBuffer, NativeStruct, native_struct};
    /// # native_struct! { struct Padded { tag: u8, word: u64 } }
    /// let mut view = Padded::view(ByteBuffer::allocate(16).unwrap()).unwrap();
    /// view.tag = 1;
    /// ```
    ///
    /// Nor does `edit`, if a field such as a union has gaps that its type does not reveal:
    ///
    /// ```compile_fail,E0080
    /// # use graphfuse_native::{ByteBuffer, Field, NativeStruct, native_struct};
    /// #[derive(Clone, Copy, Debug)]
    /// struct Opaque(u8, u32);
    /// unsafe impl Field for Opaque {}
    /// native_struct! { struct Padded { tag: u8, word: Opaque } }
    ///
    /// let mut view = Padded::view(ByteBuffer::allocate(16).unwrap()).unwrap();
    /// view.edit(|padded| padded.tag = 1);
    /// ```
    pub fn edit<R>(&mut self, action: impl FnOnce(&mut T) -> R) -> R {
        self.0.edit(|elements| action(&mut elements[0]))
    }
}

impl<T: Field, C: Container> Deref for View<T, C> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0[0]
    }
}

impl<T: Field, C: ContainerMut> DerefMut for View<T, C> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0[0]
    }
}

impl<T: Field + fmt::Debug, C: Container> fmt::Debug for View<T, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
