//! Runs the binary under test to its end.

use std::io::Write;
use std::process::{Command, Stdio};

/// The `tallow` command, with no arguments yet.
pub fn tallow() -> Command {
    let binary = std::env::var_os("CARGO_BIN_EXE_tallow-under-test").expect("run the tests through `cargo test`");
    let mut command = Command::new(binary);
    // Whoever runs the tests may have models of their own.
    let nowhere = std::env::current_exe().unwrap().with_file_name("no-models");
    command.env_remove("TALLOW_LOG").env("TALLOW_HOME", &nowhere).env("OLLAMA_MODELS", &nowhere);
    // Nothing listens there, so no test can reach the real registry.
    command.env("TALLOW_REGISTRY", "http://127.0.0.1:9");
    command
}

/// What a finished command left.
#[derive(Debug)]
pub struct Outcome {
    /// The exit code, unless a signal ended it.
    pub code: Option<i32>,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Outcome {
    /// Runs `command` with `input` as its standard input.
    pub fn of(command: &mut Command, input: impl AsRef<[u8]>) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        let input = input.as_ref();
        let output = std::thread::scope(|scope| {
            // A command that fails early never reads its input.
            scope.spawn(move || stdin.write_all(input).ok());
            child.wait_with_output().unwrap()
        });
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    /// Asserts an orderly failure whose message has each of `words`.
    #[track_caller]
    pub fn assert_failure(&self, words: &[&str]) {
        assert!(matches!(self.code, Some(1 | 2)) && !self.stderr.contains("panicked"), "{self:?}");
        let (_, message) = self.stderr.split_once("error: ").unwrap_or_else(|| panic!("no message in {self:?}"));
        for word in words {
            assert!(message.contains(word), "{word:?} is not in {message:?}");
        }
    }
}

/// Runs `tallow` with these arguments and this standard input.
pub fn run(args: &[&str], input: &str) -> Outcome {
    Outcome::of(tallow().args(args), input)
}
