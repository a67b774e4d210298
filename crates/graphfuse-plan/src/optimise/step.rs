//! The members of a segment, as the passes see them.

use crate::Op;
use crate::graph::{Access, Kind};
use crate::order::{Conflicts, Links, Role, Touches};

#[derive(Clone, Copy)]
pub(super) enum Action {
    Transfer { op: Op, device: u32 },
    Whole,
    Overwritten,
    Empty,
}

/// One member of the segment, as the passes have left it.
pub(super) struct Step<'a> {
    pub kind: &'a Kind,
    pub action: Action,
    /// The fill that this copy has become.
    pub fill: Option<Op>,
    /// Whether it may conflict with another.
    pub contested: bool,
}

impl Step<'_> {
    pub fn op(&self) -> Option<Op> {
        match self.action {
            Action::Transfer { op, .. } => Some(op),
            _ => None,
        }
    }

    pub fn device(&self) -> Option<u32> {
        match self.action {
            Action::Transfer { device, .. } => Some(device),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn each_access(&self, visit: impl FnMut(Access)) {
        match &self.action {
            Action::Transfer { op, .. } => Access::each_of(op, visit),
            Action::Whole => _ = self.kind.each_access(visit),
            Action::Overwritten | Action::Empty => {}
        }
    }
}

/// For each step, earlier ones that it must wait for.
pub(super) fn conflicts(steps: &mut [Step<'_>]) -> Links {
    let mut touches = Touches::with_capacity(steps.len());
    for step in &*steps {
        touches.push(|node| step.each_access(|access| node.add(access)));
    }
    let mut conflicts = Conflicts::new(&touches);
    let mut waits = Links::with_capacity(steps.len());
    for at in 0..steps.len() {
        waits.push(conflicts.next(Role::Ordinary).iter().map(|wait| wait.node));
        for &wait in waits.of(at as u32) {
            (steps[at].contested, steps[wait as usize].contested) = (true, true);
        }
    }
    waits
}
