//! The report's own turns of phrase.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::Plan;
pub(super) use crate::describe::*;
use crate::graph::NodePath;

/// `15/1/0` is node 0 in node 1's body in node 15's. One of several bodies is told so: `16:1/0`.
pub(super) fn address(plan: &Plan, path: &NodePath) -> String {
    let (mut text, mut plan) = (String::new(), plan);
    for &(node, body) in &path.within {
        let bodies = plan[node].kind.bodies();
        text += &match bodies.len() {
            1 => format!("{}/", node.0),
            _ => format!("{}:{body}/", node.0),
        };
        plan = &bodies[body as usize];
    }
    text + &path.node.0.to_string()
}

/// `3, 4 and 9`, or `3, 4, 9, 12, 15 and 20 more`.
pub(super) fn listed(items: impl Iterator<Item = String>, count: usize) -> String {
    let mut shown: Vec<_> = items.take(if count > 6 { 5 } else { 6 }).collect();
    if count > shown.len() {
        shown.push(format!("{} more", grouped(count - shown.len())));
    }
    and(shown)
}

fn and(mut shown: Vec<String>) -> String {
    let last = shown.pop().unwrap_or_default();
    match shown.is_empty() {
        true => last,
        false => format!("{} and {last}", shown.join(", ")),
    }
}

/// The kinds that occur, the most frequent first.
pub(super) fn by_count(kinds: &BTreeMap<&'static str, usize>) -> Vec<(&'static str, usize)> {
    let mut kinds: Vec<_> = kinds.iter().map(|(&kind, &count)| (kind, count)).collect();
    kinds.retain(|&(_, count)| count > 0);
    kinds.sort_by_key(|&(_, count)| Reverse(count));
    kinds
}

/// `node 3 "clear border"`, or `nodes 3, 4 and 9`.
pub(super) fn nodes(plan: &Plan, paths: &[NodePath]) -> String {
    let name = |path: &NodePath| plan.get(path).and_then(|node| node.name.as_deref());
    if let [first, _, ..] = paths
        && let Some(shared) =
            name(first).filter(|&it| paths.iter().all(|path| name(path) == Some(it)))
    {
        let numbers = listed(paths.iter().map(|path| address(plan, path)), paths.len());
        return format!("nodes {numbers}, each \"{}\"", printable(shared, 80));
    }
    let label = |path: &NodePath| match name(path) {
        Some(name) => format!("{} \"{}\"", address(plan, path), printable(name, 80)),
        None => address(plan, path),
    };
    let plural = if paths.len() == 1 { "" } else { "s" };
    format!(
        "node{plural} {}",
        listed(paths.iter().map(label), paths.len())
    )
}

/// `34 kernels, 11 memsets and 1 memcpy`.
pub(super) fn kinds(kinds: &BTreeMap<&'static str, usize>) -> String {
    let counts = by_count(kinds).into_iter();
    and(counts
        .map(|(kind, count)| counted(count, noun(kind)))
        .collect())
}
