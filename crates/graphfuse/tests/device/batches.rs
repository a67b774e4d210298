//! A batch gives the bytes of its entries in order, however it is run or changed.

use fastrand::Rng;
use graphfuse::internal::Unfused;
use graphfuse::native::{MemoryStack, NativeStruct};
use graphfuse::{CUDA_MEMSET_NODE_PARAMS, CopyParams, Device, Entry};

use crate::model::{Work, assert_same, copy, fill, noise, size};
use crate::{Outcome, cases, raw};

tests! {
    Both: [
        random_batches_agree_with_the_model_and_with_driver_nodes,
        large_random_batches_agree_with_the_model,
        every_pair_of_alignments_copies,
        two_small_entries_agree_with_the_model,
        evenly_spaced_entries_agree_with_the_model,
        many_aligned_rows_agree_with_the_model,
        random_changes_agree_with_the_model,
        a_lone_entry_changes_in_every_way,
        changes_leave_launches_in_flight_alone,
        a_long_chain_of_copies_keeps_its_order,
        independent_entries_take_one_launch,
        typed_values_fill_views,
        descriptors_come_from_the_stack_the_heap_or_a_container,
        rows_may_lie_four_gibibytes_apart,
        streams_wait_for_each_other,
    ],
    Gpu: [a_descriptor_goes_to_the_driver_as_it_is],
    Large: [an_entry_may_pass_four_gibibytes],
}

fn agree(device: &Device, seed: u64, len: usize) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    let (start, work) = (noise(&mut rng, len), Work::list(&mut rng, len));
    let mut expected = start.clone();
    work.iter().for_each(|work| work.apply(&mut expected));

    let (arena, stream) = (device.alloc(len)?, device.default_stream()?);
    let mut batch = device.batch(work.iter().map(|work| work.at(arena.address())))?;
    for way in ["run", "replay", "chain", "parallel"] {
        arena.upload(&start)?;
        match way {
            "run" => batch.run()?,
            "replay" => batch.replay()?,
            _ => Unfused::new(&batch, way == "parallel")?.replay_on(stream)?,
        }
        assert_same(&arena.download()?, &expected, (seed, way));
    }
    Ok(())
}

fn random_batches_agree_with_the_model_and_with_driver_nodes(device: &Device) -> Outcome {
    cases(1000).try_for_each(|seed| agree(device, seed, 1000 + (seed as usize % 7) * 33_331))
}

fn large_random_batches_agree_with_the_model(device: &Device) -> Outcome {
    cases(if cfg!(debug_assertions) { 8 } else { 60 })
        .try_for_each(|seed| agree(device, seed, (12 << 20) + 5))
}

fn every_pair_of_alignments_copies(device: &Device) -> Outcome {
    for width in [1, 15, 16, 17, 47, 300, 20_001] {
        let cell = width + 48 - width % 16;
        let mut expected = noise(&mut Rng::with_seed(1), 512 * cell);
        let arena = device.upload(&expected)?;
        let work = (0..256).map(|i| {
            Work::Copy(copy(
                (2 * i * cell + i % 16) as u64,
                ((2 * i + 1) * cell + i / 16) as u64,
                width,
            ))
        });
        device
            .batch(work.clone().map(|work| work.at(arena.address())))?
            .run()?;
        work.for_each(|work| work.apply(&mut expected));
        assert_same(&arena.download()?, &expected, width);
    }
    Ok(())
}

/// A GPU moves these a byte at a time.
fn two_small_entries_agree_with_the_model(device: &Device) -> Outcome {
    const HALF: usize = 150_000;
    let mut rng = Rng::with_seed(1);
    let (mut expected, arena) = (noise(&mut rng, 2 * HALF), device.alloc(2 * HALF)?);
    arena.upload(&expected)?;
    let mut batch = device.batch([] as [Entry; 0])?;
    for case in cases(400) {
        let work = [0, HALF as u64].map(|half| {
            let is_copy = rng.bool();
            (half, Work::random(&mut rng, HALF, HALF / 4, is_copy))
        });
        batch.update(work.map(|(half, work)| work.at(arena.address() + half)))?;
        batch.replay()?;
        for (half, work) in work {
            work.apply(&mut expected[half as usize..]);
        }
        assert_same(&arena.download()?, &expected, case);
    }
    Ok(())
}

