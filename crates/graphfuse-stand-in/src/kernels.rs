//! What the kernels do: graphfuse's own, and those of its tests. Each is one plain loop here.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::time::Duration;

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use graphfuse_plan::{Op, Region, rules};

use crate::call::{Outcome, complain};
use crate::memory::{touch, variable};
use crate::work::Kernel;

const WAVE: usize = 14 * 16;
const PIECE: usize = 32;
const LOGGED: u64 = 64;

fn read(address: u64, bytes: usize) -> Outcome<Vec<u8>> {
    if bytes == 0 {
        return Ok(Vec::new());
    }
    // SAFETY: the bytes are live. Another stream may write them meanwhile, as on a GPU.
    Ok(unsafe { std::slice::from_raw_parts(touch(address, bytes)?, bytes) }.to_vec())
}

fn write(address: u64, bytes: &[u8]) -> Outcome {
    // SAFETY: as many bytes are live there, and they are not the slice's.
    unsafe { touch(address, bytes.len())?.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    Ok(())
}

pub(crate) fn load<T: Pod>(address: u64) -> Outcome<T> {
    Ok(pod_read_unaligned(&read(address, size_of::<T>())?))
}

fn store<T: Pod>(address: u64, value: T) -> Outcome {
    write(address, bytes_of(&value))
}

fn change<T: Pod>(address: u64, count: u64, mut new: impl FnMut(usize, T) -> T) -> Outcome {
    let old = read(address, count as usize * size_of::<T>())?;
    let all = Vec::from_iter(
        (old.chunks(size_of::<T>()).enumerate()).map(|(at, it)| new(at, pod_read_unaligned(it))),
    );
    if all.is_empty() {
        Ok(())
    } else {
        write(address, bytemuck::cast_slice(&all))
    }
}

/// Each row starts with the first byte of `value`.
pub(crate) fn fill(dst: u64, pitch: usize, [row, rows]: [usize; 2], value: &[u8]) -> Outcome {
    let bytes = value.repeat(row.div_ceil(value.len()));
    (0..rows).try_for_each(|y| write(dst + (y * pitch) as u64, &bytes[..row]))
}

fn at<T: Pod>(bytes: &[u8], offset: usize) -> T {
    pod_read_unaligned(&bytes[offset..][..size_of::<T>()])
}

pub(crate) fn run(kernel: &Kernel, conditions: &mut HashMap<u64, u32>) -> Outcome {
    let (name, args) = (
        kernel.function.name.to_str().unwrap_or_default(),
        &kernel.arguments,
    );
    if let Some(source) = &kernel.function.source {
        return crate::nvrtc::run(kernel, source);
    }
    let Some(own) = name.strip_prefix("graphfuse_") else {
        return of_the_tests(name, kernel);
    };
    let args = &args[0][..];
    let in_table = |index| read(at::<u64>(args, 0) + (index * PIECE) as u64, PIECE);
    match own {
        "lines" | "tiles" | "ragged" | "serial" => wave(&args[16..], in_table),
        _ if own.starts_with("few_") || own.starts_with("wide_") => wave(args, |index| {
            Ok(args[WAVE + index * PIECE..][..PIECE].to_vec())
        }),
        "packed_1" | "packed_2" | "packed_4" => {
            let bytes = 4 * own[7..].parse::<usize>().unwrap_or_default();
            wave(&args[112..], |index| {
                Ok(unpack(
                    args,
                    read(at::<u64>(args, 0) + (index * bytes) as u64, bytes)?,
                ))
            })
        }
        "steps" => (0..at::<u64>(args, 24)).try_for_each(|step| {
            wave(
                &read(at::<u64>(args, 8) + step * (WAVE as u64 + 16), WAVE)?,
                in_table,
            )
        }),
        "survey" | "survey_many" | "blocks_claim" | "blocks_mark" => Ok(()),
        "sweep" => sweep(args),
        "blocks" | "blocks_surveyed" => blocks(args, 2),
        "blocks_map" | "blocks_reorder" => blocks(args, 1),
        "digest" => (0..u64::from(kernel.params.0.grid_dim_x)).try_for_each(|block| {
            let piece = at::<u64>(args, 0) + 24 * block;
            let ([start, bytes], mut hasher) = (load::<[u64; 2]>(piece)?, DefaultHasher::new());
            hasher.write(&read(start, bytes as usize)?);
            store(piece + 16, hasher.finish())
        }),
        "stamp" => {
            let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
            store(at(args, 0), now.as_nanos() as u64)
        }
        "condition" => load(at(args, 8)).map(|value| _ = conditions.insert(at(args, 0), value)),
        _ => Err(complain(format_args!("{name} is unknown"))),
    }
}

fn wave(runs: &[u8], piece: impl Fn(usize) -> Outcome<Vec<u8>>) -> Outcome {
    let pieces = (runs[..WAVE].chunks(16)).flat_map(|run| at::<u32>(run, 4)..at(run, 8));
    pieces
        .map(|index| piece(index as usize))
        .try_for_each(|piece| {
            let piece = piece?;
            let ([dst, src], sizes) = (at::<[u64; 2]>(&piece, 0), at::<[u32; 4]>(&piece, 16));
            let [row, rows, dst_pitch, src_pitch] = sizes.map(u64::from);
            (0..rows).try_for_each(|y| {
                let dst = dst + y * dst_pitch;
                match src_pitch {
                    0 => fill(
                        dst,
                        0,
                        [row as usize, 1],
                        &src.rotate_right(8 * (dst % 8) as u32).to_le_bytes(),
                    ),
                    _ => write(dst, &read(src + y * src_pitch, row as usize)?),
                }
            })
        })
}

fn unpack(args: &[u8], mut record: Vec<u8>) -> Vec<u8> {
    record.resize(16, 0);
    let [dst, row, src_pitch, src] = [8, 32, 56, 80].map(|field| {
        let ([least, mask], [position, shift]) = (
            at::<[u64; 2]>(args, field),
            at::<[u32; 2]>(args, field + 16),
        );
        least + ((at::<u128>(&record, 0).unbounded_shr(position) as u64 & mask) << shift)
    });
    [
        bytes_of(&[dst, src]),
        bytes_of(&[row as u32, 1, 0, src_pitch as u32]),
    ]
    .concat()
}

/// Counts one more in a log, and keeps its record if there is room.
fn skip(log: u64, records: u64, record: &[u64]) -> Outcome {
    let count: u64 = load(log)?;
    if count < LOGGED {
        write(
            records + count * size_of_val(record) as u64,
            bytemuck::cast_slice(record),
        )?;
    }
    store(log, count + 1)
}

fn sweep(args: &[u8]) -> Outcome {
    let [entries, count, writable, readable, log] = at::<[u64; 5]>(args, 0);
    let [writable_count, readable_count, capacity, copies] = at::<[u32; 4]>(args, 64);
    let (writable, readable) = (
        read(writable, 16 * writable_count as usize)?,
        read(readable, 16 * readable_count as usize)?,
    );
    let inside = |areas: &[u8], side: Region| {
        (areas.chunks(16)).any(|it| at::<u64>(it, 0) <= side.start() && side.end() <= at(it, 8))
    };
    let (count, bytes) = (load::<u32>(count)?, if copies == 0 { 40 } else { 48 });
    if count > capacity {
        change(log + 8, 1, |_, highest: u32| highest.max(count))?;
    }
    for index in 0..u64::from(count.min(capacity)) {
        let mut entry = read(entries + index * bytes, bytes as usize)?;
        entry.resize(48, 0);
        let words = at::<[u64; 6]>(&entry, 0);
        let is_allowed = |op: &Op| {
            inside(&writable, op.dst()) && op.src().is_none_or(|it| inside(&readable, it))
        };
        match table_entry(words, copies != 0).filter(is_allowed) {
            Some(op) => run_op(&op)?,
            None => skip(log, log + 24, &[&[index], &words[..]].concat())?,
        }
    }
    Ok(())
}

fn table_entry([dst, pitch, third, fourth, fifth, sixth]: [u64; 6], is_copy: bool) -> Option<Op> {
    if is_copy {
        let copy = rules::Copy {
            dst,
            dst_pitch: pitch,
            src: third,
            src_pitch: fourth,
            width: fifth,
            height: sixth,
        };
        return (copy.check(["dst", "src"]).ok()).filter(|op| rules::check_apart(op).is_ok());
    }
    let fill = rules::Fill {
        dst,
        pitch,
        value: third & 0xffff_ffff,
        element_size: third >> 32,
        width: fourth,
        height: fifth,
    };
    fill.check("dst").ok()
}

fn run_op(op: &Op) -> Outcome {
    let (dst, row) = (op.dst(), op.dst().row() as usize);
    let Some(src) = op.src() else {
        let value = op.pattern().unwrap_or_default().to_le_bytes();
        return fill(
            dst.start(),
            dst.pitch() as usize,
            [row, dst.rows() as usize],
            &value,
        );
    };
    (0..dst.rows()).try_for_each(|y| {
        write(
            dst.start() + y * dst.pitch(),
            &read(src.start() + y * src.pitch(), row)?,
        )
    })
}

/// Each item is a pair of indices, or one index for a block.
fn blocks(args: &[u8], per_item: u64) -> Outcome {
    const NONE: u64 = u64::MAX;
    let [strips, log, _, indices] = at::<[u64; 4]>(args, 0);
    let [strip_count, count, blocks, source_blocks, size, apart] =
        at::<[u32; 6]>(args, 32).map(u64::from);
    let index = |place: u64| match (indices, size) {
        (0, _) => Ok(at::<i32>(args, 64 + 4 * place as usize) as u64),
        (_, 1) => load(indices + place).map(|it: u8| {
            if it == 0 {
                NONE
            } else {
                place.min(source_blocks - 1)
            }
        }),
        (_, 4) => load(indices + 4 * place).map(|it: i32| it as u64),
        _ => load(indices + 8 * place),
    };
    let (strips, mut writes) = (read(strips, 40 * strip_count as usize)?, Vec::new());
    for place in 0..count {
        let [src, dst] = match (per_item, index(per_item * place)?) {
            (2, src) => [src, index(2 * place + 1)?],
            (_, src) => [src, if src == NONE { NONE } else { place }],
        };
        if src == dst && (apart == 0 || src == NONE) {
            continue;
        }
        if src >= source_blocks || dst >= blocks {
            skip(log, log + 8, &[place, src, dst])?;
            continue;
        }
        for strip in strips.chunks(40) {
            let ([to, from, to_pitch, from_pitch], [count, size]) =
                (at::<[u64; 4]>(strip, 0), at::<[u32; 2]>(strip, 32));
            writes.push((
                to + dst * to_pitch,
                read(from + src * from_pitch, (count * size) as usize)?,
            ));
        }
        if per_item == 2 {
            writes
                .drain(..)
                .try_for_each(|(to, bytes)| write(to, &bytes))?;
        }
    }
    writes.iter().try_for_each(|(to, bytes)| write(*to, bytes))
}

fn of_the_tests(name: &str, kernel: &Kernel) -> Outcome {
    let number = |bytes: &Vec<u8>| {
        bytes
            .iter()
            .take(8)
            .rev()
            .fold(0, |all, &it| all << 8 | u64::from(it))
    };
    let blocks = kernel.params.0.grid_dim_x;
    match (
        name,
        &Vec::from_iter(kernel.arguments.iter().map(number))[..],
    ) {
        ("bump", &[x, n, k]) => {
            change(x, n, |_, it: u32| it.wrapping_mul(5).wrapping_add(k as u32))
        }
        ("mix", &[x, n, add]) => {
            change(x, n, |_, it: u8| it.wrapping_mul(3).wrapping_add(add as u8))
        }
        ("mix", &[dst, src, n, k]) => {
            let src = read(src, 4 * n as usize)?;
            let added = |index| at::<u32>(&src, 4 * index).wrapping_add(k as u32);
            change(dst, n, |index, it: u32| {
                it.wrapping_mul(3).wrapping_add(added(index))
            })
        }
        ("add_up", &[sum, _, extra]) => {
            let terms = at::<[u64; 20]>(&kernel.arguments[1], 0)
                .into_iter()
                .chain([extra]);
            let terms = terms
                .filter(|&it| it != 0)
                .map(load::<u32>)
                .collect::<Outcome<Vec<_>>>()?;
            store(
                sum,
                terms
                    .iter()
                    .fold(0u32, |sum, it| sum.wrapping_mul(10).wrapping_add(*it)),
            )
        }
        ("count_down", &[x]) => change(x, 1, |_, it: u32| it.saturating_sub(1)),
        ("number_tile", &[tile, pitch, width, height]) => (0..height).try_for_each(|y| {
            change(tile + y * pitch, width, |x, _| {
                (y * width) as u32 + x as u32 + 1
            })
        }),
        ("echo", &[a, b, c, wide, out]) => store(
            out,
            [a, b, c, wide, at::<u32>(&kernel.arguments[3], 20).into()],
        ),
        ("reverse", &[x, n]) => {
            let old = read(x, 4 * n as usize)?;
            change(x, n, |index, _| {
                at::<u32>(&old, 4 * (n as usize - 1 - index))
            })
        }
        ("meet", &[arrived]) => change(arrived, 1, |_, it: u32| {
            it + blocks * kernel.params.0.block_dim_x
        }),
        ("pause", &[cycles]) => {
            std::thread::sleep(Duration::from_nanos(cycles / 2));
            Ok(())
        }
        ("cluster_ranks" | "ranks_of_two" | "ranks_of_four", &[out]) => {
            let size = kernel.cluster.max(1);
            change(out, blocks.into(), |block, _| {
                10 * size + block as u32 % size
            })
        }
        ("idle", []) => Ok(()),
        ("sums", &[a, x, k, b, c, y, d]) => {
            store(x, load::<u32>(a)? + load::<u32>(b)? + k as u32)?;
            store(y, load::<u32>(c)? + load::<u32>(d)?)
        }
        ("report", &[out]) => store(out, load::<u32>(variable())?),
        ("write_late", &[x]) => change(x, 1, |_, it: u32| it + 7),
        ("double_after", &[x]) => change(x, 1, |_, it: u32| it * 2),
        _ => Err(complain(format_args!("{name} is unknown"))),
    }
}
