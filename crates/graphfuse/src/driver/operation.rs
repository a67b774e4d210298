//! What one node or launch does, and the driver's parameters for it.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, RefUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut, without_provenance_mut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use graphfuse_plan::Region;
use graphfuse_sys::*;

use super::context::{Entered, as_callback};
use super::event::Event;
use super::memory::copy_params;
use super::module::{Function, MOST_PARAMS};
use crate::mutex::{Owner, lock};

/// A kernel's grid and launch attributes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Config {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub cluster: Option<[u32; 3]>,
    pub cooperative: bool,
    pub priority: i32,
}

pub(crate) enum Operation<'a> {
    /// The arguments follow one another without padding.
    Kernel(&'a Function, Config, &'a [u8]),
    /// `element_size` is 1, 2 or 4.
    Fill {
        dst: Region,
        value: u32,
        element_size: u8,
    },
    Copy {
        dst: Region,
        src: Region,
    },
    /// `dst` and `src` are the first layers. Each side has its rows from one layer to the next, and its pitch.
    Copy3d {
        dst: Region,
        src: Region,
        strides: [(usize, usize); 2],
        depth: usize,
    },
    /// With `None` it does nothing, since the driver cannot disable a host node.
    Host(Option<&'a HostFunction>),
    Record(&'a Arc<Event>),
    Wait(&'a Arc<Event>),
    /// A copy of this graph.
    Child(Child<'a>),
    MemOps(&'a [MemOp]),
    Semaphore(&'a Arc<Semaphore>),
    Free(u64),
    Raw(&'a RawParams),
}

/// A graph that nothing else uses while this is borrowed.
pub(crate) struct Child<'a>(pub(super) &'a mut CUgraph);

/// A handle that a node names, and that must live as long as the node.
pub(super) type Named = Arc<dyn Send + Sync + RefUnwindSafe>;

/// A write of a word, or a wait for one.
pub(crate) struct MemOp {
    pub address: u64,
    pub is_64_bit: bool,
    pub value: u64,
    /// `None` for a write.
    pub until: Option<Comparison>,
}

#[derive(Clone, Copy)]
pub(crate) enum Comparison {
    Equal,
    AtLeast,
    AnyBit,
}

/// A signal of an external semaphore, or a wait for one.
pub(crate) struct Semaphore {
    raw: CUexternalSemaphore,
    value: u64,
    signals: bool,
    _owner: Owner,
}

impl Semaphore {
    /// # Safety
    /// `raw` must be a `CUexternalSemaphore` that lives as long as `owner`.
    pub unsafe fn new(raw: *mut c_void, value: u64, signals: bool, owner: Owner) -> Self {
        Self {
            raw: CUexternalSemaphore(raw),
            value,
            signals,
            _owner: owner,
        }
    }
}

/// The user's own `CUgraphNodeParams`.
pub(crate) struct RawParams(pub(super) CUgraphNodeParams);

impl RawParams {
    /// # Safety
    /// `params` must point at parameters that are valid for a node, with all that they point at, for
    /// as long as the result or a node that takes them lives.
    pub unsafe fn read(params: *const c_void) -> Self {
        // SAFETY: the caller promises a whole struct there.
        Self(unsafe { params.cast::<CUgraphNodeParams>().read() })
    }
}

/// Code for host nodes. The driver knows it by a number, so a node that outlives it does nothing.
pub(crate) struct HostFunction(usize);

type Code = Arc<dyn Fn() + Send + Sync>;

static HOST_FUNCTIONS: Mutex<BTreeMap<usize, Code>> = Mutex::new(BTreeMap::new());

impl HostFunction {
    pub fn new(code: impl Fn() + Send + Sync + 'static) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        lock(&HOST_FUNCTIONS).insert(number, Arc::new(code));
        Self(number)
    }

    extern "C" fn call(number: *mut c_void) {
        let code = lock(&HOST_FUNCTIONS).get(&number.addr()).cloned();
        called_back(|| code.into_iter().for_each(|code| code()));
    }
}

impl Drop for HostFunction {
    fn drop(&mut self) {
        // The code's own drop may be a user's, and so comes after the lock's.
        let _code = lock(&HOST_FUNCTIONS).remove(&self.0);
    }
}

/// Runs code on one of the driver's threads, into which nothing may unwind.
pub(super) fn called_back(code: impl FnOnce()) {
    as_callback(|| std::mem::forget(catch_unwind(AssertUnwindSafe(code))));
}

/// A list as the driver takes it: null if it is empty.
#[inline]
pub(super) fn pointer<T>(list: &[T]) -> *const T {
    if list.is_empty() {
        null()
    } else {
        list.as_ptr()
    }
}

impl Config {
    /// Those that are not the default.
    #[inline]
    pub(super) fn attributes(&self) -> Vec<CUlaunchAttribute> {
        let mut all = Vec::new();
        let mut push = |id, fill: &dyn Fn(&mut CUlaunchAttributeValue)| {
            let mut attribute = CUlaunchAttribute {
                id,
                ..Default::default()
            };
            fill(&mut attribute.value);
            all.push(attribute);
        };
        if self.cooperative {
            push(CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &|it| it.cooperative = 1);
        }
        if let Some([x, y, z]) = self.cluster {
            push(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &|it| {
                it.cluster_dim = CUclusterDim { x, y, z }
            });
        }
        if self.priority != 0 {
            push(CU_LAUNCH_ATTRIBUTE_PRIORITY, &|it| {
                it.priority = self.priority
            });
        }
        all
    }
}

/// Lends a kernel's parameters, without its attributes. They point at as many bytes as the kernel takes.
#[inline(always)]
pub(super) fn with_kernel<R>(
    entered: &Entered,
    function: &Function,
    config: &Config,
    mut arguments: &[u8],
    lend: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> R,
) -> R {
    let mut pointers = [MaybeUninit::<*const u8>::uninit(); MOST_PARAMS];
    for (pointer, &size) in pointers.iter_mut().zip(&function.sizes) {
        pointer.write(
            arguments
                .split_off(..size)
                .expect("an argument for each parameter")
                .as_ptr(),
        );
    }
    // A function belongs to its context, so another one takes the kernel.
    let (func, kern, ctx) = match entered.within == entered.context.raw {
        true => (function.raw, CUkernel::NULL, CUcontext::NULL),
        false => (CUfunction::NULL, function.kernel, entered.within),
    };
    lend(&CUDA_KERNEL_NODE_PARAMS {
        func,
        kern,
        ctx,
        grid_dim_x: config.grid[0],
        grid_dim_y: config.grid[1],
        grid_dim_z: config.grid[2],
        block_dim_x: config.block[0],
        block_dim_y: config.block[1],
        block_dim_z: config.block[2],
        shared_mem_bytes: config.shared_bytes,
        kernel_params: pointers.as_mut_ptr().cast(),
        extra: null_mut(),
    })
}

#[inline]
pub(super) fn fill_params(dst: Region, value: u32, element_size: u8) -> CUDA_MEMSET_NODE_PARAMS {
    CUDA_MEMSET_NODE_PARAMS {
        dst: dst.start(),
        pitch: dst.pitch() as usize,
        value,
        element_size: element_size.into(),
        width: (dst.row() >> (element_size / 2)) as usize,
        height: dst.rows() as usize,
    }
}

pub(super) fn node_params(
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

fn mem_op_params(op: &MemOp) -> CUstreamBatchMemOpParams {
    let mut params = CUstreamBatchMemOpParams::default();
    params.write_value = CUstreamMemOpValueParams {
        operation: match (op.until, op.is_64_bit) {
            (None, false) => CU_STREAM_MEM_OP_WRITE_VALUE_32,
            (None, true) => CU_STREAM_MEM_OP_WRITE_VALUE_64,
            (Some(_), false) => CU_STREAM_MEM_OP_WAIT_VALUE_32,
            (Some(_), true) => CU_STREAM_MEM_OP_WAIT_VALUE_64,
        },
        address: op.address,
        value: op.value,
        flags: match op.until {
            None => CU_STREAM_WRITE_VALUE_DEFAULT,
            Some(Comparison::Equal) => CU_STREAM_WAIT_VALUE_EQ,
            Some(Comparison::AtLeast) => CU_STREAM_WAIT_VALUE_GEQ,
            Some(Comparison::AnyBit) => CU_STREAM_WAIT_VALUE_AND,
        },
        alias: 0,
    };
    params
}

impl Operation<'_> {
    /// The type of its node.
    pub fn node_type(&self) -> CUgraphNodeType {
        match self {
            Self::Kernel(..) => CU_GRAPH_NODE_TYPE_KERNEL,
            Self::Fill { .. } => CU_GRAPH_NODE_TYPE_MEMSET,
            Self::Copy { .. } | Self::Copy3d { .. } => CU_GRAPH_NODE_TYPE_MEMCPY,
            Self::Host(_) => CU_GRAPH_NODE_TYPE_HOST,
            Self::Record(_) => CU_GRAPH_NODE_TYPE_EVENT_RECORD,
            Self::Wait(_) => CU_GRAPH_NODE_TYPE_WAIT_EVENT,
            Self::Child(_) => CU_GRAPH_NODE_TYPE_GRAPH,
            Self::MemOps(_) => CU_GRAPH_NODE_TYPE_BATCH_MEM_OP,
            Self::Semaphore(it) if it.signals => CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL,
            Self::Semaphore(_) => CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT,
            Self::Free(_) => CU_GRAPH_NODE_TYPE_MEM_FREE,
            Self::Raw(raw) => raw.0.type_,
        }
    }

    /// The handle that it names, unless that is `known` already.
    #[inline(always)]
    pub(super) fn names_other_than(&self, known: Option<&Named>) -> Option<Named> {
        #[inline(always)]
        fn other<T: Send + Sync + RefUnwindSafe + 'static>(
            it: &Arc<T>,
            known: Option<&Named>,
        ) -> Option<Named> {
            let is_known = known.is_some_and(|known| std::ptr::addr_eq(&**known, &**it));
            (!is_known).then(|| it.clone() as _)
        }
        match self {
            Self::Kernel(function, ..) => other(function.module.as_ref()?, known),
            Self::Record(event) | Self::Wait(event) => other(event, known),
            Self::Semaphore(semaphore) => other(semaphore, known),
            _ => None,
        }
    }

    /// Lends its parameters in the form that serves every type of node. All that they point at is
    /// borrowed meanwhile.
    pub(super) fn with_params<R>(
        &self,
        entered: &Entered,
        lend: impl FnOnce(&mut CUgraphNodeParams) -> R,
    ) -> R {
        let (mut node, ctx) = (node_params(self.node_type(), |_| {}), entered.within);
        let copy = |copy_params| CUDA_MEMCPY_NODE_PARAMS {
            copy_ctx: ctx,
            copy_params,
            ..Default::default()
        };
        let (mut mem_ops, mut semaphore, signal, wait);
        match *self {
            Self::Kernel(function, ref config, arguments) => {
                return with_kernel(entered, function, config, arguments, |kernel| {
                    node.params.kernel = *kernel;
                    lend(&mut node)
                });
            }
            Self::Fill {
                dst,
                value,
                element_size,
            } => {
                let CUDA_MEMSET_NODE_PARAMS {
                    dst,
                    pitch,
                    value,
                    element_size,
                    width,
                    height,
                } = fill_params(dst, value, element_size);
                node.params.memset = CUDA_MEMSET_NODE_PARAMS_v2 {
                    dst,
                    pitch,
                    value,
                    element_size,
                    width,
                    height,
                    ctx,
                };
            }
            Self::Copy { dst, src } => node.params.memcpy = copy(copy_params(dst, src)),
            Self::Copy3d {
                dst,
                src,
                strides: [(dst_height, dst_pitch), (src_height, src_pitch)],
                depth,
            } => {
                node.params.memcpy = copy(CUDA_MEMCPY3D {
                    dst_height,
                    dst_pitch,
                    src_height,
                    src_pitch,
                    depth,
                    ..copy_params(dst, src)
                });
            }
            Self::Host(function) => {
                let user_data = without_provenance_mut(function.map_or(0, |it| it.0));
                node.params.host = CUDA_HOST_NODE_PARAMS {
                    fn_: Some(HostFunction::call),
                    user_data,
                };
            }
            Self::Record(event) => node.params.event_record.event = event.raw,
            Self::Wait(event) => node.params.event_wait.event = event.raw,
            Self::Child(ref child) => node.params.graph.graph = *child.0,
            Self::MemOps(ops) => {
                mem_ops = Vec::from_iter(ops.iter().map(mem_op_params));
                let (count, param_array) = (ops.len() as u32, mem_ops.as_mut_ptr());
                node.params.mem_op = CUDA_BATCH_MEM_OP_NODE_PARAMS {
                    ctx,
                    count,
                    param_array,
                    flags: 0,
                };
            }
            Self::Semaphore(it) if it.signals => {
                semaphore = it.raw;
                signal = CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS {
                    fence_value: it.value,
                    keyed_mutex_key: it.value,
                    ..Default::default()
                };
                node.params.ext_sem_signal = CUDA_EXT_SEM_SIGNAL_NODE_PARAMS {
                    ext_sem_array: &raw mut semaphore,
                    params_array: &raw const signal,
                    num_ext_sems: 1,
                };
            }
            Self::Semaphore(it) => {
                semaphore = it.raw;
                wait = CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS {
                    fence_value: it.value,
                    keyed_mutex_key: it.value,
                    keyed_mutex_timeout_ms: u32::MAX,
                    ..Default::default()
                };
                node.params.ext_sem_wait = CUDA_EXT_SEM_WAIT_NODE_PARAMS {
                    ext_sem_array: &raw mut semaphore,
                    params_array: &raw const wait,
                    num_ext_sems: 1,
                };
            }
            Self::Free(address) => node.params.free.dptr = address,
            Self::Raw(raw) => node = raw.0,
        }
        lend(&mut node)
    }
}
