//! Telling on the GPU which pieces of memory have changed.

use std::ops::Range;

use graphfuse_plan::Region;

use crate::Result;
use crate::device::{Gpu, Library, PooledMemory};
use crate::driver::Stream;
use crate::transfer::Command;

static DIGEST: Library = Library::new(
    concat!(include_str!("../../kernels/digest.ptx"), "\0"),
    &["graphfuse_digest"],
);

/// The most bytes in a piece.
const PIECE: u64 = 1 << 20;

/// What some memory held, as 64 bits for each piece.
pub(super) struct Digests {
    gpu: &'static Gpu,
    /// Each piece's start and its bytes, and a zero for the kernel to add to.
    table: Vec<[u64; 3]>,
    memory: PooledMemory,
    known: Vec<u64>,
}

impl Digests {
    /// Of what `spans` hold after the stream's work so far. They must stay mapped for as long as this is used.
    pub fn new(
        gpu: &'static Gpu,
        spans: impl Iterator<Item = Range<u64>>,
        stream: &Stream,
    ) -> Result<Self> {
        let pieces = |span: Range<u64>| {
            span.clone()
                .step_by(PIECE as usize)
                .map(move |it| [it, PIECE.min(span.end - it), 0])
        };
        let table = Vec::from_iter(spans.flat_map(pieces));
        let memory = PooledMemory::unspecified(gpu, size_of_val(&table[..]))?;
        let mut new = Self {
            gpu,
            table,
            memory,
            known: Vec::new(),
        };
        new.known = new.present(stream)?;
        Ok(new)
    }

    fn present(&self, stream: &Stream) -> Result<Vec<u64>> {
        let (mut table, queue) = (self.table.clone(), stream.queue()?);
        let command = Command::Kernel {
            function: DIGEST.function(self.gpu, 0)?,
            blocks: table.len() as u32,
            threads: 256,
            shared_bytes: 0,
            argument: self.memory.address.to_ne_bytes().into(),
        };
        // An earlier launch may have been interrupted, and still be adding.
        queue.synchronize()?;
        self.memory.write(bytemuck::cast_slice(&table))?;
        if !table.is_empty() {
            queue.enqueue(&command.operation())?;
        }
        queue.synchronize()?;
        self.memory.read(bytemuck::cast_slice_mut(&mut table))?;
        Ok(table.iter().map(|it| it[2]).collect())
    }

    /// The pieces that hold something else after the stream's work so far, in the order of their spans.
    pub fn changed(&self, stream: &Stream) -> Result<Vec<Region>> {
        let all = self
            .table
            .iter()
            .zip(self.present(stream)?)
            .zip(&self.known);
        let changed = all.filter(|((_, now), known)| now != *known);
        Ok(changed
            .filter_map(|((piece, _), _)| Region::linear(piece[0], piece[1]))
            .collect())
    }
}
