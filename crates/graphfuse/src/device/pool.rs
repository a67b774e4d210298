//! Memory for graphfuse's own use: the GPU's for tables, and pinned memory for transfers.

use std::sync::Mutex;

use graphfuse_plan::Region;

use super::gpu::Gpu;
use super::handle::PerDevice;
use crate::Result;
use crate::driver::Memory;
use crate::mutex::lock;

/// Freeing stalls the whole GPU, so up to this many bytes of each kind are kept for the next use.
const SPARE_LIMIT: usize = 64 << 20;

/// By whether it is pinned.
static SPARE: PerDevice<[Mutex<Spare>; 2]> = PerDevice::new();

#[derive(Default)]
struct Spare {
    /// By the logarithm of their size.
    by_size: [Vec<Memory>; 27],
    bytes: usize,
}

/// No user's address can name it. It goes back to the pool once its last launch has ended.
pub(crate) struct PooledMemory {
    gpu: &'static Gpu,
    pub address: u64,
    is_pinned: bool,
    /// `None` only during the drop.
    memory: Option<Memory>,
}

fn spare(gpu: &Gpu, is_pinned: bool) -> &'static Mutex<Spare> {
    &SPARE.of_gpu(gpu).get_or_init(Default::default)[usize::from(is_pinned)]
}

impl PooledMemory {
    pub fn new(gpu: &'static Gpu, contents: &[u8]) -> Result<Self> {
        let pooled = Self::unspecified(gpu, contents.len())?;
        pooled.write(contents).map(|()| pooled)
    }

    /// At least this many bytes, with any contents.
    pub fn unspecified(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        Self::take(gpu, bytes, false)
    }

    /// The same in pinned host memory. No earlier work uses it any more.
    pub fn pinned(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        gpu.collect();
        Self::take(gpu, bytes, true)
    }

    fn take(gpu: &'static Gpu, bytes: usize, is_pinned: bool) -> Result<Self> {
        let bytes = match bytes {
            ..=SPARE_LIMIT => bytes.max(1024).next_power_of_two(),
            _ => bytes,
        };
        let spare = lock(spare(gpu, is_pinned)).take(bytes);
        let memory = spare.map_or_else(|| gpu.allocate(bytes, is_pinned), Ok)?;
        Ok(Self {
            gpu,
            address: memory.address(),
            is_pinned,
            memory: Some(memory),
        })
    }

    /// Frees what the pool keeps.
    pub fn empty_pool(gpu: &Gpu) {
        let _spare = [false, true].map(|it| std::mem::take(&mut *lock(spare(gpu, it))));
    }

    fn first(&self, bytes: usize) -> Option<Region> {
        assert!(self.memory.as_ref().is_some_and(|it| bytes <= it.bytes()));
        Region::linear(self.address, bytes as u64)
    }

    /// Overwrites the first bytes. It does not wait for work that uses them.
    pub fn write(&self, contents: &[u8]) -> Result<()> {
        (self.first(contents.len())).map_or(Ok(()), |dst| self.gpu.context.upload(dst, contents))
    }

    /// Reads the first bytes. It does not wait for work that uses them.
    pub fn read(&self, contents: &mut [u8]) -> Result<()> {
        (self.first(contents.len())).map_or(Ok(()), |src| self.gpu.context.download(contents, src))
    }
}

impl Drop for PooledMemory {
    fn drop(&mut self) {
        let (spare, memory) = (spare(self.gpu, self.is_pinned), self.memory.take());
        self.gpu.retire(move || {
            let _unwanted = memory.and_then(|memory| lock(spare).keep(memory));
        });
    }
}

impl Spare {
    fn take(&mut self, bytes: usize) -> Option<Memory> {
        let memory =
            (bytes <= SPARE_LIMIT).then(|| self.by_size[bytes.ilog2() as usize].pop())??;
        self.bytes -= bytes;
        Some(memory)
    }

    /// Gives it back if there is no room.
    fn keep(&mut self, memory: Memory) -> Option<Memory> {
        if self.bytes + memory.bytes() > SPARE_LIMIT {
            return Some(memory);
        }
        self.bytes += memory.bytes();
        self.by_size[memory.bytes().ilog2() as usize].push(memory);
        None
    }
}
