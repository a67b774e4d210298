//! The generated CUDA C, compiled for the host by `$CXX` or `c++`, which also checks each vector's alignment.
#![cfg(target_os = "linux")]

use std::fmt::Write as _;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use graphfuse_codegen::PRELUDE;
use graphfuse_plan::optimise::Origin;

use super::program::{Program, START, scramble};
use super::{assert_same_results, fused, random, scratch_bytes, shapes};

const HOST: &str = include_str!("../../../../graphfuse-stand-in/src/host.hpp");

fn check(programs: &[Program]) {
    let all = Vec::from_iter(
        programs
            .iter()
            .map(|it| (it, fused(it)))
            .filter_map(|(it, (trace, variant))| Some((it, trace, variant?))),
    );
    let (mut source, mut table) = (
        [HOST, include_str!("main.hpp"), PRELUDE].concat(),
        String::new(),
    );
    // Scratch memory follows a program's own.
    let end = |it: &Program| it.before.bytes.len().next_multiple_of(256);
    let launches = all.iter().flat_map(|it| {
        it.2.kernels
            .iter()
            .map(|kernel| (&kernel.launch, end(it.0)))
    });
    for (at, (it, end)) in launches.enumerate() {
        source += &it.definition(&format!("k{at}"));
        let words = String::from_iter(
            it.argument(START + end as u64)
                .iter()
                .map(|it| format!("{it}ull,")),
        );
        _ = writeln!(
            table,
            "{{[] {{ k{at}({{{{{words}}}}}); }}, {}, {}, {}}},",
            it.blocks,
            it.threads,
            it.code.contains("__shfl") || it.shared_bytes > 0
        );
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("kernels.cpp"),
        format!("{source}const Launch LAUNCHES[] = {{{table}}};"),
    )
    .unwrap();
    let mut compiler = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()));
    compiler.args([
        "-std=c++17",
        "-w",
        "-ffp-contract=off",
        "-fsanitize=alignment",
        "-fsanitize-undefined-trap-on-error",
        "kernels.cpp",
    ]);
    assert!(
        compiler
            .current_dir(&folder)
            .status()
            .expect("this test needs a C++ compiler")
            .success()
    );

    let mut host = Command::new(folder.path().join("a.out"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut requests, mut answers, mut number) =
        (host.stdin.take().unwrap(), host.stdout.take().unwrap(), 0);
    for (case, (program, trace, variant)) in all.iter().enumerate() {
        let mut memory = program.before.clone();
        memory
            .bytes
            .resize(end(program) + scratch_bytes(&variant.kernels), 0xff);
        for origin in &variant.origins {
            match origin {
                Origin::Kept(id) => scramble(&mut memory, &trace.operators[id.index()]),
                Origin::Generated(_) => {
                    let head = [number, START, memory.bytes.len() as u64].map(u64::to_ne_bytes);
                    requests
                        .write_all(&[head.as_flattened(), &memory.bytes].concat())
                        .unwrap();
                    answers
                        .read_exact(&mut memory.bytes)
                        .unwrap_or_else(|_| panic!("a kernel of case {case} has faulted"));
                    number += 1;
                }
                _ => {}
            }
        }
        assert_same_results(program, trace, &memory, &format!("case {case}"));
    }
    drop(requests);
    assert!(host.wait().unwrap().success() && number >= programs.len() as u64);
}

#[test]
fn random_programs_leave_the_same_bytes_when_compiled() {
    check(&Vec::from_iter(
        (0..random::seeds() / 4).map(random::program),
    ));
}

#[test]
fn each_way_of_sharing_threads_leaves_the_same_bytes_when_compiled() {
    check(&shapes::large());
}

#[test]
fn sums_of_any_length_and_alignment_leave_the_same_bytes_when_compiled() {
    check(&shapes::sums());
}

#[test]
fn norms_and_products_leave_the_same_bytes_when_compiled() {
    check(&shapes::norms_and_products());
}
