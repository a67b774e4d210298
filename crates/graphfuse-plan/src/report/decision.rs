//! What is to become of a graph, be it live or in a file: its optimised plan, unless something
//! forbids a rewrite.

use super::note::Note;
use super::side::each_plan;
use super::{Report, Verdict, explain};
use crate::graph::Kind;
use crate::input::Input;
use crate::optimise::{Optimised, Options, Passes, optimise};
use crate::order::Cycle;

/// Why a graph has to stay as it is.
#[derive(Clone, Copy, Debug)]
pub enum Obstacle {
    /// It has allocation or free nodes.
    Allocates,
    /// Two of its addresses may be one byte.
    Aliased,
    /// A rewrite would have to be made in a clone, and there is none.
    NoClone,
    /// There is no one context that new nodes would belong to.
    Contexts,
}

/// A plan to run, and why it is the original if it has to be.
pub struct Decision {
    /// The original, if there is an obstacle.
    pub optimised: Optimised,
    obstacle: Option<Obstacle>,
}

impl Decision {
    /// `obstacle` is one that the plan does not show. It counts only if there is something to rewrite.
    pub fn new(input: &Input, options: Options, obstacle: Option<Obstacle>) -> Result<Self, Cycle> {
        let mut allocates = false;
        each_plan(&input.plan, &mut |plan, _| {
            let mut kinds = plan.nodes.iter().map(|node| &node.kind);
            allocates |= kinds.any(|kind| matches!(kind, Kind::Alloc(_) | Kind::Free(_)));
        });
        let left_alone = |obstacle| {
            let optimised = optimise(&input.plan, &Passes::NONE.into())?;
            Ok(Self {
                optimised,
                obstacle,
            })
        };
        if allocates && input.is_captured {
            return left_alone(Some(Obstacle::Allocates));
        }
        let may_race = true;
        let optimised = optimise(
            &input.plan,
            &Options {
                may_race,
                ..options
            },
        )?;
        match obstacle.filter(|_| optimised.changed()) {
            None => Ok(Self {
                optimised,
                obstacle: None,
            }),
            obstacle => left_alone(obstacle),
        }
    }

    /// The report on the `input` that this was decided for.
    pub fn report(&self, input: Input) -> Report {
        let mut report = explain(input, &self.optimised);
        let (code, problem, help) = match self.obstacle {
            None => return report,
            Some(Obstacle::Allocates) => (
                "allocation_nodes",
                "the graph allocates or frees memory, so the driver lets none of its nodes or edges be removed",
                "allocate before the capture begins; in PyTorch, use the default allocator in place of backend:cudaMallocAsync",
            ),
            Some(Obstacle::Aliased) => (
                "aliased_memory",
                "its fills and copies reach the same physical memory through two mappings, so their addresses do not show which of them overlap",
                "use one mapping of that memory in the graph",
            ),
            Some(Obstacle::NoClone) => (
                "not_cloneable",
                "the driver cannot clone the graph, as with any that has a conditional node, and updating through the original handles needs a clone",
                "if you need no updates, optimise the graph in place and instantiate it yourself",
            ),
            Some(Obstacle::Contexts) => (
                "contexts",
                "its kernels run in several contexts of one GPU, or in one that is neither primary nor green, and the driver does not say where its fills and copies run",
                "capture each context's work in a graph of its own",
            ),
        };
        report.verdict = Verdict::NotOptimised;
        report.blockers = vec![Note::new(code, Vec::new(), problem.to_owned()).help(help)];
        report
    }
}
