//! `graphfuse inspect`.

use std::fs;
use std::path::{Path, PathBuf};

use graphfuse_plan::{input, report};

use crate::{Failure, say};

/// Explain a plan or a driver's graph dump: what it holds, what would fuse, and what looks wrong
#[derive(clap::Args)]
pub struct Args {
    /// A plan file, or the DOT file from cuGraphDebugDotPrint or PyTorch's debug_dump
    file: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Also write a page that draws the graph before and after
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let Args { file, json, html } = args;
    let input = input::read(&file).map_err(|refusal| Failure::refused(&file, refusal))?;
    let report = report::inspect(input).map_err(|cycle| Failure::at(file.display(), cycle))?;
    if let Some(out) = html {
        let place = format!("--html {}", out.display());
        if same_file(&out, &file) {
            let reason = "this is the file being inspected\nhelp: give the page a name of its own";
            return Err(Failure::at(place, reason));
        }
        // A page gets passed around, so it leaves out the folders.
        let title = file.file_name().unwrap_or_default().to_string_lossy();
        fs::write(&out, report.to_html(&title)).map_err(|error| Failure::at(place, error))?;
    }
    match json {
        true => say(report.to_json()),
        false => say(report.to_string().trim_end()),
    }
}

fn same_file(a: &Path, b: &Path) -> bool {
    matches!((a.canonicalize(), b.canonicalize()), (Ok(a), Ok(b)) if a == b)
}
