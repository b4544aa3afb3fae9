//! Child processes, cut off from the proxy and trust settings of whoever runs the tests.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Stdio;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::canary::Canary;
use super::{lossy, within};

pub fn python() -> &'static str {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/target/test-venv/bin/python");
    assert!(Path::new(path).exists(), "{path} is missing: run scripts/test, which creates it");
    path
}

pub fn fixture(name: &str) -> String {
    format!("{}/tests/e2e/python/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// A command with `dir` as its home and working directory.
pub fn command(program: impl AsRef<OsStr>, dir: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", dir);
    command.env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_TERMINAL_PROMPT", "0");
    command.current_dir(dir).stdin(Stdio::null()).kill_on_drop(true);
    command
}

pub async fn run(command: &mut Command, input: &str) -> Output {
    let name = command.as_std().get_program().to_string_lossy().into_owned();
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot run {name}: {error}"));
    // A command that fails early never reads its input.
    child.stdin.take().unwrap().write_all(input.as_bytes()).await.ok();
    let output = within(&name, child.wait_with_output()).await.unwrap();
    Output { code: output.status.code(), stdout: lossy(&output.stdout), stderr: lossy(&output.stderr) }
}

#[derive(Debug)]
#[must_use]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Asserts success, and returns standard output, trimmed.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}\n{}", self.stdout, self.stderr);
        self.stdout.trim().to_owned()
    }

    /// Asserts exit status 1, and returns all that was printed.
    #[track_caller]
    pub fn failed(self) -> String {
        assert_eq!(self.code, Some(1), "{}\n{}", self.stdout, self.stderr);
        self.stdout + &self.stderr
    }

    pub(super) fn inspected(self, canary: &Canary) -> Self {
        canary.inspect("a command's output", self.stdout.as_bytes());
        canary.inspect("a command's errors", self.stderr.as_bytes());
        self
    }
}
