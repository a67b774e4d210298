//! Tables in device memory: good entries run in order, and bad ones are skipped and reported.

use fastrand::Rng;
use graphfuse::{CUDA_MEMSET_NODE_PARAMS, CopyParams, Descriptor, Device, Entry, Rule};

use crate::model::{Work, assert_same, copy, fill, noise, overlaps_itself, size};
use crate::{Outcome, cases};

tests! {
    Both: [
        random_fill_tables_agree_with_the_model,
        random_copy_tables_agree_with_the_model,
        a_table_sees_what_the_launch_before_it_wrote,
        a_count_over_the_capacity_is_reported,
        a_large_unordered_table_runs_every_entry,
        large_tables_keep_the_order_of_their_few_conflicts,
        unsafe_regions_are_refused,
    ],
}

const EDGES: [u64; 9] = [0, 1, 3, 8, 1 << 31, 1 << 32, 1 << 62, 1 << 63, u64::MAX];

/// The rules once more, in arithmetic that cannot overflow. Only `0..len` may be touched.
fn is_good(work: &Work, len: usize) -> bool {
    let fits = |start: u64, row: u128, rows: usize, pitch: usize| {
        let end = (rows.saturating_sub(1) as u128 * pitch as u128)
            .saturating_add(row + u128::from(start));
        row > 0 && rows > 0 && (rows == 1 || pitch as u128 >= row) && end <= len as u128
    };
    match *work {
        Work::Fill(CUDA_MEMSET_NODE_PARAMS {
            dst,
            pitch,
            value,
            element_size: size,
            width,
            height,
        }) => {
            [1, 2, 4].contains(&size)
                && u64::from(value) < 1 << (8 * size)
                && dst % u64::from(size) == 0
                && (height == 1 || pitch % size as usize == 0)
                && fits(dst, width as u128 * u128::from(size), height, pitch)
        }
        Work::Copy(it) => {
            fits(it.dst, it.width as u128, it.height, it.dst_pitch)
                && fits(it.src, it.width as u128, it.height, it.src_pitch)
                && !overlaps_itself(&it)
        }
    }
}

fn random_tables<D: Descriptor>(
    device: &Device,
    is_copy: bool,
    wrap: fn(D) -> Work,
    unwrap: fn(Work) -> D,
) -> Outcome {
    const GUARD: usize = 4096;
    let mut bad_ones = 0;
    for seed in cases(150) {
        let mut rng = Rng::with_seed(seed);
        let len = 2000 + size(&mut rng, 400_000);
        let mut expected = noise(&mut rng, len + 2 * GUARD);
        let memory = device.upload(&expected)?;
        let arena = memory.slice(GUARD..GUARD + len)?;
        let (entries, count) = (device.alloc::<D>(size(&mut rng, 700))?, device.alloc(1)?);
        let mut table = device.table(&entries, &count).write(&arena).build()?;
        for round in 0..3 {
            let most = size(&mut rng, len.min(2 * len / entries.len()));
            let work: Vec<Work> = (0..entries.len())
                .map(|_| {
                    let mut descriptor = unwrap(Work::random(&mut rng, len, most, is_copy));
                    if rng.u8(..16) == 0 {
                        let words: &mut [u64] =
                            bytemuck::cast_slice_mut(std::slice::from_mut(&mut descriptor));
                        let (index, other) =
                            (rng.usize(..words.len()), words[rng.usize(..words.len())]);
                        let edge = EDGES[rng.usize(..EDGES.len())];
                        words[index] =
                            [edge, words[index] + 1, len as u64 - 1, other][rng.usize(..4)];
                    }
                    wrap(descriptor)
                })
                .collect();
            let used = rng.usize(..=work.len());
            entries.upload(
                &work
                    .iter()
                    .map(|work| unwrap(work.at(arena.address())))
                    .collect::<Vec<_>>(),
            )?;
            count.upload(&[used as u32])?;
            if rng.bool() {
                table.run()?
            } else {
                table.replay()?
            }

            let bad: Vec<_> = (0..used)
                .filter(|&index| !is_good(&work[index], len))
                .map(Some)
                .collect();
            work[..used]
                .iter()
                .filter(|work| is_good(work, len))
                .for_each(|work| work.apply(&mut expected[GUARD..]));
            let skipped = table.skipped()?;
            assert_eq!(
                skipped
                    .reasons
                    .iter()
                    .map(graphfuse::Error::entry)
                    .collect::<Vec<_>>(),
                bad,
                "seed {seed}"
            );
            assert_eq!(
                (skipped.count, skipped.excess_count),
                (bad.len() as u64, None)
            );
            assert_same(&memory.download()?, &expected, (seed, round));
            bad_ones += bad.len();
        }
    }
    assert!(bad_ones > 0);
    Ok(())
}

