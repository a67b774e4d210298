//! Sharing slices, streams and graphs with cudarc.

use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, CudaStream};
use graphfuse::cudarc::{Shared, capture};
use graphfuse::{CapturedGraph, Device, Entry, ErrorKind, Result, Stream};

use crate::{Outcome, raw};

tests! {
    Gpu: [
        both_libraries_work_on_one_slice_in_order,
        a_batch_keeps_a_dropped_slice_and_then_frees_it,
        a_capture_of_both_libraries_is_optimised,
        a_finished_cudarc_graph_is_taken_over,
        event_tracking_is_named_before_it_breaks_a_capture,
        a_capture_ends_whatever_its_closure_does,
        dropping_and_sharing_leave_a_capture_valid,
        another_context_is_refused,
        a_cudarc_graph_cannot_change_a_slice,
    ],
}

fn untracked() -> Result<Arc<CudaStream>> {
    let context = CudaContext::new(0)?;
    // SAFETY: each test uses one stream.
    unsafe { context.disable_event_tracking() };
    Ok(context.new_stream()?)
}

fn slices(stream: &Arc<CudaStream>, count: u32) -> Result<Vec<Shared<u32>>> {
    (1..=count)
        .map(|i| Shared::new(stream.clone_htod(&[i; 64])?))
        .collect()
}

fn both_libraries_work_on_one_slice_in_order(device: &Device) -> Outcome {
    let context = CudaContext::new(0)?;
    assert_eq!(Device::try_from(&context)?, *device);
    for theirs in [
        context.default_stream(),
        context.per_thread_stream(),
        context.new_stream()?,
    ] {
        let ours = Stream::try_from(&theirs)?;
        let mut a = Shared::new(theirs.clone_htod(&[1u16, 2, 3, 4])?)?;
        let b = Shared::new(theirs.alloc_zeros::<u16>(4)?)?;
        let empty = Shared::new(theirs.null::<u16>()?)?;
        let mut batch = device.batch([
            Entry::copy(&b, &a),
            Entry::fill(a.buffer().slice(2..)?, 9),
            Entry::zero(&empty),
        ])?;
        let stalled = raw::stall(&ours);
        theirs.memset_zeros(&mut a.as_view_mut().slice_mut(..1))?;
        batch.run_on(&ours)?;
        drop(stalled);
        assert_eq!(theirs.clone_dtoh(&a)?, [0, 2, 9, 9]);
        assert_eq!(theirs.clone_dtoh(&b)?, [0, 2, 3, 4]);
    }
    Ok(())
}

fn a_batch_keeps_a_dropped_slice_and_then_frees_it(device: &Device) -> Outcome {
    let (theirs, out) = (untracked()?, device.alloc::<u32>(64)?);
    let mut batch = device.batch([Entry::copy(&out, &slices(&theirs, 1)?[0])])?;
    device.synchronize()?;
    // This would take the place of the first, were that freed.
    let other = theirs.clone_htod(&[7u32; 64])?;
    theirs.synchronize()?;
    batch.run()?;
    assert_eq!(out.download()?, [1; 64]);
    drop((batch, other));
    device.synchronize()?;
    // Each slice holds its stream.
    assert_eq!(Arc::strong_count(&theirs), 1);
    Ok(())
}

fn a_capture_of_both_libraries_is_optimised(device: &Device) -> Outcome {
    let theirs = untracked()?;
    let (ours, from, mut to) = (
        Stream::try_from(&theirs)?,
        slices(&theirs, 40)?,
        slices(&theirs, 40)?,
    );
    let graph = capture(&theirs, || {
        for (from, to) in from.iter().rev().zip(&mut to) {
            theirs.memcpy_dtod(from, to)?;
        }
        device
            .batch(from.iter().map(|it| Entry::fill(it, 99)))?
            .run_on(&ours)
    })?;
    // SAFETY: the slices outlive the launch.
    let mut exec = unsafe { graph.instantiate(device, 0) }?;
    let report = exec.report()?;
    assert_eq!((report.nodes(), report.nodes_after()), (41, 2), "{report}");
    exec.launch_on(&ours)?;
    for (i, (from, to)) in (0..).zip(from.iter().zip(&to)) {
        assert_eq!(
            (theirs.clone_dtoh(from)?, theirs.clone_dtoh(to)?),
            (vec![99; 64], vec![40 - i; 64])
        );
    }
    Ok(())
}

