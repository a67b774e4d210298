//! A list of fills and copies that runs as one launch.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use graphfuse_plan::graph::{self, Kind};
use graphfuse_plan::{Op, Region, Waves, room};

use super::check::{Checked, Checker};
use super::entry::{Entry, Form};
use super::gpu::{Command, Lowering, Program, Replay};
use crate::driver::Queue;
use crate::memory::{self, Held};
use crate::stream::Action;
use crate::{Device, Error, Result, Stream};

/// Fills and copies that have been checked, and that run with the effect of running in order.
///
/// Entries that do not depend on one another take one launch. A batch keeps its memory alive, and
/// may be changed or dropped while a launch is in flight.
///
/// ```
/// use graphfuse::native::NativeStruct;
/// use graphfuse::{CUDA_MEMSET_NODE_PARAMS, Device, Entry};
///
/// let device = Device::best()?;
/// let pool = device.alloc::<u32>(6)?;
/// let mut fills = CUDA_MEMSET_NODE_PARAMS::calloc_buffer(3)?;
/// for (i, fill) in (0..).zip(fills.iter_mut()) {
///     fill.set(pool.address() + 8 * u64::from(i), 0, i, 4, 2, 1);
/// }
/// let mut batch = device.batch(&fills)?;
/// batch.replay()?;
/// batch.set(0, Entry::fill(pool.slice(..1)?, 9))?;
/// batch.replay()?;
/// assert_eq!(pool.download()?, [9, 0, 1, 1, 2, 2]);
/// # Ok::<(), graphfuse::Error>(())
/// ```
pub struct Batch {
    entries: Entries,
    prepared: Arc<Prepared>,
    /// Whether `entries` has changed since `prepared`.
    changed: bool,
    replay: Option<Replay>,
    /// Whether `replay` runs `prepared`.
    replay_is_current: bool,
}

/// Checked entries, by the user's indices.
struct Entries {
    checker: Checker,
    ops: Vec<Op>,
    owners: Vec<[u32; 2]>,
    /// All the ops of each entry that has several. Its place in `ops` then means nothing.
    patterns: BTreeMap<usize, Vec<Op>>,
}

/// The owners of an entry that does nothing, and whose op means nothing.
const IDLE: [u32; 2] = [u32::MAX; 2];
/// The same for a fence.
const FENCE: [u32; 2] = [u32::MAX, 0];

fn is_active(owners: &[u32; 2]) -> bool {
    owners[0] != u32::MAX
}

struct Prepared {
    held: Held,
    waves: Waves,
    /// `None` on the CPU.
    program: Option<Program>,
    /// Only the CPU needs these, and only if they are not one for each entry.
    active: Option<Vec<Op>>,
    is_fenced: bool,
}

impl Device {
    /// Checks `entries`, and prepares them to run. They are [`Entry`]s or descriptors, in any collection.
    ///
    /// The first entry that breaks a rule is the error. A batch has at most 2²⁶ entries.
    pub fn batch(&self, entries: impl IntoIterator<Item: Into<Entry>>) -> Result<Batch> {
        let entries = Entries::new(self, entries)?;
        let prepared = entries.prepare(entries.checker.held())?;
        Ok(Batch {
            entries,
            prepared,
            changed: false,
            replay: None,
            replay_is_current: false,
        })
    }
}

/// Checked ops as a plan's node.
pub(crate) fn batch_kind(device: &Device, ops: Arc<[Op]>) -> Kind {
    Kind::Batch(graph::Batch::new(ops, device.ordinal().unwrap_or(0)))
}

fn too_many() -> Error {
    Error::invalid(
        format_args!("a batch has at most {} entries", Waves::MAX_ENTRIES),
        "split them over several batches",
    )
}

/// Refuses a batch that has, or is known to get, more than this many entries or ops.
#[inline]
pub(crate) fn limited(count: usize) -> Result<usize> {
    (count <= Waves::MAX_ENTRIES)
        .then_some(count)
        .ok_or_else(too_many)
}

