//! `/secrets/inventory`.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use futures_util::future::join_all;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::timeout;

use super::approvals::Wait;
use super::auth::Actor;
use super::error::Params;
use super::subjects::{Credential, Found, Source};
use crate::app::App;
use crate::audit::Use;
use crate::config::Span;
use crate::net::HostPattern;
use crate::policy::{Gate, Guard, Scope};

const SOURCE_PATIENCE: Span = Span::seconds(3);

#[derive(Serialize, JsonSchema)]
pub struct Inventory {
    entries: Vec<Entry>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub key: String,
    #[schemars(extend("enum" = ["env", "generated", "capability", "provider"]))]
    pub kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    #[schemars(extend("enum" = ["missing", "set", "connected"]))]
    pub status: &'static str,
    /// What stands in the way of using it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_login: bool,
    pub required_by: Vec<RequiredBy>,
    pub stored_at: String,
    pub revealable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_use: Option<Use>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credential: Option<Credential>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gate: Option<Gate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hosts: Option<Hosts>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RequiredBy {
    pub resource_id: String,
    pub r#type: &'static str,
}

#[derive(Serialize, JsonSchema)]
pub struct Hosts {
    pub guard: bool,
    pub list: Vec<HostPattern>,
    pub source: Source,
}

pub async fn inventory(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Params(Wait { wait }): Params<Wait>,
) -> Json<Inventory> {
    let all = Found::all(&app, &actor).await;
    let mut entries = entries(&app, &actor, &all, wait.unwrap_or(SOURCE_PATIENCE)).await;
    for (entry, found) in entries.iter_mut().zip(&all) {
        entry.credential = found.subject.as_ref().map(|_| found.credential());
    }
    Json(Inventory { entries })
}

/// Without their rules, which can be thousands.
pub async fn entries(app: &App, actor: &Actor, subjects: &[Found], patience: Span) -> Vec<Entry> {
    if app.store.is_shared() {
        let _ = app.usage.reload().await;
    }
    let troubles = join_all(subjects.iter().map(|found| trouble(app, found, patience))).await;
    subjects.iter().zip(troubles).map(|(found, trouble)| entry(app, actor, found, trouble)).collect()
}

struct Trouble {
    problem: String,
    is_missing: bool,
    needs_login: bool,
}

async fn trouble(app: &App, found: &Found, patience: Span) -> Option<Trouble> {
    let subject = found.subject.as_deref()?;
    let Ok(fault) = timeout(patience.0, app.vault.fault_of(subject)).await else {
        let problem =
            format!("the secret {} is still being read from {}", subject.secret.as_ref()?, subject.source.as_ref()?);
        return Some(Trouble {
            problem,
            is_missing: app.vault.last_known(subject, None).is_none(),
            needs_login: false,
        });
    };
    fault.map(|fault| Trouble {
        problem: fault.problem(subject),
        is_missing: !fault.is_passing(),
        needs_login: fault.needs_login(),
    })
}

fn entry(app: &App, actor: &Actor, found: &Found, trouble: Option<Trouble>) -> Entry {
    let subject = found.subject.as_deref();
    let connection = subject.and_then(|subject| subject.connection.as_ref());
    let secret_name = subject.map_or(Some(&*found.id), |subject| subject.secret.as_deref());
    let secret = subject.map_or_else(|| app.vault.get(&found.id), |subject| app.vault.last_known(subject, None));
    let source = subject.and_then(|subject| subject.source.as_ref());
    let uses = found.users.iter().map(|user| &*user.id).chain([&*found.id]).filter_map(|id| app.usage.last(id));
    let is_seen = |last: &Use| {
        actor.is_owner() || last.agent.parse().is_ok_and(|agent| actor.sees(&found.policy, &Scope::Agent(agent)))
    };
    Entry {
        key: found.id.clone(),
        kind: match connection {
            Some(connection) if connection.is_provider => "provider",
            Some(_) => "capability",
            None if secret.as_ref().is_some_and(|secret| secret.details.generated_by.is_some()) => "generated",
            None => "env",
        },
        label: connection.map(|connection| connection.connector.clone()),
        status: match connection {
            _ if (secret_name.is_some() && secret.is_none()) || trouble.as_ref().is_some_and(|own| own.is_missing) => {
                "missing"
            }
            Some(_) => "connected",
            None => "set",
        },
        needs_login: trouble.as_ref().is_some_and(|trouble| trouble.needs_login),
        problem: trouble.map(|trouble| trouble.problem),
        required_by: found
            .users
            .iter()
            .map(|user| RequiredBy { resource_id: user.id.to_string(), r#type: "connection" })
            .collect(),
        stored_at: match (connection, secret_name) {
            (None, _) => source.map_or("Keyward's store, sealed".into(), ToString::to_string),
            (_, Some(name)) => format!("the secret {name}"),
            (_, None) => "nowhere: clients bring their own".into(),
        },
        revealable: connection.is_none()
            && source.is_none()
            && secret.as_ref().is_some_and(|secret| !secret.details.write_only),
        last_use: uses.filter(is_seen).max_by_key(|last| last.at),
        credential: None,
        gate: subject.and_then(|subject| subject.gate.clone()),
        hosts: found.hosts().map(|list| Hosts {
            guard: found.guard() != Guard::Off,
            list: list.into(),
            source: found.source_of("hosts"),
        }),
    }
}
