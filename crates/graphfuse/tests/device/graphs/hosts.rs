//! Closures on the host.

use std::sync::mpsc::channel;

use graphfuse::{Device, Entry, ErrorKind, In, In2d, InOut};

use super::kit::{in_place, refused, run};
use crate::{Outcome, cases};

tests! {
    Both: [
        a_closure_sees_pinned_memory_between_two_copies,
        closures_are_replaced_and_disabled,
        a_panic_comes_back_once,
        calls_that_would_wait_are_errors_in_a_closure,
        a_slice_holds_still_while_other_streams_write,
    ],
}

fn a_closure_sees_pinned_memory_between_two_copies(device: &Device) -> Outcome {
    let (data, grid, sums) = (
        device.upload(&[1u32, 2, 3, 4, 5, 6])?,
        device.alloc_pinned(6)?,
        device.alloc_pinned(2)?,
    );
    let mut graph = device.graph();
    refused(
        graph.host_with::<(In<u32>,)>((&data,), |_| {}),
        &["buffer 0 is device memory"],
    );
    refused(
        graph.host_with::<(In<u32>, InOut<u32>)>((&grid, &grid), |_| {}),
        &["shares bytes"],
    );
    graph.copy(&grid, &data)?;
    let args = (&grid.rows(2, 2, 3)?, &sums, 10);
    graph.host_with::<(In2d<u32>, InOut<u32>, u32)>(args, |(rows, sums, scale)| {
        (0..rows.height()).for_each(|y| sums[y] += scale * rows[y].iter().sum::<u32>())
    })?;
    graph.copy(data.slice(..2)?, &sums)?;
    let mut step = graph.build()?;
    assert_eq!(run(&mut step, &data)?, [30, 90, 3, 4, 5, 6]);
    assert_eq!(run(&mut step, &data)?, [1230, 180, 3, 4, 5, 6]);
    Ok(())
}

fn closures_are_replaced_and_disabled(device: &Device) -> Outcome {
    let (sender, calls) = channel();
    let counts_from = |mut count: u32| {
        let sender = sender.clone();
        move || {
            count += 1;
            sender.send(count).unwrap();
        }
    };
    let mut graph = device.graph();
    let node = graph.host(counts_from(0))?;
    let mut step = graph.build()?;
    step.launch()?;
    step.launch()?;
    in_place(step.host(node, counts_from(10)));
    step.launch()?;
    in_place(step.disable(node));
    step.launch()?;
    in_place(step.host(node, counts_from(20)));
    step.launch()?;
    in_place(step.enable(node));
    step.launch()?;
    device.synchronize()?;
    assert_eq!(Vec::from_iter(calls.try_iter()), [1, 2, 11, 21]);
    Ok(())
}

fn a_panic_comes_back_once(device: &Device) -> Outcome {
    let (out, mut graph, mut first) = (device.alloc::<u8>(1)?, device.graph(), true);
    graph
        .named("log")
        .host(move || assert!(!std::mem::take(&mut first), "disk full"))?;
    graph.fill(&out, 1)?;
    let mut step = graph.build()?;
    let waited = step
        .launch()
        .and_then(|()| device.default_stream()?.synchronize());
    assert_eq!(
        refused(waited, &["node 0 \"log\"", "disk full"]),
        ErrorKind::Panicked
    );
    assert_eq!(run(&mut step, &out)?, [1]);
    Ok(())
}

fn calls_that_would_wait_are_errors_in_a_closure(device: &Device) -> Outcome {
    let (pinned, (sender, kinds)) = (device.alloc_pinned::<u8>(1)?, channel());
    let (same, mut doomed) = (pinned.clone(), Some(device.alloc::<u8>(1 << 20)?));
    let mut graph = device.graph();
    graph.host_with::<(InOut<u8>,)>((&pinned,), move |(byte,)| {
        // By now the test's thread has locked the memory, and waits for this closure.
        std::thread::sleep(std::time::Duration::from_millis(20));
        sender
            .send(same.with_slice(|_| ()).map_err(|it| it.kind()))
            .unwrap();
        drop(doomed.take());
        byte[0] = 3;
    })?;
    assert_eq!(run(&mut graph.build()?, &pinned)?, [3]);
    assert_eq!(kinds.recv()?, Err(ErrorKind::Busy));
    Ok(())
}

fn a_slice_holds_still_while_other_streams_write(device: &Device) -> Outcome {
    let (pinned, mut graph) = (device.alloc_pinned::<u32>(1 << 10)?, device.graph());
    graph.host_with::<(In<u32>,)>((&pinned,), |(slice,)| {
        let before = slice.to_vec();
        std::thread::sleep(std::time::Duration::from_micros(300));
        assert!(std::hint::black_box(slice) == before, "the slice changed");
    })?;
    let (mut step, other) = (graph.build()?, device.stream()?);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            cases(1000).try_for_each(|round| {
                device
                    .batch([Entry::fill(&pinned, round as u32)])?
                    .run_on(&other)
            })
        });
        cases(50).try_for_each(|_| step.launch())?;
        writer.join().unwrap()
    })?;
    Ok(device.synchronize()?)
}
