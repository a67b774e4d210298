//! Cutting a trace into windows, within each of which work may be reordered and fused.

use std::collections::HashMap;
use std::ops::Range;

use super::units::{Lowered, Refusal};
use crate::NodeId;
use crate::ir::statement::Unit;
use crate::trace::{Trace, ValueId};

/// Some passes take time by the square of a window's units, where those all write one value.
const MOST_UNITS: usize = 8192;

/// Consecutive groups of one segment.
#[derive(Default)]
pub(super) struct Window {
    pub segment: usize,
    pub units: Vec<Unit>,
    /// For each unit: its group, and which of that one's nodes stay.
    pub groups: Vec<(NodeId, Range<usize>)>,
}

pub(super) struct Windows {
    pub all: Vec<Window>,
    /// For each value, whether only one window can see its bytes.
    pub is_private: Vec<bool>,
    /// By the operators' indices.
    pub refusals: Vec<(usize, Refusal)>,
}

/// Only an operator that `may_fuse` becomes statements.
pub(super) fn cut(
    trace: &Trace,
    segments: &[Vec<NodeId>],
    lowered: &[Lowered],
    may_fuse: &dyn Fn(usize) -> bool,
) -> Windows {
    let (mut all, mut refusals, mut homes) =
        (Vec::<Window>::new(), Vec::new(), vec![None; lowered.len()]);
    for (segment, members) in segments.iter().enumerate() {
        for &id in members {
            if all
                .last()
                .is_none_or(|it| it.segment != segment || it.units.len() >= MOST_UNITS)
            {
                all.push(Window {
                    segment,
                    ..Window::default()
                });
            }
            let (group, home) = (&trace.groups[id.index()], all.len() - 1);
            let window = &mut all[home];
            group
                .operators
                .iter()
                .for_each(|&it| homes[it] = Some(home));
            let only = Some(&group.operators).filter(|it| it.len() == 1 && may_fuse(it[0]));
            let formulas = only.map(|it| (it[0], &lowered[it[0]].formulas));
            let is_chain = || {
                group
                    .edges
                    .iter()
                    .map(|it| [it.from, it.to])
                    .eq(group.nodes.windows(2).map(|it| [it[0], it[1]]))
            };
            if let Some((_, Ok(formulas))) = formulas
                && (formulas.kept_nodes.is_empty() || is_chain())
            {
                window.units.extend(formulas.units.iter().cloned());
                window
                    .groups
                    .resize(window.units.len(), (id, formulas.kept_nodes.clone()));
                continue;
            }
            refusals.extend(formulas.and_then(|(at, it)| Some((at, (*it.as_ref().err()?)?))));
            let captured = || group.operators.iter().map(|&it| &lowered[it].captured);
            window.units.push(Unit {
                statement: None,
                reads: captured().flat_map(|it| &it.reads).cloned().collect(),
                writes: captured().flat_map(|it| &it.writes).cloned().collect(),
            });
            window.groups.push((id, 0..group.nodes.len()));
        }
    }
    Windows {
        all,
        is_private: private_values(trace, lowered, &homes),
        refusals,
    }
}

/// `homes` has each operator's window. A barrier may read whatever is alive when it runs.
fn private_values(trace: &Trace, lowered: &[Lowered], homes: &[Option<usize>]) -> Vec<bool> {
    let barriers = trace
        .operators
        .iter()
        .zip(&trace.accesses)
        .filter(|it| it.1.is_err());
    let barriers = Vec::from_iter(barriers.map(|it| &it.0.times));
    let mut is_private = Vec::from_iter(trace.values.iter().map(|value| {
        let next = barriers.get(barriers.partition_point(|it| Some(it.end) <= value.allocated));
        value.is_temporary() && next.is_none_or(|it| Some(it.start) > value.freed)
    }));
    // Those of the operators' partial results.
    is_private.resize(trace.values.len() + lowered.len(), true);
    let mut seen_in = HashMap::<ValueId, _>::new();
    for (Lowered { captured, .. }, &home) in lowered.iter().zip(homes) {
        for value in captured
            .reads
            .iter()
            .chain(&captured.writes)
            .filter_map(|it| it.value)
        {
            is_private[value] &= home.is_some() && *seen_in.entry(value).or_insert(home) == home;
        }
    }
    is_private
}
