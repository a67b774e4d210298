//! The kinds of operator that have formulas, and what their captured nodes tell of the one that applies.

use std::sync::Arc;

use super::call::{base_name, by_place, reduced_axes};
use super::table;
use crate::graph::Kind;
use crate::trace::{Arg, Call};

/// What stands for one of cuDNN's kernels that turn NCHW into NHWC, or back.
pub(in crate::fuse) const TRANSPOSITION: &str = "aten::transposition";

/// The operators that are lowered alike.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::fuse) enum Family {
    Elementwise,
    Glu,
    Cat,
    Reduce,
    ListNorm,
    LayerNorm,
    GroupNorm,
    BatchNorm,
    Softmax,
    NllLoss,
    Random,
    Index,
    Product,
    /// It has no formula, but its transpositions do.
    Convolution,
    Transposition,
}

impl Family {
    pub fn of(overload: &str) -> Option<Self> {
        let name = base_name(overload)?;
        let forward = name
            .trim_end_matches("_data")
            .trim_end_matches("_backward")
            .trim_end_matches("_forward");
        let (is_list, part) = (
            overload.contains("_foreach_"),
            overload.split_once('.').map_or("", |it| it.1),
        );
        Some(match forward {
            "norm" if is_list => Self::ListNorm,
            _ if table::row(name).is_some() && forward != "glu" => Self::Elementwise,
            _ if is_list => return None,
            "glu" => Self::Glu,
            "cat" => Self::Cat,
            "sum" | "mean" | "amax" | "amin" | "argmax" | "argmin" | "all" | "any"
            | "linalg_vector_norm" => Self::Reduce,
            "max" | "min" if part.is_empty() => Self::Reduce,
            "native_layer_norm" | "fused_rms_norm" => Self::LayerNorm,
            "native_group_norm" => Self::GroupNorm,
            "native_batch_norm" | "native_batch_norm_legit" => Self::BatchNorm,
            "cudnn_batch_norm" if forward == name => Self::BatchNorm,
            "softmax" | "log_softmax" => Self::Softmax,
            "nll_loss" => Self::NllLoss,
            "native_dropout" | "uniform" | "normal" | "bernoulli" => Self::Random,
            "index_select" | "gather" | "index" | "index_copy" => Self::Index,
            "mm" | "addmm" if part.is_empty() && !overload.ends_with('_') => Self::Product,
            "cudnn_convolution" | "cudnn_convolution_transpose" => Self::Convolution,
            "convolution" if forward != name => Self::Convolution,
            "transposition" => Self::Transposition,
            _ => return None,
        })
    }

    /// Parts of the names of the kernels whose launch decides the order of a reduction, or of random numbers.
    fn deciding(self) -> &'static [&'static str] {
        match self {
            Self::Reduce => &["reduce_kernel"],
            Self::LayerNorm => &[
                "GammaBetaBackwardCUDAKernelTemplate",
                "vectorized_layer_norm",
                "grad_input_kernel_vec",
            ],
            Self::GroupNorm => &["RowwiseMoments", "ComputeInternalGradients"],
            Self::BatchNorm => &[
                "batch_norm_collect_statistics_kernel",
                "batch_norm_backward_kernel",
            ],
            Self::Softmax => &[
                "softmax_warp",
                "SoftMaxForwardReg",
                "wardSmem",
                "SoftMaxForwardI",
            ],
            Self::NllLoss => &["reduce_cuda_kernel_2d"],
            Self::Random => &[
                "dropout_kernel_vec",
                "dropout_kernel",
                "grid_stride_kernel",
                "bernoulli_tensor",
            ],
            Self::Transposition => &["Kernel"],
            _ => &[],
        }
    }

    /// Whether its sample is run by launching the captured kernel on other memory.
    pub fn is_relaunched(self) -> bool {
        matches!(self, Self::Random | Self::Transposition)
    }
}

/// What a sample's nodes must have in common with the captured ones.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Nodes {
    /// Those that a formula would replace.
    pub(in crate::fuse) names: Vec<Arc<str>>,
    /// Whether all but the last stay, to find a batch's statistics.
    pub(in crate::fuse) keeps_statistics: bool,
    pub(super) deciding: Option<Deciding>,
}

