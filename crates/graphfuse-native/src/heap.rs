//! Owned memory, from C's allocator or Rust's.
#![allow(unsafe_code)]

use std::alloc::Layout;
use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};

use crate::address::{array_layout, checked_slice};
use crate::buffer::{Sealed, UninitStorage};
use crate::{Buffer, Error, Field, Result};

/// A struct, or a slice of them, on the C heap: a `Box` that C's `free` can release.
///
/// [`NativeStruct::malloc`](crate::NativeStruct::malloc) and its siblings make one. Dropping it
/// frees the memory.
#[doc(alias = "NativeResource")]
pub struct Heap<T: ?Sized>(NonNull<T>);

// SAFETY: a `Heap` is the only owner of its value, and `free` may be called from any thread.
unsafe impl<T: ?Sized + Send> Send for Heap<T> {}
// SAFETY: `&Heap<T>` gives only `&T`.
unsafe impl<T: ?Sized + Sync> Sync for Heap<T> {}

/// What `malloc` aligns to on every supported platform, for a block at least this large.
pub(crate) const MALLOC_ALIGN: usize = 2 * size_of::<usize>();

/// Room for `capacity` elements on the C heap, aligned to at least `MALLOC_ALIGN`.
pub(crate) fn allocate<T>(capacity: usize, zeroed: bool) -> Result<NonNull<[T]>> {
    let layout = array_layout::<T>(capacity)?;
    // Smaller blocks may be less aligned, and an empty one may be null.
    let size = layout.size().max(MALLOC_ALIGN);
    let start = match (layout.align() <= MALLOC_ALIGN, zeroed) {
        // SAFETY: `malloc` accepts any size.
        (true, false) => unsafe { libc::malloc(size) },
        // SAFETY: `calloc` accepts any size.
        (true, true) => unsafe { libc::calloc(1, size) },
        (false, _) => allocate_aligned(size, layout.align(), zeroed),
    };
    let start = NonNull::new(start.cast()).ok_or_else(|| out_of_memory(layout))?;
    Ok(NonNull::slice_from_raw_parts(start, capacity))
}

#[cfg(unix)]
fn allocate_aligned(size: usize, align: usize, zeroed: bool) -> *mut libc::c_void {
    let mut start = ptr::null_mut();
    // SAFETY: `start` is writable, and a bad size or alignment is only an error code.
    if unsafe { libc::posix_memalign(&mut start, align, size) } != 0 {
        return ptr::null_mut();
    }
    if zeroed {
        // SAFETY: the block has `size` bytes.
        unsafe { start.cast::<u8>().write_bytes(0, size) };
    }
    start
}

/// Windows has no over-aligned block that `free` accepts.
#[cfg(not(unix))]
fn allocate_aligned(_size: usize, _align: usize, _zeroed: bool) -> *mut libc::c_void {
    ptr::null_mut()
}

fn out_of_memory(layout: Layout) -> Error {
    Error::OutOfMemory {
        size: layout.size(),
        align: layout.align(),
    }
}

/// `capacity` zeroed elements from Rust's allocator, which `vec!` would abort over.
pub(crate) fn zeroed_box<T: Field>(capacity: usize) -> Result<Box<[T]>> {
    let layout = array_layout::<T>(capacity)?;
    let start = if layout.size() == 0 {
        NonNull::<T>::dangling()
    } else {
        // SAFETY: the size is not zero.
        let start = unsafe { std::alloc::alloc_zeroed(layout) };
        NonNull::new(start.cast()).ok_or_else(|| out_of_memory(layout))?
    };
    // SAFETY: the block has the layout that `Box` frees it with, and zeros are a valid `Field`.
    Ok(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(start.as_ptr(), capacity)) })
}

impl<T: ?Sized> Heap<T> {
    /// Frees the memory now, as dropping it would.
    #[doc(alias("close", "memFree"))]
    pub fn free(self) {}

