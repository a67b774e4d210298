//! A plan's buffers in a device's memory.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use graphfuse::{Batch, Buffer, Device, internal};
use graphfuse_plan::file::PlanFile;

use crate::Failure;

/// Files pass through the host in parts of this size.
const CHUNK: usize = 16 << 20;

pub struct Loaded {
    /// In the plan's order.
    pub buffers: Vec<Buffer<u8>>,
    pub batch: Batch,
}

impl Loaded {
    /// The buffer at index `pinned` is put in host memory.
    pub fn new(device: &Device, plan: &PlanFile, pinned: Option<usize>) -> Result<Self, Failure> {
        let mut buffers = Vec::with_capacity(plan.buffers.len());
        for wanted in &plan.buffers {
            let place = format_args!("buffer {:?}", wanted.name);
            let allocate = if pinned == Some(buffers.len()) {
                Device::alloc_pinned
            } else {
                Device::alloc
            };
            let buffer = allocate(device, wanted.bytes as usize)
                .map_err(|error| Failure::at(place, error))?;
            wanted
                .from
                .as_ref()
                .map_or(Ok(()), |path| read_into(&buffer, path))?;
            buffers.push(buffer);
        }
        let addresses: Vec<_> = buffers.iter().map(Buffer::address).collect();
        let batch = device.batch(plan.ops_at(&addresses).map(internal::entry))?;
        Ok(Self { buffers, batch })
    }
}

/// Calls `visit` with each part of the buffer, and host memory of the part's size.
pub fn by_chunks(
    buffer: &Buffer<u8>,
    mut visit: impl FnMut(Buffer<u8>, &mut [u8]) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let mut host = vec![0; buffer.len().min(CHUNK)];
    (0..buffer.len()).step_by(CHUNK).try_for_each(|start| {
        let len = CHUNK.min(buffer.len() - start);
        visit(buffer.slice(start..start + len)?, &mut host[..len])
    })
}

fn read_into(buffer: &Buffer<u8>, path: &Path) -> Result<(), Failure> {
    let failed = |error| Failure::at(path.display(), error);
    let mut file = File::open(path).map_err(failed)?;
    by_chunks(buffer, |part, host| {
        file.read_exact(host).map_err(failed)?;
        Ok(part.upload(host)?)
    })
}
