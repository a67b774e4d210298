//! `graphfuse run`.

use std::path::PathBuf;

use graphfuse_plan::file::PlanFile;

use crate::loaded::Loaded;
use crate::save::Destination;
use crate::{Failure, counted, device, say};

/// Run a plan once
#[derive(clap::Args)]
pub struct Args {
    /// The plan file
    plan: PathBuf,
    #[command(flatten)]
    device: device::Choice,
    /// Then write each buffer to DIR/NAME.bin
    #[arg(long, value_name = "DIR")]
    save: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let plan =
        PlanFile::read(&args.plan).map_err(|refusal| Failure::refused(&args.plan, refusal))?;
    let destination = args
        .save
        .as_ref()
        .map(|folder| Destination::new(folder, &plan, &args.plan))
        .transpose()?;
    let device = args.device.open()?;
    let Loaded { buffers, mut batch } = Loaded::new(&device, &plan, None)?;
    batch.run()?;
    device.synchronize()?;

    let (nodes, launches) = (batch.len(), batch.launches()?);
    let bytes = plan
        .ops
        .iter()
        .fold(0u64, |bytes, op| bytes.saturating_add(op.dst().bytes()));
    let report = || {
        if args.json {
            let mut object = device::object(&device);
            (object["nodes"], object["launches"], object["bytes"]) =
                (nodes.into(), launches.into(), bytes.into());
            return say(object);
        }
        say(device::line(&device))?;
        say(format_args!(
            "ran {} in {}, and wrote {bytes} bytes",
            counted(nodes, "node", "nodes"),
            counted(launches, "launch", "launches")
        ))?;
        args.save.as_ref().map_or(Ok(()), |folder| {
            say(format_args!(
                "saved {} in {}",
                counted(buffers.len(), "buffer", "buffers"),
                folder.display()
            ))
        })
    };
    match destination {
        Some(destination) => destination.save(&buffers, report),
        None => report(),
    }
}
