//! Choosing where work runs.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use crate::cuda::{self, Context};
use crate::memory::Registry;
use crate::{Error, ErrorKind, Result, Stream, lock};

/// A GPU, or the CPU standing in for one. The same program gives the same bytes on both.
///
/// Handles to one device are equal and share its memory. A GPU is used through its primary
/// context, as PyTorch and cudarc use it, and stays open until the process ends.
#[derive(Clone)]
pub struct Device {
    pub(crate) state: &'static State,
    fallback: Option<Arc<str>>,
}

/// All that the process keeps for one device.
pub(crate) struct State {
    pub cuda: Option<Context>,
    pub registry: Registry,
    /// The first panic in a host closure on a GPU that no wait has returned yet.
    pub panic: Mutex<Option<Error>>,
    stream: OnceLock<Stream>,
}

static CPU: State = State::new(None);
static GPUS: Mutex<BTreeMap<u32, &State>> = Mutex::new(BTreeMap::new());

impl State {
    const fn new(cuda: Option<Context>) -> Self {
        Self {
            cuda,
            registry: Registry::new(),
            panic: Mutex::new(None),
            stream: OnceLock::new(),
        }
    }

    /// Every wait that the user asks for ends with this.
    pub fn take_panic(&self) -> Result<()> {
        lock(&self.panic).take().map_or(Ok(()), Err)
    }

    pub fn device(&'static self) -> Device {
        Device {
            state: self,
            fallback: None,
        }
    }
}

impl Device {
    /// The first GPU if there is one. Otherwise the CPU, with a
    /// [`fallback_reason`](Self::fallback_reason).
    ///
    /// A GPU that is there but fails to open is an error.
    pub fn best() -> Result<Self> {
        match Self::cuda(0) {
            Err(reason) if reason.kind() == ErrorKind::Unavailable => {
                let reason = reason.to_string();
                Ok(Self {
                    state: &CPU,
                    fallback: reason.lines().next().map(Arc::from),
                })
            }
            opened => opened,
        }
    }

    /// The CPU. Its work is done by the time that a call returns.
    pub fn cpu() -> Self {
        CPU.device()
    }

    /// The GPU with this ordinal.
    pub fn cuda(ordinal: u32) -> Result<Self> {
        cuda::refuse_in_callback()?;
        let mut gpus = lock(&GPUS);
        if let Some(state) = gpus.get(&ordinal) {
            return Ok(state.device());
        }
        let state = Box::leak(Box::new(State::new(Some(Context::open(ordinal)?))));
        gpus.insert(ordinal, state);
        Ok(state.device())
    }

    /// Opens `auto`, `cpu`, `cuda` or `cuda:N`. Only `auto` ever falls back to the CPU.
    pub fn open(name: &str) -> Result<Self> {
        match (name, name.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Self::best(),
            ("cpu", _) => Ok(Self::cpu()),
            ("cuda", _) => Self::cuda(0),
            (_, Some(Ok(ordinal))) => Self::cuda(ordinal),
            _ => Err(Error::invalid(
                format_args!("{name:?} is not a device"),
                "use auto, cpu, cuda or cuda:N",
            )),
        }
    }

    /// How many GPUs there are, or why there is none.
    pub fn cuda_count() -> Result<u32> {
        cuda::count()
    }

    /// The GPU's ordinal. `None` for the CPU.
    pub fn ordinal(&self) -> Option<u32> {
        self.context().map(|context| context.ordinal)
    }

    /// The model's name, such as `NVIDIA H100 80GB HBM3`, or `CPU`.
    pub fn name(&self) -> &str {
        self.context().map_or("CPU", |context| &context.name)
    }

    /// Why [`best`](Self::best) gave the CPU.
    pub fn fallback_reason(&self) -> Option<&str> {
        self.fallback.as_deref()
    }

    /// A GPU's free and total memory in bytes. `None` for the CPU.
    pub fn memory(&self) -> Result<Option<(u64, u64)>> {
        self.context().map(Context::memory).transpose()
    }

    /// A new stream, independent of all others.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(self.state)
    }

    /// The stream for calls that name none. It is graphfuse's own, not CUDA's legacy stream.
    #[inline]
    pub fn default_stream(&self) -> Result<&'static Stream> {
        if let Some(stream) = self.state.stream.get() {
            return Ok(stream);
        }
        let stream = self.stream()?;
        Ok(self.state.stream.get_or_init(|| stream))
    }

    /// Waits for all the work that graphfuse has put on any of the device's streams.
    pub fn synchronize(&self) -> Result<()> {
        self.context().map_or(Ok(()), Context::synchronize)?;
        self.state.take_panic()
    }

    #[inline]
    pub(crate) fn context(&self) -> Option<&'static Context> {
        self.state.cuda.as_ref()
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.state, other.state)
    }
}

impl Eq for Device {}

/// The name that [`Device::open`] takes.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ordinal() {
            Some(ordinal) => write!(f, "cuda:{ordinal}"),
            None => f.write_str("cpu"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
