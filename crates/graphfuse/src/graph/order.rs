//! Giving a plan its edges, and then to the optimiser.

use std::borrow::Cow;

use graphfuse_plan::Plan;
use graphfuse_plan::graph::Edge;
use graphfuse_plan::optimise::{self, Optimised, Passes};
use graphfuse_plan::order::{self, Cycle};

use super::level::Level;
use super::scratch::{self, Scratch};
use crate::{Error, ErrorKind, Result};

pub(super) fn cycle(cycle: Cycle) -> Error {
    Error::plain(ErrorKind::Invalid, cycle)
}

/// Orders `plan`, checks the order and optimises it. Gives the plan back unless it runs as it is.
pub(super) fn prepare(
    mut plan: Plan,
    level: &Level,
    scratch: &[Scratch],
    passes: Passes,
) -> Result<(Optimised, Option<Plan>)> {
    settle(&mut plan, level, scratch)?;
    refuse_races(&plan, level)?;
    let all_inferred = level.infers_order && level.edges.is_empty();
    if passes == Passes::NONE || all_inferred && optimise::is_futile(&plan) {
        return Ok((Optimised::untouched(plan), None));
    }
    let optimised = optimise::optimise(&plan, &passes.into()).map_err(cycle)?;
    let given = optimised.changed().then_some(plan);
    Ok((optimised, given))
}

/// Replaces the edges at every depth by those given and those inferred.
pub(super) fn settle(plan: &mut Plan, level: &Level, scratch: &[Scratch]) -> Result<()> {
    let edges = scratch::edges(plan, level, scratch)?;
    settle_level(plan, level, edges)
}

fn settle_level(plan: &mut Plan, level: &Level, mut edges: Vec<Edge>) -> Result<()> {
    for (id, item) in level.unless_flat() {
        for (index, body) in item.payload.bodies().iter().enumerate() {
            settle_level(&mut plan[id].kind.bodies_mut()[index], body, Vec::new())
                .map_err(|error| error.at(format_args!("in {}", plan.label(id))))?;
        }
    }
    edges.extend(&level.edges);
    plan.edges = edges;
    plan.edges = match level.infers_order {
        true => order::infer(plan),
        false => order::reduce(plan),
    }
    .map_err(cycle)?;
    Ok(())
}

/// Refuses two unordered nodes that touch the same bytes, one writing. Inference leaves none.
fn refuse_races(plan: &Plan, level: &Level) -> Result<()> {
    for (id, item) in level.unless_flat() {
        for (plan_inside, body) in plan[id].kind.bodies().iter().zip(item.payload.bodies()) {
            refuse_races(plan_inside, body)
                .map_err(|error| error.at(format_args!("in {}", plan.label(id))))?;
        }
    }
    if level.infers_order {
        return Ok(());
    }
    // Enabling a node must never need a new edge.
    let mut plan = Cow::Borrowed(plan);
    if plan.nodes.iter().any(|node| !node.enabled) {
        (plan.to_mut().nodes.iter_mut()).for_each(|node| node.enabled = true);
    }
    let hazards = order::hazards(&plan).map_err(cycle)?.found;
    let Some(first) = hazards.first() else {
        return Ok(());
    };
    let more = match hazards.len() - 1 {
        0 => String::new(),
        more => format!(" ({more} more such pairs follow)"),
    };
    Err(Error::invalid(
        format_args!(
            "{} and {} both touch bytes {:#x}..{:#x} and at least one writes there, but nothing orders them{more}",
            plan.label(first.first),
            plan.label(first.second),
            first.bytes.start,
            first.bytes.end
        ),
        "add an edge between the two; in a capture, make one stream wait for the other",
    ))
}
