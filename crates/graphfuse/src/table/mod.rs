//! A batch whose entries an earlier kernel writes.
#![allow(unsafe_code)]

mod builder;
mod layout;

use std::fmt;
use std::sync::{Arc, Mutex};

use bytemuck::Zeroable;

pub use builder::{Descriptor, TableBuilder};
pub(crate) use layout::{Layout, Log};

use crate::cuda::{Exec, Lane, Sweep};
use crate::graph::Work;
use crate::memory::Held;
use crate::{Device, Error, Result, Stream, lock};

/// A batch whose descriptors and count sit in device memory, where an earlier kernel writes them.
///
/// Each launch reads them afresh. The device checks every entry against the rules and against the
/// memory that the table was given, skips a bad one and [reports it](Self::skipped). The rest run
/// with the effect of running in order.
///
/// ```
/// use graphfuse::{CUDA_MEMSET_NODE_PARAMS, Device};
///
/// let device = Device::best()?;
/// let episodes = device.upload(&[7u32; 4])?;
/// let (fills, count) = (device.alloc(64)?, device.alloc(1)?);
/// let mut resets = device.table(&fills, &count).write(&episodes).build()?;
///
/// // A kernel would write these. The second runs past the end.
/// let reset = |episode: u64| CUDA_MEMSET_NODE_PARAMS {
///     dst: episodes.address() + 4 * episode, pitch: 0, value: 0, element_size: 4, width: 1, height: 1,
/// };
/// fills.slice(..2)?.upload(&[reset(1), reset(4)])?;
/// count.upload(&[2])?;
///
/// resets.run()?;
/// assert_eq!(episodes.download()?, [7, 0, 7, 7]);
/// assert_eq!(resets.skipped()?.reasons[0].entry(), Some(1));
/// # Ok::<(), graphfuse::Error>(())
/// ```
pub struct Table {
    device: Device,
    pub(crate) shared: Arc<Shared>,
    replay: Option<Exec>,
    /// Where it last ran.
    last: Option<Arc<Lane>>,
}

pub(crate) struct Shared {
    layout: Layout,
    pub held: Held,
    /// `None` on the CPU.
    pub sweep: Option<Sweep>,
    cpu_log: Mutex<Log>,
}

/// What a [`Table`] left undone.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Skipped {
    /// The number of bad entries.
    pub count: u64,
    /// Why, for up to 64 of them, in the order of their indices.
    pub reasons: Vec<Error>,
    /// The highest count that was above the table's capacity. Only the entries that exist were run.
    pub excess_count: Option<u32>,
}

impl Skipped {
    /// Whether every entry ran.
    pub fn is_empty(&self) -> bool {
        self.count == 0 && self.excess_count.is_none()
    }
}

impl Shared {
    /// # Safety
    /// The table must be the CPU's, and `held` be locked.
    pub unsafe fn run_on_cpu(&self) {
        // SAFETY: passed on to the caller.
        unsafe { self.layout.run_on_cpu(&mut lock(&self.cpu_log)) }
    }
}

impl Table {
    /// The device that runs it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// [`run_on`](Self::run_on) the default stream.
    pub fn run(&mut self) -> Result<()> {
        self.run_on(self.device.default_stream()?)
    }

    /// Launches the table without waiting for it. It runs after its own earlier launches.
    ///
    /// If the stream is being captured, the graph keeps the table's memory alive. Launching that
    /// graph while the table runs elsewhere spoils the results, though only within that memory.
    pub fn run_on(&mut self, stream: &Stream) -> Result<()> {
        self.launch(stream, false)
    }

    /// [`replay_on`](Self::replay_on) the default stream.
    pub fn replay(&mut self) -> Result<()> {
        self.replay_on(self.device.default_stream()?)
    }

    /// Like [`run_on`](Self::run_on), but as a CUDA graph, which is cheaper from the second launch on.
    pub fn replay_on(&mut self, stream: &Stream) -> Result<()> {
        self.launch(stream, true)
    }

    /// Waits for the device's work, and tells what was skipped since the last call.
    pub fn skipped(&mut self) -> Result<Skipped> {
        self.device.synchronize()?;
        let log = match &self.shared.sweep {
            Some(sweep) => sweep.take_log()?,
            None => std::mem::replace(&mut *lock(&self.shared.cpu_log), Log::zeroed()),
        };
        Ok(self.shared.layout.explain(log))
    }

    fn launch(&mut self, stream: &Stream, as_graph: bool) -> Result<()> {
        if let Some(branch) = stream.branch() {
            return branch.add("Table::run_on", Work::table(&stream.device(), self));
        }
        let Self {
            device,
            shared,
            replay,
            last,
        } = self;
        let lane = stream.lane_on(device)?;
        let _locked = shared.held.lock()?;
        let (Some(lane), Some(sweep)) = (lane, &shared.sweep) else {
            // SAFETY: this is the CPU, and the memory is locked.
            unsafe { shared.run_on_cpu() };
            return Ok(());
        };
        lane.submit(shared, |queue| {
            if !queue.capturing && !last.as_ref().is_some_and(|last| Arc::ptr_eq(last, lane)) {
                last.as_ref().map_or(Ok(()), |last| last.precede(queue))?;
                *last = Some(lane.clone());
            }
            // SAFETY: `shared` holds the scratch, the descriptors and all that a checked entry can reach.
            unsafe {
                match replay {
                    _ if !as_graph || queue.capturing => sweep
                        .commands
                        .iter()
                        .try_for_each(|command| command.enqueue(queue)),
                    Some(exec) => exec.launch(queue),
                    None => replay
                        .insert(Exec::chain(queue.context, &sweep.commands)?.0)
                        .launch(queue),
                }
            }
        })
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Table(up to {} entries on {})",
            self.shared.layout.capacity, self.device
        )
    }
}
