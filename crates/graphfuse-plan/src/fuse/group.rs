//! Putting stored results into launches: those that depend on one another, and then independent ones side by side.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap};
use std::ops::Range;

use graphfuse_codegen::{Launch, Product, render};
use rangemap::RangeMap;

use super::body;
use super::cost::{LAUNCH_US, cost, operand};
use super::dataflow::Dataflow;
use super::emit::Emission;
use super::stores::Stores;
use crate::View;
use crate::ir::statement::Unit;

/// The most results that depend on one another in a launch.
const MOST_ROOTS: usize = 48;
/// The most independent groups in a launch. A larger one would wait for too much before it starts.
const MOST_SIBLINGS: usize = 24;
/// A group that takes longer gains nothing from sharing a launch.
const LONG_US: f64 = 6.0 * LAUNCH_US;
/// From this many threads on, blocks are larger, since the GPU starts only so many a microsecond.
const MANY_THREADS: u64 = 1 << 19;
/// Groups whose blocks are no larger can share a launch.
const SHARED_BLOCK: u32 = Product::LANES;

/// One unit of captured nodes, or the stored statements of one generated kernel.
#[derive(Default)]
pub(super) struct Group {
    pub roots: Vec<usize>,
    /// None for captured nodes.
    pub bodies: Vec<Emission>,
    pub micros: f64,
    /// Every group that it waits for has a lower one.
    stage: usize,
    is_awaited: bool,
}

/// The launches, in a legal order.
pub(super) fn group(flow: &Dataflow, mut stores: Stores) -> Vec<Group> {
    let (mut groups, mut home) = (Vec::<Group>::new(), HashMap::<usize, usize>::new());
    let (mut order, mut computed_in, mut last_captured) = (Order::default(), HashMap::new(), 0);
    for unit in (0..flow.units.len()).filter(|&it| stores.is_stored[it] || flow.is_captured(it)) {
        let bodies = stores.alone.remove(&unit).unwrap_or_default();
        let mut own = Group {
            roots: vec![unit],
            micros: cost(flow, &bodies),
            bodies,
            ..Group::default()
        };
        let waits =
            BTreeSet::from_iter(order.add(unit, &own.spans(flow)).iter().map(|it| home[it]));
        let latest = waits.iter().map(|&it| groups[it].stage).max();
        own.stage = latest.map_or(0, |it| it + 1);
        let shared = Vec::from_iter(own.bodies.iter().flat_map(|it| it.computed.keys()).copied());
        // It joins the latest groups that it waits for, so that every wait is still for an earlier stage.
        let nearest = Vec::from_iter(
            waits
                .iter()
                .copied()
                .filter(|&it| Some(groups[it].stage) == latest),
        );
        join(
            flow,
            &stores.is_stored,
            &mut groups,
            &mut own,
            &nearest,
            latest.unwrap_or(0),
        );
        // One of its own size that nothing else waits for comes to it, as an optimiser's moments come to the weights.
        let size = |it: &Group| {
            Some(
                flow.units[*it.roots.first()?]
                    .statement
                    .as_ref()?
                    .out
                    .view
                    .numel(),
            )
        };
        for &other in waits.iter().rev() {
            if !groups[other].is_awaited && size(&groups[other]) == size(&own) {
                let stage = own.stage;
                join(
                    flow,
                    &stores.is_stored,
                    &mut groups,
                    &mut own,
                    &[other],
                    stage,
                );
            }
        }
        // It also joins a group that computes the same statements, unless that would have to wait for it.
        let sharers = shared
            .iter()
            .filter(|&&it| it != unit && flow.statement(it).operands().count() > 0);
        let sharers = sharers
            .filter_map(|it| computed_in.get(it))
            .filter(|&&it| it >= last_captured);
        for other in BTreeSet::from_iter(sharers.map(|it| home[it])) {
            let stage = groups[other].stage;
            if stage == own.stage || stage > own.stage && own.roots.len() == 1 {
                join(
                    flow,
                    &stores.is_stored,
                    &mut groups,
                    &mut own,
                    &[other],
                    stage,
                );
            }
        }
        waits
            .into_iter()
            .for_each(|it| groups[it].is_awaited = true);
        computed_in.extend(shared.into_iter().map(|it| (it, unit)));
        last_captured = if own.bodies.is_empty() {
            unit
        } else {
            last_captured
        };
        home.extend(own.roots.iter().map(|&it| (it, groups.len())));
        groups.push(own);
    }
    groups.retain(|it| !it.roots.is_empty());
    groups.sort_by_key(|it| (it.stage, it.roots[0]));
    drop_inner_stores(flow, &mut stores.is_stored, &mut groups);
    side_by_side(flow, groups)
}