/// A GPU packs their table, into wider records the more the entries differ.
fn many_aligned_rows_agree_with_the_model(device: &Device) -> Outcome {
    for case in 0..8 {
        let (mut rng, mut end, mut work) = (Rng::with_seed(case), 64, Vec::new());
        for index in 0..20_000 {
            let most = if index % 5000 == 0 { 40_000 } else { 20 };
            let bytes = 16 * if case % 2 == 0 { 3 } else { rng.usize(1..most) };
            let (dst, src) = (end as u64, (end + bytes) as u64);
            work.push(match case / 2 {
                0 => Work::Fill(fill(dst, 0x0102_0304, 4, bytes / 4)),
                1 => Work::Copy(copy(dst, src, bytes)),
                2 if rng.bool() => Work::Copy(copy(dst, src, bytes)),
                _ => Work::Fill(fill(dst, rng.u32(..), 4, bytes / 4)),
            });
            end += 2 * bytes + 16 * rng.usize(..3);
        }
        rng.shuffle(&mut work);
        let (start, arena) = (noise(&mut rng, end), device.alloc::<u8>(end)?);
        let at = |work: &Work| work.at(arena.address());
        let mut batch = device.batch(work.iter().map(at))?;
        // One unaligned entry keeps the table as it is.
        for first in [work[0], Work::Fill(fill(4, 0x0102_0304, 4, 4))] {
            work[0] = first;
            batch.set(0, at(&first))?;
            let mut expected = start.clone();
            work.iter().for_each(|work| work.apply(&mut expected));
            arena.upload(&start)?;
            batch.replay()?;
            assert_same(&arena.download()?, &expected, case);
        }
    }
    Ok(())
}

fn evenly_spaced_entries_agree_with_the_model(device: &Device) -> Outcome {
    const LEN: usize = 400_000;
    for seed in cases(100) {
        let mut rng = Rng::with_seed(seed);
        let (mut expected, mut work) = (noise(&mut rng, LEN), Vec::new());
        for _ in 0..6 {
            let is_copy = rng.bool();
            match Work::random(&mut rng, LEN, 20_000, is_copy) {
                Work::Fill(it) => {
                    let row = |y| {
                        fill(
                            it.dst + (y * it.pitch) as u64,
                            it.value,
                            it.element_size,
                            it.width,
                        )
                    };
                    work.extend((0..it.height).map(row).map(Work::Fill));
                }
                Work::Copy(it) => {
                    let at = |start, pitch, y: usize| start + (y * pitch) as u64;
                    let row = |y| {
                        copy(
                            at(it.dst, it.dst_pitch, y),
                            at(it.src, it.src_pitch, y),
                            it.width,
                        )
                    };
                    work.extend((0..it.height).map(row).map(Work::Copy));
                }
            }
        }
        if rng.u8(..4) == 0 {
            rng.shuffle(&mut work);
        }
        let arena = device.upload(&expected)?;
        device
            .batch(work.iter().map(|work| work.at(arena.address())))?
            .run()?;
        work.iter().for_each(|work| work.apply(&mut expected));
        assert_same(&arena.download()?, &expected, seed);
    }
    Ok(())
}

fn random_changes_agree_with_the_model(device: &Device) -> Outcome {
    const LEN: usize = 150_001;
    for seed in cases(100) {
        let mut rng = Rng::with_seed(seed);
        let mut expected = noise(&mut rng, LEN);
        let (arena, mut work) = (device.upload(&expected)?, Vec::new());
        let mut batch = device.batch(Vec::<Entry>::new())?;
        for round in 0..12 {
            if work.is_empty() || rng.u8(..3) == 0 {
                work = Work::list(&mut rng, LEN);
                work.truncate(size(&mut rng, 256) - usize::from(round > 0));
                batch.update(work.iter().map(|work| work.at(arena.address())))?;
            } else {
                for _ in 0..size(&mut rng, 12) {
                    let (index, is_copy) = (rng.usize(..work.len()), rng.bool());
                    work[index] = Work::random(&mut rng, LEN, 30_000, is_copy);
                    batch.set(index, work[index].at(arena.address()))?;
                }
            }
            for _ in 0..rng.u8(1..3) {
                batch.replay()?;
                work.iter().for_each(|work| work.apply(&mut expected));
            }
            if rng.bool() || round == 11 {
                assert_same(&arena.download()?, &expected, (seed, round));
            }
        }
    }
    Ok(())
}

/// These are the driver's own nodes, which accept some changes and then write the wrong bytes.
fn a_lone_entry_changes_in_every_way(device: &Device) -> Outcome {
    const LEN: usize = 100_003;
    let mut expected = noise(&mut Rng::with_seed(0), LEN);
    let arena = device.upload(&expected)?;
    for seed in cases(300) {
        let (mut rng, is_copy) = (Rng::with_seed(seed), seed % 3 == 0);
        let mut work = Work::random(&mut rng, LEN / 2, 40_000, is_copy);
        let mut batch = device.batch([work.at(arena.address())])?;
        for round in 0..8 {
            batch.replay()?;
            work.apply(&mut expected);
            assert_same(&arena.download()?, &expected, (seed, round, work));
            work = match work {
                Work::Fill(fill) if round < 3 => {
                    let (size, value) = (fill.element_size, rng.u32(..));
                    Work::Fill(CUDA_MEMSET_NODE_PARAMS {
                        value: value >> (32 - 8 * size),
                        ..fill
                    })
                    .at(u64::from(size * rng.u32(..99)))
                }
                _ => Work::random(&mut rng, LEN / 2, 40_000, is_copy),
            };
            batch.set(0, work.at(arena.address()))?;
        }
    }

    let wider = Work::Fill(fill(60_286, 0x7c8e, 2, 16_710));
    let mut batch = device.batch([fill(arena.address(), 77, 1, 16)])?;
    batch.replay()?;
    batch.set(0, wider.at(arena.address()))?;
    batch.replay()?;
    assert_eq!(
        arena.slice(60_286..60_290)?.download()?,
        [0x8e, 0x7c, 0x8e, 0x7c]
    );
    Ok(())
}