fn random_fill_tables_agree_with_the_model(device: &Device) -> Outcome {
    random_tables(device, false, Work::Fill, |work| {
        if let Work::Fill(fill) = work {
            fill
        } else {
            unreachable!()
        }
    })
}

fn random_copy_tables_agree_with_the_model(device: &Device) -> Outcome {
    random_tables(device, true, Work::Copy, |work| {
        if let Work::Copy(copy) = work {
            copy
        } else {
            unreachable!()
        }
    })
}

fn a_table_sees_what_the_launch_before_it_wrote(device: &Device) -> Outcome {
    let (first, blocks) = (device.upload(&[7u8; 4])?, device.alloc::<u8>(8)?);
    let wanted = [
        copy(blocks.address(), first.address(), 4),
        copy(first.address(), blocks.address(), 4),
        copy(blocks.address() + 5, blocks.address(), 2),
    ];
    let (entries, count) = (device.alloc::<CopyParams>(3)?, device.alloc(1)?);
    let mut writer = device.batch([
        Entry::copy(&entries, device.upload(&wanted)?),
        Entry::fill(&count, 3),
    ])?;
    let mut table = device
        .table(&entries, &count)
        .write(&blocks)
        .read(&first)
        .build()?;
    writer.run()?;
    table.run()?;
    assert_eq!(blocks.download()?, [7, 7, 7, 7, 0, 7, 7, 0]);
    let skipped = table.skipped()?;
    let [reason] = &skipped.reasons[..] else {
        panic!("{skipped:?}")
    };
    assert_eq!(
        (reason.entry(), reason.rule(), reason.field()),
        (Some(1), Some(Rule::Bounds), Some("dst"))
    );
    assert!(table.skipped()?.is_empty());
    Ok(())
}

fn a_count_over_the_capacity_is_reported(device: &Device) -> Outcome {
    let out = device.alloc::<u8>(2)?;
    let mut fills = vec![fill(0, 0, 1, 1); 101];
    (fills[0], fills[100]) = (
        fill(out.address(), 1, 1, 1),
        fill(out.address() + 1, 1, 1, 1),
    );
    let mut table = device
        .table(
            &device.upload(&fills)?.slice(..100)?,
            &device.upload(&[u32::MAX])?,
        )
        .write(&out)
        .build()?;
    table.run()?;
    table.run_on(&device.stream()?)?;
    let skipped = table.skipped()?;
    assert_eq!(
        (skipped.count, skipped.reasons.len(), skipped.excess_count),
        (198, 64, Some(u32::MAX))
    );
    assert_eq!(out.download()?, [1, 0]);
    Ok(())
}

