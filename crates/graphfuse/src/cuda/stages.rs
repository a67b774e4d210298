//! Choosing the fastest way to run each wave of a list of fills and copies.

use std::borrow::Cow;

use graphfuse_plan::{Op, Region, Waves, graph::Place};

use super::command::Command;
use super::context::Context;
use super::pair::Pair;
use super::pieces::{self, Piece};
use super::program::Lowering;
use super::wave::Wave;

/// One block runs waves of up to this many small ops sooner than a launch for each would.
const THIN_WAVE: usize = 2;

pub(super) enum Stage {
    Plain(Command),
    Parallel(Wave),
    Serial(Wave),
}

/// The ops as a [`Pair`], if that is the fastest way to run them.
pub(super) fn as_pair(
    context: &Context,
    ops: &[Op],
    waves: &Waves,
    lowering: Lowering,
) -> Option<Pair> {
    let pair = Pair::new(ops).filter(|_| waves.len() == 1)?;
    let stays_plain = (ops.len() == 1 && lowering == Lowering::Fastest)
        && plain_if_faster(context, &ops[0], true).is_some();
    // Over the bus, more than a few single bytes are slow.
    let mut sides = ops.iter().flat_map(Op::sides);
    let crosses = pair.blocks() > 2 && sides.any(|side| is_remote(context, side));
    (!stays_plain && !crosses).then_some(pair)
}

/// Appends the stages' pieces to `table`. `None` if there are too many.
pub(super) fn stages(
    context: &Context,
    ops: &[Op],
    waves: &Waves,
    lowering: Lowering,
    table: &mut Vec<Piece>,
) -> Option<Vec<Stage>> {
    let is_thin = |wave: &&[u32]| {
        lowering != Lowering::WaveByWave
            && wave.len() <= THIN_WAVE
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
                |index: u32| plain_if_faster(context, &ops[index as usize], wave.len() == 1);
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

/// The driver's own node, where `graphfuse bench --suite shapes` finds it no slower than our kernel.
#[inline]
fn plain_if_faster(context: &Context, op: &Op, alone: bool) -> Option<Command> {
    // A copy engine crosses the bus a tenth faster than a kernel, which pays for a node of its own.
    let may_cross = op.dst().bytes() >= if alone { 64 << 10 } else { 4 << 20 };
    if !alone && !may_cross {
        return None;
    }
    let op = op.flattened();
    let crosses = || {
        (may_cross && op.src().is_some() && op.dst().row() >= 512)
            && op.sides().any(|side| is_remote(context, side))
    };
    let is_faster = alone && suits_the_driver(&op) || crosses();
    (is_faster && op.sides().all(|side| context.is_in_one_allocation(side)))
        .then(|| Command::plain(&op))?
}

/// The driver spends a block on each row, and gives large or unaligned copies to a copy engine, which
/// within the device is slower than a kernel.
fn suits_the_driver(op: &Op) -> bool {
    let dst = op.dst();
    let is_aligned = |side: Region| {
        let rows = if side.rows() > 1 {
            side.row() | side.pitch()
        } else {
            0
        };
        (side.start() | rows).is_multiple_of(16)
    };
    let aligned = is_aligned(dst) && op.src().is_none_or(is_aligned);
    let few_rows = dst.rows() <= if aligned { 1024 } else { 1536 };
    match op.src() {
        None => few_rows || dst.row() >= 4096,
        Some(_) if aligned && dst.rows() == 1 => dst.bytes() <= 256 << 20,
        Some(_) => few_rows && dst.bytes() <= 64 << 10,
    }
}

fn is_remote(context: &Context, side: Region) -> bool {
    context.place_of(side.start()).is_ok_and(|place| {
        !matches!(place, Place::Managed) && place != Place::Device(context.ordinal)
    })
}
