use std::process::Command;

use super::{Class, Outline, Ptx};

const HEAD: &str = ".version 7.0\n.target sm_70\n.address_size 64\n";

fn kernel(before: &str, body: &str) -> String {
    format!("{HEAD}{before}\n.visible .entry k(.param .u64 p)\n{{\n{body}\nret;\n}}\n")
}

fn words(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

#[test]
fn parameters_are_read_however_they_are_spelt() {
    let text = ".entry ab(.param .u8 x) {} .entry a (.param .f32 x, // one, (
        .param .align 8 .b8 y [24], .param .u64 .ptr .global .align 16 z, /* .param .u8 no, */ .param.s16 w,
        .param .b64 u, .param .u64 v) .maxntid 8, 4 .minnctapersm 2
        { ld.param.b64 %rd1, [u]; ld.param.u64 %rd2, [v]; mov.u64 %rd2, %rd1; cvta.to.global.u64 %rd3, %rd2; }
        .entry bare { ret; } .entry cut(.param .u8 x) { ret;";
    let kernels = Outline::of(text).kernels;
    let found = Vec::from_iter(
        kernels["a"]
            .parameters
            .iter()
            .flatten()
            .map(|it| (it.size, it.class)),
    );
    use Class::*;
    assert_eq!(
        found,
        [
            (4, Float),
            (24, Unknown),
            (8, Pointer),
            (2, Integer),
            (8, Unknown),
            (8, Integer)
        ]
    );
    assert_eq!(
        (kernels["a"].most_threads, kernels["ab"].most_threads),
        (Some(32), None)
    );
    assert_eq!(kernels["bare"].parameters, Some(Vec::new()));
    assert!(!kernels.contains_key("cut"));
}

#[test]
fn the_wait_comes_first_and_no_load_can_pass_it() {
    let others = ".visible .entry other() { shfl.bfly.b32 a, b, 1, 31; }\n.func f() { ld.global .nc.u8 a, [b]; }";
    let text = kernel(
        others,
        "ldu.global.u32 a, [ldu]; // ld.global.nc\n{ ld.global.nc.L1::evict_last.v2.f32 {a, b}, [c]; }",
    );
    let expected = ".version 7.8 .target sm_90 .address_size 64 .func f() { ld.global .u8 a, [b]; }
        .visible .entry k(.param .u64 p) { griddepcontrol.wait; ld.global.u32 a, [ldu]; // ld.global.nc
        { ld.global.L1::evict_last.v2.f32 {a, b}, [c]; } ret; }";
    assert_eq!(
        words(&Ptx::new(&text).with_wait("k").unwrap()),
        words(expected)
    );

    let saved = format!("\u{feff}{}", text.replace('\n', "\r\n").replace(' ', "\t"));
    let waiting = Ptx::new(&saved).with_wait("k").unwrap();
    assert_eq!(words(&waiting), format!("\u{feff}{}", words(expected)));

    let newer = text.replace("7.0", "8.7").replace("sm_70", "sm_100a");
    assert!(
        Ptx::new(&newer)
            .with_wait("k")
            .unwrap()
            .starts_with(".version 8.7\n.target sm_100a\n")
    );
}

#[test]
fn what_the_wait_might_change_is_refused() {
    let old = |body| kernel("", body).replace("sm_70", "sm_61");
    let variable = ".global .align 4 .u32 spare, count = 1;";
    let assertion = ".extern .func __assertfail(.param .b64 a); .global .b8 $str[2] = {1, 0};";
    for (text, reason) in [
        (
            kernel("", "tex.1d.v4.f32.s32 {a, b, c, d}, [t, {x}];"),
            Some("texture"),
        ),
        (kernel("", "mov.u32 tex, 1;"), None),
        (
            kernel(variable, "ld.global.u32 a, [count];"),
            Some("global variable count"),
        ),
        (
            kernel(variable, "ld.global.u32 a, [p]; st.global.u32 [p], a;"),
            None,
        ),
        (
            kernel(".func f() {}\n.visible .global .u32 n;", "mov.u64 a, n;"),
            Some("global variable n"),
        ),
        (
            kernel(".const .u32 table[1] = {1};", "ld.const.u32 a, [table];"),
            None,
        ),
        (
            kernel(
                ".extern .func (.param .b64 r) malloc(.param .b64 a);",
                "call.uni (r), malloc, (a);",
            ),
            Some("outside function malloc"),
        ),
        (
            kernel(assertion, "mov.u64 a, $str; call.uni __assertfail, (a);"),
            None,
        ),
        (
            kernel(".entry child() { ret; }", "mov.u64 a, child;"),
            Some("the kernel child"),
        ),
        (kernel("#include \"more.ptx\"", ""), Some("preprocessor")),
        (
            kernel("", "").replace("sm_70", "sm_70, debug"),
            Some("debugging"),
        ),
        (
            kernel("", "ld.volatile.shared.u32 a, [b]; bar.sync 0;"),
            None,
        ),
        (
            old("ld.volatile.global.u32 a, [b];"),
            Some("lockstep of sm_61"),
        ),
        (old("shfl.down.b32 a, b, 1, 31;"), Some("through shfl")),
        (old("atom.global.add.u32 a, [b], 1;"), None),
        ("__global__ void k() {}".into(), Some("not PTX")),
    ] {
        match (Ptx::new(&text).with_wait("k"), reason) {
            (Ok(_), None) => {}
            (Err(error), Some(reason)) if error.message().contains(reason) => {}
            (outcome, _) => panic!("{text}gave {outcome:?}"),
        }
    }
}

#[test]
fn text_that_is_cut_or_garbled_never_panics() {
    let (text, mut rng) = (
        include_str!("../../tests/device/graphs/hopper.ptx"),
        fastrand::Rng::with_seed(0),
    );
    let mut accepted = 0;
    for _ in 0..1000 {
        let start = rng.usize(..text.len());
        let end = (start + rng.usize(..40).pow(rng.u32(..3))).min(text.len());
        let noise = ["", "{", "}", ";", "\"", "/*", "(", ")", "é", ".entry", "["][rng.usize(..11)];
        let text = [&text[..start], noise, &text[end..]].concat();
        let is_there = Outline::of(&text).kernels.contains_key("write_late");
        let is_accepted = Ptx::new(&text).with_wait("write_late").is_ok();
        assert!(is_there || !is_accepted, "{text}");
        accepted += u32::from(is_accepted);
    }
    assert!((300..1000).contains(&accepted), "{accepted}");
}

/// Each kernel's name, and the instructions on global memory that come before its wait or may pass it.
fn early_accesses(ptx: &str) -> Vec<(String, Vec<String>)> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("k.ptx"), ptx).unwrap();
    let run = |program: &str, args: &[&str]| {
        let output = Command::new(program)
            .args(args)
            .current_dir(&folder)
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    };
    run("ptxas", &["-arch=sm_90", "k.ptx", "-o", "k.cubin"]);
    let listing = run("nvdisasm", &["--print-code", "k.cubin"]);
    let kernel = |code: &str| {
        // That is the wait's name in machine code.
        let (before, after) = code.split_once("ACQBULK").expect("it waits");
        let touches = |word: &&str| {
            [
                "LDG", "STG", "LD", "ST", "ATOMG", "ATOM", "RED", "REDG", "BRA", "EXIT",
            ]
            .contains(&word.split('.').next().unwrap())
        };
        let is_non_coherent = |word: &&str| word.starts_with("LDG") && word.contains("CONSTANT");
        let early = (before.split_whitespace().filter(touches))
            .chain(after.split_whitespace().filter(is_non_coherent));
        (
            code.split(':').next().unwrap().into(),
            early.map(Into::into).collect(),
        )
    };
    listing.split("\n.text.").skip(1).map(kernel).collect()
}