fn changes_leave_launches_in_flight_alone(device: &Device) -> Outcome {
    // These travel in a small argument, in a large one, and in a table.
    [2, 200, 2000]
        .into_iter()
        .try_for_each(|count| change_in_flight(device, count))
}

fn change_in_flight(device: &Device, count: u32) -> Outcome {
    let (cells, stream) = (device.alloc::<u32>(20 * count as usize)?, device.stream()?);
    let round = |round: u32| {
        let (base, cells) = (cells.address(), count * round..count * (round + 1));
        cells.map(move |cell| fill(base + 4 * u64::from(cell), cell + 1, 4, 1))
    };
    let mut batch = device.batch(round(0))?;
    batch.replay_on(&stream)?;
    let stalled = raw::stall(&stream);
    for next in 1..20 {
        batch.update(round(next))?;
        batch.replay_on(&stream)?;
    }
    drop((batch, stream, stalled));
    assert!(cells.download()?.into_iter().eq(1..=20 * count));
    Ok(())
}

fn a_long_chain_of_copies_keeps_its_order(device: &Device) -> Outcome {
    // Small links run in one block, and large ones as more launches than one graph takes.
    for (links, width) in [(3000, 7), (if crate::quick() { 50 } else { 4200 }, 20_000)] {
        let first = noise(&mut Rng::with_seed(2), width);
        let arena = device.alloc::<u8>((links + 1) * width)?;
        arena.slice(..width)?.upload(&first)?;
        let at = |link: usize| arena.address() + (link * width) as u64;
        device
            .batch((0..links).map(|link| copy(at(link + 1), at(link), width)))?
            .replay()?;
        assert_same(&arena.slice(links * width..)?.download()?, &first, links);
    }
    Ok(())
}

fn independent_entries_take_one_launch(device: &Device) -> Outcome {
    let (image, weights) = (
        device.alloc_2d::<u16>(640, 480)?,
        device.alloc::<u16>(1 << 20)?,
    );
    let columns = (0..320).map(|x| Entry::fill(image.view(.., x..=x).unwrap(), x as u16));
    let halves = Entry::copy(weights.slice(..1 << 19)?, weights.slice(1 << 19..)?);
    let mut batch = device.batch(columns.chain([halves]))?;
    assert_eq!(batch.launches()?, 1);
    batch.set(0, Entry::zero(&weights))?;
    assert_eq!(batch.launches()?, 2);
    Ok(())
}

fn typed_values_fill_views(device: &Device) -> Outcome {
    let (grid, pixels, packed) = (
        device.alloc_2d::<f64>(3, 3)?,
        device.alloc::<[u8; 3]>(2)?,
        device.alloc::<f64>(4)?,
    );
    let entries = [
        Entry::fill(grid.view(1.., 1..)?, 0.1),
        Entry::zero(grid.view(2.., 2..)?),
        Entry::fill(grid.view(..0, ..)?, 9.0),
        Entry::fill(&pixels, [7; 3]),
        Entry::copy(&packed, grid.view(1.., 1..)?),
    ];
    device.batch(&entries)?.run()?;
    assert_eq!(
        grid.download()?,
        [0.0, 0.0, 0.0, 0.0, 0.1, 0.1, 0.0, 0.1, 0.0]
    );
    assert_eq!(packed.download()?, [0.1, 0.1, 0.1, 0.0]);
    assert_eq!(pixels.download()?, [[7; 3]; 2]);
    Ok(())
}

fn descriptors_come_from_the_stack_the_heap_or_a_container(device: &Device) -> Outcome {
    let cells = device.alloc::<u32>(3)?;
    let cell = |index: u32| fill(cells.address() + 4 * u64::from(index), index + 1, 4, 1);
    MemoryStack::with_thread(|frame| {
        let mut fills = frame.calloc_buffer::<CUDA_MEMSET_NODE_PARAMS>(4)?;
        fills.put(cell(0))?.flip();
        device.batch(&fills)?.run()
    })?;
    let mut fills = CUDA_MEMSET_NODE_PARAMS::calloc_buffer(1)?;
    fills[0] = cell(1);
    device.batch(&fills)?.run()?;
    let words: [u64; 5] = bytemuck::cast(cell(2));
    device
        .batch(&CUDA_MEMSET_NODE_PARAMS::view_buffer(bytemuck::bytes_of(
            &words,
        ))?)?
        .run()?;
    assert_eq!(cells.download()?, [1, 2, 3]);
    Ok(())
}

