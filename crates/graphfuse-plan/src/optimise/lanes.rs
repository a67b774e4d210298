//! Laying nodes out as a few chains, with no more edges between them than their waits need.

use crate::cost::{CostModel, Load};
use crate::order::Links;

pub(super) struct Layout {
    /// Each chain's nodes.
    pub lanes: Vec<Vec<u32>>,
    /// The nodes that each has an edge from.
    pub edges: Links,
}

impl Layout {
    pub fn chain(count: usize) -> Self {
        let mut edges = Links::with_capacity(count);
        for node in 0..count as u32 {
            edges.push(node.checked_sub(1));
        }
        let lanes = vec![(0..count as u32).collect()];
        Self { lanes, edges }
    }

    /// At most `width` chains. Every wait is for an earlier node.
    pub fn spread(loads: &[Load], waits: &Links, width: usize, cost: &CostModel) -> Self {
        let mut lanes = vec![Vec::new(); width];
        let mut edges = Links::with_capacity(loads.len());
        // For each node and lane, one more than the lane's last node that is it or comes before it.
        let mut clocks = vec![0u32; loads.len() * width];
        let mut placed: Vec<(usize, f64)> = Vec::with_capacity(loads.len());
        let (mut direct, mut used) = (Vec::new(), 0);
        for (node, load) in (0u32..).zip(loads) {
            let (earlier, clock) = clocks.split_at_mut(node as usize * width);
            let clock = &mut clock[..width];
            let follow = |clock: &mut [u32], wait: u32| {
                for (ours, theirs) in clock.iter_mut().zip(&earlier[wait as usize * width..]) {
                    *ours = (*ours).max(*theirs);
                }
            };
            let (mut ready, mut home) = (0.0, None);
            for &wait in waits.of(node) {
                follow(clock, wait);
                let (lane, end) = placed[wait as usize];
                if end >= ready {
                    (ready, home) = (end, Some(lane));
                }
            }

            // A kernel may take any time, so a lane that adds no wait beats one that looks free.
            let offer = |lane: usize| {
                let last: Option<&u32> = lanes[lane].last();
                let crossing = if home.is_none_or(|home| home == lane) {
                    0.0
                } else {
                    cost.crossing
                };
                let free = last.map_or(0.0, |&last| placed[last as usize].1);
                (
                    last.is_some_and(|&last| clock[lane] <= last),
                    free.max(ready + crossing),
                    lane,
                )
            };
            let best = (0..width.min(used + 1))
                .map(offer)
                .reduce(|best, next| if next < best { next } else { best });
            let (_, start, lane) = best.unwrap_or_default();

            direct.extend(waits.of(node).iter().chain(lanes[lane].last()));
            direct.sort_unstable_by(|a: &u32, b| b.cmp(a));
            clock.fill(0);
            edges.push(direct.drain(..).filter(|&wait| {
                let needed = clock[placed[wait as usize].0] <= wait;
                if needed {
                    follow(clock, wait);
                }
                needed
            }));
            clock[lane] = node + 1;
            lanes[lane].push(node);
            used = used.max(lane + 1);
            placed.push((lane, start + load.latency));
        }
        lanes.truncate(used);
        Self { lanes, edges }
    }
}
