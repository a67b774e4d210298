//! Replacing operators' kernels by generated ones that leave the same bits.
//!
//! Each operator with a formula becomes statements. Those whose results something needs are stored, and the others
//! are computed where they are used. Stored ones are grouped into launches, which the checker then confirms.

// Each imports only those above it.

mod statement;

mod lower;

mod sample;

mod parts;

mod dataflow;

mod threads;

mod emit;

mod cost;

mod body;

mod stores;

mod group;

mod units;

mod windows;

mod variant;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use graphfuse_codegen::Body;
use rangemap::RangeSet;

pub use crate::ir::statement::{Form, Statement, Tensor, Touch, Unit};
pub use lower::{Nodes, has_formula};
pub use parts::{Relaunch, relaunches, samples};
pub use sample::{Matches, Sample};
pub use units::Refusal;
pub use variant::{Fusion, Generated, Variant};

use crate::check::{self, Objection};
use crate::graph::Accesses;
use crate::ir::parallel;
use crate::optimise::Freedom;
use crate::trace::{Effect, Trace, Value};
use crate::{NodeId, Region, View};
use dataflow::Dataflow;
use group::Group;
use variant::Turn;
use windows::Window;

/// With more fills and copies that fuse with nothing, the optimiser's batches do better than generated kernels.
const MOST_LONE_TRANSFERS: usize = 96;

/// What only tests and searches for a fault ask for.
#[derive(Clone, Copy, Default)]
pub struct Options {
    /// The operators from this index on keep their kernels.
    pub end: Option<usize>,
    /// Whether each generated kernel keeps its bodies, for the interpreter.
    pub keeps_bodies: bool,
}

/// Fuses the operators whose formulas have matched.
pub fn fuse(trace: &Trace, matches: &Arc<Matches>, options: Options) -> Fusion {
    let mut segments = Freedom::of(&trace.plan)
        .expect("a trace has no cycle")
        .segments();
    segments.retain(|members| {
        members
            .iter()
            .all(|id| !trace.groups[id.index()].operators.is_empty())
    });
    let (lowered, mut batched) = (units::lower_all(trace, matches), BTreeSet::new());
    let (windows, launches) = loop {
        let windows = windows::cut(trace, &segments, &lowered, &|it| {
            options.end.is_none_or(|end| it < end) && !batched.contains(&it)
        });
        let launches = parallel::map(&windows.all, |it| launches(it, &windows.is_private));
        let lone =
            windows.all.iter().zip(&launches).flat_map(|(window, it)| {
                lone_transfers(trace, window, it.as_deref().unwrap_or(&[]))
            });
        match Vec::from_iter(lone) {
            lone if lone.len() > MOST_LONE_TRANSFERS && batched.is_empty() => batched.extend(lone),
            _ => break (windows, launches),
        }
    };

    let mut fusion = Fusion {
        refusals: windows.refusals,
        ..Fusion::default()
    };
    let (mut turns, mut is_fused) = (
        Vec::from_iter(segments.iter().map(|_| Vec::new())),
        vec![false; segments.len()],
    );
    let mut unstored = RangeSet::new();
    for (window, launches) in windows.all.iter().zip(launches) {
        let turns = &mut turns[window.segment];
        match launches {
            Ok(launches) => {
                is_fused[window.segment] |= window.units.iter().any(|it| it.statement.is_some());
                let stored = BTreeSet::from_iter(launches.iter().flat_map(|it| &it.roots).copied());
                let others = window
                    .units
                    .iter()
                    .enumerate()
                    .filter(|it| !stored.contains(&it.0));
                unstored.extend(
                    others
                        .filter_map(|it| it.1.writes[0].view.span())
                        .map(|it| it.span()),
                );
                turns.extend(launches.iter().map(|it| turn(trace, window, it, options)));
            }
            Err(objection) => {
                let node = objection
                    .node
                    .map(|it| trace.groups[window.groups[it.index()].0.index()].nodes[0]);
                fusion
                    .objection
                    .get_or_insert(Objection { node, ..objection });
                let groups = window.groups.chunk_by(|a, b| a.0 == b.0).map(|it| it[0].0);
                turns.extend(
                    groups.map(|id| {
                        Turn::Captured(id, 0..trace.groups[id.index()].nodes.len(), None)
                    }),
                );
            }
        }
    }
    if is_fused.contains(&true) {
        let turns = turns
            .into_iter()
            .zip(is_fused)
            .map(|it| it.1.then_some(it.0))
            .collect();
        let variant = variant::assemble(trace, &segments, turns).ok();
        fusion.variant = variant.map(|it| {
            Arc::new(Variant {
                leftovers: leftovers(trace, &lowered, &unstored),
                matches: matches.clone(),
                ..it
            })
        });
    }
    fusion
}

