//! A payload in the driver's terms, which serve both adding its node and updating it.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{self, null_mut};

use graphfuse_sys::*;

use crate::cuda::{Context, LoadedFunction};
use crate::graph::{Addresses, Host, Payload, Word};
use crate::kernel::{Arguments, Call, MOST_PARAMS};
use crate::{Event, Launch, Result, Until};

pub(super) fn node(
    kind: CUgraphNodeType,
    fill: impl FnOnce(&mut CUgraphNodeParamsUnion),
) -> CUgraphNodeParams {
    let mut node = CUgraphNodeParams {
        type_: kind,
        ..Default::default()
    };
    fill(&mut node.params);
    node
}

#[inline]
pub(super) fn function(call: &Call) -> &LoadedFunction {
    call.function
        .loaded
        .as_ref()
        .expect("declared for this GPU")
}

pub(super) fn event(event: &Event) -> CUevent {
    event.raw().expect("made on this GPU").raw
}

/// Lends a launch's parameters, without its attributes.
#[inline]
pub(super) fn with_kernel<R>(
    call: &Call,
    addresses: &Addresses,
    lend: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> R,
) -> R {
    with_arguments(call, &addresses.arguments(&call.arguments), lend)
}

/// The same, given the call's arguments at their real addresses.
#[inline(always)]
pub(super) fn with_arguments<R>(
    call: &Call,
    arguments: &Arguments,
    lend: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> R,
) -> R {
    let mut pointers = [MaybeUninit::<*const u8>::uninit(); MOST_PARAMS];
    let mut next = arguments.bytes().as_ptr();
    for (pointer, &size) in pointers.iter_mut().zip(call.function.sizes) {
        pointer.write(next);
        next = next.wrapping_add(size);
    }
    lend(&kernel(call, pointers.as_mut_ptr().cast()))
}

/// A launch's parameters, around a pointer to each argument.
#[inline(always)]
pub(super) fn kernel(call: &Call, kernel_params: *mut *mut c_void) -> CUDA_KERNEL_NODE_PARAMS {
    let Launch {
        grid,
        block,
        shared_bytes,
        ..
    } = call.launch;
    CUDA_KERNEL_NODE_PARAMS {
        func: function(call).raw,
        grid_dim_x: grid[0],
        grid_dim_y: grid[1],
        grid_dim_z: grid[2],
        block_dim_x: block[0],
        block_dim_y: block[1],
        block_dim_z: block[2],
        shared_mem_bytes: shared_bytes,
        kernel_params,
        ..Default::default()
    }
}

/// The start of `params`, which is all that the first forms of the driver's calls take. Those are
/// 10 to 25 ns quicker than the forms that `cuda.h` now gives.
#[inline(always)]
pub(super) fn first_form(params: &CUDA_KERNEL_NODE_PARAMS) -> *const CUDA_KERNEL_NODE_PARAMS_v1 {
    ptr::from_ref(params).cast()
}

/// The launch's attributes that are not the default.
#[inline]
pub(super) fn attributes(launch: &Launch) -> Vec<CUlaunchAttribute> {
    let mut all = Vec::new();
    let mut push = |id, fill: &dyn Fn(&mut CUlaunchAttributeValue)| {
        let mut attribute = CUlaunchAttribute {
            id,
            ..Default::default()
        };
        fill(&mut attribute.value);
        all.push(attribute);
    };
    if launch.cooperative {
        push(CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &|value| {
            value.cooperative = 1
        });
    }
    if let Some([x, y, z]) = launch.cluster {
        push(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &|value| {
            value.cluster_dim = CUclusterDim { x, y, z }
        });
    }
    if launch.priority != 0 {
        push(CU_LAUNCH_ATTRIBUTE_PRIORITY, &|value| {
            value.priority = launch.priority
        });
    }
    all
}

/// A host node that stands in for a disabled one, which the driver cannot disable itself.
pub(super) fn idle_host() -> CUgraphNodeParams {
    unsafe extern "C" fn idle(_: *mut c_void) {}
    host(Some(idle), null_mut())
}

