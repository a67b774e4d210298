//! Writing a plan as DOT and as a plan file.

use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use graphfuse_plan::dot::Dot;
use graphfuse_plan::file::{self, Buffer, PlanFile};
use graphfuse_plan::graph::{Batch, Kernel, Kind};
use graphfuse_plan::{NodeId, Op, Plan, Source};

use crate::dump;
use crate::graphs::*;

fn buffer(name: &str, address: u64, bytes: u64) -> Buffer {
    Buffer {
        name: name.into(),
        bytes,
        from: None,
        address,
    }
}

fn run(ops: impl Iterator<Item = Op>) -> Vec<u8> {
    let mut memory: Vec<_> = (0..2 * MEMORY).map(|at| (at % 251) as u8).collect();
    for op in ops {
        let written: Vec<_> = match op.source() {
            Source::Memory(src) => addresses(src).map(|at| memory[at]).collect(),
            Source::Value {
                value,
                element_size,
            } => value.to_le_bytes()[..element_size.into()].into(),
        };
        for (at, &byte) in addresses(op.dst()).zip(written.iter().cycle()) {
            memory[at] = byte;
        }
    }
    memory
}

#[test]
fn a_written_plan_file_leaves_the_same_bytes() {
    let buffers = [buffer("b \"2\"", MEMORY, MEMORY), buffer("a", 0, MEMORY)];
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let mut random = || {
            let dst = random_region(rng);
            let src = placed(rng, dst.row(), dst.rows());
            let src = tile(src.start() + MEMORY, src.row(), src.rows(), src.pitch());
            let size = 1 << rng.u8(..4);
            let value = [rng.u64(..), 0x0707_0707_0707_0707][rng.usize(..2)] >> (64 - 8 * size);
            Op::fill(dst, value, size).or(Op::copy(dst, src)).unwrap()
        };
        let ops: [Op; 6] = std::array::from_fn(|_| random());
        let batch = Batch::new(&ops[1..4], 0);
        // The nodes run in the reverse of their ids, and one is disabled.
        let mut plan = unordered([
            transfer(ops[5]),
            fill(bytes(0, MEMORY), 9),
            Kind::Child(Box::new(chain([Kind::Empty, transfer(ops[4])]))),
            Kind::Batch(batch),
            transfer(ops[0]),
        ]);
        plan.edges = edges((1..5).map(|from| (from, from - 1)));
        plan.nodes[1].enabled = false;
        plan.nodes[4].name = Some("first\n\\".into());

        let text = file::write(&plan, &buffers).unwrap();
        let read = PlanFile::parse(&text, Path::new("")).unwrap();
        assert_eq!(
            run(read.ops_at(&[MEMORY, 0])),
            run(ops.into_iter()),
            "{text}"
        );
        assert_eq!(read.names[0].as_deref(), Some("first\n\\"));
    }
}

#[test]
fn what_a_plan_file_cannot_hold_is_named() {
    let one = [buffer("a", 2, 64)];
    let wide = transfer(Op::fill(bytes(8, 8), 1, 4).unwrap());
    for (kind, buffers, words) in [
        (
            barrier(),
            &one[..],
            "node 0: a plan file cannot hold this kernel",
        ),
        (fill(bytes(60, 7), 1), &one, "from 0x3c to 0x43"),
        (fill(bytes(1, 4), 1), &one, "from 0x1 to 0x5"),
        (wide, &one, "starts 6 bytes into buffer \"a\""),
        (
            Kind::Empty,
            &[one[0].clone(), one[0].clone()],
            "two buffers",
        ),
    ] {
        let message = file::write(&chain([kind]), buffers)
            .unwrap_err()
            .to_string();
        assert!(
            message.contains(words) && message.contains("\nhelp: "),
            "{message}"
        );
    }
    let empty = file::write(&Plan::default(), &[]).unwrap();
    assert!(
        PlanFile::parse(&empty, Path::new(""))
            .unwrap()
            .ops
            .is_empty()
    );
}

#[test]
fn dot_has_names_as_text_and_edge_data() {
    let kernel = Kind::Kernel(Arc::new(Kernel {
        name: "_ZN4demo5scaleIfLi4EEEvPT_S1_".into(),
        grid: [4, 2, 1],
        block: [128, 1, 1],
        ..Kernel::default()
    }));
    let mut plan = chain([fill(bytes(0x100, 4096), 7), kernel, barrier()]);
    plan[NodeId(0)].name = Some("a\"]; \\N &lt;".into());
    plan[NodeId(2)].enabled = false;
    plan.edges[1].data.kind = 1;
    let dot = Dot(&plan).to_string();
    for part in [
        r#"n0 [label="0: memset\na\"]; \\N &amp;lt;\n4 KiB of 0x7 at 0x100""#,
        r#"n1 [label="1: kernel\nscale<float, 4>\n<<<4×2, 128>>>""#,
        r#"n2 [label="2: kernel\ndisabled""#,
        "n0 -> n1;",
        r#"n1 -> n2 [style=dashed label="programmatic"];"#,
    ] {
        assert!(dot.contains(part), "{part} in {dot}");
    }
}

#[test]
fn dot_has_every_node_of_every_body() {
    let plan = dump::read("kinds.verbose").plan;
    let nodes = dump::text("kinds.verbose.dot").matches("shape=").count();
    assert_eq!(Dot(&plan).to_string().matches("fillcolor").count(), nodes);
}
