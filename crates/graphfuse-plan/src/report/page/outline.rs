//! Some of a plan's nodes, with each repeat of a layer standing as one.

use std::collections::HashMap;

use super::fold::{Row, fold};
use super::repeats::{Repeat, repeats};
use crate::graph::{Edge, Kind};
use crate::order::Links;
use crate::report::side::in_order;
use crate::{NodeId, Plan};

/// A shorter pattern of several kinds fits in one row, as chips.
const SHORTEST: usize = 13;

pub(super) struct Outline {
    /// Their ids index `parts`.
    pub rows: Vec<Row>,
    pub parts: Vec<Part>,
}

pub(super) struct Part {
    pub nodes: Vec<NodeId>,
    /// 1 for a lone node.
    pub times: usize,
    /// Nodes further down that it waits for, which no line can show.
    pub later: Vec<NodeId>,
}

/// `kernel` tells nodes apart by what they run, and `class` as [`fold`] does.
pub(super) fn outline<C: Copy + Eq + std::hash::Hash>(
    nodes: &[NodeId],
    waits: &Links,
    kernel: impl Fn(NodeId) -> u32,
    class: impl Fn(NodeId) -> Option<C>,
) -> Outline {
    let places: HashMap<u32, usize> = nodes.iter().map(|it| it.0).zip(0..).collect();
    let earlier = |id: &NodeId| {
        waits
            .of(id.0)
            .iter()
            .filter_map(|it| places.get(it).copied())
    };
    let is_layers = |Repeat {
                         start,
                         period,
                         times,
                     }| {
        let (first, second) = nodes[start..start + 2 * period].split_at(period);
        let is_one_kind = first.iter().all(|&it| class(it) == class(first[0]));
        let is_long = period >= SHORTEST || is_one_kind && period * times >= 2 * SHORTEST;
        is_long
            && (second.iter().flat_map(earlier))
                .any(|place| (start..start + period).contains(&place))
    };
    let mut found = repeats(
        &Vec::from_iter(nodes.iter().copied().map(kernel)),
        is_layers,
    )
    .into_iter()
    .peekable();
    let (mut parts, mut part_of) = (Vec::new(), Vec::with_capacity(nodes.len()));
    while part_of.len() < nodes.len() {
        let start = part_of.len();
        let (period, times) = found
            .next_if(|it| it.start == start)
            .map_or((1, 1), |it| (it.period, it.times));
        part_of.resize(start + period * times, NodeId(parts.len() as u32));
        parts.push(Part {
            nodes: nodes[start..part_of.len()].into(),
            times,
            later: Vec::new(),
        });
    }

    // Only a repeat can close a cycle, since it stands for nodes that others may come between.
    let mut plan = Plan {
        nodes: vec![Kind::Empty.into(); parts.len()],
        edges: Vec::new(),
    };
    for (id, &to) in nodes.iter().zip(&part_of) {
        for place in earlier(id) {
            match part_of[place] {
                from if from < to || from > to && parts.len() == nodes.len() => {
                    plan.edges.push(Edge::new(from, to))
                }
                from if from > to => parts[to.index()].later.push(nodes[place]),
                _ => {}
            }
        }
    }
    let class = |id: NodeId| {
        class(parts[id.index()].nodes[0])
            .filter(|_| parts[id.index()].times == 1 && parts[id.index()].later.is_empty())
    };
    Outline {
        rows: fold(&plan, &in_order(&plan), class),
        parts,
    }
}
