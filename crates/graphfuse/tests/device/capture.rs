//! Running inside another library's capture, and on its streams.

use graphfuse::{Device, Entry, ErrorKind, Stream};
use graphfuse_sys::{CU_STREAM_PER_THREAD, CUstream};

use crate::Outcome;
use crate::lifetimes::watched;
use crate::model::fill;
use crate::raw::{Captured, handle};

tests! {
    Gpu: [
        a_captured_batch_is_one_node_that_outlives_it,
        preparing_and_dropping_leave_a_capture_valid,
        waiting_inside_a_capture_is_refused,
        the_default_streams_take_work,
    ],
}

fn a_captured_batch_is_one_node_that_outlives_it(device: &Device) -> Outcome {
    let (stream, out) = (device.stream()?, device.alloc::<u32>(500)?);
    let (source, watch) = watched(&device.upload(&[9u32; 500])?)?;
    let mut batch = device.batch(
        (0..500).map(|i| Entry::copy(out.slice(i..=i).unwrap(), source.slice(i..=i).unwrap())),
    )?;
    let graph = Captured::new(handle(&stream), || batch.replay_on(&stream))?;
    assert_eq!((graph.nodes, out.download()?), (1, vec![0; 500]));

    // The new table would take the old one's place, were that freed.
    batch.update((0..500).map(|i| fill(out.address() + 4 * i, 1, 4, 1)))?;
    batch.update((0..500).map(|i| fill(out.address() + 4 * i, 2, 4, 1)))?;
    drop((batch, source));
    device.synchronize()?;
    assert!(watch.is_alive());
    graph.run(handle(&stream))?;
    assert_eq!(out.download()?, [9; 500]);
    drop(graph);
    watch.wait_until_dropped(device)
}

fn preparing_and_dropping_leave_a_capture_valid(device: &Device) -> Outcome {
    let (stream, out, doomed) = (
        device.stream()?,
        device.alloc::<u32>(300)?,
        device.alloc::<u8>(1 << 24)?,
    );
    let mut replayed = device.batch([Entry::zero(&doomed)])?;
    replayed.replay_on(&stream)?;
    let graph = Captured::new(handle(&stream), || {
        drop((replayed, doomed));
        let (fills, count) = (
            device.upload(&[fill(out.address(), 5, 4, 1)])?,
            device.upload(&[1])?,
        );
        device
            .batch((0..300).map(|i| fill(out.address() + 4 * i, 4, 4, 1)))?
            .run_on(&stream)?;
        device
            .table(&fills, &count)
            .write(&out)
            .build()?
            .run_on(&stream)
    })?;
    device.synchronize()?;
    graph.run(handle(&stream))?;
    assert_eq!(out.slice(..2)?.download()?, [5, 4]);

    // A capture that graphfuse does not know of.
    let mut unknown = CUstream::NULL;
    // SAFETY: the pointer is valid.
    unsafe {
        crate::raw::cuda().cuStreamCreate(&mut unknown, graphfuse_sys::CU_STREAM_NON_BLOCKING)
    }?;
    let empty = Captured::new(unknown, || {
        device
            .alloc::<u8>(1 << 24)
            .and(device.alloc_pinned::<u8>(9))
            .map(drop)
    })?;
    assert_eq!(empty.nodes, 0);
    // SAFETY: the stream is ours.
    Ok(unsafe { crate::raw::cuda().cuStreamDestroy(unknown) }?)
}

fn waiting_inside_a_capture_is_refused(device: &Device) -> Outcome {
    let (stream, out) = (device.stream()?, device.alloc::<u8>(1)?);
    let graph = Captured::new(handle(&stream), || {
        assert_eq!(stream.synchronize().unwrap_err().kind(), ErrorKind::Busy);
        device.batch([Entry::fill(&out, 1)])?.run_on(&stream)
    })?;
    graph.run(handle(&stream))?;
    assert_eq!(out.download()?, [1]);
    Ok(())
}

fn the_default_streams_take_work(device: &Device) -> Outcome {
    let out = device.alloc::<u8>(1 << 26)?;
    for (value, raw) in [(1, CUstream::NULL), (2, CU_STREAM_PER_THREAD)] {
        let mut batch = device.batch([Entry::fill(&out, value)])?;
        // SAFETY: default streams always exist.
        let stream = unsafe { Stream::from_raw(device, raw.0, ()) }?;
        std::thread::scope(|scope| scope.spawn(|| batch.replay_on(&stream)).join().unwrap())?;
        assert_eq!(out.slice((1 << 26) - 1..)?.download()?, [value]);
    }
    Ok(())
}
