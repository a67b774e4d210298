//! The one way that files are written: all the new ones whole, or all the old ones as they were.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use signal_hook::{consts, flag, low_level};
use tempfile::TempDir;

use crate::Failure;

/// Puts off the signals that end a process until it is dropped, so that there is time to tidy up.
#[derive(Default)]
struct Signals {
    caught: Arc<AtomicUsize>,
    is_over: Arc<AtomicBool>,
}

impl Signals {
    fn put_off() -> io::Result<Self> {
        let signals = Self::default();
        for signal in [consts::SIGINT, consts::SIGTERM] {
            flag::register_conditional_default(signal, signals.is_over.clone())?;
            flag::register_usize(signal, signals.caught.clone(), signal as usize)?;
        }
        // With a handler, passing the limit on a file's size is an error of the write.
        #[cfg(unix)]
        flag::register(consts::SIGXFSZ, Arc::default())?;
        Ok(signals)
    }

    fn check(&self) -> io::Result<()> {
        match self.caught.load(SeqCst) {
            0 => Ok(()),
            _ => Err(io::Error::other("interrupted")),
        }
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        self.is_over.store(true, SeqCst);
        if let signal @ 1.. = self.caught.load(SeqCst) {
            _ = low_level::emulate_default_handler(signal as i32);
        }
    }
}

/// New files for one folder, which stay out of sight until they are committed.
pub struct Files {
    folder: PathBuf,
    names: Vec<OsString>,
    /// It holds `new`, and `old` for the files that have been replaced.
    staging: TempDir,
    /// Last, so that the staging folder is gone before a signal takes effect.
    signals: Signals,
}

impl Files {
    pub fn new(folder: &Path) -> io::Result<Self> {
        let (signals, staging) = (Signals::put_off()?, tempfile::tempdir_in(folder)?);
        for inner in ["new", "old"] {
            fs::create_dir(staging.path().join(inner))?;
        }
        Ok(Self {
            folder: folder.into(),
            names: Vec::new(),
            staging,
            signals,
        })
    }

    /// Adds a file, whose bytes `contents` gives to its argument in parts.
    pub fn add(
        &mut self,
        name: impl Into<OsString>,
        contents: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<(), Failure>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let name = name.into();
        let target = self.folder.join(&name);
        let failed = |error| Failure::at(target.display(), error);
        // Fails where the file system takes two of the names for the same.
        let mut file = File::create_new(self.staged("new", &name)).map_err(failed)?;
        contents(&mut |part| {
            self.signals
                .check()
                .and_then(|()| file.write_all(part))
                .map_err(failed)
        })?;
        if let Some(old) = target.symlink_metadata().ok().filter(fs::Metadata::is_file) {
            // Or a crash could leave neither version.
            file.sync_all().map_err(failed)?;
            _ = file.set_permissions(old.permissions());
        }
        self.names.push(name);
        Ok(())
    }

    /// Puts the files in place, and then calls `report`. If anything fails, the old files come back.
    /// A link is replaced, not followed.
    pub fn commit(self, report: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
        let mut done = 0;
        let outcome = self.names.iter().try_for_each(|name| {
            let target = self.folder.join(name);
            let failed = |error| Failure::at(target.display(), error);
            self.signals.check().map_err(failed)?;
            if target.symlink_metadata().is_ok_and(|it| !it.is_dir()) {
                let old = self.staged("old", name);
                // A second link leaves no moment without the file, but not every file system has them.
                (fs::hard_link(&target, &old).or_else(|_| fs::rename(&target, &old)))
                    .map_err(failed)?;
            }
            done += 1;
            fs::rename(self.staged("new", name), &target).map_err(failed)
        });
        outcome.and_then(|()| report()).inspect_err(|_| {
            for name in &self.names[..done] {
                let (target, old) = (self.folder.join(name), self.staged("old", name));
                _ = match old.symlink_metadata() {
                    Ok(_) => fs::rename(old, target),
                    Err(_) => fs::remove_file(target),
                };
            }
        })
    }

    fn staged(&self, age: &str, name: &OsString) -> PathBuf {
        self.staging.path().join(age).join(name)
    }
}
