//! Running a server over time, as `docs/operations.md` describes it.

mod audit_files;
mod backups;
mod draining;
mod format;
mod records;
mod rotating;
mod watching;

use std::fs::{self, File};
use std::path::PathBuf;

use rustix::process::Signal;
use tokio::process::{Child, Command};

use crate::support::*;

const BINARY: &str = env!("CARGO_BIN_EXE_keyward");

/// A command that sees this home, and the binary as `$KEYWARD`.
pub fn in_home(home: &Home, program: &str) -> Command {
    let mut command = command(program, &home.workdir());
    command.env("KEYWARD_HOME", home.path("")).env("KEYWARD", BINARY);
    command
}

pub fn binary(home: &Home) -> Command {
    in_home(home, BINARY)
}

/// A server that the test starts in its own way, in place of a [`Keyward`]'s stopped one.
pub struct Launched {
    pub child: Child,
    /// `state/` as the server sees it, which may have mounts of its own.
    pub state: PathBuf,
}

impl Launched {
    /// Its standard error goes to `launched.log` in the home. The command must become the server, not fork it.
    pub async fn by(command: &mut Command, keyward: &mut Keyward) -> Self {
        let log = File::create(keyward.home.path("launched.log")).unwrap();
        let mut child = command.stdout(std::process::Stdio::null()).stderr(log).spawn().unwrap();
        let pid = child.id().unwrap();
        let state = PathBuf::from(format!("/proc/{pid}/root{}", keyward.home.path("state").display()));
        let announced = || fs::read_to_string(state.join("server.json")).ok()?.parse::<Value>().ok();
        let ready = within("the server to start", async {
            loop {
                assert_eq!(child.try_wait().unwrap(), None, "{}", keyward.home.read("launched.log"));
                match announced().filter(|ready| ready["pid"] == pid) {
                    Some(ready) => break ready,
                    None => pause(2).await,
                }
            }
        })
        .await;
        keyward.server.admin = text(&ready["admin"]).parse().unwrap();
        keyward.server.proxy = text(&ready["proxy"]).parse().unwrap();
        keyward.agent.proxy = keyward.server.proxy;
        Self { child, state }
    }
}

/// A home that has served once, and has stopped.
pub async fn stopped(home: Home) -> Keyward {
    let mut keyward = home.serve().await;
    keyward.server.stop(Signal::TERM).await;
    keyward
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

/// The answer to a GET that must succeed.
pub async fn read(keyward: &Keyward, target: &str) -> Value {
    keyward.admin(&format!("GET {target}"), Value::Null).await.ok().json()
}

pub async fn revealed(keyward: &Keyward, key: &str) -> Value {
    keyward.admin("POST /secrets/reveal", json!({"key": key})).await.ok().json()["value"].clone()
}

/// The status of `/readyz`, and its state or error.
pub async fn readiness(keyward: &Keyward) -> String {
    let reply = keyward.admin_as(None, "GET /readyz", Value::Null).await;
    format!("{} {}", reply.status, text(&reply.json()[if reply.status == 200 { "state" } else { "error" }]))
}

/// Runs a script in which `db` is the home's store, and returns what it prints.
async fn with_store(home: &Home, script: &str) -> String {
    let script = format!("import json, sqlite3, sys\ndb = sqlite3.connect(sys.argv[1], autocommit=True)\n{script}");
    run(in_home(home, python()).args(["-c", &script]).arg(home.path("state/keyward.db")), "").await.ok()
}

#[tokio::test]
async fn bash_completes_commands_and_flags() {
    let home = Home::new("");
    let script = r#"source <("$KEYWARD" completions bash)
        read -ra spec < <(complete -p keyward | sed 's/.*-F //')
        COMP_WORDS=(keyward "$@") COMP_CWORD=$#
        "${spec[0]}" keyward "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[*]}""#;
    for (typed, expected) in [("bac", "backup"), ("key ro", "rotate"), ("serve --log-f", "--log-format")] {
        let mut bash = in_home(&home, "bash");
        assert_eq!(run(bash.args(["-c", script, "bash"]).args(typed.split(' ')), "").await.ok(), expected);
    }
    for shell in ["zsh", "fish"] {
        assert_contains(&home.cli(&["completions", shell]).await.ok(), "backup");
    }
}

#[tokio::test]
async fn the_systemd_units_command_starts_a_server() {
    let unit = include_str!("../../deploy/systemd/keyward.service");
    let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/local/bin/keyward ")).unwrap();
    let mut keyward = stopped(Home::new("")).await;

    let _server = Launched::by(binary(&keyward.home).args(line.split(' ')), &mut keyward).await;
    assert_eq!(readiness(&keyward).await, "200 ready");
}
