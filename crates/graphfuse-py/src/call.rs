//! What surrounds every call into the library: the GIL, signals and forks.

use std::cell::{Cell, RefCell};
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use pyo3::prelude::*;

/// Calls read it and a fork writes it, so that no child inherits one of the library's locks held.
static CALLS: RwLock<()> = RwLock::new(());

thread_local! {
    /// Whether this thread is in a call or a fork already, as it is in a signal's handler.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
    static KNOWS_IF_MAIN: Cell<bool> = const { Cell::new(false) };
    /// What a signal's handler raised, until the call that it stopped returns.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    static FORK: RefCell<Option<RwLockWriteGuard<'static, ()>>> = const { RefCell::new(None) };
}

/// Restores [`IS_INSIDE`], also after a panic.
struct Inside(bool);

impl Drop for Inside {
    fn drop(&mut self) {
        IS_INSIDE.set(self.0);
    }
}

/// Runs `work` without the GIL. It is told whether the call was made from inside another.
#[inline]
pub(crate) fn call<R: Send>(py: Python<'_>, work: impl FnOnce(bool) -> R + Send) -> R {
    if !KNOWS_IF_MAIN.replace(true) && is_main_thread(py).unwrap_or(false) {
        graphfuse::internal::set_interrupt(handle_signals);
    }
    let outer = Inside(IS_INSIDE.replace(true));
    let is_nested = outer.0;
    py.detach(|| {
        let _calls = (!is_nested).then(|| CALLS.read());
        work(is_nested)
    })
}

#[cold]
fn is_main_thread(py: Python<'_>) -> PyResult<bool> {
    let threading = py.import("threading")?;
    let main = threading.call_method0("main_thread")?.getattr("ident")?;
    main.eq(threading.call_method0("get_ident")?)
}

/// Whether a handler has raised. No thread waits for one of our locks while it has the GIL, so
/// taking that here cannot deadlock.
fn handle_signals() -> bool {
    let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
    raised.map(|error| RAISED.replace(Some(error))).is_some()
}

/// The exception that stopped this thread's call, if one did.
pub(crate) fn interruption() -> Option<PyErr> {
    RAISED.take()
}

/// Waits for other threads' calls, and holds new ones back until `after_fork`.
#[pyfunction]
pub(crate) fn before_fork(py: Python<'_>) {
    if !IS_INSIDE.replace(true) {
        py.detach(|| FORK.set(Some(CALLS.write().unwrap_or_else(PoisonError::into_inner))));
    }
}

#[pyfunction]
pub(crate) fn after_fork() {
    if FORK.take().is_some() {
        IS_INSIDE.set(false);
    }
    // In the child, this is the main thread.
    KNOWS_IF_MAIN.set(false);
}
