//! Fusing the traces of real captures, which [`tune`](crate::tune) describes.

use graphfuse_plan::recording;
use graphfuse_plan::trace::Trace;

/// The nodes that are left, and the names of the operators that keep their kernels though they have formulas.
fn fused(text: &str) -> (usize, Vec<String>) {
    let trace = Trace::new(&recording::read(text)).unwrap();
    let fusion = super::fusion(&trace);
    let candidates = trace.candidates(fusion.variant.as_ref());
    assert_eq!((fusion.objection, candidates.objection), (None, None));
    let refused = fusion.refusals.iter().map(|it| &trace.operators[it.0]);
    let names = refused
        .filter(|it| it.call.is_some())
        .map(|it| it.name.to_string());
    (candidates.all[0].schedule.plan.nodes.len(), names.collect())
}

#[test]
fn an_update_is_its_eleven_products_and_a_launch_for_each() {
    let (nodes, refused) = fused(include_str!("../traces/dqn_update.json"));
    assert!(
        nodes <= 2 * 11 + 1 && refused.is_empty(),
        "{nodes} {refused:?}"
    );
}

#[test]
fn a_simulators_step_is_one_launch() {
    assert_eq!(fused(include_str!("../traces/simulator.json")), (1, vec![]));
}

#[test]
fn a_convolution_keeps_one_kernel_and_is_followed_by_about_one_launch() {
    let (nodes, refused) = fused(include_str!("../traces/resnet18_infer.json"));
    // The largest weights wait for their workspace, and so each have a launch.
    let (convolutions, others, weights) = (20, 2, 8);
    assert!(
        nodes <= 2 * convolutions + others + weights && refused.is_empty(),
        "{nodes} {refused:?}"
    );
}

#[test]
fn a_graph_network_keeps_only_its_products_and_its_sums_by_index() {
    let (nodes, refused) = fused(include_str!("../traces/gcn_train.json"));
    assert!(
        nodes <= 36 && refused.iter().all(|it| it.contains("add_")),
        "{nodes} {refused:?}"
    );
}

#[test]
fn dropout_and_every_distribution_are_fused() {
    let (nodes, refused) = fused(include_str!("../traces/random_numbers.json"));
    assert!(nodes <= 4 && refused.is_empty(), "{nodes} {refused:?}");
}

#[test]
fn a_decoder_loses_half_its_nodes() {
    let (nodes, refused) = fused(include_str!("../traces/wide_decode.json"));
    assert!(2 * nodes < 347 && refused.is_empty(), "{nodes} {refused:?}");
}
