//! `/secrets/wanted`: an agent asks for a secret, and an owner grants it or supplies it through a one-time page.

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use base64::prelude::*;
use bytes::Bytes;
use http::StatusCode;
use maud::{Markup, html};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::auth::Actor;
use super::error::{ApiError, Id, Sent};
use super::guards::{MOST_HOSTS_FROM_AN_AGENT, asked_for};
use super::secrets::{check_name, check_storable, check_value, set_grant};
use super::tables::edit;
use super::{Answer, console};
use crate::app::App;
use crate::approval::{Answerer, Decision, Parked, Question, Reply, Shown, Status};
use crate::clock;
use crate::credential::{Details, Value};
use crate::crypto::Fingerprint;
use crate::net::HostPattern;
use crate::policy::{Guard, Reason, ReasonKind, Scope, Section, with};

const SEALED_AS: &str = "link to a question";
const SUPPLIER: &str = "A one-time link";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Wish {
    key: String,
    why: Option<String>,
    /// Where it would go.
    #[serde(default)]
    hosts: Vec<HostPattern>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Fulfilled {
    granted: bool,
    approved_by: Option<String>,
    /// Its variables, with their placeholders.
    env: std::collections::BTreeMap<String, String>,
}

/// Whether the secret exists makes no difference to what the agent is told.
pub async fn ask(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Sent(Wish { key, why, hosts }): Sent<Wish>,
) -> Answer<Fulfilled> {
    let lease = actor.lease.ok_or_else(|| ApiError::forbidden("Only an agent asks for a secret."))?;
    check_name(&key)?;
    if hosts.len() > MOST_HOSTS_FROM_AN_AGENT || hosts.iter().any(HostPattern::is_any_host) {
        return Err(ApiError::invalid(format!("hosts: at most {MOST_HOSTS_FROM_AN_AGENT}, and never `*`.")));
    }
    let agent = &lease.terms.agent;
    let usable = || {
        let policy = app.policy.current();
        let subject = policy
            .subject(&key)
            .filter(|subject| policy.reach(agent).is_some_and(|reach| reach.is_granted(subject)))?;
        let secret = app.vault.last_known(subject, None)?;
        Some(crate::credential::variables_of(subject, Some(&secret), false).into_iter().collect())
    };
    if let Some(env) = usable() {
        return Ok(Json(Fulfilled { granted: true, approved_by: None, env }));
    }

    let named = hosts.iter().map(HostPattern::to_string).collect::<Vec<_>>().join(", ");
    let reach = if hosts.is_empty() {
        String::new()
    } else {
        format!(". Unless it has hosts or other users, it then goes unasked to {named}")
    };
    let effect = format!("A yes grants {key} to the agent {agent} for good{reach}");
    let mut digest = Fingerprint::default();
    digest.field("wanted").field(&effect);
    let reason = Reason {
        kind: ReasonKind::Wanted,
        key: digest.finish(),
        why: effect,
        approvers: Vec::new(),
        longer_yes_covers: None,
    };
    let shown = Shown { hosts, ..asked_for(&lease, "POST", "/secrets/wanted", &key, &why.unwrap_or_default()) };
    let parked = Parked { shown: shown.clone(), lease: lease.clone(), reasons: vec![reason], body: None, spends: true };
    let by = app.approvals.ask(parked).await?.by.join(", ");

    lease.check_live(clock::now())?;
    let turn = app.vault.turn().await;
    // A grant without a value would pass to whatever is stored under that name later.
    let is_set = app.vault.get(&key).is_some()
        || app.policy.current().subject(&key).is_some_and(|subject| subject.source.is_some());
    if is_set {
        give(&app, &format!("{by}, asked by agent:{agent},"), agent, &shown).await?;
    }
    drop(turn);
    let env = usable().ok_or_else(|| ApiError::conflict("An owner said yes, but the secret cannot be granted."))?;
    Ok(Json(Fulfilled { granted: true, approved_by: Some(by), env }))
}

async fn give(app: &Arc<App>, by: &str, agent: &str, wish: &Shown) -> Result<(), ApiError> {
    let (key, hosts) = (wish.subject.clone().unwrap_or_default(), wish.hosts.clone());
    set_grant(app, by, &key, Scope::Agent(agent.parse().map_err(ApiError::invalid)?), true).await?;
    let name = key.clone();
    edit(app, by, (Section::Secrets, &key), move |policy, table| {
        // Its hosts bind every agent and connection that uses it.
        let is_theirs_alone = policy.users_of(&name).is_empty()
            && policy.subject(&name).is_some_and(|subject| subject.hosts.is_none() && subject.grants.len() == 1);
        Ok(if is_theirs_alone && !hosts.is_empty() {
            Some(with(table, [("hosts", json!(hosts))]))
        } else {
            table.cloned()
        })
    })
    .await
    .map(drop)
}

/// What policy already says of a secret, which an owner must know and the agent must not.
pub fn cautions(app: &App, key: &str) -> Vec<String> {
    let policy = app.policy.current();
    let users = policy.users_of(key).iter().map(|user| match user.stays_here() {
        true => format!("No agent needs it: the connection {} makes tokens or signatures of it, and a yes lets it be sent as it is.", user.id),
        false => format!("The connection {} uses it too.", user.id),
    });
    let Some(subject) = policy.subject(key) else { return users.collect() };
    let grants = subject.grants.iter().map(Scope::to_string).collect::<Vec<_>>().join(", ");
    let cautions = [
        subject.delivery.hands_over().then(|| "Policy hands its value itself to the agent.".into()),
        (subject.guard == Some(Guard::Off))
            .then(|| "Its guard is off, so it can go to any host that egress allows.".into()),
        (!grants.is_empty()).then(|| format!("It is granted to {grants}.")),
    ];
    users.chain(cautions.into_iter().flatten()).collect()
}

pub fn is_wish(question: &Question) -> bool {
    question.asked.reasons.iter().any(|reason| reason.kind == ReasonKind::Wanted)
}

/// The name of the secret, if the question waits for a value.
fn missing_key<'q>(app: &App, question: &'q Question) -> Option<&'q str> {
    let key = question
        .asked
        .request
        .subject
        .as_deref()
        .filter(|_| is_wish(question) && question.status() == Status::Pending)?;
    (app.vault.get(key).is_none() && check_storable(&app.policy.current(), key).is_ok()).then_some(key)
}