fn a_descriptor_goes_to_the_driver_as_it_is(device: &Device) -> Outcome {
    use graphfuse_sys::{CUcontext, CUgraph, CUgraphExec, CUgraphNode};
    let (cells, stream) = (device.alloc::<u16>(3)?, device.stream()?);
    let mut params = CUDA_MEMSET_NODE_PARAMS::calloc()?;
    params
        .set_dst(cells.address())
        .set_value(0xbeef)
        .set_element_size(2)
        .set_width(2)
        .set_height(1);
    let (cuda, mut context, mut graph, mut exec) = (
        raw::cuda(),
        CUcontext::NULL,
        CUgraph::NULL,
        CUgraphExec::NULL,
    );
    // SAFETY: the pointers are valid, and the buffer outlives the launch.
    unsafe {
        cuda.cuCtxGetCurrent(&mut context)?;
        cuda.cuGraphCreate(&mut graph, 0)?;
        cuda.cuGraphAddMemsetNode(
            &mut CUgraphNode::default(),
            graph,
            std::ptr::null(),
            0,
            &*params,
            context,
        )?;
        cuda.cuGraphInstantiateWithFlags(&mut exec, graph, 0)?;
        cuda.cuGraphLaunch(exec, raw::handle(&stream))?;
        stream.synchronize()?;
        cuda.cuGraphExecDestroy(exec)?;
        cuda.cuGraphDestroy(graph)?;
    }
    assert_eq!(cells.download()?, [0xbeef, 0xbeef, 0]);
    Ok(())
}

const HUGE: usize = (1 << 32) + 4100;

fn rows_may_lie_four_gibibytes_apart(device: &Device) -> Outcome {
    let (memory, spare) = (device.alloc::<u8>(HUGE + 64)?, device.alloc::<u8>(16)?);
    let (base, companion) = (memory.address(), Entry::zero(spare.slice(15..)?));
    let far = CUDA_MEMSET_NODE_PARAMS {
        pitch: HUGE,
        height: 2,
        ..fill(base + 1, 5, 1, 3)
    };
    let gather = CopyParams {
        dst_pitch: 5,
        src_pitch: HUGE,
        height: 2,
        ..copy(spare.address(), base, 5)
    };
    device
        .batch([far.into(), gather.into(), companion])?
        .run()?;
    assert_eq!(
        spare.slice(..10)?.download()?,
        [0, 5, 5, 5, 0, 0, 5, 5, 5, 0]
    );
    Ok(())
}

fn an_entry_may_pass_four_gibibytes(device: &Device) -> Outcome {
    let memory = device.alloc::<u8>(HUGE + 64)?;
    let (base, companion) = (memory.address(), Entry::zero(device.alloc::<u8>(1)?));
    let other = device.alloc::<u8>(HUGE + 64)?;
    let entries = [
        fill(base + 4, 0x04030201, 4, HUGE / 4).into(),
        copy(other.address() + 3, base + 4, HUGE).into(),
    ];
    // A companion in each wave keeps the driver's own nodes out of it.
    let entries: Vec<Entry> = entries
        .into_iter()
        .flat_map(|entry| [entry, companion.clone()])
        .collect();
    device.batch(entries)?.replay()?;
    assert_eq!(
        memory.slice(HUGE..HUGE + 8)?.download()?,
        [1, 2, 3, 4, 0, 0, 0, 0]
    );
    let copied = other.download()?;
    assert_eq!(
        (&copied[..3], &copied[3 + HUGE..]),
        (&[0; 3][..], &[0; 61][..])
    );
    assert!(
        copied[3..3 + HUGE]
            .chunks(4)
            .all(|element| element == [1, 2, 3, 4])
    );
    Ok(())
}

fn streams_wait_for_each_other(device: &Device) -> Outcome {
    let (a, b, first, second) = (
        device.alloc::<u32>(64)?,
        device.alloc::<u32>(64)?,
        device.stream()?,
        device.stream()?,
    );
    let (mut fill, mut copy) = (
        device.batch([Entry::fill(&a, 3)])?,
        device.batch([Entry::copy(&b, &a)])?,
    );
    let stalled = raw::stall(&first);
    fill.run_on(&first)?;
    second.wait_for(&first)?;
    copy.run_on(&second)?;
    std::thread::sleep(std::time::Duration::from_millis(20));
    drop(stalled);
    assert_eq!(b.download()?, [3; 64]);
    Ok(())
}
