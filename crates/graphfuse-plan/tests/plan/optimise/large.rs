//! Large plans of awkward shapes, which the checker must confirm within its budget.

use fastrand::Rng;
use graphfuse_plan::graph::Kind;
use graphfuse_plan::{NodeId, Plan, order};

use super::{optimised, page};
use crate::graphs::{barrier, chain, copy, edges, fill, kernel, tile, unordered};

fn kinds(count: u32, barriers: u8, rng: &mut Rng) -> Vec<Kind> {
    let kind = |_| {
        let [a, b] = [0, 1].map(|side| page(2 * rng.u64(..u64::from(count)) + side));
        match rng.u8(..100) {
            roll if roll < barriers => barrier(),
            ..60 => fill(a, 0),
            60..75 => copy(b, a),
            75..80 => Kind::Empty,
            _ => kernel(&[b], &[a]),
        }
    };
    (0..count).map(kind).collect()
}

fn shapes(count: u32) -> Vec<(&'static str, Plan)> {
    let rng = &mut Rng::with_seed(0);
    let mut streams = unordered(kinds(count, 10, rng));
    streams.edges = edges((4..count).map(|to| (to - 4, to)));
    streams
        .edges
        .extend(edges((9..count).step_by(37).map(|to| (to - 9, to))));

    let mut tangle = unordered(kinds(count, 20, rng));
    for to in (1..count).flat_map(|to| [to; 3]) {
        tangle.connect(NodeId(rng.u32(to.saturating_sub(200)..to)), NodeId(to));
    }

    let mut skips = chain(kinds(count, 30, rng));
    skips
        .edges
        .extend(edges((1..count).map(|to| (rng.u32(..to), to))));

    // Branches of an event and three fills, all between two nodes.
    let branch = |at: u32| {
        if at.is_multiple_of(4) {
            Kind::EventRecord
        } else {
            fill(page(at.into()), 0)
        }
    };
    let mut fan = unordered((0..count).map(branch).chain([barrier(), barrier()]));
    for at in (0..count).step_by(4) {
        fan.edges.extend(edges([
            (count, at),
            (at, at + 1),
            (at + 1, at + 2),
            (at + 2, at + 3),
            (at + 3, count + 1),
        ]));
    }

    // Hundreds of barriers side by side, and then fills that follow them all.
    let mut joined = unordered((0..count).map(|at| match at < count / 2 {
        true => barrier(),
        false => fill(page(at.into()), 0),
    }));
    joined.edges = edges((0..count - 1).map(|from| (from, (count / 2).max(from + 1))));

    let third = count / 3;
    let mut funnel = unordered((0..count).map(|at| {
        if at / third == 1 {
            Kind::Empty
        } else {
            barrier()
        }
    }));
    funnel.edges = edges((0..2 * third - 1).map(|from| (from, third.max(from + 1))));
    funnel
        .edges
        .extend(edges((2 * third..count).map(|to| (2 * third - 1, to))));

    let patch = |_| {
        fill(
            tile(
                rng.u64(..4000) * 8192 + rng.u64(..8000),
                rng.u64(1..64),
                rng.u64(2..64),
                8192,
            ),
            1,
        )
    };
    let patches = chain((0..count).map(patch));

    let mut inferred = unordered(kinds(count, 1, rng));
    inferred.edges = order::infer(&inferred).unwrap();
    vec![
        ("streams", streams),
        ("tangle", tangle),
        ("skips", skips),
        ("fan", fan),
        ("joined", joined),
        ("funnel", funnel),
        ("patches", patches),
        ("inferred", inferred),
    ]
}

#[test]
fn awkward_shapes_are_rewritten_and_confirmed() {
    for (name, plan) in shapes(2000) {
        assert!(
            optimised(&plan).plan.nodes.len() < plan.nodes.len(),
            "{name}"
        );
    }
}
