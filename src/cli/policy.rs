//! `keyward policy pull` and `push`.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Result, ensure};
use clap::Subcommand;
use http::Method;
use serde_json::json;

use super::Context;
use super::client::{Client, text};
use crate::admin::Documents;
use crate::config::SourceFile;
use crate::home::{Home, PRIVATE, PUBLIC, write_atomically};
use crate::policy::{LivePolicy, Policy, is_document, version_of};
use crate::settings::Settings;

/// The version that the home's files were last pulled or pushed as.
const BASE: &str = "policy.base";

#[derive(Subcommand)]
pub enum Command {
    /// Copy the store's policy into the home's policies/
    Pull {
        /// Also over changes that have not been pushed
        #[arg(long)]
        force: bool,
    },
    /// Put the home's policies/ in force on all nodes, unless the store's has changed since the pull
    Push,
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    let home = context.home()?;
    let local = LivePolicy::files(home.root(), Settings::load(home.root())?.limits.policy)?;
    let base = fs::read_to_string(home.state(BASE)).ok();
    let (version, deed) = match command {
        Command::Pull { force } => (pull(context, &home, &local, base, force).await?, "Pulled"),
        Command::Push => (push(context, local, base).await?, "Pushed"),
    };
    note_base(&home, &version)?;
    context.print(&json!({ "version": version }), || format!("{deed} the policy {version}.\n"))
}

async fn pull(
    context: &Context,
    home: &Home,
    local: &[SourceFile],
    base: Option<String>,
    force: bool,
) -> Result<String> {
    let Documents { version, files } = serde_json::from_value(Client::new(context).await?.get("/policy").await?)?;
    let own = Some(version_of(local));
    ensure!(
        force || local.is_empty() || own == base || own == version,
        "policies/ has changes that are not in the store. Push them; or copy them elsewhere, and pull with --force"
    );
    write_files(home, &files)?;
    for file in local.iter().filter(|file| !files.contains_key(&file.name)) {
        fs::remove_file(home.root().join(&file.name))?;
    }
    Ok(version.unwrap_or_default())
}

async fn push(context: &Context, local: Vec<SourceFile>, version: Option<String>) -> Result<String> {
    ensure!(!local.is_empty(), "policies/ has no .toml file; to empty the policy, push an empty one");
    // The server would refuse it too, but here the lines can be shown.
    Policy::compile(&local)?;
    let files = local.into_iter().map(|file| (file.name, file.text)).collect();
    let pushed =
        Client::new(context).await?.call(Method::PUT, "/policy", Some(json!(Documents { version, files }))).await?;
    Ok(text(&pushed, "version").into())
}

pub fn write_files(home: &Home, files: &BTreeMap<String, String>) -> Result<()> {
    ensure!(files.keys().all(|name| is_document(name)), "a file of that policy is not named like policies/main.toml");
    files.iter().try_for_each(|(name, text)| write_atomically(&home.root().join(name), text.as_bytes(), PUBLIC))
}

pub fn note_base(home: &Home, version: &str) -> Result<()> {
    write_atomically(&home.state(BASE), version.as_bytes(), PRIVATE)
}
