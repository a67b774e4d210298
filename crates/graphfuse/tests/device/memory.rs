//! Buffers and views.

use graphfuse::{Access, Device, Entry, ErrorKind};

use crate::Outcome;

tests! {
    Both: [
        views_upload_and_download_their_own_elements,
        pinned_memory_is_a_slice_and_a_side_of_copies,
        large_pinned_copies_share_a_batch_with_small_ones,
        bad_views_state_their_numbers,
        impossible_sizes_are_errors,
        empty_buffers_do_nothing,
    ],
    Cpu: [devices_open_by_name],
    Gpu: [host_memory_cannot_be_wrapped_for_a_gpu],
}

fn views_upload_and_download_their_own_elements(device: &Device) -> Outcome {
    let image = device.alloc_2d::<u16>(4, 3)?;
    assert_eq!(
        (image.pitch(), image.address() % 256, image.len()),
        (512, 0, 12)
    );
    image.view(1.., 1..3)?.upload(&[1, 2, 3, 4])?;
    assert_eq!(image.download()?, [0, 0, 0, 0, 0, 1, 2, 0, 0, 3, 4, 0]);
    assert_eq!(
        image
            .view(2..=2, ..)?
            .slice(1..3)?
            .cast::<u8>()?
            .download()?,
        [3, 0, 4, 0]
    );

    let flat = device.upload(&[0u8, 1, 2, 3, 4, 5, 6, 7])?;
    assert_eq!(flat.rows(2, 3, 3)?.download()?, [0, 1, 3, 4, 6, 7]);
    Ok(())
}

fn pinned_memory_is_a_slice_and_a_side_of_copies(device: &Device) -> Outcome {
    let (input, middle, output) = (
        device.alloc_pinned::<u32>(3)?,
        device.alloc::<u32>(3)?,
        device.alloc_pinned::<u32>(4)?,
    );
    input.with_slice(|cells| cells.copy_from_slice(&[1, 2, 3]))?;
    let mut batch = device.batch([
        Entry::fill(&output, 9),
        Entry::copy(&middle, &input),
        Entry::copy(output.slice(..3)?, &middle),
    ])?;
    batch.replay()?;
    assert_eq!(output.with_slice(|cells| cells.to_vec())?, [1, 2, 3, 9]);
    for entry in [
        Entry::fill(&output, 8),
        Entry::copy(output.slice(..3)?, &middle),
        Entry::copy(output.slice(1..)?, &input),
    ] {
        device.batch([entry])?.replay()?;
    }
    assert_eq!(output.download()?, [1, 1, 2, 3]);

    assert_eq!(
        output.with_slice(|_| batch.run())?.unwrap_err().kind(),
        ErrorKind::Busy
    );
    assert_eq!(
        output
            .with_slice(|_| output.download())?
            .unwrap_err()
            .kind(),
        ErrorKind::Busy
    );
    assert_eq!(
        middle.with_slice(|_| ()).unwrap_err().kind(),
        ErrorKind::Invalid
    );
    Ok(batch.run()?)
}

fn large_pinned_copies_share_a_batch_with_small_ones(device: &Device) -> Outcome {
    const LEN: usize = 5 << 20;
    let data = crate::model::noise(&mut fastrand::Rng::with_seed(1), LEN);
    let (input, middle, output) = (
        device.alloc_pinned(LEN)?,
        device.alloc::<u8>(LEN)?,
        device.alloc_pinned(LEN)?,
    );
    input.upload(&data)?;
    let halves = |to: &graphfuse::Buffer<u8>, from: &graphfuse::Buffer<u8>, cut| {
        [0..cut, cut..LEN]
            .map(|range| Entry::copy(to.slice(range.clone()).unwrap(), from.slice(range).unwrap()))
    };
    device
        .batch(
            [
                halves(&middle, &input, 3),
                halves(&output, &middle, LEN - 99),
            ]
            .concat(),
        )?
        .replay()?;
    assert!(output.download()? == data);
    Ok(())
}

