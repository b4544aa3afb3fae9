//! `/explain`.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use base64::prelude::*;
use http::{HeaderMap, HeaderName, HeaderValue};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Answer;
use super::auth::Actor;
use super::error::{ApiError, Sent};
use crate::app::App;
use crate::config::{List, Name, Text};
use crate::net::Url;
use crate::policy::{Action, MethodName, Reach, Sample, Scope, Step, Verdict};
use crate::refusal::Code;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Request {
    /// Left out, the caller or `default`.
    agent: Option<Name>,
    method: MethodName,
    url: Url,
    #[serde(default)]
    headers: BTreeMap<String, List<Text<HeaderValue>>>,
    /// Text as it is, or anything else as JSON.
    body: Option<Value>,
    /// For a body that is not text.
    body_base64: Option<String>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
pub struct Explanation {
    pub decision: Action,
    pub subject: Option<String>,
    pub rule: Option<String>,
    /// `FILE:LINE` of the rule.
    pub source: Option<String>,
    /// What the agent would be told, or the approver.
    pub message: Option<String>,
    pub steps: Vec<Step>,
}

pub async fn explain(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Sent(request): Sent<Request>,
) -> Answer<Explanation> {
    actor.check_own(request.agent.as_deref(), None)?;
    let mut headers = HeaderMap::new();
    for (name, values) in request.headers {
        let name: HeaderName =
            name.trim().parse().map_err(|_| ApiError::invalid("headers: one of the names is not a header's."))?;
        headers.extend(values.into_iter().map(|Text(value)| (name.clone(), value)));
    }
    let body = match (request.body, request.body_base64) {
        (None, Some(encoded)) => {
            BASE64_STANDARD.decode(encoded).map_err(|_| ApiError::invalid("bodyBase64: it is not base64."))?
        }
        (Some(_), Some(_)) => return Err(ApiError::invalid("body: send either that or `bodyBase64`.")),
        (Some(Value::String(text)), _) => text.into(),
        (json, _) => json.map(|json| json.to_string().into()).unwrap_or_default(),
    };
    let (policy, narrowings) = (app.fresh_policy().await, app.narrowings.by_agent().clone());
    let agent = actor.lease.as_ref().map(|lease| &*lease.terms.agent).or(request.agent.as_deref()).unwrap_or("default");
    let sample = Sample { method: &request.method.0, url: &request.url, headers: &headers, body: &body };
    let judge = |reach: Reach| sample.judge(&reach, narrowings.get(agent), app.settings.limits.rule_body);
    let judged = match &actor.lease {
        Some(lease) => lease.with_reach(&policy, judge).ok(),
        None => policy
            .reach(agent)
            .filter(|_| agent.parse().is_ok_and(|agent| actor.sees(&policy, &Scope::Agent(agent))))
            .map(judge),
    };
    let (verdict, mut steps) = judged.ok_or_else(|| ApiError::not_found("agent: there is no such agent."))?;

    // That a resource exists is not the agent's to learn.
    if actor.lease.is_some() && matches!(&verdict, Verdict::Deny(denial) if denial.refusal.code() == Code::NotFound) {
        steps.retain(|step| step.step != "resources");
    }
    let (subject, rule) = (verdict.subject().map(|id| id.to_string()), verdict.rule());
    let (decision, message, rule) = match (app.suspensions.check(&policy, agent, subject.as_deref()), &verdict) {
        (Err(refusal), _) => {
            steps.push(Step { step: "suspension".into(), says: refusal.to_string(), source: None });
            (Action::Deny, Some(refusal.to_string()), None)
        }
        (_, Verdict::Deny(denial)) => (Action::Deny, Some(denial.refusal.to_string()), rule),
        (_, Verdict::Ask(pending)) => (
            Action::Ask,
            Some(pending.reasons().iter().map(|reason| &*reason.why).collect::<Vec<_>>().join("; ")),
            rule,
        ),
        _ => (verdict.action(), None, rule),
    };
    let (rule, source) = (rule.map(|rule| rule.label().into()), rule.and_then(|rule| rule.source.clone()));
    Ok(Json(Explanation { decision, subject, rule, source, message, steps }))
}
