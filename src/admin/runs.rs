//! `/runs`: what `keyward run` asks of a server.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use axum::extract::State;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::{Extension, Json};
use futures_util::{Stream, StreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Answer;
use super::auth::Actor;
use super::error::{ApiError, Id, Params, Sent};
use super::leases::{NewLease, grant};
use crate::app::App;
use crate::approval::{Question, Status};
use crate::credential::Value;
use crate::lease::{Lease, Refused, Run};
use crate::policy::{Additions, Card, Place, Variable};
use crate::refusal::Code;
use crate::sandbox::SourcePaths;
use crate::token::Role;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Connecting {
    /// Connectors, with commas between.
    #[serde(default)]
    connect: String,
}

#[derive(Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Needs {
    pub connectors: Vec<Card>,
    /// Those of them that have a connection in policy.
    pub shadowed: Vec<String>,
    /// The variables that a secret or a connection names, which a command must not inherit.
    pub withhold: BTreeSet<String>,
    /// The variables that policy takes secrets from.
    pub sources: BTreeSet<Variable>,
    pub source_paths: SourcePaths,
    /// An earlier policy is in force, because the saved one does not load.
    pub policy_is_stale: bool,
}

pub async fn needs(State(app): State<Arc<App>>, Params(Connecting { connect }): Params<Connecting>) -> Answer<Needs> {
    let policy = app.fresh_policy().await;
    let connectors: Result<Vec<_>, _> = connect.split_terminator(',').map(|id| policy.card(id)).collect();
    let connectors = connectors.map_err(ApiError::invalid_because)?;
    let stored =
        app.vault.list().into_iter().flat_map(|(name, secret)| secret.value.variables().into_iter().chain([name]));
    let mut needs =
        Needs { withhold: stored.collect(), policy_is_stale: app.policy.error().is_some(), ..Needs::default() };
    for subject in policy.subjects() {
        needs.withhold.extend(subject.secret.as_deref().map(String::from));
        needs.withhold.extend(subject.env.iter().map(|(name, _)| name.clone()));
        subject.source.as_deref().into_iter().flatten().for_each(|source| needs.add(app.home.root(), &source.place));
    }
    needs.withhold.extend(connectors.iter().flat_map(|card| card.variables.iter().chain(&card.bundle)).cloned());
    let has_login = |id: &String| policy.subjects().iter().any(|subject| subject.connector() == id);
    let shadowed = connectors.iter().map(|card| card.id.clone()).filter(has_login).collect();
    Ok(Json(Needs { connectors, shadowed, ..needs }))
}

impl Needs {
    fn add(&mut self, home: &Path, place: &Place) {
        self.source_paths.add(home, place);
        match place {
            Place::Env(variable) => {
                self.withhold.insert(variable.to_string());
                self.sources.insert(variable.clone());
            }
            Place::Vault(vault) => drop(self.withhold.insert(vault.token_name().into())),
            Place::File(_) | Place::Command { .. } => {}
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewRun {
    lease: NewLease,
    #[serde(default)]
    additions: Additions,
    /// Values and bundles for this lease alone, each as `$VARIABLE`.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    secrets: BTreeMap<String, Value>,
}

/// Ends its lease when the answer is dropped, so that even a caller that is killed leaves none behind.
struct Held(Option<Arc<Lease>>);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.iter().for_each(|lease| lease.end());
    }
}

/// The one event is the lease, which lasts while the answer stays open.
pub async fn start(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Sent(NewRun { lease, additions, secrets }): Sent<NewRun>,
) -> Result<Sse<impl Stream<Item = Result<Event, Infallible>>>, ApiError> {
    if actor.holder.role != Role::Owner && !(additions.is_empty() && secrets.is_empty()) {
        return Err(ApiError::forbidden("Only an owner can add connections, hosts or vars to a lease."));
    }
    let issued = grant(&app, actor, lease, Some(Run::new(additions, secrets.into_iter().collect()))).await?;
    let held = Held(app.leases.get(&issued.id));
    let first = stream::iter([Ok(Event::default().event("lease").data(json!(issued).to_string()))]);
    let events = first.chain(stream::pending()).inspect(move |_| {
        let _held = &held;
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::default()))
}

#[derive(Deserialize, Serialize, JsonSchema)]
pub struct Ended {
    pub refused: Vec<Counted>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
pub struct Counted {
    #[serde(flatten)]
    pub kind: Refused,
    pub count: u64,
    /// For a request that no connection covered: a connector that has its host.
    pub connector: Option<String>,
}

pub async fn end(State(app): State<Arc<App>>, Id(id): Id) -> Answer<Ended> {
    let lease = app.leases.get_even_ended(&id).filter(|lease| lease.run.is_some());
    let lease = lease.ok_or_else(|| ApiError::not_found("There is no such run."))?;
    let is_unanswered = |question: &Question| {
        question.asked.lease_id == id && matches!(question.status(), Status::Pending | Status::Expired)
    };
    let had_answers = app.approvals.ledger.list(is_unanswered).is_empty();
    lease.end();
    let refused = lease.run.iter().flat_map(|run| run.refused());
    let refused = refused.filter(|(kind, _)| !(had_answers && kind.error == Code::ApprovalPending.name()));
    let cards = std::cell::LazyCell::new(|| app.policy.current().cards());
    let counted = refused.map(|(kind, count)| {
        let host = kind.host.as_ref().filter(|_| kind.subject.is_none()).and_then(|host| host.parse().ok());
        let card = host.and_then(|host| cards.iter().find(|card| card.hosts.iter().any(|own| own.includes(&host))));
        Counted { connector: card.map(|card| card.id.clone()), kind, count }
    });
    Ok(Json(Ended { refused: counted.collect() }))
}
