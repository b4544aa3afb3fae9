//! `/changes` and `/audit`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Answer;
use super::error::Params;
use crate::app::App;
use crate::audit;
use crate::changes::Change;

fn page_size(limit: Option<u16>) -> u16 {
    limit.unwrap_or(100).clamp(1, 1000)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ChangesPage {
    /// A change's `id`.
    before: Option<i64>,
    limit: Option<u16>,
}

#[derive(Serialize, JsonSchema)]
pub struct Changes {
    changes: Vec<Change>,
}

pub async fn changes(State(app): State<Arc<App>>, Params(page): Params<ChangesPage>) -> Answer<Changes> {
    Ok(Json(Changes {
        changes: app.changes.list(page.before.unwrap_or(i64::MAX), page_size(page.limit).into()).await?,
    }))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct AuditPage {
    pub agent: Option<String>,
    pub conversation_id: Option<String>,
    pub subject: Option<String>,
    pub host: Option<String>,
    pub decision: Option<String>,
    /// An earlier answer's `next`.
    pub before: Option<u64>,
    /// An earlier answer's `end`.
    pub after: Option<u64>,
    pub limit: Option<u16>,
}

pub async fn audit(State(app): State<Arc<App>>, Params(page): Params<AuditPage>) -> Answer<audit::Page> {
    let AuditPage { agent, conversation_id, subject, host, decision, before, after, limit } = page;
    let wanted = [
        ("agent", agent),
        ("conversationId", conversation_id),
        ("subject", subject),
        ("host", host),
        ("decision", decision),
    ];
    let wanted: Vec<_> = wanted.into_iter().filter_map(|(field, value)| Some((field, value?))).collect();
    let search = move || {
        app.audit_log().search(after.unwrap_or(0)..before.unwrap_or(u64::MAX), page_size(limit).into(), &wanted)
    };
    Ok(Json(tokio::task::spawn_blocking(search).await.map_err(anyhow::Error::from)??))
}
