//! What a graph uses lives as long as it is used, and no longer.

use std::sync::Arc;

use graphfuse::{Device, InOut};

use super::kit::{Kit, one, run};
use crate::lifetimes::{live_bytes, watched};
use crate::{Outcome, cases, raw};

tests! {
    Both: [all_may_be_dropped_during_a_launch, an_update_lets_go_of_the_old_memory, many_rounds_leak_nothing],
}

fn all_may_be_dropped_during_a_launch(device: &Device) -> Outcome {
    let (out, stream, mut graph) = (device.alloc::<u32>(1)?, device.stream()?, device.graph());
    let (source, watch) = watched(&device.upload(&[4u32])?)?;
    let (pinned, closure) = (device.alloc_pinned::<u32>(1)?, Arc::new(10));
    let closure_watch = Arc::downgrade(&closure);
    graph.host_with::<(InOut<u32>,)>((&pinned,), move |(it,)| it[0] = *closure)?;
    graph.copy(&out, &pinned)?;
    graph.kernel(&Kit::new(device)?.mix, one(), (&out, &source, 1, 0))?;
    graph.record(&device.event()?)?;
    let mut step = graph.build()?;

    let stalled = raw::stall(&stream);
    step.launch_on(&stream)?;
    drop((step, source, pinned, stream));
    let in_flight = device.ordinal().is_some();
    assert_eq!(
        (watch.is_alive(), closure_watch.strong_count() == 1),
        (in_flight, in_flight)
    );
    drop(stalled);
    assert_eq!(out.download()?, [34]);
    watch.wait_until_dropped(device)?;
    assert_eq!(closure_watch.strong_count(), 0);
    Ok(())
}

fn an_update_lets_go_of_the_old_memory(device: &Device) -> Outcome {
    let (out, mut graph) = (device.alloc::<u32>(1)?, device.graph());
    let (old, watch) = watched(&device.upload(&[4u32])?)?;
    let node = graph.copy(&out, old)?;
    let mut step = graph.build()?;
    assert_eq!((run(&mut step, &out)?, watch.is_alive()), (vec![4], true));
    step.copy(node, &out, device.upload(&[5u32])?)?;
    watch.wait_until_dropped(device)?;
    assert_eq!(run(&mut step, &out)?, [5]);
    Ok(())
}

/// Memory that the driver takes on the host shows only in the resident size.
fn resident_bytes() -> i64 {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    statm
        .split(' ')
        .nth(1)
        .map_or(0, |pages| pages.parse::<i64>().unwrap() * 4096)
}

fn many_rounds_leak_nothing(device: &Device) -> Outcome {
    let (kit, out) = (Kit::new(device)?, device.alloc::<u32>(1 << 12)?);
    let (pinned, gpu) = (device.alloc_pinned::<u32>(1)?, device.ordinal().is_some());
    let round = |round: u64| -> graphfuse::Result<()> {
        let (mut graph, mut body) = (device.graph(), device.graph());
        let node = graph.fill(out.slice(..1)?, 1)?;
        // Over 1,000 need a table.
        let most = if round.is_multiple_of(4) { 1100 } else { 150 };
        for i in 1..if gpu { most } else { 4 } {
            graph.fill(out.slice(2 * i..=2 * i)?, i as u32)?;
        }
        graph.host_with::<(InOut<u32>,)>((&pinned,), |(it,)| it[0] += 1)?;
        graph.record(&device.event()?)?;
        body.kernel(&kit.count_down, one(), (&out,))?;
        graph.run_while(&out.slice(..1)?, body)?;
        // Each of these takes the driver about a millisecond.
        if round.is_multiple_of(16) {
            let (scratch, own) = (graph.alloc::<u32>(1 << 16)?, device.alloc::<u32>(1 << 16)?);
            graph.copy(&scratch, &own)?;
            graph.capture(|stream| {
                Kit::new(device)?
                    .bump
                    .launch_on(stream, one(), (&own, 1, 1))
            })?;
        }
        let mut step = graph.build()?;
        step.fill(node, out.slice(..1)?, 2)?;
        step.launch()
    };
    let measure = |rounds: std::ops::Range<u64>| -> graphfuse::Result<[i64; 3]> {
        rounds.into_iter().try_for_each(round)?;
        for _ in 0..4 {
            std::thread::sleep(std::time::Duration::from_millis(5));
            device.synchronize()?;
        }
        let used = device
            .memory()?
            .map_or(0, |(free, total)| (total - free) as i64);
        Ok([
            live_bytes(gpu),
            used,
            if gpu { resident_bytes() } else { 0 },
        ])
    };
    let (warm, rounds) = if gpu {
        (cases(1000), cases(10_000))
    } else {
        (cases(16), cases(1000))
    };
    let (before, after) = (measure(warm.clone())?, measure(rounds.clone())?);
    assert_eq!(u64::from(pinned.download()?[0]), warm.end + rounds.end);
    let grown = [0, 1, 2].map(|it| after[it] - before[it]);
    // Less than a word, a kibibyte and a kibibyte a round. A sanitizer keeps records of its own.
    let slack = if crate::quick() {
        i64::MAX
    } else {
        1024 * rounds.end as i64
    };
    assert!(
        grown[0] < 8 * rounds.end as i64 + 4096 && grown[1].max(grown[2]) < slack,
        "{grown:?}"
    );
    Ok(())
}
