//! Running the passes on one segment, and deciding whether the result wins.

use super::lanes::Layout;
use super::reason::Class;
use super::stages::{self, Placed};
use super::{Fate, Options, Reason, merge, values};
use crate::cost::{CostModel, Load};
use crate::graph::{Access, Batch, Kind};
use crate::order::{Conflicts, Links, Role, Touches};
use crate::{NodeId, Op, Plan};

/// A segment up to this wide keeps its width, since its kernels may be long.
const WIDEST_KEPT: usize = 32;

#[derive(Clone, Copy)]
pub(super) enum Work {
    Transfer { op: Op, device: u32 },
    Whole,
    Overwritten,
    Empty,
}

/// One member of the segment, as the passes have left it.
pub(super) struct Step<'a> {
    kind: &'a Kind,
    pub work: Work,
    /// The fill that this copy has become.
    pub fill: Option<Op>,
    /// Whether it may conflict with another.
    pub contested: bool,
}

impl Step<'_> {
    pub fn op(&self) -> Option<Op> {
        match self.work {
            Work::Transfer { op, .. } => Some(op),
            _ => None,
        }
    }

    pub fn device(&self) -> Option<u32> {
        match self.work {
            Work::Transfer { device, .. } => Some(device),
            _ => None,
        }
    }

    pub fn accesses(&self, out: &mut Vec<Access>) {
        match (self.work, self.fill) {
            (Work::Overwritten, _) => {}
            (Work::Transfer { .. }, Some(fill)) => out.push(Access {
                region: fill.dst(),
                writes: true,
            }),
            _ => _ = self.kind.accesses(out),
        }
    }
}

/// A segment in its plan. Nodes are numbered by their index in `members`.
pub(super) struct Input<'a> {
    pub plan: &'a Plan,
    pub classes: &'a [Class],
    pub members: &'a [NodeId],
    pub loads: Vec<Load>,
    /// The members that each has an edge from.
    pub edges: Links,
    /// A node outside that comes directly before the segment, and one directly after.
    pub outside: [Option<NodeId>; 2],
    /// What branching the segment would cost the rest of the plan.
    pub toll: f64,
}

/// One node of a rewritten segment.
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

/// The segment's new nodes, and their layout if that wins. If not, only the reasons count.
pub(super) fn rewrite(input: &Input<'_>, options: &Options) -> (Draft, Option<Layout>) {
    let Options { passes, cost } = options;
    let shape = Shape::of(input);
    let mut steps = input.steps(&shape, cost);
    let mut waits = conflicts(&mut steps);
    let filled = passes.copy_to_fill && values::copies_to_fills(&mut steps);
    if (passes.dead_writes && values::dead_writes(&mut steps)) | filled {
        waits = conflicts(&mut steps);
    }
    let placed = stages::place(&steps, &waits, passes.hoist, shape.parallel);
    let draft = input.draft(&steps, &placed, options);

    let rewritten = draft
        .fates
        .iter()
        .any(|fate| matches!(fate, Fate::Fused { .. } | Fate::Overwritten));
    let spread = passes.spread && shape.whole > 0;
    if draft.units.is_empty() || !(rewritten || spread) {
        return (draft, None);
    }
    let timed = |layout: Layout| (input.time(&draft.loads, &layout.edges, cost), layout);
    let branches = |width: usize| {
        let waits = draft.waits(&waits);
        timed(Layout::spread(
            &draft.loads,
            &waits,
            width.clamp(1, WIDEST_KEPT),
            cost,
        ))
    };
    let (time, layout) = if shape.chain || shape.whole == 0 {
        let chain = timed(Layout::chain(draft.units.len()));
        let limit = chain.0 * (1.0 - cost.least_branching_share) - input.toll - cost.crossing;
        let branched = (spread && draft.units.len() > 1).then(|| branches(cost.branches));
        branched.filter(|(time, _)| *time < limit).unwrap_or(chain)
    } else if !spread {
        branches(shape.width + 1)
    } else if shape.width <= WIDEST_KEPT {
        branches(shape.width.max(cost.branches))
    } else {
        branches(cost.branches)
    };
    let before = input.time(&input.loads, &input.edges, cost);
    // Estimates of one set of branches against another are too rough to act on a small difference.
    let share = if rewritten {
        cost.least_share
    } else {
        cost.least_branching_share
    };
    let wins = before - time > cost.least_saving.max(before * share);
    (draft, wins.then_some(layout))
}

