//! The peer: the same graphs through the driver's own calls, with no checks.

use std::ffi::{CString, c_void};
use std::ptr::null;

use graphfuse_sys::*;

use crate::{BLOCK, LANES, Outcome, PTX, VALUE, WORDS};

pub struct Raw {
    driver: &'static Driver,
    context: CUcontext,
    bump: CUfunction,
    stream: CUstream,
}

/// A chain of nodes, or several side by side.
pub struct Chain<'a> {
    raw: &'a Raw,
    graph: CUgraph,
    exec: CUgraphExec,
    last: [CUgraphNode; LANES],
}

impl Raw {
    /// graphfuse must have made the primary context current.
    pub fn new() -> Outcome<Self> {
        let (driver, text) = (driver()?, CString::new(PTX)?);
        let (mut context, mut module, mut bump, mut stream) = Default::default();
        // SAFETY: the pointers are valid, and the text ends in a zero.
        unsafe {
            driver.cuCtxGetCurrent(&mut context)?;
            driver.cuModuleLoadData(&mut module, text.as_ptr().cast())?;
            driver.cuModuleGetFunction(&mut bump, module, c"bump".as_ptr())?;
            driver.cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING)?;
        }
        Ok(Self {
            driver,
            context,
            bump,
            stream,
        })
    }

    pub fn chain(&self) -> Outcome<Chain<'_>> {
        let (mut graph, exec, last) = Default::default();
        // SAFETY: the pointer is valid.
        unsafe { self.driver.cuGraphCreate(&mut graph, 0) }?;
        Ok(Chain {
            raw: self,
            graph,
            exec,
            last,
        })
    }

    pub fn synchronize(&self) -> Outcome {
        // SAFETY: the stream is live.
        Ok(unsafe { self.driver.cuStreamSynchronize(self.stream) }?)
    }

    #[inline]
    fn with_kernel<R>(
        &self,
        mut x: u64,
        mut k: u32,
        lend: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> R,
    ) -> R {
        let mut n = WORDS as u32;
        let mut arguments: [*mut c_void; 3] = [
            (&raw mut x).cast(),
            (&raw mut n).cast(),
            (&raw mut k).cast(),
        ];
        lend(&CUDA_KERNEL_NODE_PARAMS {
            func: self.bump,
            grid_dim_x: 1,
            grid_dim_y: 1,
            grid_dim_z: 1,
            block_dim_x: BLOCK,
            block_dim_y: 1,
            block_dim_z: 1,
            kernel_params: arguments.as_mut_ptr(),
            ..Default::default()
        })
    }
}

fn fill(dst: u64, value: u32) -> CUDA_MEMSET_NODE_PARAMS {
    CUDA_MEMSET_NODE_PARAMS {
        dst,
        pitch: 0,
        value,
        element_size: 4,
        width: WORDS,
        height: 1,
    }
}

/// Every address is that of `WORDS` words which outlive the chain.
impl Chain<'_> {
    /// Adds to the chain `lane` a fill if `with_fill`, and then a kernel if `with_kernel`.
    pub fn add(&mut self, lane: usize, x: u64, with_fill: bool, with_kernel: bool) -> Outcome {
        let (
            Raw {
                driver, context, ..
            },
            graph,
        ) = (self.raw, self.graph);
        let after = |last: &CUgraphNode| {
            if last.is_null() {
                (null(), 0)
            } else {
                (&raw const *last, 1)
            }
        };
        if with_fill {
            let last = self.last[lane];
            let (after, count) = after(&last);
            // SAFETY: the last node is this graph's.
            unsafe {
                driver.cuGraphAddMemsetNode(
                    &mut self.last[lane],
                    graph,
                    after,
                    count,
                    &fill(x, VALUE),
                    *context,
                )
            }?;
        }
        if with_kernel {
            let last = self.last[lane];
            let (after, count) = after(&last);
            self.raw.with_kernel(x, 1, |params| {
                // SAFETY: as above.
                unsafe {
                    driver.cuGraphAddKernelNode(&mut self.last[lane], graph, after, count, params)
                }
            })?;
        }
        Ok(())
    }

    pub fn instantiate(&mut self) -> Outcome {
        // SAFETY: the graph is live.
        Ok(unsafe {
            self.raw
                .driver
                .cuGraphInstantiateWithFlags(&mut self.exec, self.graph, 0)
        }?)
    }

    #[inline]
    pub fn launch(&self) -> Outcome {
        // SAFETY: the instance and its memory are live.
        Ok(unsafe { self.raw.driver.cuGraphLaunch(self.exec, self.raw.stream) }?)
    }

    #[inline]
    pub fn set_last_kernel(&self, x: u64, k: u32) -> Outcome {
        Ok(self.raw.with_kernel(x, k, |params| {
            // SAFETY: the node is this instance's.
            unsafe {
                self.raw
                    .driver
                    .cuGraphExecKernelNodeSetParams(self.exec, self.last[0], params)
            }
        })?)
    }

    #[inline]
    pub fn set_last_fill(&self, x: u64, value: u32) -> Outcome {
        let Raw {
            driver, context, ..
        } = self.raw;
        // SAFETY: the node is this instance's.
        Ok(unsafe {
            driver.cuGraphExecMemsetNodeSetParams(
                self.exec,
                self.last[0],
                &fill(x, value),
                *context,
            )
        }?)
    }
}

impl Drop for Chain<'_> {
    fn drop(&mut self) {
        // SAFETY: both are ours, and the driver refuses a null instance.
        unsafe {
            _ = self.raw.driver.cuGraphExecDestroy(self.exec);
            _ = self.raw.driver.cuGraphDestroy(self.graph);
        }
    }
}
