//! Laying nodes out as a few chains, with no more edges between them than their waits need.

use crate::cost::{CostModel, Load};
use crate::order::Links;

pub(super) struct Layout {
    /// Each chain's nodes.
    pub branches: Vec<Vec<u32>>,
    /// The nodes that each has an edge from.
    pub edges: Links,
}

impl Layout {
    pub fn chain(count: usize) -> Self {
        let mut edges = Links::with_capacity(count);
        for node in 0..count as u32 {
            edges.push(node.checked_sub(1));
        }
        let branches = vec![(0..count as u32).collect()];
        Self { branches, edges }
    }

    /// At most `width` chains. Every wait is for an earlier node.
    pub fn spread(loads: &[Load], waits: &Links, width: usize, cost: &CostModel) -> Self {
        let mut branches = vec![Vec::new(); width];
        let mut edges = Links::with_capacity(loads.len());
        // For each node and branch, one more than the branch's last node that is it or comes before it.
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
                let (branch, end) = placed[wait as usize];
                if end >= ready {
                    (ready, home) = (end, Some(branch));
                }
            }

            // A kernel may take any time, so a branch that adds no wait beats one that looks free.
            let offer = |branch: usize| {
                let last: Option<&u32> = branches[branch].last();
                let crossing = if home.is_none_or(|home| home == branch) {
                    0.0
                } else {
                    cost.crossing
                };
                let free = last.map_or(0.0, |&last| placed[last as usize].1);
                (
                    last.is_some_and(|&last| clock[branch] <= last),
                    free.max(ready + crossing),
                    branch,
                )
            };
            let best = (0..width.min(used + 1))
                .map(offer)
                .reduce(|best, next| if next < best { next } else { best });
            let (_, start, branch) = best.unwrap_or_default();

            direct.extend(waits.of(node).iter().chain(branches[branch].last()));
            direct.sort_unstable_by(|a: &u32, b| b.cmp(a));
            clock.fill(0);
            edges.push(direct.drain(..).filter(|&wait| {
                let needed = clock[placed[wait as usize].0] <= wait;
                if needed {
                    follow(clock, wait);
                }
                needed
            }));
            clock[branch] = node + 1;
            branches[branch].push(node);
            used = used.max(branch + 1);
            placed.push((branch, start + load.latency));
        }
        branches.truncate(used);
        Self { branches, edges }
    }
}
