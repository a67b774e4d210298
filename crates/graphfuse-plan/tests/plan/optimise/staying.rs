//! What keeps its place, and the reason that is given.

use std::sync::Arc;

use graphfuse_plan::NodeId;
use graphfuse_plan::graph::{Accesses, EdgeData, Kind, Place, Transfer};
use graphfuse_plan::optimise::{Options, Passes, Reason, optimise};

use super::{edited, optimised, optimised_with, page, reason};
use crate::graphs::{barrier, chain, copy, edges, fill, kernel, unordered};

#[test]
fn nothing_moves_across_a_node_that_keeps_its_order() {
    let op = copy(page(8), page(9)).ops()[0];
    let from = |src| {
        Kind::Transfer(Transfer {
            op,
            dst: Place::Device(0),
            src,
        })
    };
    let declared = || kernel(&[], &[page(8)]);
    let cases = [
        (barrier(), Reason::Barrier),
        (Kind::Other("NEW".into()), Reason::Barrier),
        (
            edited(declared(), |it| it.attributes.priority = -1),
            Reason::Attributes,
        ),
        (
            edited(declared(), |it| it.attributes.sets_condition = true),
            Reason::Attributes,
        ),
        (
            Kind::Host(Some(Arc::new(Accesses::default()))),
            Reason::Effect,
        ),
        (Kind::EventRecord, Reason::Effect),
        (Kind::EventWait, Reason::Effect),
        (Kind::Alloc(Some(page(8))), Reason::Effect),
        (Kind::Free(Some(page(8))), Reason::Effect),
        (Kind::MemOps, Reason::Effect),
        (Kind::SemaphoreSignal, Reason::Effect),
        (Kind::SemaphoreWait, Reason::Effect),
        (from(Place::Device(1)), Reason::OffDevice),
        (from(Place::Pinned), Reason::OffDevice),
        (from(Place::Managed), Reason::OffDevice),
        (Kind::OpaqueCopy(Arc::default()), Reason::Opaque),
        (Kind::Child(Box::default()), Reason::Nested),
    ];
    let around = |kind| chain([fill(page(0), 0), kind, fill(page(1), 0)]);
    assert_eq!(optimised(&around(declared())).map.counts().fused, 2);
    for (kind, why) in cases {
        let plan = around(kind);
        let new = optimised(&plan);
        assert_eq!((&new.plan, reason(&new, 1)), (&plan, Some(why)));
        assert_eq!(
            reason(&new, 0),
            Some(Reason::Alone {
                after: None,
                before: Some(NodeId(1))
            })
        );
        assert_eq!(new.estimate.saved_us(), 0.0);
    }
}

#[test]
fn an_edge_keeps_its_data_while_nodes_around_it_fuse() {
    let fills = |first: u64| (first..first + 3).map(|at| fill(page(at), 0));
    let mut plan = chain(
        fills(0)
            .chain([8, 9].map(|at| kernel(&[], &[page(at)])))
            .chain(fills(3)),
    );
    let data = EdgeData {
        from_port: 1,
        to_port: 0,
        kind: 1,
    };
    plan.edges[3].data = data;
    let new = optimised(&plan);
    let mut expected = edges([(0, 1), (1, 2), (2, 3)]);
    expected[1].data = data;
    assert_eq!(
        (reason(&new, 3), new.plan.edges),
        (Some(Reason::EdgeData), expected)
    );
}

#[test]
fn a_fill_never_comes_to_wait_for_a_node_that_may_be_waiting_for_it() {
    let mut plan = unordered(
        [Kind::SemaphoreWait]
            .into_iter()
            .chain((0..6).map(|at| fill(page(at), 1))),
    );
    plan.edges = edges([(0, 1), (1, 2), (2, 3), (4, 5), (5, 6)]);
    let new = optimised(&plan);
    assert_eq!((new.plan.nodes.len(), new.plan.edges), (3, edges([(0, 1)])));
}

#[test]
fn a_disabled_fill_stays_a_node() {
    let mut plan = chain((0..4).map(|at| fill(page(at), 0)));
    plan.nodes[1].enabled = false;
    let new = optimised(&plan);
    assert_eq!(
        (new.map.counts().fused, reason(&new, 1)),
        (3, Some(Reason::Disabled))
    );
}

#[test]
fn with_no_passes_the_result_is_the_original() {
    let plan = chain([fill(page(0), 0), Kind::Empty, fill(page(0), 0)]);
    let new = optimised_with(&plan, Passes::NONE);
    assert_eq!(
        (new.changed(), reason(&new, 0), new.plan),
        (false, Some(Reason::Off), plan)
    );
}

#[test]
fn a_cycle_is_an_error_at_any_depth() {
    let mut plan = chain([barrier(), barrier()]);
    plan.connect(NodeId(1), NodeId(0));
    let nested = chain([Kind::Child(Box::new(plan))]);
    assert_eq!(
        optimise(&nested, &Options::default())
            .unwrap_err()
            .nodes
            .len(),
        2
    );
}
