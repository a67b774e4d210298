//! The `--device` option, and `graphfuse devices`.

use graphfuse::Device;
use serde_json::{Value, json};

use crate::{Failure, say};

#[derive(clap::Args)]
pub struct Choice {
    /// auto, cpu, cuda or cuda:N. Only auto falls back to the CPU
    #[arg(long, default_value = "auto", value_parser = spelling)]
    device: String,
}

/// A misspelt device is wrong usage, and a missing one a failure, so they are told apart here.
fn spelling(name: &str) -> Result<String, &'static str> {
    let numbered = name
        .strip_prefix("cuda:")
        .is_some_and(|ordinal| ordinal.parse::<u32>().is_ok());
    (numbered || matches!(name, "auto" | "cpu" | "cuda"))
        .then(|| name.into())
        .ok_or("use auto, cpu, cuda or cuda:N")
}

impl Choice {
    pub fn open(&self) -> Result<Device, Failure> {
        Device::open(&self.device)
            .map_err(|error| Failure::at(format_args!("--device {}", self.device), error))
    }
}

fn why_cpu(device: &Device) -> Option<&str> {
    device
        .ordinal()
        .is_none()
        .then(|| device.fallback_reason().unwrap_or("--device asked for it"))
}

/// Which device it is, and why if it is not a GPU.
pub fn line(device: &Device) -> String {
    match why_cpu(device) {
        Some(reason) => format!("device: cpu, because {reason}"),
        None => format!("device: {device}, {}", device.name()),
    }
}

/// The same, as the first keys of a command's JSON.
pub fn object(device: &Device) -> Value {
    json!({ "device": device.to_string(), "device_name": device.name(), "why_cpu": why_cpu(device) })
}

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let (count, mut rows) = (Device::cuda_count(), Vec::new());
    for ordinal in 0..*count.as_ref().unwrap_or(&0) {
        let name = format!("cuda:{ordinal}");
        rows.push(match Device::cuda(ordinal).and_then(|gpu| Ok((gpu.memory()?.unwrap_or_default(), gpu))) {
            Ok(((free, total), gpu)) => (
                format!("{name:8}{}, {} of {} MiB free", gpu.name(), free >> 20, total >> 20),
                json!({ "device": name, "device_name": gpu.name(), "free_bytes": free, "total_bytes": total }),
            ),
            Err(error) => (format!("{name:8}cannot be opened: {error}"), json!({ "device": name, "error": error.to_string() })),
        });
    }
    rows.push((
        "cpu     always there, and gives the same bytes".into(),
        json!({ "device": "cpu", "device_name": "CPU" }),
    ));
    let (lines, devices): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
    let why_no_gpu = count.err().map(|reason| reason.to_string());
    if args.json {
        return say(json!({ "devices": devices, "why_no_gpu": why_no_gpu }));
    }
    say(lines.join("\n"))?;
    why_no_gpu.map_or(Ok(()), |reason| say(format_args!("no GPU: {reason}")))
}