/// The kernel whose launch decides an order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Deciding {
    /// The part of its name that it is known by.
    pub name: &'static str,
    pub block: [u32; 2],
    /// For a reduction, the first is only whether each row has blocks of its own.
    pub grid: [u32; 2],
}

/// What stands for a node when two launches are compared.
pub(in crate::fuse) fn node_name(kind: &Kind) -> Arc<str> {
    match kind {
        Kind::Kernel(it) => it.name.clone(),
        other => other.name().into(),
    }
}

impl Nodes {
    /// `kinds` are those of the operator that `call` is, or is a part of.
    pub fn of(call: &Call, kinds: &[&Kind]) -> Option<Self> {
        let family = Family::of(&call.overload)?;
        let is_own = |kind: &&Kind| {
            let name = node_name(kind);
            match family {
                // Each gradient has a sample of its own, which needs no copy to be contiguous.
                Family::LayerNorm => {
                    !name.contains("direct_copy")
                        && name.contains("GammaBeta") == call.out(0).is_none()
                }
                _ => true,
            }
        };
        let kinds = Vec::from_iter(kinds.iter().copied().filter(is_own));
        let deciding = kinds.iter().find_map(|kind| {
            let Kind::Kernel(kernel) = kind else {
                return None;
            };
            let first = match family {
                Family::Reduce => (u64::from(kernel.grid[0]) == call.out(0)?.view.numel()).into(),
                _ if family.is_relaunched() => kernel.grid[0],
                _ => 0,
            };
            // Then the block's height is only how many rows it takes.
            let has_whole_rows = family == Family::Reduce
                && first == 0
                && reduced_axes(call, &call.tensor("self")?).is_some_and(|it| !it.1);
            Some(Deciding {
                name: family
                    .deciding()
                    .iter()
                    .find(|it| kernel.name.contains(**it))?,
                block: [
                    kernel.block[0],
                    if has_whole_rows { 1 } else { kernel.block[1] },
                ],
                grid: [first, kernel.grid[1]],
            })
        });
        let deciding = deciding.filter(|it| it.block.iter().all(|it| it.is_power_of_two()));
        let is_training = call.number("training").is_some_and(|it| it.is_true());
        let keeps_statistics = is_training && deciding.is_none();
        let replaced = &kinds[if keeps_statistics {
            kinds.len().checked_sub(1)?
        } else {
            0
        }..];
        let mut names = Vec::from_iter(replaced.iter().copied().map(node_name));
        names.dedup();
        Some(Self {
            names,
            keeps_statistics,
            deciding,
        })
    }

    /// Whether a kernel's launch decides an order.
    pub(in crate::fuse) fn decide_an_order(&self) -> bool {
        self.deciding.is_some()
    }

    /// Whether several blocks share a row.
    pub(in crate::fuse) fn is_split(&self) -> bool {
        self.deciding.is_some_and(|it| it.grid[1] > 1)
    }

    /// For a test that has no GPU: as if the family's first kind of kernel had been launched with one warp.
    pub fn assumed(call: &Call) -> Self {
        let name = Family::of(&call.overload).and_then(|it| it.deciding().first());
        Self {
            deciding: name.map(|name| Deciding {
                name,
                block: [32, 1],
                grid: [0, 1],
            }),
            ..Self::default()
        }
    }
}

/// A call as parts that each have a sample of their own.
pub(in crate::fuse) fn split(call: &Call) -> Option<Vec<Call>> {
    let (Some(Family::LayerNorm), Some(Arg::List(wanted)), Arg::List(results)) = (
        Family::of(&call.overload),
        call.arg("output_mask"),
        &call.result,
    ) else {
        return by_place(call);
    };
    // The input's gradient depends only on the length of a row, and the others only on the number of rows.
    let part = |is_of_input: bool| {
        let only = |all: &[Arg], other: Arg| {
            let pick = |(at, it): (usize, &Arg)| {
                if (at == 0) == is_of_input {
                    it.clone()
                } else {
                    other.clone()
                }
            };
            Arg::List(all.iter().enumerate().map(pick).collect())
        };
        let mut part = Call {
            result: only(results, Arg::None),
            ..call.clone()
        };
        part.set(
            "output_mask",
            only(wanted, Arg::Number(crate::trace::Number::Bool(false))),
        );
        (0..3).any(|at| part.out(at).is_some()).then_some(part)
    };
    Some([true, false].into_iter().filter_map(part).collect())
}
