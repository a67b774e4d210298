//! Conditionals and children.

use graphfuse::{Device, Entry, Graph, Stream};

use super::kit::{Kit, in_place, one, refused, run};
use crate::Outcome;

tests! {
    Both: [
        if_else_and_switch_pick_by_the_value,
        loops_nest_in_loops_and_children,
        nodes_inside_bodies_are_updated,
        a_capture_is_a_loop_body,
        bodies_that_the_driver_cannot_run_are_refused,
    ],
}

fn if_else_and_switch_pick_by_the_value(device: &Device) -> Outcome {
    let (value, out) = (device.alloc::<u32>(1)?, device.alloc::<u32>(3)?);
    let sets = |index: usize, to: u32| {
        let mut body = device.graph();
        body.fill(out.slice(index..=index).unwrap(), to).unwrap();
        body
    };
    let mut graph = device.graph();
    graph.zero(&out)?;
    let set = graph.fill(&value, 0)?;
    graph.run_if(&value, sets(0, 1))?;
    graph.run_if_else(&value, sets(1, 2), sets(1, 3))?;
    graph.switch(&value, [sets(2, 4), sets(2, 5), sets(2, 6)])?;
    let mut step = graph.build()?;
    for (to, expected) in [
        (0, [0, 3, 4]),
        (1, [1, 2, 5]),
        (2, [1, 2, 6]),
        (3, [1, 2, 0]),
        (256, [1, 2, 0]),
    ] {
        step.fill(set, &value, to)?;
        assert_eq!(run(&mut step, &out)?, expected, "with {to}");
    }
    Ok(())
}

fn loops_nest_in_loops_and_children(device: &Device) -> Outcome {
    let (kit, total) = (Kit::new(device)?, device.upload(&[1000u32])?);
    let repeat = |times, mut body: Graph| -> graphfuse::Result<Graph> {
        let (left, mut graph) = (device.alloc::<u32>(1)?, device.graph());
        body.kernel(&kit.count_down, one(), (&left,))?;
        graph.fill(&left, times)?;
        graph.run_while(&left, body)?;
        Ok(graph)
    };
    let counts = || {
        let mut body = device.graph();
        body.kernel(&kit.count_down, one(), (&total,)).map(|_| body)
    };
    let mut graph = device.graph();
    graph.child(repeat(3, repeat(7, counts()?)?)?)?;
    graph.child(repeat(0, counts()?)?)?;
    let mut step = graph.build()?;
    assert_eq!(
        (run(&mut step, &total)?, run(&mut step, &total)?),
        (vec![979], vec![958])
    );
    Ok(())
}

fn nodes_inside_bodies_are_updated(device: &Device) -> Outcome {
    let (kit, yes, out) = (
        Kit::new(device)?,
        device.upload(&[1u32])?,
        device.alloc::<u32>(2)?,
    );
    let (mut child, mut body, mut graph) = (device.graph(), device.graph(), device.graph());
    let fill = child.fill(&out, 1)?;
    let bump = body.kernel(&kit.bump, one(), (&out, 1, 2))?;
    let child = graph.child(child)?;
    let conditional = graph.run_if(&yes, body)?;
    let mut step = graph.build()?;
    assert_eq!(run(&mut step, &out)?, [7, 1]);
    in_place(step.fill(fill, &out, 2));
    in_place(step.kernel(bump, &kit.bump, one(), (&out, 2, 3)));
    assert_eq!(run(&mut step, &out)?, [13, 13]);
    in_place(step.disable(bump));
    assert_eq!(run(&mut step, &out)?, [2, 2]);
    in_place(step.enable(bump));

    step.disable(conditional)?;
    step.kernel(bump, &kit.bump, one(), (&out, 2, 4))?;
    assert_eq!(run(&mut step, &out)?, [2, 2]);
    step.enable(conditional)?;
    let mut other = device.graph();
    let other_fill = other.fill(&out, 3)?;
    step.child(child, other)?;
    assert_eq!(run(&mut step, &out)?, [19, 19]);
    refused(step.zero(fill, &out), &["of another graph"]);
    step.zero(other_fill, &out)?;
    step.run_if_else(conditional, &yes, device.graph(), device.graph())?;
    assert_eq!(run(&mut step, &out)?, [0, 0]);
    Ok(())
}

fn a_capture_is_a_loop_body(device: &Device) -> Outcome {
    let (kit, left, x) = (
        Kit::new(device)?,
        device.alloc::<u32>(1)?,
        device.alloc::<u32>(1)?,
    );
    let round = |stream: &Stream, k| {
        kit.bump.launch_on(stream, one(), (&x, 1, k))?;
        kit.count_down.launch_on(stream, one(), (&left,))
    };
    let (mut body, mut graph) = (device.graph(), device.graph());
    let node = body.capture(|stream| round(stream, 1))?;
    graph.batch([Entry::zero(&x), Entry::fill(&left, 3)])?;
    graph.run_while(&left, body)?;
    let mut step = graph.build()?;
    assert_eq!(run(&mut step, &x)?, [31]);
    step.capture(node, |stream| round(stream, 2))?;
    assert_eq!(run(&mut step, &x)?, [62]);
    Ok(())
}

fn bodies_that_the_driver_cannot_run_are_refused(device: &Device) -> Outcome {
    let (value, mut graph) = (device.alloc::<u32>(2)?, device.graph());
    refused(
        graph.run_if(&value, device.graph()),
        &["value has 2 elements"],
    );
    let value = value.slice(..1)?;
    refused(graph.switch(&value, []), &["no body"]);
    let logs = || {
        let mut child = device.graph();
        child.named("log").host(|| {}).map(|_| child)
    };
    let mut body = device.graph();
    body.child(logs()?)?;
    let added = graph.run_if_else(&value, device.graph(), body);
    refused(
        added,
        &[
            "node 0: body 1: node 0: node 0 \"log\"",
            "cannot hold a host closure",
        ],
    );

    let mut body = device.graph();
    let child = body.child(device.graph())?;
    graph.run_if(&value, body)?;
    refused(
        graph.build()?.child(child, logs()?),
        &["cannot hold a host closure"],
    );

    let wrap = |inner, _| {
        let mut outer = device.graph();
        outer.child(inner).map(|_| outer)
    };
    let mut deepest = device.graph();
    deepest.fill(&value, 4)?;
    assert_eq!(
        run(&mut (0..64).try_fold(deepest, wrap)?.build()?, &value)?,
        [4]
    );
    refused((0..65).try_fold(device.graph(), wrap), &["at most 64 deep"]);
    Ok(())
}
