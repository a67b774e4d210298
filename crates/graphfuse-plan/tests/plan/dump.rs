//! The dump reader, on files that driver 580.178.04 wrote.
//!
//! `scripts/record-dumps.cu` wrote those with a `.json` beside them, which holds what the driver's
//! API said of the same graph. The others are PyTorch 2.11 captures.

use std::collections::BTreeMap;
use std::fmt::Write;

use graphfuse_plan::dump::Dump;
use graphfuse_plan::graph::{Condition, Kind, MAX_DEPTH, Place, Transfer};
use graphfuse_plan::rules::Rule;
use graphfuse_plan::{NodeId, Op, Plan, Region};
use serde_json::Value;

pub fn text(name: &str) -> String {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/plan/dumps");
    std::fs::read_to_string(format!("{folder}/{name}")).unwrap()
}

pub fn read(name: &str) -> Dump {
    Dump::parse(&text(&format!("{name}.dot"))).unwrap()
}

fn recorded(name: &str) -> Value {
    serde_json::from_str(&text(&format!("{name}.json"))).unwrap()
}

fn address(buffer: &str) -> u64 {
    recorded("kinds")["addresses"][buffer].as_u64().unwrap()
}

/// Counts the kinds under the recorder's names for them, and gives the number of edges.
fn count(plan: &Plan, kinds: &mut BTreeMap<&str, usize>) -> usize {
    let mut edges = plan.edges.len();
    for node in &plan.nodes {
        let name = match node.kind.name() {
            "child" => "graph",
            "alloc" => "mem_alloc",
            "free" => "mem_free",
            "mem_ops" => "batch_mem_op",
            name => name,
        };
        *kinds.entry(name).or_default() += 1;
        for body in node.kind.bodies() {
            edges += count(body, kinds);
        }
    }
    edges
}

#[test]
fn counts_agree_with_the_driver_under_every_flag() {
    for (name, flavours) in [
        ("kinds", "plain handles params verbose runtime"),
        ("semaphores", "plain verbose"),
        ("faults", "verbose"),
        ("empty", "verbose"),
    ] {
        for flavour in flavours.split(' ') {
            let mut kinds = BTreeMap::new();
            let edges = count(&read(&format!("{name}.{flavour}")).plan, &mut kinds);
            let expected = recorded(name);
            assert_eq!(
                serde_json::json!(kinds),
                expected["kinds"],
                "{name}.{flavour}"
            );
            assert_eq!(edges, expected["edges"], "{name}.{flavour}");
        }
    }
}

#[test]
fn counts_agree_with_the_driver_on_pytorch_captures() {
    for (name, expected) in [
        ("sort_topk", [34, 11, 1, 45]),
        ("dqn_update", [76, 0, 7, 82]),
        ("kv_block_copy", [0, 0, 256, 255]),
    ] {
        let mut kinds = BTreeMap::new();
        let edges = count(&read(name).plan, &mut kinds);
        let [k, f, c] = ["kernel", "memset", "memcpy"].map(|kind| kinds.remove(kind).unwrap_or(0));
        assert_eq!(([k, f, c, edges], kinds.len()), (expected, 0), "{name}");
    }
}

#[test]
fn pytorchs_own_dump_gives_its_tensors_addresses() {
    // `a.copy_(h)`, with the two `data_ptr()`s that the program printed.
    let [a, h] = [0x7fcd_e3e0_0000, 0x7fcd_c7a0_0000].map(|at| Region::linear(at, 4096).unwrap());
    let expected = Transfer {
        op: Op::copy(a, h).unwrap(),
        dst: Place::Device(0),
        src: Place::Pinned,
    };
    assert_eq!(read("torch").plan.nodes[0].kind, Kind::Transfer(expected));
}

