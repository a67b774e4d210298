//! Turning a segment's steps into nodes.

use super::class::Class;
use super::segments::Input;
use super::stages::Placed;
use super::step::{Action, Step};
use super::{Fate, Options, Reason, merge};
use crate::cost::Load;
use crate::graph::Batch;
use crate::order::{Links, positions};
use crate::{NodeId, Op, Waves};

/// One node of a rewritten segment.
#[derive(Clone)]
pub(super) enum Unit {
    Kept(NodeId),
    Batch(Batch),
}

#[derive(Default)]
pub(super) struct Draft {
    pub units: Vec<Unit>,
    pub loads: Vec<Load>,
    /// For each member, with an index into `units` in the place of a node's id.
    pub fates: Vec<Fate>,
    pub fills: Vec<(NodeId, Op)>,
}

impl Draft {
    /// Makes a batch of each group of steps where that is faster, and a node of every other step.
    pub fn new(
        input: &Input<'_>,
        steps: &[Step<'_>],
        placed: &[Placed],
        options: &Options,
    ) -> Self {
        let Options { passes, cost, .. } = options;
        let mut draft = Self::default();
        let mut order = Vec::with_capacity(steps.len());
        for (at, (step, &id)) in steps.iter().zip(input.members).enumerate() {
            draft.fills.extend(step.fill.map(|fill| (id, fill)));
            draft.fates.push(match step.action {
                Action::Overwritten => Fate::Overwritten,
                _ => Fate::Removed,
            });
            if matches!(step.action, Action::Whole | Action::Transfer { .. }) {
                order.push(at);
            }
        }
        order.sort_by_key(|&at| placed[at].slot);

        let transfers = steps.iter().filter(|step| step.op().is_some()).count();
        let busy = (input.members.iter())
            .filter(|id| input.classes[id.index()] != Class::Empty)
            .count();
        let together = |&a: &usize, &b: &usize| {
            let device = steps[a].device();
            passes.fuse
                && placed[a].slot == placed[b].slot
                && device.is_some()
                && device == steps[b].device()
        };
        for group in order.chunk_by(together) {
            if passes.fuse && steps[group[0]].op().is_some() {
                let apart: f64 = group.iter().map(|&at| input.loads[at].latency).sum();
                let switches = group.iter().any(|&at| input.loads[at].transfer);
                let switch = if switches { cost.switch } else { 0.0 };
                let limit = match group {
                    [_, _, ..] => apart + switch,
                    // A small fill gains as a kernel only between two others, and is settled earlier if it is not.
                    _ if busy == 1 => apart + switch - cost.least_saving,
                    _ if switches => 0.0,
                    _ => apart - cost.least_saving,
                };
                if draft.fuse(steps, group, limit, options) {
                    continue;
                }
            }
            for &at in group {
                if steps[at].fill.is_some() {
                    draft.fuse(steps, &[at], f64::INFINITY, options);
                    continue;
                }
                let [after, before] = input.outside;
                let reason = match (input.classes[input.members[at].index()], placed[at].bounds) {
                    (Class::Whole(reason), _) => reason,
                    _ if !passes.fuse => Reason::Off,
                    _ if steps[at].op().is_none() => Reason::Branches,
                    _ if group.len() > 1 => Reason::NoGain,
                    _ if transfers == 1 => Reason::Alone { after, before },
                    _ if !passes.hoist => Reason::Off,
                    (_, [Some(with), _] | [_, Some(with)]) => Reason::Conflict {
                        with: input.members[with as usize],
                    },
                    _ => Reason::Alone { after, before },
                };
                let node = draft.push(Unit::Kept(input.members[at]), input.loads[at]);
                draft.fates[at] = Fate::Kept { node, reason };
            }
        }
        draft
    }

    fn push(&mut self, unit: Unit, load: Load) -> NodeId {
        self.units.push(unit);
        self.loads.push(load);
        NodeId(self.units.len() as u32 - 1)
    }

    /// Makes a batch of the steps `group`, if that takes less time than `limit`.
    fn fuse(&mut self, steps: &[Step<'_>], group: &[usize], limit: f64, options: &Options) -> bool {
        let mut ops: Vec<Op> = group.iter().filter_map(|&at| steps[at].op()).collect();
        let mut entries: Vec<u32> = (0..ops.len() as u32).collect();
        let mut waves = Waves::new(&ops);
        if options.passes.merge && ops.len() > 1 && !options.allocations.is_empty() {
            // Merging sorts the list, which is not worth losing the original's order for nothing.
            let merged = merge::merge(&ops, &waves, &options.allocations);
            if merged.0.len() < ops.len() {
                (ops, entries) = merged;
                waves = Waves::new(&ops);
            }
        }
        let load = options.cost.batch(&ops, &waves);
        if load.latency >= limit {
            return false;
        }
        let mut sharers = vec![0u32; ops.len()];
        entries
            .iter()
            .for_each(|&entry| sharers[entry as usize] += 1);
        let device = steps[group[0]].device().unwrap_or(0);
        let node = self.push(Unit::Batch(Batch::new(ops, device)), load);
        for (&at, entry) in group.iter().zip(entries) {
            let (merged, as_fill) = (sharers[entry as usize] > 1, steps[at].fill.is_some());
            self.fates[at] = Fate::Fused {
                node,
                entry,
                merged,
                as_fill,
            };
        }
        true
    }

    /// Puts the units in this order.
    pub fn reorder(&mut self, order: &[u32]) {
        let places = positions(&Vec::from_iter(order.iter().copied().map(NodeId)));
        self.units = order
            .iter()
            .map(|&it| self.units[it as usize].clone())
            .collect();
        self.loads = order.iter().map(|&it| self.loads[it as usize]).collect();
        for fate in &mut self.fates {
            fate.renumber(|unit| NodeId(places[unit.index()]));
        }
    }

    /// For each unit, the units that its steps wait for.
    pub fn waits(&self, of_steps: &Links) -> Links {
        let mut pairs = Vec::with_capacity(self.fates.len());
        for (at, fate) in (0..).zip(&self.fates) {
            let earlier = of_steps
                .of(at)
                .iter()
                .map(|&wait| self.fates[wait as usize].node());
            let units = earlier.filter_map(|from| Some((fate.node()?.0, from?.0)));
            pairs.extend(units.filter(|(to, from)| to != from));
        }
        Links::new(self.units.len(), pairs.iter().copied())
    }
}
