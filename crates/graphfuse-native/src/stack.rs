//! A stack of frames for short-lived structs.
#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::{fmt, slice};

use crate::address::array_layout;
use crate::heap::{MALLOC_ALIGN, allocate};
use crate::{Buffer, Error, Field, Result, UninitBuffer};

/// A fixed block of memory that hands out structs by moving a pointer.
///
/// Memory comes from a [`Frame`], and returns to the stack when the frame's closure ends or
/// panics. As in LWJGL, the stack grows downwards and rounds each address down to the struct's
/// alignment.
///
/// ```
/// # mod graphfuse { pub use graphfuse_native as native; }
/// use graphfuse::native::{Error, MemoryStack};
///
/// let stack = MemoryStack::new(1024)?;
/// stack.push(|outer| {
///     let total = outer.calloc::<u64>()?;
///     outer.push(|inner| {
///         *total += inner.malloc_buffer(4)?.fill_with(|i| i as u64).iter().sum::<u64>();
///         Ok::<(), Error>(())
///     })?;
///     assert_eq!((*total, stack.pointer()), (6, 1016));
///     Ok::<(), Error>(())
/// })?;
/// # Ok::<(), Error>(())
/// ```
pub struct MemoryStack {
    /// Raw, so that moving or borrowing the stack says nothing about the structs in it.
    base: NonNull<u8>,
    /// The free bytes, less `LEVEL` for each open frame. One store thus opens or ends a frame, and
    /// every state of an inner frame is below every state of an outer one.
    state: Cell<i64>,
    size: usize,
}

const LEVEL: i64 = 1 << 32;

// SAFETY: the stack owns its block, and cannot move while a frame borrows it.
unsafe impl Send for MemoryStack {}

thread_local! {
    static THREAD_STACK: MemoryStack = MemoryStack::default();
}

impl MemoryStack {
    /// The size in bytes of each thread's stack, and of [`MemoryStack::default`].
    pub const DEFAULT_SIZE: usize = 64 * 1024;

    /// The largest size, just under 4 GiB.
    pub const MAX_SIZE: usize = crate::error::MAX_STACK_SIZE;

    /// A stack of `size` bytes.
    ///
    /// # Errors
    /// If `size` is above [`MAX_SIZE`](Self::MAX_SIZE) or the allocation fails.
    #[doc(alias = "create")]
    pub fn new(size: usize) -> Result<Self> {
        if size > Self::MAX_SIZE {
            return Err(Error::StackTooLarge { size });
        }
        let base = allocate::<u8>(size, false)?.cast();
        Ok(Self {
            base,
            state: Cell::new(size as i64),
            size,
        })
    }

    /// Runs `body` in a new frame of this thread's stack. Calls may nest.
    #[inline]
    #[doc(alias("stackPush", "stackGet", "stackPop"))]
    pub fn with_thread<R>(body: impl FnOnce(&Frame<'_>) -> R) -> R {
        #[cold]
        #[inline(never)]
        fn fill(spare: &mut Option<MemoryStack>) -> &MemoryStack {
            spare.get_or_insert_default()
        }

        let mut spare = None;
        let stack = match THREAD_STACK.try_with(std::ptr::from_ref) {
            // SAFETY: the thread's destructors run one at a time, so not during this call.
            Ok(stack) => unsafe { &*stack },
            // Another thread-local's destructor is calling, after this one's has run.
            Err(_) => fill(&mut spare),
        };
        stack.push(body)
    }

    /// Runs `body` in a new frame, inside any that are open.
    #[inline]
    #[doc(alias("pop", "close"))]
    pub fn push<R>(&self, body: impl FnOnce(&Frame<'_>) -> R) -> R {
        let state_before = self.state.get();
        let state = state_before - LEVEL;
        self.state.set(state);
        let floor = state & -LEVEL;
        // Frames exist only here, so they end in the reverse order of their start.
        let frame = Frame {
            stack: self,
            origin: self.base.as_ptr().wrapping_sub(floor as usize),
            state: Cell::new(state),
            state_before,
            floor,
        };
        body(&frame)
    }

    /// The size in bytes.
    #[inline]
    #[doc(alias = "getSize")]
    pub fn size(&self) -> usize {
        self.size
    }

    /// How many bytes are free, which is also the offset of the latest allocation.
    #[inline]
    #[doc(alias = "getPointer")]
    pub fn pointer(&self) -> usize {
        self.state.get() as u32 as usize
    }

    /// How many frames are open.
    #[inline]
    #[doc(alias = "getFrameIndex")]
    pub fn frame_index(&self) -> usize {
        frames_in(self.state.get())
    }
}

/// A stack of [`DEFAULT_SIZE`](Self::DEFAULT_SIZE) bytes. Like `Box::new`, it aborts if there is no
/// memory for it.
impl Default for MemoryStack {
    fn default() -> Self {
        Self::new(Self::DEFAULT_SIZE)
            .unwrap_or_else(|_| handle_alloc_error(Layout::new::<[u8; Self::DEFAULT_SIZE]>()))
    }
}

impl Drop for MemoryStack {
    fn drop(&mut self) {
        // SAFETY: `new` took the block from the C heap, and no frame outlives the stack.
        unsafe { libc::free(self.base.as_ptr().cast()) }
    }
}

impl fmt::Debug for MemoryStack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStack")
            .field("size", &self.size)
            .field("pointer", &self.pointer())
            .field("frame_index", &self.frame_index())
            .finish()
    }
}

