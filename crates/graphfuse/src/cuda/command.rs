//! One launch, which can go on a stream, into a graph, or in place of an instantiated node.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;

use graphfuse_plan::{Op, Region, Source};
use graphfuse_sys::*;

use super::context::Context;
use super::exec::pointer;
use super::lane::Queue;
use crate::Result;

/// The largest pitch that the driver's 2D calls take.
pub(super) const MAX_PITCH: u64 = i32::MAX as u64;

/// A command owns nothing: whoever uses one keeps what it points at alive.
#[derive(Clone)]
pub(crate) enum Command {
    /// One of our kernels, each of which takes one struct.
    Kernel {
        function: CUfunction,
        blocks: u32,
        threads: u32,
        argument: Vec<u8>,
    },
    Fill(CUDA_MEMSET_NODE_PARAMS),
    Copy {
        dst: Region,
        src: Region,
    },
}

/// `element_size` is 1, 2 or 4.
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

pub(crate) fn copy_params(dst: Region, src: Region) -> CUDA_MEMCPY3D {
    let pitch = |side: Region| {
        if side.rows() == 1 {
            0
        } else {
            side.pitch() as usize
        }
    };
    CUDA_MEMCPY3D {
        src_memory_type: CU_MEMORYTYPE_UNIFIED,
        src_device: src.start(),
        src_pitch: pitch(src),
        dst_memory_type: CU_MEMORYTYPE_UNIFIED,
        dst_device: dst.start(),
        dst_pitch: pitch(dst),
        width_in_bytes: dst.row() as usize,
        height: dst.rows() as usize,
        depth: 1,
        ..Default::default()
    }
}

impl Command {
    /// The op as the driver's own node, if there is one for it.
    #[inline]
    pub fn plain(op: &Op) -> Option<Self> {
        let dst = op.dst();
        if dst.rows() > 1 && dst.pitch().max(op.src().map_or(0, |src| src.pitch())) > MAX_PITCH {
            return None;
        }
        match op.source() {
            Source::Memory(src) => Some(Self::Copy { dst, src }),
            Source::Value {
                element_size: 8, ..
            } => None,
            Source::Value {
                value,
                element_size,
            } => Some(Self::Fill(fill_params(dst, value as u32, element_size))),
        }
    }

    /// # Safety
    /// What it points at must stay alive until it has run.
    #[inline]
    pub unsafe fn enqueue(&self, queue: &Queue) -> Result<()> {
        let (driver, stream) = (queue.context.driver, queue.raw);
        // SAFETY: passed on to the caller. The driver copies the parameters.
        Ok(unsafe {
            match *self {
                Self::Kernel {
                    function,
                    blocks,
                    threads,
                    ref argument,
                } => {
                    let mut argument = argument.as_ptr().cast_mut().cast();
                    driver.cuLaunchKernel(
                        function,
                        blocks,
                        1,
                        1,
                        threads,
                        1,
                        1,
                        0,
                        stream,
                        &mut argument,
                        null_mut(),
                    )
                }
                Self::Fill(CUDA_MEMSET_NODE_PARAMS {
                    dst,
                    pitch,
                    value,
                    element_size,
                    width,
                    height,
                }) => match (element_size, height) {
                    (1, 1) => driver.cuMemsetD8Async(dst, value as u8, width, stream),
                    (2, 1) => driver.cuMemsetD16Async(dst, value as u16, width, stream),
                    (_, 1) => driver.cuMemsetD32Async(dst, value, width, stream),
                    (1, _) => {
                        driver.cuMemsetD2D8Async(dst, pitch, value as u8, width, height, stream)
                    }
                    (2, _) => {
                        driver.cuMemsetD2D16Async(dst, pitch, value as u16, width, height, stream)
                    }
                    (_, _) => driver.cuMemsetD2D32Async(dst, pitch, value, width, height, stream),
                },
                Self::Copy { dst, src } if dst.rows() == 1 => {
                    driver.cuMemcpyAsync(dst.start(), src.start(), dst.row() as usize, stream)
                }
                Self::Copy { dst, src } => driver.cuMemcpy3DAsync(&copy_params(dst, src), stream),
            }
        }?)
    }

    /// # Safety
    /// The context must be entered, and `after` be nodes of `graph`, which no other thread uses.
    #[inline]
    pub unsafe fn add(
        &self,
        context: &Context,
        graph: CUgraph,
        after: &[CUgraphNode],
    ) -> Result<CUgraphNode> {
        // SAFETY: passed on to the caller.
        unsafe { self.add_in(context, context.raw, graph, after) }
    }

