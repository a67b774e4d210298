//! Running users' code inside a launch.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::driver::as_callback;
use crate::{Error, ErrorKind, Result};

/// Runs users' code where it may neither unwind nor call the driver.
pub(crate) fn guarded(what: &str, code: impl FnOnce()) -> Result<()> {
    as_callback(|| {
        catch_unwind(AssertUnwindSafe(code)).map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text
                .or(panic.downcast_ref().copied())
                .unwrap_or("no message");
            let problem = format!("{what} panicked: {text}");
            // Its drop could panic again.
            std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(panic))));
            let help = "the graph can run again, but what this launch wrote is incomplete";
            Error::new(ErrorKind::Panicked, problem, help)
        })
    })
}
