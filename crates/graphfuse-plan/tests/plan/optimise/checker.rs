//! Broken passes, which the checker must catch.
//!
//! A pass is broken here by showing it a plan that lacks what it should have heeded. Its result for
//! that plan is what a pass with that blind spot would give for the real one.

use std::collections::BTreeSet;
use std::sync::Arc;

use fastrand::Rng;
use graphfuse_plan::check::{Fault, check};
use graphfuse_plan::graph::{EdgeData, Kind};
use graphfuse_plan::optimise::{Fate, Optimised, Options, Origin, Passes, Reason, propose};
use graphfuse_plan::{NodeId, Plan};

use super::generate::{random_plan, random_update};
use super::interpret::agree;
use super::random::random_options;
use super::{edited, optimised, options, page, reason};
use crate::graphs::{barrier, bytes, chain, copy, edges, fill, kernel, tile};

/// The passes' result for `seen`, with the real nodes wherever they kept one.
pub fn deceived(real: &Plan, seen: &Plan, options: &Options) -> Optimised {
    let mut new = propose(seen, options).unwrap();
    for (node, origin) in new.plan.nodes.iter_mut().zip(&new.map.origins) {
        if let (Origin::Kept(id), []) = (origin, node.kind.bodies()) {
            *node = real[*id].clone();
        }
    }
    new
}

fn assert_refused(real: &Plan, new: Optimised, fault: Fault) {
    let new = new.confirm(real);
    assert_eq!(
        new.objection.as_ref().map(|it| it.fault),
        Some(fault),
        "{real:?}"
    );
    assert_eq!(
        (&new.plan, new.changed(), new.estimate.saved_us()),
        (real, false, 0.0)
    );
    assert_eq!(reason(&new, 0), Some(Reason::Objection));
}

#[test]
fn passes_with_a_blind_spot_are_caught() {
    let idle = || kernel(&[], &[]);
    let (a, b, one) = (page(0), page(1), bytes(4095, 1));
    // Three nodes, the middle one as the passes see it, and what the checker must find.
    let cases = [
        (
            [fill(b, 1), kernel(&[b, one], &[]), fill(a, 2)],
            kernel(&[b], &[]),
            Fault::Race,
        ),
        (
            [fill(b, 1), kernel(&[b], &[one]), copy(page(2), a)],
            kernel(&[b], &[]),
            Fault::Race,
        ),
        ([fill(b, 1), barrier(), fill(a, 2)], idle(), Fault::Moved),
        (
            [fill(b, 1), Kind::EventRecord, fill(a, 2)],
            Kind::Empty,
            Fault::Moved,
        ),
        (
            [
                fill(b, 1),
                edited(idle(), |it| it.attributes.priority = 1),
                fill(a, 2),
            ],
            idle(),
            Fault::Moved,
        ),
        (
            [fill(b, 1), idle(), fill(a, 2)],
            Kind::Empty,
            Fault::Changed,
        ),
        (
            [fill(a, 1), kernel(&[one], &[]), fill(a, 2)],
            idle(),
            Fault::LiveWrite,
        ),
        (
            [fill(a, 1), kernel(&[], &[one]), copy(b, a)],
            idle(),
            Fault::NotFilled,
        ),
        (
            [fill(bytes(0, 8), 1), fill(bytes(8, 8), 2), fill(b, 2)],
            fill(bytes(8, 8), 1),
            Fault::Entry,
        ),
        (
            [fill(bytes(0, 8), 1), fill(bytes(9, 7), 1), fill(b, 2)],
            fill(bytes(8, 8), 1),
            Fault::Entry,
        ),
        (
            [
                copy(bytes(0, 8), bytes(64, 8)),
                copy(bytes(8, 8), bytes(80, 8)),
                fill(b, 2),
            ],
            copy(bytes(8, 8), bytes(72, 8)),
            Fault::Entry,
        ),
    ];
    for (kinds, disguise, fault) in cases {
        let real = chain(kinds);
        let mut seen = real.clone();
        seen.nodes[1].kind = disguise;
        assert_refused(&real, deceived(&real, &seen, &options(Passes::ALL)), fault);
    }
}

#[test]
fn spreading_kernels_that_conflict_is_caught_to_the_byte() {
    // Columns of a million rows, and one that shares a single byte with its neighbour.
    let column = |at: u64| kernel(&[], &[tile(at * 8, 8, 1 << 20, 4096)]);
    let seen = chain((0..64).map(column));
    assert_eq!(optimised(&seen).map.counts().spread, 64);
    let mut real = seen.clone();
    real.nodes[5].kind = kernel(&[bytes(777_777 * 4096 + 6 * 8, 1)], &[]);
    assert_refused(
        &real,
        deceived(&real, &seen, &options(Passes::ALL)),
        Fault::Race,
    );
}

