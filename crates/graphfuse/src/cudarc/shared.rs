//! One allocation that both libraries use.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex, Weak};

use ::cudarc::driver::sys::{CUdeviceptr, CUstreamCaptureStatus};
use ::cudarc::driver::{
    CudaSlice, CudaStream, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs,
    PushKernelArg, SyncOnDrop,
};
use bytemuck::Pod;

use crate::mutex::lock;
use crate::{Access, Buffer, Error, ErrorKind, Result, Stream};

/// A `CudaSlice` that is also a [`Buffer`], with no copy.
///
/// cudarc's copies, kernel launches and libraries take it as they took the slice, and so does an
/// [`Entry`](crate::Entry). The memory is freed once this is dropped and no buffer, batch, graph or
/// launch of graphfuse's uses it.
///
/// graphfuse's launches record none of cudarc's events. Run them on the stream that cudarc uses for
/// the slice, or order the two streams with `CudaStream::join`.
///
/// ```
/// use cudarc::driver::CudaStream;
/// use graphfuse::{Entry, Result, Stream, cudarc::Shared};
///
/// fn sevens(theirs: &std::sync::Arc<CudaStream>) -> Result<Vec<u32>> {
///     let (ours, x) = (Stream::try_from(theirs)?, Shared::new(theirs.alloc_zeros::<u32>(4)?)?);
///     ours.device().batch([Entry::fill(&x, 7)])?.run_on(&ours)?;
///     Ok(theirs.clone_dtoh(&x)?)
/// }
/// ```
pub struct Shared<T> {
    /// `None` only during the drop. Nobody gets a `&mut` to it, which could swap it out and free it.
    slice: Option<CudaSlice<T>>,
    /// Where the drop leaves the slice. The buffer's allocation holds this too, and lets go last.
    keeper: Arc<Keeper<T>>,
    buffer: Buffer<T>,
}

struct Keeper<T> {
    slice: Mutex<Option<CudaSlice<T>>>,
    /// cudarc frees on the slice's stream. graphfuse puts frees off while a stream it knows is captured.
    _stream: Arc<Stream>,
}

/// One [`Stream`] for all the slices of a stream, since each free looks at every `Stream`.
fn known(theirs: &Arc<CudaStream>) -> Result<Arc<Stream>> {
    static KNOWN: Mutex<BTreeMap<[usize; 2], Weak<Stream>>> = Mutex::new(BTreeMap::new());
    let key = [theirs.context().cu_ctx().addr(), theirs.cu_stream().addr()];
    let mut known = lock(&KNOWN);
    if let Some(stream) = known.get(&key).and_then(Weak::upgrade) {
        return Ok(stream);
    }
    let stream = Arc::new(Stream::try_from(theirs)?);
    known.retain(|_, stream| stream.strong_count() > 0);
    known.insert(key, Arc::downgrade(&stream));
    Ok(stream)
}

impl<T: Pod> Shared<T> {
    /// Takes the slice over, and waits until it has been allocated and written.
    pub fn new(mut slice: CudaSlice<T>) -> Result<Self> {
        let theirs = slice.stream().clone();
        let stream = known(&theirs)?;
        if theirs.capture_status()? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            // Freeing it now could invalidate the capture.
            let gpu = stream.device().gpu().expect("it is no CPU");
            gpu.retire(move || drop((slice, stream)));
            return Err(Error::new(
                ErrorKind::Busy,
                "a slice cannot be shared while its stream is being captured",
                "allocate and share it before the capture begins",
            ));
        }
        let (address, _) = slice.device_ptr_mut(&theirs);
        theirs.synchronize()?;

        let device = stream.device();
        let keeper = Arc::new(Keeper {
            slice: Mutex::new(None),
            _stream: stream,
        });
        // SAFETY: the memory exists, and the slice ends up in the keeper. The host cannot reach it.
        let buffer =
            unsafe { device.wrap(address, slice.len(), Access::ReadWrite, keeper.clone()) }?;
        Ok(Self {
            slice: Some(slice),
            keeper,
            buffer,
        })
    }
}

impl<T> Shared<T> {
    /// The same elements, for graphfuse's slices and views.
    pub fn buffer(&self) -> &Buffer<T> {
        &self.buffer
    }

    /// The same elements, for cudarc's mutable slices and views.
    pub fn as_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.inner().as_view_mut()
    }

    fn inner(&mut self) -> &mut CudaSlice<T> {
        self.slice.as_mut().expect("only the drop takes it")
    }
}

impl<T> Drop for Shared<T> {
    fn drop(&mut self) {
        *lock(&self.keeper.slice) = self.slice.take();
    }
}

impl<T> Deref for Shared<T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        self.slice.as_ref().expect("only the drop takes it")
    }
}

impl<T> AsRef<Buffer<T>> for Shared<T> {
    fn as_ref(&self) -> &Buffer<T> {
        &self.buffer
    }
}

impl<T> DeviceSlice<T> for Shared<T> {
    fn len(&self) -> usize {
        (**self).len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        (**self).stream()
    }
}

impl<T> DevicePtr<T> for Shared<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (**self).device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for Shared<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.inner().device_ptr_mut(stream)
    }
}

// SAFETY: it pushes the slice, for which cudarc upholds the trait's conditions.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b Shared<T>> for LaunchArgs<'a> {
    fn arg(&mut self, shared: &'b Shared<T>) -> &mut Self {
        self.arg(&**shared)
    }
}

// SAFETY: it pushes the slice, for which cudarc upholds the trait's conditions.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut Shared<T>> for LaunchArgs<'a> {
    fn arg(&mut self, shared: &'b mut Shared<T>) -> &mut Self {
        self.arg(shared.inner())
    }
}

impl<T: Pod> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Shared({:?})", self.buffer)
    }
}
