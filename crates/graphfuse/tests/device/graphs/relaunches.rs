//! Each of these changes, between two launches, something that the first one found.

use graphfuse::{Buffer, Device, Executable, Result, Stream};

use super::kit::{Kit, one, refused};
use crate::Outcome;
use crate::raw::{Captured, Left, handle};

tests! {
    Both: [
        a_relaunch_locks_memory_that_an_update_brought,
        a_relaunch_works_on_a_new_thread,
        a_relaunch_works_after_another_library_changed_the_context,
    ],
    Gpu: [a_relaunch_sees_another_librarys_capture],
}

/// A graph of `x = 5x + 1` that has run twice on its stream, which leaves 6.
fn launched_twice(device: &Device) -> Result<(Executable, Stream, Buffer<u32>)> {
    let (x, stream, mut graph) = (device.alloc(1)?, device.stream()?, device.graph());
    graph.kernel(&Kit::new(device)?.bump, one(), (&x, 1, 1))?;
    let mut step = graph.build()?;
    (0..2).try_for_each(|_| step.launch_on(&stream))?;
    Ok((step, stream, x))
}

fn a_relaunch_locks_memory_that_an_update_brought(device: &Device) -> Outcome {
    let (kit, x, mut graph) = (Kit::new(device)?, device.alloc::<u32>(1)?, device.graph());
    let node = graph.kernel(&kit.bump, one(), (&x, 1, 1))?;
    let (mut step, pinned) = (graph.build()?, device.alloc_pinned::<u32>(1)?);
    (0..2).try_for_each(|_| step.launch())?;
    step.kernel(node, &kit.bump, one(), (&pinned, 1, 2))?;
    for expected in [2, 12] {
        refused(pinned.with_slice(|_| step.launch())?, &["open as a slice"]);
        step.launch()?;
        assert_eq!(pinned.download()?, [expected]);
    }
    Ok(())
}

fn a_relaunch_works_on_a_new_thread(device: &Device) -> Outcome {
    let (mut step, stream, x) = launched_twice(device)?;
    let launch = move || step.launch_on(&stream);
    std::thread::spawn(launch).join().unwrap()?;
    assert_eq!(x.download()?, [31]);
    Ok(())
}

fn a_relaunch_works_after_another_library_changed_the_context(device: &Device) -> Outcome {
    let (kit, x, mut graph) = (Kit::new(device)?, device.alloc::<u32>(1)?, device.graph());
    let (event, (sender, calls)) = (device.event()?, std::sync::mpsc::channel());
    let node = graph.kernel(&kit.bump, one(), (&x, 1, 1))?;
    graph.record(&event)?;
    graph.host(move || sender.send(()).unwrap())?;
    graph.wait(&event)?;
    graph.capture(|stream| kit.bump.launch_on(stream, one(), (&x, 1, 1)))?;
    let (mut step, stream, mut expected) = (graph.build()?, device.stream()?, 0);
    for (k, left) in (1..).zip(Left::ALL) {
        step.kernel(node, &kit.bump, one(), (&x, 1, k))?;
        left.during(device, || step.launch_on(&stream))?;
        expected = (expected * 5 + k) * 5 + 1;
        assert_eq!(x.download()?, [expected]);
    }
    assert_eq!(calls.try_iter().count(), 3);
    Ok(())
}

fn a_relaunch_sees_another_librarys_capture(device: &Device) -> Outcome {
    let (mut step, stream, x) = launched_twice(device)?;
    let captured = Captured::new(handle(&stream), || {
        refused(step.launch_on(&stream), &["child"]);
        Ok(())
    })?;
    assert_eq!(captured.nodes, 0);
    step.launch_on(&stream)?;
    assert_eq!(x.download()?, [31]);
    Ok(())
}
