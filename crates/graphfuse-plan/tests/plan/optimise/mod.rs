//! The optimiser, its cost model and its checker.

mod checker;
mod cost;
pub mod generate;
mod interpret;
mod large;
mod passes;
mod patches;
mod random;
mod staying;
mod watchers;

use std::sync::Arc;

use graphfuse_plan::graph::{Kernel, Kind};
use graphfuse_plan::optimise::{Fate, Optimised, Options, Passes, Reason, optimise};
use graphfuse_plan::{Plan, Region};

use crate::graphs::bytes;

/// A page that touches no other.
fn page(number: u64) -> Region {
    bytes(number * 8192, 4096)
}

/// With all memory as one allocation.
fn options(passes: Passes) -> Options {
    Options {
        allocations: vec![bytes(0, u64::MAX)],
        ..passes.into()
    }
}

fn optimised_with(plan: &Plan, passes: Passes) -> Optimised {
    let new = optimise(plan, &options(passes)).unwrap();
    assert_eq!(new.objection, None);
    new
}

fn optimised(plan: &Plan) -> Optimised {
    optimised_with(plan, Passes::ALL)
}

/// Why the node stays, if it does.
fn reason(new: &Optimised, node: usize) -> Option<Reason> {
    match new.map.fates[node] {
        Fate::Kept { reason, .. } => Some(reason),
        _ => None,
    }
}

fn edited(mut kind: Kind, edit: impl FnOnce(&mut Kernel)) -> Kind {
    let Kind::Kernel(kernel) = &mut kind else {
        panic!("not a kernel")
    };
    edit(Arc::make_mut(kernel));
    kind
}
