//! The shape of a kernel launch.

use crate::driver::Config;
use crate::{Error, Result};

/// A size in one, two or three dimensions: `n`, `[x, y]` or `[x, y, z]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dims([u32; 3]);

impl From<u32> for Dims {
    fn from(x: u32) -> Self {
        Self([x, 1, 1])
    }
}

impl From<[u32; 2]> for Dims {
    fn from([x, y]: [u32; 2]) -> Self {
        Self([x, y, 1])
    }
}

impl From<[u32; 3]> for Dims {
    fn from(size: [u32; 3]) -> Self {
        Self(size)
    }
}

/// A kernel's grid and launch attributes.
///
/// ```
/// use graphfuse::Launch;
///
/// assert_eq!(Launch::over(1000), Launch::new(4, 256));
/// assert_eq!(Launch::new([8, 8], [16, 16]).shared_bytes(4096).threads(), 128 * 128);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// Blocks in the grid.
    pub grid: [u32; 3],
    /// Threads in a block.
    pub block: [u32; 3],
    /// Dynamic shared memory for each block.
    pub shared_bytes: u32,
    /// Blocks in a cluster.
    pub cluster: Option<[u32; 3]>,
    /// Whether all blocks are resident at once.
    pub cooperative: bool,
    /// Lower numbers are scheduled first.
    pub priority: i32,
}

// These hold on every GPU that the supported drivers serve.
const LARGEST_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const LARGEST_BLOCK: [u32; 3] = [1024, 1024, 64];
const MOST_THREADS: u32 = 1024;
const LARGEST_CLUSTER: u64 = 8;

#[inline]
pub(super) fn volume(size: [u32; 3]) -> u64 {
    (size.iter()).fold(1, |all, &one| all.saturating_mul(one.into()))
}

#[inline(always)]
fn check_size(field: &str, size: [u32; 3], largest: [u32; 3]) -> Result<()> {
    let fits = |axis: usize| (1..=largest[axis]).contains(&size[axis]);
    match fits(0) && fits(1) && fits(2) {
        true => Ok(()),
        false => Err(beyond(field, size, largest)),
    }
}

#[cold]
#[inline(never)]
fn beyond(field: &str, size: [u32; 3], largest: [u32; 3]) -> Error {
    Error::invalid(
        format_args!("{field} is {size:?}, but must lie within [1, 1, 1] and {largest:?}"),
        "use 1 for an unused dimension, and loop inside the kernel over what is beyond the limit",
    )
}

impl Launch {
    /// `grid` blocks of `block` threads.
    #[inline]
    pub fn new(grid: impl Into<Dims>, block: impl Into<Dims>) -> Self {
        Self {
            grid: grid.into().0,
            block: block.into().0,
            shared_bytes: 0,
            cluster: None,
            cooperative: false,
            priority: 0,
        }
    }

    /// Enough blocks of 256 threads to give each of `elements` a thread, and at least one.
    pub fn over(elements: usize) -> Self {
        let blocks = u32::try_from(elements.div_ceil(256)).unwrap_or(u32::MAX);
        Self::new(blocks.max(1), 256)
    }

    /// Gives each block this much dynamic shared memory, up to all that the GPU has.
    #[must_use]
    pub fn shared_bytes(mut self, bytes: u32) -> Self {
        self.shared_bytes = bytes;
        self
    }

    /// Groups the blocks in clusters of up to eight, which must divide the grid.
    #[must_use]
    pub fn cluster(mut self, blocks: impl Into<Dims>) -> Self {
        self.cluster = Some(blocks.into().0);
        self
    }

    /// Makes all blocks resident at once, so that they can wait for one another.
    #[must_use]
    pub fn cooperative(mut self) -> Self {
        self.cooperative = true;
        self
    }

    /// Lower numbers are scheduled first. The driver clamps it to the GPU's range, which ends at 0.
    #[must_use]
    pub fn priority(mut self, priority: i32) -> Self {
        self.priority = priority;
        self
    }

    /// The threads in the whole grid, or `u64::MAX` if they are more.
    pub fn threads(&self) -> u64 {
        volume(self.grid).saturating_mul(volume(self.block))
    }

    #[inline(always)]
    pub(super) fn config(&self) -> Config {
        let Self {
            grid,
            block,
            shared_bytes,
            cluster,
            cooperative,
            priority,
        } = *self;
        Config {
            grid,
            block,
            shared_bytes,
            cluster,
            cooperative,
            priority,
        }
    }

    /// Whether the driver can make one node into the other without instantiating it again.
    #[inline]
    pub(crate) fn has_attributes_of(&self, other: &Self) -> bool {
        (self.cluster, self.cooperative, self.priority)
            == (other.cluster, other.cooperative, other.priority)
    }

    #[inline]
    pub(crate) fn has_attributes(&self) -> bool {
        !self.has_attributes_of(&Self::new(1, 1))
    }

    #[inline(always)]
    pub(crate) fn check(&self) -> Result<()> {
        check_size("grid", self.grid, LARGEST_GRID)?;
        check_size("block", self.block, LARGEST_BLOCK)?;
        if self.block.iter().product::<u32>() > MOST_THREADS {
            return Err(Error::invalid(
                format_args!(
                    "block is {:?}, but a block has at most {MOST_THREADS} threads",
                    self.block
                ),
                "use more blocks of fewer threads",
            ));
        }
        self.cluster.map_or(Ok(()), |it| self.check_cluster(it))
    }

    fn check_cluster(&self, cluster: [u32; 3]) -> Result<()> {
        let divides = (self.grid.iter().zip(cluster)).all(|(grid, size)| grid.is_multiple_of(size));
        if !divides || volume(cluster) > LARGEST_CLUSTER {
            return Err(Error::invalid(
                format_args!(
                    "cluster is {cluster:?}, but must divide the grid {:?} and have at most {LARGEST_CLUSTER} blocks",
                    self.grid
                ),
                "round the grid up to whole clusters; it counts blocks, not clusters",
            ));
        }
        Ok(())
    }
}