#[test]
fn fills_and_copies_are_what_the_recorder_asked_for() {
    let (a, b) = (address("a"), address("b"));
    let region = |start, row, rows, pitch| Region::new(start, row, rows, pitch).unwrap();
    let line = |start, bytes| Region::linear(start, bytes).unwrap();
    let device = Place::Device(0);
    let fill = |dst, value, size| (Op::fill(dst, value, size), device, device);
    let upload = |dst, src, bytes, place| {
        let op = Op::copy(line(dst, bytes), line(address(src), bytes));
        (op, device, place)
    };
    let tile_dst = region(b + 8192 + 3 * 256 + 32, 48, 5, 256);
    let tile_src = region(a + 8192 + 2 * 128 + 16, 48, 5, 128);
    let download = Op::copy(line(address("pinned"), 2000), line(a, 2000));
    let expected = [
        (3, fill(line(a, 4096), 0xdead_beef, 4)),
        (4, fill(region(a + 8192, 48, 16, 128), 0xabcd, 2)),
        (5, upload(b, "a", 4096, device)),
        (6, (Op::copy(tile_dst, tile_src), device, device)),
        (8, upload(b + 200_000, "pinned", 1000, Place::Pinned)),
        (9, upload(b + 200_000, "pageable", 1000, Place::Pageable)),
        (10, (download, Place::Pinned, device)),
        (11, upload(b + 300_000, "a", 512, device)),
        (12, upload(b + 300_000, "pinned", 512, Place::Pinned)),
        (13, upload(b + 300_000, "managed", 512, Place::Managed)),
    ];
    for flavour in ["verbose", "runtime", "params"] {
        let dump = read(&format!("kinds.{flavour}"));
        assert_eq!((dump.without_addresses, dump.broken.len()), (0, 0));
        for (index, (op, dst, src)) in expected {
            let op = op.unwrap();
            let kind = Kind::Transfer(Transfer { op, dst, src });
            assert_eq!(dump.plan.nodes[index].kind, kind, "{flavour}, node {index}");
        }

        let [Kind::OpaqueCopy(volume), Kind::OpaqueCopy(array)] =
            [7, 14].map(|index| &dump.plan.nodes[index].kind)
        else {
            panic!("{flavour}: a 3D copy and a copy to an array are opaque");
        };
        let accesses = volume.accesses.as_ref().unwrap();
        let read = |z: u64| region(a + 65536 + (z * 10 + 2) * 128 + 16, 48, 5, 128);
        let written = |z: u64| region(b + 65536 + (z * 12 + 3) * 256 + 32, 48, 5, 256);
        assert_eq!(accesses.reads(), [1, 2, 3].map(read));
        assert_eq!(accesses.writes(), [2, 3, 4].map(written));
        assert_eq!(volume.bytes, Some(48 * 5 * 3));
        assert_eq!(array.accesses, None);
        assert_eq!(array.bytes, (flavour != "runtime").then_some(1024));
    }
}

#[test]
fn a_deep_volume_is_one_region_around_its_planes() {
    let deep = text("kinds.verbose.dot").replace("{48 | 5 | 3}", "{48 | 5 | 1000}");
    let Kind::OpaqueCopy(volume) = &Dump::parse(&deep).unwrap().plan.nodes[7].kind else {
        panic!("a 3D copy is opaque");
    };
    let reads = volume.accesses.as_ref().unwrap().reads();
    let row = |z: u64, y: u64| address("a") + 65536 + (z * 10 + y) * 128 + 16;
    assert_eq!((reads.len(), reads[0].start()), (1, row(1, 2)));
    assert_eq!(reads[0].end(), row(1000, 6) + 48);
}

#[test]
fn kernels_bodies_and_allocations_are_what_the_recorder_asked_for() {
    for flavour in ["plain", "handles", "params", "verbose", "runtime"] {
        let plan = read(&format!("kinds.{flavour}")).plan;
        let [Kind::Kernel(scale), Kind::Kernel(impostor)] = [0, 2].map(|i| &plan.nodes[i].kind)
        else {
            panic!("{flavour}: nodes 0 and 2 are kernels");
        };
        assert_eq!(&*scale.name, "_ZN4demo5scaleIfLi4EEEvPT_S1_");
        assert_eq!(&*impostor.name, "MEMSET");
        if !matches!(flavour, "plain" | "handles") {
            let launch = (scale.grid, scale.block, scale.shared_bytes);
            assert_eq!(launch, ([4, 2, 3], [8, 4, 1], 256));
        }
        if matches!(flavour, "verbose" | "runtime") {
            assert_eq!(impostor.attributes.priority, -1);
            let scratch = Region::linear(address("scratch"), 4096);
            assert_eq!(plan.nodes[24].kind, Kind::Alloc(scratch));
        }
        for (index, condition, sizes) in [
            (16, Condition::If, &[1, 1][..]),
            (17, Condition::While, &[8]),
            (18, Condition::Switch, &[1, 0, 1]),
        ] {
            let Kind::Conditional(node) = &plan.nodes[index].kind else {
                panic!("{flavour}: node {index} is a conditional");
            };
            let found: Vec<_> = node.bodies.iter().map(Plan::total_nodes).collect();
            assert_eq!((node.condition, &found[..]), (condition, sizes));
        }
    }
}

#[test]
fn a_dump_without_parameters_still_has_sizes() {
    for name in ["kinds.plain", "kinds.handles"] {
        let dump = read(name);
        assert_eq!(dump.without_addresses, 12 + 11);
        let (Kind::OpaqueFill(fill), Kind::OpaqueCopy(copy)) =
            (&dump.plan.nodes[4].kind, &dump.plan.nodes[7].kind)
        else {
            panic!("{name}: nothing is known of addresses");
        };
        assert_eq!([fill.bytes, copy.bytes], [Some(2 * 24 * 16), Some(720)]);
    }
}

#[test]
fn a_value_wider_than_its_element_is_kept_and_named() {
    let dump = read("faults.verbose");
    let [(path, violation)] = &dump.broken[..] else {
        panic!("{:?}", dump.broken);
    };
    assert_eq!((path.node, violation.rule), (NodeId(0), Rule::Value));
    assert!(matches!(dump.plan.nodes[0].kind, Kind::OpaqueFill(_)));
}

