//! The time to optimise and check plans of several shapes, from 1,000 nodes to 100,000.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use graphfuse_plan::graph::{Accesses, Kernel, Kind, Transfer};
use graphfuse_plan::optimise::{Options, optimise};
use graphfuse_plan::{NodeId, Op, Plan, Region, order};

/// What the driver takes to instantiate a chain, for each node, on an H100's host.
const DRIVER_US: f64 = 3.0;

fn block(at: u64) -> Region {
    Region::linear((1 << 40) + at * 8192, 4096).unwrap()
}

fn fill(dst: Region) -> Kind {
    Kind::Transfer(Transfer::on_device(Op::fill(dst, 0, 4).unwrap(), 0))
}

fn copy(dst: Region, src: Region) -> Kind {
    Kind::Transfer(Transfer::on_device(Op::copy(dst, src).unwrap(), 0))
}

fn kernel(accesses: Option<(Region, Region)>) -> Kind {
    let accesses = accesses.map(|(read, write)| Accesses::new(vec![read], vec![write]));
    Kind::Kernel(Arc::new(Kernel {
        grid: [1; 3],
        accesses,
        ..Kernel::default()
    }))
}

/// Any block of `count`, the same for the same `at`.
fn scattered(at: u64, count: u64) -> u64 {
    fastrand::Rng::with_seed(at).u64(..count)
}

fn mixed(at: u64, count: u64) -> Kind {
    let [a, b] = [0, 1].map(|side| 2 * scattered(2 * at + side, count / 4));
    match at % 4 {
        0 => fill(block(a)),
        1 => copy(block(a), block(b + 1)),
        2 => copy(block(a + 1), block(b)),
        _ => kernel(Some((block(a), block(b + 1)))),
    }
}

/// A name, whether the order is inferred rather than a chain, and the node at an index of a count.
type Shape = (&'static str, bool, fn(u64, u64) -> Kind);

const SHAPES: [Shape; 11] = [
    ("undeclared kernels", false, |_, _| kernel(None)),
    ("independent copies", false, |at, count| {
        copy(block(at), block(count + scattered(at, count)))
    }),
    ("independent fills, no edges", true, |at, _| fill(block(at))),
    ("tiles of one image", false, |at, _| {
        fill(Region::new(at / 100 * 409_600 + at % 100 * 256, 128, 16, 25_600).unwrap())
    }),
    ("3 copies, 9 undeclared kernels", false, |at, count| {
        if at % 12 < 3 {
            copy(block(at), block(count + at))
        } else {
            kernel(None)
        }
    }),
    ("3 copies, 1 undeclared kernel", false, |at, count| {
        if at % 4 < 3 {
            copy(block(at), block(count + at))
        } else {
            kernel(None)
        }
    }),
    ("fill, declared kernel", false, |at, count| {
        if at % 2 == 0 {
            fill(block(at))
        } else {
            kernel(Some((block(at - 1), block(count))))
        }
    }),
    ("independent declared kernels", false, |at, count| {
        kernel(Some((block(count), block(at))))
    }),
    ("many writers, many readers", false, |at, count| {
        match at < count / 2 {
            true => fill(block(at)),
            false => kernel(Some((
                Region::linear(block(0).start(), count * 4096).unwrap(),
                block(at),
            ))),
        }
    }),
    ("random conflicts, a chain", false, mixed),
    ("random conflicts, inferred", true, mixed),
];

fn build((_, inferred, node): Shape, count: u32) -> Plan {
    let mut plan = Plan::default();
    for at in 0..count {
        let id = plan.add(node(at.into(), count.into()));
        if at > 0 && !inferred {
            plan.connect(NodeId(at - 1), id);
        }
    }
    if inferred {
        plan.edges = order::infer(&plan).unwrap();
    }
    plan
}

fn main() {
    let filter = std::env::args()
        .skip(1)
        .find(|word| !word.starts_with('-'))
        .unwrap_or_default();
    let allocations = Vec::from_iter(Region::linear(0, u64::MAX));
    let options = Options {
        allocations,
        ..Options::default()
    };
    println!("| µs a node | 1,000 | 10,000 | 100,000 | 10,000 ÷ driver | 10,000 become |");
    println!("|---|---|---|---|---|---|");
    for shape in SHAPES.into_iter().filter(|shape| shape.0.contains(&filter)) {
        let [small, medium, large] = [1_000, 10_000, 100_000].map(|count| {
            let plan = build(shape, count);
            let runs = (0..(500_000 / count).min(100)).map(|_| {
                let start = Instant::now();
                let new = optimise(black_box(&plan), &options).unwrap();
                let time = start.elapsed();
                assert_eq!(new.objection, None, "{}", shape.0);
                (time, new.plan.nodes.len())
            });
            let (best, nodes) = runs.min().unwrap();
            (best.as_secs_f64() * 1e6 / f64::from(count), nodes)
        });
        println!(
            "| {} | {:.2} | {:.2} | {:.2} | {:.2} | {} |",
            shape.0,
            small.0,
            medium.0,
            large.0,
            medium.0 / DRIVER_US,
            medium.1
        );
    }
}
