//! `keyward check`.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use serde_json::json;

use super::client::{Client, items, text};
use super::{Context, replay};
use crate::home::Home;
use crate::policy::{LivePolicy, Policy};
use crate::settings::Settings;

pub fn load(home: &Home, settings: &Settings) -> Result<Arc<Policy>> {
    let policy = LivePolicy::load(home.root(), settings.limits.policy)?.current().clone();
    settings.check(home.root(), &policy).map(|()| policy)
}

pub async fn warnings(client: &Client, policy: &Policy) -> Result<BTreeSet<String>> {
    let inventory = client.get("/secrets/inventory?wait=5m").await?;
    let problems = items(&inventory, "entries").iter().map(|entry| text(entry, "problem"));
    Ok(problems.filter(|problem| !problem.is_empty()).map(String::from).chain(policy.warnings()).collect())
}

pub async fn run(context: &Context, replays: bool) -> Result<()> {
    let home = context.home()?;
    let settings = Settings::load(home.root())?;
    let policy = load(&home, &settings)?;
    let warnings = warnings(&Client::new(context).await?, &policy).await?;

    let subjects = policy.subjects();
    let connections: Vec<_> = subjects.iter().filter_map(|subject| subject.connection.as_ref()).collect();
    let rules =
        connections.iter().map(|connection| connection.rules.list().len()).sum::<usize>() + policy.egress().0.len();
    let (replayed, differences) = if replays { replay::report(&home, &policy)? } else { Default::default() };
    let report = json!({
        "ok": true, "policyVersion": policy.version, "connections": connections.len(), "rules": rules,
        "tests": policy.tests, "warnings": warnings, "replay": replayed,
    });
    context.print(&report, || {
        let warnings: String = warnings.iter().map(|warning| format!("warning: {warning}\n")).collect();
        let shared = settings
            .store
            .url()
            .map_or("", |_| "These are this home's files; `keyward policy push` puts them in force.\n");
        format!(
            "{warnings}The policy loads. Connections: {}. Rules: {rules}. Tests passed: {}.\n{shared}{differences}",
            connections.len(),
            policy.tests
        )
    })
}
