//! Rewiring PyTorch's graphs, from what `graphfuse.torch` has gathered.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::{Mutex, PoisonError};

use graphfuse::{Verdict, internal};
use graphfuse_plan::Region;
use graphfuse_plan::graph::Accesses;
use graphfuse_plan::schedule::{self, Change, Strided};
use pyo3::prelude::*;

use crate::call::call;
use crate::device::Stream;
use crate::error::Result;
use crate::graphs::Report;

/// An address and a length.
type Span = (u64, u64);
/// An address and strides.
type Side = (u64, Vec<u64>);
/// The shape, the element's size, the destination, and the source or else the value.
type Transfer = (Vec<u64>, u8, Side, Option<Side>, u64);

/// The mangled start of every name in PyTorch's own namespace.
const OWN_KERNELS: &str = "_ZN2at";

#[derive(FromPyObject)]
struct Operator {
    name: String,
    line: String,
    nodes: (u32, u32),
    times: (u32, u32),
    reads: Vec<Span>,
    writes: Vec<Span>,
    /// The shape, the element's size and the layout of each tensor that has gaps.
    gapped: Vec<(Vec<u64>, u8, Side)>,
    doubt: Option<String>,
    transfer: Option<Transfer>,
}

#[derive(FromPyObject)]
struct Allocator {
    segments: Vec<Span>,
    blocks: Vec<Span>,
    changes: Vec<(u32, Span, bool)>,
}

fn regions(spans: Vec<Span>) -> impl Iterator<Item = Region> {
    spans
        .into_iter()
        .filter_map(|(start, bytes)| Region::linear(start, bytes))
}

impl From<Operator> for (schedule::Operator, Range<u32>) {
    fn from(it: Operator) -> Self {
        let side = |(start, strides)| Strided { start, strides };
        let exact = it
            .transfer
            .and_then(|(shape, size, dst, src, value)| match src {
                Some(src) => side(dst).copy(&side(src), &shape, size),
                None => side(dst).fill(&shape, size, value),
            });
        let operator = schedule::Operator {
            name: it.name.into(),
            line: it.line.into(),
            nodes: (it.nodes.0..it.nodes.1).collect(),
            accesses: match it.doubt {
                Some(doubt) => Err(doubt.into()),
                None => Ok(Accesses::new(regions(it.reads), regions(it.writes))),
            },
            exact,
            gapped: it
                .gapped
                .into_iter()
                .filter_map(|(shape, size, it)| side(it).hull(&shape, size))
                .collect(),
        };
        (operator, it.times.0..it.times.1)
    }
}

impl From<Allocator> for schedule::Allocator {
    fn from(it: Allocator) -> Self {
        let change = |(time, (start, bytes), allocates)| {
            Region::linear(start, bytes).map(|block| Change {
                time,
                block,
                allocates,
            })
        };
        Self {
            segments: regions(it.segments).collect(),
            blocks: regions(it.blocks).collect(),
            changes: it.changes.into_iter().filter_map(change).collect(),
        }
    }
}

#[pyclass(frozen, module = "graphfuse._native")]
pub(crate) struct Tuner(Mutex<internal::Tuner>);

impl Tuner {
    fn with<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut internal::Tuner) -> graphfuse::Result<R> + Send,
    ) -> Result<R> {
        Ok(call(py, |_| {
            work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
        })?)
    }
}

#[pymethods]
impl Tuner {
    #[new]
    fn new(
        py: Python<'_>,
        handle: usize,
        device: u32,
        operators: Vec<Operator>,
        allocator: Allocator,
    ) -> Result<Self> {
        call(py, |_| {
            let (raw, operators) = (
                with_exposed_provenance_mut(handle),
                operators.into_iter().map(Into::into),
            );
            // SAFETY: the package drops this before its graph is reset or captured again, and keeps other
            // threads out. It has PyTorch's word for the accesses, and runs the graph only when told to.
            let tuner = unsafe {
                internal::Tuner::new(
                    raw,
                    device,
                    operators.collect(),
                    &allocator.into(),
                    OWN_KERNELS,
                )
            }?;
            Ok(Self(Mutex::new(tuner)))
        })
    }

    fn is_tuning(&self, py: Python<'_>) -> Result<bool> {
        self.with(py, |it| Ok(it.is_tuning()))
    }

    fn take_stale(&self, py: Python<'_>) -> Result<bool> {
        self.with(py, |it| Ok(it.take_stale()))
    }

    fn refuse_if_edited(&self, py: Python<'_>) -> Result<()> {
        self.with(py, internal::Tuner::refuse_if_edited)
    }

    fn lend(&self, py: Python<'_>) -> Result<()> {
        self.with(py, internal::Tuner::lend)
    }

    fn give_up(&self, py: Python<'_>) -> Result<()> {
        self.with(py, internal::Tuner::give_up)
    }

    fn prepare(&self, py: Python<'_>) -> Result<()> {
        self.with(py, internal::Tuner::prepare)
    }

    fn start(&self, py: Python<'_>, stream: &Stream) -> Result<()> {
        self.with(py, |it| it.start(&stream.0))
    }

    fn stop(&self, py: Python<'_>, stream: &Stream) -> Result<()> {
        self.with(py, |it| it.stop(&stream.0))
    }

    fn tune(&self, py: Python<'_>, allocator: Allocator) -> Result<()> {
        self.with(py, |it| it.tune(&allocator.into()))
    }

    /// The verdict, the operators and the message.
    fn verify(
        &self,
        py: Python<'_>,
        allocator: Allocator,
    ) -> Result<(&'static str, Vec<String>, String)> {
        let found = self.with(py, |it| it.verify(&allocator.into()))?;
        let verdict = match found.verdict {
            Verdict::Identical => "identical",
            Verdict::Unrepeatable => "unrepeatable",
            _ => "wrong_edge",
        };
        Ok((verdict, found.operators.clone(), found.to_string()))
    }

    fn report(&self, py: Python<'_>) -> Result<Report> {
        self.with(py, |it| Ok(Report(it.report())))
    }

    /// As text, as JSON and as a trace.
    fn profile(&self, py: Python<'_>, allocator: Allocator) -> Result<[String; 3]> {
        let profile = self.with(py, |it| it.profile(&allocator.into()))?;
        Ok([profile.to_string(), profile.to_json(), profile.to_trace()])
    }

    fn races(&self, py: Python<'_>) -> Result<Vec<String>> {
        self.with(py, |it| Ok(it.races()))
    }

    fn workspaces(&self, py: Python<'_>) -> Result<Vec<u64>> {
        self.with(py, |it| {
            Ok(it.workspaces().iter().map(Region::start).collect())
        })
    }

    fn recording(&self, py: Python<'_>) -> Result<String> {
        self.with(py, |it| Ok(it.recording()))
    }
}
