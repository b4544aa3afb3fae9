//! `/tokens`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::{ApiError, Id, Sent};
use super::{Answer, ok};
use crate::app::App;
use crate::policy::Email;
use crate::token::Role;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    role: Role,
    email: Option<Email>,
}

pub async fn issue(State(app): State<Arc<App>>, Sent(NewToken { role, email }): Sent<NewToken>) -> Answer {
    if role == Role::Member && email.is_none() {
        return Err(ApiError::invalid(
            "email: a member answers the questions that name their email, so they need one.",
        ));
    }
    let (id, token) = app.tokens.issue(role, email).await?;
    Ok(Json(json!({ "id": id, "token": token })))
}

pub async fn list(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({ "tokens": app.tokens.list() }))
}

pub async fn revoke(State(app): State<Arc<App>>, Id(id): Id) -> Answer {
    app.tokens.revoke(&id).await?.then(ok).ok_or_else(|| ApiError::not_found("There is no such token."))
}