impl Entries {
    fn new(device: &Device, entries: impl IntoIterator<Item: Into<Entry>>) -> Result<Self> {
        let entries = entries.into_iter();
        let expected = limited(entries.size_hint().0)?;
        let mut this = Self {
            checker: Checker::new(device),
            ops: Vec::new(),
            owners: Vec::new(),
            patterns: BTreeMap::new(),
        };
        let mut more_ops = 0;
        for (index, entry) in entries.enumerate() {
            limited(index + 1 + more_ops)?;
            if index == this.ops.capacity() {
                let more = expected.saturating_sub(index).max(1);
                room::reserve(&mut this.ops, more)?;
                room::reserve(&mut this.owners, more)?;
            }
            let (op, owner, pattern) = this.check(index, entry.into())?;
            this.ops.push(op);
            this.owners.push(owner);
            if let Some(ops) = pattern {
                more_ops += ops.len() - 1;
                this.patterns.insert(index, ops);
            }
        }
        Ok(this)
    }

    /// What the entry has in `ops`, in `owners` and in `patterns`.
    #[inline(always)]
    fn check(&mut self, index: usize, entry: Entry) -> Result<(Op, [u32; 2], Option<Vec<Op>>)> {
        let blame = |error: Error| error.at_entry(index);
        let (owners, pattern) = match entry.0 {
            Form::Fence => (FENCE, None),
            Form::Pattern { dst, value } => {
                let (ops, owners) = self.checker.check_pattern(dst, &value).map_err(blame)?;
                (owners, Some(ops))
            }
            _ => match self.checker.check(entry).map_err(blame)? {
                Some(Checked { op, owners }) => return Ok((op, owners, None)),
                None => (IDLE, None),
            },
        };
        let op = Region::linear(0, 1).and_then(|byte| Op::fill(byte, 0, 1));
        Ok((op.expect("a valid fill"), owners, pattern))
    }

    fn ops_of(&self, index: usize) -> &[Op] {
        match self.patterns.get(&index) {
            Some(ops) => ops,
            None => &self.ops[index..index + usize::from(is_active(&self.owners[index]))],
        }
    }

    fn active(&self) -> Cow<'_, [Op]> {
        if self.patterns.is_empty() && self.owners.iter().all(is_active) {
            return Cow::Borrowed(&self.ops);
        }
        (0..self.ops.len())
            .flat_map(|index| self.ops_of(index))
            .copied()
            .collect()
    }

    /// Lets go of memory that only replaced entries used.
    fn trim(&mut self) -> Held {
        let owners = self.owners.iter_mut().filter(|owners| is_active(owners));
        self.checker.retain(owners)
    }

    fn prepare(&self, held: Held) -> Result<Arc<Prepared>> {
        let (ops, mut fences) = (self.active(), Vec::new());
        let is_irregular = matches!(ops, Cow::Owned(_));
        if is_irregular {
            let mut before = 0;
            for (index, owners) in self.owners.iter().enumerate() {
                fences.extend((*owners == FENCE).then_some(before));
                before += self.ops_of(index).len();
            }
            limited(before)?;
        }
        let (waves, is_fenced) = (Waves::fenced(&ops, &fences)?, !fences.is_empty());
        let lowering = match is_fenced {
            true => Lowering::WaveByWave,
            false => Lowering::Fastest,
        };
        let program = (self.checker.device.gpu())
            .map(|gpu| Program::new(gpu, &ops, &waves, lowering))
            .transpose()?;
        let active = (program.is_none() && is_irregular).then(|| ops.into_owned());
        Ok(Arc::new(Prepared {
            held,
            waves,
            program,
            active,
            is_fenced,
        }))
    }
}

