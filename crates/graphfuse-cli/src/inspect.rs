//! `graphfuse inspect`.

use std::fs;
use std::path::{Path, PathBuf};

use graphfuse_plan::report;

use crate::files::Files;
use crate::{Failure, say};

/// Explain a plan, a saved report or a driver's graph dump: what it holds, what would fuse, and what looks wrong
#[derive(clap::Args)]
pub struct Args {
    /// A plan file, a saved report, or the DOT file from cuGraphDebugDotPrint, PyTorch's debug_dump or to_dot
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
    let report = report::open(&file).map_err(|refusal| Failure::refused(&file, refusal))?;
    let text = match json {
        true => report.to_json(),
        false => report.to_string().trim_end().into(),
    };
    if let Some(out) = html {
        let place = format!("--html {}", out.display());
        if out.is_file() && file.is_file() && same_file::is_same_file(&out, &file).unwrap_or(false)
        {
            let reason = "this is the file being inspected\nhelp: give the page a name of its own";
            return Err(Failure::at(place, reason));
        }
        // A page gets passed around, so it leaves out the folders.
        let title = file.file_name().unwrap_or_default().to_string_lossy();
        write_page(&out, &report.to_html(&title), &place)?;
    }
    say(text)
}

/// A link is followed, and a pipe or a device, such as `/dev/stdout`, just takes the bytes.
fn write_page(out: &Path, page: &str, place: &str) -> Result<(), Failure> {
    let failed = |error| Failure::at(place, error);
    if out.is_file() {
        // Replacing a file would get round its being read-only.
        fs::File::options().write(true).open(out).map_err(failed)?;
    }
    let real = match out.symlink_metadata() {
        _ if out.starts_with("/dev/fd") || out.starts_with("/dev/stdout") => None,
        Ok(_) => out.canonicalize().ok().filter(|it| it.is_file()),
        Err(_) => std::path::absolute(out).ok(),
    };
    let Some((folder, name)) = real.as_ref().and_then(|it| it.parent().zip(it.file_name())) else {
        return fs::write(out, page).map_err(failed);
    };
    let mut files = Files::new(folder).map_err(failed)?;
    files.add(name, |write| write(page.as_bytes()))?;
    files.commit(|| Ok(()))
}
