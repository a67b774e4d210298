//! Gathering what the driver knows of a graph whose operators have been recorded.

use std::ffi::c_void;
use std::ops::Range;

use graphfuse_plan::View;
use graphfuse_plan::graph::Kind;
use graphfuse_plan::trace::{Allocator, Capture, KernelArgs, Operator, Trace};

use super::read::{Reading, read};
use crate::device::Gpu;
use crate::driver::{Graph, KernelCache, Node};
use crate::mutex::Owner;
use crate::ptx::FIRST_TO_WAIT;
use crate::{Device, Error, Result};

/// A word outside this range is no address of a GPU's.
const ADDRESSES: Range<u64> = 1 << 32..1 << 57;

/// Somebody's graph, and its trace.
pub struct TracedGraph {
    pub(super) gpu: &'static Gpu,
    pub(super) graph: Graph,
    /// It has no plan.
    pub(super) reading: Reading,
    /// What the trace was made of.
    pub capture: Capture,
    /// The graph with its operators.
    pub trace: Trace,
}

impl TracedGraph {
    /// A framework's graph. The operators' nodes are numbered in the order of their capture.
    ///
    /// # Safety
    /// - As for [`CapturedGraph::from_raw`](crate::CapturedGraph::from_raw), with this as the owner, and
    ///   then the controller that is made of it.
    /// - The operators must touch no more than their tensors, the blocks that they allocate, and the
    ///   memory that their kernels' arguments point into.
    #[allow(unsafe_code)]
    pub unsafe fn from_raw(
        raw: *mut c_void,
        ordinal: u32,
        operators: Vec<Operator>,
        allocator: Allocator,
    ) -> Result<Self> {
        // SAFETY: the caller promises a graph that outlives us, and the controller lists its nodes afresh.
        let mut graph = unsafe { Graph::borrow(raw, Owner::new(())) };
        let reading = read(&mut graph, true)?;
        let (plan, in_order) = (
            &reading.input.plan,
            operators.iter().flat_map(|it| &it.nodes),
        );
        if !in_order.clone().is_sorted_by(|a, b| a < b)
            || in_order
                .last()
                .is_some_and(|&last| last as usize >= plan.nodes.len())
            || plan.edges.iter().any(|it| it.from > it.to)
        {
            return Err(Error::other(
                "the graph's nodes are not those that were traced, in that order",
            ));
        }
        Self::new(graph, reading, ordinal, operators, Some(allocator))
    }

    /// `reading` is the latest of `graph`.
    pub(super) fn new(
        mut graph: Graph,
        mut reading: Reading,
        device: u32,
        operators: Vec<Operator>,
        allocator: Option<Allocator>,
    ) -> Result<Self> {
        let (gpu, plan) = (
            Device::open_gpu(device)?,
            std::mem::take(&mut reading.input.plan),
        );
        let (mut args, mut cache) = (
            vec![KernelArgs::default(); plan.nodes.len()],
            KernelCache::default(),
        );
        for operator in &operators {
            for span in operator
                .reads
                .iter()
                .chain(&operator.writes)
                .filter_map(View::span)
            {
                reading.addresses.place_of(span.span());
            }
            for at in operator.nodes.iter().map(|&it| it as usize) {
                let (Kind::Kernel(kernel), node) =
                    (&plan.nodes[at].kind, reading.handles.nodes[at])
                else {
                    continue;
                };
                if allocator.is_some()
                    && !(kernel.is_pytorchs() && operator.barrier_reason.is_none())
                {
                    args[at] = pointer_args(&mut graph, node, &mut cache);
                    args[at]
                        .words
                        .retain(|&it| reading.addresses.is_on_a_gpu(it));
                }
                if operator.may_relaunch(kernel)
                    && let Ok(Some(arguments)) = graph.arguments(node, &mut cache)
                {
                    args[at].bytes = arguments.into_iter().map(Vec::from).collect();
                }
                if operator.may_wait_for_own_blocks(kernel) {
                    let blocks = kernel.grid.iter().map(|&it| u64::from(it)).product::<u64>();
                    let room = graph.resident_blocks(gpu.context, node).unwrap_or(blocks);
                    args[at].resident_share = (2..=room)
                        .contains(&blocks)
                        .then(|| blocks as f32 / room as f32);
                }
            }
        }
        // A block that no operator names may be all that the capture uses of its segment.
        for change in allocator
            .iter()
            .flat_map(|it| &it.changes)
            .filter(|it| it.allocates)
        {
            reading.addresses.place_of(change.block.span());
        }
        let allocations = reading.addresses.allocations();
        let capture = Capture {
            graph: plan,
            operators,
            args,
            allocator,
            allocations,
            device,
            has_dependent_launch: gpu.context.architecture >= FIRST_TO_WAIT
                && reading.contexts.are_all_on(gpu),
        };
        let trace = Trace::new(&capture).map_err(|_| {
            Error::invalid(
                "the edges form a cycle, once the nodes that were declared together count as one",
                "declare together only nodes that no other node comes between",
            )
        })?;
        Ok(Self {
            gpu,
            graph,
            reading,
            capture,
            trace,
        })
    }
}

fn pointer_args(graph: &mut Graph, node: Node, cache: &mut KernelCache) -> KernelArgs {
    let Ok(Some(arguments)) = graph.arguments(node, cache) else {
        return KernelArgs {
            are_unknown: true,
            ..KernelArgs::default()
        };
    };
    let addresses = |most: usize| {
        let words = arguments
            .iter()
            .flat_map(|it| it.windows(8).step_by(4).take(most));
        let mut words = Vec::from_iter(
            words
                .map(bytemuck::pod_read_unaligned)
                .filter(|it| ADDRESSES.contains(it)),
        );
        words.sort_unstable();
        words.dedup();
        words
    };
    KernelArgs {
        words: addresses(usize::MAX),
        pointers: addresses(1),
        ..KernelArgs::default()
    }
}
