//! `keyward key rotate` and `keyward ca rotate`.

use anyhow::Result;
use serde_json::json;

use super::Context;
use super::client::{Client, text};

pub async fn key(context: &Context) -> Result<()> {
    let answer = Client::new(context).await?.post("/key/rotate", json!({})).await?;
    context.print(&answer, || match text(&answer, "retiredTo") {
        "" if answer.get("moved") == Some(&0.into()) => {
            "Nothing has changed: everything was under the first key of KEYWARD_MASTER_KEY already. A new key must come first.\n".into()
        }
        "" => "Everything is sealed under the first key of KEYWARD_MASTER_KEY. Only older backups need the others.\n"
            .into(),
        file => format!(
            "Everything is sealed under a new key; keep a copy of it. Only older backups need those in {file}.\n"
        ),
    })
}

pub async fn authority(context: &Context) -> Result<()> {
    let answer = Client::new(context).await?.post("/ca/rotate", json!({})).await?;
    context.print(&answer, || match answer.get("switched") == Some(&true.into()) {
        true => "The new CA signs, and the old one is gone.\n".into(),
        false => "certs/ now has the next CA too. Once every sandbox trusts both, run this again to switch.\n".into(),
    })
}
