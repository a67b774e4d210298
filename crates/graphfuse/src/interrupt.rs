//! Letting a program that embeds graphfuse, as Python does, stop a long run or wait.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// How long work goes on between two questions. Shorter work is never stopped.
const INTERVAL: Duration = Duration::from_millis(50);
/// A wait spins for this long, as the driver's would, and then looks once in each hundredth of it.
const SPIN: Duration = Duration::from_millis(20);

thread_local!(static SHOULD_STOP: Cell<Option<fn() -> bool>> = const { Cell::new(None) });

/// Has this thread's long runs and waits ask `should_stop` now and then, and fail if it says so.
pub fn set_interrupt(should_stop: fn() -> bool) {
    SHOULD_STOP.set(Some(should_stop));
}

/// When one run or wait last asked.
#[derive(Default)]
pub(crate) struct Interrupt(Option<Instant>);

impl Interrupt {
    pub fn check(&mut self) -> Result<()> {
        let Some(should_stop) = SHOULD_STOP.get() else {
            return Ok(());
        };
        if self.0.get_or_insert_with(Instant::now).elapsed() < INTERVAL {
            return Ok(());
        }
        if should_stop() {
            return Err(Error::other("interrupted"));
        }
        self.0 = Some(Instant::now());
        Ok(())
    }
}

/// On a thread that can be interrupted, waits until `is_done` and gives `true`. Any other gets
/// `false` at once, and should block.
pub fn poll_until(mut is_done: impl FnMut() -> Result<bool>) -> Result<bool> {
    if SHOULD_STOP.get().is_none() {
        return Ok(false);
    }
    let (start, mut interrupt) = (Instant::now(), Interrupt::default());
    while !is_done()? {
        interrupt.check()?;
        match start.elapsed() < SPIN {
            true => std::thread::yield_now(),
            false => std::thread::sleep(SPIN / 100),
        }
    }
    Ok(true)
}
