//! One call of a block copy, checked and ready for a stream or a graph.

use std::sync::{Arc, Mutex};

use bytemuck::{Zeroable, bytes_of, bytes_of_mut, cast_slice};
use graphfuse_plan::Region;
use graphfuse_plan::graph::{Accesses, Kernel, Kind};

use super::cpu;
use super::launch::{INLINE_INDICES, Launcher};
use super::layers::Layers;
use super::pairs::{List, Log};
use crate::device::{Gpu, PooledMemory};
use crate::memory::Held;
use crate::mutex::lock;
use crate::stream::CpuCode;
use crate::transfer::gpu::{Command, Routine};
use crate::{Device, Result};

/// What all the jobs of one block copy share.
pub(super) struct Cache {
    pub device: Device,
    pub layers: Layers,
    pub held: Arc<Held>,
    /// `None` on the CPU.
    pub launcher: Option<Launcher>,
    pub log: Arc<SharedLog>,
}

pub(super) enum SharedLog {
    Cpu(Box<Mutex<Log>>),
    Gpu(PooledMemory),
}

impl SharedLog {
    pub fn new(gpu: Option<&'static Gpu>) -> Result<Self> {
        Ok(match gpu {
            Some(gpu) => Self::Gpu(PooledMemory::new(gpu, bytes_of(&Log::zeroed()))?),
            None => Self::Cpu(Mutex::new(Log::zeroed()).into()),
        })
    }

    /// The log so far, which starts afresh. No launch may be in flight.
    pub fn take(&self) -> Result<Log> {
        let mut log = Log::zeroed();
        match self {
            Self::Cpu(kept) => std::mem::swap(&mut log, &mut lock(kept)),
            Self::Gpu(memory) => {
                memory.read(bytes_of_mut(&mut log))?;
                if log.skipped != 0 {
                    memory.write(bytes_of(&Log::zeroed()))?;
                }
            }
        }
        Ok(log)
    }
}

pub(crate) struct Job {
    cache: Arc<Cache>,
    list: List,
    /// The layers, their sources, and the list if that is the user's memory.
    pub held: Arc<Held>,
    /// The list, if it came from the host.
    given: Vec<i32>,
    commands: Vec<Command>,
    _memory: [Option<Arc<PooledMemory>>; 2],
}

impl Job {
    /// The list has passed its count's check. It is `given`, or else lies in `held`. `survey` provides scratch memory.
    pub(super) fn new(
        cache: &Arc<Cache>,
        (mut list, given): (List, Vec<i32>),
        held: Arc<Held>,
        survey: impl FnOnce(&'static Gpu, usize) -> Result<Arc<PooledMemory>>,
    ) -> Result<Self> {
        let (mut commands, mut memory) = (Vec::new(), [None, None]);
        if let (Some(launcher), SharedLog::Gpu(log), 1..) =
            (&cache.launcher, &*cache.log, list.count)
        {
            let mut inline = &given[..];
            if given.len() > INLINE_INDICES {
                let upload = memory[0].insert(Arc::new(PooledMemory::new(
                    launcher.gpu,
                    cast_slice(&given),
                )?));
                (list.address, inline) = (upload.address, &[]);
            }
            memory[1] = (launcher
                .survey_bytes(list)
                .map(|bytes| survey(launcher.gpu, bytes)))
            .transpose()?;
            commands = launcher.commands(
                list,
                inline,
                log.address,
                memory[1].as_ref().map(|it| it.address),
            )?;
        }
        Ok(Self {
            cache: cache.clone(),
            list,
            held,
            given,
            commands,
            _memory: memory,
        })
    }

    /// As a plan sees it.
    pub fn kind(&self) -> Kind {
        let (
            List {
                form,
                address,
                count,
                index_size,
            },
            layers,
        ) = (self.list, self.cache.layers.all.iter());
        let list = Region::linear(
            address,
            (count * form.indices_in_an_item() * index_size) as u64,
        );
        let reads = layers
            .clone()
            .flat_map(|it| [it.src, it.dst])
            .chain(list.filter(|_| self.given.is_empty()));
        Kind::Kernel(Arc::new(Kernel {
            name: "graphfuse_blocks".into(),
            accesses: Some(Accesses::new(reads, layers.map(|it| it.dst))),
            ..Kernel::default()
        }))
    }
}

impl Routine for Job {
    fn noun(&self) -> &'static str {
        "a block copy"
    }

    fn commands(&self) -> &[Command] {
        &self.commands
    }
}

#[allow(unsafe_code)]
impl CpuCode for Job {
    fn is_user_code(&self) -> bool {
        false
    }

    unsafe fn run(&self) -> Result<()> {
        let SharedLog::Cpu(log) = &*self.cache.log else {
            unreachable!("a GPU runs the commands")
        };
        let mut list = self.list;
        if !self.given.is_empty() {
            list.address = self.given.as_ptr().expose_provenance() as u64;
        }
        // SAFETY: `held`, which the caller has locked, has the layers, and the list unless that is our own.
        unsafe { cpu::run(&self.cache.layers, list, &mut lock(log)) }
    }
}