/// An open frame of a [`MemoryStack`]. What it allocates borrows it, and so cannot outlive it.
///
/// Each allocation fails if the stack is full, or if a frame inside this one is open.
pub struct Frame<'stack> {
    stack: &'stack MemoryStack,
    /// The address that state 0 would stand for: adding one of this frame's states gives its top.
    origin: *mut u8,
    /// The stack's state while this frame is the innermost. This copy can stay in a register, so an
    /// allocation does not wait for the store of the one before it.
    state: Cell<i64>,
    state_before: i64,
    /// The state in which this frame is the innermost and no byte is free.
    floor: i64,
}

#[allow(
    clippy::mut_from_ref,
    reason = "each call returns bytes that no other has"
)]
impl Frame<'_> {
    /// The stack that this frame is on.
    #[inline]
    pub fn stack(&self) -> &MemoryStack {
        self.stack
    }

    /// Runs `body` in a frame inside this one. This frame's structs stay usable there.
    #[inline]
    pub fn push<R>(&self, body: impl FnOnce(&Frame<'_>) -> R) -> R {
        self.stack.push(body)
    }

    /// One struct, which becomes readable through [`MaybeUninit::write`].
    #[inline]
    #[doc(alias = "mallocStack")]
    pub fn malloc<T: Field>(&self) -> Result<&mut MaybeUninit<T>> {
        // SAFETY: the bytes fit a `T`, and are the caller's alone until the frame ends.
        Ok(unsafe {
            self.allocate(size_of::<T>(), align_of::<T>())?
                .cast()
                .as_mut()
        })
    }

    /// One struct with all its bits zero.
    #[inline]
    #[doc(alias = "callocStack")]
    pub fn calloc<T: Field>(&self) -> Result<&mut T> {
        Ok(&mut self.zeroed(1, 1)?[0])
    }

    /// `capacity` structs that have yet to be written.
    #[inline]
    pub fn malloc_buffer<T: Field>(
        &self,
        capacity: usize,
    ) -> Result<UninitBuffer<&mut [MaybeUninit<T>]>> {
        let size = array_layout::<T>(capacity)?.size();
        let start = self.allocate(size, align_of::<T>())?.cast().as_ptr();
        // SAFETY: as in `malloc`, for `capacity` elements.
        Ok(UninitBuffer::new(unsafe {
            slice::from_raw_parts_mut(start, capacity)
        }))
    }

    /// `capacity` structs with all their bits zero.
    #[inline]
    pub fn calloc_buffer<T: Field>(&self, capacity: usize) -> Result<Buffer<&mut [T]>> {
        self.zeroed(capacity, 1).map(Buffer::new)
    }

    /// `size` zeroed bytes, to use as a [`Container`](crate::Container). As in LWJGL, they are
    /// aligned for a pointer.
    #[inline]
    pub fn calloc_bytes(&self, size: usize) -> Result<Buffer<&mut [u8]>> {
        self.zeroed(size, align_of::<usize>()).map(Buffer::new)
    }

    /// `capacity` zeroed elements, aligned for `T` and to `align`.
    #[inline]
    fn zeroed<T: Field>(&self, capacity: usize, align: usize) -> Result<&mut [T]> {
        let size = array_layout::<T>(capacity)?.size();
        let start = self.allocate(size, align.max(align_of::<T>()))?.cast::<T>();
        // SAFETY: as in `malloc`, for `capacity` elements, and zeros are a valid `Field`.
        unsafe {
            start.write_bytes(0, capacity);
            Ok(slice::from_raw_parts_mut(start.as_ptr(), capacity))
        }
    }

    /// `size` is at most `isize::MAX`, and `align` is a type's alignment.
    ///
    /// The errors are built in place, because a call would force the frame out of registers.
    #[inline]
    fn allocate(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        let stack = self.stack;
        if stack.state.get() < self.floor {
            // The inner frame would take the bytes back when it ends.
            return refuse(Error::OuterFrame {
                frame: frames_in(self.floor),
                innermost: stack.frame_index(),
            });
        }
        // Any larger size fails just the same, and could make the subtraction wrap.
        let mut state = self.state.get() - (size as i64).min(LEVEL);
        state -= if align <= MALLOC_ALIGN {
            state & (align as i64 - 1)
        } else {
            state.wrapping_add(self.origin.addr() as i64) & (align as i64 - 1)
        };
        if state < self.floor {
            return refuse(Error::StackFull {
                size,
                align,
                free: stack.pointer(),
                capacity: stack.size,
            });
        }
        self.state.set(state);
        stack.state.set(state);
        // SAFETY: this is `base` plus the bytes that are still free, so it is in the block.
        Ok(unsafe { NonNull::new_unchecked(self.origin.wrapping_add(state as usize)) })
    }
}

impl fmt::Debug for Frame<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frame")
            .field("index", &frames_in(self.floor))
            .field("stack", self.stack)
            .finish()
    }
}

impl Drop for Frame<'_> {
    #[inline]
    fn drop(&mut self) {
        self.stack.state.set(self.state_before);
    }
}

#[inline]
fn frames_in(state: i64) -> usize {
    -state.div_euclid(LEVEL) as usize
}

/// `Err`, for a branch that is rarely taken.
#[inline(always)]
fn refuse<T>(error: Error) -> Result<T> {
    #[cold]
    #[inline]
    fn unlikely() {}

    unlikely();
    Err(error)
}
