//! Files that Tallow is killed in the middle of writing.
//!
//! A limit on the size of files has the system kill the process at a known byte, with no chance to clean up.
#![cfg(unix)]

use std::fs;
use std::path::Path;
use std::process::Command;

use tallow_tests::command::{Outcome, tallow};
use tallow_tests::fixtures::{self, Recipe};
use tempfile::TempDir;

/// Runs `tallow` until the system kills it for writing more than a few kilobytes to a file.
fn run_until_killed(command: &Command) {
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -c 0 && ulimit -f 16 && exec \"$@\"", "sh"]);
    limited.arg(command.get_program()).args(command.get_args());
    limited.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let outcome = Outcome::of(&mut limited, "");
    // Under a parent that ignores the signal, as Python does, the write fails instead.
    assert!(outcome.code.is_none() || outcome.stderr.contains("File too large"), "{outcome:?}");
}

fn files_in(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// Whether the folder's file system has `O_TMPFILE`, whose files Linux shows as `#INODE`.
fn has_unnamed_files(folder: &Path) -> bool {
    use std::os::fd::AsRawFd;

    let file = tempfile::tempfile_in(folder).unwrap();
    let shown = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
    shown.is_ok_and(|path| path.to_string_lossy().contains("/#"))
}

/// After a kill `folder` is empty where the system allows that, and after another run it has only that run's file.
fn assert_leaves_nothing(command: &mut Command, folder: &Path) {
    run_until_killed(command);
    if has_unnamed_files(folder) {
        assert_eq!(files_in(folder), [""; 0]);
    }
    Outcome::of(command, "").success();
    let files = files_in(folder);
    assert!(files.len() == 1 && files[0].ends_with(".gguf"), "{files:?}");
}

/// Writes a model that is large enough for its quantized copy to be kept. Its weights are zeros, which take no disk.
fn write_large_model(folder: &Path) {
    const VOCABULARY: usize = 1 << 19;
    let mut recipe = Recipe::of("llama-1");
    recipe.config["vocab_size"] = VOCABULARY.into();
    recipe.write(folder, 1);
    recipe.resize([(320, VOCABULARY)]);
    recipe.write_zeros(folder);
}

#[test]
fn a_kill_during_the_first_quantizing_load_leaves_no_file() {
    let model = TempDir::new().unwrap();
    let home = TempDir::new().unwrap();
    write_large_model(model.path());
    let mut command = tallow();
    command.env("TALLOW_HOME", home.path()).arg("run").arg(model.path()).args(["Hi", "-n", "1", "-c", "64", "-t", "1"]);
    assert_leaves_nothing(&mut command, &home.path().join("quantized"));
}

#[test]
fn a_kill_during_a_conversion_leaves_no_file() {
    let folder = TempDir::new().unwrap();
    let mut command = tallow();
    command.arg("convert").arg(fixtures::model("llama-1")).arg(folder.path().join("m.gguf"));
    assert_leaves_nothing(&mut command, folder.path());
}
