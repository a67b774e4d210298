use std::fs;

use crate::{folder_with, graphfuse, workloads};

const PLAN: &[u8] = br#"{
  "buffers": { "image": { "bytes": 12, "from": "image.bin" }, "backup": { "bytes": 5 } },
  "nodes": [
    { "memset": { "dst": "image", "offset": 2, "pitch": 4, "value": 258, "elementSize": 2, "width": 1, "height": 2 } },
    { "memcpy": { "dst": "backup", "src": "image", "src_offset": 1, "src_pitch": 4, "width": 2, "height": 2 } }
  ]
}"#;

#[test]
fn a_plan_runs_in_order_and_is_saved() {
    let folder = folder_with(&[("in/plan.json", PLAN), ("in/image.bin", b"abcdefghijkl")]);
    let report = graphfuse(
        folder.path(),
        &["run", "in/plan.json", "--save", "out/new", "--json"],
    )
    .json();
    assert_eq!(
        (&report["device"], &report["nodes"], &report["launches"]),
        (&"cpu".into(), &2.into(), &2.into())
    );
    assert!(
        report["why_cpu"]
            .as_str()
            .unwrap()
            .contains("NVIDIA driver")
    );
    let out = folder.path().join("out/new");
    assert_eq!(
        fs::read(out.join("image.bin")).unwrap(),
        b"ab\x02\x01ef\x02\x01ijkl"
    );
    assert_eq!(fs::read(out.join("backup.bin")).unwrap(), b"b\x02f\x02\0");
    assert_eq!(fs::read_dir(out).unwrap().count(), 2);
}

#[test]
fn a_real_workload_takes_one_launch_and_names_its_device() {
    let output = graphfuse(&workloads(), &["run", "kv-blocks.json", "--device", "cpu"]);
    assert_eq!(
        output.stdout,
        "device: cpu, because --device asked for it\nran 256 nodes in 1 launch, and wrote 8388608 bytes\n"
    );
}

#[test]
fn every_workload_passes_the_check() {
    let files: Vec<_> = fs::read_dir(workloads())
        .unwrap()
        .map(|file| file.unwrap().file_name())
        .collect();
    assert_eq!(files.len(), 8);
    for file in files {
        let output = graphfuse(&workloads(), &["check", file.to_str().unwrap()]);
        assert!(
            output.status == 0 && output.stdout.contains(": ok, "),
            "{}",
            output.stderr
        );
    }
}

#[test]
fn every_broken_rule_is_reported_and_nothing_is_saved() {
    let plan = br#"{"buffers": {"a": {"bytes": 8}}, "nodes": [
        {"memset": {"dst": "a", "width": 8}},
        {"name": "wide", "memset": {"dst": "a", "width": 1, "value": 256}},
        {"memcpy": {"dst": "a", "src": "a", "src_offset": 4, "width": 5}}]}"#;
    let folder = folder_with(&[("plan.json", plan)]);
    for arguments in [
        &["check", "plan.json"][..],
        &["run", "plan.json", "--save", "out", "--json"],
    ] {
        let output = graphfuse(folder.path(), arguments);
        assert_eq!((output.status, output.stdout.as_str()), (1, ""));
        assert!(
            output
                .stderr
                .contains("error: plan.json: node 1 \"wide\": value is 0x100"),
            "{}",
            output.stderr
        );
        assert!(
            output.stderr.contains("error: plan.json: node 2: "),
            "{}",
            output.stderr
        );
    }
    assert!(!folder.path().join("out").exists());
}

#[test]
fn no_name_leads_out_of_the_folder() {
    for name in [
        "../up",
        "/tmp/root",
        "a/b",
        r"a\\b",
        r"a\u0000b",
        &"n".repeat(252),
    ] {
        let plan = format!(
            r#"{{"buffers": {{"fine": {{"bytes": 1}}, "{name}": {{"bytes": 1}}}}, "nodes": []}}"#
        );
        let folder = folder_with(&[("plan.json", plan.as_bytes())]);
        let output = graphfuse(folder.path(), &["run", "plan.json", "--save", "out"]);
        assert!(
            output.status == 1 && output.stderr.contains("help: rename the buffer"),
            "{name}: {}",
            output.stderr
        );
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        assert_eq!(graphfuse(folder.path(), &["run", "plan.json"]).status, 0);
    }
}

#[cfg(unix)]
#[test]
fn saving_replaces_a_link_instead_of_following_it() {
    let folder = folder_with(&[
        ("plan.json", PLAN),
        ("image.bin", b"abcdefghijkl"),
        ("out/other", b""),
        ("precious", b"kept"),
    ]);
    std::os::unix::fs::symlink("../precious", folder.path().join("out/backup.bin")).unwrap();
    assert_eq!(
        graphfuse(folder.path(), &["run", "plan.json", "--save", "out"]).status,
        0
    );
    assert_eq!(fs::read(folder.path().join("precious")).unwrap(), b"kept");
}

#[test]
fn a_missing_gpu_is_a_failure_and_a_misspelt_one_wrong_usage() {
    let run = |device| {
        graphfuse(
            &workloads(),
            &["run", "small-fills.json", "--device", device],
        )
    };
    for device in ["cuda", "cuda:1"] {
        let output = run(device);
        assert_eq!((output.status, output.stdout.as_str()), (1, ""));
        assert!(
            output.stderr.contains("NVIDIA driver") && output.stderr.contains("help: "),
            "{}",
            output.stderr
        );
    }
    assert_eq!(
        [
            run("gpu").status,
            run("cuda:x").status,
            graphfuse(&workloads(), &[]).status
        ],
        [2; 3]
    );
    assert_eq!(graphfuse(&workloads(), &["run", "absent.json"]).status, 1);
}

#[test]
fn devices_says_why_there_is_no_gpu() {
    let output = graphfuse(&workloads(), &["devices"]);
    assert!(
        output.status == 0
            && output.stdout.starts_with("cpu ")
            && output.stdout.contains("no GPU: "),
        "{}",
        output.stdout
    );
    assert_eq!(
        graphfuse(&workloads(), &["devices", "--json"]).json()["devices"][0]["device"],
        "cpu"
    );
}

#[test]
fn the_manuals_plan_runs() {
    let page = fs::read_to_string(workloads().join("../../../docs/plan-format.md")).unwrap();
    let plan = page.split("```").nth(1).unwrap().trim_start_matches("json");
    let folder = folder_with(&[("plan.json", plan.as_bytes())]);
    assert_eq!(
        graphfuse(folder.path(), &["run", "plan.json", "--save", "."]).status,
        0
    );
    let corner = fs::read(folder.path().join("corner.bin")).unwrap();
    assert_eq!(
        (
            corner[2 * 64 + 16],
            corner.iter().filter(|&&byte| byte == 255).count()
        ),
        (255, 64)
    );
}
