//! Traces of real captures, from `benchmarks/torch_graphs.py --record` with PyTorch 2.11 on an H200.
//! Their kernels' names are cut short.

use graphfuse_plan::input::Input;
use graphfuse_plan::report::{Timing, explain_trace};
use graphfuse_plan::schedule::Wiring;
use graphfuse_plan::{order, trace};

use super::rewiring::assert_order_is_kept;

fn longest_path(wiring: &Wiring) -> usize {
    let mut depths = vec![1; wiring.plan.nodes.len()];
    for id in order::topological(&wiring.plan).unwrap() {
        for edge in wiring.plan.edges.iter().filter(|it| it.from == id) {
            depths[edge.to.index()] = depths[edge.to.index()].max(depths[id.index()] + 1);
        }
    }
    depths.into_iter().max().unwrap()
}

/// Some candidate must shorten the longest path by `gain`, counted in nodes.
fn check(text: &str, gain: f64) {
    let trace = trace::read(text);
    let candidates = trace.candidates();
    candidates
        .iter()
        .for_each(|it| assert_order_is_kept(&trace, &it.wiring));
    let shortest = candidates
        .iter()
        .map(|it| longest_path(&it.wiring))
        .min()
        .unwrap();
    assert!(
        longest_path(&trace.original()) as f64 >= gain * shortest as f64,
        "{shortest}"
    );
    let report = explain_trace(
        Input::default(),
        &trace,
        candidates.first(),
        Timing::Guessed,
    )
    .to_string();
    assert!(
        !report.contains("barrier") && !report.contains("nothing orders"),
        "{report}"
    );
    assert_eq!(trace::read(&trace::write(&trace)).graph, trace.graph);
}

#[test]
fn an_update_with_a_target_network() {
    check(include_str!("../traces/dqn_update.json"), 1.7);
}

#[test]
fn a_graph_network() {
    check(include_str!("../traces/gcn_train.json"), 1.3);
}

#[test]
fn operators_that_fork_streams_of_their_own() {
    check(include_str!("../traces/lstm_train.json"), 1.05);
}

#[test]
fn products_that_share_a_workspace() {
    check(include_str!("../traces/rollout.json"), 1.1);
}

#[test]
fn operators_of_many_nodes() {
    check(include_str!("../traces/sort_topk.json"), 1.02);
}

#[test]
fn inductors_kernels() {
    check(include_str!("../traces/bert_compiled.json"), 1.1);
}