#[test]
fn wrong_edges_are_caught() {
    let mut real = chain([
        barrier(),
        barrier(),
        fill(page(0), 0),
        fill(page(1), 0),
        barrier(),
    ]);
    real.edges[0].data = EdgeData {
        from_port: 1,
        to_port: 0,
        kind: 1,
    };
    real.add(Kind::EventWait);
    let good = optimised(&real);
    assert_eq!(good.plan.nodes.len(), 5);
    type Edit = fn(&mut Plan);
    let cases: [(Edit, Fault); 6] = [
        (|plan| _ = plan.edges.pop(), Fault::LostOrder),
        (
            |plan| plan.edges[0].data = EdgeData::default(),
            Fault::EdgeData,
        ),
        (|plan| plan.edges[1].data.kind = 1, Fault::EdgeData),
        (|plan| plan.edges.extend(edges([(4, 2)])), Fault::NewOrder),
        (|plan| plan.edges.extend(edges([(3, 0)])), Fault::Cycle),
        (|plan| plan.nodes[3].enabled = false, Fault::Changed),
    ];
    for (edit, fault) in cases {
        let mut new = good.clone();
        edit(&mut new.plan);
        assert_refused(&real, new, fault);
    }
}

#[test]
fn an_objection_names_its_place() {
    let real = chain([
        barrier(),
        Kind::Child(Box::new(chain([fill(page(0), 0), fill(page(1), 0)]))),
    ]);
    let mut seen = real.clone();
    seen.nodes[1].kind.bodies_mut()[0].nodes[1].kind = fill(page(1), 1);
    let new = deceived(&real, &seen, &options(Passes::ALL)).confirm(&real);
    let text = new.objection.unwrap().to_string();
    assert!(
        text.contains("wrong batch entry, at node 1, in body 0 of node 1\nhelp:"),
        "{text}"
    );
}

#[test]
fn a_plan_too_tangled_to_check_runs_as_given() {
    let comb = |start, pitch| fill(tile(start, 1, 1 << 40, pitch), 0);
    let small = (0..9).map(|at| fill(page(at), 0));
    let real = chain(
        [comb(1 << 20, 4), comb((1 << 20) + 1, 6)]
            .into_iter()
            .chain(small),
    );
    assert_refused(
        &real,
        propose(&real, &options(Passes::ALL)).unwrap(),
        Fault::TooTangled,
    );
}

/// Damages a result at random: its edges, its entries or its map.
fn damage(new: &mut Optimised, rng: &mut Rng) -> Option<()> {
    let (plan, map) = (&mut new.plan, &mut new.map);
    let id = rng.choice(plan.ids())?;
    match rng.u8(..7) {
        0 => _ = plan.edges.swap_remove(rng.choice(0..plan.edges.len())?),
        1 => rng.choice(&mut plan.edges)?.from = id,
        2 => {
            let Kind::Batch(batch) = &mut plan[id].kind else {
                return None;
            };
            let [a, b] = [rng.choice(0..batch.ops.len())? as u32, 0];
            Arc::make_mut(&mut batch.ops).swap(a as usize, 0);
            for fate in &mut map.fates {
                match fate {
                    Fate::Fused { node, entry, .. } if *node == id && [a, b].contains(entry) => {
                        *entry ^= a ^ b
                    }
                    _ => {}
                }
            }
        }
        3 => {
            let Kind::Batch(batch) = &mut plan[id].kind else {
                return None;
            };
            let last = batch.ops.len().checked_sub(1)?;
            batch.ops = batch.ops[..last].into();
            for fate in &mut map.fates {
                if matches!(*fate, Fate::Fused { node, entry, .. } if (node, entry) == (id, last as u32))
                {
                    *fate = Fate::Overwritten;
                }
            }
        }
        4 => rng.shuffle(&mut rng.clone().choice(&mut map.segments)?.members),
        5 => {
            *rng.choice(&mut map.fates)? = Fate::Kept {
                node: NodeId(rng.u32(..60)),
                reason: Reason::Off,
            }
        }
        _ => {
            *rng.choice(
                rng.clone()
                    .choice(&mut map.segments)?
                    .branches
                    .iter_mut()
                    .flatten()
                    .collect::<Vec<_>>(),
            )? = id
        }
    }
    Some(())
}

#[test]
fn whatever_the_checker_accepts_gives_the_same_bytes() {
    let (mut faults, mut accepted) = (BTreeSet::new(), 0);
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let (real, options) = (random_plan(rng), random_options(rng));
        let mut seen = real.clone();
        if let Some((path, node)) = random_update(&real, rng) {
            *seen.get_mut(&path).unwrap() = node;
        }
        let good = propose(&real, &options).unwrap();
        let damaged = (0..4).filter_map(|_| {
            let mut new = good.clone();
            damage(&mut new, rng).map(|()| new)
        });
        for new in damaged
            .chain([deceived(&real, &seen, &options)])
            .collect::<Vec<_>>()
        {
            match check(&real, &new.plan, &new.map) {
                Err(objection) => _ = faults.insert(objection.fault),
                Ok(()) if new.plan == good.plan => {}
                Ok(()) => {
                    accepted += 1;
                    assert!((0..3).all(|_| agree(&real, &new.plan, rng)), "seed {seed}");
                }
            }
        }
    }
    assert!(accepted > 100 && faults.len() >= 9, "{accepted} {faults:?}");
}
