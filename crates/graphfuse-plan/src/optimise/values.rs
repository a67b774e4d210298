//! The passes that follow values: copies of filled bytes, and writes that nothing reads.
//!
//! A node that moves whole may read, write or leave any byte that it declares, enabled or not.

use super::facts::Facts;
use super::step::{Action, Step};
use crate::op::largest_value;
use crate::{Op, Region};

/// Turns each copy of bytes that hold one pattern into a fill. Returns whether there was any.
pub(super) fn copies_to_fills(steps: &mut [Step<'_>]) -> bool {
    let is_fill = |op: &Op| op.src().is_none();
    let ops = || {
        steps
            .iter()
            .filter(|step| step.contested)
            .filter_map(Step::op)
    };
    if !ops().skip_while(|op| !is_fill(op)).any(|op| !is_fill(&op)) {
        return false;
    }
    let (mut patterns, mut any) = (Facts::default(), false);
    for step in steps.iter_mut().filter(|step| step.contested) {
        let Action::Transfer { op, .. } = &mut step.action else {
            step.each_access(|access| {
                if access.writes {
                    patterns.forget(&access.region);
                }
            });
            continue;
        };
        if let Some(fill) = (op.src()).and_then(|src| fill_for(op.dst(), src, patterns.get(&src)?))
        {
            (*op, step.fill, any) = (fill, Some(fill), true);
        }
        match op.pattern() {
            Some(pattern) => patterns.learn(op.dst(), pattern),
            None => patterns.forget(&op.dst()),
        }
    }
    any
}

/// The fill that leaves in `dst` what `src` holds, if the driver has an element for it.
fn fill_for(dst: Region, src: Region, pattern: u64) -> Option<Op> {
    let size = [1, 2, 4]
        .into_iter()
        .find(|&size| pattern.rotate_right(8 * size) == pattern)?;
    let value = pattern.rotate_right(8 * (src.start() % 8) as u32) & largest_value(size.into());
    Op::fill(dst, value, size as u8).filter(|_| src.pitch().is_multiple_of(size.into()))
}

/// Drops each fill or copy whose bytes are all overwritten unread. Returns whether there was any.
///
/// Every byte counts as read at the segment's end, by a later node or by the next launch.
pub(super) fn dead_writes(steps: &mut [Step<'_>]) -> bool {
    let (mut doomed, mut any) = (Facts::default(), false);
    let Some(first) = steps
        .iter()
        .position(|step| step.contested && step.op().is_some())
    else {
        return false;
    };
    for step in steps[first..]
        .iter_mut()
        .rev()
        .filter(|step| step.contested)
    {
        match step.op() {
            Some(op) if doomed.get(&op.dst()).is_some() => {
                (step.action, any) = (Action::Overwritten, true)
            }
            Some(op) => {
                doomed.learn(op.dst(), ());
                op.src().inspect(|src| doomed.forget(src));
            }
            None => step.each_access(|access| doomed.forget(&access.region)),
        }
    }
    any
}
