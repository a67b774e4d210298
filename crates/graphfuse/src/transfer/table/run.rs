//! Launching a table.

use std::fmt;
use std::sync::{Arc, Mutex};

use bytemuck::Zeroable;
use graphfuse_plan::graph::Kind;

use super::layout::{Layout, Log};
use super::sweep::Sweep;
use crate::device::LastStream;
use crate::driver::Queue;
use crate::memory::Held;
use crate::mutex::lock;
use crate::stream::{Action, CpuCode};
use crate::transfer::gpu::{Chain, Command, Routine};
use crate::{Device, Error, Result, Skipped, Stream};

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
    shared: Arc<SharedTable>,
    replay: Option<Chain>,
    last: LastStream,
}

/// What a table has in common with the graphs that run it.
pub(crate) struct SharedTable {
    layout: Layout,
    pub held: Held,
    /// `None` on the CPU.
    sweep: Option<Sweep>,
    cpu_log: Mutex<Log>,
}

impl SharedTable {
    /// A table as a plan sees it.
    pub fn kind() -> Kind {
        Kind::Other("table".into())
    }
}

impl Routine for SharedTable {
    fn noun(&self) -> &'static str {
        "a table"
    }

    fn commands(&self) -> &[Command] {
        self.sweep.as_ref().map_or(&[], |sweep| &sweep.commands)
    }
}

#[allow(unsafe_code)]
impl CpuCode for SharedTable {
    fn is_user_code(&self) -> bool {
        false
    }

    unsafe fn run(&self) -> Result<()> {
        // SAFETY: `held` has all the memory that the layout names, and the caller has locked it.
        unsafe { self.layout.run_on_cpu(&mut lock(&self.cpu_log)) };
        Ok(())
    }
}

impl Table {
    /// `held` must have all the memory that `layout` names.
    pub(super) fn new(device: Device, layout: Layout, held: Held) -> Result<Self> {
        let sweep = device.gpu().map(|gpu| Sweep::new(gpu, &layout));
        let shared = SharedTable {
            layout,
            held,
            sweep: sweep.transpose()?,
            cpu_log: Mutex::new(Log::zeroed()),
        };
        Ok(Self {
            device,
            shared: shared.into(),
            replay: None,
            last: LastStream::default(),
        })
    }

    /// For work that belongs to `device`.
    pub(crate) fn share(&self, device: &Device) -> Result<Arc<SharedTable>> {
        if self.device == *device {
            return Ok(self.shared.clone());
        }
        Err(Error::invalid(
            format_args!(
                "the table is of {}, but the work is for {device}",
                self.device
            ),
            format_args!("build it on {device}"),
        ))
    }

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
        const CALL: &str = "Table::run_on";
        if stream.is_recording() {
            (self.share(&stream.device())).map_err(|error| stream.refuse(CALL, error))?;
        }
        let Self {
            device,
            shared,
            replay,
            last,
        } = self;
        let Some(on_gpu) = stream.on_gpu_of(device)? else {
            let action = Action::Run(shared.clone());
            return stream.submit_on_cpu(CALL, &shared.held, action, SharedTable::kind);
        };
        let enqueue = |queue: &Queue<'_>| {
            if !queue.is_captured {
                last.move_to(on_gpu, queue)?;
            }
            let chain = match replay {
                _ if !as_graph || queue.is_captured => {
                    return Command::enqueue_all(shared.commands(), queue);
                }
                Some(chain) => chain,
                None => replay.insert(Chain::new(on_gpu.gpu.context, shared.commands())?),
            };
            chain.instance.launch(queue)
        };
        stream.submit(CALL, &shared.held, || shared.clone(), enqueue)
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
