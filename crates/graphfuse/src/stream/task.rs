//! What one call has the CPU do, in a form that a capture can keep.
#![allow(unsafe_code)]

use std::sync::Arc;

use graphfuse_plan::graph::Kind;

use crate::memory::Held;
use crate::{Event, Result};

/// The CPU's counterpart of a launch.
pub(crate) trait CpuCode: Send + Sync {
    /// Whether a user wrote it, so that it may take any time and wait for anything.
    fn is_user_code(&self) -> bool;

    /// # Safety
    /// The memory of its task must be locked.
    unsafe fn run(&self) -> Result<()>;
}

pub(crate) struct CpuTask {
    /// The call as a plan sees it.
    pub kind: Kind,
    /// All that it touches.
    pub held: Held,
    pub action: Action,
}

pub(crate) enum Action {
    /// The kind has them. Only a capture takes these, since their callers run them faster.
    Ops,
    Record(Event),
    Wait(Event),
    Run(Arc<dyn CpuCode>),
}

impl Action {
    /// `held` must have all that it touches.
    pub(super) fn run(self, held: &Held) -> Result<()> {
        match self {
            Self::Ops => unreachable!("only a capture takes these"),
            Self::Record(event) => event.record_on_cpu(),
            Self::Wait(_) => {}
            Self::Run(code) => {
                let _locked = held.lock_for(code.is_user_code())?;
                // SAFETY: the task's memory has just been locked.
                unsafe { code.run() }?;
            }
        }
        Ok(())
    }
}
