//! Checking a block copy's pairs, and running them on either device.

use std::fmt;
use std::ptr::with_exposed_provenance;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use graphfuse_plan::Waves;

use super::launch::{Launcher, Target};
use super::layers::{self, Layers};
use super::pairs::{self, BlockIndex, Log, Placed};
use crate::memory::{self, Held, Use};
use crate::stream::Action;
use crate::transfer::batch::batch_kind;
use crate::{Buffer, Device, Error, Result, Skipped, Stream};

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
            .gpu()
            .map(|gpu| Launcher::new(gpu, &layers.regions, layers.blocks));
        Ok(BlockCopy {
            device: self.clone(),
            layers,
            held: Arc::new(
                windows
                    .iter()
                    .map(|it| Use::new(&it.allocation, true))
                    .collect(),
            ),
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
        let (call, on_gpu) = ("BlockCopy::run_on", stream.on_gpu_of(&self.device)?);
        pairs::check_count(pairs.len())?;
        let check = |(place, &pair)| pairs::check(place, pair, self.layers.blocks).transpose();
        let pairs: Result<Vec<_>> = pairs.iter().enumerate().filter_map(check).collect();
        let pairs = pairs?;
        let held = &self.held;
        match on_gpu.zip(self.launcher.as_mut()) {
            Some(_) if pairs.is_empty() => Ok(()),
            Some((on_gpu, launcher)) => launcher.launch_from_host(
                Target {
                    call,
                    stream,
                    on_gpu,
                    held,
                },
                &pairs,
            ),
            None if stream.is_recording() => {
                let ops = pairs.iter().flat_map(|&pair| self.layers.ops(pair));
                let kind = || batch_kind(&self.device, ops.collect());
                stream.submit_on_cpu(call, held, Action::Ops, kind)
            }
            None => self.run_on_cpu(&self.held.clone(), |_| pairs),
        }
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
        let (call, on_gpu) = (
            "BlockCopy::run_indirect_on",
            stream.on_gpu_of(&self.device)?,
        );
        if pairs.is_empty() {
            return Ok(());
        }
        let held = &self.hold(pairs)?;
        let placed = Placed {
            address: pairs.address(),
            count: pairs.len(),
            wide: size_of::<I>() == 8,
        };
        if let Some((on_gpu, launcher)) = on_gpu.zip(self.launcher.as_mut()) {
            return launcher.launch(
                Target {
                    call,
                    stream,
                    on_gpu,
                    held,
                },
                placed,
                &[],
                None,
            );
        }
        if stream.is_recording() {
            let error = Error::invalid(
                "the CPU cannot capture pairs that lie in memory",
                "give them to run_on, or use a Table",
            );
            return Err(stream.refuse(call, error));
        }
        self.run_on_cpu(held, |this| {
            let first = with_exposed_provenance::<[I; 2]>(placed.address as usize);
            #[allow(unsafe_code)]
            // SAFETY: these are the elements of a contiguous buffer of the CPU's, which `held` has locked.
            let given = unsafe { std::slice::from_raw_parts(first, placed.count) };
            let check = |(place, pair): (usize, &[I; 2])| {
                let pair = pair.map(Into::into);
                let checked = pairs::check(place, pair, this.layers.blocks);
                checked
                    .inspect_err(|_| this.cpu_log.push(place, pair))
                    .ok()?
            };
            given.iter().enumerate().filter_map(check).collect()
        })
    }

    /// Locks `held`, which has the layers, and runs the checked pairs that `pairs` then gives.
    #[allow(unsafe_code)]
    fn run_on_cpu(
        &mut self,
        held: &Held,
        pairs: impl FnOnce(&mut Self) -> Vec<[i32; 2]>,
    ) -> Result<()> {
        const OPS_AT_ONCE: usize = 1 << 16;
        let (_locked, mut progress) = (held.lock()?, memory::Progress::default());
        for pairs in pairs(self).chunks(OPS_AT_ONCE.div_ceil(self.layers.regions.len())) {
            let ops = Vec::from_iter(pairs.iter().flat_map(|&pair| self.layers.ops(pair)));
            // SAFETY: a checked pair names two blocks of each layer, which are apart, the CPU's and locked.
            unsafe { memory::run(&ops, &Waves::try_new(&ops)?, &mut progress) }?;
        }
        Ok(())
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
            let all =
                (self.held.all().iter().cloned()).chain([Use::new(&window.allocation, false)]);
            self.indirect = Some((identity, Arc::new(all.collect())));
        }
        Ok(self.indirect.as_ref().expect("set above").1.clone())
    }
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
