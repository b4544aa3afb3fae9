//! `keyward learn`.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Context, check};
use crate::audit;
use crate::settings::Settings;

pub fn run(context: &Context, agent: Option<String>) -> Result<()> {
    let home = context.home()?;
    let policy = check::load(&home, &Settings::load(home.root())?)?;
    ensure!(agent.as_ref().is_none_or(|agent| policy.has_agent(agent)), "there is no such agent");
    let text = audit::learn(&audit::Files::of(&home), &policy, agent.as_deref())?;
    context.print(&json!({ "policy": text }), || text.clone())
}