    /// Hands ownership to C, which releases it with `free`.
    #[must_use = "the memory leaks unless the address is freed"]
    pub fn into_raw(self) -> *mut T {
        ManuallyDrop::new(self).0.as_ptr()
    }
}

impl<T: Field> Heap<T> {
    /// Takes ownership from C.
    ///
    /// # Errors
    /// If `address` is null or misaligned. The caller still owns it then.
    ///
    /// # Safety
    /// Any other address must come from [`into_raw`](Self::into_raw) or C's allocator and hold an
    /// initialised `T`. Nothing else may use or free it afterwards.
    pub unsafe fn from_raw(address: *mut T) -> Result<Self> {
        Ok(Self(checked_slice(address, 1)?.cast()))
    }

    pub(crate) fn zeroed() -> Result<Self> {
        Ok(Self(allocate::<T>(1, true)?.cast()))
    }
}

impl<T: Field> Heap<MaybeUninit<T>> {
    pub(crate) fn uninit() -> Result<Self> {
        Ok(Self(allocate::<T>(1, false)?.cast()))
    }

    /// Initialises the struct, which makes it readable.
    pub fn write(mut self, value: T) -> Heap<T> {
        *self = MaybeUninit::new(value);
        // SAFETY: it has just been written.
        unsafe { self.assume_init() }
    }

    /// Makes the struct readable once C has written it through `as_mut_ptr`.
    ///
    /// # Safety
    /// Every field must have been written.
    pub unsafe fn assume_init(self) -> Heap<T> {
        Heap(ManuallyDrop::new(self).0.cast())
    }
}

impl<T: Field> Heap<[T]> {
    pub(crate) fn zeroed_slice(capacity: usize) -> Result<Self> {
        allocate(capacity, true).map(Self)
    }
}

impl<T: Field> Heap<[MaybeUninit<T>]> {
    pub(crate) fn uninit_slice(capacity: usize) -> Result<Self> {
        allocate(capacity, false).map(Self)
    }

    /// # Safety
    /// Every element must have been written.
    pub(crate) unsafe fn assume_all_init(self) -> Heap<[T]> {
        let elements = ManuallyDrop::new(self).0;
        Heap(NonNull::slice_from_raw_parts(
            elements.cast(),
            elements.len(),
        ))
    }
}

impl<T> Sealed for Heap<[MaybeUninit<T>]> {}

impl<T: Field> UninitStorage for Heap<[MaybeUninit<T>]> {
    type Element = T;
    type Init = Heap<[T]>;

    #[inline]
    unsafe fn into_init(self) -> Heap<[T]> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.assume_all_init() }
    }
}

impl<T: Field> Buffer<Heap<[T]>> {
    /// Frees the memory now, as dropping the buffer would.
    #[doc(alias("close", "memFree"))]
    pub fn free(self) {}

    /// Hands the whole capacity to C, which releases it with `free`. The address is that of
    /// element 0, whatever the position.
    #[must_use = "the memory leaks unless the address is freed"]
    pub fn into_raw(self) -> *mut T {
        self.into_storage().into_raw().cast()
    }

    /// Takes ownership of `capacity` elements from C.
    ///
    /// # Errors
    /// If `address` is null or misaligned, or `capacity` overflows. The caller still owns it then.
    ///
    /// # Safety
    /// As for [`Heap::from_raw`], with `capacity` initialised elements.
    pub unsafe fn from_raw(address: *mut T, capacity: usize) -> Result<Self> {
        Ok(Self::new(Heap(checked_slice(address, capacity)?)))
    }
}

impl<T: ?Sized> Deref for Heap<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: every constructor gives a valid `T` that only `self` owns.
        unsafe { self.0.as_ref() }
    }
}

impl<T: ?Sized> DerefMut for Heap<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { self.0.as_mut() }
    }
}

impl<T: ?Sized> Drop for Heap<T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the block is from C's allocator. Its contents are `Copy`, so need no drop.
        unsafe { libc::free(self.0.as_ptr().cast()) }
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for Heap<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