    /// Adds a node that runs in `within`, which is the context or a green one of it.
    ///
    /// # Safety
    /// As for [`add`](Self::add).
    pub unsafe fn add_in(
        &self,
        context: &Context,
        within: CUcontext,
        graph: CUgraph,
        after: &[CUgraphNode],
    ) -> Result<CUgraphNode> {
        let (driver, mut node, mut slot) = (context.driver, CUgraphNode::NULL, null_mut());
        let (count, after) = (after.len(), pointer(after));
        // SAFETY: passed on to the caller. The driver copies the parameters.
        unsafe {
            match self {
                Self::Kernel { .. } => driver.cuGraphAddKernelNode(
                    &mut node,
                    graph,
                    after,
                    count,
                    &self.kernel_params(context, within, &mut slot),
                ),
                Self::Fill(fill) => {
                    driver.cuGraphAddMemsetNode(&mut node, graph, after, count, fill, within)
                }
                Self::Copy { dst, src } => driver.cuGraphAddMemcpyNode(
                    &mut node,
                    graph,
                    after,
                    count,
                    &copy_params(*dst, *src),
                    within,
                ),
            }
        }?;
        Ok(node)
    }

    /// Makes later launches of `exec` run this in place of `node`. If the driver refuses, as it does
    /// for another kind of node or another 2D shape, the node stays as it was.
    ///
    /// # Safety
    /// The context must be entered, and `node` be of the graph that `exec` was made from.
    #[inline]
    pub unsafe fn replace(
        &self,
        context: &Context,
        exec: CUgraphExec,
        node: CUgraphNode,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.replace_in(context, context.raw, exec, node) }
    }

    /// The same for a node that was [added in](Self::add_in) `within`.
    ///
    /// # Safety
    /// As for [`replace`](Self::replace).
    pub unsafe fn replace_in(
        &self,
        context: &Context,
        within: CUcontext,
        exec: CUgraphExec,
        node: CUgraphNode,
    ) -> Result<()> {
        let (driver, mut slot) = (context.driver, null_mut());
        // SAFETY: passed on to the caller. The driver copies the parameters.
        Ok(unsafe {
            match self {
                Self::Kernel { .. } => driver.cuGraphExecKernelNodeSetParams(
                    exec,
                    node,
                    &self.kernel_params(context, within, &mut slot),
                ),
                Self::Fill(fill) => driver.cuGraphExecMemsetNodeSetParams(exec, node, fill, within),
                Self::Copy { dst, src } => driver.cuGraphExecMemcpyNodeSetParams(
                    exec,
                    node,
                    &copy_params(*dst, *src),
                    within,
                ),
            }
        }?)
    }

    /// Whether [`replace`](Self::replace) may put this in place of `old`. Always ask first.
    ///
    /// Only a fill's address and value may change. Driver 580 accepts a new element size for one
    /// row, and then sometimes writes bytes of neither the old value nor the new.
    pub fn can_replace(&self, old: &Self) -> bool {
        match (self, old) {
            (Self::Kernel { .. }, Self::Kernel { .. }) => true,
            (Self::Fill(new), Self::Fill(old)) => {
                *old == CUDA_MEMSET_NODE_PARAMS {
                    dst: old.dst,
                    value: old.value,
                    ..*new
                }
            }
            (Self::Copy { dst: new, .. }, Self::Copy { dst: old, .. }) => {
                new.rows() == 1 && old.rows() == 1
            }
            _ => false,
        }
    }

    /// Whether each of `new` [can replace](Self::can_replace) its counterpart in `old`, which has as many.
    pub fn can_replace_all(new: &[Self], old: &[Self]) -> bool {
        new.len() == old.len() && new.iter().zip(old).all(|(new, old)| new.can_replace(old))
    }

    fn kernel_params(
        &self,
        context: &Context,
        within: CUcontext,
        slot: &mut *mut c_void,
    ) -> CUDA_KERNEL_NODE_PARAMS {
        let Self::Kernel {
            function,
            blocks,
            threads,
            argument,
        } = self
        else {
            unreachable!("only kernels ask")
        };
        *slot = argument.as_ptr().cast_mut().cast();
        // A function belongs to its context, so another one takes the kernel.
        let other = (within != context.raw).then(|| context.identify(*function, CUkernel::NULL));
        let (func, kern, ctx) = match other.flatten() {
            Some(own) => (CUfunction::NULL, own.kernel, within),
            None => (*function, CUkernel::NULL, CUcontext::NULL),
        };
        CUDA_KERNEL_NODE_PARAMS {
            func,
            kern,
            ctx,
            grid_dim_x: *blocks,
            grid_dim_y: 1,
            grid_dim_z: 1,
            block_dim_x: *threads,
            block_dim_y: 1,
            block_dim_z: 1,
            kernel_params: slot,
            ..Default::default()
        }
    }
}
