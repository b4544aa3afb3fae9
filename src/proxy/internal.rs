//! `keyward.internal`: the agent's part of the admin API, with the lease as its identity.

use std::sync::Arc;

use axum::body::Body;
use http::{Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use tower::ServiceExt;

use super::exchange::Exchange;
use super::identify::Caller;
use super::reply::Reply;
use super::ssh_agent;
use super::target::Target;
use super::upload::Content;
use crate::policy::Action;
use crate::refusal::Refusal;

pub const HOST: &str = "keyward.internal";

pub async fn serve(
    exchange: &Arc<Exchange>,
    caller: &Caller,
    target: &Target,
    content: Content,
) -> Result<Response<Reply>, Refusal> {
    let (app, lease, body) = (exchange.app(), caller.lease(), content.into_body().map(Body::new).unwrap_or_default());
    app.suspensions.check(&app.policy.current(), &lease.terms.agent, None)?;
    if target.path_and_query == ssh_agent::PATH && exchange.head.method == Method::POST {
        let answer = ssh_agent::answer(exchange, lease, body).await?;
        let mut notes = exchange.notes.lock();
        (notes.decision, notes.status) = (Action::Allow, Some(StatusCode::OK));
        return Ok(Response::new(Reply::whole(exchange.clone(), answer.into())));
    }
    // None of the agent's headers go along, so a token that it has come by is of no use here.
    let mut request = Request::new(body);
    (*request.method_mut(), *request.uri_mut()) = (exchange.head.method.clone(), target.path_and_query.clone().into());
    request.extensions_mut().insert(lease.clone());
    let Ok(response) = exchange.link.worker.shared.admin.clone().oneshot(request).await;

    let (head, body) = response.into_parts();
    let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    let mut notes = exchange.notes.lock();
    (notes.decision, notes.status) =
        (if head.status.is_success() { Action::Allow } else { Action::Deny }, Some(head.status));
    Ok(Response::from_parts(head, Reply::whole(exchange.clone(), body)))
}
