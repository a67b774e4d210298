//! What to change, ranked by measured time.

use super::note::Note;
use super::words;
use crate::NodeId;
use crate::profile::{NodeTime, Profile, grouped};

/// A kernel this short costs about as much to start as to run.
const TINY_US: f64 = 3.0;
const FEWEST_TINY: usize = 8;
const MOST_PLACES: usize = 5;
/// A smaller share of the launch is not worth a change.
const LEAST_SHARE: f64 = 0.02;

fn place(node: &NodeTime) -> &str {
    if node.line.is_empty() {
        &node.name
    } else {
        &node.line
    }
}

pub(super) fn advice(profile: &Profile, blockers: &[Note]) -> Vec<Note> {
    let path = profile.critical_path();
    let gap = profile.mean_gap_us();
    // Nodes overlap a little as one ends and the next starts, so their times may add up to more.
    let whole = profile
        .launch_us
        .max(path.clone().map(|it| it.time_us).sum());
    let note = |code, chosen: &dyn Fn(&NodeTime) -> bool, subject: String| {
        let nodes = path.clone().filter(|it| chosen(it));
        let cost: f64 = nodes.clone().map(|it| it.time_us + gap).sum();
        let (time, percent) = (words::micros(cost), 100.0 * cost / whole);
        let numbers = nodes
            .filter_map(|it| it.node)
            .map(|it| NodeId(it).into())
            .collect();
        let message = format!("{subject}: {time} with the gaps, or {percent:.0}% of the launch");
        Note {
            cost_us: Some(cost),
            ..Note::new(code, numbers, message)
        }
    };
    let mut notes = Vec::from_iter(blockers.iter().filter(|it| it.cost_us.is_some()).cloned());

    let tiny = path.clone().filter(|it| it.time_us < TINY_US);
    if let (count @ FEWEST_TINY.., Some(most)) =
        (tiny.clone().count(), grouped(tiny, place).first())
    {
        let subject = format!(
            "{} of under {TINY_US} µs each run in a chain",
            words::counted(count, "node")
        );
        let help = format!(
            "fuse them into fewer kernels, starting with the {} from {}",
            most.nodes,
            words::printable(&most.name, 200)
        );
        notes.push(note("tiny_kernels", &|it| it.time_us < TINY_US, subject).help(help));
    }
    for group in grouped(path.clone(), place).iter().take(MOST_PLACES) {
        let (name, count) = (
            words::printable(&group.name, 200),
            words::counted(group.nodes, "node"),
        );
        let subject = format!("{name} has {count} on the critical path");
        notes.push(note("critical", &|it| place(it) == group.name, subject));
    }
    let cost = |note: &Note| note.cost_us.unwrap_or(0.0);
    notes.retain(|it| cost(it) > LEAST_SHARE * profile.launch_us);
    notes.sort_by(|a, b| cost(b).total_cmp(&cost(a)));
    notes
}
