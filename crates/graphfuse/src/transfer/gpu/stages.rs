//! Choosing the fastest way to run each wave of a list of fills and copies.

use std::borrow::Cow;

use graphfuse_plan::cost::CostModel;
use graphfuse_plan::{Op, Region, Waves, graph::Place};

use super::command::Command;
use super::pieces::{self, Piece};
use super::wave::Wave;
use crate::device::{Gpu, place_of};

/// What the launches should be like.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lowering {
    /// As many as is fastest, the driver's own nodes among them. They may run any number of times at once.
    Fastest,
    /// Exactly one kernel, so that it can replace any other. It may not run twice at once.
    OneKernel,
    /// A kernel for each wave, so that each is whole, for any observer, before the next begins. The
    /// optimiser would fuse the driver's own nodes.
    WaveByWave,
}

pub(super) enum Stage {
    Plain(Command),
    Parallel(Wave),
    Serial(Wave),
}

/// Appends the stages' pieces to `table`. `None` if there are too many.
pub(super) fn stages(
    gpu: &Gpu,
    ops: &[Op],
    waves: &Waves,
    lowering: Lowering,
    table: &mut Vec<Piece>,
) -> Option<Vec<Stage>> {
    let cost = CostModel::default();
    let is_thin = |wave: &&[u32]| {
        lowering != Lowering::WaveByWave
            && wave.len() <= cost.thin_entries
            && wave
                .iter()
                .all(|&index| pieces::fits_a_block(&ops[index as usize]))
    };
    let (mut stages, mut waves) = (Vec::new(), waves.iter().peekable());
    while let Some(wave) = waves.next() {
        if waves.peek().is_some_and(is_thin) && is_thin(&wave) {
            let first = table.len();
            for &index in wave
                .iter()
                .chain(std::iter::from_fn(|| waves.next_if(is_thin)).flatten())
            {
                pieces::cut(&ops[index as usize], |_, piece| table.push(piece));
            }
            stages.push(Stage::Serial(Wave::serial(first..table.len())?));
            continue;
        }
        let mut rest = Cow::Borrowed(wave);
        if lowering == Lowering::Fastest {
            let plain =
                |index: u32| plain_if_faster(gpu, &cost, &ops[index as usize], wave.len() == 1);
            if wave.iter().any(|&index| plain(index).is_some()) {
                rest.to_mut().retain(|&index| {
                    plain(index)
                        .map(|command| stages.push(Stage::Plain(command)))
                        .is_none()
                });
            }
        }
        if !rest.is_empty() {
            stages.push(Stage::Parallel(Wave::append(table, ops, &rest)?));
        }
    }
    Some(stages)
}

/// The driver's own node, where the cost model prefers it and the driver takes it.
#[inline]
fn plain_if_faster(gpu: &Gpu, cost: &CostModel, op: &Op, alone: bool) -> Option<Command> {
    let is_remote = |side: Region| {
        let place = place_of(gpu.context, side.start());
        place.is_ok_and(|it| it != Place::Managed && it != Place::Device(gpu.context.ordinal))
    };
    let is_faster = cost.prefers_driver(op, alone, || op.sides().any(is_remote));
    (is_faster && op.sides().all(|it| gpu.context.is_in_one_allocation(it)))
        .then(|| Command::plain(&op.flattened()))?
}
