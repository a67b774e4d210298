//! Making accesses of what a framework tells.

use std::collections::BTreeSet;

use fastrand::Rng;
use graphfuse_plan::Region;
use graphfuse_plan::schedule::{Allocator, Change, Strided};

use super::{Program, SLOT, slot};

#[test]
fn a_strided_copy_moves_exactly_its_elements_or_is_no_op() {
    let (mut rng, mut found) = (Rng::with_seed(1), 0);
    for _ in 0..20_000 {
        let shape = Vec::from_iter((0..rng.usize(..4)).map(|_| rng.u64(1..4)));
        let mut side = |start| Strided {
            start,
            strides: shape
                .iter()
                .map(|_| rng.choice([0, 1, 1, 2, 3, 6, 9]).unwrap())
                .collect(),
        };
        let (dst, src) = (side(0), side(1000));
        let mut pairs = vec![[dst.start, src.start]];
        for (axis, &length) in shape.iter().enumerate() {
            let step = |[to, from]: [u64; 2], at| {
                [
                    to + 2 * at * dst.strides[axis],
                    from + 2 * at * src.strides[axis],
                ]
            };
            pairs = pairs
                .iter()
                .flat_map(|&it| (0..length).map(move |at| step(it, at)))
                .collect();
        }
        let elements = |it: Region| {
            (0..it.rows()).flat_map(move |row| {
                (0..it.row() / 2).map(move |at| it.start() + row * it.pitch() + 2 * at)
            })
        };
        if let Some(op) = dst.copy(&src, &shape, 2) {
            let mut moved = Vec::from_iter(
                elements(op.dst())
                    .zip(elements(op.src().unwrap()))
                    .map(<[u64; 2]>::from),
            );
            moved.sort();
            pairs.sort();
            assert_eq!(moved, pairs, "{shape:?} {dst:?} {src:?}");
            found += usize::from(op.dst().rows() > 1);
        }
        if let Some(op) = dst.fill(&shape, 2, 7) {
            assert!(elements(op.dst()).eq(BTreeSet::from_iter(pairs.iter().map(|it| it[0]))));
        }
    }
    assert!(found > 1000);
}

#[test]
fn temporaries_and_workspaces_count_as_written() {
    let mut program = Program::default();
    (0..4).for_each(|at| _ = program.call(0, 1, &[10], &[at]));
    program.call(0, 1, &[], &[23]);
    program.call(0, 1, &[], &[4]);
    let mut operators = Vec::from_iter(
        (0..)
            .zip(program.operators)
            .map(|(at, it)| (it, 2 * at..2 * at + 1)),
    );
    let change = |time, at, allocates| Change {
        time,
        block: slot(at),
        allocates,
    };
    let allocator = Allocator {
        segments: vec![Region::linear(0, 20 * SLOT).unwrap()],
        blocks: [0, 1, 2, 3, 4, 10, 11].map(slot).into(),
        // A temporary of the first, a workspace that is cleared after the second, and a block between calls.
        changes: vec![
            change(0, 12, true),
            change(0, 12, false),
            change(3, 13, false),
            change(5, 11, true),
        ],
    };
    let words = |it: &graphfuse_plan::schedule::Operator| match it.nodes[0] {
        5 => None,
        _ => Some([10, 11, 13, 14, 21].map(|at| at * SLOT + 4).into()),
    };
    let workspaces = allocator.complete(&mut operators, words, |word| Some(slot(word / SLOT)));
    let writes = |at: usize| {
        let accesses = operators[at]
            .0
            .accesses
            .as_ref()
            .map_err(|why| why.to_string());
        accesses.map(|it| Vec::from_iter(it.writes().iter().map(|it| it.start() / SLOT)))
    };
    assert_eq!(
        [0, 1, 2, 3].map(writes),
        [
            vec![0, 12, 13, 21],
            vec![1, 13, 21],
            vec![2, 21],
            vec![3, 11, 21]
        ]
        .map(Ok)
    );
    assert!(writes(4).unwrap_err().contains("not its allocator's"));
    assert!(writes(5).unwrap_err().contains("arguments"));
    assert_eq!(
        BTreeSet::from_iter(workspaces.iter().map(|it| it.start() / SLOT)),
        [11, 13, 21].into()
    );
}

#[test]
fn a_hull_holds_every_element_and_leaves_out_the_gaps_between_rows() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..5_000 {
        let shape = Vec::from_iter((0..rng.usize(1..4)).map(|_| rng.u64(1..4)));
        let strides = Vec::from_iter(
            shape
                .iter()
                .map(|_| rng.choice([0, 1, 2, 3, 6, 9, 20]).unwrap()),
        );
        let mut elements = vec![64];
        for (&length, stride) in shape.iter().zip(&strides) {
            elements = Vec::from_iter(
                elements
                    .iter()
                    .flat_map(|it| (0..length).map(move |at| it + 2 * at * stride)),
            );
        }
        if let Some(hull) = (Strided { start: 64, strides }).hull(&shape, 2) {
            let held = BTreeSet::from_iter(crate::graphs::addresses(hull));
            assert!(
                elements
                    .iter()
                    .all(|&it| held.contains(&(it as usize)) && held.contains(&(it as usize + 1)))
            );
        }
    }
    let half_of_each_row = Strided {
        start: 0,
        strides: vec![64, 1],
    };
    assert_eq!(
        half_of_each_row.hull(&[10, 32], 4),
        Region::new(0, 128, 10, 256)
    );
}
