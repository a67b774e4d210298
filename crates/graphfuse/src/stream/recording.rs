//! What a capture of graphfuse's has been given so far.
//!
//! A GPU's capture is the driver's, so that other libraries can take part. The CPU's is a list of tasks.
//! Either way all of graphfuse's own work passes through here, which learns what memory a launch must
//! lock. No stream from outside can be drawn in, since another thread may be launching on it.

use std::sync::{Arc, Mutex};

use super::task::CpuTask;
use crate::device::GpuStream;
use crate::driver;
use crate::memory::{Held, Use};
use crate::mutex::lock;
use crate::{Error, ErrorKind, Result};

/// One stream of a capture.
#[derive(Clone)]
pub(super) struct Branch {
    /// `None` once the capture has ended.
    recording: Arc<Mutex<Option<Recording>>>,
    index: usize,
}

#[derive(Default)]
pub(super) struct Recording {
    /// Each branch's stream on a GPU, and on the CPU the tasks that its next one follows.
    pub branches: Vec<(Option<Arc<GpuStream>>, Vec<usize>)>,
    /// What the CPU has recorded, each with the earlier ones that it follows.
    pub tasks: Vec<(CpuTask, Vec<usize>)>,
    /// What a GPU's recorded work touches.
    pub uses: Vec<Use>,
    pub calls: usize,
    pub first_failure: Option<Error>,
}

impl Branch {
    /// The first of a new capture.
    pub fn trunk(stream: Option<Arc<GpuStream>>) -> Self {
        let branches = vec![(stream, Vec::new())];
        let recording = Recording {
            branches,
            ..Recording::default()
        };
        Self {
            recording: Arc::new(Mutex::new(Some(recording))),
            index: 0,
        }
    }

    /// Refuses all further calls, on every branch.
    pub fn end(self) -> Recording {
        lock(&self.recording)
            .take()
            .expect("only the trunk ends it")
    }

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

    pub fn add(&self, name: &str, task: CpuTask) -> Result<()> {
        self.call(name, |recording| {
            let (_, last) = &mut recording.branches[self.index];
            let earlier = std::mem::replace(last, vec![recording.tasks.len()]);
            recording.tasks.push((task, earlier));
            Ok(())
        })
    }

    /// Lets `submit` put work that touches `held` on a GPU's stream.
    pub fn submit(
        &self,
        name: &str,
        held: &Held,
        submit: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.call(name, |recording| {
            recording.uses.extend_from_slice(held.all());
            submit()
        })
    }

    /// A new branch that follows this one, and its stream.
    pub fn fork(&self) -> Result<(Self, Option<Arc<GpuStream>>)> {
        self.call("Stream::fork", |recording| {
            let (stream, last) = &recording.branches[self.index];
            let fork = |stream: &Arc<GpuStream>| -> Result<_> {
                let fork = GpuStream::new(stream.gpu, driver::Stream::new(stream.gpu.context)?);
                fork.wait_for(stream).map(|()| Arc::new(fork))
            };
            let (stream, index) = (
                stream.as_ref().map(fork).transpose()?,
                recording.branches.len(),
            );
            recording.branches.push((stream.clone(), last.clone()));
            Ok((
                Self {
                    index,
                    ..self.clone()
                },
                stream,
            ))
        })
    }

    /// Makes `later` wait for `earlier`, at least one of which is this branch.
    pub fn join(&self, later: Option<&Self>, earlier: Option<&Self>) -> Result<()> {
        self.call("Stream::wait_for", |recording| {
            let both =
                (later.zip(earlier)).filter(|(a, b)| Arc::ptr_eq(&a.recording, &b.recording));
            let Some((later, earlier)) = both else {
                return Err(Error::invalid(
                    "one stream is in the capture, and the other is not",
                    "make further streams with fork; an event orders a graph with work outside it",
                ));
            };
            let (earlier, tasks) = recording.branches[earlier.index].clone();
            let (later, last) = &mut recording.branches[later.index];
            last.extend(tasks);
            last.sort_unstable();
            last.dedup();
            (later.as_ref().zip(earlier))
                .map_or(Ok(()), |(later, earlier)| later.wait_for(&earlier))
        })
    }
}
