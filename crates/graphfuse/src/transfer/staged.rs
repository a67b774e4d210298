//! Uploads and downloads that take their turn on a stream, and pass through pinned memory of ours.
#![allow(unsafe_code)]

use std::fmt;
use std::pin::Pin;
use std::ptr::with_exposed_provenance_mut;
use std::task::{Context, Poll, ready};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use graphfuse_plan::Region;

use crate::device::{GpuStream, PooledMemory};
use crate::driver::Operation;
use crate::memory::{Held, Use, packed};
use crate::{Buffer, Completion, Error, ErrorKind, Result, Stream};

/// Elements on their way to the host: a [`Future`] for any executor. [`Buffer::download_on`] starts one.
///
/// ```
/// use graphfuse::{Buffer, Executable, Result, Stream};
///
/// async fn next_token(step: &mut Executable, token: &Buffer<u32>, stream: &Stream) -> Result<u32> {
///     step.launch_on(stream)?;
///     Ok(token.download_on(stream)?.await?[0])
/// }
/// ```
#[must_use = "it gives the elements only when it is awaited"]
pub struct Download<T> {
    arrived: Completion,
    data: Vec<T>,
    /// Where a GPU puts the bytes, as many as `data` has. The CPU has put them there.
    staged: Option<PooledMemory>,
}

/// Neither waits for the device. Each follows the work on its stream, and no other.
///
/// They pass through pinned memory, of which 64 MiB are kept for the next. More in flight than that is
/// allocated and freed each time, which stalls the GPU: copy from [your own](crate::Device::alloc_pinned) then.
impl<T: Pod> Buffer<T> {
    /// Overwrites the elements, row after row. `data` is free again when this returns.
    pub fn upload_on(&self, stream: &Stream, data: &[T]) -> Result<()> {
        let Some(on_gpu) = self.staging("Buffer::upload_on", stream)? else {
            return self.upload(data);
        };
        let Some(ours) = self.region_to_write(data.len())? else {
            return Ok(());
        };
        let data: &[u8] = cast_slice(data);
        let staged = PooledMemory::pinned(on_gpu.gpu, data.len())?;
        // SAFETY: it is host memory with room for these bytes, which nothing else uses or can name.
        unsafe { first_byte(&staged).copy_from_nonoverlapping(data.as_ptr(), data.len()) };
        self.enqueue_copy(on_gpu, ours, packed(staged.address as usize, ours), true)
    }

    /// The elements, row after row, as they are once the work now on `stream` has run.
    pub fn download_on(&self, stream: &Stream) -> Result<Download<T>> {
        let (on_gpu, mut data, mut staged) = (
            self.staging("Buffer::download_on", stream)?,
            self.zeroed_copy()?,
            None,
        );
        match on_gpu.zip(self.region_for(data.len())?) {
            Some((on_gpu, ours)) => {
                let staged = staged.insert(PooledMemory::pinned(on_gpu.gpu, self.window.bytes())?);
                self.enqueue_copy(on_gpu, packed(staged.address as usize, ours), ours, false)?;
            }
            None => self.download_into(&mut data)?,
        }
        let arrived = stream.completion()?;
        Ok(Download {
            arrived,
            data,
            staged,
        })
    }

    /// The GPU's stream, unless this is the CPU's memory.
    fn staging<'a>(&self, call: &str, stream: &'a Stream) -> Result<Option<&'a GpuStream>> {
        let check = || {
            self.window.allocation.refuse_scratch()?;
            let on_gpu = stream.on_gpu_of(&self.device())?.map(|it| &**it);
            match stream.is_recording() || on_gpu.map_or(Ok(false), GpuStream::is_captured)? {
                true => Err(in_capture()),
                false => Ok(on_gpu),
            }
        };
        check().map_err(|error| stream.refuse(call, error))
    }

    /// One side is this buffer, which it `writes` or reads. The other is pooled memory, held meanwhile.
    fn enqueue_copy(
        &self,
        stream: &GpuStream,
        dst: Region,
        src: Region,
        writes: bool,
    ) -> Result<()> {
        let _locked = Held::from_iter([Use::new(&self.window.allocation, writes)]).lock()?;
        stream.submit(|queue| match queue.is_captured {
            true => Err(in_capture()),
            false => queue.enqueue(&Operation::Copy { dst, src }),
        })
    }
}

fn in_capture() -> Error {
    Error::new(
        ErrorKind::Busy,
        "the stream is being captured, and a graph cannot hold a transfer of the host's own memory",
        "have the graph copy to or from a buffer from alloc_pinned",
    )
}

fn first_byte(pinned: &PooledMemory) -> *mut u8 {
    with_exposed_provenance_mut(pinned.address as usize)
}

/// # Safety
/// The copy of `data`'s length to `staged` must have ended.
unsafe fn fetch<T: Pod>(mut data: Vec<T>, staged: Option<PooledMemory>) -> Vec<T> {
    let bytes: &mut [u8] = cast_slice_mut(&mut data);
    if let Some(staged) = staged {
        // SAFETY: it has as many bytes, which nothing writes any more, and any bytes are a valid `T`.
        unsafe { first_byte(&staged).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
    }
    data
}

impl<T: Pod> Download<T> {
    /// Blocks until the elements have arrived.
    pub fn wait(self) -> Result<Vec<T>> {
        self.arrived.wait()?;
        // SAFETY: the copy came before what has just ended.
        Ok(unsafe { fetch(self.data, self.staged) })
    }
}

impl<T> Unpin for Download<T> {}

impl<T: Pod> Future for Download<T> {
    type Output = Result<Vec<T>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        ready!(Pin::new(&mut self.arrived).poll(context))?;
        // SAFETY: the copy came before what has just ended.
        Poll::Ready(Ok(unsafe {
            fetch(std::mem::take(&mut self.data), self.staged.take())
        }))
    }
}

impl<T> fmt::Debug for Download<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Download({} elements)", self.data.len())
    }
}
