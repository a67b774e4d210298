//! Bytes that structs can be viewed in.

use std::ops::{Deref, DerefMut};

use crate::{Buffer, Heap, Result};

/// An owner or borrower of bytes: a [`ByteBuffer`], `Vec<u8>`, `Arc<[u8]>`, `&[u8]`, a memory map,
/// or a reference to one of them.
///
/// A view over a container panics if the container's bytes later shrink or lose their alignment,
/// which none of those types does.
pub trait Container {
    /// The bytes from the container's position on.
    fn bytes(&self) -> &[u8];
}

/// A [`Container`] that can be written.
pub trait ContainerMut: Container {
    /// [`bytes`](Container::bytes), for writing.
    fn bytes_mut(&mut self) -> &mut [u8];
}

// `Deref` keeps out arrays passed by value, whose alignment changes as they move.
impl<C: Deref<Target: AsRef<[u8]>>> Container for C {
    #[inline]
    fn bytes(&self) -> &[u8] {
        (**self).as_ref()
    }
}

impl<C: DerefMut<Target: AsRef<[u8]> + AsMut<[u8]>>> ContainerMut for C {
    #[inline]
    fn bytes_mut(&mut self) -> &mut [u8] {
        (**self).as_mut()
    }
}

/// Bytes on the C heap with a position and a limit. A view over it starts at its position.
pub type ByteBuffer = Buffer<Heap<[u8]>>;

impl ByteBuffer {
    /// Allocates zeroed bytes. They are aligned to two pointers, which a `Vec<u8>` does not promise.
    ///
    /// # Errors
    /// If `capacity` overflows or the allocation fails.
    #[doc(alias("createByteBuffer", "allocateDirect", "__create"))]
    pub fn allocate(capacity: usize) -> Result<Self> {
        Heap::zeroed_slice(capacity).map(Self::new)
    }
}
