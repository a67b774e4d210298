//! Writing a plan's buffers to a folder: all of them, or none.

use std::fs;
use std::path::{Path, PathBuf};

use graphfuse::Buffer;
use graphfuse_plan::file::PlanFile;
use same_file::is_same_file;

use crate::Failure;
use crate::files::Files;
use crate::loaded::by_chunks;

/// Where each buffer will go.
pub struct Destination {
    folder: PathBuf,
    files: Vec<String>,
}

impl Destination {
    /// Refuses, before anything runs, the names that are not one file in the folder.
    pub fn new(folder: &Path, plan: &PlanFile, plan_path: &Path) -> Result<Self, Failure> {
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
                } else if folder.join(file).is_file()
                    && is_same_file(folder.join(file), plan_path).unwrap_or(false)
                {
                    "its file is the plan itself"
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

    /// The files stay only if all are whole and `report` succeeds.
    pub fn save(
        &self,
        buffers: &[Buffer<u8>],
        report: impl FnOnce() -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let failed = |error| Failure::at(format_args!("--save {}", self.folder.display()), error);
        fs::create_dir_all(&self.folder).map_err(failed)?;
        let mut files = Files::new(&self.folder).map_err(failed)?;
        for (name, buffer) in self.files.iter().zip(buffers) {
            files.add(name, |write| {
                by_chunks(buffer, |part, host| {
                    part.download_into(host)?;
                    write(host)
                })
            })?;
        }
        files.commit(report)
    }
}
