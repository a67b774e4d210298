//! Updating, enabling and disabling through the original's nodes.

use graphfuse_plan::graph::{Kind, Node, NodePath};
use graphfuse_plan::optimise::{Change, Optimised, Passes};
use graphfuse_plan::{NodeId, Plan};

use super::{edited, optimised, optimised_with, page};
use crate::graphs::{barrier, bytes, chain, copy, fill, kernel};

struct Pair(Plan, Optimised);

impl Pair {
    fn new(kinds: impl IntoIterator<Item = Kind>) -> Self {
        let plan = chain(kinds);
        let new = optimised(&plan);
        Self(plan, new)
    }

    fn change(&mut self, path: NodePath, node: Node) -> Option<Change> {
        let patch = self.1.patch(&self.0, &path, node)?;
        let change = patch.change.clone();
        self.1.apply(&mut self.0, patch);
        Some(change)
    }

    fn set(&mut self, node: u32, kind: Kind) -> Option<Change> {
        self.change(NodeId(node).into(), kind.into())
    }

    fn enable(&mut self, node: u32, enabled: bool) -> Option<Change> {
        let id = NodeId(node);
        self.change(
            id.into(),
            Node {
                enabled,
                ..self.0[id].clone()
            },
        )
    }

    /// The page that each entry of the first node writes.
    fn pages(&self) -> Vec<u64> {
        let ops = self.1.plan.nodes[0].kind.ops();
        ops.iter()
            .map(|op| op.dst().start() / page(1).start())
            .collect()
    }
}

fn fills(count: u64) -> impl Iterator<Item = Kind> {
    (0..count).map(|at| fill(page(at), 0))
}

#[test]
fn a_new_value_or_a_free_address_patches_one_entry() {
    let mut pair = Pair::new(fills(4));
    for kind in [fill(page(2), 9), fill(page(7), 9), copy(page(8), page(9))] {
        let expected = Change::Entry {
            at: NodeId(0).into(),
            entry: 2,
            op: kind.ops()[0],
        };
        assert_eq!(pair.set(2, kind), Some(expected));
    }
    assert_eq!(pair.pages(), [0, 1, 8, 3]);
    assert!(
        pair.set(0, fill(page(7), 1)).is_some(),
        "page 7 is free again"
    );
    assert_eq!(pair.set(0, fill(page(9), 1)), None, "page 9 is now read");
}

#[test]
fn a_new_conflict_needs_optimising_again_but_an_old_one_does_not() {
    let mut pair = Pair::new(fills(4).chain([kernel(&[bytes(0, 8192)], &[page(8)])]));
    assert!(pair.set(0, fill(bytes(4096, 16), 0)).is_some());
    assert_eq!(pair.set(1, fill(page(8), 0)), None);
    assert_eq!(pair.set(4, kernel(&[page(3)], &[page(8)])), None);
    assert_eq!(pair.set(4, barrier()), None);
    let wider = edited(pair.0.nodes[4].kind.clone(), |it| it.grid = [64, 1, 1]);
    let expected = Change::Node {
        at: NodeId(1).into(),
        node: wider.clone().into(),
    };
    assert_eq!(pair.set(4, wider), Some(expected));
}

#[test]
fn a_new_conflict_across_a_barrier_is_in_order_already() {
    let mut pair = Pair::new(fills(3).chain([barrier(), fill(page(5), 0)]));
    assert!(pair.set(0, fill(page(5), 1)).is_some());
    let mut beside = pair.0.clone();
    beside.edges.pop();
    let mut pair = Pair(beside.clone(), optimised(&beside));
    assert_eq!(pair.set(1, fill(page(5), 1)), None);
}

#[test]
fn a_node_in_a_child_may_not_come_to_conflict_with_one_outside() {
    let mut pair = Pair::new([Kind::Child(Box::new(chain(fills(3)))), fill(page(5), 0)]);
    let path = NodePath {
        within: vec![(NodeId(0), 0)],
        node: NodeId(1),
    };
    assert_eq!(pair.change(path.clone(), fill(page(5), 1).into()), None);
    assert!(pair.change(path, fill(page(6), 1).into()).is_some());
    assert_eq!(pair.set(1, fill(page(6), 0)), None);

    assert!(pair.enable(0, false).is_some());
    assert_eq!(pair.1.plan.total_nodes(), 3, "the body stays fused");
}

#[test]
fn entries_leave_and_return_in_any_order() {
    let mut pair = Pair::new(fills(5));
    let mut present = [true; 5];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let node = rng.usize(..5);
        present[node] ^= true;
        assert!(pair.enable(node as u32, present[node]).is_some());
        assert!(
            pair.pages()
                .into_iter()
                .eq((0..5).filter(|&at| present[at as usize]))
        );
    }
}

#[test]
fn a_change_that_undoes_a_rewrite_needs_optimising_again() {
    let cases = [
        // Merged, overwritten, and a copy of a fill.
        (
            [fill(bytes(0, 8), 1), fill(bytes(8, 8), 1)],
            1,
            fill(bytes(8, 8), 2),
        ),
        (
            [fill(bytes(0, 8), 1), fill(bytes(0, 8), 2)],
            1,
            fill(bytes(0, 4), 2),
        ),
        (
            [fill(bytes(0, 8), 1), copy(bytes(64, 8), bytes(0, 8))],
            0,
            fill(bytes(0, 8), 2),
        ),
    ];
    for (kinds, node, kind) in cases {
        let mut pair = Pair::new(kinds.into_iter().chain(fills(5).skip(1)));
        assert_eq!(pair.set(node, kind.clone()), None);
        assert_eq!(pair.enable(node, false), None);
        assert!(
            pair.set(2, fill(page(1), 5)).is_some(),
            "others still patch"
        );

        pair.1 = optimised_with(&pair.0, Passes::ALL.patchable());
        assert!(pair.enable(node, false).is_some());
        assert!(pair.set(node, kind).is_some());
    }
}
