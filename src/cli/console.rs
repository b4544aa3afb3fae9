//! `keyward console`.

use anyhow::{Result, ensure};
use serde_json::json;

use super::Context;
use super::client::{Client, text};
use crate::text::inert;

pub async fn run(context: &Context) -> Result<()> {
    let client = Client::new(context).await?;
    ensure!(client.has_server(), "no server is running; start one with `keyward serve`");
    let link = client.post("/console/links", json!({})).await?;
    context.print(&link, || format!("{}\n", inert(text(&link, "url"))))
}
