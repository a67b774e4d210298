//! Working on the arrays of a framework, which has its own ways to keep them alive.

use std::ops::Range;
use std::sync::Arc;

use graphfuse_plan::{Op, Region, Source};

use crate::device::Retiring;
use crate::memory::{Allocation, Held, Window};
use crate::mutex::Owner;
use crate::transfer::Form;
use crate::{BlockCopy, Buffer, Device, Entry, Result, Stream, device};

/// Entries over memory that one owner keeps alive. It is far cheaper than wrapping each side.
///
/// # Safety
/// As for [`Device::wrap`], for every side of every op.
#[allow(unsafe_code)]
pub unsafe fn entries(device: &Device, ops: &[Op], owner: impl Send + 'static) -> Vec<Entry> {
    let sides = ops
        .iter()
        .flat_map(Op::sides)
        .map(|it| it.start()..it.end());
    let Some(bytes) = sides.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)) else {
        return Vec::new();
    };
    // SAFETY: the only windows are the sides below, which the caller vouches for.
    let allocation = unsafe { Allocation::spanning(device.state, bytes, Owner::new(owner)) };
    let window = |side: Region| Window {
        allocation: allocation.clone(),
        start: side.start(),
        row: side.row() as usize,
        rows: side.rows() as usize,
        pitch: side.pitch() as usize,
    };
    let entry = |op: &Op| match op.source() {
        Source::Memory(src) => Form::Copy {
            dst: window(op.dst()),
            src: window(src),
        },
        Source::Value {
            value,
            element_size,
        } => Form::Fill {
            dst: window(op.dst()),
            value,
            period: element_size.into(),
        },
    };
    ops.iter().map(entry).map(Entry).collect()
}

/// Whether the GPU's kernels can reach all of these bytes of the host.
pub fn is_pinned(device: &Device, bytes: Range<u64>) -> Result<bool> {
    (device.gpu()).map_or(Ok(false), |gpu| device::is_pinned(gpu.context, bytes))
}

/// A number that no other capture has, if `stream` is being captured.
pub fn capture_id(stream: &Stream) -> Result<Option<u64>> {
    let on_gpu = stream.on_gpu_of(&stream.device())?;
    on_gpu.map_or(Ok(None), |it| it.capture_id())
}

/// Keeps `owner` for as long as the work that is now on `stream` may run, in a graph too.
pub fn hold(stream: &Stream, owner: impl Send + 'static) -> Result<()> {
    let Some(on_gpu) = stream.on_gpu_of(&stream.device())? else {
        return Ok(());
    };
    let owner = Arc::new(Retiring::new(on_gpu.gpu, Owner::new(owner)));
    stream.submit("hold", &Held::default(), || owner.clone(), |_| Ok(()))
}

/// A block copy within `layers`, or from `sources`. It reports what it skips together with `sibling`.
pub fn block_copy(
    device: &Device,
    layers: &[Buffer<u8>],
    sources: Option<&[Buffer<u8>]>,
    sibling: Option<&BlockCopy>,
) -> Result<BlockCopy> {
    let windows =
        |buffers: &[Buffer<u8>]| Vec::from_iter(buffers.iter().map(|it| it.window.clone()));
    BlockCopy::new(
        device,
        &windows(layers),
        sources.map(windows).as_deref(),
        sibling,
    )
}
