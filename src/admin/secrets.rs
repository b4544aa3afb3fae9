//! `/secrets`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::{ApiError, Id, Sent};
use super::{Answer, ok};
use crate::app::App;
use crate::policy::Name;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewSecret {
    key: String,
    value: SecretString,
}

pub async fn set(State(app): State<Arc<App>>, Sent(NewSecret { key, value }): Sent<NewSecret>) -> Answer {
    Name::check_secret(&key).map_err(|fault| ApiError::invalid(format!("key: {fault}.")))?;
    if value.expose_secret().trim().is_empty() {
        return Err(ApiError::invalid("value: a secret cannot be empty."));
    }
    if app.policy.current().subject(&key).is_some_and(|subject| subject.connection.is_some()) {
        return Err(ApiError::conflict(format!("{key} is a connection's id; set the secret that it names.")));
    }
    app.vault.set(&key, value).await?;
    Ok(ok())
}

pub async fn list(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({ "keys": app.vault.names() }))
}

pub async fn remove(State(app): State<Arc<App>>, Id(key): Id) -> Answer {
    app.vault.remove(&key).await?.then(ok).ok_or_else(|| ApiError::not_found("There is no such secret."))
}
