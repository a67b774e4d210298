//! One finding about some nodes.

use std::fmt::{self, Display, Formatter};

use super::words;
use crate::Plan;
use crate::graph::NodePath;

/// The most notes with one code that the text and the page show. The JSON has them all.
const MAX_SHOWN: usize = 10;

#[derive(Clone)]
pub(super) struct Note {
    /// What a program tells notes apart by.
    pub code: &'static str,
    /// Nodes of the graph as given. There may be none.
    pub nodes: Vec<NodePath>,
    /// The nodes that keep those from fusing.
    pub blocked_by: Vec<NodePath>,
    pub message: String,
    pub help: Option<String>,
}

impl Note {
    pub fn new(code: &'static str, nodes: Vec<NodePath>, message: String) -> Self {
        Self {
            code,
            nodes,
            blocked_by: Vec::new(),
            message,
            help: None,
        }
    }

    /// A note whose message starts by listing its nodes.
    pub fn about(
        plan: &Plan,
        code: &'static str,
        nodes: Vec<NodePath>,
        finding: impl Display,
    ) -> Self {
        let message = format!("{}: {finding}", words::nodes(plan, &nodes));
        Self::new(code, nodes, message)
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        let help = Some(help.into());
        Self { help, ..self }
    }
}

impl Display for Note {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        (self.help.iter()).try_for_each(|help| write!(f, "\nhelp: {help}"))
    }
}

/// What people are shown of `notes`: each message, and its help unless the next has the same.
pub(super) fn abridged(notes: &[Note]) -> Vec<(String, Option<&str>)> {
    let mut lines = Vec::new();
    for alike in notes.chunk_by(|a, b| a.code == b.code) {
        let (shown, rest) = alike.split_at(alike.len().min(MAX_SHOWN));
        for (index, note) in shown.iter().enumerate() {
            let repeated = shown
                .get(index + 1)
                .is_some_and(|next| next.help == note.help);
            lines.push((
                note.message.clone(),
                note.help.as_deref().filter(|_| !repeated),
            ));
        }
        if !rest.is_empty() {
            let count = words::grouped(rest.len());
            lines.push((
                format!("… and {count} more of this kind, which the JSON lists"),
                None,
            ));
        }
    }
    lines
}
