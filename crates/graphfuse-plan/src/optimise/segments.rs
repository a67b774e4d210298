//! Cutting a plan into segments: nodes that have the same fixed nodes before them and after them.
//!
//! However a segment is rearranged, no fixed node gains or loses a node that it waits for, or one
//! that waits for it. That keeps results, and it keeps kernels that wait on each other across
//! branches, as collectives do, from deadlock.

use std::collections::HashMap;

use super::class::Class;
use crate::cost::Load;
use crate::order::Links;
use crate::{NodeId, Plan};

/// The label of a node with no fixed node on that side.
const NONE: u32 = u32::MAX;
/// A larger set enters other sets as one member. Equal sets may then get different labels, which
/// only cuts a segment in two.
const LARGEST_OPENED: usize = 16;

/// A segment in its plan. Nodes are numbered by their index in `members`.
pub(super) struct Input<'a> {
    pub plan: &'a Plan,
    pub classes: &'a [Class],
    pub members: &'a [NodeId],
    pub loads: Vec<Load>,
    /// The members that each has an edge from.
    pub edges: Links,
    /// A node outside that comes directly before the segment, and one directly after.
    pub outside: [Option<NodeId>; 2],
    /// What branching the segment would cost the rest of the plan.
    pub toll: f64,
}

/// Each segment's nodes, in the order given. Nodes in none stay as they are, and with `is_cautious`
/// those are all the kernels whose overlap a rewrite could end.
pub(super) fn find(
    order: &[NodeId],
    classes: &[Class],
    before: &Links,
    after: &Links,
    is_cautious: bool,
) -> Vec<Vec<NodeId>> {
    let movable = || {
        order
            .iter()
            .copied()
            .filter(|id| !classes[id.index()].is_fixed())
    };
    let above = labels(movable(), classes, before);
    let below = labels(movable().rev(), classes, after);

    let mut segments: Vec<Vec<NodeId>> = Vec::new();
    let mut segment_of = vec![usize::MAX; classes.len()];
    let mut known = HashMap::new();
    let mut last = None;
    for id in movable() {
        let key = (above[id.index()], below[id.index()]);
        let segment = match last {
            Some((same, segment)) if same == key => segment,
            _ => *known.entry(key).or_insert(segments.len()),
        };
        last = Some((key, segment));
        segments.resize_with(segments.len().max(segment + 1), Vec::new);
        segments[segment].push(id);
        segment_of[id.index()] = segment;
    }

    if !is_cautious {
        return segments;
    }
    // A rewritten segment starts and ends as one. Where an edge joins two that both hold kernels,
    // that would order kernels of unknown length which now overlap.
    let has_whole = |members: &Vec<NodeId>| members.iter().any(|id| classes[id.index()].is_whole());
    let kernels: Vec<bool> = segments.iter().map(has_whole).collect();
    let mut trimmed = Vec::with_capacity(segments.len());
    for (segment, members) in segments.into_iter().enumerate() {
        let neighbours = members
            .iter()
            .flat_map(|id| before.of(id.0).iter().chain(after.of(id.0)));
        let mut others = neighbours.map(|&node| segment_of[node as usize]);
        if kernels[segment] && others.any(|it| it != segment && kernels.get(it) == Some(&true)) {
            let first = fringe(members.iter(), classes, before, &mut segment_of, segment);
            let mut last = fringe(
                members.iter().rev(),
                classes,
                after,
                &mut segment_of,
                segment,
            );
            last.reverse();
            trimmed.extend([first, last].into_iter().filter(|it| !it.is_empty()));
        } else {
            trimmed.push(members);
        }
    }
    trimmed
}

/// Takes out of `segment` the fills, copies and empty nodes that follow none of its other nodes.
fn fringe<'a>(
    members: impl Iterator<Item = &'a NodeId>,
    classes: &[Class],
    links: &Links,
    segment_of: &mut [usize],
    segment: usize,
) -> Vec<NodeId> {
    let mut taken = Vec::new();
    for &id in members {
        let inside = |node: u32| segment_of[node as usize] == segment;
        let free = !links.of(id.0).iter().any(|&node| inside(node));
        if free && inside(id.0) && !classes[id.index()].is_whole() {
            segment_of[id.index()] = usize::MAX;
            taken.push(id);
        }
    }
    taken
}

/// Names each node's set of nearest fixed nodes along `links`. A set of one is named by its node.
fn labels(order: impl Iterator<Item = NodeId>, classes: &[Class], links: &Links) -> Vec<u32> {
    let count = classes.len() as u32;
    let mut labels: Vec<u32> = (0..count).collect();
    let mut sets: Vec<Vec<u32>> = Vec::new();
    let mut names = HashMap::new();
    let mut set = Vec::new();
    for id in order {
        let near = links.of(id.0).iter().map(|&node| labels[node as usize]);
        let near = near.filter(|&label| label != NONE);
        let first = near.clone().next().unwrap_or(NONE);
        if near.clone().all(|label| label == first) {
            labels[id.index()] = first;
            continue;
        }
        set.clear();
        for label in near {
            match label.checked_sub(count).map(|at| &sets[at as usize]) {
                Some(members) if members.len() <= LARGEST_OPENED => set.extend(members),
                _ => set.push(label),
            }
        }
        set.sort_unstable();
        set.dedup();
        labels[id.index()] = *names.entry(set.clone()).or_insert_with(|| {
            sets.push(set.clone());
            count + sets.len() as u32 - 1
        });
    }
    labels
}