/// Joins `own` with `others` at `stage`, if one launch does it all safely and no more slowly.
fn join(
    flow: &Dataflow,
    is_stored: &[bool],
    groups: &mut [Group],
    own: &mut Group,
    others: &[usize],
    stage: usize,
) {
    let parts = Vec::from_iter(others.iter().map(|&it| &groups[it]).chain([&*own]));
    let mut roots = Vec::from_iter(parts.iter().flat_map(|it| &it.roots).copied());
    if others.is_empty() || roots.len() > MOST_ROOTS || parts.iter().any(|it| it.bodies.is_empty())
    {
        return;
    }
    roots.sort_unstable();
    // Little waits for a sum of columns, so it must not hold up a result that much does.
    let is_of_columns = |it: &&Group| it.bodies[0].body.interleaved > 1;
    let is_mixed = parts.iter().any(is_of_columns) && !parts.iter().all(is_of_columns);
    let time = |it: &&Group| {
        if is_mixed && is_of_columns(it) {
            LAUNCH_US / 4.0
        } else {
            it.micros
        }
    };
    let apart = parts.iter().map(time).sum::<f64>();
    if let Some(joined) =
        Group::storing(flow, is_stored, roots, &parts).filter(|it| it.micros <= apart)
    {
        *own = Group {
            stage,
            is_awaited: parts.iter().any(|it| it.is_awaited),
            ..joined
        };
        others.iter().for_each(|&it| groups[it] = Group::default());
    }
}

impl Group {
    /// It takes the place of `parts`, and so may load only what they do.
    fn storing(
        flow: &Dataflow,
        is_stored: &[bool],
        roots: Vec<usize>,
        parts: &[&Self],
    ) -> Option<Self> {
        let bodies = body::build(flow, &roots, &|it| !is_stored[it] || roots.contains(&it)).ok()?;
        let group = Self {
            micros: cost(flow, &bodies),
            roots,
            bodies,
            ..Self::default()
        };
        let loads = BTreeSet::from_iter(parts.iter().flat_map(|it| it.loads()));
        let has_no_more = group.loads().all(|it| loads.contains(&it));
        has_no_more.then_some(group)
    }

    /// The threads that its blocks have at least.
    fn block(&self) -> u32 {
        let own = |it: &Emission| {
            match it.body.threads() {
                MANY_THREADS.. => SHARED_BLOCK,
                _ => 0,
            }
            .max(it.body.width * it.body.interleaved)
        };
        self.bodies.iter().map(own).fold(0, u32::max)
    }

    pub fn launch(&self) -> Launch {
        let block = self.block();
        let rendered = Vec::from_iter(self.bodies.iter().map(|it| render(&it.body, block)));
        Launch::new(&Vec::from_iter(&rendered))
    }

    /// The statements and the numbers of the operands that it loads.
    pub fn loads(&self) -> impl Iterator<Item = (usize, usize)> {
        self.bodies.iter().flat_map(|it| it.loads.keys()).copied()
    }

    /// What it reads, and what it writes.
    pub fn views<'a>(&'a self, units: &'a [Unit]) -> [Vec<&'a View>; 2] {
        let roots = || self.roots.iter().map(|&it| &units[it]);
        let reads = match self.bodies.is_empty() {
            true => roots()
                .flat_map(|it| &it.reads)
                .map(|it| &it.view)
                .collect(),
            false => self.loads().map(|it| operand(units, it)).collect(),
        };
        [
            reads,
            roots()
                .flat_map(|it| &it.writes)
                .map(|it| &it.view)
                .collect(),
        ]
    }

    fn spans(&self, flow: &Dataflow) -> [Vec<Range<u64>>; 2] {
        self.views(flow.units).map(|all| {
            all.into_iter()
                .filter_map(View::span)
                .map(|it| it.span())
                .collect()
        })
    }
}

/// A result that was stored for its users' sake need not be, once they are all in its own group.
fn drop_inner_stores(flow: &Dataflow, is_stored: &mut [bool], groups: &mut [Group]) {
    let mut is_loaded = flow.is_needed.clone();
    for (unit, at) in groups.iter().flat_map(Group::loads) {
        flow.sources[unit][at]
            .producers
            .iter()
            .for_each(|&it| is_loaded[it] = true);
    }
    for group in groups.iter_mut().filter(|it| it.roots.len() > 1) {
        let (kept, inner): (Vec<_>, Vec<_>) = group.roots.iter().partition(|&&it| is_loaded[it]);
        if !inner.is_empty() && !kept.is_empty() {
            inner.iter().for_each(|&it| is_stored[it] = false);
            match Group::storing(flow, is_stored, kept, &[group]) {
                Some(leaner) => *group = leaner,
                None => inner.iter().for_each(|&it| is_stored[it] = true),
            }
        }
    }
}

