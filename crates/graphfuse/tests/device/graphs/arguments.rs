//! Kernels with many buffers, with empty ones, and with none.

use graphfuse::{Device, In, InOut, Launch, Module};

use super::kit::{Kit, in_place, one, refused, run};
use crate::Outcome;

tests! {
    Both: [each_of_many_buffers_is_ordered_and_checked, an_empty_buffer_orders_nothing],
}

/// `x = a + b + k`, and `y = c + d`.
const SUMS: &str = ".version 7.0
.target sm_70
.address_size 64
.visible .entry sums(
    .param .u64 a, .param .u64 x, .param .u32 k, .param .u64 b,
    .param .u64 c, .param .u64 y, .param .u64 d
) {
    .reg .u64 %p;
    .reg .u32 %sum, %term;
    ld.param.u32 %sum, [k];
    ld.param.u64 %p, [a]; ld.u32 %term, [%p]; add.u32 %sum, %sum, %term;
    ld.param.u64 %p, [b]; ld.u32 %term, [%p]; add.u32 %sum, %sum, %term;
    ld.param.u64 %p, [x]; st.u32 [%p], %sum;
    ld.param.u64 %p, [c]; ld.u32 %sum, [%p];
    ld.param.u64 %p, [d]; ld.u32 %term, [%p]; add.u32 %sum, %sum, %term;
    ld.param.u64 %p, [y]; st.u32 [%p], %sum;
    ret;
}
.visible .entry idle() { ret; }
";

fn each_of_many_buffers_is_ordered_and_checked(device: &Device) -> Outcome {
    type Term = In<u32>;
    let sums = Module::from_ptx(SUMS)
        .kernel::<(Term, InOut<u32>, u32, Term, Term, InOut<u32>, Term)>("sums")
        .require("each has one element", |_, (a, x, _, b, c, y, d)| {
            [a.len(), x.len(), b.len(), c.len(), y.len(), d.len()] == [1; 6]
        })
        .cpu(|_, (a, x, k, b, c, y, d)| (x[0], y[0]) = (a[0] + b[0] + k, c[0] + d[0]));
    // SAFETY: it touches one element of each.
    let sums = unsafe { sums.declare(device) }?;
    let (all, launch) = (device.alloc::<u32>(6)?, Launch::new(1, 1));
    let parts = [0, 1, 2, 3, 4, 5].map(|at| all.slice(at..=at).unwrap());
    let [a, x, b, c, y, d] = &parts;

    let (other, mut edges) = (device.alloc::<u32>(1)?, Vec::new());
    for part in &parts {
        let [mut reads, mut writes] = [device.graph(), device.graph()];
        reads.copy(&other, part)?;
        writes.zero(part)?;
        edges.push([reads, writes].map(|mut graph| {
            graph.kernel(&sums, launch, (a, x, 0, b, c, y, d)).unwrap();
            graph.to_dot().unwrap().matches("->").count()
        }));
    }
    assert_eq!(edges, [[0, 1], [1, 1], [0, 1], [0, 1], [1, 1], [0, 1]]);

    let mut graph = device.graph();
    let aliased = graph.kernel(&sums, launch, (a, x, 0, b, c, y, x));
    refused(aliased, &["argument 6", "shares bytes with argument 1"]);
    let node = graph.kernel(&sums, launch, (a, x, 100, b, c, y, d))?;
    let mut step = graph.build()?;
    all.upload(&[1, 0, 2, 4, 0, 8])?;
    assert_eq!(run(&mut step, &all)?, [1, 103, 2, 4, 12, 8]);
    in_place(step.kernel(node, &sums, launch, (a, x, 200, b, c, y, d)));
    assert_eq!(run(&mut step, &all)?, [1, 203, 2, 4, 12, 8]);
    in_place(step.kernel(node, &sums, launch, (a, x, 200, b, c, y, a)));
    assert_eq!(run(&mut step, &all)?, [1, 203, 2, 4, 5, 8]);
    Ok(())
}

fn an_empty_buffer_orders_nothing(device: &Device) -> Outcome {
    let idle = Module::from_ptx(SUMS).kernel::<()>("idle").cpu(|_, ()| {});
    // SAFETY: it touches no memory.
    let (idle, kit) = (unsafe { idle.declare(device) }?, Kit::new(device)?);
    let (x, mut graph) = (device.upload(&[1u32, 2])?, device.graph());
    let nothing = x.slice(1..1)?;
    graph.kernel(&kit.bump, one(), (&x, 2, 1))?;
    let empty = graph.kernel(&kit.mix, one(), (&nothing, &nothing, 0, 1))?;
    let bare = graph.kernel(&idle, one(), ())?;
    assert_eq!(graph.to_dot()?.matches("->").count(), 0);
    let mut step = graph.build()?;
    in_place(step.kernel(empty, &kit.mix, one(), (&nothing, &nothing, 0, 2)));
    in_place(step.kernel(bare, &idle, one(), ()));
    assert_eq!(run(&mut step, &x)?, [6, 11]);
    step.kernel(empty, &kit.mix, one(), (&x, &nothing, 0, 2))?;
    assert_eq!(step.to_dot().matches("->").count(), 1);
    assert_eq!(run(&mut step, &x)?, [31, 56]);
    Ok(())
}
