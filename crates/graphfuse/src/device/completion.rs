//! Waiting for a GPU without blocking a thread of the caller's.
//!
//! One thread of ours asks the driver and wakes the tasks. A host callback would hold up the stream, and
//! after a fault the driver never makes it.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::handle::State;
use crate::mutex::lock;
use crate::{Error, ErrorKind, Result, driver};

/// How long the watcher sleeps between two looks. It sleeps for good while no task waits.
const PAUSE: Duration = Duration::from_micros(20);

/// The end of some work, as a [`Future`] for any executor. It gives what a `synchronize` would.
///
/// The work runs whether or not this is awaited or dropped. The CPU's is over from the start.
///
/// ```
/// use graphfuse::{Executable, Result, Stream};
///
/// async fn two_steps(step: &mut Executable, stream: &Stream) -> Result<()> {
///     step.launch_on(stream)?;
///     step.launch_async(stream)?.await
/// }
/// ```
#[must_use = "it waits only when it is awaited"]
pub struct Completion {
    state: &'static State,
    /// `None` on the CPU.
    watched: Option<Arc<Watched>>,
}

struct Watched {
    event: Arc<driver::Event>,
    /// Present while the watcher has this.
    waker: Mutex<Option<Waker>>,
}

impl Completion {
    pub(crate) fn new(state: &'static State, event: Option<Arc<driver::Event>>) -> Self {
        let waker = Mutex::default();
        let watched = event.map(|event| Arc::new(Watched { event, waker }));
        Self { state, watched }
    }

    /// Blocks until the work has ended.
    pub fn wait(self) -> Result<()> {
        self.state.refuse_in_callback()?;
        self.watched.map_or(Ok(()), |it| it.event.synchronize())?;
        self.state.take_panic()
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.state.refuse_in_callback()?;
        if let Some(watched) = &self.watched
            && !watched.event.is_reached()?
        {
            let waker = context.waker().clone();
            let earlier = lock(&watched.waker).replace(waker);
            if earlier.is_none() {
                watch(watched).inspect_err(|_| *lock(&watched.waker) = None)?;
            }
            return Poll::Pending;
        }
        Poll::Ready(self.state.take_panic())
    }
}

fn watch(watched: &Arc<Watched>) -> Result<()> {
    static WATCHER: Mutex<Option<Sender<Weak<Watched>>>> = Mutex::new(None);
    let mut watcher = lock(&WATCHER);
    if watcher.is_none() {
        let (sender, receiver) = mpsc::channel();
        let thread = std::thread::Builder::new().name("graphfuse-watcher".into());
        thread.spawn(|| run_watcher(receiver)).map_err(|cause| {
            let problem = format!("the thread that wakes futures cannot start: {cause}");
            Error::new(
                ErrorKind::OutOfMemory,
                problem,
                "raise the limit on threads, or call wait",
            )
            .caused_by(cause)
        })?;
        *watcher = Some(sender);
    }
    let sent = watcher.as_ref().map(|it| it.send(Arc::downgrade(watched)));
    sent.and_then(Result::ok).expect("the watcher never ends");
    Ok(())
}

fn run_watcher(new: Receiver<Weak<Watched>>) {
    while let Ok(first) = new.recv() {
        let mut all = vec![first];
        while !all.is_empty() {
            std::thread::sleep(PAUSE);
            all.extend(new.try_iter());
            // A waker is the executor's code, and its panic must not leave other tasks waiting.
            all.retain(|it| {
                catch_unwind(AssertUnwindSafe(|| {
                    it.upgrade().is_some_and(|it| it.is_pending())
                }))
                .unwrap_or(false)
            });
        }
    }
}

impl Watched {
    /// If not, it wakes the task, whose poll then learns of any failure.
    fn is_pending(&self) -> bool {
        if matches!(self.event.is_reached(), Ok(false)) {
            return true;
        }
        let waker = lock(&self.waker).take();
        waker.into_iter().for_each(Waker::wake);
        false
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Completion({})", self.state.device())
    }
}
