//! The `graphfuse` command.
#![forbid(unsafe_code)]

mod bench;
mod check;
mod device;
mod failure;
mod files;
mod inspect;
mod loaded;
mod run;
mod save;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use failure::Failure;

/// Checks fills and copies, and runs them as one GPU launch, or on the CPU where there is no GPU.
#[derive(Parser)]
#[command(name = "graphfuse", version)]
#[command(after_help = "Exit status: 0 done, 1 input refused or run failed, 2 wrong usage.")]
enum Command {
    Run(run::Args),
    Check(check::Args),
    Inspect(inspect::Args),
    Bench(bench::Args),
    /// List the devices, and say why if there is no GPU
    Devices(device::Args),
}

fn main() -> ExitCode {
    let done = match Command::parse() {
        Command::Run(args) => run::run(args),
        Command::Check(args) => check::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Devices(args) => device::run(args),
    };
    match done {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure(reasons)) => {
            for reason in reasons {
                _ = writeln!(std::io::stderr(), "error: {reason}");
            }
            ExitCode::FAILURE
        }
    }
}

/// Prints a line. A reader that has gone, as `head` does, is no failure.
fn say(line: impl std::fmt::Display) -> Result<(), Failure> {
    match writeln!(std::io::stdout(), "{line}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Failure::at("standard output", error))
        }
        _ => Ok(()),
    }
}

/// `1 node`, `2 nodes`.
fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
