//! Clusters in updates, and what a programmatic edge orders.

use graphfuse::{Device, InOut, Kernel, Launch, Module, Result};

use super::kit::run;
use crate::Outcome;

tests! {
    Hopper: [
        a_new_cluster_size_takes_effect_however_it_comes,
        a_kernel_behind_a_programmatic_edge_ends_after_the_one_before,
    ],
}

fn kernel(device: &Device, name: &str) -> Result<Kernel<(InOut<u32>,)>> {
    let kernel = Module::from_ptx(include_str!("hopper.ptx")).kernel::<(InOut<u32>,)>(name);
    let kernel = kernel.require("x has an element a block", |launch, (x,)| {
        launch.grid[0] as usize <= x.len()
    });
    // SAFETY: each touches the element of its block, or the first.
    unsafe { kernel.declare(device) }
}

fn a_new_cluster_size_takes_effect_however_it_comes(device: &Device) -> Outcome {
    let (x, launch) = (device.alloc::<u32>(4)?, Launch::new(4, 1));
    let [any, two, four] = ["cluster_ranks", "ranks_of_two", "ranks_of_four"]
        .map(|name| kernel(device, name).unwrap());
    let forms = [
        (&any, launch.cluster(2), [20, 21, 20, 21]),
        (&any, launch.cluster(4), [40, 41, 42, 43]),
        (&any, launch, [10; 4]),
        (&two, launch, [20, 21, 20, 21]),
        (&four, launch, [40, 41, 42, 43]),
    ];
    for (first, first_launch, _) in forms {
        for (then, launch, expected) in forms {
            let (mut captured, mut plain) = (device.graph(), device.graph());
            let node = captured.capture(|stream| first.launch_on(stream, first_launch, (&x,)))?;
            let mut step = captured.build()?;
            step.launch()?;
            step.capture(node, |stream| then.launch_on(stream, launch, (&x,)))?;
            assert_eq!(
                run(&mut step, &x)?,
                expected,
                "captured: {first:?} to {then:?}"
            );

            let node = plain.kernel(first, first_launch, (&x,))?;
            let mut step = plain.build()?;
            step.launch()?;
            step.kernel(node, then, launch, (&x,))?;
            assert_eq!(run(&mut step, &x)?, expected, "{first:?} to {then:?}");
        }
    }
    Ok(())
}

/// The optimiser relies on this to rule out a watcher. The second kernel here never waits.
fn a_kernel_behind_a_programmatic_edge_ends_after_the_one_before(device: &Device) -> Outcome {
    let [x, other, seen] = [(); 3].map(|()| device.alloc::<u32>(1).unwrap());
    let mut graph = device.graph();
    graph.infer_order(false);
    let first = graph.kernel(&kernel(device, "write_late")?, Launch::new(1, 1), (&x,))?;
    let second = graph.kernel(
        &kernel(device, "cluster_ranks")?,
        Launch::new(1, 1),
        (&other,),
    )?;
    let copy = graph.copy(&seen, &x)?;
    graph.programmatic_edge(first, second)?;
    graph.edge(second, copy)?;
    let mut step = graph.build()?;
    for launches in 1..20 {
        assert_eq!(run(&mut step, &seen)?, [7 * launches]);
    }
    Ok(())
}
