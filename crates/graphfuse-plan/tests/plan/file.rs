use std::path::Path;

use graphfuse_plan::file::{PlanFile, Refusal};
use graphfuse_plan::{Op, Region};

fn with_nodes(nodes: &str) -> Result<PlanFile, Refusal> {
    let text = format!(
        r#"{{"buffers": {{"a": {{"bytes": 257}}, "b": {{"bytes": 64}}}}, "nodes": [{nodes}]}}"#
    );
    PlanFile::parse(&text, Path::new(""))
}

#[test]
fn defaults_and_addresses() {
    let plan = with_nodes(
        r#"{"memset": {"dst": "a", "width": 257}},
           {"memset": {"dst": "b", "offset": 4, "elementSize": 2, "value": 7, "width": 3.0, "height": 2}},
           {"memcpy": {"dst": "b", "src": "a", "src_offset": 1, "src_pitch": 100, "width": 8, "height": 3}}"#,
    )
    .unwrap();
    let region = |start, row, rows, pitch| Region::new(start, row, rows, pitch).unwrap();
    let expected = [
        Op::fill(region(4096, 257, 1, 0), 0, 1),
        Op::fill(region(1028, 6, 2, 6), 7, 2),
        Op::copy(region(1024, 8, 3, 8), region(4097, 8, 3, 100)),
    ];
    assert_eq!(
        Vec::from_iter(plan.ops_at(&[4096, 1024]).map(Some)),
        expected
    );
}

#[test]
fn each_mistake_is_named() {
    for (nodes, expected) in [
        (
            r#"{"memset": {"dst": "a", "widht": 1}}"#,
            "unknown field `widht`",
        ),
        (
            r#"{"memset": {"dst": "a", "width": 1, "width": 2}}"#,
            "duplicate field `width`",
        ),
        (
            r#"{"memset": {"dst": "a", "width": 1, "element_size": 1, "elementSize": 2}}"#,
            "duplicate field",
        ),
        (
            r#"{"memset": ["a", 0, null, 0, 1, 1, 1]}"#,
            "expected an object",
        ),
        (
            r#"{"memset": {"dst": "a", "width": 1.5}}"#,
            "a whole number",
        ),
        (
            r#"{"memset": {"dst": "a", "width": 1, "value": 1.0}}"#,
            "1065353216",
        ),
        (
            r#"{"memset": {"dst": "a", "width": 1, "value": 0xff}}"#,
            "hexadecimal",
        ),
        (
            r#"{"memset": {"dst": "c", "width": 1}}"#,
            r#"node 0: dst is "c", but no buffer"#,
        ),
        (
            r#"{"name": "x", "memset": {"dst": "b", "offset": 60, "width": 5}}"#,
            r#"node 0 "x": offset puts bytes 60..65"#,
        ),
        (
            r#"{"memset": {"dst": "b", "offset": 18446744073709551615, "width": 5}}"#,
            "64-bit",
        ),
        (
            r#"{"memcpy": {"dst": "a", "src": "a", "src_offset": 7, "width": 8}}"#,
            "dst overlaps src",
        ),
        (r#"{"name": "x"}"#, "neither"),
        ("// none", "no comments"),
    ] {
        let message = with_nodes(nodes).unwrap_err().to_string();
        assert!(
            message.contains(expected) && message.contains("\nhelp: "),
            "{nodes}: {message}"
        );
    }
}

#[test]
fn buffers_and_versions_are_checked() {
    for (text, expected) in [
        (
            r#"{"buffers": {"a": {"bytes": 1}, "a": {"bytes": 2}}, "nodes": []}"#,
            "duplicate buffer",
        ),
        (
            r#"{"buffers": {"a": {"bytes": 0}}, "nodes": []}"#,
            "at least 1",
        ),
        (
            r#"{"buffers": {"a": {"bytes": 18446744073709551615}}, "nodes": []}"#,
            "limit of 16 TiB",
        ),
        (
            r#"{"buffers": {"a": {"bytes": 1, "from": "Cargo.toml"}}, "nodes": []}"#,
            "but the buffer has 1",
        ),
        (r#"{"version": 2, "future": 1}"#, "version 2"),
    ] {
        let message = PlanFile::parse(text, Path::new(""))
            .unwrap_err()
            .to_string();
        assert!(message.contains(expected), "{text}: {message}");
    }
}

#[test]
fn every_broken_rule_of_every_node_is_listed() {
    let nodes = r#"{"memset": {"dst": "b", "offset": 63, "element_size": 2, "width": 1}},
                   {"memcpy": {"dst": "b", "src": "b", "width": 65}}"#;
    assert_eq!(with_nodes(nodes).unwrap_err().0.len(), 2 + 3);
}
