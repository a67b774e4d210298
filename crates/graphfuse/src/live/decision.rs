//! What is to become of a graph: its optimised plan, unless something forbids a rewrite.

use graphfuse_plan::input::Input;
use graphfuse_plan::optimise::{Optimised, Options, Passes, optimise};
use graphfuse_plan::order::Cycle;
use graphfuse_plan::report::{self, Report};

use super::read::Reading;
use crate::{Error, Result};

/// Why a graph has to stay as it is.
#[derive(Clone, Copy)]
pub(super) enum Obstacle {
    Allocates,
    Aliased,
    NoClone,
}

pub(super) struct Decision {
    /// The original, if there is an obstacle.
    pub optimised: Optimised,
    obstacle: Option<Obstacle>,
}

impl Decision {
    /// `lacks_clone` says that a rewrite would have to be made in a clone, and there is none.
    pub fn new(reading: &Reading, passes: Passes, lacks_clone: bool) -> Result<Self> {
        let run = |passes| {
            let options = Options {
                passes,
                allocations: reading.places.allocations(),
                ..Options::default()
            };
            optimise(&reading.input.plan, &options).map_err(refuse)
        };
        let mut optimised = run(passes)?;
        let obstacle = match () {
            // Its own memory is not mapped yet, so what would fuse is not known.
            () if reading.allocates => Some(Obstacle::Allocates),
            () if !optimised.changed() => None,
            () if reading.places.aliased => Some(Obstacle::Aliased),
            () => lacks_clone.then_some(Obstacle::NoClone),
        };
        if obstacle.is_some() {
            optimised = run(Passes::NONE)?;
        }
        Ok(Self {
            optimised,
            obstacle,
        })
    }

    pub fn report(&self, input: Input) -> Report {
        let report = report::explain(input, &self.optimised);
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
        };
        report::left_alone(report, code, problem, help)
    }
}

/// The driver takes edges that close a cycle, and objects only when the graph is instantiated.
fn refuse(cycle: Cycle) -> Error {
    let text = cycle.to_string();
    Error::invalid(
        text.lines().next().unwrap_or_default(),
        "remove one of these edges",
    )
}
