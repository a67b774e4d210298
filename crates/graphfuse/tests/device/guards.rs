//! No kernel strays from its rows, each of which here starts or ends at unmapped memory.

use fastrand::Rng;
use graphfuse::{Access, Buffer, CopyParams, Device, Entry, Result};

use crate::model::noise;
use crate::raw::{BLOCK, map_blocks};
use crate::{Outcome, quick};

tests! {
    Gpu: [batches_keep_to_their_rows, tables_and_block_copies_keep_to_their_rows],
}

const ROWS: usize = 9;
const PITCH: usize = 2 * BLOCK;

/// Rows with a guard page on one side, and as many without, which lie `skew` past an aligned address.
struct Case {
    guarded: Buffer<u8>,
    /// The same rows, each as an allocation of its own.
    rows: Vec<Buffer<u8>>,
    plain: Buffer<u8>,
    width: usize,
}

fn each_case(device: &Device, mut visit: impl FnMut(&Case) -> Outcome) -> Outcome {
    device.default_stream()?.as_raw();
    let (base, pool) = (
        map_blocks(&Vec::from_iter(0..ROWS), PITCH),
        device.alloc::<u8>(1 << 20)?,
    );
    for width in [1, 16, 23, 1000, 4096, 9001] {
        for (offset, skew) in [0, BLOCK - width]
            .into_iter()
            .flat_map(|at| [(at, 0), (at, 1), (at, 15)])
        {
            // SAFETY: the blocks are never unmapped, and nothing is asked of the gaps.
            let wrap = |at, len| unsafe {
                device.wrap::<u8>(base + (offset + at) as u64, len, Access::ReadWrite, ())
            };
            let case = Case {
                guarded: wrap(0, (ROWS - 1) * PITCH + width)?.rows(width, ROWS, PITCH)?,
                rows: (0..ROWS)
                    .map(|row| wrap(row * PITCH, width))
                    .collect::<Result<_>>()?,
                plain: pool
                    .slice(skew..skew + ROWS * width)?
                    .rows(width, ROWS, width)?,
                width,
            };
            visit(&case)
                .map_err(|error| format!("width {width} at {offset}, skew {skew}: {error}"))?;
        }
    }
    Ok(())
}

impl Case {
    /// Has `copy` move new bytes out of the guarded rows, if it is told so, and then into them.
    fn both_ways(&self, mut copy: impl FnMut(bool) -> Result<()>) -> Outcome {
        let mut rng = Rng::with_seed(self.plain.download()?.into_iter().map(u64::from).sum());
        let [out, back] = [(); 2].map(|()| noise(&mut rng, ROWS * self.width));
        (self.rows.iter().zip(out.chunks(self.width)))
            .try_for_each(|(row, bytes)| row.upload(bytes))?;
        copy(true)?;
        assert!(self.plain.download()? == out, "width {}", self.width);
        self.plain.upload(&back)?;
        copy(false)?;
        let rows = self
            .rows
            .iter()
            .map(Buffer::download)
            .collect::<Result<Vec<_>>>()?;
        assert!(rows.concat() == back, "width {}", self.width);
        Ok(())
    }

    /// One entry for all rows, or one for each.
    fn entries(&self, outwards: bool, whole: bool) -> Result<Vec<Entry>> {
        let copy = |guarded: &Buffer<u8>, plain: Buffer<u8>| match outwards {
            true => Entry::copy(plain, guarded),
            false => Entry::copy(guarded, plain),
        };
        let each = |(at, row)| Ok(copy(row, self.plain.view(at..at + 1, ..)?));
        match whole {
            true => Ok(vec![copy(&self.guarded, self.plain.clone())]),
            false => self.rows.iter().enumerate().map(each).collect(),
        }
    }
}

fn batches_keep_to_their_rows(device: &Device) -> Outcome {
    let spare = device.alloc::<u8>(64 * 17_000)?;
    let uneven = |at: usize| {
        Ok(Entry::zero(
            spare.slice(64 * at + at % 2 * 16..)?.slice(..16)?,
        ))
    };
    let others = (0..17_000).map(uneven).collect::<Result<Vec<_>>>()?;
    each_case(device, |case| {
        // Their number picks the kernel: by argument, by large argument, by table, by packed table.
        for count in [0, 2, 300, 1100, 17_000]
            .into_iter()
            .take(if quick() { 3 } else { 5 })
        {
            for (whole, as_graph) in [(true, false), (true, true), (false, false), (false, true)] {
                case.both_ways(|outwards| {
                    let mut batch = device.batch(
                        case.entries(outwards, whole)?
                            .iter()
                            .chain(&others[..count]),
                    )?;
                    if as_graph {
                        batch.replay()
                    } else {
                        batch.run()
                    }
                })?;
            }
        }
        // Dependent entries run in one block, or in one kernel once a replayed batch has changed.
        let mut changed = device.batch(&others[..3])?;
        changed.replay()?;
        case.both_ways(|outwards| {
            let ours = case.entries(outwards, true)?;
            device.batch(ours.iter().cycle().take(3))?.run()
        })?;
        case.both_ways(|outwards| {
            let ours = case.entries(outwards, true)?;
            changed.update(
                ours.iter()
                    .chain(&others[..3])
                    .chain(&ours)
                    .chain(&others[..3]),
            )?;
            changed.replay()
        })?;
        device
            .batch([
                Entry::fill(&case.guarded, 7),
                others[0].clone(),
                others[1].clone(),
            ])?
            .run()?;
        Ok(case.rows.iter().try_for_each(|row| {
            row.download()
                .map(|it| assert!(it.iter().all(|&byte| byte == 7)))
        })?)
    })
}

fn tables_and_block_copies_keep_to_their_rows(device: &Device) -> Outcome {
    let count = device.upload(&[1])?;
    each_case(device, |case| {
        let span = (ROWS - 1) * PITCH + case.width;
        // SAFETY: as in `each_case`.
        let all =
            unsafe { device.wrap::<u8>(case.guarded.address(), span, Access::ReadWrite, ()) }?;
        case.both_ways(|outwards| {
            let mut sides = [
                (case.guarded.address(), PITCH),
                (case.plain.address(), case.width),
            ];
            sides.rotate_left(outwards.into());
            let ([(dst, dst_pitch), (src, src_pitch)], width, height) = (sides, case.width, ROWS);
            let entries = device.upload(&[CopyParams {
                dst,
                dst_pitch,
                src,
                src_pitch,
                width,
                height,
            }])?;
            device
                .table(&entries, &count)
                .write(&all)
                .write(&case.plain)
                .build()?
                .run()
        })?;
        let first = case.rows[0].download()?;
        device
            .block_copy([&case.guarded])?
            .run(&[[0, 4], [4, ROWS as i64 - 1]])?;
        assert_eq!(case.rows[ROWS - 1].download()?, first);
        let reversed = Vec::from_iter((0..ROWS as i64).rev());
        let same = Vec::from_iter((0..ROWS as i64).map(|it| [it; 2]));
        case.both_ways(|outwards| {
            let mut sides = [&case.guarded, &case.plain];
            sides.rotate_left(outwards.into());
            let mut copy = device.block_copy_between([sides[0]], [sides[1]])?;
            copy.run(&same)?;
            copy.gather(&reversed)?;
            device.block_copy([sides[0]])?.gather(&reversed)
        })?;
        Ok(())
    })
}