#[test]
fn a_kind_from_a_newer_driver_is_counted() {
    let newer = text("semaphores.verbose.dot").replace("EXT_SEMAS_WAIT", "MEMCPY_BATCH");
    let plan = Dump::parse(&newer).unwrap().plan;
    assert_eq!(plan.nodes[1].kind, Kind::Other("MEMCPY_BATCH".into()));
}

#[test]
fn the_way_that_a_dump_was_saved_changes_nothing() {
    for name in ["kinds.verbose", "kinds.plain", "kinds.runtime"] {
        let clean = text(&format!("{name}.dot"));
        for saved in [
            clean.replace('\n', "\r\n"),
            clean.replace('\n', "  \n\t"),
            clean.replace('\n', "\n\n"),
            format!("// step 3\n/* rank 0 */\n{clean}\n# the end"),
            // Without the extra topology flag.
            clean
                .replace(" [headlabel=0]", "")
                .replace(" (topoId: 23)", ""),
        ] {
            assert_eq!(Dump::parse(&saved), Ok(read(name)), "{name}");
        }
    }
}

#[test]
fn a_dump_that_graphviz_wrote_again_is_the_same_graph() {
    // `dot -Tcanon kinds.verbose.dot`, from Graphviz 2.43.
    let sorted = |name| {
        let mut plan = read(name).plan;
        plan.edges.sort();
        plan
    };
    assert_eq!(sorted("kinds.canon"), sorted("kinds.verbose"));
}

#[test]
fn a_dump_cut_anywhere_is_refused_at_a_line_that_it_has() {
    let whole = text("faults.verbose.dot");
    for end in 1..whole.trim_end().len() {
        let cut = &whole[..end];
        let error = Dump::parse(cut).unwrap_err();
        let lines = cut.trim_end().lines().count();
        assert!((lines - 1..=lines).contains(&error.line), "{end}: {error}");
        assert!(error.to_string().contains("cut off"), "{end}: {error}");
    }
}

#[test]
fn what_is_wrong_is_named_with_its_line() {
    let good = text("faults.verbose.dot");
    let edit = |old: &str, new: &str| good.replacen(old, new, 1);
    let edge = r#""graph_2_node_2" -> "graph_2_node_0""#;
    let kinds = text("kinds.plain.dot");
    for (text, line, words) in [
        (String::new(), 1, "empty"),
        ("name,age\nAda,36\n".into(), 1, "expected `digraph`"),
        ("```json\n{}\n```\n".into(), 1, "a plan file with `{`"),
        ("digraph {}".into(), 1, "no CUDA graph"),
        ("digraph {\n a -> b\n}".into(), 2, "outside every"),
        (
            "digraph { subgraph cluster_0 {\n a [label=hi] } }".into(),
            2,
            "label",
        ),
        (good.repeat(2), 16, "more text"),
        (edit("| 511 |", "| 5l1 |"), 4, r#"value is "5l1""#),
        (edit("dptr", "ptr"), 4, "dptr is missing"),
        (edit("node_1\"[", "node_0\"["), 7, "given twice"),
        (edit("node_0\" [head", "node_9\" [head"), 13, "not a node"),
        (
            edit(edge, &format!("{edge};\n{edge} -> graph_2_node_2")),
            13,
            "cycle",
        ),
        (
            kinds.replacen("\ngraph_9\n", "\ngraph_3\n", 1),
            76,
            "missing, or already",
        ),
        (
            kinds.replacen("| graph_13}", "| graph_12}", 1),
            80,
            "missing, or already",
        ),
    ] {
        let message = Dump::parse(&text).unwrap_err().to_string();
        assert!(message.starts_with(&format!("line {line}: ")), "{message}");
        assert!(
            message.contains(words) && message.contains("\nhelp: "),
            "{message}"
        );
    }
}

/// A dump of child graphs within child graphs.
pub fn nested(depth: usize) -> String {
    let mut text = String::from("digraph dot {\n");
    for graph in 0..=depth {
        let kind = match graph == depth {
            true => "EMPTY".to_owned(),
            false => format!("graph_{}", graph + 1),
        };
        let node = format!("\"graph_{graph}_node_0\"[label=\"0\n{kind}\n\"];");
        writeln!(text, "subgraph cluster_{graph} {{\n{node}\n}}").unwrap();
    }
    text + "}\n"
}

#[test]
fn nesting_is_read_to_its_limit_and_refused_past_it() {
    let plan = Dump::parse(&nested(MAX_DEPTH)).unwrap().plan;
    assert_eq!(plan.total_nodes(), MAX_DEPTH + 1);
    for depth in [MAX_DEPTH + 1, 20_000] {
        let error = Dump::parse(&nested(depth)).unwrap_err();
        assert!(error.to_string().contains("limit of 64"), "{error}");
    }
}
