//! A profile as text, as JSON and as a trace.

use std::fmt;

use serde_json::{Value, json};

use super::Profile;
use crate::describe::{counted, grouped, micros, printable};

const MOST_ROWS: usize = 10;

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "A launch takes {}", micros(self.launch_us))?;
        (self.before().iter())
            .try_for_each(|it| write!(f, ", and took {} as given", micros(it.launch_us)))?;
        let (critical, all) = (
            grouped(self.critical_path().count()),
            counted(self.nodes.len(), "node"),
        );
        writeln!(
            f,
            ".\nIts critical path has {critical} of {all}, and loses {} in gaps.",
            micros(self.gaps_us())
        )?;
        for (heading, groups) in [("operator", self.by_operator()), ("line", self.by_line())] {
            if !groups.is_empty() {
                writeln!(
                    f,
                    "\n{:>10} {:>10} {:>7}  {heading}",
                    "time", "critical", "nodes"
                )?;
            }
            for it in groups.iter().take(MOST_ROWS) {
                let [time, critical] = [it.time_us, it.critical_us].map(micros);
                writeln!(
                    f,
                    "{time:>10} {critical:>10} {:>7}  {}",
                    grouped(it.nodes),
                    printable(&it.name, 120)
                )?;
            }
        }
        Ok(())
    }
}

impl Profile {
    pub(crate) fn to_value(&self) -> Value {
        json!({
            "launch_us": self.launch_us,
            "gaps_us": self.gaps_us(),
            "nodes": self.nodes,
            "by_operator": self.by_operator(),
            "by_line": self.by_line(),
            "before": self.before().map(Self::to_value),
        })
    }

    /// All of it, as one JSON object.
    pub fn to_json(&self) -> String {
        self.to_value().to_string()
    }

    /// The timeline in Chrome's trace format, which Perfetto opens. Each branch is a thread.
    pub fn to_trace(&self) -> String {
        let mut events = Vec::new();
        for (process, (name, profile)) in
            (1..).zip([("as it runs", Some(self)), ("as given", self.before())])
        {
            let Some(profile) = profile else { continue };
            let named = |kind, thread, name| json!({"ph": "M", "name": kind, "pid": process, "tid": thread, "args": {"name": name}});
            events.push(named("process_name", 0, name.to_owned()));
            for branch in 0..=profile.nodes.iter().map(|it| it.branch).max().unwrap_or(0) {
                let name = if branch == 0 {
                    "critical path".into()
                } else {
                    format!("branch {branch}")
                };
                events.push(named("thread_name", 100_000 * process + branch, name));
            }
            events.extend(profile.nodes.iter().map(|it| {
                let args = json!({"function": it.function, "line": it.line, "node": it.node});
                let thread = 100_000 * process + it.branch;
                json!({"ph": "X", "name": it.name, "pid": process, "tid": thread, "ts": it.start_us, "dur": it.time_us, "args": args})
            }));
        }
        json!({"traceEvents": events, "displayTimeUnit": "ns"}).to_string()
    }
}
