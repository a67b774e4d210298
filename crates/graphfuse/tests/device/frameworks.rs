//! What the Python module needs for a framework's arrays.

use std::sync::Arc;

use graphfuse::{Device, internal};
use graphfuse_plan::{Op, Region};

use crate::Outcome;
use crate::raw::{Captured, handle};

tests! {
    Both: [entries_share_one_owner],
    Gpu: [only_pinned_bytes_count_as_pinned, a_capture_has_a_number_and_holds_what_it_is_given],
}

fn entries_share_one_owner(device: &Device) -> Outcome {
    let (a, b, owner) = (
        device.upload(&[1u8, 2, 3, 4])?,
        device.alloc::<u8>(2)?,
        Arc::new(()),
    );
    let ops = [
        Op::copy(
            Region::linear(b.address(), 2).unwrap(),
            Region::linear(a.address() + 2, 2).unwrap(),
        ),
        Op::fill(Region::new(a.address(), 1, 2, 2).unwrap(), 9, 1),
    ];
    // SAFETY: the buffers outlive the batch.
    let mut batch = device
        .batch(unsafe { internal::entries(device, &ops.map(Option::unwrap), owner.clone()) })?;
    batch.run()?;
    assert_eq!(
        (a.download()?, b.download()?),
        (vec![9, 2, 9, 4], vec![3, 4])
    );
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(batch);
    device.synchronize()?;
    assert_eq!(Arc::strong_count(&owner), 1);
    Ok(())
}

fn only_pinned_bytes_count_as_pinned(device: &Device) -> Outcome {
    let (pinned, on_gpu, pageable) = (
        device.alloc_pinned::<u8>(5000)?,
        device.alloc::<u8>(8)?,
        [0u8; 8],
    );
    let is_pinned = |start: u64, bytes| internal::is_pinned(device, start..start + bytes);
    assert!(is_pinned(pinned.address() + 1, 4999)?);
    assert!(!is_pinned(pinned.address(), 1 << 40)?);
    assert!(!is_pinned(on_gpu.address(), 8)? && !is_pinned(pageable.as_ptr().addr() as u64, 8)?);
    Ok(())
}

fn a_capture_has_a_number_and_holds_what_it_is_given(device: &Device) -> Outcome {
    let (stream, buffer, owner) = (device.stream()?, device.alloc::<u8>(8)?, Arc::new(()));
    let (mut batch, mut numbers) = (device.batch([graphfuse::Entry::zero(&buffer)])?, Vec::new());
    let mut capture = || {
        Captured::new(handle(&stream), || {
            numbers.push(internal::capture_id(&stream)?.unwrap());
            batch.run_on(&stream)?;
            internal::hold(&stream, owner.clone())
        })
    };
    let _graphs = [capture()?, capture()?];
    internal::hold(&stream, owner.clone())?;
    device.synchronize()?;
    assert!(numbers[0] != numbers[1] && internal::capture_id(&stream)?.is_none());
    assert_eq!(Arc::strong_count(&owner), 3);
    Ok(())
}
