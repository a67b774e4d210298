//! Whatever goes wrong, a file is the old one or the whole new one, and nothing else is left.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};

use crate::folder_with;

const PLAN: &[u8] = br#"{"buffers": {"a": {"bytes": 4}, "b": {"bytes": 65536}},
    "nodes": [{"memset": {"dst": "a", "value": 110, "width": 4}}]}"#;

/// Runs a line of shell, in which `$0` is the command.
fn shell(folder: &Path, line: &str) -> Command {
    let mut command = Command::new("sh");
    command.current_dir(folder).env("CUDA_VISIBLE_DEVICES", "");
    command.args(["-c", line, env!("CARGO_BIN_EXE_graphfuse")]);
    command
}

fn status(folder: &Path, line: &str) -> ExitStatus {
    shell(folder, line).output().unwrap().status
}

/// Each entry's name and its first bytes.
fn listing(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| {
        let path = entry.unwrap().path();
        let text = fs::read_to_string(&path).unwrap_or_default();
        format!("{}:{text:.4}", path.file_name().unwrap().display())
    });
    let mut entries = Vec::from_iter(entries);
    entries.sort();
    entries
}

#[test]
fn a_failed_write_leaves_the_old_files() {
    for line in [
        "ulimit -f 1; $0 inspect ../plan --html a.bin",
        "ulimit -f 1; $0 run ../plan --save .",
        "$0 run ../plan --save . >/dev/full",
    ] {
        let folder = folder_with(&[("plan", PLAN), ("out/a.bin", b"old")]);
        let out = folder.path().join("out");
        assert_eq!(status(&out, line).code(), Some(1), "{line}");
        assert_eq!(listing(&out), ["a.bin:old"], "{line}");
    }
}

#[test]
fn an_interrupted_save_leaves_the_old_files() {
    let plan = br#"{"buffers": {"a": {"bytes": 2000000000}}, "nodes": []}"#;
    for (name, signal) in [("INT", 2), ("TERM", 15)] {
        let folder = folder_with(&[("plan", plan), ("out/a.bin", b"old")]);
        let out = folder.path().join("out");
        let mut child = shell(&out, "exec $0 run ../plan --save .").spawn().unwrap();
        while fs::read_dir(&out).unwrap().count() < 2 && child.try_wait().unwrap().is_none() {
            std::thread::yield_now();
        }
        assert!(status(&out, &format!("kill -{name} {}", child.id())).success());
        assert_eq!(child.wait().unwrap().signal(), Some(signal));
        assert_eq!(listing(&out), ["a.bin:old"]);
    }
}

#[test]
fn no_output_overwrites_the_input_through_a_hard_link() {
    for line in ["$0 inspect plan --html a.bin", "$0 run plan --save ."] {
        let folder = folder_with(&[("plan", PLAN)]);
        let folder = folder.path();
        fs::hard_link(folder.join("plan"), folder.join("a.bin")).unwrap();
        assert_eq!(status(folder, line).code(), Some(1), "{line}");
        assert_eq!(fs::read(folder.join("plan")).unwrap(), PLAN);
    }
}

#[test]
fn a_page_goes_through_a_link_or_a_pipe_and_keeps_its_permissions() {
    let folder = folder_with(&[("plan", PLAN), ("out/page", b"old")]);
    let (folder, out) = (folder.path(), folder.path().join("out"));
    fs::set_permissions(out.join("page"), fs::Permissions::from_mode(0o600)).unwrap();
    symlink("out/page", folder.join("link")).unwrap();
    assert!(status(folder, "$0 inspect plan --html link").success());
    assert_eq!(listing(&out), ["page:<!DO"]);
    assert_eq!(
        out.join("page").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );

    let piped = shell(folder, "$0 inspect plan --html /dev/stdout")
        .output()
        .unwrap();
    assert!(piped.stdout.starts_with(b"<!DOCTYPE"));
}
