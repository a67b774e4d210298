//! Copying the blocks of a paged cache by pairs of indices.
#![allow(unsafe_code)]

mod launch;
mod layers;
mod pairs;

use std::fmt;
use std::ptr::with_exposed_provenance;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use graphfuse_plan::Waves;

pub use pairs::BlockIndex;

use crate::graph::Work;
use crate::memory::Held;
use crate::{Buffer, Device, Error, Result, Skipped, Stream, cpu};
use launch::Launcher;
use layers::Layers;
use pairs::{Log, Placed};

/// Copies blocks within every layer of a cache, such as a paged KV cache, in one launch.
///
/// A pair is `[source, destination]`, and the pairs take effect in order. One whose two indices are
/// equal does nothing, whatever they are, so it pads a list. A call takes up to 2²⁰ pairs, and
/// three launches if they are more than 1,024.
///
/// ```
/// let device = graphfuse::Device::best()?;
/// let (keys, values) = (device.upload(&[1, 1, 2, 2, 3, 3])?, device.upload(&[4, 5, 6])?);
/// let mut cache = device.block_copy([keys.rows(2, 3, 2)?, values.rows(1, 3, 1)?])?;
///
/// cache.run(&[[0, 2]])?;
/// assert_eq!(keys.download()?, [1, 1, 2, 2, 1, 1]);
///
/// // A kernel would write these. There is no block 3.
/// cache.run_indirect(&device.upload(&[[1, 0], [1, 3]])?)?;
/// assert_eq!(values.download()?, [5, 5, 4]);
/// assert_eq!(cache.skipped()?.reasons[0].entry(), Some(1));
/// # Ok::<(), graphfuse::Error>(())
/// ```
pub struct BlockCopy {
    device: Device,
    layers: Layers,
    held: Arc<Held>,
    /// `None` on the CPU.
    launcher: Option<Launcher>,
    cpu_log: Box<Log>,
    /// The memory of the last pairs in device memory, and that together with the layers'.
    indirect: Option<(usize, Arc<Held>)>,
}

impl Device {
    /// Prepares a [`BlockCopy`] over `layers`. Each row of a layer is a block: see [`Buffer::rows`].
    ///
    /// The layers have as many blocks each, of any size. Two may be the same, but may not otherwise
    /// share a byte.
    pub fn block_copy<T: Pod>(
        &self,
        layers: impl IntoIterator<Item: AsRef<Buffer<T>>>,
    ) -> Result<BlockCopy> {
        let windows: Vec<_> = layers
            .into_iter()
            .map(|layer| layer.as_ref().window.clone())
            .collect();
        let layers = Layers::new(self, &windows)?;
        if layers.regions.is_empty() {
            return Err(Error::invalid(
                "the cache has no layer with a block in it",
                "allocate the cache first",
            ));
        }
        let launcher = self
            .context()
            .map(|context| Launcher::new(context, &layers.regions, layers.blocks));
        Ok(BlockCopy {
            device: self.clone(),
            layers,
            held: Arc::new(windows.into_iter().map(|it| it.allocation).collect()),
            launcher: launcher.transpose()?,
            cpu_log: Box::new(Log::zeroed()),
            indirect: None,
        })
    }
}

impl BlockCopy {
    /// The device that runs it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// [`run_on`](Self::run_on) the default stream.
    pub fn run(&mut self, pairs: &[[i64; 2]]) -> Result<()> {
        self.run_on(pairs, self.device.default_stream()?)
    }

    /// Launches the pairs without waiting for them. If one is out of range, none runs.
    ///
    /// If the stream is being captured, the graph gets the pairs as they are now, and keeps the
    /// layers alive.
    pub fn run_on(&mut self, pairs: &[[i64; 2]], stream: &Stream) -> Result<()> {
        let lane = stream.lane_on(&self.device)?;
        pairs::check_count(pairs.len())?;
        let check = |(place, &pair)| pairs::check(place, pair, self.layers.blocks).transpose();
        let pairs: Result<Vec<_>> = pairs.iter().enumerate().filter_map(check).collect();
        let pairs = pairs?;
        if let (Some(branch), None) = (stream.branch(), lane) {
            let ops = Vec::from_iter(pairs.iter().flat_map(|&pair| self.layers.ops(pair)));
            let work = Work::checked_batch(&self.device, &ops, &self.held);
            return branch.add("BlockCopy::run_on", Ok(work));
        }
        let _locked = self.held.lock()?;
        let (Some(lane), Some(launcher), false) = (lane, &mut self.launcher, pairs.is_empty())
        else {
            // SAFETY: this is the CPU or there are no pairs, and the layers are locked.
            return unsafe { run_on_cpu(&self.layers, &pairs) };
        };
        stream.touching("BlockCopy::run_on", &self.held, || {
            // SAFETY: `held` holds the layers.
            unsafe { launcher.launch_from_host(lane, &self.held, &pairs) }
        })
    }

