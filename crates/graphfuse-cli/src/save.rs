//! Writing a plan's buffers to a folder: all of them, or none.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use graphfuse::Buffer;
use graphfuse_plan::file::PlanFile;

use crate::Failure;
use crate::loaded::by_chunks;

/// Where each buffer will go.
pub struct Destination {
    folder: PathBuf,
    files: Vec<String>,
}

impl Destination {
    /// Refuses, before anything runs, the names that are not one file in the folder.
    pub fn new(folder: &Path, plan: &PlanFile) -> Result<Self, Failure> {
        let mut problems = Vec::new();
        if folder.exists() && !folder.is_dir() {
            problems.push(format!(
                "--save {}: it is not a folder\nhelp: name a folder, new or old",
                folder.display()
            ));
        }
        let files: Vec<_> = plan
            .buffers
            .iter()
            .map(|buffer| format!("{}.bin", buffer.name))
            .collect();
        for (buffer, file) in plan.buffers.iter().zip(&files) {
            let problem =
                if file.contains(['/', '\\', '\0']) || Path::new(file).components().count() != 1 {
                    "its name holds a path separator or a zero, so it is no file in that folder"
                } else if file.len() > 255 {
                    "its name is over 251 bytes, too long for a file"
                } else if folder.join(file).is_dir() {
                    "a folder is in the way of its file"
                } else {
                    continue;
                };
            problems.push(format!(
                "buffer {:?} cannot be saved in {}: {problem}\nhelp: rename the buffer",
                buffer.name,
                folder.display()
            ));
        }
        if problems.is_empty() {
            Ok(Self {
                folder: folder.into(),
                files,
            })
        } else {
            Err(Failure(problems))
        }
    }

    /// Old files are replaced only once all the new ones are whole. A link is replaced, not followed.
    pub fn save(&self, buffers: &[Buffer<u8>]) -> Result<(), Failure> {
        let failed = |error| Failure::at(format_args!("--save {}", self.folder.display()), error);
        fs::create_dir_all(&self.folder).map_err(failed)?;
        let staging = tempfile::tempdir_in(&self.folder).map_err(failed)?;
        for (name, buffer) in self.files.iter().zip(buffers) {
            let failed = |error| Failure::at(self.folder.join(name).display(), error);
            // Fails where the file system takes two buffers' names for the same.
            let mut file = File::create_new(staging.path().join(name)).map_err(failed)?;
            by_chunks(buffer, |part, host| {
                part.download_into(host)?;
                file.write_all(host).map_err(failed)
            })?;
        }
        self.files.iter().try_for_each(|name| {
            fs::rename(staging.path().join(name), self.folder.join(name)).map_err(failed)
        })
    }
}