impl Batch {
    /// The device that runs it.
    pub fn device(&self) -> &Device {
        &self.entries.checker.device
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.entries.ops.len()
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The launches that one [`run`](Self::run) takes: one, unless entries depend on one another or
    /// there are [fences](Entry::fence).
    ///
    /// The CPU counts the groups of independent entries that it runs in turn.
    pub fn launches(&mut self) -> Result<usize> {
        self.refresh()?;
        Ok(self
            .prepared
            .program
            .as_ref()
            .map_or(self.prepared.waves.len(), |program| program.commands.len()))
    }

    /// Replaces one entry for later launches. If it is refused, the batch stays as it was.
    pub fn set(&mut self, index: usize, entry: impl Into<Entry>) -> Result<()> {
        let (len, entries) = (self.len(), &mut self.entries);
        if index >= len {
            return Err(Error::invalid(
                format_args!("the batch has {len} entries"),
                "use update to change their number",
            )
            .at_entry(index));
        }
        if entries.checker.gathered() > 4 * len {
            entries.trim();
        }
        let pattern;
        (entries.ops[index], entries.owners[index], pattern) =
            entries.check(index, entry.into())?;
        match pattern {
            Some(ops) => entries.patterns.insert(index, ops),
            None => entries.patterns.remove(&index),
        };
        self.changed = true;
        Ok(())
    }

    /// Replaces all entries, with any number of new ones. If one is refused, the batch stays as it was.
    pub fn update(&mut self, entries: impl IntoIterator<Item: Into<Entry>>) -> Result<()> {
        let entries = Entries::new(self.device(), entries)?;
        self.prepared = entries.prepare(entries.checker.held())?;
        (self.entries, self.changed, self.replay_is_current) = (entries, false, false);
        Ok(())
    }

    /// [`run_on`](Self::run_on) the default stream.
    pub fn run(&mut self) -> Result<()> {
        self.run_on(self.device().default_stream()?)
    }

    /// Launches the entries without waiting for them.
    ///
    /// If the stream is being captured, the graph gets the entries as they are now, and keeps their
    /// memory alive for as long as it or any instance of it exists.
    pub fn run_on(&mut self, stream: &Stream) -> Result<()> {
        self.launch(stream, false)
    }

    /// [`replay_on`](Self::replay_on) the default stream.
    pub fn replay(&mut self) -> Result<()> {
        self.replay_on(self.device().default_stream()?)
    }

    /// Like [`run_on`](Self::run_on), but as a CUDA graph, which is cheaper from the second launch on.
    ///
    /// The first call instantiates the graph. No change to the batch makes it do so again. A batch
    /// with a [fence](Entry::fence) just runs.
    pub fn replay_on(&mut self, stream: &Stream) -> Result<()> {
        self.launch(stream, true)
    }

    /// The work of the entries that do something.
    pub(crate) fn ops(&self) -> Cow<'_, [Op]> {
        self.entries.active()
    }

    #[inline]
    fn refresh(&mut self) -> Result<()> {
        if self.changed {
            let held = self.entries.trim();
            self.prepared = self.entries.prepare(held)?;
            (self.changed, self.replay_is_current) = (false, false);
        }
        Ok(())
    }

    #[inline]
    fn launch(&mut self, stream: &Stream, as_graph: bool) -> Result<()> {
        let on_gpu = stream.on_gpu_of(self.device())?;
        self.refresh()?;
        let Self {
            entries,
            prepared,
            replay,
            replay_is_current,
            ..
        } = self;
        let (Some(on_gpu), Some(program)) = (on_gpu, &prepared.program) else {
            return self.run_on_cpu(stream);
        };
        let enqueue = |queue: &Queue<'_>| {
            if !as_graph || queue.is_captured || prepared.is_fenced || program.commands.is_empty() {
                return Command::enqueue_all(&program.commands, queue);
            }
            let as_one_kernel = || {
                Program::as_nodes(
                    on_gpu.gpu,
                    &entries.active(),
                    &prepared.waves,
                    Lowering::OneKernel,
                )
            };
            let replay = match replay {
                Some(replay) if *replay_is_current => replay,
                Some(replay) => {
                    (replay.aim(&queue.entered, program, as_one_kernel)).map(|()| replay)?
                }
                None => replay.insert(Replay::new(on_gpu.gpu, program, as_one_kernel)?),
            };
            *replay_is_current = true;
            replay.launch(queue)
        };
        stream.submit(
            "Batch::run_on",
            &prepared.held,
            || prepared.clone(),
            enqueue,
        )
    }

    #[allow(unsafe_code)]
    fn run_on_cpu(&self, stream: &Stream) -> Result<()> {
        let Prepared {
            held,
            waves,
            active,
            ..
        } = &*self.prepared;
        let ops = active.as_ref().unwrap_or(&self.entries.ops);
        if stream.is_recording() {
            let kind = || batch_kind(self.device(), ops[..].into());
            return stream.submit_on_cpu("Batch::run_on", held, Action::Ops, kind);
        }
        let _locked = held.lock()?;
        // SAFETY: the checker found each op inside the CPU's memory that is now locked, and apart from
        // itself. The waves were prepared from these ops.
        unsafe { memory::run(ops, waves, &mut Default::default()) }
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} entries on {})", self.len(), self.device())
    }
}
