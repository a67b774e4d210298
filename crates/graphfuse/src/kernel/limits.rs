//! A kernel on a GPU, and the limits that those two put on a launch.

use super::launch::{Launch, volume};
use crate::device::{Gpu, Retiring};
use crate::driver::{self, Context};
use crate::{Error, ErrorKind, Result};

pub(super) struct Loaded {
    pub function: Retiring<driver::Function>,
    context: &'static Context,
    most_threads: u32,
    most_shared: u32,
}

impl Loaded {
    pub fn new(gpu: &'static Gpu, function: driver::Function) -> Result<Self> {
        Ok(Self {
            context: gpu.context,
            most_threads: function.most_threads()?,
            most_shared: function.allow_all_shared_memory()?,
            function: Retiring::new(gpu, function),
        })
    }

    /// For a launch that has passed the rules of every GPU.
    #[inline(always)]
    pub fn check(&self, launch: &Launch) -> Result<()> {
        let threads = launch.block.iter().product::<u32>();
        if threads > self.most_threads {
            return Err(Error::invalid(
                format_args!(
                    "block has {threads} threads, but the kernel's registers and bounds allow {}",
                    self.most_threads
                ),
                "use more blocks of fewer threads",
            ));
        }
        if launch.shared_bytes > self.most_shared {
            return Err(Error::invalid(
                format_args!(
                    "shared_bytes is {}, but this GPU leaves the kernel {}",
                    launch.shared_bytes, self.most_shared
                ),
                "use smaller tiles",
            ));
        }
        match launch.has_attributes() {
            true => self.check_attributes(launch, threads),
            false => Ok(()),
        }
    }

    fn check_attributes(&self, launch: &Launch, threads: u32) -> Result<()> {
        if launch.cluster.is_some() && !self.context.has_clusters()? {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format_args!(
                    "cluster is set, but the {} has no clusters",
                    self.context.name
                ),
                "leave it out, or use a GPU of compute capability 9.0 or later",
            ));
        }
        if !launch.cooperative {
            return Ok(());
        }
        let (blocks, resident) = (
            volume(launch.grid),
            self.function
                .resident_blocks(threads, launch.shared_bytes)?,
        );
        if blocks > resident {
            return Err(Error::invalid(
                format_args!(
                    "grid has {blocks} blocks, but a cooperative launch needs them resident, and {resident} fit"
                ),
                "use fewer blocks, and loop inside the kernel",
            ));
        }
        Ok(())
    }
}