fn bad_views_state_their_numbers(device: &Device) -> Outcome {
    let (flat, image) = (device.alloc::<u8>(10)?, device.alloc_2d::<u8>(6, 4)?);
    for (error, words) in [
        (
            flat.slice(4..11).unwrap_err(),
            "elements 4..11 are out of range: the buffer has 10",
        ),
        (
            flat.slice(..=usize::MAX).unwrap_err(),
            "0..18446744073709551616",
        ),
        (
            image.view(..5, ..).unwrap_err(),
            "rows 0..5 are out of range: the buffer has 4",
        ),
        (
            image.slice(..1).unwrap_err(),
            "have 6 bytes and lie 512 apart",
        ),
        (
            flat.rows(4, 3, 4).unwrap_err(),
            "span 12 elements, but the buffer has 10",
        ),
        (
            flat.rows(4, 2, 3).unwrap_err(),
            "stride is 3, but a row is 4",
        ),
        (flat.cast::<u32>().unwrap_err(), "a row of 10 bytes"),
        (
            flat.slice(1..5)?.cast::<u32>().unwrap_err(),
            "aligned to 4 bytes",
        ),
        (
            flat.upload(&[0; 9]).unwrap_err(),
            "the slice has 9 elements, but the buffer has 10",
        ),
    ] {
        assert!(
            error.to_string().contains(words) && error.to_string().contains("\nhelp: "),
            "{error}"
        );
    }
    Ok(())
}

fn impossible_sizes_are_errors(device: &Device) -> Outcome {
    assert_eq!(
        device.alloc::<u32>(usize::MAX).unwrap_err().kind(),
        ErrorKind::Invalid
    );
    assert_eq!(
        device.alloc_2d::<u8>(1, usize::MAX).unwrap_err().kind(),
        ErrorKind::Invalid
    );
    assert_eq!(
        device.alloc::<u8>(1 << 50).unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
    assert_eq!(device.upload(&[1u8])?.download()?, [1]);
    Ok(())
}

fn empty_buffers_do_nothing(device: &Device) -> Outcome {
    let (empty, full) = (device.alloc_pinned::<u32>(0)?, device.upload(&[1u32, 2])?);
    assert_eq!(
        (empty.download()?, empty.with_slice(|cells| cells.len())?),
        (vec![], 0)
    );
    let mut batch = device.batch([Entry::zero(&empty), Entry::copy(full.slice(2..)?, &empty)])?;
    batch.replay()?;
    assert_eq!(
        (batch.len(), batch.launches()?, full.download()?),
        (2, 0, vec![1, 2])
    );
    batch.set(1, Entry::fill(&full, 3))?;
    batch.replay()?;
    assert_eq!(full.download()?, [3, 3]);
    Ok(())
}

fn devices_open_by_name(cpu: &Device) -> Outcome {
    assert_eq!(&Device::open("cpu")?, cpu);
    let best = Device::open("auto")?;
    assert_eq!(best.fallback_reason().is_some(), &best == cpu);
    assert_eq!(Device::open("cuda").ok(), (&best != cpu).then_some(best));
    assert_eq!(
        Device::open("cuda:4000").unwrap_err().kind(),
        ErrorKind::Unavailable
    );
    for name in ["", "gpu", "cuda:", "cuda:-1", "cuda0"] {
        assert_eq!(
            Device::open(name).unwrap_err().kind(),
            ErrorKind::Invalid,
            "{name}"
        );
    }
    Ok(())
}

fn host_memory_cannot_be_wrapped_for_a_gpu(device: &Device) -> Outcome {
    let host = vec![0u8; 64];
    // SAFETY: the owner holds the memory, and the buffer is never used.
    let error =
        unsafe { device.wrap::<u8>(host.as_ptr() as u64, 64, Access::Read, host) }.unwrap_err();
    assert!(
        error
            .to_string()
            .contains("is not memory that cuda:0 can reach"),
        "{error}"
    );
    Ok(())
}
