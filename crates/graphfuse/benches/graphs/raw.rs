//! The peer: the same graphs through the driver's own calls, with no checks.

use std::ffi::{CStr, CString};
use std::ptr::{from_ref, null};

use graphfuse_sys::*;

use crate::Outcome;
use crate::shapes::{BLOCK, Bench, LAYER_PTX, PTX, Step, VALUE, WORDS};

pub struct Raw {
    driver: &'static Driver,
    context: CUcontext,
    bump: CUfunction,
    mix: CUfunction,
    layer: CUfunction,
    /// Each is that of `WORDS` words which outlive every graph.
    addresses: Vec<u64>,
}

pub struct RawGraph<'a> {
    raw: &'a Raw,
    graph: CUgraph,
    exec: CUgraphExec,
    last: CUgraphNode,
}

/// Lends the parameters of a kernel that takes some buffers and then some numbers.
#[inline(always)]
fn with_kernel<const BUFFERS: usize, const NUMBERS: usize, R>(
    func: CUfunction,
    buffers: [u64; BUFFERS],
    numbers: [u32; NUMBERS],
    lend: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> R,
) -> R {
    #[repr(C)]
    struct Joined<A, B>(A, B);
    let mut arguments = Joined(
        buffers.each_ref().map(from_ref),
        numbers.each_ref().map(from_ref),
    );
    lend(&CUDA_KERNEL_NODE_PARAMS {
        func,
        grid_dim_x: 1,
        grid_dim_y: 1,
        grid_dim_z: 1,
        block_dim_x: BLOCK,
        block_dim_y: 1,
        block_dim_z: 1,
        kernel_params: (&raw mut arguments).cast(),
        ..Default::default()
    })
}

fn fill(dst: u64, value: u32) -> CUDA_MEMSET_NODE_PARAMS {
    CUDA_MEMSET_NODE_PARAMS {
        dst,
        pitch: 0,
        value,
        element_size: 4,
        width: WORDS as usize,
        height: 1,
    }
}

impl Raw {
    /// graphfuse must have made the primary context current.
    pub fn new(bench: &Bench) -> Outcome<Self> {
        let (driver, mut context) = (driver()?, CUcontext::NULL);
        // SAFETY: the pointer is valid.
        unsafe { driver.cuCtxGetCurrent(&mut context) }?;
        let load = |ptx: &str, name: &CStr| -> Outcome<CUfunction> {
            let (text, (mut module, mut function)) = (CString::new(ptx)?, Default::default());
            // SAFETY: the pointers are valid, and the text ends in a zero.
            unsafe {
                driver.cuModuleLoadData(&mut module, text.as_ptr().cast())?;
                driver.cuModuleGetFunction(&mut function, module, name.as_ptr())?;
            }
            Ok(function)
        };
        Ok(Self {
            driver,
            context,
            bump: load(PTX, c"bump")?,
            mix: load(PTX, c"mix")?,
            layer: load(LAYER_PTX, c"layer")?,
            addresses: bench.parts.iter().map(|part| part.address()).collect(),
        })
    }

    /// It is never destroyed.
    pub fn stream(&self) -> Outcome<CUstream> {
        let mut stream = CUstream::NULL;
        // SAFETY: the pointer is valid.
        unsafe { (self.driver).cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING) }?;
        Ok(stream)
    }

    pub fn synchronize(&self, stream: CUstream) -> Outcome {
        // SAFETY: the stream is live.
        Ok(unsafe { self.driver.cuStreamSynchronize(stream) }?)
    }

    /// Adds each step after the earlier ones in its `waits`.
    pub fn graph(&self, steps: &[Step], waits: &[Vec<usize>]) -> Outcome<RawGraph<'_>> {
        let (driver, (mut graph, exec, mut last)) = (self.driver, Default::default());
        // SAFETY: the pointer is valid.
        unsafe { driver.cuGraphCreate(&mut graph, 0) }?;
        let (mut nodes, mut after) = (Vec::with_capacity(steps.len()), Vec::new());
        for (&step, waits) in steps.iter().zip(waits) {
            after.clear();
            after.extend(waits.iter().map(|&wait| nodes[wait]));
            let (count, at) = (after.len(), |part: usize| self.addresses[part]);
            let after = if count == 0 { null() } else { after.as_ptr() };
            // SAFETY: the list has this many nodes of the graph.
            let add = |params: &_| unsafe {
                driver.cuGraphAddKernelNode(&mut last, graph, after, count, params)
            };
            match step {
                Step::Bump(all) => with_kernel(self.bump, all.map(at), [WORDS, 1], add),
                Step::Mix(all) => with_kernel(self.mix, all.map(at), [WORDS, 1], add),
                Step::Layer(all) => with_kernel(self.layer, all.map(at), [WORDS, 1, 1], add),
                // SAFETY: as above.
                Step::Fill([x]) => unsafe {
                    let fill = fill(at(x), VALUE);
                    driver.cuGraphAddMemsetNode(&mut last, graph, after, count, &fill, self.context)
                },
            }?;
            nodes.push(last);
        }
        Ok(RawGraph {
            raw: self,
            graph,
            exec,
            last,
        })
    }
}

impl RawGraph<'_> {
    pub fn instantiate(mut self) -> Outcome<Self> {
        // SAFETY: the graph is live.
        unsafe { (self.raw.driver).cuGraphInstantiateWithFlags(&mut self.exec, self.graph, 0) }?;
        Ok(self)
    }

    #[inline]
    pub fn launch(&self, stream: CUstream) -> Outcome {
        // SAFETY: the instance, its memory and the stream are live.
        Ok(unsafe { self.raw.driver.cuGraphLaunch(self.exec, stream) }?)
    }

    #[inline]
    pub fn set_last_kernel(&self, x: u64, k: u32) -> Outcome {
        let Raw { driver, bump, .. } = self.raw;
        // SAFETY: the node is this instance's.
        let set = |params: &_| unsafe {
            driver.cuGraphExecKernelNodeSetParams(self.exec, self.last, params)
        };
        Ok(with_kernel(*bump, [x], [WORDS, k], set)?)
    }

    #[inline]
    pub fn set_last_fill(&self, x: u64, value: u32) -> Outcome {
        let (
            Raw {
                driver, context, ..
            },
            fill,
        ) = (self.raw, fill(x, value));
        // SAFETY: the node is this instance's.
        Ok(
            unsafe {
                driver.cuGraphExecMemsetNodeSetParams(self.exec, self.last, &fill, *context)
            }?,
        )
    }
}

impl Drop for RawGraph<'_> {
    fn drop(&mut self) {
        // SAFETY: both are ours, and the driver refuses a null instance.
        unsafe {
            _ = self.raw.driver.cuGraphExecDestroy(self.exec);
            _ = self.raw.driver.cuGraphDestroy(self.graph);
        }
    }
}
