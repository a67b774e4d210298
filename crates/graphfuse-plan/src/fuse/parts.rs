//! The parts of a trace's operators that formulas may stand for.

use std::collections::{HashMap, HashSet};

use graphfuse_codegen::DType;

use super::lower::{Family, Nodes, TRANSPOSITION, random};
use super::sample::Sample;
use crate::NodeId;
use crate::graph::Kind;
use crate::ir::statement::Tensor;
use crate::trace::{Arg, Call, Operator, Trace};

/// A call that has a sample.
pub(super) struct Part {
    pub call: Call,
    pub sample: Sample,
    /// The first of its nodes.
    pub node: u32,
}

/// A captured kernel, with other arguments.
pub struct Relaunch {
    /// Its node.
    pub node: NodeId,
    /// Those of each launch. They point into a sample's memory, in place of each of its tensors.
    pub arguments: Vec<Vec<Vec<u8>>>,
}

pub(super) fn family(operator: &Operator) -> Option<Family> {
    Family::of(&operator.call.as_ref()?.overload)
}

fn arguments(trace: &Trace, node: u32) -> &[Vec<u8>] {
    trace.args.get(node as usize).map_or(&[], |it| &it.bytes)
}

/// They stand for all of it, but for a convolution's, which stand for one node each.
pub(super) fn parts(trace: &Trace, operator: &Operator) -> Option<Vec<Part>> {
    let of = |call: &Call, nodes: &[u32]| {
        let kinds = Vec::from_iter(nodes.iter().map(|&it| &trace.graph[NodeId(it)].kind));
        let all = Sample::of(call, |part| Nodes::of(part, &kinds))?.into_iter();
        Some(Vec::from_iter(all.map(|(call, sample)| Part {
            call,
            sample,
            node: nodes[0],
        })))
    };
    let call = operator.call.as_deref()?;
    match (family(operator)?, &operator.nodes[..]) {
        (Family::Convolution, nodes) => {
            let part = |&node: &u32| of(&transposition(trace, call, node)?, &[node]);
            Some(nodes.iter().filter_map(part).flatten().collect())
        }
        (Family::Random, &[node]) => {
            of(&random::with_state(call, arguments(trace, node))?, &[node])
        }
        (Family::Random, _) => None,
        // Its gain is to fetch its weights while the kernel before it runs.
        (Family::Product, _) if !trace.has_dependent_launch => None,
        (_, nodes) => of(call, nodes),
    }
}

/// What one of cuDNN's kernels does if it copies a tensor of the call to its workspace with the channels last, or back.
fn transposition(trace: &Trace, call: &Call, node: u32) -> Option<Call> {
    let (Kind::Kernel(kernel), [parameters, from, to]) =
        (&trace.graph[NodeId(node)].kind, arguments(trace, node))
    else {
        return None;
    };
    let is_inward = kernel.name.contains("nchwToNhwc");
    let [from, to] = [from, to].map(|it| bytemuck::try_pod_read_unaligned::<u64>(it).ok());
    let ((own, other), mut found) = (
        if is_inward {
            (from?, to?)
        } else {
            (to?, from?)
        },
        Vec::new(),
    );
    call.each_tensor(|view, dtype| {
        found.extend(
            DType::named(dtype)
                .filter(|_| view.start == own)
                .map(|dtype| Tensor {
                    view: view.clone(),
                    dtype,
                }),
        )
    });
    let tensor = found
        .first()
        .filter(|first| found.iter().all(|it| it == *first))?;
    let &[batch, channels, ref rest @ ..] = &tensor.view.shape[..] else {
        return None;
    };
    let tensor = tensor.reshaped(&[batch, channels, rest.iter().product()])?;
    let twin = Tensor::contiguous(
        other,
        &[batch, tensor.view.shape[2], channels],
        tensor.dtype,
    )
    .arranged([0, 2, 1].map(Some));
    // Between its sizes and its two factors, the struct has padding.
    let (sizes, factors) = (parameters.get(..32)?, parameters.last_chunk::<8>()?);
    // Where cuDNN pads the channels, the sample would have no room for them.
    let stride = |at: usize| u64::from(bytemuck::pod_read_unaligned::<u32>(&sizes[4 * at..][..4]));
    let strides = if is_inward { [3, 7] } else { [4, 5] }.map(stride);
    (stride(0) == batch && strides.iter().all(|it| it * batch == tensor.view.numel()))
        .then_some(())?;
    let (from, to) = if is_inward {
        (&tensor, &twin)
    } else {
        (&twin, &tensor)
    };
    Some(Call {
        overload: TRANSPOSITION.into(),
        args: vec![
            ("self".into(), from.into()),
            (
                "parameters".into(),
                Arg::Text(format!("{sizes:?} {factors:?}")),
            ),
        ],
        result: to.into(),
    })
}

/// Those of the operators that are no barriers, and are of a family that `is_wanted`.
fn all_parts(trace: &Trace, is_wanted: fn(Family) -> bool) -> impl Iterator<Item = Part> {
    let operators = trace.operators.iter().zip(&trace.accesses);
    operators
        .filter(move |it| it.1.is_ok() && family(it.0).is_some_and(is_wanted))
        .filter_map(|it| parts(trace, it.0))
        .flatten()
}

/// The different samples that a trace's formulas depend on.
pub fn samples(trace: &Trace) -> Vec<Sample> {
    let mut seen = HashSet::new();
    all_parts(trace, |_| true)
        .map(|it| it.sample)
        .filter(|it| seen.insert(it.clone()))
        .collect()
}

/// How to run those that [are relaunched](Sample::is_relaunched), on memory from `start` on.
pub fn relaunches(trace: &Trace, start: u64) -> HashMap<Sample, Relaunch> {
    let relaunch = |Part { call, sample, node }| {
        let arguments = sample.moved(&call, arguments(trace, node), start)?;
        Some((
            sample,
            Relaunch {
                node: NodeId(node),
                arguments,
            },
        ))
    };
    // A convolution's parts are its transpositions.
    all_parts(trace, |it| it.is_relaunched() || it == Family::Convolution)
        .filter_map(relaunch)
        .collect()
}