/// Short groups share a launch if they wait for the same launches, or if nothing waits for them.
fn side_by_side(flow: &Dataflow, mut groups: Vec<Group>) -> Vec<Group> {
    let mut order = Order::default();
    let waits = Vec::from_iter(
        groups
            .iter()
            .enumerate()
            .map(|(at, it)| order.add(at, &it.spans(flow))),
    );
    let awaited = BTreeSet::from_iter(waits.iter().flatten().copied());
    let (mut open, mut home) = (BTreeMap::new(), Vec::from_iter(0..groups.len()));
    // For each launch, all that end before it.
    let mut before = vec![Vec::<u64>::new(); groups.len()];
    for at in 0..groups.len() {
        let (mut own, mut latest) = (vec![0; at / 64 + 1], Vec::new());
        for &it in BTreeSet::from_iter(waits[at].iter().map(|&it| home[it]))
            .iter()
            .rev()
        {
            if own[it / 64] >> (it % 64) & 1 == 0 {
                latest.push(it);
                own.iter_mut()
                    .zip(&before[it])
                    .for_each(|(own, more)| *own |= more);
            }
        }
        latest.iter().for_each(|it| own[it / 64] |= 1 << (it % 64));
        before[at] = own;
        if groups[at].bodies.is_empty() || groups[at].micros >= LONG_US {
            continue;
        }
        let words = groups[at]
            .bodies
            .iter()
            .map(|it| body::words(&it.body) + 1)
            .sum::<usize>();
        let (first, count, used) = open
            .entry((
                groups[at].block().max(SHARED_BLOCK),
                awaited.contains(&at).then_some(latest),
            ))
            .or_insert((at, 0, 0));
        if *count == MOST_SIBLINGS || *used + words >= Launch::MOST_WORDS {
            (*first, *count, *used) = (at, 0, 0);
        }
        (home[at], *count, *used) = (*first, *count + 1, *used + words);
        if *first != at {
            let (own, launch) = (std::mem::take(&mut groups[at]), &mut groups[*first]);
            launch.roots.extend(own.roots);
            launch.bodies.extend(own.bodies);
        }
    }

    // As near to the captured order as the waits allow.
    let (mut later, mut missing) = (vec![Vec::new(); groups.len()], vec![0; groups.len()]);
    for (at, earlier) in waits
        .iter()
        .enumerate()
        .flat_map(|(at, it)| it.iter().map(move |&it| (at, it)))
    {
        later[home[earlier]].push(home[at]);
        missing[home[at]] += 1;
    }
    let turn = |groups: &[Group], at: usize| Reverse((groups[at].roots[0], at));
    let first = (0..groups.len()).filter(|&it| home[it] == it && missing[it] == 0);
    let (mut ready, mut launches) = (
        BinaryHeap::from_iter(first.map(|it| turn(&groups, it))),
        Vec::new(),
    );
    while let Some(Reverse((_, at))) = ready.pop() {
        for &next in &later[at] {
            missing[next] -= 1;
            ready.extend((missing[next] == 0).then(|| turn(&groups, next)));
        }
        launches.push(std::mem::take(&mut groups[at]));
    }
    launches
}

/// Finds what each of a sequence must wait for, by the spans that they read and write.
#[derive(Default)]
struct Order {
    writers: RangeMap<u64, usize>,
    /// Since the last write.
    readers: RangeMap<u64, Vec<usize>>,
}

impl Order {
    fn add(&mut self, id: usize, [reads, writes]: &[Vec<Range<u64>>; 2]) -> BTreeSet<usize> {
        let mut waits = BTreeSet::from_iter(
            reads
                .iter()
                .chain(writes)
                .flat_map(|it| self.writers.overlapping(it))
                .map(|it| *it.1),
        );
        for span in writes {
            waits.extend(self.readers.overlapping(span).flat_map(|it| it.1));
            self.readers.remove(span.clone());
            self.writers.insert(span.clone(), id);
        }
        for span in reads {
            let joined = |(part, ids): (&Range<u64>, &Vec<usize>)| {
                let earlier = ids.iter().copied().filter(|&it| it != id);
                (
                    part.start.max(span.start)..part.end.min(span.end),
                    earlier.chain([id]).collect(),
                )
            };
            let parts = Vec::from_iter(self.readers.overlapping(span).map(joined));
            self.readers.insert(span.clone(), vec![id]);
            self.readers.extend(parts);
        }
        waits.remove(&id);
        waits
    }
}