fn host(fn_: CUhostFn, user_data: *mut c_void) -> CUgraphNodeParams {
    node(CU_GRAPH_NODE_TYPE_HOST, |it| {
        it.host = CUDA_HOST_NODE_PARAMS { fn_, user_data }
    })
}

fn mem_op(word: &Word) -> CUstreamBatchMemOpParams {
    let mut op = CUstreamBatchMemOpParams::default();
    op.write_value = CUstreamMemOpValueParams {
        operation: match (word.until, word.bytes) {
            (None, 4) => CU_STREAM_MEM_OP_WRITE_VALUE_32,
            (None, _) => CU_STREAM_MEM_OP_WRITE_VALUE_64,
            (Some(_), 4) => CU_STREAM_MEM_OP_WAIT_VALUE_32,
            (Some(_), _) => CU_STREAM_MEM_OP_WAIT_VALUE_64,
        },
        address: word.address,
        value: word.value,
        flags: match word.until {
            None => CU_STREAM_WRITE_VALUE_DEFAULT,
            Some(Until::Equal) => CU_STREAM_WAIT_VALUE_EQ,
            Some(Until::AtLeast) => CU_STREAM_WAIT_VALUE_GEQ,
            Some(Until::AnyBit) => CU_STREAM_WAIT_VALUE_AND,
        },
        alias: 0,
    };
    op
}

/// Lends the parameters of a payload that is one node, and no kernel. Captures are optimised if `optimise`.
pub(super) fn with_node<R>(
    context: &'static Context,
    payload: &Payload,
    optimise: bool,
    lend: impl FnOnce(&mut CUgraphNodeParams) -> Result<R>,
) -> Result<R> {
    match payload {
        Payload::Host(it) => lend(&mut host(
            Some(Host::call),
            ptr::from_ref::<Host>(it).cast_mut().cast(),
        )),
        Payload::Record(it) => lend(&mut node(CU_GRAPH_NODE_TYPE_EVENT_RECORD, |params| {
            params.event_record.event = event(it)
        })),
        Payload::Wait(it) => lend(&mut node(CU_GRAPH_NODE_TYPE_WAIT_EVENT, |params| {
            params.event_wait.event = event(it)
        })),
        Payload::Imported(imported) => imported.with_graph(optimise, |graph| {
            lend(&mut node(CU_GRAPH_NODE_TYPE_GRAPH, |it| {
                it.graph.graph = graph
            }))
        }),
        Payload::MemOps(words) => {
            let mut ops = Vec::from_iter(words.iter().map(mem_op));
            lend(&mut node(CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, |it| {
                it.mem_op = CUDA_BATCH_MEM_OP_NODE_PARAMS {
                    ctx: context.raw,
                    count: ops.len() as u32,
                    param_array: ops.as_mut_ptr(),
                    flags: 0,
                }
            }))
        }
        Payload::Semaphore(semaphore) if semaphore.signals => {
            let (mut raw, value) = (semaphore.raw, semaphore.value);
            let params = CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS {
                fence_value: value,
                keyed_mutex_key: value,
                ..Default::default()
            };
            lend(&mut node(CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL, |it| {
                it.ext_sem_signal = CUDA_EXT_SEM_SIGNAL_NODE_PARAMS {
                    ext_sem_array: &raw mut raw,
                    params_array: &raw const params,
                    num_ext_sems: 1,
                }
            }))
        }
        Payload::Semaphore(semaphore) => {
            let (mut raw, value) = (semaphore.raw, semaphore.value);
            let params = CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS {
                fence_value: value,
                keyed_mutex_key: value,
                keyed_mutex_timeout_ms: u32::MAX,
                ..Default::default()
            };
            lend(&mut node(CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT, |it| {
                it.ext_sem_wait = CUDA_EXT_SEM_WAIT_NODE_PARAMS {
                    ext_sem_array: &raw mut raw,
                    params_array: &raw const params,
                    num_ext_sems: 1,
                }
            }))
        }
        other => unreachable!("{} is lowered on its own", other.noun()),
    }
}
