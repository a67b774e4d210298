//! A block copy on the CPU.
#![allow(unsafe_code)]

use std::ptr::with_exposed_provenance;

use graphfuse_plan::{Op, Region, Waves, room};

use super::layers::Layers;
use super::pairs::{Bounds, Form, List, Log};
use crate::Result;
use crate::memory;

const OPS_AT_ONCE: usize = 1 << 16;
/// A block outside the cache, which holds one of a cycle's for a while.
const SPARE: i32 = -1;

/// # Safety
/// The layers and the list must be the CPU's memory, and locked. The list has passed [`Bounds::check_count`].
pub(super) unsafe fn run(layers: &Layers, list: List, log: &mut Log) -> Result<()> {
    let index = |at: usize| {
        let address = list.address as usize + at * list.index_size;
        // SAFETY: `at` counts the list's indices, which are aligned and, as the caller promises, readable.
        unsafe {
            match list.index_size {
                1 => with_exposed_provenance::<u8>(address).read().into(),
                4 => with_exposed_provenance::<i32>(address).read().into(),
                _ => with_exposed_provenance::<i64>(address).read(),
            }
        }
    };
    let check = |place| {
        let pair = match list.form {
            Form::Pairs => [index(2 * place), index(2 * place + 1)],
            Form::Gather => Bounds::gathering(place, index(place)),
            Form::Mask if index(place) == 0 => return None,
            Form::Mask => Bounds::gathering(
                place,
                place.min(layers.bounds.source_blocks as usize - 1) as i64,
            ),
        };
        layers
            .bounds
            .check(place, pair)
            .inspect_err(|_| log.push(place, pair))
            .ok()?
    };
    let (mut pairs, mut spare) = (
        Vec::from_iter((0..list.count).filter_map(check)),
        Vec::<u8>::new(),
    );
    if list.form == Form::Gather && !layers.bounds.is_apart {
        pairs = in_turn(&pairs, list.count);
    }
    if pairs.iter().any(|it| it[0] == SPARE) {
        let bytes = layers.all.iter().map(|it| it.dst.row() as usize).sum();
        room::reserve(&mut spare, bytes)?;
        spare.resize(bytes, 0);
    }
    let (first_spare, mut progress) = (
        spare.as_mut_ptr().expose_provenance() as u64,
        memory::Progress::default(),
    );
    for pairs in pairs.chunks(OPS_AT_ONCE.div_ceil(layers.all.len())) {
        let ops = Vec::from_iter(
            pairs
                .iter()
                .flat_map(|&pair| ops(layers, pair, first_spare)),
        );
        // SAFETY: a checked pair names two blocks of each layer, which are apart and locked. If it names
        // the spare block, that has been allocated.
        unsafe { memory::run(&ops, &Waves::try_new(&ops)?, &mut progress) }?;
    }
    Ok(())
}

/// The copies, one for each layer, that a pair stands for.
fn ops(layers: &Layers, [src, dst]: [i32; 2], mut spare: u64) -> impl Iterator<Item = Op> {
    layers.all.iter().filter_map(move |layer| {
        let own_spare = spare;
        spare += layer.dst.row();
        let block = |at, side: Region, pitch| {
            Region::linear(
                if at == SPARE {
                    own_spare
                } else {
                    side.start() + at as u64 * pitch
                },
                side.row(),
            )
        };
        Op::copy(
            block(dst, layer.dst, layer.dst.pitch())?,
            block(src, layer.src, layer.src_pitch())?,
        )
    })
}

/// Pairs with different destinations, in an order in which each still finds its source's old contents.
fn in_turn(pairs: &[[i32; 2]], blocks: usize) -> Vec<[i32; 2]> {
    let (mut sources, mut readers) = (vec![None; blocks], vec![0; blocks]);
    for &[src, dst] in pairs {
        sources[dst as usize] = Some(src);
        readers[src as usize] += 1;
    }
    let mut ordered = Vec::with_capacity(pairs.len());
    for &[_, mut dst] in pairs {
        while readers[dst as usize] == 0
            && let Some(src) = sources[dst as usize].take()
        {
            ordered.push([src, dst]);
            readers[src as usize] -= 1;
            dst = src;
        }
    }
    // What is left is cycles.
    for &[_, first] in pairs {
        ordered.extend(sources[first as usize].map(|_| [first, SPARE]));
        let mut dst = first;
        while let Some(src) = sources[dst as usize].take() {
            ordered.push([if src == first { SPARE } else { src }, dst]);
            dst = src;
        }
    }
    ordered
}
