//! `graphfuse check`.

use std::path::PathBuf;

use graphfuse_plan::file::PlanFile;

use crate::{Failure, counted, say};

/// Report every rule that a plan breaks, and run nothing
#[derive(clap::Args)]
pub struct Args {
    /// The plan file
    plan: PathBuf,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let plan =
        PlanFile::read(&args.plan).map_err(|refusal| Failure::refused(&args.plan, refusal))?;
    let (nodes, buffers) = (
        counted(plan.ops.len(), "node", "nodes"),
        counted(plan.buffers.len(), "buffer", "buffers"),
    );
    say(format_args!(
        "{}: ok, {nodes} on {buffers}",
        args.plan.display()
    ))
}
