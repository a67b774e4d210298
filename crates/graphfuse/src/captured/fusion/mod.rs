//! Matching, fusing and compiling on a thread of their own, while the graph is replayed as it is.

mod cache;
mod compiler;
mod trials;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use graphfuse_plan::fuse::{self, Generated, Refusal};
use graphfuse_plan::trace::Trace;
use graphfuse_plan::tune::Candidates;

pub(super) use compiler::Compiler;
pub use trials::{Framework, SampleCalls};

use super::driver_editor::Unedited;
use crate::device::{Gpu, PooledMemory};
use crate::interrupt::poll_until;
use crate::mutex::lock;
use crate::{Error, Result};

/// Graphs take turns, so that each finds the matches and the kernels of those before it.
static TURN: Mutex<()> = Mutex::new(());
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Returns once no thread is compiling, and none will again. NVRTC does not survive the process's exit.
pub fn stop_fusing() {
    IS_EXITING.store(true, Ordering::Relaxed);
    drop(lock(&TURN));
}

/// One graph's work. After a drop, it ends with the trials, which other graphs may need.
pub(super) struct Job {
    thread: JoinHandle<Result<Fused>>,
    _is_wanted: Arc<()>,
}

pub(super) struct Fused {
    /// Their kernels are loaded.
    pub candidates: Candidates,
    pub refusals: Vec<(usize, Refusal)>,
    pub scratch: Option<Arc<Scratch>>,
}

/// Where generated kernels leave partial results for one another.
pub(super) struct Scratch {
    pub memory: PooledMemory,
    pub bytes: u64,
}

impl Scratch {
    /// `None` if these need none.
    pub fn for_kernels(gpu: &'static Gpu, kernels: &[Generated]) -> Result<Option<Arc<Self>>> {
        let new = |bytes: u64| {
            PooledMemory::unspecified(gpu, bytes as usize)
                .map(|memory| Arc::new(Self { memory, bytes }))
        };
        Some(Self::bytes_for(kernels))
            .filter(|&it| it > 0)
            .map(new)
            .transpose()
    }

    pub fn bytes_for(kernels: &[Generated]) -> u64 {
        kernels
            .iter()
            .map(|it| it.launch.scratch_bytes)
            .fold(0, u64::max)
    }
}

impl Job {
    /// The framework runs its samples before this returns.
    pub fn start(
        compiler: Compiler,
        (trace, captured): (Trace, &mut Unedited),
        samples: Vec<fuse::Sample>,
        framework: Framework<'_>,
    ) -> Result<Self> {
        trials::open(&compiler, (&trace, captured), &samples, framework)?;
        let is_wanted = Arc::new(());
        let owner = Arc::downgrade(&is_wanted);
        let work = move || {
            let go_on = |is_wanted: bool| match is_wanted && !IS_EXITING.load(Ordering::Relaxed) {
                true => Ok(()),
                false => Err(Error::other("the process is exiting")),
            };
            let _turn = lock(&TURN);
            go_on(true)?;
            let _relaxed = compiler.gpu.context.enter_relaxed()?;
            let matches = trials::close(&compiler, &samples, || go_on(true))?;
            go_on(owner.strong_count() > 0)?;
            let fusion = fuse::fuse(&trace, &matches.into(), Default::default());
            let (mut candidates, mut scratch) = (Candidates::default(), None);
            if let Some(variant) = &fusion.variant {
                go_on(owner.strong_count() > 0)?;
                compiler.commands(
                    &Vec::from_iter(variant.kernels.iter().map(|it| &it.launch)),
                    0,
                )?;
                scratch = Scratch::for_kernels(compiler.gpu, &variant.kernels)?;
                candidates = trace.candidates(Some(variant));
            }
            candidates.objection = fusion.objection.or(candidates.objection);
            Ok(Fused {
                candidates,
                refusals: fusion.refusals,
                scratch,
            })
        };
        let thread = std::thread::Builder::new()
            .name("graphfuse-fusion".into())
            .spawn(work);
        Ok(Self {
            thread: thread.map_err(Error::from_source)?,
            _is_wanted: is_wanted,
        })
    }

    pub fn is_done(&self) -> bool {
        self.thread.is_finished()
    }

    /// On a thread that can be interrupted, it returns once the work is done.
    pub fn poll(&self) -> Result<()> {
        poll_until(|| Ok(self.is_done())).map(drop)
    }

    pub fn finish(self) -> Result<Fused> {
        let panicked = |_| {
            Err(Error::other(
                "the compiler has a bug, so please report this",
            ))
        };
        self.thread.join().unwrap_or_else(panicked)
    }
}
