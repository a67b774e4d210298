//! What every declared struct can do.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr;

use crate::address::checked_slice;
use crate::field::null_element;
use crate::heap::zeroed_box;
use crate::{
    Buffer, Container, Error, Field, Heap, MemoryStack, Result, SliceView, UninitBuffer, View,
};

/// One row of [`NativeStruct::FIELDS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FieldInfo {
    /// The field's name, as declared.
    pub name: &'static str,
    /// Bytes from the start of the struct.
    pub offset: usize,
    /// The size of the field's type, in bytes.
    pub size: usize,
    /// The alignment of the field's type, in bytes.
    pub align: usize,
    dense: bool,
}

/// Describes a field of type `T`.
pub const fn field_info<T: Field>(name: &'static str, offset: usize) -> FieldInfo {
    FieldInfo {
        name,
        offset,
        size: size_of::<T>(),
        align: align_of::<T>(),
        dense: T::DENSE,
    }
}

/// A C struct declared with [`native_struct!`](crate::native_struct!).
///
/// Whatever allocates fails if the capacity overflows or there is no memory left.
///
/// # Safety
/// [`FIELDS`](Self::FIELDS) must be true to the struct. Leave implementing this to the macro.
#[doc(alias = "Struct")]
pub unsafe trait NativeStruct: Field {
    /// The struct's name, as declared.
    const NAME: &'static str;
    /// The fields, in the order of declaration.
    const FIELDS: &'static [FieldInfo];
    /// The size in bytes.
    const SIZEOF: usize = size_of::<Self>();
    /// The alignment in bytes.
    const ALIGNOF: usize = align_of::<Self>();

    /// The size in bytes.
    #[inline]
    fn sizeof(&self) -> usize {
        size_of::<Self>()
    }

    /// The pointer to pass to C.
    #[inline]
    fn address(&self) -> *const Self {
        self
    }

    /// The pointer to pass to C, where C writes the struct.
    #[inline]
    fn address_mut(&mut self) -> *mut Self {
        self
    }

    /// Copies every field of `source`.
    #[inline]
    #[doc(alias = "set")]
    fn set_from(&mut self, source: &Self) -> &mut Self {
        *self = *source;
        self
    }

    /// Zeroes every bit, padding included.
    #[inline]
    fn clear(&mut self) -> &mut Self {
        // SAFETY: `self` is writable, and zeros are a valid `Field`.
        unsafe { self.address_mut().write_bytes(0, 1) };
        self
    }

    /// Whether the pointer `offset` bytes into the struct is null.
    ///
    /// # Errors
    /// If a pointer there would reach past the struct, or into bytes that may be padding.
    #[doc(alias = "isNull")]
    fn is_null(&self, offset: usize) -> Result<bool> {
        let end = offset.saturating_add(size_of::<usize>());
        let holds = |f: &FieldInfo| f.dense && f.offset <= offset && end <= f.offset + f.size;
        let size = size_of::<Self>();
        if !(Self::DENSE && end <= size || Self::FIELDS.iter().any(holds)) {
            return Err(Error::MemberOffset {
                name: Self::NAME,
                size,
                offset,
            });
        }
        // SAFETY: those bytes are inside `self`, and initialised.
        let member = unsafe {
            ptr::from_ref(self)
                .byte_add(offset)
                .cast::<*const u8>()
                .read_unaligned()
        };
        Ok(member.is_null())
    }

    /// Checks the members declared `where non_null`, those of nested structs and arrays included.
    ///
    /// # Errors
    /// Names the first that is null.
    #[inline]
    fn validate(&self) -> Result<()> {
        let Some(path) = self.null_member() else {
            return Ok(());
        };
        Err(Error::NullMember {
            path: format!("{}{path}", Self::NAME),
        })
    }

    /// [`validate`](Self::validate) for a slice, or a buffer's remaining elements.
    #[doc(alias = "StructValidation")]
    fn validate_all(structs: &[Self]) -> Result<()> {
        let Some(path) = null_element(structs) else {
            return Ok(());
        };
        Err(Error::NullMember {
            path: format!("{}{path}", Self::NAME),
        })
    }

    /// One struct on the C heap, which becomes readable through [`Heap::write`].
    #[doc(alias = "memAlloc")]
    fn malloc() -> Result<Heap<MaybeUninit<Self>>> {
        Heap::uninit()
    }

    /// One zeroed struct on the C heap.
    #[doc(alias = "memCalloc")]
    fn calloc() -> Result<Heap<Self>> {
        Heap::zeroed()
    }

    /// One zeroed struct on Rust's heap.
    fn create() -> Result<Box<Self>> {
        let one = Box::into_raw(zeroed_box::<Self>(1)?);
        // SAFETY: a slice of one element has that element's layout.
        Ok(unsafe { Box::from_raw(one.cast()) })
    }

    /// `capacity` structs on the C heap that have yet to be written.
    #[doc(alias = "__checkMalloc")]
    fn malloc_buffer(capacity: usize) -> Result<UninitBuffer<Heap<[MaybeUninit<Self>]>>> {
        Heap::uninit_slice(capacity).map(UninitBuffer::new)
    }

