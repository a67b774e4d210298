//! What it costs the host to check and prepare a batch.

use std::time::Instant;

use graphfuse::{CUDA_MEMSET_NODE_PARAMS, Device, internal};

use super::sheet::Sheet;
use super::timer::median;
use crate::Failure;

/// A line of the process's status, in MiB. Linux only.
fn status(key: &str) -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib: f64 = status
        .lines()
        .find_map(|line| line.strip_prefix(key))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()?;
    Some(kib / 1024.0)
}

/// `count` fills of `bytes` bytes from `start`, each followed by as large a gap.
pub fn spaced_fills(start: u64, count: usize, bytes: usize) -> Vec<CUDA_MEMSET_NODE_PARAMS> {
    let fill = |index| CUDA_MEMSET_NODE_PARAMS {
        dst: start + (2 * bytes * index) as u64,
        pitch: 0,
        value: index as u32,
        element_size: 4,
        width: bytes / 4,
        height: 1,
    };
    (0..count).map(fill).collect()
}

pub fn measure(device: &Device, sheet: &mut Sheet) -> Result<(), Failure> {
    let pool = device.alloc::<u8>(128_000_000)?;
    // The first batch loads the kernels.
    device.batch(spaced_fills(pool.address(), 100, 64))?;
    for (count, shuffled) in [
        (1_000_000, true),
        (100_000, true),
        (100_000, false),
        (10_000, true),
    ] {
        let mut fills = spaced_fills(pool.address(), count, 64);
        if shuffled {
            fastrand::Rng::with_seed(1).shuffle(&mut fills);
        }
        // This starts the peak afresh.
        let resident = std::fs::write("/proc/self/clear_refs", "5")
            .ok()
            .and_then(|()| status("VmRSS:"));
        let mut samples = Vec::new();
        for _ in 0..9 {
            let start = Instant::now();
            let _batch = device.batch(&fills)?;
            samples.push(start.elapsed().as_secs_f64() * 1e9 / count as f64);
        }
        // Later rounds reuse what the first one freed.
        let peak = status("VmHWM:")
            .filter(|_| count == 1_000_000)
            .zip(resident)
            .map(|(peak, before)| peak - before);
        let nodes = count.min(100_000);
        let driver = internal::time_to_add_nodes(&device.batch(&fills[..nodes])?)?
            .map(|time| time.as_secs_f64() * 1e9 / nodes as f64);
        let (first, ours) = (samples[0], median(samples));
        sheet.add(
            if shuffled {
                "prepare-shuffled"
            } else {
                "prepare-ascending"
            },
            &[
                ("entries", 0, Some(count as f64)),
                ("ns_per_entry", 1, Some(ours)),
                ("first_time_ns", 1, Some(first)),
                ("driver_ns_per_node", 1, driver),
                ("speedup", 2, driver.map(|driver| driver / ours)),
                ("peak_mib", 1, peak),
            ],
        )?;
    }
    Ok(())
}
