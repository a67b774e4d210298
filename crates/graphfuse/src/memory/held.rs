//! The memory that some work touches, and locking it against the host.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::allocation::{Allocation, Exposure};
use super::locks::{Guard, Keys, Locks, Refusal};
use crate::driver::refuse_in_callback;
use crate::interrupt::Interrupt;
use crate::{Error, ErrorKind, Result};

/// A rayon worker waits no longer than this for users' code, which may be waiting for that worker.
const WORKER_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(crate) struct Use {
    pub allocation: Arc<Allocation>,
    pub writes: bool,
}

/// Those of one node, which are seldom more than four.
pub(crate) type Uses = smallvec::SmallVec<[Use; 4]>;

/// Keeps allocations alive, each once.
#[derive(Clone, Default)]
pub(crate) struct Held {
    all: Vec<Use>,
    /// Of those that the host can touch, if there are any.
    keys: Option<Keys>,
}

/// While this lives, no other thread writes these allocations from the host or launches work that
/// does, or reads so those that are written. GPU work that was launched earlier may still be running.
pub(crate) struct Locked {
    _guard: Option<Guard<'static>>,
}

impl Use {
    #[inline]
    pub fn new(allocation: &Arc<Allocation>, writes: bool) -> Self {
        let allocation = allocation.clone();
        Self { allocation, writes }
    }

    fn key(&self) -> (usize, bool) {
        (Arc::as_ptr(&self.allocation).addr(), self.writes)
    }
}

impl FromIterator<Use> for Held {
    fn from_iter<I: IntoIterator<Item = Use>>(uses: I) -> Self {
        let mut all = Vec::from_iter(uses);
        all.sort_unstable_by_key(|it| (it.key().0, !it.writes));
        all.dedup_by_key(|it| it.key().0);
        let mut keys = (all.iter().filter(|it| it.allocation.is_host_memory()))
            .map(Use::key)
            .peekable();
        let keys = keys.peek().is_some().then(|| keys.collect());
        Self { all, keys }
    }
}

impl Held {
    pub fn all(&self) -> &[Use] {
        &self.all
    }

    /// The CPU's fills and copies run under this lock, and a GPU's work is enqueued under it.
    #[inline]
    pub fn lock(&self) -> Result<Locked> {
        self.lock_for(false)
    }

    /// Users' code is a twin, a host closure or one that has a slice.
    #[inline]
    pub fn lock_for(&self, runs_user_code: bool) -> Result<Locked> {
        let _guard = self
            .keys
            .as_ref()
            .map(|keys| acquire(keys, runs_user_code))
            .transpose()?;
        Ok(Locked { _guard })
    }

    /// Says that, while the result lives, work which takes no lock may write what this writes.
    pub fn expose(&self) -> Vec<Exposure> {
        let written = (self.all.iter()).filter(|it| it.writes && it.allocation.is_host_memory());
        written.map(|it| Exposure::new(&it.allocation)).collect()
    }
}

#[inline(never)]
fn acquire(keys: &Keys, runs_user_code: bool) -> Result<Guard<'static>> {
    static LOCKS: LazyLock<Locks> = LazyLock::new(Locks::default);
    thread_local!(static THREAD: u8 = const { 0 });
    let (thread, mut interrupt) = (
        THREAD.with(|it| std::ptr::from_ref(it).addr()),
        Interrupt::default(),
    );
    let keep_waiting = |delay| {
        // The holder may be waiting for this very callback.
        refuse_in_callback()?;
        if delay > WORKER_PATIENCE && rayon::current_thread_index().is_some() {
            return Err(Error::new(
                ErrorKind::Busy,
                format_args!(
                    "a CPU twin, a host closure or a slice has had the memory for over {WORKER_PATIENCE:?}, and may be waiting for this rayon worker"
                ),
                "make this call from an ordinary thread, or give each task a buffer of its own",
            ));
        }
        interrupt.check()
    };
    (LOCKS.acquire(thread, keys.clone(), runs_user_code, keep_waiting)).map_err(|refusal| match refusal {
        Refusal::Reentered => Error::new(
            ErrorKind::Busy,
            "this thread already has the memory open as a slice",
            "use that slice, or make this call after the closure that received it",
        ),
        Refusal::Circle => Error::new(
            ErrorKind::Busy,
            "another thread has the memory open as a slice, and waits for one that this thread has open",
            "nest the slices in the same order on every thread, or make this call after the closure",
        ),
        Refusal::GaveUp(error) => error,
    })
}
