//! `/approvals`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Answer;
use super::error::{ApiError, Id, Params, Sent};
use crate::app::App;
use crate::approval::{self, Decision, Question, Status};
use crate::clock;
use crate::text::{excerpt, inert};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    state: Option<Status>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reply {
    decision: Decision,
    note: Option<String>,
}

pub async fn list(State(app): State<Arc<App>>, Params(filter): Params<Filter>) -> Json<Value> {
    let questions = app.approvals.list();
    let wanted = questions.iter().filter(|question| filter.state.is_none_or(|state| question.status() == state));
    Json(json!({ "approvals": wanted.map(|question| view(question)).collect::<Vec<_>>() }))
}

pub async fn show(State(app): State<Arc<App>>, Id(id): Id) -> Answer {
    Ok(Json(view(&*find(&app, &id)?)))
}

pub async fn answer(State(app): State<Arc<App>>, Id(id): Id, Sent(reply): Sent<Reply>) -> Answer {
    let question = find(&app, &id)?;
    let note = reply.note.map(|note| excerpt(&note, 1000));
    if !question.answer(approval::Answer { decision: reply.decision, by: "owner".into(), note, at: clock::now() }) {
        return Err(ApiError::conflict("This question has been answered already, or has expired."));
    }
    Ok(Json(view(&question)))
}

fn find(app: &App, id: &str) -> Result<Arc<Question>, ApiError> {
    app.approvals.get(id).ok_or_else(|| ApiError::not_found("There is no such question."))
}

fn view(question: &Question) -> Value {
    let (request, answer) = (&question.request, question.answered());
    json!({
        "id": question.id,
        "state": question.status(),
        "reasons": request.reasons.iter().map(|reason| reason.kind).collect::<Vec<_>>(),
        "agent": request.lease.terms.agent,
        "conversationId": inert(&request.lease.terms.conversation_id),
        "subject": request.subject,
        "method": request.method,
        "url": request.url,
        "headers": request.headers,
        "why": request.reasons.iter().map(|reason| inert(&reason.why)).collect::<Vec<_>>().join("; "),
        "summary": request.summary,
        "createdAt": question.created_at,
        "expiresAt": question.expires_at,
        "answeredBy": answer.as_ref().map(|answer| &answer.by),
        "note": answer.as_ref().map(|answer| &answer.note),
    })
}
