//! What all the driver's functions have in common.

use std::cell::{Cell, RefCell};
use std::sync::{Mutex, MutexGuard, PoisonError};

use graphfuse_sys::*;

pub(crate) type Outcome<T = ()> = Result<T, CUresult>;

/// Exports functions whose bodies may use `?`. An output is a reference, as its C pointer may be.
macro_rules! calls {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "system" fn $name($($argument: $type),*) -> graphfuse_sys::CUresult {
            #[allow(unreachable_code, clippy::diverging_sub_expression)]
            crate::call::make(stringify!($name), || {
                $body;
                Ok(())
            })
        }
    )*};
}

thread_local! {
    pub(crate) static CALLS: RefCell<Option<Vec<&'static str>>> = const { RefCell::new(None) };
    /// How many of this thread's calls succeed before one fails.
    pub(crate) static FUSE: Cell<Option<u64>> = const { Cell::new(None) };
    pub(crate) static IS_SPARED: Cell<bool> = const { Cell::new(false) };
    pub(crate) static FAILED: Cell<Option<&'static str>> = const { Cell::new(None) };
    /// Whether the call under way is the one that fails.
    pub(crate) static IS_FAILING: Cell<bool> = const { Cell::new(false) };
    pub(crate) static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
    static CURRENT: Cell<&'static str> = const { Cell::new("a launch") };
}

pub(crate) static COMPLAINTS: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Notes a mistake that the real driver might have let pass, and gives a status for it.
pub(crate) fn complain(mistake: impl std::fmt::Display) -> CUresult {
    lock(&COMPLAINTS).push(format!("{}: {mistake}", CURRENT.get()));
    CUDA_ERROR_INVALID_VALUE
}

pub(crate) fn require(condition: bool) -> Outcome {
    condition.then_some(()).ok_or(CUDA_ERROR_INVALID_VALUE)
}

/// # Safety
/// `first` must point at `count` elements, unless there are none.
pub(crate) unsafe fn list<'a, T>(first: *const T, count: usize) -> &'a [T] {
    match first.is_null() {
        true => &[],
        // SAFETY: the caller promises this many elements.
        false => unsafe { std::slice::from_raw_parts(first, count) },
    }
}

/// Nobody could mend a failure of these: they undo something.
fn never_fails(name: &str) -> bool {
    let undoing = [
        "Destroy_",
        "GraphDestroy",
        "ExecDestroy",
        "MemFree_",
        "FreeHost",
        "Unload",
        "Release",
        "PopCurrent",
        "Exchange",
    ];
    name != "cuGraphDestroyNode" && undoing.iter().any(|it| name.contains(it))
}

/// These have done their work by the time that they fail.
fn fails_afterwards(name: &str) -> bool {
    name.ends_with("Synchronize") || name == "cuStreamEndCapture"
}

pub(crate) fn make(name: &'static str, body: impl FnOnce() -> Outcome) -> CUresult {
    CURRENT.set(name);
    if IN_CALLBACK.get() {
        return complain("it was called from a callback");
    }
    _ = CALLS.try_with(|calls| calls.borrow_mut().iter_mut().for_each(|it| it.push(name)));
    if IS_SPARED.get()
        || never_fails(name)
        || FUSE.replace(FUSE.get().and_then(|it| it.checked_sub(1))) != Some(0)
    {
        return body().err().unwrap_or(CUDA_SUCCESS);
    }
    FAILED.set(Some(name));
    if fails_afterwards(name) {
        IS_FAILING.set(true);
        _ = body();
        IS_FAILING.set(false);
    }
    CUDA_ERROR_UNKNOWN
}