    /// [`run_indirect_on`](Self::run_indirect_on) the default stream.
    pub fn run_indirect<I: BlockIndex>(&mut self, pairs: &Buffer<[I; 2]>) -> Result<()> {
        self.run_indirect_on(pairs, self.device.default_stream()?)
    }

    /// Launches pairs that lie in device memory, where an earlier kernel may write them. One that is
    /// out of range is skipped and [reported](Self::skipped). They are held until other pairs are.
    ///
    /// If the stream is being captured, the graph reads the pairs afresh on every launch, and keeps
    /// them and the layers alive.
    pub fn run_indirect_on<I: BlockIndex>(
        &mut self,
        pairs: &Buffer<[I; 2]>,
        stream: &Stream,
    ) -> Result<()> {
        let lane = stream.lane_on(&self.device)?;
        if pairs.is_empty() {
            return Ok(());
        }
        let held = self.hold(pairs)?;
        let placed = Placed {
            address: pairs.address(),
            count: pairs.len(),
            wide: size_of::<I>() == 8,
        };
        let _locked = held.lock()?;
        if let (Some(lane), Some(launcher)) = (lane, &mut self.launcher) {
            return stream.touching("BlockCopy::run_indirect_on", &held, || {
                // SAFETY: `held` holds the layers and the pairs.
                unsafe { launcher.launch(lane, held.clone(), placed, &[]) }
            });
        }
        if let Some(branch) = stream.branch() {
            let error = Error::invalid(
                "the CPU cannot capture pairs that lie in memory",
                "give them to run_on, or use a Table",
            );
            return Err(branch.refuse("BlockCopy::run_indirect_on", error));
        }
        let mut checked = Vec::new();
        for place in 0..placed.count {
            let first = with_exposed_provenance::<[I; 2]>(placed.address as usize);
            // SAFETY: this is the CPU, and the pairs are live, aligned and locked.
            let pair = unsafe { first.add(place).read() }.map(Into::into);
            match pairs::check(place, pair, self.layers.blocks) {
                Ok(pair) => checked.extend(pair),
                Err(_) => self.cpu_log.push(place, pair),
            }
        }
        // SAFETY: this is the CPU, and the layers are locked.
        unsafe { run_on_cpu(&self.layers, &checked) }
    }

    /// Waits for graphfuse's work on the device, and tells which pairs were skipped since the last
    /// call. A graph that another library has launched must have finished.
    pub fn skipped(&mut self) -> Result<Skipped> {
        self.device.synchronize()?;
        let log = match &self.launcher {
            Some(launcher) => launcher.take_log()?,
            None => std::mem::replace(&mut *self.cpu_log, Log::zeroed()),
        };
        Ok(log.explain(self.layers.blocks))
    }

    /// Checks the pairs' buffer, and gives its memory together with the layers'.
    fn hold<P: Pod>(&mut self, pairs: &Buffer<P>) -> Result<Arc<Held>> {
        let window = &pairs.window;
        layers::check_device(&self.device, window).map_err(|error| error.at("the pairs"))?;
        pairs::check_count(pairs.len())?;
        pairs.require_contiguous("run_indirect")?;
        let meets = |own| self.layers.regions.iter().any(|it| it.overlaps(&own));
        if window.region().is_some_and(meets) {
            return Err(Error::invalid(
                "the pairs lie in the cache, which changes while they run",
                "keep them in memory of their own",
            ));
        }
        let identity = Arc::as_ptr(&window.allocation).addr();
        if self.indirect.as_ref().is_none_or(|it| it.0 != identity) {
            let all = self.held.all().iter().chain([&window.allocation]);
            self.indirect = Some((identity, Arc::new(all.cloned().collect())));
        }
        Ok(self.indirect.as_ref().expect("set above").1.clone())
    }
}

/// # Safety
/// The layers must be live host memory that nothing else uses meanwhile, and the pairs be checked.
unsafe fn run_on_cpu(layers: &Layers, pairs: &[[i32; 2]]) -> Result<()> {
    const OPS_AT_ONCE: usize = 1 << 16;
    let mut progress = cpu::Progress::default();
    for pairs in pairs.chunks(OPS_AT_ONCE.div_ceil(layers.regions.len())) {
        let ops: Vec<_> = pairs.iter().flat_map(|&pair| layers.ops(pair)).collect();
        // SAFETY: passed on to the caller. A checked pair names two blocks, which are apart.
        unsafe { cpu::run(&ops, &Waves::try_new(&ops)?, &mut progress) }?;
    }
    Ok(())
}

impl fmt::Debug for BlockCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (layers, blocks) = (self.layers.regions.len(), self.layers.blocks);
        write!(
            f,
            "BlockCopy({layers} layers of {blocks} blocks on {})",
            self.device
        )
    }
}
