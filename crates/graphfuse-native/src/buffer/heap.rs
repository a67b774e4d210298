//! Buffers on the C heap.
#![allow(unsafe_code)]

use super::Buffer;
use crate::address::checked_slice;
use crate::{Field, Heap, Result};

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
