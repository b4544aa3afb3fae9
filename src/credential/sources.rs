//! Reading a value from a file, a command or Vault.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;

use futures_util::FutureExt;
use percent_encoding::utf8_percent_encode;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value as Json;
use tokio::io::{AsyncRead, AsyncReadExt};
use zeroize::Zeroizing;

use super::kept::{Fetched, Kept};
use super::outside::{Way, get};
use super::{Details, Fault, Given, Secret, Value, Vault};
use crate::clock;
use crate::policy::{Place, Source, Sources, VaultPath, locate};
use crate::scrub::URL_ESCAPED;

const LONGEST_VALUE: usize = 1 << 20;
const LAST_WORDS: std::time::Duration = std::time::Duration::from_millis(200);

/// The error goes on from the source's name.
type Read = Result<Zeroizing<String>, String>;

impl Vault {
    /// The value of the first source that gives one.
    pub(super) async fn read_sources(
        self: &Arc<Self>,
        all: &Sources,
        given: Option<&Given>,
    ) -> Result<Arc<Secret>, Fault> {
        let mut faults = Vec::new();
        for source in all.iter() {
            let text = match &source.place {
                Place::Env(name) => self.variable(name, given).ok_or_else(|| Fault::of_value("is not set")),
                _ => self.cached(source).await,
            };
            match text.and_then(|text| text.read_as(source.format).map_err(Fault::of_value)) {
                Ok(secret) => return Ok(secret),
                Err(fault) => faults.push(format!("{} {}", source.place, fault.why)),
            }
        }
        Err(Fault::of_value(format!("is not set: {}", faults.join(", and "))))
    }

    /// What they last gave, however old.
    pub(super) fn last_read(&self, all: &Sources, given: Option<&Given>) -> Option<Arc<Secret>> {
        all.iter().find_map(|source| {
            let text = match &source.place {
                Place::Env(name) => self.variable(name, given),
                _ => self.sourced.get(source)?.latest(),
            };
            text?.read_as(source.format).ok()
        })
    }

    async fn cached(self: &Arc<Self>, source: &Source) -> Result<Arc<Secret>, Fault> {
        if let Some(outcome) = self.sourced.get(source).and_then(|kept| kept.current()) {
            return outcome;
        }
        let new = || Arc::new(Kept::retrying_within(source.ttl.as_millis() as i64));
        let kept = self.sourced.entry(source.clone()).or_insert_with(new).clone();
        let fetch = Box::pin(self.clone().fetch(source.clone(), kept.latest()));
        kept.renew(&self.outside.runtime, fetch).await
    }

    async fn fetch(self: Arc<Self>, source: Source, earlier: Option<Arc<Secret>>) -> Result<Fetched, Fault> {
        let read = tokio::time::timeout(source.timeout, self.read(&source.place)).await;
        let too_slow = |_| Err(format!("did not answer within {}", humantime::format_duration(source.timeout)));
        let text = read.unwrap_or_else(too_slow).map_err(Fault::of_value)?;
        let value = Value::from_file(&text).ok_or_else(|| Fault::of_value("gave nothing"))?;
        let now = clock::now();
        // An unchanged value keeps its version, and the tokens that were made from it.
        let value = match earlier {
            Some(earlier) if earlier.value == value => earlier,
            earlier => Secret::new(value, Details::default(), earlier.map_or(1, |earlier| earlier.version + 1), now),
        };
        value.read_as(source.format).map_err(Fault::of_value)?;
        let end = now + source.ttl.as_millis() as i64;
        Ok(Fetched { value, renew_at: end, expires_at: end })
    }

    async fn read(&self, place: &Place) -> Read {
        let home = &self.outside.home;
        match place {
            Place::Env(_) => Err("is not set".into()),
            Place::File(path) => read_file(&locate(home, path)).await,
            Place::Command { program, arguments } => run(home, program, arguments).await,
            Place::Vault(vault) => self.read_vault(vault).await,
        }
    }

