//! The server as a whole: health, status and the kill switch.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use super::error::{ApiError, Id};
use super::{Answer, ok};
use crate::app::App;
use crate::policy::Scope;

pub async fn health() -> Json<Value> {
    ok()
}

pub async fn ca(State(app): State<Arc<App>>) -> String {
    app.authority.pem().into()
}

pub async fn status(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "policyVersion": app.policy.current().version,
        "policyError": app.policy.error().map(|problem| problem.to_string()),
        "suspended": app.suspensions.list(),
    }))
}

pub async fn suspend(State(app): State<Arc<App>>, Id(target): Id) -> Answer {
    let policy = app.policy.current().clone();
    // A slip of the keys in an emergency must not look like success.
    let known = match target.parse() {
        Ok(Scope::Instance) => Some("instance".into()),
        Ok(Scope::Agent(agent)) => policy.has_agent(&agent).then(|| format!("agent:{agent}")),
        Err(_) => (policy.subject(&target).is_some() || app.vault.get(&target).is_some()).then_some(target),
    };
    let missing = "There is no such connection, secret or scope; an agent is written agent:NAME.";
    app.suspensions.set(&known.ok_or_else(|| ApiError::not_found(missing))?, true).await?;
    Ok(ok())
}

pub async fn resume(State(app): State<Arc<App>>, Id(target): Id) -> Answer {
    if !app.suspensions.list().contains(&target) {
        return Err(ApiError::not_found("That is not suspended."));
    }
    app.suspensions.set(&target, false).await?;
    Ok(ok())
}
