//! Choosing which results are stored. The others are computed where they are used, or not at all.

use std::collections::{BTreeMap, BTreeSet};

use rangemap::RangeMap;

use super::body;
use super::cost::{BYTES_PER_US, INSTRUCTIONS_PER_US, LAUNCH_US, cost};
use super::dataflow::Dataflow;
use super::emit::{Emission, Unfit};
use crate::ir::statement::{Form, Statement};

/// A result that more kernels would compute is stored.
const MOST_COPIES: usize = 3;
/// So is one whose copies would move this many bytes more than storing it.
const MOST_EXTRA_BYTES: u64 = 1 << 20;
/// The most statements that are computed for one result.
const MOST_STATEMENTS: usize = 600;
/// The most instructions that every thread spends on results that many share, such as Adam's bias corrections.
const MOST_REPEATED: u64 = 60;
/// From this round on, every operand is taken to come from memory, which ends the search.
const HOPEFUL_ROUNDS: usize = 12;

pub(super) struct Stores {
    pub is_stored: Vec<bool>,
    /// For each stored statement, its bodies in a kernel of its own.
    pub alone: BTreeMap<usize, Vec<Emission>>,
}

pub(super) fn choose(flow: &Dataflow) -> Stores {
    let mut stores = Stores {
        is_stored: flow.is_needed.clone(),
        alone: BTreeMap::new(),
    };
    for round in 0.. {
        let before = stores.is_stored.clone();
        store_what_cannot_move(flow, &mut stores.is_stored, round < HOPEFUL_ROUNDS);
        if stores.is_stored == before {
            let roots =
                Vec::from_iter((0..before.len()).filter(|&it| before[it] && !flow.is_captured(it)));
            roots.into_iter().for_each(|it| stores.build(flow, it));
            if stores.is_stored == before {
                break;
            }
        }
    }
    stores
}

/// Goes from the last unit to the first, and so knows for each statement the stored results that it serves.
fn store_what_cannot_move(flow: &Dataflow, is_stored: &mut [bool], is_hopeful: bool) {
    let count = is_stored.len();
    // Stored results with no captured nodes or products between them are likely to share a kernel.
    let runs = Vec::from_iter(flow.units.iter().scan(0, |run, it| {
        *run += usize::from(
            it.statement
                .as_ref()
                .is_none_or(|it| it.form == Form::Product),
        );
        Some(*run)
    }));
    let (mut served, mut sizes) = (vec![BTreeSet::<usize>::new(); count], vec![0; count]);
    let mut next_write = RangeMap::<u64, usize>::new();
    for unit in (0..count).rev() {
        let mut roots = std::mem::take(&mut served[unit]);
        if let (Some(statement), Some(&last), false) =
            (&flow.units[unit].statement, roots.last(), is_stored[unit])
        {
            let is_overwritten = statement.operands().any(|(at, it)| {
                let source = &flow.sources[unit][at];
                let is_computed = is_hopeful
                    && source.is_whole
                    && source.producers.iter().all(|&it| !is_stored[it]);
                let mut later = it
                    .view
                    .span()
                    .into_iter()
                    .flat_map(|it| next_write.overlapping(it.span()));
                !is_computed && later.any(|it| *it.1 < last)
            });
            let copies = BTreeSet::from_iter(roots.iter().map(|&it| runs[it])).len();
            let read = statement
                .operands()
                .map(|it| it.1.view.distinct_bytes())
                .sum::<u64>();
            let kept = (1 + copies as u64) * statement.out.view.distinct_bytes();
            let is_dear = read > 0
                && (copies > MOST_COPIES || (copies as u64 - 1) * read > kept + MOST_EXTRA_BYTES);
            // Each block of a product can make its one row of inputs, with the norm of that.
            let is_of_one_row = |&it: &usize| matches!(&flow.units[it].statement, Some(it) if it.form == Form::Product && it.out.view.shape[0] == 1);
            let is_reduced = statement.long_reduction().is_some()
                && (statement.out.view.numel() > 2 || !roots.iter().all(is_of_one_row));
            is_stored[unit] = is_overwritten
                || is_dear
                || is_reduced
                || statement.form == Form::Product
                || copies > 1 && statement.weight() > MOST_REPEATED && statement.elements() > 1
                || roots.iter().any(|&it| sizes[it] >= MOST_STATEMENTS);
        }
        if is_stored[unit] || flow.is_captured(unit) {
            roots = [unit].into();
            let spans = flow.units[unit]
                .writes
                .iter()
                .filter_map(|it| it.view.span());
            spans.for_each(|it| next_write.insert(it.span(), unit));
        }
        roots.iter().for_each(|&it| sizes[it] += 1);
        flow.producers(unit)
            .for_each(|it| served[it].extend(&roots));
    }
}

