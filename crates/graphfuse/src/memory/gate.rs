//! Keeping two threads, or a thread and a launch, out of the same host-visible bytes.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, PoisonError};

use crate::interrupt::poll_until;
use crate::{Error, ErrorKind, Result, lock};

/// A lock with no guard, so that holding thousands allocates nothing. It holds its owner's id.
#[derive(Default)]
pub(super) struct Gate(AtomicUsize);

// Contention is rare, so all gates share one place to sleep.
static SLEEPERS: AtomicUsize = AtomicUsize::new(0);
static BED: Mutex<()> = Mutex::new(());
static OPENED: Condvar = Condvar::new();

fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

impl Gate {
    #[inline]
    pub fn close(&self) -> Result<()> {
        let me = this_thread();
        match self.0.compare_exchange(0, me, SeqCst, SeqCst) {
            Ok(_) => Ok(()),
            Err(owner) if owner == me => Err(Error::new(
                ErrorKind::Busy,
                "this thread already has the memory open as a slice",
                "use that slice, or make this call after the closure that received it",
            )),
            Err(_) => {
                // The owner may be waiting for this very callback.
                crate::cuda::refuse_in_callback()?;
                if !poll_until(|| Ok(self.0.compare_exchange(0, me, SeqCst, SeqCst).is_ok()))? {
                    self.wait(me);
                }
                Ok(())
            }
        }
    }

    #[cold]
    fn wait(&self, me: usize) {
        let mut bed = lock(&BED);
        SLEEPERS.fetch_add(1, SeqCst);
        while self.0.compare_exchange(0, me, SeqCst, SeqCst).is_err() {
            bed = OPENED.wait(bed).unwrap_or_else(PoisonError::into_inner);
        }
        SLEEPERS.fetch_sub(1, SeqCst);
    }

    #[inline]
    pub fn open(&self) {
        self.0.store(0, SeqCst);
        if SLEEPERS.load(SeqCst) != 0 {
            drop(lock(&BED));
            OPENED.notify_all();
        }
    }
}
