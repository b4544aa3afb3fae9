//! `/tokens`.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::auth::Actor;
use super::error::{ApiError, Id, Sent};
use super::{Answer, ok};
use crate::app::App;
use crate::config::Name;
use crate::policy::{Email, Scope};
use crate::token::{Holder, Role};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    role: Role,
    email: Option<Email>,
    org: Option<Name>,
}

#[derive(Serialize, JsonSchema)]
pub struct IssuedToken {
    id: String,
    token: String,
}

pub async fn issue(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Sent(NewToken { role, email, org }): Sent<NewToken>,
) -> Answer<IssuedToken> {
    if actor.session.is_some() {
        return Err(ApiError::forbidden("A session of the console cannot make a token, which would outlast it."));
    }
    if role == Role::Agent {
        return Err(ApiError::invalid("role: an agent has a lease, not a token."));
    }
    if role == Role::Member && email.is_none() && org.is_none() {
        return Err(ApiError::invalid(
            "email: a member answers the questions that name their email, so they need one, or an org.",
        ));
    }
    if let Some(org) = &org {
        if role != Role::Member {
            return Err(ApiError::invalid("org: only a member is confined to an org."));
        }
        let policy = app.fresh_policy().await;
        policy.scopes.get(&Scope::Org(org.clone())).map_err(|why| ApiError::invalid_because(format!("org: {why}")))?;
    }
    let holder = email.as_ref().map(|email| format!(" for {email}")).unwrap_or_default();
    let (id, token) = app.tokens.issue(role, email, org).await?;
    app.changes
        .record(&actor.name(), &format!("made the {} token {id}{holder}", format!("{role:?}").to_lowercase()))
        .await?;
    Ok(Json(IssuedToken { id, token }))
}

#[derive(Serialize, JsonSchema)]
pub struct Holders {
    tokens: Vec<Arc<Holder>>,
}

pub async fn list(State(app): State<Arc<App>>) -> Json<Holders> {
    Json(Holders { tokens: app.tokens.list() })
}

pub async fn revoke(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>, Id(id): Id) -> Answer {
    if !app.tokens.revoke(&id).await? {
        return Err(ApiError::not_found("There is no such token."));
    }
    app.changes.record(&actor.name(), &format!("revoked {id}")).await?;
    Ok(ok())
}