impl Stores {
    /// Stores more of what `root` is computed from, until its kernel is safe and wastes little.
    fn build(&mut self, flow: &Dataflow, root: usize) {
        let mut open = vec![root];
        while let Some(&root) = open.last() {
            let is_computed = |it: usize| it == root || !self.is_stored[it];
            let direct = || Vec::from_iter(flow.producers(root).filter(|&it| !self.is_stored[it]));
            let more = match body::build(flow, &[root], &is_computed) {
                Ok(bodies) => {
                    let threads = bodies[0].body.threads();
                    let wasteful = most_repeated(
                        flow,
                        root,
                        &bodies[0].computed,
                        threads,
                        INSTRUCTIONS_PER_US * LAUNCH_US,
                    );
                    let more = match wasteful {
                        None if is_slowed_by_producers(flow, root, &bodies) => direct(),
                        _ => Vec::from_iter(wasteful),
                    };
                    self.alone.insert(root, bodies);
                    more
                }
                Err(Unfit::TooLong(computed)) => {
                    let threads = flow.statement(root).out.view.numel();
                    let middle = computed
                        .keys()
                        .copied()
                        .nth(computed.len() / 2)
                        .filter(|&it| it != root);
                    most_repeated(flow, root, &computed, threads, 0.0)
                        .or(middle)
                        .map_or_else(direct, |it| vec![it])
                }
                Err(Unfit::Unsafe) => direct(),
            };
            if more.is_empty() {
                open.pop();
            }
            more.iter().for_each(|&it| self.is_stored[it] = true);
            open.extend(more);
        }
    }
}

/// Whether a reduction, which has few threads or an order of its own, had better find its operands in memory.
fn is_slowed_by_producers(flow: &Dataflow, root: usize, bodies: &[Emission]) -> bool {
    let (statement, own) = (flow.statement(root), cost(flow, bodies));
    let bytes = |it: &Statement| {
        it.operands()
            .map(|it| it.1.view.distinct_bytes())
            .max()
            .unwrap_or(0)
    };
    let storing = LAUNCH_US + 2.0 * bytes(statement) as f64 / BYTES_PER_US;
    statement.long_reduction().is_some()
        && own > LAUNCH_US + storing
        && bodies[0].computed.len() > 1
        && body::build(flow, &[root], &|it| it == root)
            .is_ok_and(|it| cost(flow, &it) + storing < own)
}

/// The latest statement that is computed many times over, if all of those waste more than `instructions`, or hold
/// each thread up.
fn most_repeated(
    flow: &Dataflow,
    root: usize,
    computed: &BTreeMap<usize, u64>,
    threads: u64,
    instructions: f64,
) -> Option<usize> {
    let (mut waste, mut serial, mut latest) = (0.0, 0, None);
    for (&unit, &times) in computed.iter().filter(|it| *it.0 != root) {
        let statement = flow.statement(unit);
        let (all, needed) = (times.saturating_mul(threads), statement.out.view.numel());
        if all > 2 * needed
            && statement.operands().count() > 0
            && statement.long_reduction().is_none()
        {
            let weight = statement.weight();
            serial += weight;
            (waste, latest) = (waste + (all - needed) as f64 * weight as f64, Some(unit));
        }
    }
    latest.filter(|_| waste > instructions || serial > MOST_REPEATED)
}
