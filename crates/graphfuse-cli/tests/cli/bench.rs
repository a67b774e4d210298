use crate::{graphfuse, workloads};

#[test]
fn a_plan_is_timed_beside_its_baseline() {
    let report = graphfuse(&workloads(), &["bench", "small-copies.json", "--json"]).json();
    let row = &report["results"][0];
    assert_eq!(
        (&report["device"], &row["name"], &row["entries"]),
        (&"cpu".into(), &"small-copies".into(), &1024.into())
    );
    let number = |key| row[key].as_f64().unwrap();
    assert!((number("speedup") - number("chain_us") / number("fused_us")).abs() < 1e-9);
}

#[test]
fn built_in_workloads_are_picked_by_name() {
    let output = graphfuse(
        &workloads(),
        &[
            "bench",
            "--suite",
            "workloads,shapes",
            "--only",
            "small-fills,odd-1x4KiB",
        ],
    );
    let names: Vec<_> = output
        .stdout
        .lines()
        .skip(3)
        .map(|line| line.split(' ').next().unwrap())
        .collect();
    assert_eq!(names, ["small-fills", "fill-odd-1x4KiB", "copy-odd-1x4KiB"]);
    assert_eq!(
        graphfuse(&workloads(), &["bench", "--only", "nothing"]).status,
        1
    );
}

#[test]
fn a_dump_is_replayed_before_and_after() {
    let dumps = workloads().join("../../graphfuse-plan/tests/plan/dumps");
    for (dump, nodes, after) in [("kv_block_copy.dot", 256, 1), ("dqn_update.dot", 83, 78)] {
        let report = graphfuse(&dumps, &["bench", dump, "--json"]).json();
        let row = &report["results"][0];
        assert_eq!(
            (&row["nodes"], &row["nodes_after"]),
            (&nodes.into(), &after.into())
        );
    }
    assert_eq!(graphfuse(&dumps, &["bench", "kinds.verbose.dot"]).status, 0);
    let output = graphfuse(&dumps, &["bench", "kinds.plain.dot"]);
    assert!(
        output.status == 1 && output.stderr.contains("VERBOSE"),
        "{}",
        output.stderr
    );
}

#[test]
fn a_replayed_dump_says_that_its_kernels_are_stand_ins() {
    let dumps = workloads().join("../../graphfuse-plan/tests/plan/dumps");
    let row = &graphfuse(&dumps, &["bench", "sort_topk.dot", "--json"]).json()["results"][0];
    assert!(row["stand_ins"] == 34 && row["note"].is_string(), "{row}");
    for (dump, has_kernels) in [("sort_topk.dot", true), ("kv_block_copy.dot", false)] {
        let text = graphfuse(&dumps, &["bench", dump]).stdout;
        assert_eq!(text.contains("not this speedup"), has_kernels, "{text}");
    }
}
