//! Each subject's last use, taken from the audit records as they are written.

use std::sync::Arc;

use anyhow::Result;
use dashmap::DashMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::store::Store;

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Use {
    pub at: i64,
    #[serde(default)]
    pub agent: String,
    lane: String,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    approved_by: Option<String>,
    pub status: Option<u16>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    time: i64,
    agent: String,
    subject: String,
    method: String,
    host: String,
    path: String,
    approved_by: Option<String>,
    status: Option<u16>,
}

pub struct Usage {
    store: Arc<Store>,
    /// With whether it has yet to be stored.
    by_subject: DashMap<String, (Use, bool)>,
}

impl Usage {
    pub async fn load(store: Arc<Store>) -> Result<Self> {
        let usage = Self { store, by_subject: DashMap::new() };
        usage.reload().await.map(|()| usage)
    }

    /// Takes in the later uses that other nodes have stored.
    pub async fn reload(&self) -> Result<()> {
        let rows: Vec<(String, String)> =
            sqlx::query_as("SELECT subject, record FROM last_uses").fetch_all(&self.store.db).await?;
        for (subject, record) in rows {
            let stored: Use = serde_json::from_str(&record)?;
            if self.last(&subject).is_none_or(|known| known.at < stored.at) {
                self.by_subject.insert(subject, (stored, false));
            }
        }
        Ok(())
    }

    pub fn last(&self, subject: &str) -> Option<Use> {
        self.by_subject.get(subject).map(|entry| entry.0.clone())
    }

    pub(super) fn note(&self, line: &[u8]) {
        let Ok(Line { time, agent, subject, method, host, path, approved_by, status }) = serde_json::from_slice(line)
        else {
            return;
        };
        let detail = crate::text::excerpt(&format!("{method} {host}{path}"), 200);
        self.by_subject
            .insert(subject, (Use { at: time, agent, lane: "gateway".into(), detail, approved_by, status }, true));
    }

    pub async fn save(&self) -> Result<()> {
        let unsaved = self
            .by_subject
            .iter_mut()
            .filter_map(|mut entry| std::mem::take(&mut entry.1).then(|| (entry.key().clone(), entry.0.clone())));
        for (subject, last) in unsaved.collect::<Vec<_>>() {
            let query = sqlx::query(
                "INSERT INTO last_uses (subject, record) VALUES ($1, $2) ON CONFLICT (subject) DO UPDATE SET record = $2",
            );
            query.bind(subject).bind(serde_json::to_string(&last)?).execute(&self.store.db).await?;
        }
        Ok(())
    }
}
