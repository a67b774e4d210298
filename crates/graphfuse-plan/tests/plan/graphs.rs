//! Short ways to write plans, and naive answers about them.

use std::collections::BTreeSet;
use std::sync::Arc;

use fastrand::Rng;
use graphfuse_plan::graph::{Access, Accesses, Edge, Kernel, Kind, Transfer};
use graphfuse_plan::{NodeId, Op, Plan, Region};

pub fn bytes(start: u64, len: u64) -> Region {
    Region::linear(start, len).unwrap()
}

pub fn tile(start: u64, row: u64, rows: u64, pitch: u64) -> Region {
    Region::new(start, row, rows, pitch).unwrap()
}

pub fn transfer(op: Op) -> Kind {
    Kind::Transfer(Transfer::on_device(op, 0))
}

pub fn fill(dst: Region, value: u8) -> Kind {
    transfer(Op::fill(dst, value.into(), 1).unwrap())
}

pub fn copy(dst: Region, src: Region) -> Kind {
    transfer(Op::copy(dst, src).unwrap())
}

pub fn kernel(reads: &[Region], writes: &[Region]) -> Kind {
    let accesses = Accesses::new(reads.to_vec(), writes.to_vec());
    Kind::Kernel(Arc::new(Kernel {
        grid: [1; 3],
        accesses: Some(accesses),
        ..Kernel::default()
    }))
}

/// A kernel whose accesses are not declared.
pub fn barrier() -> Kind {
    Kind::Kernel(Arc::default())
}

pub fn unordered(kinds: impl IntoIterator<Item = Kind>) -> Plan {
    Plan {
        nodes: kinds.into_iter().map(Into::into).collect(),
        edges: Vec::new(),
    }
}

pub fn chain(kinds: impl IntoIterator<Item = Kind>) -> Plan {
    let mut plan = unordered(kinds);
    plan.edges = edges((1..plan.nodes.len() as u32).map(|to| (to - 1, to)));
    plan
}

pub fn edges(pairs: impl IntoIterator<Item = (u32, u32)>) -> Vec<Edge> {
    pairs
        .into_iter()
        .map(|(from, to)| Edge::new(NodeId(from), NodeId(to)))
        .collect()
}

pub fn addresses(region: Region) -> impl Iterator<Item = usize> {
    let starts = (0..region.rows()).map(move |row| region.start() + row * region.pitch());
    starts.flat_map(move |start| start as usize..(start + region.row()) as usize)
}

/// The bytes that both touch and one writes. `None` if either is a barrier.
pub fn contested(a: &Kind, b: &Kind) -> Option<BTreeSet<usize>> {
    let (mut ours, mut theirs) = (Vec::<Access>::new(), Vec::new());
    (a.accesses(&mut ours) && b.accesses(&mut theirs)).then_some(())?;
    let mut shared = BTreeSet::new();
    for a in &ours {
        for b in theirs.iter().filter(|b| a.writes || b.writes) {
            if a.region.start() < b.region.end() && b.region.start() < a.region.end() {
                shared.extend(
                    addresses(a.region).filter(|&at| addresses(b.region).any(|other| other == at)),
                );
            }
        }
    }
    Some(shared)
}

/// For each of up to 128 nodes, a bit for each node that a path leads to.
pub fn closure(count: usize, edges: &[Edge]) -> Vec<u128> {
    let mut reach = vec![0; count];
    for edge in edges {
        reach[edge.from.index()] |= 1 << edge.to.0;
    }
    for via in 0..count {
        for from in 0..count {
            if reach[from] >> via & 1 == 1 {
                reach[from] |= reach[via];
            }
        }
    }
    reach
}

/// The bytes of memory that random regions lie in.
pub const MEMORY: u64 = 256;

/// A region of the given shape, often at a place that other calls pick too.
pub fn placed(rng: &mut Rng, row: u64, rows: u64) -> Region {
    let pitch = [16, 16, 16, 32, 24, 17, row][rng.usize(..7)].max(row);
    let room = MEMORY - (rows - 1) * pitch - row;
    let step = [1, 4, 8, 8, 8, 16][rng.usize(..6)];
    tile(rng.u64(..=room) / step * step, row, rows, pitch)
}

pub fn random_region(rng: &mut Rng) -> Region {
    let (row, rows) = match rng.u8(..10) {
        0 => (rng.u64(1..40), 1),
        1 => (64, 1),
        2 => (rng.u64(1..12), rng.u64(2..6)),
        3 | 4 => (4 << rng.u8(..2), 2),
        _ => (8, 1),
    };
    placed(rng, row, rows)
}

pub fn random_kernel(rng: &mut Rng) -> Kind {
    let [reads, writes] = [3, 2].map(|most| {
        (0..rng.u8(..=most))
            .map(|_| random_region(rng))
            .collect::<Vec<_>>()
    });
    kernel(&reads, &writes)
}
