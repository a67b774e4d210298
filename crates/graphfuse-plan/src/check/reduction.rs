//! What a reduction means, one element at a time.

use graphfuse_codegen::Scalar;

use crate::ir::reduction::{Ends, Order, Reduction};

/// The lane, counted over all blocks, and the set that a row's element goes to. The row begins at element `first`.
fn taker(order: &Order, first: u64, at: u64) -> (u64, u64) {
    let ([down, across], length, run) = (order.lanes.map(u64::from), order.lengths[1], order.run);
    let (line, at, lanes) = (at / length, at % length, across * order.blocks);
    let head = if order.ends == Ends::Aligned {
        (run - first % run) % run
    } else {
        0
    };
    let tail = match order.ends {
        Ends::None => length,
        Ends::Aligned => length - (length - head) % run,
        Ends::Singly => length - length % (run * lanes),
    };
    match at {
        _ if at < head => (first % run + at, 0),
        _ if at >= tail => ((at - tail) % lanes, 0),
        _ => {
            let (runs, within) = ((at - head) / run, (at - head) % run);
            (
                line % down * across + runs % lanes,
                (runs / lanes * run + within) % order.sets,
            )
        }
    }
}

/// One block's last states. `element` gives an operand's at a place in the row.
pub(super) fn reduce(
    it: &Reduction,
    first: u64,
    block: u64,
    element: &dyn Fn(usize, u64) -> Scalar,
) -> Vec<Scalar> {
    let (order, width) = (&it.order, u64::from(it.order.width()));
    let mut lanes = vec![vec![it.start.clone(); order.sets as usize]; width as usize];
    // The other blocks' elements are passed over, a turn at a time.
    let turn = width * order.run;
    let near = |turns: u64| {
        (turns * order.blocks + block) * turn..(turns * order.blocks + block + 2) * turn
    };
    let (mut next, ends) = (
        0,
        [
            0..order.run,
            order.length().saturating_sub(order.run)..order.length(),
        ],
    );
    let middle = (0..order.length().div_ceil(turn * order.blocks)).map(near);
    for places in [ends[0].clone()]
        .into_iter()
        .chain(middle)
        .chain([ends[1].clone()])
    {
        for at in places.start.max(next)..places.end.min(order.length()) {
            let (lane, set) = taker(order, first, at);
            if lane / width == block {
                let states = &mut lanes[(lane % width) as usize][set as usize];
                *states = it
                    .step
                    .iter()
                    .map(|step| step.evaluate(&|number| element(number, at), states, at))
                    .collect();
            }
            next = at + 1;
        }
    }
    let join = |own: Vec<Scalar>, other: Vec<Scalar>| {
        let both = [own, other].concat();
        Vec::from_iter(
            it.join
                .iter()
                .map(|join| join.evaluate(&|_| unreachable!("a join has no operand"), &both, 0)),
        )
    };
    let (mut lanes, mut joined) = (
        Vec::from_iter(
            lanes
                .into_iter()
                .filter_map(|sets| sets.into_iter().reduce(join)),
        ),
        0,
    );
    for bit in &order.tree {
        joined |= bit.map_or(0, |it| 1 << it);
        for lane in (0..lanes.len()).filter(|it| it & joined == 0) {
            let other = bit.map_or(&it.start, |bit| &lanes[lane | 1 << bit]).clone();
            lanes[lane] = join(std::mem::take(&mut lanes[lane]), other);
        }
    }
    lanes.swap_remove(0)
}
