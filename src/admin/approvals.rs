//! `/approvals` and `/releases`.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::auth::Actor;
use super::error::{ApiError, Id, Params, Sent};
use super::{Answer, ok, wanted};
use crate::app::App;
use crate::approval::{AnswerError, Answerer, Decision, Question, Release, Reply, Status, View};
use crate::config::Span;
use crate::token::Role;

const LONGEST_WAIT: Span = Span::seconds(300);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    state: Option<Status>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Wait {
    pub wait: Option<Span>,
}

#[derive(Serialize, JsonSchema)]
pub struct Questions {
    approvals: Vec<View>,
}

pub async fn list(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Params(filter): Params<Filter>,
) -> Json<Questions> {
    let policy = app.policy.current();
    let wanted = |question: &Question| {
        actor.may_read(&policy, question) && filter.state.is_none_or(|state| question.status() == state)
    };
    Json(Questions {
        approvals: app.approvals.ledger.list(wanted).iter().map(|question| view(&app, &actor, question)).collect(),
    })
}

pub async fn show(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Id(id): Id,
    Params(Wait { wait }): Params<Wait>,
) -> Answer<View> {
    let question = find(&app, &actor, &id)?;
    if let Some(wait) = wait {
        let _ = tokio::time::timeout(wait.0.min(LONGEST_WAIT.0), question.settled()).await;
    }
    Ok(Json(view(&app, &actor, &question)))
}

/// Marked so that no browser runs what an agent wrote.
pub struct Download(Body);

impl IntoResponse for Download {
    fn into_response(self) -> Response {
        (
            [
                (CONTENT_TYPE, "application/octet-stream"),
                (CONTENT_DISPOSITION, "attachment"),
                (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            ],
            self.0,
        )
            .into_response()
    }
}

pub async fn body(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Id(id): Id,
) -> Result<Download, ApiError> {
    let question = find(&app, &actor, &id)?;
    let body = question.body();
    if question.status() != Status::Pending {
        return Err(ApiError::not_found("A body is kept only while its question is pending."));
    }
    Ok(Download(body.map_or_else(Body::empty, |body| Body::new(body.read()))))
}

pub async fn answer(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Id(id): Id,
    Sent(reply): Sent<Reply>,
) -> Answer<View> {
    let (question, holder) = (find(&app, &actor, &id)?, &actor.holder);
    let person = match (holder.role, reply.by.clone()) {
        (Role::Relay, None) => return Err(ApiError::invalid("by: a relay must name the person whom it answers for.")),
        (Role::Relay, by) => by,
        (_, by) if by.is_none() || by == holder.email => holder.email.clone(),
        _ => return Err(ApiError::forbidden("by: only a relay may answer for somebody else.")),
    };
    if reply.decision == Decision::Allow && wanted::link(&app, &question).is_some() {
        return Err(ApiError::conflict(
            "That secret is not set, so there is nothing to grant; supply it through the question's link.",
        ));
    }
    let who = Answerer { person, for_owners: holder.role != Role::Member, otherwise: "owner" };
    app.approvals.answer(&question, &who, reply).await.map_err(|error| match error {
        AnswerError::NotEntitled(_) => ApiError::forbidden(error.to_string()),
        AnswerError::Closed => ApiError::conflict(error.to_string()),
        AnswerError::CannotLast => ApiError::invalid(error.to_string()),
        AnswerError::Store(error) => error.into(),
    })?;
    Ok(Json(view(&app, &actor, &question)))
}

pub fn view(app: &App, actor: &Actor, question: &Question) -> View {
    let view = app.approvals.ledger.view(question);
    match question.asked.request.subject.as_ref().filter(|_| actor.is_owner() && wanted::is_wish(question)) {
        Some(key) => view.for_owners(wanted::link(app, question), &wanted::cautions(app, key)),
        None => view,
    }
}

pub fn find(app: &App, actor: &Actor, id: &str) -> Result<Arc<Question>, ApiError> {
    let question = app.approvals.ledger.get(id).filter(|question| actor.may_read(&app.policy.current(), question));
    question.ok_or_else(|| ApiError::not_found("There is no such question."))
}

#[derive(Serialize, JsonSchema)]
pub struct Releases {
    releases: Vec<Release>,
}

pub async fn releases(State(app): State<Arc<App>>) -> Json<Releases> {
    Json(Releases { releases: app.approvals.ledger.releases.list() })
}

pub async fn revoke(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>, Id(id): Id) -> Answer {
    if !app.approvals.revoke(&id).await? {
        return Err(ApiError::not_found("There is no such standing yes."));
    }
    app.changes.record(&actor.name(), &format!("revoked {id}")).await?;
    Ok(ok())
}