    async fn read_vault(&self, vault: &VaultPath) -> Read {
        let path: String =
            vault.segments().map(|part| format!("/{}", utf8_percent_encode(part, URL_ESCAPED))).collect();
        let (mut head, body) = get();
        head = head.header("x-vault-token", self.vault_token(vault).await?.trim_start_matches('\u{feff}').trim());
        if let Some(namespace) = &vault.namespace {
            head = head.header("x-vault-namespace", namespace);
        }
        let answer = self.outside.call(&vault.url.join(&format!("/v1{path}"))?, &Way::Configured, (head, body)).await?;
        if !answer.status.is_success() {
            let hint = if answer.status == http::StatusCode::NOT_FOUND { ", or is not in KV version 2" } else { "" };
            return Err(format!("answered {}{hint}", answer.status));
        }
        let fields = answer.json.pointer("/data/data").filter(|fields| fields.is_object());
        let fields = fields.ok_or("is no secret of KV version 2")?;
        match vault.field.as_ref().map_or(Ok(fields), |name| fields.get(name).ok_or(format!("has no field {name}")))? {
            Json::String(text) => Ok(text.clone().into()),
            Json::Null => Err("gave nothing".into()),
            other => Ok(other.to_string().into()),
        }
    }

    async fn vault_token(&self, vault: &VaultPath) -> Read {
        if let Some(path) = &vault.token_file {
            let read = read_file(&locate(&self.outside.home, path)).await;
            return read.map_err(|why| format!("needs a token from {}, which {why}", path.display()));
        }
        let name = vault.token_name();
        let stored = self.get(name).filter(|secret| !secret.is_named_by_agent()).map(|secret| secret.value.text());
        let token = stored.or_else(|| std::env::var(name).ok().map(Zeroizing::new));
        token.ok_or_else(|| format!("needs a token in the secret or variable {name}"))
    }
}

async fn read_file(path: &Path) -> Read {
    // Opening a pipe would block a thread for good.
    if !tokio::fs::metadata(path).await.map_err(unreadable)?.is_file() {
        return Err("is no regular file".into());
    }
    read_text(tokio::fs::File::open(path).await.map_err(unreadable)?, std::future::pending::<()>()).await
}

fn unreadable(error: std::io::Error) -> String {
    format!("cannot be read: {error}")
}

/// Stops at the end, or once `done` has ended.
async fn read_text(from: impl AsyncRead + Unpin, done: impl Future) -> Read {
    let (mut from, mut bytes) = (from.take(LONGEST_VALUE as u64 + 1), Zeroizing::new(Vec::new()));
    tokio::select! {
        biased;
        read = from.read_to_end(&mut bytes) => drop(read.map_err(unreadable)?),
        _ = done => {}
    }
    if bytes.len() > LONGEST_VALUE {
        return Err("gave more than 1 MiB".into());
    }
    Ok(Zeroizing::new(str::from_utf8(&bytes).map_err(|_| "gave what is not UTF-8")?.into()))
}

async fn run(home: &Path, program: &Path, arguments: &[String]) -> Read {
    let is_searched_for = program.components().count() == 1;
    let mut command = std::process::Command::new(if is_searched_for { program.into() } else { locate(home, program) });
    let expanded = |word: &String| if word.starts_with("~/") { locate(home, word.as_ref()) } else { word.into() };
    command.args(arguments.iter().map(expanded)).current_dir(home).process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"KEYWARD_")) {
        command.env_remove(name);
    }
    let started = tokio::process::Command::from(command).spawn();
    let mut running = Running(started.map_err(|error| format!("cannot be started: {error}"))?);
    let output = running.0.stdout.take().ok_or("has no output")?;
    // A daemon that it has started may hold the pipe open.
    let text = read_text(output, running.0.wait().then(|_| tokio::time::sleep(LAST_WORDS))).await?;
    let status = running.0.wait().await.map_err(unreadable)?;
    if status.success() { Ok(text) } else { Err(format!("failed ({status})")) }
}

/// Kills the command's process group, unless the command has ended and been waited for.
struct Running(tokio::process::Child);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}
