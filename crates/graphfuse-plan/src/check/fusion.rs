//! Confirming that launches of generated kernels leave what the units that they replace would.
//!
//! For all threads, it confirms that each access lies within a tensor that its launch claims, that units which share
//! bytes keep their order, and that nothing else can see a result that is not stored. For a few rows of threads in each
//! body, it also runs the code, and compares that with the statements taken one element at a time.

use std::collections::HashMap;

use graphfuse_codegen::{Access, Body, DType, Step, Value};

use super::elements::Elements;
use super::{Fault, Verdict};
use crate::ir::parallel;
use crate::ir::statement::{Touch, Unit};
use crate::{NodeId, View};

/// One launch.
pub struct Claim<'a> {
    /// The units whose results it leaves in memory.
    pub stored: &'a [usize],
    /// All that its bodies read from memory, each with the unit that it is read for.
    pub reads: Vec<(usize, &'a View)>,
    /// None if it is one unit of captured nodes.
    pub bodies: Vec<&'a Body>,
}

/// `claims` run in turn. Nothing after them can see a value that `is_private`. An objection's node is a unit's index.
pub fn fusion(units: &[Unit], is_private: &[bool], claims: &[Claim<'_>]) -> Verdict {
    let mut turns = vec![None; units.len()];
    for (turn, claim) in claims.iter().enumerate() {
        for &unit in claim.stored {
            let fits = units
                .get(unit)
                .is_some_and(|it| it.statement.is_some() != claim.bodies.is_empty());
            Fault::Map.unless(fits && turns[unit].replace(turn).is_none(), None)?;
        }
    }
    unseen(units, is_private, &turns)?;
    in_order(units, claims)?;
    let elements = Elements::new(units, &turns);
    let generated = Vec::from_iter(
        claims
            .iter()
            .enumerate()
            .filter(|it| !it.1.bodies.is_empty()),
    );
    let confirm = |&(turn, claim): &(usize, &Claim<'_>)| {
        let at = NodeId(claim.stored[0] as u32);
        let written = Vec::from_iter(claim.stored.iter().map(|&it| &units[it].writes[0].view));
        let read = Vec::from_iter(claim.reads.iter().map(|it| it.1));
        for body in &claim.bodies {
            Fault::Kernel.unless(is_in_bounds(body, &read, &written), at)?;
            Fault::Kernel.unless(elements.agree_with(body, turn, claim.stored), at)?;
        }
        Fault::Kernel.unless(elements.are_all_stored(&claim.bodies, claim.stored), at)
    };
    parallel::map(&generated, confirm).into_iter().collect()
}

/// A unit that is not stored is a statement, whose bytes are overwritten or private, and no captured node's to see.
fn unseen(units: &[Unit], is_private: &[bool], turns: &[Option<usize>]) -> Verdict {
    let mut later = HashMap::<_, Vec<(&Unit, &Touch)>>::new();
    for (at, unit) in units.iter().enumerate().rev() {
        if turns[at].is_none() {
            let write = unit
                .writes
                .first()
                .filter(|_| unit.statement.is_some())
                .ok_or(Fault::Changed.at(NodeId(at as u32)))?;
            let mut is_hidden = write.value.is_some_and(|it| is_private[it]);
            let later = later.get(&write.value).map_or(&[][..], |it| it);
            for (place, (other, touch)) in later.iter().enumerate().rev() {
                let is_covered = || {
                    later[place..]
                        .iter()
                        .any(|it| it.0.surely_writes(&touch.view))
                };
                let is_seen =
                    other.statement.is_none() && touch.view.overlaps(&write.view) && !is_covered();
                if is_seen || other.surely_writes(&write.view) {
                    is_hidden = !is_seen;
                    break;
                }
            }
            Fault::LiveWrite.unless(is_hidden, NodeId(at as u32))?;
        }
        let reads = unit.reads.iter().filter(|_| unit.statement.is_none());
        reads
            .chain(&unit.writes)
            .for_each(|it| later.entry(it.value).or_default().push((unit, it)));
    }
    Ok(())
}

/// Two launches that share bytes, one writing, touch them in the order of their units.
fn in_order(units: &[Unit], claims: &[Claim<'_>]) -> Verdict {
    let mut touches = Vec::new();
    for (turn, claim) in claims.iter().enumerate() {
        let mut add = |at: usize, view, writes| {
            touches.extend(View::span(view).map(|span| (span, at, turn, writes, view)))
        };
        claim
            .reads
            .iter()
            .for_each(|&(at, view)| add(at, view, false));
        for &at in claim.stored {
            let reads = units[at].reads.iter().filter(|_| claim.bodies.is_empty());
            reads.for_each(|it| add(at, &it.view, false));
            units[at]
                .writes
                .iter()
                .for_each(|it| add(at, &it.view, true));
        }
    }
    touches.sort_by_key(|it| it.0.start());
    for (place, &(span, at, turn, writes, view)) in touches.iter().enumerate() {
        for &(_, other, their_turn, they_write, theirs) in touches[place + 1..]
            .iter()
            .take_while(|it| it.0.start() < span.end())
        {
            let is_swapped = turn != their_turn && (at < other) != (turn < their_turn);
            Fault::Race.unless(
                !(is_swapped && (writes || they_write) && view.overlaps(theirs)),
                NodeId(at as u32),
            )?;
        }
    }
    Ok(())
}

fn is_in_bounds(body: &Body, read: &[&View], written: &[&View]) -> bool {
    let mut checked = HashMap::new();
    let lies_in = |access: &Access, dtype: DType, views: &[&View], more: u64| {
        let (size, (low, high)) = (i128::from(dtype.size()), access.element.range());
        let high = high
            + (more
                + access
                    .lookup
                    .map_or(0, |(_, [stride, count])| stride * (count - 1))) as i64;
        let mut spans = views.iter().filter_map(|it| it.span());
        spans.any(|it| {
            i128::from(it.start()) <= i128::from(low) * size
                && (i128::from(high) + 1) * size <= i128::from(it.end())
        })
    };
    let mut is_inside = true;
    let mut constants = HashMap::new();
    body.each(|step, _| {
        match step {
            Step::Let(to, Value::Constant(it)) => _ = constants.insert(*to, it.bits),
            Step::Let(to, Value::Apply(op, all)) if op.may_fail() => {
                _ = checked.insert(*to, constants.get(&all[1]).copied())
            }
            Step::Let(to, Value::Load(it)) => {
                is_inside &= lies_in(it, body.registers[*to], read, 0)
            }
            Step::Let(_, Value::Product(it)) => {
                is_inside &= lies_in(
                    &it.weights,
                    it.dtype,
                    read,
                    (it.columns - 1) * it.pitch + it.depth - 1,
                )
            }
            Step::Stage(at, ..) => {
                is_inside &= body
                    .product()
                    .is_some_and(|it| at.is_within(it.inputs * it.depth) == Some(true))
            }
            Step::Store(to, it, _) => is_inside &= lies_in(to, body.registers[*it], written, 0),
            _ => {}
        }
        if let Step::Let(_, Value::Load(it)) | Step::Store(it, ..) = step {
            is_inside &= it
                .lookup
                .is_none_or(|(index, [_, count])| checked.get(&index) == Some(&Some(count)));
        }
    });
    is_inside
}
