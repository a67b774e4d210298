use std::fs;

use serde_json::json;

use crate::{folder_with, graphfuse, workloads};

/// 34 kernels, 11 fills, 1 copy and 45 edges, by the driver's API.
const DUMP: &str = include_str!("../../../graphfuse-plan/tests/plan/dumps/sort_topk.dot");

#[test]
fn a_dump_is_counted_whatever_its_name_and_encoding() {
    let utf16 = format!("\u{feff}{}", DUMP.replace('\n', "\r\n"));
    let utf16: Vec<_> = utf16.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let folder = folder_with(&[("step.dot", DUMP.as_bytes()), ("step.json", &utf16)]);
    for file in ["step.dot", "step.json"] {
        let report = graphfuse(folder.path(), &["inspect", file, "--json"]).json();
        assert_eq!(
            report["kinds"],
            json!({"kernel": 34, "memset": 11, "memcpy": 1})
        );
        assert_eq!(
            (&report["nodes"], &report["edges"]),
            (&json!(46), &json!(45))
        );
    }
}

#[test]
fn a_plan_is_explained_without_its_memory() {
    // GPT-2 has 148 tensors, with 124,439,808 floats among them.
    let report = graphfuse(&workloads(), &["inspect", "gpt2-copy.json", "--json"]).json();
    assert_eq!(
        (&report["nodes"], &report["nodes_after"]),
        (&json!(148), &json!(1))
    );
    assert_eq!(report["bytes_copied"], 4 * 124_439_808);
    let text = graphfuse(&workloads(), &["inspect", "gpt2-copy.json"]).stdout;
    assert!(text.contains("148 memcpys fused into 1 batch"), "{text}");
}

#[test]
fn a_warning_names_the_node_and_is_no_failure() {
    let plan = br#"{"buffers": {"a": {"bytes": 64}}, "nodes": [
        {"name": "clear", "memset": {"dst": "a", "width": 8}},
        {"memset": {"dst": "a", "value": 1, "width": 64}}]}"#;
    let output = graphfuse(folder_with(&[("plan", plan)]).path(), &["inspect", "plan"]);
    assert_eq!((output.status, &*output.stderr), (0, ""));
    assert!(
        output
            .stdout
            .contains("Warnings\n  node 0 \"clear\": every byte")
    );
}

#[test]
fn the_page_is_written_beside_the_json_and_never_over_the_input() {
    let folder = folder_with(&[("private/step.dot", DUMP.as_bytes())]);
    let inspect = |out| {
        let arguments = ["inspect", "private/step.dot", "--json", "--html", out];
        graphfuse(folder.path(), &arguments)
    };
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    assert_eq!(inspect("step.html").json()["nodes"], 46);
    let page = read("step.html");
    assert!(page.contains("<title>step.dot") && page.contains("cunn_SoftMaxForward<i>"));

    for out in [
        "./private/../private/step.dot",
        "missing/step.html",
        "private",
    ] {
        let output = inspect(out);
        assert_eq!((output.status, &*output.stdout), (1, ""));
        assert!(output.stderr.starts_with(&format!("error: --html {out}: ")));
    }
    assert_eq!(read("private/step.dot"), DUMP);
}

#[test]
fn a_bad_file_is_refused_with_its_place_and_no_page() {
    let cut: String = DUMP.split_inclusive('\n').take(340).collect();
    let wide = br#"{"buffers": {"a": {"bytes": 8}}, "nodes": [{"memset": {"dst": "a", "value": 256, "width": 8}}]}"#;
    let folder = folder_with(&[
        ("cut.dot", cut.as_bytes()),
        ("other.dot", b"digraph {\n  a -> b\n}\n"),
        ("picture.png", b"\x89PNG\r\n"),
        ("cut.json", b"{\n\"buffers\": {"),
        ("wide.json", wide),
    ]);
    for (file, place) in [
        ("cut.dot", "line 340: "),
        ("other.dot", "line 2: "),
        ("picture.png", "line 1 "),
        ("cut.json", "line 2 "),
        ("wide.json", "node 0: value"),
        ("absent.dot", "(os error 2)"),
    ] {
        let output = graphfuse(folder.path(), &["inspect", file, "--html", "out.html"]);
        let stderr = output.stderr;
        assert_eq!((output.status, &*output.stdout), (1, ""), "{stderr}");
        assert!(
            stderr.starts_with(&format!("error: {file}: ")) && stderr.contains(place),
            "{stderr}"
        );
        assert!(!folder.path().join("out.html").exists());
    }
    assert_eq!(graphfuse(folder.path(), &["inspect"]).status, 2);
}

#[test]
fn a_dump_is_no_plan_to_run_or_check() {
    let folder = folder_with(&[("step.dot", DUMP.as_bytes())]);
    for command in ["run", "check"] {
        let output = graphfuse(folder.path(), &[command, "step.dot"]);
        assert!(
            output.status == 1 && output.stderr.contains("not a plan file"),
            "{}",
            output.stderr
        );
    }
}

#[test]
fn too_many_nodes_for_a_report_are_refused_before_they_are_read() {
    // None is valid, so reading them would give other errors.
    let plan = format!(
        r#"{{"buffers": {{}}, "nodes": [{}0]}}"#,
        "0,".repeat(1_000_000)
    );
    let dump = format!("digraph {}", "shape=".repeat(1_000_001));
    for text in [plan, dump] {
        let folder = folder_with(&[("large", text.as_bytes())]);
        let stderr = graphfuse(folder.path(), &["inspect", "large"]).stderr;
        assert!(
            stderr.contains("1,000,001 nodes, but a report takes at most 1,000,000"),
            "{stderr}"
        );
    }
}

#[test]
fn a_saved_report_opens_with_its_profile() {
    let saved = include_bytes!("../../../graphfuse-plan/tests/plan/reports/dqn_update.1.json");
    let folder = folder_with(&[("step.json", saved)]);
    let report = graphfuse(
        folder.path(),
        &["inspect", "step.json", "--json", "--html", "page"],
    )
    .json();
    assert_eq!(report["profile"]["nodes"].as_array().unwrap().len(), 78);
    assert!(
        fs::read_to_string(folder.path().join("page"))
            .unwrap()
            .contains("Timeline")
    );
    let output = graphfuse(folder.path(), &["run", "step.json"]);
    assert!(
        output.status == 1 && output.stderr.contains("graphfuse inspect"),
        "{}",
        output.stderr
    );
}
