//! All that a handle can name.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, mpsc};
use std::thread::ThreadId;

use graphfuse_sys::*;

use crate::call::{Outcome, complain, lock};
use crate::context::new_handle;
use crate::run::{Job, Program};
use crate::work::{Function, Signal, UserObject, Work};

#[derive(Default)]
pub(crate) struct Objects {
    pub streams: Table<Stream>,
    /// The streams behind the default handles, by context and, for the per-thread one, by thread.
    pub defaults: HashMap<(usize, Option<ThreadId>), usize>,
    pub captures: Table<Capture>,
    pub events: Table<Event>,
    pub modules: Table<Module>,
    pub functions: Table<Arc<Function>>,
    pub graphs: Table<Graph>,
    pub nodes: Table<Node>,
    pub instances: Table<Instance>,
    /// The references that their makers still hold.
    pub user_objects: Table<Arc<UserObject>>,
    /// The end of all work so far, on streams that are gone too.
    pub pending: Vec<Arc<Signal>>,
}

pub(crate) fn objects() -> MutexGuard<'static, Objects> {
    static OBJECTS: LazyLock<Mutex<Objects>> = LazyLock::new(Mutex::default);
    lock(&OBJECTS)
}

pub(crate) struct Stream {
    pub jobs: mpsc::Sender<Job>,
    pub last: Option<Arc<Signal>>,
    pub captured: Option<Captured>,
}

/// A point in a capture: the nodes that the next one follows.
#[derive(Clone)]
pub(crate) struct Captured {
    pub capture: usize,
    pub nodes: Vec<usize>,
}

pub(crate) struct Capture {
    pub graph: usize,
    pub mode: CUstreamCaptureMode,
    pub thread: ThreadId,
    pub is_valid: bool,
}

#[derive(Default)]
pub(crate) struct Event {
    pub last: Option<Arc<Signal>>,
    pub captured: Option<Captured>,
}

pub(crate) struct Module {
    pub functions: Vec<usize>,
    pub is_library: bool,
    pub is_loaded: Arc<AtomicBool>,
}

#[derive(Default)]
pub(crate) struct Graph {
    /// Handles ascend, so these are in the order of their making.
    pub nodes: BTreeSet<usize>,
    /// For a clone, by the original's nodes.
    pub twins: HashMap<usize, usize>,
    pub allocates: bool,
    pub held: Vec<Arc<UserObject>>,
    /// Each conditional handle's default.
    pub conditions: Vec<(u64, u32)>,
    /// Shared with its instances.
    pub instances: Arc<()>,
}

#[derive(Clone)]
pub(crate) struct Node {
    pub graph: usize,
    pub work: Work,
    /// It may name nodes that have been destroyed.
    pub after: Vec<(usize, CUgraphEdgeData)>,
}

pub(crate) struct Instance {
    pub program: Program,
    pub last: Option<Arc<Signal>>,
    pub _of_graph: Arc<()>,
}

/// The live objects of one kind. Asking for any other is a complaint.
pub(crate) struct Table<T>(pub BTreeMap<usize, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

fn dead<T>(handle: usize) -> CUresult {
    complain(format_args!(
        "{handle:#x} is no live {}",
        std::any::type_name::<T>()
    ))
}

impl<T> Table<T> {
    pub fn add(&mut self, object: T) -> usize {
        let handle = new_handle();
        self.0.insert(handle, object);
        handle
    }

    pub fn get(&self, handle: usize) -> Outcome<&T> {
        self.0.get(&handle).ok_or_else(|| dead::<T>(handle))
    }

    pub fn get_mut(&mut self, handle: usize) -> Outcome<&mut T> {
        self.0.get_mut(&handle).ok_or_else(|| dead::<T>(handle))
    }

    pub fn remove(&mut self, handle: usize) -> Outcome<T> {
        self.0.remove(&handle).ok_or_else(|| dead::<T>(handle))
    }
}
