//! A batch's replay, beside driver nodes and beside one plain fill or copy of its size.

use graphfuse::internal::Unfused;
use graphfuse::{Buffer, Device, Entry};
use graphfuse_plan::file::PlanFile;

use super::sheet::Sheet;
use super::timer::{Contender, contender, race};
use crate::Failure;
use crate::loaded::Loaded;

/// Past these, instantiating the driver's graph takes longer than all the measuring.
const MOST_PARALLEL_NODES: usize = 5000;
const MOST_CHAINED_NODES: usize = 70_000;
/// Below this, a plain fill or copy times nothing but its launch.
const PLAIN_FROM: u64 = 4 << 20;

fn replaying(nodes: Option<Unfused>) -> Contender<'static> {
    nodes.and_then(|mut nodes| contender(move |stream| nodes.replay_on(stream)))
}

/// Zeros can be faster to move than real data.
pub fn scramble(device: &Device, buffers: &[Buffer<u8>]) -> graphfuse::Result<()> {
    let mut noise = vec![0; 1 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let (noise, mut entries) = (device.upload(&noise)?, Vec::new());
    for buffer in buffers {
        for start in (0..buffer.len()).step_by(noise.len()) {
            let len = noise.len().min(buffer.len() - start);
            entries.push(Entry::copy(
                buffer.slice(start..start + len)?,
                noise.slice(..len)?,
            ));
        }
    }
    device.batch(entries)?.run()?;
    device.synchronize()
}

/// One driver fill of `filled` bytes, then one driver copy of `copied`.
fn plain(device: &Device, filled: usize, copied: usize) -> graphfuse::Result<Unfused> {
    let buffers = [
        device.alloc(filled)?,
        device.alloc(copied)?,
        device.alloc(copied)?,
    ];
    scramble(device, &buffers)?;
    let [fill, to, from] = buffers;
    let words = fill.slice(..filled / 4 * 4)?.cast::<u32>()?;
    Unfused::new(
        &device.batch([Entry::fill(words, 1), Entry::copy(to, from)])?,
        false,
    )
}

pub fn measure(
    device: &Device,
    name: &str,
    plan: &PlanFile,
    pinned: Option<usize>,
    sheet: &mut Sheet,
) -> Result<(), Failure> {
    let Loaded { buffers, mut batch } = Loaded::new(device, plan, pinned)?;
    scramble(device, &buffers)?;
    let bytes = |copies| {
        plan.ops
            .iter()
            .filter(|op| op.src().is_some() == copies)
            .fold(0u64, |sum, op| sum.saturating_add(op.dst().bytes()))
    };
    let (filled, copied, entries, launches) =
        (bytes(false), bytes(true), batch.len(), batch.launches()?);
    let (written, on_gpu) = (filled.saturating_add(copied), device.ordinal().is_some());

    let unfused = |parallel, wanted: bool| {
        wanted
            .then(|| Unfused::new(&batch, parallel))
            .transpose()
            .map(replaying)
    };
    let chain = unfused(false, !on_gpu || entries <= MOST_CHAINED_NODES)?;
    let parallel = unfused(true, on_gpu && (2..=MOST_PARALLEL_NODES).contains(&entries))?;
    // With one launch nothing is written twice, so this takes no more memory than the plan does.
    let plain = (written >= PLAIN_FROM && launches == 1 && pinned.is_none())
        .then(|| plain(device, filled as usize, copied as usize).ok());
    let fused = contender(|stream| batch.replay_on(stream));
    let [fused, chain, parallel, plain] = race(
        &device.stream()?,
        [fused, chain, parallel, replaying(plain.flatten())],
    )?;

    let over_fused = |time: Option<f64>| Some(time? / fused?);
    sheet.add(
        name,
        &[
            ("entries", 0, Some(entries as f64)),
            ("mib", 2, Some(written as f64 / f64::from(1 << 20))),
            ("launches", 0, Some(launches as f64)),
            ("fused_us", 2, fused),
            ("chain_us", 2, chain),
            ("parallel_us", 2, parallel),
            (
                "speedup",
                2,
                over_fused(chain.into_iter().chain(parallel).reduce(f64::min)),
            ),
            (
                "gb_per_s",
                0,
                over_fused(Some((written as f64 + copied as f64) / 1e3)),
            ),
            ("of_plain", 3, over_fused(plain)),
        ],
    )
}