/// For each step, earlier ones that it must wait for.
fn conflicts(steps: &mut [Step<'_>]) -> Links {
    let mut touches = Touches::default();
    for step in &*steps {
        touches.push(|out| step.accesses(out));
    }
    let mut conflicts = Conflicts::new(&touches);
    let mut waits = Links::with_capacity(steps.len());
    for at in 0..steps.len() {
        waits.push(conflicts.next(Role::Ordinary).iter().map(|wait| wait.node));
        for &wait in waits.of(at as u32) {
            (steps[at].contested, steps[wait as usize].contested) = (true, true);
        }
    }
    waits
}

/// How the segment's own edges arrange it.
struct Shape {
    chain: bool,
    /// The nodes that move whole.
    whole: usize,
    /// Whether any two of those may overlap.
    parallel: bool,
    /// The most of those that have equally many before them.
    width: usize,
}

impl Shape {
    fn of(input: &Input<'_>) -> Self {
        let count = input.members.len();
        let (mut depths, mut widths) = (vec![0; count], vec![0; count + 1]);
        let mut chain = true;
        for (at, id) in (0u32..).zip(input.members) {
            let edges = input.edges.of(at);
            chain &= at == 0 || edges.contains(&(at - 1));
            let whole = usize::from(input.classes[id.index()].is_whole());
            let depth = whole
                + edges
                    .iter()
                    .map(|&from| depths[from as usize])
                    .max()
                    .unwrap_or(0);
            depths[at as usize] = depth;
            widths[depth] += whole;
        }
        let width = widths.iter().copied().max().unwrap_or(0);
        Self {
            chain,
            whole: widths.iter().sum(),
            parallel: width > 1,
            width,
        }
    }
}

impl<'a> Input<'a> {
    fn steps(&self, shape: &Shape, cost: &CostModel) -> Vec<Step<'a>> {
        let may_overlap = !shape.chain && shape.whole > 0;
        let step = |&id: &NodeId| {
            let kind = &self.plan[id].kind;
            let work = match (self.classes[id.index()], kind) {
                (Class::Transfer, Kind::Transfer(it))
                    if !may_overlap || cost.driver(&it.op).latency <= cost.long_transfer =>
                {
                    Work::Transfer {
                        op: it.op,
                        device: it.device().unwrap_or(0),
                    }
                }
                (Class::Empty, _) => Work::Empty,
                _ => Work::Whole,
            };
            Step {
                kind,
                work,
                fill: None,
                contested: false,
            }
        };
        self.members.iter().map(step).collect()
    }

    /// Makes a batch of each group of steps where that is faster, and a node of every other step.
    fn draft(&self, steps: &[Step<'_>], placed: &[Placed], options: &Options) -> Draft {
        let Options { passes, cost } = options;
        let mut draft = Draft::default();
        let mut order = Vec::with_capacity(steps.len());
        for (at, (step, &id)) in steps.iter().zip(self.members).enumerate() {
            draft.fills.extend(step.fill.map(|fill| (id, fill)));
            draft.fates.push(match step.work {
                Work::Overwritten => Fate::Overwritten,
                _ => Fate::Removed,
            });
            if matches!(step.work, Work::Whole | Work::Transfer { .. }) {
                order.push(at);
            }
        }
        order.sort_by_key(|&at| placed[at].slot);

        let transfers = steps.iter().filter(|step| step.op().is_some()).count();
        let together = |&a: &usize, &b: &usize| {
            let device = steps[a].device();
            passes.fuse
                && placed[a].slot == placed[b].slot
                && device.is_some()
                && device == steps[b].device()
        };
        for group in order.chunk_by(together) {
            if passes.fuse && steps[group[0]].op().is_some() {
                let apart: f64 = group.iter().map(|&at| self.loads[at].latency).sum();
                let limit = apart
                    + if group.len() > 1 {
                        cost.switch
                    } else {
                        -cost.least_saving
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
                let [after, before] = self.outside;
                let reason = match (self.classes[self.members[at].index()], placed[at].bounds) {
                    (Class::Whole(reason), _) => reason,
                    _ if !passes.fuse => Reason::Off,
                    _ if steps[at].op().is_none() => Reason::Branches,
                    _ if group.len() > 1 => Reason::NoGain,
                    _ if transfers == 1 => Reason::Alone { after, before },
                    _ if !passes.hoist => Reason::Off,
                    (_, [Some(with), _] | [_, Some(with)]) => Reason::Conflict {
                        with: self.members[with as usize],
                    },
                    _ => Reason::Alone { after, before },
                };
                let node = draft.push(Unit::Kept(self.members[at]), self.loads[at]);
                draft.fates[at] = Fate::Kept { node, reason };
            }
        }
        draft
    }

    /// The time of these nodes in the segment's place, with the fork before and the join after.
    fn time(&self, loads: &[Load], edges: &Links, cost: &CostModel) -> f64 {
        let [head, tail] = self.outside.map(|node| u32::from(node.is_some()));
        let count = loads.len() as u32;
        let mut framed = Links::with_capacity(loads.len() + 2);
        let mut last = vec![true; loads.len()];
        for _ in 0..head {
            framed.push(None);
        }
        for node in 0..count {
            let edges = edges.of(node);
            edges.iter().for_each(|&from| last[from as usize] = false);
            let first = (head == 1 && edges.is_empty()).then_some(0);
            framed.push(edges.iter().map(|from| from + head).chain(first));
        }
        framed.push(
            (0..count)
                .filter(|&node| last[node as usize])
                .map(|node| node + head),
        );
        let frame = |count: u32| std::iter::repeat_n(Load::default(), count as usize);
        let loads: Vec<_> = frame(head)
            .chain(loads.iter().copied())
            .chain(frame(tail))
            .collect();
        cost.schedule(0..loads.len() as u32, &loads, &framed)
    }
}

impl Draft {
    fn push(&mut self, unit: Unit, load: Load) -> NodeId {
        self.units.push(unit);
        self.loads.push(load);
        NodeId(self.units.len() as u32 - 1)
    }

    /// Makes a batch of the steps `group`, if that takes less time than `limit`.
    fn fuse(&mut self, steps: &[Step<'_>], group: &[usize], limit: f64, options: &Options) -> bool {
        let mut ops: Vec<Op> = group.iter().filter_map(|&at| steps[at].op()).collect();
        let mut entries: Vec<u32> = (0..ops.len() as u32).collect();
        if options.passes.merge && ops.len() > 1 {
            // Merging sorts the list, which is not worth losing the original's order for nothing.
            let merged = merge::merge(&ops);
            if merged.0.len() < ops.len() {
                (ops, entries) = merged;
            }
        }
        let load = options.cost.batch(&ops);
        if load.latency >= limit {
            return false;
        }
        let mut sharers = vec![0u32; ops.len()];
        entries
            .iter()
            .for_each(|&entry| sharers[entry as usize] += 1);
        let device = steps[group[0]].device().unwrap_or(0);
        let node = self.push(
            Unit::Batch(Batch {
                ops: ops.into(),
                device,
            }),
            load,
        );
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

    /// For each unit, the units that its steps wait for.
    fn waits(&self, of_steps: &Links) -> Links {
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
