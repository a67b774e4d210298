//! Every test here runs once on the CPU and once on a GPU, where it is ignored if there is none.
#![allow(unsafe_code)]

use graphfuse::Device;
use libtest_mimic::{Arguments, Trial};

/// Lists a module's tests, each a `fn(&Device) -> Outcome`, by where they run.
macro_rules! tests {
    ($($on:ident: [$($test:ident),* $(,)?]),* $(,)?) => {
        pub const TESTS: &[crate::Test] = &[$($(
            crate::Test { name: concat!(module_path!(), "::", stringify!($test)), on: crate::On::$on, run: $test },
        )*)*];
    };
}

mod batches;
mod blocks;
mod capture;
#[cfg(feature = "cudarc")]
mod cudarc;
mod graphs;
mod guards;
mod lifetimes;
mod live;
mod memory;
mod model;
mod raw;
mod refusals;
mod tables;
mod verdicts;

const MODULES: &[&[Test]] = &[
    batches::TESTS,
    blocks::TESTS,
    capture::TESTS,
    #[cfg(feature = "cudarc")]
    cudarc::TESTS,
    graphs::arguments::TESTS,
    graphs::captures::TESTS,
    graphs::control::TESTS,
    graphs::hopper::TESTS,
    graphs::hosts::TESTS,
    graphs::kernels::TESTS,
    graphs::lifetimes::TESTS,
    graphs::nodes::TESTS,
    graphs::observers::TESTS,
    graphs::order::TESTS,
    graphs::random::TESTS,
    graphs::relaunches::TESTS,
    graphs::updates::TESTS,
    graphs::values::TESTS,
    guards::TESTS,
    lifetimes::TESTS,
    live::kinds::TESTS,
    live::memory::TESTS,
    live::random::TESTS,
    live::reports::TESTS,
    live::updates::TESTS,
    memory::TESTS,
    refusals::TESTS,
    tables::TESTS,
    verdicts::TESTS,
];

type Outcome = Result<(), Box<dyn std::error::Error>>;

#[derive(Clone, Copy, PartialEq)]
enum On {
    Both,
    Cpu,
    Gpu,
    /// A GPU of compute capability 9.0 or later.
    Hopper,
    /// Both, but it takes 12 GiB, so without a GPU only `--ignored` runs it.
    Large,
}

struct Test {
    name: &'static str,
    on: On,
    run: fn(&Device) -> Outcome,
}

/// How many random cases to run. `GRAPHFUSE_TEST_QUICK` cuts them down, for a sanitizer.
fn cases(usual: u64) -> std::ops::Range<u64> {
    0..if quick() { usual.div_ceil(10) } else { usual }
}

fn quick() -> bool {
    std::env::var_os("GRAPHFUSE_TEST_QUICK").is_some()
}

fn main() {
    let mut arguments = Arguments::from_args();
    let gpu = Device::cuda(0);
    if std::env::var_os("GRAPHFUSE_REQUIRE_GPU").is_some() {
        gpu.as_ref().expect("GRAPHFUSE_REQUIRE_GPU is set");
    }
    if gpu.is_ok() {
        // Tests stall streams and measure free memory.
        arguments.test_threads = Some(1);
    }
    let mut trials = Vec::new();
    for test in MODULES.iter().copied().flatten() {
        for (label, other, device) in [
            ("cpu", On::Gpu, Ok(Device::cpu())),
            ("cuda", On::Cpu, gpu.clone()),
        ] {
            if test.on != other && (test.on, label) != (On::Hopper, "cpu") {
                let (name, missing) = (
                    test.name.replacen("device", label, 1),
                    device.is_err()
                        || test.on == On::Hopper && !raw::is_hopper()
                        || test.on == On::Large && (gpu.is_err() || quick()),
                );
                trials.push(
                    Trial::test(name, move || Ok((test.run)(&device?)?)).with_ignored_flag(missing),
                );
            }
        }
    }
    libtest_mimic::run(&arguments, trials).exit();
}
