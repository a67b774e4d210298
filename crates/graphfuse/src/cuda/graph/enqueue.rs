//! Putting one node's work straight on a stream.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::Arc;

use graphfuse_sys::*;

use super::params;
use super::transfers::Launches;
use crate::Result;
use crate::cuda::{Lane, Lowering, Queue};
use crate::graph::{Addresses, Payload, Work};
use crate::kernel::Call;

impl Lane {
    /// The work must use no scratch memory, and its memory be locked unless the lane is being captured.
    pub fn enqueue(&self, Work { kind, item }: Work) -> Result<()> {
        let launches = match &item.payload {
            Payload::Table(table) => Launches::of_table(table),
            _ => Launches::new(self.context, kind.ops(), Lowering::Fastest)?,
        };
        let uses = Arc::new((item, launches));
        let (item, launches) = &*uses;
        self.submit(&uses, |queue| {
            let (driver, stream) = (queue.context.driver, queue.raw);
            // In a capture, only an external event is a node. Others would draw streams into it.
            let flag = |external| if queue.capturing { external } else { 0 };
            // SAFETY: `uses` holds all that the work points at.
            unsafe {
                match &item.payload {
                    Payload::Kernel(call) => launch(queue, call)?,
                    Payload::Record(it) => driver.cuEventRecordWithFlags(
                        params::event(it),
                        stream,
                        flag(CU_EVENT_RECORD_EXTERNAL),
                    )?,
                    Payload::Wait(it) => driver.cuStreamWaitEvent(
                        stream,
                        params::event(it),
                        flag(CU_EVENT_WAIT_EXTERNAL),
                    )?,
                    _ => (launches.commands().iter())
                        .try_for_each(|command| command.enqueue(queue))?,
                }
            }
            Ok(())
        })
    }
}

impl Launches {
    pub(super) fn of_table(table: &crate::table::Shared) -> Self {
        let sweep = table.sweep.as_ref().expect("built on this GPU");
        Self::Borrowed(sweep.commands[..].into())
    }
}

/// # Safety
/// The call's function and memory must be among the submission's `uses`.
unsafe fn launch(queue: &Queue, call: &Call) -> Result<()> {
    let mut attributes = params::attributes(&call.launch);
    params::with_kernel(call, &Addresses::default(), |kernel| {
        let config = CUlaunchConfig {
            grid_dim_x: kernel.grid_dim_x,
            grid_dim_y: kernel.grid_dim_y,
            grid_dim_z: kernel.grid_dim_z,
            block_dim_x: kernel.block_dim_x,
            block_dim_y: kernel.block_dim_y,
            block_dim_z: kernel.block_dim_z,
            shared_mem_bytes: kernel.shared_mem_bytes,
            h_stream: queue.raw,
            attrs: if attributes.is_empty() {
                null_mut()
            } else {
                attributes.as_mut_ptr()
            },
            num_attrs: attributes.len() as u32,
        };
        // SAFETY: passed on to the caller. The declaration vouches for a launch that passed its rules.
        Ok(unsafe {
            (queue.context.driver).cuLaunchKernelEx(
                &config,
                kernel.func,
                kernel.kernel_params,
                null_mut(),
            )
        }?)
    })
}
