//! `graphfuse bench`. docs/performance.md has the method.

mod dump;
mod host;
mod replay;
mod sheet;
mod table;
mod timer;
mod workloads;

use std::path::{Path, PathBuf};

use graphfuse_plan::input::Source;

use crate::{Failure, device, say};
use sheet::Sheet;
use workloads::Case;

/// Time a plan, a dump or the built-in workloads, beside the driver's own nodes
#[derive(clap::Args)]
pub struct Args {
    /// A plan file, or a verbose dump of the driver's
    file: Option<PathBuf>,
    #[command(flatten)]
    device: device::Choice,
    /// The built-in measurements to make
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "workloads",
        conflicts_with = "file"
    )]
    suite: Vec<Suite>,
    /// Only the workloads and shapes whose names hold one of these
    #[arg(
        long,
        value_delimiter = ',',
        value_name = "TEXT",
        conflicts_with = "file"
    )]
    only: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Suite {
    /// Gradients, weights, cache blocks and other real work
    Workloads,
    /// Lone entries, large mixes, odd alignments and dependent chains
    Shapes,
    /// The time and memory to prepare a batch
    Host,
    /// Tables in device memory
    Tables,
}

pub fn run(mut args: Args) -> Result<(), Failure> {
    let file = args
        .file
        .as_ref()
        .map(|path| Source::read(path).map_err(|refusal| Failure::refused(path, refusal)))
        .transpose()?;
    let device = args.device.open()?;
    if !args.json {
        say(device::line(&device))?;
    }
    let mut sheet = Sheet::new(args.json);
    if let (Some(path), Some(file)) = (&args.file, file) {
        match file {
            Source::Plan(plan) => replay::measure(&device, &name(path), &plan, None, &mut sheet)?,
            Source::Dump(dump) => dump::measure(&device, path, dump.into(), &mut sheet)?,
        }
    } else {
        // Memory that other suites had freed would hide the peak.
        args.suite
            .sort_by_key(|suite| !matches!(suite, Suite::Host));
        for suite in args.suite {
            let cases = match suite {
                Suite::Workloads => workloads::real(),
                Suite::Shapes => workloads::shapes(),
                Suite::Host => host::measure(&device, &mut sheet).map(|()| Vec::new())?,
                Suite::Tables => table::measure(&device, &mut sheet).map(|()| Vec::new())?,
            };
            let wanted = |case: &Case| {
                args.only.is_empty() || args.only.iter().any(|text| case.name.contains(text))
            };
            for case in cases.into_iter().filter(wanted) {
                replay::measure(&device, &case.name, &(case.plan)(), case.pinned, &mut sheet)?;
            }
        }
    }
    if sheet.rows.is_empty() {
        return Err(Failure::at(
            "--only",
            "no workload has such a name\nhelp: run the suite without --only to see them",
        ));
    }
    if args.json {
        let mut object = device::object(&device);
        object["results"] = sheet.rows.into();
        say(object)?;
    }
    Ok(())
}

fn name(path: &Path) -> String {
    path.file_stem()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}
