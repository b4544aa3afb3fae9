//! Who changed what, in a sentence each.

use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use crate::clock;
use crate::policy::{Fields, Policy};
use crate::store::Store;

pub const BY_HAND: &str = "A hand edit";

#[derive(Serialize, JsonSchema)]
pub struct Change {
    id: i64,
    at: i64,
    by: String,
    sentence: String,
}

pub struct Changes(pub Arc<Store>);

impl Changes {
    /// `deed` goes on from the author's name: "set the secret X".
    pub async fn record(&self, by: &str, deed: &str) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO changes (id, at, author, sentence) SELECT COALESCE(MAX(id), 0) + 1, $1, $2, $3 FROM changes",
        );
        query.bind(clock::now()).bind(by).bind(format!("{by} {deed}.")).execute(&self.0.db).await?;
        Ok(())
    }

    pub async fn record_policy(&self, by: &str, old: Arc<Policy>, new: Arc<Policy>) -> Result<()> {
        for deed in tokio::task::spawn_blocking(move || differences(old.tables(), new.tables())).await? {
            self.record(by, &deed).await?;
        }
        Ok(())
    }

    /// The newest first.
    pub async fn list(&self, before: i64, limit: i64) -> Result<Vec<Change>> {
        let query =
            sqlx::query_as("SELECT id, at, author, sentence FROM changes WHERE id < $1 ORDER BY id DESC LIMIT $2");
        let rows = query.bind(before).bind(limit).fetch_all(&self.0.db).await?;
        Ok(rows.into_iter().map(|(id, at, by, sentence)| Change { id, at, by, sentence }).collect())
    }
}

fn differing<'a>(
    old: Option<&'a Fields>,
    new: Option<&'a Fields>,
) -> impl Iterator<Item = (&'a str, Option<&'a Value>, Option<&'a Value>)> {
    let added = new.into_iter().flat_map(Fields::keys).filter(move |key| old.is_none_or(|old| !old.contains_key(*key)));
    let keys = old.into_iter().flat_map(Fields::keys).chain(added);
    keys.map(move |key| (&**key, old.and_then(|old| old.get(key)), new.and_then(|new| new.get(key))))
        .filter(|(_, old, new)| old != new)
}

fn differences(old: &Fields, new: &Fields) -> Vec<String> {
    const MOST: usize = 50;
    let mut deeds = Vec::new();
    for (section, old, new) in differing(Some(old), Some(new)) {
        for (id, old, new) in differing(old.and_then(Value::as_object), new.and_then(Value::as_object)) {
            let keys: Vec<_> = differing(old.and_then(Value::as_object), new.and_then(Value::as_object))
                .map(|(key, ..)| key)
                .collect();
            deeds.push(match (old, new) {
                (None, _) => format!("added {section}.{id}"),
                (_, None) => format!("removed {section}.{id}"),
                _ if keys.is_empty() => format!("changed {section}.{id}"),
                _ => format!("changed {} in {section}.{id}", keys.join(", ")),
            });
        }
    }
    if deeds.len() > MOST {
        let more = deeds.split_off(MOST).len();
        deeds.push(format!("changed {more} more tables"));
    }
    deeds
}