/// Its token is the question's id, sealed, so it works for as long as the question waits.
pub fn link(app: &App, question: &Question) -> Option<String> {
    missing_key(app, question)?;
    let token = BASE64_URL_SAFE_NO_PAD.encode(app.store.seal(SEALED_AS, question.asked.id.as_bytes()).ok()?);
    Some(format!("{}/secrets/wanted/{token}", app.settings.admin.url()))
}

fn question_of(app: &App, token: &str) -> Option<Arc<Question>> {
    let id = app.store.unseal(SEALED_AS, str::from_utf8(&BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok()?).ok()?;
    app.approvals.ledger.get(str::from_utf8(&id).ok()?)
}

pub struct Page(StatusCode, Markup);

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        (self.0, console::document(html! { main.gate { (self.1) } })).into_response()
    }
}

fn spent() -> Page {
    Page(
        StatusCode::NOT_FOUND,
        html! { h1 { "This link no longer works" } p { "Its question has been answered or has expired, or the secret is set." } },
    )
}

pub async fn form(State(app): State<Arc<App>>, Id(token): Id) -> Page {
    let Some(question) = question_of(&app, &token) else { return spent() };
    let (Some(key), wish, policy) = (missing_key(&app, &question), &question.asked.request, app.policy.current())
    else {
        return spent();
    };
    let written = policy.subject(key).and_then(|subject| subject.hosts.as_ref());
    Page(
        StatusCode::OK,
        html! {
            h1 { "The agent " (question.asked.terms.agent) " wants " code { (key) } }
            p { "It says: " q { (wish.summary) } }
            @for caution in cautions(&app, key) { p { strong { (caution) } } }
            p { "It can have the value sent, unasked, to these hosts:" }
            ul { @for host in written.unwrap_or(&wish.hosts) { li { code { (host) } } } }
            form method="post" {
                label { "Value " input type="password" name="value" required autocomplete="off" autofocus; }
                button.primary { "Store and grant" }
            }
        },
    )
}

pub async fn supply(State(app): State<Arc<App>>, Id(token): Id, form: Bytes) -> Result<Page, ApiError> {
    let (turn, question) = (app.vault.turn().await, question_of(&app, &token));
    let Some((question, key)) = question.as_ref().and_then(|question| Some((question, missing_key(&app, question)?)))
    else {
        return Ok(spent());
    };
    let value =
        form_urlencoded::parse(&form).find(|(name, _)| name == "value").map(|(_, value)| value).unwrap_or_default();
    let value = Value::One(value.into_owned().into());
    check_value(&value)?;
    turn.set(key, value, Details::default()).await?;
    app.changes.record(SUPPLIER, &format!("set the secret {key}")).await?;
    give(&app, SUPPLIER, &question.asked.terms.agent, &question.asked.request).await?;
    drop(turn);
    let (who, yes) = (
        Answerer { person: None, for_owners: true, otherwise: "owner" },
        Reply { decision: Decision::Allow, lasts: None, note: None, by: None },
    );
    // The value is stored and granted even if the question has closed just now.
    let _ = app.approvals.answer(question, &who, yes).await;
    Ok(Page(StatusCode::OK, html! { h1 { code { (key) } " is stored and granted" } p { "You can close this page." } }))
}
