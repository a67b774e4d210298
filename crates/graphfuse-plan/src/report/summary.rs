//! What the text and the page both say, in the order that they say it.

use super::note::Note;
use super::side::Side;
use super::{Report, Timing, Verdict, words};
use crate::optimise::Estimate;

pub(super) struct Section<'a> {
    pub key: &'static str,
    pub heading: &'static str,
    pub notes: &'a [Note],
}

impl Report {
    /// The answer in a few words, and a sentence to back it.
    pub(super) fn headline(&self) -> (String, String) {
        let (headline, reason) = self.speed();
        match self
            .warnings
            .iter()
            .filter(|it| it.code == "unordered")
            .count()
        {
            0 => (headline, reason),
            races => (
                format!("{} to mend first", words::counted(races, "race")),
                format!("Results may differ from launch to launch. {headline}. {reason}"),
            ),
        }
    }

    fn speed(&self) -> (String, String) {
        let kinds = &self.before.totals.kinds;
        let transfers = kinds["memset"] + kinds["memcpy"] > 0 || kinds.contains_key("batch");
        let saved = words::micros(self.estimate.saved_us());
        let (headline, reason) = match self.verdict {
            Verdict::Gain if matches!(self.timing, Some(Timing::Measured(_))) => {
                let Estimate {
                    before_us: before,
                    after_us: after,
                } = self.estimate;
                let times = [after, before].map(words::micros).join(" in place of ");
                return (
                    format!("{:.2}× as fast", before / after),
                    format!("A launch was timed at {times}."),
                );
            }
            Verdict::Gain if self.timing.is_some() => {
                return (
                    format!("An estimated {saved} to gain on each launch"),
                    "It has not been timed.".into(),
                );
            }
            Verdict::NothingToGain if self.timing.is_some() => (
                "Nothing to gain",
                match self.timing {
                    Some(Timing::Measured(_)) => {
                        "No other order of its operators was faster when timed."
                    }
                    _ => "Too few of its operators can overlap or fuse.",
                },
            ),
            Verdict::Gain => {
                return (
                    format!("An estimated {saved} to gain on each launch"),
                    self.gain(),
                );
            }
            Verdict::NothingToGain if self.after.is_some() => {
                let reason =
                    format!("The rewrites save about {saved}, which is under 1% of a launch.");
                return ("Nothing to gain".into(), reason);
            }
            Verdict::NothingToGain => (
                "Nothing to gain",
                match transfers {
                    _ if self.nodes() == 0 => "The graph is empty.",
                    false => "The graph has no fill or copy to fuse.",
                    true => "No rewrite of its fills and copies would be both safe and faster.",
                },
            ),
            Verdict::NoAddresses => (
                "No estimate without addresses",
                "The dump does not say which bytes its fills and copies touch.",
            ),
            Verdict::NotOptimised => ("Not optimised", "The graph runs as it was given."),
        };
        (headline.into(), reason.into())
    }

    fn gain(&self) -> String {
        let Estimate {
            before_us,
            after_us,
        } = self.estimate;
        let timed = ["memset", "memcpy", "batch", "empty", "child"];
        let mut kinds = self.before.totals.kinds.iter();
        if kinds.all(|(kind, &count)| count == 0 || timed.contains(kind)) {
            let [before, after] = [before_us, after_us].map(words::micros);
            return format!("A launch would take about {after} in place of {before}.");
        }
        let percent = (100.0 * self.estimate.saved_us() / before_us).ceil();
        format!("That is at most {percent}% of a launch, and less the longer the other nodes take.")
    }

    pub(super) fn figures(&self) -> Vec<(&'static str, String)> {
        let totals = [&self.before.totals, &self.after().totals];
        let change = |[before, after]: [String; 2]| match before == after {
            true => before,
            false => format!("{before} → {after}"),
        };
        vec![
            (
                "Nodes",
                change(totals.map(|side| words::grouped(side.nodes))),
            ),
            (
                "Edges",
                change(totals.map(|side| words::grouped(side.edges))),
            ),
            (
                "Longest path",
                change(totals.map(|side| words::grouped(side.longest_path))),
            ),
            (
                "Bytes filled",
                change(totals.map(|side| words::bytes(side.filled))),
            ),
            (
                "Bytes copied",
                change(totals.map(|side| words::bytes(side.copied))),
            ),
        ]
    }

    pub(super) fn sides(&self) -> Vec<(&'static str, &Side)> {
        match &self.after {
            Some(after) => vec![("Before", &self.before), ("After", after)],
            None => vec![("Graph", &self.before)],
        }
    }

    /// Those that have something to say.
    pub(super) fn sections(&self) -> impl Iterator<Item = Section<'_>> {
        [
            ("warnings", "Warnings", &self.warnings),
            ("advice", "What to change, by measured time", &self.advice),
            ("rewrites", "What changes", &self.rewrites),
            ("blockers", "What stays, and why", &self.blockers),
        ]
        .into_iter()
        .filter(|(.., notes)| !notes.is_empty())
        .map(|(key, heading, notes)| Section {
            key,
            heading,
            notes,
        })
    }
}