    /// `capacity` zeroed structs on the C heap.
    fn calloc_buffer(capacity: usize) -> Result<Buffer<Heap<[Self]>>> {
        Heap::zeroed_slice(capacity).map(Buffer::new)
    }

    /// `capacity` zeroed structs on Rust's heap.
    fn create_buffer(capacity: usize) -> Result<Buffer<Box<[Self]>>> {
        zeroed_box(capacity).map(Buffer::new)
    }

    /// Runs `body` with [`Frame::malloc`](crate::Frame::malloc) from a new frame of this thread's stack.
    #[inline]
    #[doc(alias = "mallocStack")]
    fn malloc_stack<R>(body: impl FnOnce(&mut MaybeUninit<Self>) -> R) -> Result<R> {
        MemoryStack::with_thread(|frame| frame.malloc().map(body))
    }

    /// Runs `body` with one zeroed struct in a new frame of this thread's stack.
    #[inline]
    #[doc(alias = "callocStack")]
    fn calloc_stack<R>(body: impl FnOnce(&mut Self) -> R) -> Result<R> {
        MemoryStack::with_thread(|frame| frame.calloc().map(body))
    }

    /// [`malloc_stack`](Self::malloc_stack) for `capacity` structs.
    #[inline]
    #[doc(alias = "mallocStack")]
    fn malloc_stack_buffer<R>(
        capacity: usize,
        body: impl FnOnce(UninitBuffer<&mut [MaybeUninit<Self>]>) -> R,
    ) -> Result<R> {
        MemoryStack::with_thread(|frame| frame.malloc_buffer(capacity).map(body))
    }

    /// [`calloc_stack`](Self::calloc_stack) for `capacity` structs.
    #[inline]
    #[doc(alias = "callocStack")]
    fn calloc_stack_buffer<R>(
        capacity: usize,
        body: impl FnOnce(Buffer<&mut [Self]>) -> R,
    ) -> Result<R> {
        MemoryStack::with_thread(|frame| frame.calloc_buffer(capacity).map(body))
    }

    /// The struct in the bytes at `container`'s position.
    ///
    /// # Errors
    /// If the bytes are too few or misaligned. Pass `&mut container` to keep it in that case.
    #[inline]
    #[doc(alias = "__checkContainer")]
    fn view<C: Container>(container: C) -> Result<View<Self, C>> {
        View::new(container)
    }

    /// As many structs as fit in the bytes from `container`'s position, with their own cursor.
    ///
    /// # Errors
    /// If the bytes are misaligned. Pass `&mut container` to keep it in that case.
    #[inline]
    fn view_buffer<C: Container>(container: C) -> Result<Buffer<SliceView<Self, C>>> {
        SliceView::new(container).map(Buffer::new)
    }

    /// The struct at `address`, which the caller still owns.
    ///
    /// # Errors
    /// If `address` is null or misaligned.
    ///
    /// # Safety
    /// Any other address must hold an initialised struct that may be written, and that nothing
    /// else uses or frees during `'a`. Assigning a whole struct may leave its padding uninitialised.
    #[inline]
    #[doc(alias = "create")]
    unsafe fn from_address<'a>(address: *mut Self) -> Result<&'a mut Self> {
        // SAFETY: the caller vouches for what was not checked.
        Ok(unsafe { checked_slice(address, 1)?.cast().as_mut() })
    }

    /// [`from_address`](Self::from_address), except that null gives `None`.
    ///
    /// # Safety
    /// As for `from_address`.
    #[inline]
    #[doc(alias = "createSafe")]
    unsafe fn from_nullable_address<'a>(address: *mut Self) -> Result<Option<&'a mut Self>> {
        // SAFETY: the caller makes the same promise.
        (!address.is_null())
            .then(|| unsafe { Self::from_address(address) })
            .transpose()
    }

    /// The `capacity` structs at `address`, which the caller still owns.
    ///
    /// # Errors
    /// If `address` is null or misaligned, or `capacity` overflows.
    ///
    /// # Safety
    /// As for [`from_address`](Self::from_address), with `capacity` structs in one allocation.
    #[inline]
    #[doc(alias = "create")]
    unsafe fn buffer_from_address<'a>(
        address: *mut Self,
        capacity: usize,
    ) -> Result<Buffer<&'a mut [Self]>> {
        // SAFETY: the caller vouches for what was not checked.
        Ok(Buffer::new(unsafe {
            checked_slice(address, capacity)?.as_mut()
        }))
    }

    /// [`buffer_from_address`](Self::buffer_from_address), except that null gives `None`.
    ///
    /// # Safety
    /// As for `buffer_from_address`.
    #[inline]
    #[doc(alias = "createSafe")]
    unsafe fn buffer_from_nullable_address<'a>(
        address: *mut Self,
        capacity: usize,
    ) -> Result<Option<Buffer<&'a mut [Self]>>> {
        // SAFETY: the caller makes the same promise.
        (!address.is_null())
            .then(|| unsafe { Self::buffer_from_address(address, capacity) })
            .transpose()
    }
}