#[test]
#[ignore = "needs ptxas and nvdisasm, which scripts/check-waits installs"]
fn in_machine_code_nothing_touches_memory_before_the_wait() {
    let body = ".reg .u64 %a; .reg .u32 %v; ld.param.u64 %a, [p]; cvta.to.global.u64 %a, %a;
        ld.global.nc.u32 %v, [%a]; st.global.u32 [%a + 4], %v;";
    let naive = kernel("", &format!("griddepcontrol.wait; {body}"))
        .replace("7.0", "7.8")
        .replace("sm_70", "sm_90");
    assert!(
        !early_accesses(&naive)[0].1.is_empty(),
        "a wait alone is not enough"
    );

    let mut modules = vec![Ptx::new(&kernel("", body)).with_wait("k").unwrap()];
    modules.extend(
        [
            include_str!("../../kernels/batch.ptx"),
            include_str!("../../kernels/wide.ptx"),
        ]
        .map(|it| Ptx::new(it).with_all_waiting()),
    );
    for text in [
        include_str!("../../tests/device/graphs/kernels.ptx"),
        include_str!("../../examples/decode/kernels.ptx"),
    ] {
        let ptx = Ptx::new(text);
        modules.extend(
            ptx.kernels
                .iter()
                .filter_map(|it| ptx.with_wait(it.name).ok()),
        );
    }
    let kernels = Vec::from_iter(modules.iter().flat_map(|it| early_accesses(it)));
    assert!(kernels.len() > 25, "{kernels:?}");
    let faulty = Vec::from_iter(kernels.iter().filter(|it| !it.1.is_empty()));
    assert!(faulty.is_empty(), "{faulty:?}");
}
