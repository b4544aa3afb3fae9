//! `/logins`: signing a connection in. The caller only carries addresses; client secrets and tokens stay here.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::auth::Actor;
use super::error::{ApiError, Id, Sent};
use super::{Answer, secrets};
use crate::app::App;
use crate::clock;
use crate::credential::{Invitation, Login};
use crate::crypto::new_id;
use crate::policy::Subject;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewLogin {
    connection: String,
    /// Where the browser returns to. Left out, the device flow is used.
    redirect_uri: Option<String>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
pub struct Begun {
    pub id: String,
    #[serde(flatten)]
    pub invitation: Invitation,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Returned {
    /// The query of the address that the browser returned to.
    callback: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct SignedIn {
    ok: bool,
    /// The server gave a refresh token.
    refreshes: bool,
}

fn failed(subject: &Subject, why: String) -> ApiError {
    ApiError::invalid(format!("{} cannot sign in: {why}.", subject.id))
}

pub async fn begin(State(app): State<Arc<App>>, Sent(new): Sent<NewLogin>) -> Answer<Begun> {
    let policy = app.fresh_policy().await;
    let subject = policy.subject(&new.connection).filter(|subject| subject.connection.is_some());
    let subject = subject.ok_or_else(|| {
        let subjects = policy.subjects();
        let known = subjects.iter().filter(|subject| subject.connection.is_some()).map(|subject| &*subject.id);
        ApiError::not_found(crate::config::unknown("connection", &new.connection, known))
    })?;
    let name = subject.secret.as_deref().unwrap_or_default();
    secrets::check_storable(&policy, name).map_err(|why| failed(subject, why))?;
    if app.vault.get(name).is_some_and(|secret| !secret.value.is_bundle()) {
        return Err(failed(subject, format!("its secret {name} holds one value, where a bundle must go")));
    }
    let begun = Login::begin(app.vault.clone(), subject.clone(), new.redirect_uri).await;
    let (id, (login, invitation)) = (new_id("login"), begun.map_err(|why| failed(subject, why))?);
    app.logins.insert(id.clone(), login);
    Ok(Json(Begun { id, invitation }))
}

/// In the device flow it waits for the person.
pub async fn finish(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Id(id): Id,
    Sent(Returned { callback }): Sent<Returned>,
) -> Answer<SignedIn> {
    let login = app.logins.remove(&id).map(|(_, login)| login).filter(|login| clock::now() < login.expires_at);
    let login = login.ok_or_else(|| ApiError::not_found("There is no such sign-in, or it has ended."))?;
    let bundle = login.finish(&callback.unwrap_or_default()).await.map_err(|why| failed(&login.subject, why))?;
    let (name, turn) = (login.subject.secret.as_deref().unwrap_or_default(), app.vault.turn().await);
    let details = app.vault.get(name).map(|old| old.details.clone()).unwrap_or_default();
    secrets::store(&app, &actor, &turn, name, (bundle, details)).await?;
    Ok(Json(SignedIn { ok: true, refreshes: app.vault.get(name).is_some_and(|secret| secret.has_refresh_token()) }))
}
