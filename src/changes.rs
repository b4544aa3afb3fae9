//! Who changed what, in a sentence each.

use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use crate::clock;
use crate::policy::{Address, Fields, Policy, Scope, Section};
use crate::store::{Store, Writing};

pub const BY_HAND: &str = "A hand edit";

#[derive(Serialize, JsonSchema)]
pub struct Change {
    pub id: i64,
    pub at: i64,
    pub by: String,
    pub sentence: String,
}

pub struct Changes(pub Arc<Store>);

impl Changes {
    /// `deed` goes on from the author's name: "set the secret X".
    pub async fn record(&self, by: &str, deed: &str) -> Result<()> {
        let mut writing = self.0.write().await?;
        Self::record_in(&mut writing, by, deed).await?;
        writing.commit().await.map(drop)
    }

    pub async fn record_in(writing: &mut Writing<'_>, by: &str, deed: &str) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO changes (id, at, author, sentence) SELECT COALESCE(MAX(id), 0) + 1, $1, $2, $3 FROM changes",
        );
        query.bind(clock::now()).bind(by).bind(format!("{by} {deed}.")).execute(writing.db()).await?;
        Ok(())
    }

    pub async fn record_policy(&self, by: &str, old: Arc<Policy>, new: Arc<Policy>) -> Result<()> {
        for deed in
            tokio::task::spawn_blocking(move || differences(&old.tables_unlike(&new), &new.tables_unlike(&old))).await?
        {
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
        let (was, is) = (old.and_then(Value::as_object), new.and_then(Value::as_object));
        match Section::ALL.into_iter().find(|known| known.name() == section) {
            Some(Section::Instance) => deeds.extend(about((Section::Instance, ""), old, new)),
            Some(section) => deeds.extend(differing(was, is).flat_map(|(id, old, new)| about((section, id), old, new))),
            None if was.or(is).is_some() => {
                deeds.extend(differing(was, is).map(|(key, ..)| format!("changed {section}.{key}")))
            }
            None => deeds.push(format!("changed the {section}")),
        }
    }
    if deeds.len() > MOST {
        let more = deeds.split_off(MOST).len();
        deeds.push(format!("changed {more} more things"));
    }
    deeds
}

/// What became of one table.
fn about((section, id): Address, old: Option<&Value>, new: Option<&Value>) -> Vec<String> {
    let name = format!("{}.{id}", section.name());
    let (was, is) = (old.and_then(Value::as_object), new.and_then(Value::as_object));
    let (mut deeds, mut other_keys) = (Vec::new(), Vec::new());
    for (key, old, new) in differing(was, is) {
        let settings = || differing(old.and_then(Value::as_object), new.and_then(Value::as_object));
        match (key, Scope::at(section, id)) {
            ("access", Some(scope)) => deeds.extend(settings().map(|(item, _, switch)| switched(item, &scope, switch))),
            ("access", None) => deeds.extend(settings().map(|(scope, _, mode)| match mode.and_then(Value::as_str) {
                Some(mode) => format!("set the access of {scope} to the resource {id} to {mode}"),
                None => format!("took {scope} off the access list of the resource {id}"),
            })),
            ("grants", _) => {
                let (had, has) = (texts(old), texts(new));
                deeds.extend(
                    has.iter()
                        .filter(|scope| !had.contains(scope))
                        .map(|scope| format!("granted the secret {id} to {scope}")),
                );
                deeds.extend(
                    had.iter()
                        .filter(|scope| !has.contains(scope))
                        .map(|scope| format!("took the secret {id} from {scope}")),
                );
            }
            _ => other_keys.push(key),
        }
    }
    // A secret or the instance exists with or without a table.
    let is_said = matches!(section, Section::Secrets | Section::Instance) && other_keys.is_empty();
    match (old, new) {
        _ if is_said => deeds,
        (_, None) => vec![format!("removed {name}")],
        (None, _) => [vec![format!("added {name}")], deeds].concat(),
        _ => deeds
            .into_iter()
            .chain((!other_keys.is_empty()).then(|| format!("changed {} in {name}", other_keys.join(", "))))
            .collect(),
    }
}

fn switched(item: &str, scope: &Scope, switch: Option<&Value>) -> String {
    match switch {
        None => format!("let {scope} inherit {item} again"),
        Some(Value::String(login)) => format!("switched {item} on at {scope}, with {login}"),
        Some(Value::Bool(true)) => format!("switched {item} on at {scope}"),
        Some(off) if off == false || off.get("enabled") == Some(&false.into()) => {
            format!("switched {item} off at {scope}")
        }
        Some(_) => format!("changed the switches of {item} at {scope}"),
    }
}

/// One text, or a list of them.
fn texts(value: Option<&Value>) -> Vec<&str> {
    let items = value.map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    items.into_iter().flatten().filter_map(Value::as_str).collect()
}
