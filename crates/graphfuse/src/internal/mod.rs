//! What the command, the Python module, the benchmarks and the tests need. It may change in any release.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use graphfuse_plan::Op;

use crate::cuda::{Command, RawGraph};
use crate::entry::Form;
use crate::{Batch, Entry, Result, Stream};

mod unfused;

pub use crate::cuda::leave_threads_as_found;
pub use crate::interrupt::{poll_until, set_interrupt};
pub use unfused::Unfused;

/// Makes `later` wait for `earlier`, unless only one is being captured, so that its work does not run now.
pub fn order(earlier: &Stream, later: &Stream) -> Result<()> {
    let is_captured = |stream: &Stream| stream.lane()?.is_captured().ok();
    match is_captured(earlier).is_some_and(|it| is_captured(later) == Some(it)) {
        true => later.wait_for(earlier),
        false => Ok(()),
    }
}

/// An entry for work whose shape has been checked already.
pub fn entry(op: Op) -> Entry {
    Entry(Form::Op(op))
}

/// An entry's work, if it passes the rules that need no knowledge of memory and does something.
pub fn shape(entry: &Entry) -> Result<Option<Op>> {
    crate::check::shape(entry)
}

/// How long the driver takes to add the batch's entries to a graph as nodes. `None` on the CPU.
pub fn time_to_add_nodes(batch: &Batch) -> Result<Option<Duration>> {
    let Some(context) = batch.device().context() else {
        return Ok(None);
    };
    let commands: Vec<_> = batch.work().0.iter().filter_map(Command::plain).collect();
    let (_entered, graph, start) = (context.enter()?, RawGraph::new(context)?, Instant::now());
    for command in &commands {
        // SAFETY: the context is entered, and the graph is never launched.
        unsafe { command.add(context, graph.raw, &[]) }?;
    }
    Ok(Some(start.elapsed()))
}
