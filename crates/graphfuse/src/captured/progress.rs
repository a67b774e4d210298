//! Keeping whoever waits for many runs of a graph informed, and letting them stop it.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use crate::Result;
use crate::interrupt::Interrupt;

const PATIENCE: Duration = Duration::from_secs(2);

/// It writes only to a terminal, and takes its line back.
pub(super) struct Progress {
    began: Instant,
    runs: usize,
    is_shown: bool,
    interrupt: Interrupt,
}

impl Progress {
    pub fn new() -> Self {
        Self {
            began: Instant::now(),
            runs: 0,
            is_shown: false,
            interrupt: Interrupt::default(),
        }
    }

    /// Shows it at once, since what follows takes long.
    pub fn say(&mut self, text: std::fmt::Arguments<'_>) {
        if stderr().is_terminal() {
            self.is_shown = true;
            _ = write!(stderr(), "\r\x1b[Kgraphfuse: {text}");
        }
    }

    /// Comes before each run.
    pub fn count_run(&mut self) -> Result<()> {
        self.runs += 1;
        let (run, time) = (self.runs, self.began.elapsed());
        if time > PATIENCE {
            self.say(format_args!(
                "run {run} of the graph, after {} s; Ctrl-C puts the memory back",
                time.as_secs()
            ));
        }
        self.interrupt.check()
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_shown {
            _ = write!(stderr(), "\r\x1b[K");
        }
    }
}
