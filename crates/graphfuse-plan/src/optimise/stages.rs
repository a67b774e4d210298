//! Choosing which fills and copies run together: fusing, and hoisting past declared nodes.
//!
//! Each node that moves whole takes the earliest stage that it can. That leaves every fill and copy
//! a window of stages, and the fewest stages that meet all the windows become the batches.

use super::step::{Action, Step};
use crate::order::Links;

/// Where a step runs. Sorting by this, and then by index, gives a legal order.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slot {
    stage: u32,
    /// A stage's batches come before its other nodes.
    whole: bool,
    /// Keeps apart what lies between different kernels, where those run side by side.
    branch: u32,
    device: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Placed {
    pub slot: Slot,
    /// The nearest steps that move whole and must stay before it, and after it.
    pub bounds: [Option<u32>; 2],
}

pub(super) fn place(steps: &[Step<'_>], waits: &Links, hoist: bool, parallel: bool) -> Vec<Placed> {
    let whole = |at: usize| matches!(steps[at].action, Action::Whole);
    let unplaced = Placed {
        slot: Slot::default(),
        bounds: [None; 2],
    };
    let mut placed = vec![unplaced; steps.len()];
    let (mut passed, mut devices_meet) = (0, false);
    for (at, step) in steps.iter().enumerate() {
        let (mut stage, mut above) = (if hoist { 0 } else { passed }, None);
        for &wait in waits.of(at as u32) {
            let (earlier, is_whole) = (placed[wait as usize], whole(wait as usize));
            stage = stage.max(earlier.slot.stage + u32::from(is_whole));
            above = above.max(if is_whole {
                Some(wait)
            } else {
                earlier.bounds[0]
            });
            let devices = step.device().zip(steps[wait as usize].device());
            devices_meet |= devices.is_some_and(|(ours, theirs)| ours != theirs);
        }
        passed += u32::from(whole(at));
        (placed[at].slot.stage, placed[at].slot.whole) = (stage, whole(at));
        placed[at].bounds[0] = above;
    }

    let transfers = || (0..steps.len()).filter(|&at| steps[at].op().is_some());
    if hoist && passed > 0 {
        let mut latest = vec![u32::MAX; steps.len()];
        for at in (0..steps.len()).rev() {
            let (limit, below) = match whole(at) {
                true => (placed[at].slot.stage, Some(at as u32)),
                false => (latest[at], placed[at].bounds[1]),
            };
            for &wait in waits.of(at as u32) {
                if limit < latest[wait as usize] {
                    (latest[wait as usize], placed[wait as usize].bounds[1]) = (limit, below);
                }
            }
        }
        let mut windows: Vec<_> = transfers()
            .map(|at| (latest[at], placed[at].slot.stage))
            .collect();
        windows.sort_unstable();
        let mut chosen: Vec<u32> = Vec::new();
        for (latest, earliest) in windows {
            if chosen.last().is_none_or(|&stage| stage < earliest) {
                chosen.push(latest);
            }
        }
        for at in transfers() {
            let Placed { slot, bounds } = &mut placed[at];
            slot.stage = chosen[chosen.partition_point(|&stage| stage < slot.stage)];
            slot.branch = match *bounds {
                [Some(above), Some(_)] if parallel => above + 1,
                [Some(_), None] if parallel => u32::MAX,
                _ => 0,
            };
        }
    }
    for at in transfers().filter(|_| !devices_meet) {
        placed[at].slot.device = steps[at].device().unwrap_or(0);
    }
    placed
}