/// In an order that the checker has confirmed. An objection's node is the index of a unit.
fn launches(window: &Window, is_private: &[bool]) -> Result<Vec<Group>, Objection> {
    let flow = Dataflow::new(&window.units, |it| is_private[it]);
    let groups = group::group(&flow, stores::choose(&flow));
    let claims = Vec::from_iter(groups.iter().map(|it| {
        check::Claim {
            stored: &it.roots,
            reads: it
                .loads()
                .map(|at| (at.0, cost::operand(&window.units, at)))
                .collect(),
            bodies: it.bodies.iter().map(|it| &it.body).collect(),
        }
    }));
    check::fusion(&window.units, is_private, &claims)?;
    Ok(groups)
}

fn operator_of(trace: &Trace, window: &Window, unit: usize) -> usize {
    trace.groups[window.groups[unit].0.index()].operators[0]
}

/// The fills and copies that have a body to themselves.
fn lone_transfers<'a>(
    trace: &'a Trace,
    window: &'a Window,
    launches: &'a [Group],
) -> impl Iterator<Item = usize> {
    let alone = launches
        .iter()
        .flat_map(|it| &it.bodies)
        .filter(|it| it.computed.len() == 1);
    let operators = alone
        .flat_map(|it| it.computed.keys())
        .map(|&it| operator_of(trace, window, it));
    operators.filter(|&it| trace.operators[it].effect != Effect::Opaque)
}

fn turn(trace: &Trace, window: &Window, group: &Group, options: Options) -> Turn {
    let [reads, writes] = group
        .views(&window.units)
        .map(|all| all.into_iter().filter_map(View::span));
    let accesses = Box::new(Accesses::new(reads, writes));
    if group.bodies.is_empty() {
        let (id, nodes) = window.groups[group.roots[0]].clone();
        let is_part = nodes.len() < trace.groups[id.index()].nodes.len();
        return Turn::Captured(id, nodes, is_part.then_some(accesses));
    }
    let computed = group.bodies.iter().flat_map(|it| it.computed.keys());
    Turn::Generated(
        group.launch(),
        group
            .bodies
            .iter()
            .filter(|_| options.keeps_bodies)
            .map(|it| it.body.clone())
            .collect(),
        computed.map(|&it| operator_of(trace, window, it)).collect(),
        accesses,
    )
}

/// See [`Variant::leftovers`].
fn leftovers(
    trace: &Trace,
    lowered: &[units::Lowered],
    unstored: &RangeSet<u64>,
) -> Vec<(Option<NodeId>, Region)> {
    let (mut first_users, mut barriers) = (HashMap::new(), BTreeSet::new());
    for (id, group) in trace.plan.ids().zip(&trace.groups) {
        for &at in &group.operators {
            let Unit { reads, writes, .. } = &lowered[at].captured;
            reads
                .iter()
                .chain(writes)
                .filter_map(|it| it.value)
                .for_each(|it| _ = first_users.entry(it).or_insert(id));
            barriers.extend(
                trace.accesses[at]
                    .is_err()
                    .then_some((trace.operators[at].times.end, id)),
            );
        }
    }
    let leftover = |(at, value): (usize, &Value)| {
        let barrier = barriers
            .range((value.allocated? + 1, NodeId(0))..)
            .next()
            .map(|it| it.1);
        let is_reused = value.freed.is_none() && unstored.overlaps(&value.block.span());
        is_reused.then(|| {
            (
                first_users
                    .get(&at)
                    .copied()
                    .into_iter()
                    .chain(barrier)
                    .min(),
                value.block,
            )
        })
    };
    trace
        .values
        .iter()
        .enumerate()
        .filter_map(leftover)
        .collect()
}

/// The body that carries out one statement by itself.
pub fn body_alone(statement: &Statement) -> Option<Body> {
    let units = [Unit::alone(statement.clone())?];
    Some(
        body::build(&Dataflow::new(&units, |_| false), &[0], &|it| it == 0)
            .ok()?
            .pop()?
            .body,
    )
}
