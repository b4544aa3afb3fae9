//! The server as a whole: health, status, its keys and the kill switch.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::extract::State;
use axum::{Extension, Json};
use http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;

use super::auth::Actor;
use super::error::{ApiError, Id};
use super::{Answer, Done, ok};
use crate::app::App;
use crate::clock;
use crate::lease::Lease;
use crate::policy::Scope;

pub async fn health() -> Json<Done> {
    ok()
}

#[derive(Serialize, JsonSchema)]
pub struct Ready {
    ok: bool,
    /// `grace`: it serves from memory, and cannot ask or write, because it has lost its store.
    #[schemars(extend("enum" = ["ready", "grace"]))]
    state: &'static str,
}

pub async fn ready(State(app): State<Arc<App>>) -> Answer<Ready> {
    let refusal = |state, message: String| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, state, message);
    let cause = match (app.is_draining.load(Relaxed), app.policy.lags_store()) {
        (true, _) => "draining",
        (_, true) => "policy_unloadable",
        _ => "store_lost",
    };
    app.check_serving(clock::now()).map_err(|why| refusal(cause, why.to_string()))?;
    if app.tally.is_failing.load(Relaxed) {
        return Err(refusal("audit_failing", "The audit log cannot be written.".into()));
    }
    Ok(Json(Ready { ok: true, state: if app.store.is_reachable() { "ready" } else { "grace" } }))
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeyRotated {
    ok: bool,
    /// How many values were under another key.
    moved: usize,
    /// The file that the old key has gone to. Null where keys come from the environment.
    retired_to: Option<PathBuf>,
}

pub async fn rotate_key(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>) -> Answer<KeyRotated> {
    app.store.obstacle_to_rotation().map_or(Ok(()), |advice| Err(ApiError::conflict(advice)))?;
    let (moved, retired_to) = app.store.rotate_key().await?;
    app.changes.record(&actor.name(), "rotated the master key").await?;
    Ok(Json(KeyRotated { ok: true, moved, retired_to }))
}

#[derive(Serialize, JsonSchema)]
pub struct CaRotated {
    ok: bool,
    /// `false` after the first call, which only publishes the next CA.
    switched: bool,
}

pub async fn rotate_ca(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>) -> Answer<CaRotated> {
    let switched = app.rotate_authority().await?;
    app.changes
        .record(&actor.name(), if switched { "switched to the next CA" } else { "published the next CA" })
        .await?;
    Ok(Json(CaRotated { ok: true, switched }))
}

pub async fn ca(State(app): State<Arc<App>>) -> String {
    app.authority.load().pem().into()
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServerStatus {
    version: &'static str,
    policy_version: Arc<str>,
    /// Why the files on disk are not the policy in force.
    policy_error: Option<String>,
    store: &'static str,
    suspended: Vec<String>,
}

pub async fn status(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>) -> Json<ServerStatus> {
    Json(ServerStatus {
        version: env!("CARGO_PKG_VERSION"),
        policy_version: app.policy.current().version.clone(),
        policy_error: app
            .policy
            .error()
            .map(|problem| if actor.is_owner() { problem.to_string() } else { "It does not load.".into() }),
        store: app.store.kind(),
        suspended: app.suspensions.list().iter().cloned().collect(),
    })
}

pub async fn suspend(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>, Id(target): Id) -> Answer {
    let policy = app.policy.current().clone();
    // A slip of the keys in an emergency must not look like success.
    let known = match target.parse::<Scope>() {
        Ok(scope) => policy.scopes.get(&scope).ok().map(|level| level.scope.to_string()),
        Err(_) => {
            let is_known = policy.subject(&target).is_some() || app.vault.get(&target).is_some();
            // A connector's name is also the id of the login that `keyward run --connect` makes.
            let is_in_use =
                |lease: &Lease| lease.run.as_ref().is_some_and(|run| run.additions.connect.contains_key(&target));
            (is_known || policy.switches(&target) || !app.leases.list(is_in_use).is_empty()).then_some(target)
        }
    };
    let missing = "There is no such connection, secret or scope; an agent is written agent:NAME.";
    let target = known.ok_or_else(|| ApiError::not_found(missing))?;
    app.suspensions.suspend(&target, &actor.name()).await.map_err(|error| {
        tracing::error!("cannot store a suspension: {error:#}");
        let message = "It is in force on this node alone, since the store could not be used. It is stored once that works, unless this node stops first.";
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)
    })?;
    Ok(ok())
}

pub async fn resume(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>, Id(target): Id) -> Answer {
    if !app.suspensions.list().contains(&target) {
        return Err(ApiError::not_found("That is not suspended."));
    }
    app.suspensions.resume(&target, &actor.name()).await?;
    Ok(ok())
}
