//! Addresses under the names of the buffers that hold them.

use super::words;
use crate::file::Buffer;

#[derive(Clone)]
pub(super) struct Memory {
    by_address: Vec<Buffer>,
}

impl Memory {
    pub fn new(mut buffers: Vec<Buffer>) -> Self {
        buffers.sort_by_key(|buffer| buffer.address);
        Self {
            by_address: buffers,
        }
    }

    pub fn buffers(&self) -> &[Buffer] {
        &self.by_address
    }

    pub fn holder(&self, address: u64) -> Option<&Buffer> {
        let after = (self.by_address).partition_point(|buffer| buffer.address <= address);
        let nearest = self.by_address[..after].last();
        nearest.filter(|buffer| address - buffer.address < buffer.bytes)
    }

    /// `image+512`, or `0x7f00` where no buffer has a name for it.
    pub fn place(&self, address: u64) -> String {
        let Some(buffer) = self
            .holder(address)
            .filter(|buffer| !buffer.name.is_empty())
        else {
            return format!("{address:#x}");
        };
        let name = words::printable(&buffer.name, 80);
        match address - buffer.address {
            0 => name,
            offset => format!("{name}+{offset}"),
        }
    }
}
