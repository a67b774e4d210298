//! The checks that come before memory is treated as structs.

use std::alloc::Layout;
use std::ptr::NonNull;

use crate::{Error, Result};

/// The size and alignment of `capacity` elements.
#[inline]
pub(crate) fn array_layout<T>(capacity: usize) -> Result<Layout> {
    let size = size_of::<T>();
    Layout::array::<T>(capacity).map_err(|_| Error::CapacityOverflow { capacity, size })
}

#[inline]
pub(crate) fn check_aligned<T>(address: *const T) -> Result<()> {
    if address.is_aligned() {
        return Ok(());
    }
    Err(Error::Misaligned {
        address: address.addr(),
        align: align_of::<T>(),
    })
}

/// Checks all that can be checked about `capacity` elements at a foreign address.
#[inline]
pub(crate) fn checked_slice<T>(address: *mut T, capacity: usize) -> Result<NonNull<[T]>> {
    let start = NonNull::new(address).ok_or(Error::NullAddress)?;
    check_aligned(address)?;
    array_layout::<T>(capacity)?;
    Ok(NonNull::slice_from_raw_parts(start, capacity))
}
