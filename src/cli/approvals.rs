//! `keyward approvals`, `approve` and `deny`.

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};

use super::Context;
use super::client::{Client, item, items, text};
use crate::text::inert;

#[derive(Args)]
pub struct Approve {
    /// From `keyward approvals`
    id: String,
}

#[derive(Args)]
pub struct Deny {
    /// From `keyward approvals`
    id: String,
    /// What to tell the agent
    #[arg(long)]
    note: Option<String>,
}

pub async fn list(context: &Context) -> Result<()> {
    let answer = Client::new(context).await?.get("/approvals?state=pending").await?;
    context.print(&answer, || match items(&answer, "approvals") {
        [] => "Nothing is waiting.\n".into(),
        questions => questions.iter().map(card).collect::<Vec<_>>().join("\n"),
    })
}

fn card(question: &Value) -> String {
    let field = |name| inert(text(question, name));
    let headers =
        items(question, "headers").iter().filter_map(|pair| Some((pair.get(0)?.as_str()?, pair.get(1)?.as_str()?)));
    let headers = headers.filter(|(name, _)| !["host", "content-length"].contains(name));
    let mut rows = vec![("agent", field("agent")), ("using", field("subject")), ("why", field("why"))];
    rows.extend(headers.map(|(name, value)| ("header", inert(&format!("{name}: {value}")))));
    rows.push(("body", field("summary")));
    let rows: String = rows
        .iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(label, value)| format!("  {label:<6} {value}\n"))
        .collect();
    format!("{}  {} {}\n{rows}", field("id"), field("method"), field("url"))
}

pub async fn approve(context: &Context, Approve { id }: Approve) -> Result<()> {
    answer(context, &id, json!({ "decision": "allow" }), "Approved").await
}

pub async fn deny(context: &Context, Deny { id, note }: Deny) -> Result<()> {
    answer(context, &id, json!({ "decision": "deny", "note": note }), "Denied").await
}

async fn answer(context: &Context, id: &str, body: Value, done: &str) -> Result<()> {
    let question = Client::new(context).await?.post(&item("/approvals", id), body).await?;
    context
        .print(&question, || inert(&format!("{done}: {} {}", text(&question, "method"), text(&question, "url"))) + "\n")
}
