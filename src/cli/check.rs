//! `keyward check`.

use anyhow::Result;
use serde_json::json;

use super::Context;
use super::client::{Client, items};
use crate::policy::LivePolicy;
use crate::settings::Settings;

pub async fn run(context: &Context) -> Result<()> {
    let home = context.home()?;
    let settings = Settings::load(home.root())?;
    let live = LivePolicy::load(home.root(), settings.limits.policy)?;
    let policy = live.current();
    settings.check(home.root(), &policy)?;

    let stored = Client::new(context).await?.get("/secrets").await?;
    let subjects = policy.subjects();
    let mut missing: Vec<_> = subjects.iter().filter_map(|subject| subject.secret.as_deref()).collect();
    missing.retain(|name| !items(&stored, "keys").iter().any(|key| key == name));
    missing.sort_unstable();
    missing.dedup();
    let warnings: Vec<_> =
        missing.iter().map(|name| format!("the secret {name} is not set; run `keyward secret set {name}`")).collect();

    let connections: Vec<_> = subjects.iter().filter_map(|subject| subject.connection.as_ref()).collect();
    let rules =
        connections.iter().map(|connection| connection.rules.list().len()).sum::<usize>() + policy.egress().0.len();
    let report = json!({ "ok": true, "policyVersion": policy.version, "connections": connections.len(), "rules": rules, "warnings": warnings });
    context.print(&report, || {
        let warnings: String = warnings.iter().map(|warning| format!("warning: {warning}\n")).collect();
        format!("{warnings}The policy loads. Connections: {}. Rules: {rules}.\n", connections.len())
    })
}
