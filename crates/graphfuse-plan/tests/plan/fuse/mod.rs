//! Generated kernels, against a model that runs one operator at a time.

mod checker;
mod compiled;
mod operators;
mod program;
mod random;
mod recorded;
mod shapes;

use std::sync::Arc;

use graphfuse_codegen::{Bytes, DType, Launch, Memory, Scalar, interpret};
use graphfuse_plan::fuse::{self, Generated, Options, Variant};
use graphfuse_plan::optimise::Origin;
use graphfuse_plan::order;
use graphfuse_plan::trace::Trace;
use graphfuse_plan::tune::Schedule;
use program::{Program, START, scramble};

/// As if each operator's first formula had matched.
fn fusion(trace: &Trace) -> fuse::Fusion {
    let matches =
        fuse::Matches::from_iter(fuse::samples(trace).into_iter().map(|it| (it, Some(0))));
    fuse::fuse(
        trace,
        &matches.into(),
        Options {
            keeps_bodies: true,
            ..Options::default()
        },
    )
}

fn fused(program: &Program) -> (Trace, Option<Arc<Variant>>) {
    let trace = Trace::new(&program.finish()).unwrap();
    let fusion = fusion(&trace);
    assert_eq!(
        (fusion.objection, &fusion.refusals[..]),
        (None, &[][..]),
        "{}",
        program.rng.get_seed()
    );
    (trace, fusion.variant)
}

fn scratch_bytes(kernels: &[Generated]) -> usize {
    kernels
        .iter()
        .map(|it| it.launch.scratch_bytes as usize)
        .fold(0, usize::max)
}

/// A program's memory, and scratch memory.
struct Memories([Memory; 2]);

impl Bytes for Memories {
    fn read(&self, address: u64, dtype: DType) -> Scalar {
        self.0[usize::from(address >= Launch::SCRATCH)].read(address, dtype)
    }

    fn write(&mut self, address: u64, value: Scalar) {
        self.0[usize::from(address >= Launch::SCRATCH)].write(address, value)
    }
}

/// Its nodes, their bodies and their rows each run in an order that `seed` picks.
fn interpreted(program: &Program, trace: &Trace, schedule: &Schedule, seed: u64) -> Memory {
    let scratch = Memory {
        start: Launch::SCRATCH,
        bytes: vec![0xff; scratch_bytes(&schedule.kernels)],
    };
    let mut memory = Memories([program.before.clone(), scratch]);
    for id in order::shuffled(&schedule.plan, seed).unwrap() {
        match schedule.origins[id.index()] {
            Origin::Kept(id) => scramble(&mut memory.0[0], &trace.operators[id.index()]),
            Origin::Generated(at) => {
                let bodies = schedule.kernels[at as usize].bodies.iter();
                let mut rows = Vec::from_iter(
                    bodies.flat_map(|body| (0..body.rows).map(move |row| (body, row))),
                );
                fastrand::Rng::with_seed(seed).shuffle(&mut rows);
                rows.into_iter()
                    .for_each(|(body, row)| interpret(body, row, &mut memory));
            }
            Origin::Join => {}
            Origin::Batch => unreachable!("no operator is called a transfer"),
        }
    }
    let [own, _] = memory.0;
    own
}

/// In every byte that the program can still see, and has written or been given.
fn assert_same_results(program: &Program, trace: &Trace, memory: &Memory, case: &str) {
    for value in trace
        .values
        .iter()
        .filter(|it| it.freed.is_none() || it.has_escaped)
    {
        let own = trace.operators.iter().filter(|it| {
            value.allocated < Some(it.times.end)
                && value.freed.is_none_or(|end| it.times.start < end)
        });
        let views = own
            .flat_map(|it| &it.writes)
            .filter(|it| value.block.span().contains(&it.start));
        let written = views.flat_map(|view| {
            view.addresses()
                .flat_map(|it| it..it + u64::from(view.item_size))
        });
        let given = value
            .block
            .span()
            .filter(|_| value.allocated.is_none() && value.freed.is_none());
        for at in written.chain(given).map(|it| (it - START) as usize) {
            let is_reused = value.freed.is_some()
                && trace.values.iter().any(|it| {
                    it.allocated > value.allocated && it.block.span().contains(&(START + at as u64))
                });
            assert!(
                is_reused || memory.bytes[at] == program.memory.bytes[at],
                "{case}: byte {at}, of {value:?}"
            );
        }
    }
}
