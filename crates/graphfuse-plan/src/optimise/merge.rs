//! Making one entry of a batch's neighbouring ranges.

use crate::op::largest_value;
use crate::{Op, Region, Source, Waves};

/// The list with neighbours merged, and each of the old entries' index in it.
///
/// Only entries of one wave merge: they share no byte, and nothing needs to run between them.
pub(super) fn merge(ops: &[Op], waves: &Waves, allocations: &[Region]) -> (Vec<Op>, Vec<u32>) {
    let (mut merged, mut entry_of) = (Vec::with_capacity(ops.len()), vec![0; ops.len()]);
    let mut sorted = Vec::new();
    for wave in waves.iter() {
        wave.clone_into(&mut sorted);
        sorted.sort_unstable_by_key(|&at| ops[at as usize].dst().start());
        let first = merged.len();
        for &at in &sorted {
            entry_of[at as usize] = append(&mut merged, first, ops[at as usize], allocations);
        }
        // Tiles side by side have become strips. Now stack those that lie one below the other.
        if merged[first..].iter().any(|op| op.dst().rows() > 1) {
            let mut strips: Vec<_> = merged.drain(first..).zip(0..).collect();
            strips.sort_unstable_by_key(|(op, _)| {
                let dst = op.dst();
                (dst.pitch(), dst.start() % dst.pitch(), dst.start())
            });
            let mut moved = vec![0; strips.len()];
            for (op, strip) in strips {
                moved[strip] = append(&mut merged, first, op, allocations);
            }
            for &at in &sorted {
                entry_of[at as usize] = moved[entry_of[at as usize] as usize - first];
            }
        }
    }
    (merged, entry_of)
}

/// Adds `op` to the list, as part of the last entry if that is at `first` or later and can take it.
fn append(list: &mut Vec<Op>, first: usize, op: Op, allocations: &[Region]) -> u32 {
    match list[first..]
        .last_mut()
        .and_then(|last| Some((join(last, &op, allocations)?, last)))
    {
        Some((both, last)) => *last = both,
        None => list.push(op),
    }
    list.len() as u32 - 1
}

fn join(a: &Op, b: &Op, allocations: &[Region]) -> Option<Op> {
    let allocated = |region: &Region| {
        let before = allocations.partition_point(|it| it.start() <= region.start());
        allocations[..before]
            .last()
            .is_some_and(|it| it.covers(region))
    };
    [beside, below].into_iter().find_map(|join| {
        let join = |a, b| join(a, b).filter(allocated);
        let dst = join(a.dst(), b.dst())?;
        match (a.source(), b.source()) {
            (Source::Memory(a), Source::Memory(b)) => Op::copy(dst, join(a, b)?),
            (
                Source::Value {
                    element_size: ours,
                    value,
                },
                Source::Value {
                    element_size: theirs,
                    ..
                },
            ) if a.pattern() == b.pattern() => {
                let size = ours.min(theirs);
                Op::fill(dst, value & largest_value(size.into()), size)
            }
            _ => None,
        }
    })
}

fn beside(a: Region, b: Region) -> Option<Region> {
    let alike = a.rows() == b.rows() && (a.rows() == 1 || a.pitch() == b.pitch());
    (alike && a.start() + a.row() == b.start()).then_some(())?;
    Region::new(a.start(), a.row() + b.row(), a.rows(), a.pitch())
}

fn below(a: Region, b: Region) -> Option<Region> {
    let alike = a.row() == b.row() && a.pitch() == b.pitch();
    let next = (a.end() - a.row()).checked_add(a.pitch())?;
    (alike && next == b.start()).then_some(())?;
    Region::new(a.start(), a.row(), a.rows() + b.rows(), a.pitch())
}
