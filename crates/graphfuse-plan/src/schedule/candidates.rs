//! The wirings that are worth timing.

use super::trace::Trace;
use super::wiring::Wiring;
use crate::Plan;
use crate::graph::Kind;
use crate::optimise::{Optimised, Options, Passes, Strategy, optimise};

/// A checked rewrite of a trace.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// What the driver's graph becomes.
    pub wiring: Wiring,
    pub(crate) optimised: Optimised,
    pub(super) options: Options,
}

const fn strategy(
    branches: usize,
    crossing: f64,
    patience: f64,
    reserves: bool,
) -> Option<Strategy> {
    Some(Strategy {
        branches,
        crossing,
        patience,
        reserves,
    })
}

/// The layout, whether it fuses, and whether its longest path is urgent. The likeliest to win is first.
const TRIED: [(Option<Strategy>, bool, bool); 8] = [
    (strategy(4, 1.0, 0.5, true), true, true),
    (strategy(2, 1.0, 0.5, true), true, false),
    (strategy(4, 1.0, 1.0, false), true, false),
    (strategy(2, 2.0, 1.0, false), true, false),
    (strategy(8, 1.0, 0.5, true), true, false),
    (strategy(3, 3.0, 0.5, true), true, false),
    (strategy(4, 1.0, 0.5, true), false, false),
    (strategy(1, 0.0, 0.0, false), true, false),
];

impl Trace {
    /// The different rewrites that the cost model gives a chance.
    pub fn candidates(&self) -> Vec<Candidate> {
        let mut candidates: Vec<Candidate> = Vec::new();
        for (strategy, fuses, is_urgent) in TRIED {
            let found = self.candidate(strategy, fuses, is_urgent);
            candidates
                .extend(found.filter(|new| candidates.iter().all(|it| it.wiring != new.wiring)));
        }
        candidates
    }

    /// Without a strategy, it is what the optimiser trusts without timing.
    pub fn candidate(
        &self,
        strategy: Option<Strategy>,
        fuses: bool,
        is_urgent: bool,
    ) -> Option<Candidate> {
        let passes = match fuses {
            true => Passes::ALL,
            false => Passes {
                spread: true,
                tidy: true,
                ..Passes::NONE
            },
        };
        let options = Options {
            allocations: self.allocations.clone(),
            may_race: true,
            strategy,
            ..passes.into()
        };
        self.rewrite(&self.plan, options, is_urgent)
    }

    /// `plan` has the nodes and edges of the operators' plan, though it may say less of them.
    pub(super) fn rewrite(
        &self,
        plan: &Plan,
        options: Options,
        is_urgent: bool,
    ) -> Option<Candidate> {
        let optimised = optimise(plan, &options)
            .ok()
            .filter(|it| !it.map.segments.is_empty())?;
        let (mut wiring, parts) = self.expand(&optimised.plan, &optimised.map);
        let has_priority =
            |kind: &Kind| matches!(kind, Kind::Kernel(it) if it.attributes.priority != 0);
        if is_urgent && !self.graph.nodes.iter().any(|node| has_priority(&node.kind)) {
            let branched = optimised
                .map
                .segments
                .iter()
                .filter(|it| it.branches.len() > 1);
            let nodes = branched
                .flat_map(|it| &it.branches[0])
                .flat_map(|id| &parts[id.index()]);
            wiring.urgent = nodes
                .copied()
                .filter(|&id| matches!(wiring.plan[id].kind, Kind::Kernel(_)))
                .collect();
        }
        Some(Candidate {
            wiring,
            optimised,
            options,
        })
    }
}
