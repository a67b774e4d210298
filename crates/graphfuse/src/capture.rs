//! Recording what is put on a stream, in place of running it.
//!
//! A GPU's capture is the driver's, so that other libraries can take part. The CPU's builds a graph.
//! Either way all of graphfuse's own work passes through here, which learns what memory a launch must
//! lock. No stream from outside can be drawn in, since another thread may be launching on it.

use std::sync::{Arc, Mutex};

use crate::cuda::Capturing;
use crate::graph::Work;
use crate::memory::{Allocation, Held};
use crate::{Device, Error, ErrorKind, Graph, Node, Result, Stream, lock};

/// One stream of a capture.
#[derive(Clone)]
pub(crate) struct Branch {
    /// `None` once the capture has ended.
    recording: Arc<Mutex<Option<Recording>>>,
    index: usize,
}

struct Recording {
    /// Each branch's own stream, and on the CPU the nodes that its next one follows.
    branches: Vec<(Stream, Vec<Node>)>,
    /// What the CPU has recorded.
    graph: Graph,
    /// What a GPU's recorded work touches.
    memory: Vec<Arc<Allocation>>,
    calls: usize,
    first_failure: Option<Error>,
}

impl Work {
    pub fn capture(
        device: &Device,
        stream: &Stream,
        work: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<Self> {
        let lane = stream.lane_on(device)?;
        if stream.branch().is_some() {
            return Err(Error::new(
                ErrorKind::Busy,
                "the stream belongs to another capture",
                "put the work on it directly",
            ));
        }
        let capturing = lane.map(|lane| Capturing::begin(lane)).transpose()?;
        let mut graph = device.graph();
        graph.infer_order(false);
        let recording = Arc::new(Mutex::new(Some(Recording {
            branches: vec![(stream.clone(), Vec::new())],
            graph,
            memory: Vec::new(),
            calls: 0,
            first_failure: None,
        })));

        let trunk = stream.on_branch(Branch {
            recording: recording.clone(),
            index: 0,
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&trunk)));
        let Recording {
            branches,
            graph,
            memory,
            calls,
            first_failure,
        } = lock(&recording).take().expect("only this ends it");
        let captured = capturing.map(|capturing| {
            let joined = branches[1..]
                .iter()
                .try_for_each(|(fork, _)| stream.wait_for(fork));
            capturing
                .end(calls)
                .and_then(|captured| joined.map(|()| captured))
        });
        let outcome = outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        first_failure.map_or(outcome, Err)?;
        match captured {
            Some(captured) => Self::imported(captured?, Box::new(()), memory),
            None => Self::child(device, graph),
        }
    }
}

impl Branch {
    /// Makes one call on the capture, and remembers it if it is the first to fail.
    fn call<R>(&self, name: &str, call: impl FnOnce(&mut Recording) -> Result<R>) -> Result<R> {
        let mut recording = lock(&self.recording);
        let Some(recording) = &mut *recording else {
            return Err(Error::new(
                ErrorKind::Busy,
                "the stream belongs to a capture that has ended",
                "use it only inside the closure that received it",
            ));
        };
        recording.calls += 1;
        call(recording).map_err(|error| {
            let error = error.at(format_args!(
                "call {} of the capture, {name}",
                recording.calls
            ));
            recording.first_failure.get_or_insert_with(|| error.clone());
            error
        })
    }

    pub fn refuse(&self, name: &str, error: Error) -> Error {
        let Err(error) = self.call(name, |_| Err::<std::convert::Infallible, _>(error));
        error
    }

    pub fn add(&self, name: &str, work: Result<Work>) -> Result<()> {
        self.call(name, |recording| {
            let (work, (stream, last)) = (work?, &mut recording.branches[self.index]);
            if let Some(lane) = stream.lane() {
                recording.memory.extend_from_slice(&work.item.memory);
                return lane.enqueue(work);
            }
            let node = recording.graph.add(Ok(work))?;
            let earlier = std::mem::replace(last, vec![node]);
            earlier
                .into_iter()
                .try_for_each(|it| recording.graph.edge(it, node))
        })
    }

    pub fn touching(
        &self,
        name: &str,
        held: &Held,
        submit: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.call(name, |recording| {
            recording.memory.extend_from_slice(held.all());
            submit()
        })
    }

    pub fn fork(&self) -> Result<Stream> {
        self.call("Stream::fork", |recording| {
            let (stream, last) = &recording.branches[self.index];
            let (fork, last) = (stream.fork()?, last.clone());
            let branch = Self {
                index: recording.branches.len(),
                ..self.clone()
            };
            recording.branches.push((fork.clone(), last));
            Ok(fork.on_branch(branch))
        })
    }

    /// Makes `later` wait for `earlier`, at least one of which is this branch.
    pub fn join(&self, later: Option<&Self>, earlier: Option<&Self>) -> Result<()> {
        self.call("Stream::wait_for", |recording| {
            let both = later
                .zip(earlier)
                .filter(|(a, b)| Arc::ptr_eq(&a.recording, &b.recording));
            let Some((later, earlier)) = both else {
                return Err(Error::invalid(
                    "one stream is in the capture, and the other is not",
                    "make further streams with fork; an event orders a graph with work outside it",
                ));
            };
            let (earlier, nodes) = recording.branches[earlier.index].clone();
            let (later, last) = &mut recording.branches[later.index];
            last.extend(nodes);
            last.sort_unstable_by_key(Node::index);
            last.dedup();
            later.wait_for(&earlier)
        })
    }
}