fn a_large_unordered_table_runs_every_entry(device: &Device) -> Outcome {
    const COUNT: u32 = 100_000;
    let (cells, large) = (
        device.alloc::<u32>(COUNT as usize)?,
        device.alloc::<u32>(3 << 20)?,
    );
    let mut fills: Vec<_> = (0..COUNT)
        .map(|i| fill(cells.address() + 4 * u64::from(i), i, 4, 1))
        .collect();
    fills.insert(777, fill(large.address(), 5, 4, large.len()));
    let (entries, count) = (device.upload(&fills)?, device.upload(&[COUNT + 1])?);
    assert!(
        device
            .table(&entries, &count)
            .build()
            .unwrap_err()
            .to_string()
            .contains("the limit is 65536")
    );
    device
        .table(&entries, &count)
        .write(&cells)
        .write(&large)
        .unordered()
        .build()?
        .run()?;
    assert!(cells.download()?.into_iter().eq(0..COUNT));
    assert!(large.download()? == vec![5; large.len()]);
    Ok(())
}

fn unsafe_regions_are_refused(device: &Device) -> Outcome {
    let (entries, counts, image) = (
        device.alloc::<CopyParams>(4)?,
        device.alloc::<u32>(2)?,
        device.alloc_2d::<u8>(9, 9)?,
    );
    let count = counts.slice(..1)?;
    let table = || device.table(&entries, &count);
    for (builder, words) in [
        (
            table().write(&image).write(&entries),
            "buffer 1 to write: it holds the table's own entries",
        ),
        (
            table().write(&counts),
            "buffer 0 to write: it holds the table's own entries or count",
        ),
        (
            table().read(image.view(1.., ..4)?),
            "buffer 0 to read: it is a view with gaps",
        ),
        (
            table().write(image.view(.., ..4)?),
            "buffer 0 to write: it is a view with gaps",
        ),
        (device.table(&entries, &counts), "the count has 2 elements"),
    ] {
        let error = builder.build().unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    Ok(())
}

/// Cells of a grid in any order, as rows or as columns of two pitches, and a few that come twice.
fn large_tables_keep_the_order_of_their_few_conflicts(device: &Device) -> Outcome {
    for (seed, count) in (0..).zip(
        [17, 300, 1025, 5000, 16_384, 65_536]
            .into_iter()
            .flat_map(|it| [it; 4]),
    ) {
        let (mut rng, is_copy, height) = (
            Rng::with_seed(seed),
            seed % 2 == 1,
            1 + seed as usize % 4 / 2,
        );
        if crate::quick() && count > 5000 {
            break;
        }
        let mut cells = Vec::from_iter((0..2 * count as u64).map(|cell| 8 * cell));
        rng.shuffle(&mut cells);
        for _ in 0..count / 50 + 4 {
            let (to, of) = (rng.usize(..cells.len()), rng.usize(..cells.len()));
            cells[to] = cells[of] + if to / 2 == of / 2 { 0 } else { rng.u64(..2) };
        }
        let line = 16 * count + 64;
        let mut work = |(value, cell): (u32, &[u64])| {
            let pitch = line * rng.usize(1..3);
            match is_copy {
                true => Work::Copy(CopyParams {
                    dst_pitch: pitch,
                    src_pitch: line,
                    height,
                    ..copy(cell[0], cell[1], 6)
                }),
                false => Work::Fill(CUDA_MEMSET_NODE_PARAMS {
                    pitch,
                    height,
                    ..fill(cell[0], value % 256, 1, 6)
                }),
            }
        };
        let list = Vec::from_iter((0..).zip(cells.chunks(2)).map(&mut work));
        let mut expected = noise(&mut rng, 3 * line);
        let (pool, used) = (device.upload(&expected)?, device.upload(&[count as u32])?);
        let (mut fills, mut copies) = (Vec::new(), Vec::new());
        for work in list {
            match work.at(pool.address()) {
                Work::Fill(it) => fills.push(it),
                Work::Copy(it) => copies.push(it),
            }
            if is_good(&work, expected.len()) {
                work.apply(&mut expected);
            }
        }
        let table = match is_copy {
            true => device.table(&device.upload(&copies)?, &used),
            false => device.table(&device.upload(&fills)?, &used),
        };
        table.write(&pool).build()?.run()?;
        assert_same(&pool.download()?, &expected, (seed, count));
    }
    Ok(())
}
