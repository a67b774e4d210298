//! The cost model against times recorded on an H100 and an H200, and the optimiser on real captures.

use graphfuse_plan::dump::Dump;
use graphfuse_plan::optimise::CostModel;
use graphfuse_plan::{NodeId, Plan};

use super::{edited, optimised, page};
use crate::graphs::{bytes, chain, copy, fill, kernel, tile, unordered};

#[track_caller]
fn assert_near(estimate: f64, recorded: f64) {
    assert!(
        (estimate / recorded - 1.0).abs() < 0.3,
        "{estimate} against {recorded}"
    );
}

#[test]
fn the_saving_is_within_30_percent_of_the_recorded_one() {
    let fills = |count| chain((0..count).map(|at| fill(page(at), 0)));
    let copies = |count| chain((0..count).map(|at| copy(page(at), page(count + at))));
    let hoisted = (0..100).flat_map(|at| [fill(page(at), 0), kernel(&[page(at)], &[page(100)])]);
    let cases = [
        (fills(16), 24.9, 2.3),
        (fills(1024), 1601.0, 3.2),
        (fills(4096), 6138.0, 6.6),
        (copies(16), 16.4, 2.5),
        (copies(1024), 952.0, 3.6),
        (chain([fill(tile(0, 64, 1 << 20, 512), 0)]), 642.0, 40.7),
        (chain(hoisted), 314.0, 80.9),
        (
            chain((0..256).map(|at| kernel(&[], &[page(at)]))),
            201.0,
            49.0,
        ),
    ];
    for (plan, before, after) in cases {
        let new = optimised(&plan);
        assert_near(new.estimate.before_us, before);
        assert_near(new.estimate.saved_us(), before - after);
        let cost = CostModel::default();
        assert_eq!(cost.estimate(&plan), Ok(new.estimate.before_us));
        assert!((cost.estimate(&new.plan).unwrap() - new.estimate.after_us).abs() < 1e-6);
    }
    assert_near(
        optimised(&chain([fill(bytes(0, 4 << 30), 0)]))
            .estimate
            .before_us,
        1313.0,
    );
}

/// Each case is 20 × (some kernels, then some fills or copies), and the saving is for one of the 20.
#[test]
fn the_saving_follows_the_cache_and_the_kernels_between() {
    const MIB: u64 = 1 << 20;
    let recorded = [
        // Not timed in this form: it is a transformer's training step, over its 37 tiny fills.
        (16, false, 1, 4, 1.77),
        (16, false, 1, 4, 1.52),
        (1, false, 1, 4, 0.82),
        (1, false, 1, 256, 0.65),
        (16, false, 1, 256, 1.36),
        (1, false, 1, 4096, 1.04),
        (16, false, 1, 4096, 1.77),
        (4, false, 8, 4096, 11.24),
        (1, false, 8, 4 * MIB, 7.81),
        (1, false, 8, 64 * MIB, 16.53),
        (1, false, 2, 16 * MIB, 1.44),
        (1, true, 2, 64 * MIB, 1.38),
        (1, true, 8, MIB, 7.45),
        (1, true, 64, MIB, 105.7),
        (1, true, 8, 4 * MIB, 12.52),
    ];
    for (kernels, copies, count, size, saved) in recorded {
        let round = || {
            let barriers = (0..kernels).map(|_| edited(kernel(&[], &[]), |it| it.accesses = None));
            barriers.chain((0..count).map(move |at| {
                let [dst, src] = [0, 1].map(|side| bytes((2 * at + side) * size, size));
                if copies { copy(dst, src) } else { fill(dst, 7) }
            }))
        };
        let plan = chain((0..20).flat_map(|_| round()));
        assert_near(optimised(&plan).estimate.saved_us() / 20.0, saved);
    }
}

#[test]
fn branches_cost_what_was_recorded() {
    let recorded = [
        (1, [201.0, 117.0, 64.0, 49.0, 52.0, 207.0]),
        (64, [256.0, 152.0, 83.0, 56.0, 58.0, 203.0]),
        (1024, [484.0, 281.0, 222.0, 226.0, 232.0, 238.0]),
    ];
    for (blocks, times) in recorded {
        for (branches, time) in [1, 2, 4, 8, 16, 256].into_iter().zip(times) {
            let mut plan =
                unordered((0..256).map(|_| edited(kernel(&[], &[]), |it| it.grid[0] = blocks)));
            (branches..256).for_each(|to| plan.connect(NodeId(to - branches), NodeId(to)));
            assert_near(CostModel::default().estimate(&plan).unwrap(), time);
        }
    }
}

fn captured(text: &str) -> Plan {
    Dump::parse(text).unwrap().plan
}

#[test]
fn pytorch_captures_fuse_their_runs_and_nothing_else() {
    let new = optimised(&captured(include_str!("../dumps/kv_block_copy.dot")));
    assert_eq!((new.plan.nodes.len(), new.map.counts().fused), (1, 256));

    // The seven copies of `dqn_update` are six in a row and one alone.
    let new = optimised(&captured(include_str!("../dumps/dqn_update.dot")));
    assert_eq!((new.plan.nodes.len(), new.map.counts().fused), (78, 6));
}
