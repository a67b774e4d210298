//! The optimiser, its cost model and its checker.

mod checker;
mod cost;
mod generate;
mod interpret;
mod passes;
mod patches;
mod random;
mod staying;

use std::sync::Arc;

use graphfuse_plan::graph::{Kernel, Kind};
use graphfuse_plan::optimise::{Fate, Optimised, Options, Reason, optimise};
use graphfuse_plan::{Plan, Region};

use crate::graphs::bytes;

/// A page that touches no other.
fn page(number: u64) -> Region {
    bytes(number * 8192, 4096)
}

fn optimised_with(plan: &Plan, options: impl Into<Options>) -> Optimised {
    let new = optimise(plan, &options.into()).unwrap();
    assert_eq!(new.objection, None);
    new
}

fn optimised(plan: &Plan) -> Optimised {
    optimised_with(plan, Options::default())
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