fn a_finished_cudarc_graph_is_taken_over(device: &Device) -> Outcome {
    let theirs = untracked()?;
    let mut all = slices(&theirs, 30)?;
    theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    all[1..]
        .iter_mut()
        .try_for_each(|it| theirs.memset_zeros(it))?;
    let graph = CapturedGraph::from(theirs.end_capture(CUgraphInstantiate_flags(0))?.unwrap());
    assert_eq!(graph.inspect()?.nodes_after(), 1);
    // SAFETY: the slices outlive the launch.
    unsafe { graph.instantiate(device, 0) }?.launch_on(&Stream::try_from(&theirs)?)?;
    for (i, slice) in all.iter().enumerate() {
        assert_eq!(theirs.clone_dtoh(slice)?, [u32::from(i == 0); 64]);
    }
    Ok(())
}

fn event_tracking_is_named_before_it_breaks_a_capture(_: &Device) -> Outcome {
    let context = CudaContext::new(0)?;
    let theirs = context.new_stream()?;
    let mut slice = slices(&theirs, 1)?.remove(0);
    let refusal = capture(&theirs, || unreachable!()).unwrap_err();
    assert!(
        refusal.to_string().contains("disable_event_tracking"),
        "{refusal}"
    );

    // Left to itself, it does break one.
    theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let first = theirs
        .memset_zeros(&mut slice)
        .map_err(graphfuse::Error::from)
        .unwrap_err();
    // cudarc keeps the cause for its next call, which then fails without doing anything.
    let cause = graphfuse::Error::from(context.check_err().unwrap_err());
    assert!(theirs.end_capture(CUgraphInstantiate_flags(0)).is_err());
    for error in [first, cause] {
        assert!(
            error.to_string().contains("disable_event_tracking"),
            "{error}"
        );
    }

    // The advice works, also for a slice from before it was taken.
    // SAFETY: there is one stream.
    unsafe { context.disable_event_tracking() };
    assert_eq!(
        capture(&theirs, || Ok(theirs.memset_zeros(&mut slice)?))?
            .inspect()?
            .nodes(),
        1
    );
    let refusal = capture(&context.default_stream(), || unreachable!()).unwrap_err();
    assert!(refusal.to_string().contains("new_stream"), "{refusal}");
    Ok(())
}

fn a_capture_ends_whatever_its_closure_does(_: &Device) -> Outcome {
    let theirs = untracked()?;
    let ended =
        || theirs.capture_status() == Ok(CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
    let failure = capture(&theirs, || Ok(theirs.synchronize()?)).unwrap_err();
    assert!(
        failure.to_string().contains("STREAM_CAPTURE_UNSUPPORTED") && ended(),
        "{failure}"
    );
    let unwind = || capture(&theirs, || std::panic::resume_unwind(Box::new(())));
    assert!(std::panic::catch_unwind(unwind).is_err() && ended());
    Ok(())
}

fn dropping_and_sharing_leave_a_capture_valid(_: &Device) -> Outcome {
    let theirs = untracked()?;
    let (doomed, late) = (slices(&theirs, 3)?, theirs.alloc_zeros::<u8>(9)?);
    theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    drop(doomed);
    let refusal = Shared::new(late).unwrap_err();
    let graph = CapturedGraph::from(theirs.end_capture(CUgraphInstantiate_flags(0))?.unwrap());
    assert_eq!(
        (refusal.kind(), graph.inspect()?.nodes()),
        (ErrorKind::Busy, 0)
    );
    Ok(theirs.context().check_err()?)
}

fn another_context_is_refused(_: &Device) -> Outcome {
    // cudarc leaves the context current on the thread that makes it.
    let refusal = std::thread::spawn(|| {
        let context = CudaContext::new_non_primary(0, 0).unwrap();
        Stream::try_from(&context.default_stream()).unwrap_err()
    });
    assert!(
        refusal
            .join()
            .unwrap()
            .to_string()
            .contains("CudaContext::new")
    );
    Ok(())
}

fn a_cudarc_graph_cannot_change_a_slice(device: &Device) -> Outcome {
    let (theirs, pinned) = (untracked()?, device.alloc_pinned::<u32>(2)?);
    let (ours, mut batch) = (
        Stream::try_from(&theirs)?,
        device.batch([Entry::fill(&pinned, 7)])?,
    );
    theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    batch.run_on(&ours)?;
    let graph = theirs.end_capture(CUgraphInstantiate_flags(0))?.unwrap();
    let seen = pinned.with_slice(|slice| {
        graph.launch().and_then(|()| theirs.synchronize()).unwrap();
        std::hint::black_box(slice).to_vec()
    })?;
    assert_eq!([seen, pinned.download()?], [[0, 0], [7, 7]]);
    Ok(())
}
