//! Following a change to one of the original's nodes without optimising again.

use std::sync::Arc;

use super::class::Class;
use super::{Fate, Map, Optimised};
use crate::graph::{Batch, Kind, Node, NodePath};
use crate::{NodeId, Op, Plan};

/// What to do to the optimised plan so that it follows one change to the original.
#[derive(Clone, Debug)]
pub struct Patch {
    /// What changes in the optimised plan. Its edges never do.
    pub change: Change,
    path: NodePath,
    node: Node,
}

/// A change to one node of an optimised plan.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// The optimised plan stays as it is.
    Nothing,
    /// A kept node is replaced, or a batch gains or loses an entry.
    Node {
        /// Its place in the optimised plan.
        at: NodePath,
        /// What it becomes.
        node: Node,
    },
    /// One entry of a batch is replaced. If its addresses change, so may the batch's waves.
    Entry {
        /// The batch's place in the optimised plan.
        at: NodePath,
        /// The index into its entries.
        entry: u32,
        /// What that becomes.
        op: Op,
    },
}

impl Optimised {
    /// How to follow the replacing of `original`'s node at `path` by `node`, which may differ in
    /// its parameters or in being enabled. `original` is as it was before this change.
    ///
    /// `None` means that the changed original must be optimised again, and its order inferred
    /// again if it was inferred: the node has come to conflict with one, at any depth, that no
    /// barrier parts it from, or a rewrite relied on what has changed, or it is of another kind.
    ///
    /// Nothing changes until [`apply`](Self::apply), so a back end can try the patch first. The
    /// first change of addresses builds an index, and later ones take logarithmic time for each
    /// node that shares bytes with this one. Enabling or disabling an entry scans the plan's fates.
    pub fn patch(&mut self, original: &Plan, path: &NodePath, node: Node) -> Option<Patch> {
        let (old, fate, at) = (original.get(path)?, self.fate(path)?, self.locate(path));
        let same_kind = old.kind == node.kind;
        (same_kind || alike(&old.kind, &node.kind)).then_some(())?;
        self.ties.allow(original, &self.map, path, &node)?;
        let change = match (fate, at) {
            (Fate::Kept { .. }, Some(at)) => {
                let kind = if same_kind {
                    &self.plan.get(&at)?.kind
                } else {
                    &node.kind
                };
                let (name, kind, enabled) = (node.name.clone(), kind.clone(), node.enabled);
                Change::Node {
                    at,
                    node: Node {
                        name,
                        kind,
                        enabled,
                    },
                }
            }
            _ if same_kind && old.enabled == node.enabled => Change::Nothing,
            (
                Fate::Fused {
                    merged, as_fill, ..
                },
                _,
            ) if merged || as_fill => return None,
            (Fate::Fused { entry, .. }, Some(at)) if node.enabled => Change::Entry {
                at,
                entry,
                op: *node.kind.ops().first()?,
            },
            (Fate::Fused { entry, .. }, Some(at)) => self.splice(at, entry, None)?,
            (Fate::Disabled { node: batch, slot }, Some(at)) if node.enabled => {
                let (map, _) = self.map.enter(&path.within)?;
                let absent = absent_slots(map, batch).partition_point(|&other| other < slot);
                self.splice(at, slot - absent as u32, node.kind.ops().first().copied())?
            }
            _ => Change::Nothing,
        };
        Some(Patch {
            change,
            path: path.clone(),
            node,
        })
    }

    /// The batch at `at` with `op` put in at `entry`, or without that entry.
    fn splice(&self, at: NodePath, entry: u32, op: Option<Op>) -> Option<Change> {
        let Kind::Batch(batch) = &self.plan.get(&at)?.kind else {
            return None;
        };
        let (head, tail) = batch.ops.split_at(entry as usize);
        let ops = head
            .iter()
            .chain(&op)
            .chain(&tail[usize::from(op.is_none())..]);
        let batch = Batch::new(Vec::from_iter(ops.copied()), batch.device);
        Some(Change::Node {
            at,
            node: Kind::Batch(batch).into(),
        })
    }

    /// Makes the change in `original` and here.
    ///
    /// # Panics
    /// May panic unless `patch` is the latest that this gave for `original`.
    pub fn apply(&mut self, original: &mut Plan, patch: Patch) {
        const STALE: &str = "the patch belongs to this plan";
        let Patch { change, path, node } = patch;
        let old = original.get_mut(&path).expect(STALE);
        self.ties.follow(&path, old, &node);
        if old.enabled != node.enabled {
            let mut map = &mut self.map;
            for (id, body) in &path.within {
                map = &mut map.bodies.get_mut(id).expect(STALE)[*body as usize];
            }
            toggle(map, path.node);
        }
        *old = node;
        match change {
            Change::Nothing => {}
            Change::Node { at, node } => *self.plan.get_mut(&at).expect(STALE) = node,
            Change::Entry { at, entry, op } => {
                if let Kind::Batch(batch) = &mut self.plan.get_mut(&at).expect(STALE).kind {
                    Arc::make_mut(&mut batch.ops)[entry as usize] = op;
                }
            }
        }
    }
}

/// Whether the passes, and the inference of order, see no difference but accesses and values.
fn alike(old: &Kind, new: &Kind) -> bool {
    match (old, new) {
        (Kind::Transfer(old), Kind::Transfer(new)) => old.device() == new.device(),
        (Kind::Host(old), Kind::Host(new)) => old.is_some() == new.is_some(),
        _ => {
            old.name() == new.name()
                && old.bodies().is_empty()
                && new.bodies().is_empty()
                && Class::of(old, true) == Class::of(new, true)
                && old.is_barrier() == new.is_barrier()
        }
    }
}

/// The slots of `batch`'s disabled entries, ascending.
fn absent_slots(map: &Map, batch: NodeId) -> Vec<u32> {
    let slot = |fate: &Fate| match *fate {
        Fate::Disabled { node, slot } if node == batch => Some(slot),
        _ => None,
    };
    let mut slots: Vec<_> = map.fates.iter().filter_map(slot).collect();
    slots.sort_unstable();
    slots
}

/// Takes a fused node out of its batch or puts it back, and renumbers the entries after it.
fn toggle(map: &mut Map, id: NodeId) {
    let (batch, from, step, fate) = match map.fates[id.index()] {
        Fate::Fused { node, entry, .. } => {
            let skip = |slot: u32, absent: u32| slot + u32::from(absent <= slot);
            let slot = absent_slots(map, node).into_iter().fold(entry, skip);
            (node, entry + 1, -1, Fate::Disabled { node, slot })
        }
        Fate::Disabled { node, slot } => {
            let entry =
                slot - absent_slots(map, node).partition_point(|&other| other < slot) as u32;
            (
                node,
                entry,
                1,
                Fate::Fused {
                    node,
                    entry,
                    merged: false,
                    as_fill: false,
                },
            )
        }
        _ => return,
    };
    for other in &mut map.fates {
        match other {
            Fate::Fused { node, entry, .. } if *node == batch && *entry >= from => {
                *entry = entry.wrapping_add_signed(step);
            }
            _ => {}
        }
    }
    map.fates[id.index()] = fate;
}
