//! Random fills and copies, and what they mean: one byte at a time, in order.

use fastrand::Rng;
use graphfuse::{CUDA_MEMSET_NODE_PARAMS, CopyParams, Entry};

/// Its addresses are offsets into an arena.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    Fill(CUDA_MEMSET_NODE_PARAMS),
    Copy(CopyParams),
}

pub fn fill(dst: u64, value: u32, element_size: u32, width: usize) -> CUDA_MEMSET_NODE_PARAMS {
    CUDA_MEMSET_NODE_PARAMS {
        dst,
        pitch: 0,
        value,
        element_size,
        width,
        height: 1,
    }
}

pub fn copy(dst: u64, src: u64, width: usize) -> CopyParams {
    CopyParams {
        dst,
        dst_pitch: 0,
        src,
        src_pitch: 0,
        width,
        height: 1,
    }
}

pub fn noise(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

/// As likely to be small as large.
pub fn size(rng: &mut Rng, most: usize) -> usize {
    let bits = rng.u32(0..=most.ilog2() + 1);
    rng.usize(1..=most.min(1 << bits))
}

/// A start and a pitch for the rows, both multiples of `grain`, if they fit.
fn place(
    rng: &mut Rng,
    arena: usize,
    row: usize,
    rows: usize,
    grain: usize,
) -> Option<(u64, usize)> {
    let pitch = row + (size(rng, 2 * row + 64) - 1) / grain * grain;
    let room = arena.checked_sub((rows - 1) * pitch + row)?;
    let start = match rng.u8(..10) {
        0 => 0,
        1 => room,
        _ => rng.usize(..=room),
    };
    Some(((start / grain * grain) as u64, pitch))
}

impl Work {
    pub fn random(rng: &mut Rng, arena: usize, most: usize, is_copy: bool) -> Self {
        loop {
            let element = if is_copy { 1 } else { 1 << rng.u8(..3) };
            let grain = if rng.u8(..3) == 0 { 16 } else { element };
            let height = if rng.bool() { 1 } else { size(rng, most) };
            let row = size(rng, most / height).next_multiple_of(grain);
            let Some((dst, pitch)) = place(rng, arena, row, height, grain) else {
                continue;
            };
            if !is_copy {
                let value = rng.u32(..) >> (32 - 8 * element);
                return Self::Fill(CUDA_MEMSET_NODE_PARAMS {
                    pitch,
                    height,
                    ..fill(dst, value, element as u32, row / element)
                });
            }
            let Some((src, src_pitch)) = place(rng, arena, row, height, grain) else {
                continue;
            };
            let copy = CopyParams {
                dst,
                dst_pitch: pitch,
                src,
                src_pitch,
                width: row,
                height,
            };
            if !overlaps_itself(&copy) {
                return Self::Copy(copy);
            }
        }
    }

    /// From a few large entries that mostly conflict to many small ones that mostly do not.
    pub fn list(rng: &mut Rng, arena: usize) -> Vec<Self> {
        let (count, copies) = (size(rng, 200), rng.u8(..3));
        let most = size(rng, arena.min(4 * arena / count));
        (0..count)
            .map(|_| {
                let is_copy = rng.u8(..2) < copies;
                Self::random(rng, arena, most, is_copy)
            })
            .collect()
    }

    pub fn apply(&self, arena: &mut [u8]) {
        match *self {
            Self::Fill(fill) => {
                let (value, size) = (fill.value.to_le_bytes(), fill.element_size as usize);
                for y in 0..fill.height {
                    for x in 0..fill.width * size {
                        arena[fill.dst as usize + y * fill.pitch + x] = value[x % size];
                    }
                }
            }
            Self::Copy(copy) => {
                for y in 0..copy.height {
                    for x in 0..copy.width {
                        arena[copy.dst as usize + y * copy.dst_pitch + x] =
                            arena[copy.src as usize + y * copy.src_pitch + x];
                    }
                }
            }
        }
    }

    pub fn at(self, base: u64) -> Self {
        match self {
            Self::Fill(fill) => Self::Fill(CUDA_MEMSET_NODE_PARAMS {
                dst: base.wrapping_add(fill.dst),
                ..fill
            }),
            Self::Copy(copy) => Self::Copy(CopyParams {
                dst: base.wrapping_add(copy.dst),
                src: base.wrapping_add(copy.src),
                ..copy
            }),
        }
    }
}

impl From<Work> for Entry {
    fn from(work: Work) -> Self {
        match work {
            Work::Fill(fill) => fill.into(),
            Work::Copy(copy) => copy.into(),
        }
    }
}

pub fn overlaps_itself(copy: &CopyParams) -> bool {
    let (mut written, mut read) = (0, 0);
    while written < copy.height && read < copy.height {
        let (a, b) = (
            copy.dst as usize + written * copy.dst_pitch,
            copy.src as usize + read * copy.src_pitch,
        );
        if a.abs_diff(b) < copy.width {
            return true;
        }
        *if a < b { &mut written } else { &mut read } += 1;
    }
    false
}

#[track_caller]
pub fn assert_same(got: &[u8], expected: &[u8], case: impl std::fmt::Debug) {
    if got != expected {
        let at = got
            .iter()
            .zip(expected)
            .position(|(a, b)| a != b)
            .expect("equal lengths");
        panic!("byte {at} is {}, not {}: {case:?}", got[at], expected[at]);
    }
}
