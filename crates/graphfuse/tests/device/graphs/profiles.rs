//! Timing each node.

use graphfuse::{Device, Profile};

use super::kit::{Kit, one, run};
use crate::Outcome;
use crate::live::Raw;
use crate::model::fill;

tests! {
    Both: [a_profile_finds_the_slow_node_and_launches_24_times, graphs_that_allocate_and_loop_are_profiled],
    Gpu: [a_captured_instance_is_profiled_with_its_updates],
}

fn assert_adds_up(profile: &Profile) {
    let path = Vec::from_iter(profile.critical_path());
    assert!(
        path.windows(2)
            .all(|it| it[0].start_us + it[0].time_us <= it[1].start_us + 1e-6)
    );
    let busy: f64 = path.iter().map(|it| it.time_us).sum();
    assert!(
        busy + profile.gaps().as_secs_f64() * 1e6 > profile.launch().as_secs_f64() * 1e6 - 0.01
    );
}

fn a_profile_finds_the_slow_node_and_launches_24_times(device: &Device) -> Outcome {
    const WORDS: u32 = 1 << 16;
    // All share one buffer, so that they form a chain. A node beside the slow one could wait for it.
    let (kit, large, mut graph) = (
        Kit::new(device)?,
        device.alloc::<u32>(WORDS as usize + 1)?,
        device.graph(),
    );
    let count = large.slice(WORDS as usize..)?;
    count.upload(&[100])?;
    for at in 0..32 {
        graph.fill(large.slice(2 * at..=2 * at)?, 1)?;
    }
    graph
        .named("the slow one")
        .kernel(&kit.bump, one(), (&large, WORDS, 1))?;
    graph.kernel(&kit.count_down, one(), (&count,))?;
    let mut step = graph.build()?;

    let profile = step.profile()?;
    assert_eq!(run(&mut step, &count)?, [100 - 25]);
    assert_eq!(
        [profile.before().unwrap(), &profile].map(|it| it.nodes().len()),
        [34, 3]
    );
    assert_eq!(profile.by_operator()[0].name, "the slow one");
    assert!(profile.critical_path().any(|it| it.node == Some(32)));
    assert_adds_up(&profile);
    let report = step.report().with_profile(&profile);
    assert!(
        report
            .to_string()
            .contains("the slow one has 1 node on the critical path"),
        "{report}"
    );
    assert!(report.to_html("").contains("Timeline"));
    Ok(())
}

fn graphs_that_allocate_and_loop_are_profiled(device: &Device) -> Outcome {
    let (kit, left, total) = (
        Kit::new(device)?,
        device.alloc::<u32>(1)?,
        device.upload(&[1000u32])?,
    );
    let (mut body, mut graph) = (device.graph(), device.graph());
    body.kernel(&kit.count_down, one(), (&left,))?;
    body.kernel(&kit.count_down, one(), (&total,))?;
    let scratch = graph.alloc::<u32>(1)?;
    graph.fill(&scratch, 3)?;
    graph.copy(&left, &scratch)?;
    graph.run_while(&left, body)?;
    let mut step = graph.build()?;
    step.launch()?;
    let profile = step.profile()?;
    assert_eq!(run(&mut step, &total)?, [1000 - 3 * 26]);
    assert!(
        profile
            .nodes()
            .iter()
            .any(|it| it.function == "conditional" && it.time_us > 0.0)
    );
    assert_adds_up(&profile);
    assert!(device.graph().build()?.profile()?.nodes().is_empty());
    Ok(())
}

fn a_captured_instance_is_profiled_with_its_updates(device: &Device) -> Outcome {
    let (bytes, mut raw) = (device.alloc::<u8>(6)?, Raw::new());
    let (fills, kernel) = (raw.count_up(bytes.address(), 6), raw.mix(&bytes, 1));
    let mut exec = raw.into_exec(device)?;
    exec.set(fills[0].0, fill(bytes.address(), 9, 1, 1))?;
    let profile = exec.profile()?;
    assert_eq!(bytes.download()?, [28, 7, 10, 13, 16, 19]);
    assert_eq!(
        [profile.before().unwrap(), &profile].map(|it| it.nodes().len()),
        [7, 2]
    );
    assert_eq!(
        (&*profile.nodes()[1].name, profile.nodes()[1].node),
        ("mix", Some(6))
    );
    assert_adds_up(&profile);

    exec.set_enabled(kernel.0, false)?;
    exec.profile()?;
    assert_eq!(
        (bytes.download()?, exec.instantiations()),
        (vec![9, 2, 3, 4, 5, 6], 1)
    );
    Ok(())
}
