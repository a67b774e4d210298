//! Fills and copies keep their order where a node with undeclared accesses can run beside them.

use fastrand::Rng;
use graphfuse_plan::check::{Fault, check};
use graphfuse_plan::graph::{EdgeData, Kind};
use graphfuse_plan::optimise::{Passes, Reason};
use graphfuse_plan::{NodeId, Plan};

use super::checker::deceived;
use super::{optimised, options, page, reason};
use crate::graphs::{barrier, chain, closure, copy, edges, fill, kernel, unordered};

/// Two copies of data, and then a flag.
fn producer() -> Plan {
    chain([
        copy(page(0), page(4)),
        copy(page(1), page(5)),
        fill(page(2), 1),
    ])
}

fn beside(mut plan: Plan, other: Kind) -> Plan {
    plan.add(other);
    plan
}

fn child(plan: Plan) -> Kind {
    Kind::Child(plan.into())
}

#[test]
fn a_flag_stays_behind_its_data_beside_whatever_may_wait_for_it() {
    let nested = child(chain([child(chain([barrier()]))]));
    for watcher in [barrier(), Kind::MemOps, Kind::Other("table".into()), nested] {
        let plan = beside(producer(), watcher.clone());
        let new = optimised(&plan);
        assert_eq!((reason(&new, 2), &new.plan), (Some(Reason::Watched), &plan));

        let plan = unordered([child(chain([child(producer())])), watcher]);
        assert_eq!(optimised(&plan).plan, plan);
    }
    for blind in [Kind::EventWait, Kind::Host(None), kernel(&[], &[])] {
        assert_eq!(optimised(&beside(producer(), blind)).map.counts().fused, 3);
    }
}

#[test]
fn a_write_that_a_watcher_may_see_is_not_dropped() {
    let plan = beside(chain([fill(page(0), 1), fill(page(0), 0)]), barrier());
    assert_eq!(optimised(&plan).plan, plan);
}

#[test]
fn fills_with_no_order_among_them_fuse_beside_a_watcher() {
    let plan = beside(unordered((0..8).map(|at| fill(page(at), 1))), barrier());
    assert_eq!(optimised(&plan).map.counts().fused, 8);
}

#[test]
fn a_kernel_that_need_only_have_begun_still_watches() {
    for (from_port, kind, fused) in [(0, 0, 3), (1, 1, 3), (2, 0, 0)] {
        let mut plan = beside(beside(producer(), barrier()), barrier());
        plan.edges.extend(edges([(4, 0), (3, 4)]));
        let to_port = 0;
        plan.edges[3].data = EdgeData {
            from_port,
            to_port,
            kind,
        };
        assert_eq!(optimised(&plan).map.counts().fused, fused);
    }
}

#[test]
fn the_checker_objects_to_a_pass_that_overlooks_a_watcher() {
    for watched in [producer(), chain([child(producer())])] {
        let real = beside(watched.clone(), barrier());
        let new = deceived(
            &real,
            &beside(watched, Kind::EventWait),
            &options(Passes::ALL),
        );
        assert_eq!(
            check(&real, &new.plan, &new.map).unwrap_err().fault,
            Fault::Seen
        );
    }
}

/// Runs of three fills among barriers and events, against the paths that a closure finds.
#[test]
fn exactly_the_runs_beside_a_watcher_stay() {
    let mut outcomes = [0; 2];
    for seed in 0..3000 {
        let (mut rng, mut plan) = (Rng::with_seed(seed), Plan::default());
        let (mut ends, mut runs, mut watchers) = (Vec::<NodeId>::new(), Vec::new(), Vec::new());
        for _ in 0..rng.u8(2..14) {
            let first = NodeId(plan.nodes.len() as u32);
            let kinds = match rng.u8(..3) {
                0 => {
                    // The events keep the run a segment of its own.
                    runs.push(first.index() + 1);
                    let fills = (0..3).map(|at| fill(page(u64::from(first.0) + at), 0));
                    [
                        vec![Kind::EventWait],
                        fills.collect(),
                        vec![Kind::EventRecord],
                    ]
                    .concat()
                }
                1 => vec![Kind::EventWait],
                _ => {
                    watchers.push(first.index());
                    vec![barrier()]
                }
            };
            let last = kinds.into_iter().map(|kind| plan.add(kind)).last().unwrap();
            plan.edges
                .extend(edges((first.0..last.0).map(|from| (from, from + 1))));
            for &end in ends.iter().filter(|_| rng.u8(..5) < 3) {
                plan.connect(end, first);
            }
            ends.push(last);
        }
        let (new, reach) = (optimised(&plan), closure(plan.nodes.len(), &plan.edges));
        for run in runs {
            let apart = |&it: &usize| (reach[it] >> run | reach[run] >> it) & 1 == 0;
            let expected = watchers.iter().any(apart);
            assert_eq!(
                reason(&new, run) == Some(Reason::Watched),
                expected,
                "seed {seed}"
            );
            outcomes[usize::from(expected)] += 1;
        }
    }
    assert!(outcomes.iter().all(|&count| count > 1000), "{outcomes:?}");
}
