//! `/secrets/gates`, `/secrets/hosts` and `/secrets/request`: who must release a subject, and where it may go.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::auth::Actor;
use super::error::{ApiError, Id, Sent};
use super::subjects::{Found, Kind, Source};
use super::tables::{edit, with};
use super::{Answer, ok};
use crate::app::App;
use crate::approval::{Parked, Shown};
use crate::config::List;
use crate::crypto::Fingerprint;
use crate::lease::Lease;
use crate::net::HostPattern;
use crate::policy::{Email, Gate, GateScope, Guard, Reason, ReasonKind};
use crate::text::excerpt;

const MOST_HOSTS_FROM_AN_AGENT: usize = 100;

#[derive(Serialize, JsonSchema)]
pub struct Gates {
    gates: Vec<GateOf>,
}

#[derive(Serialize, JsonSchema)]
struct GateOf {
    subject: String,
    kind: Kind,
    #[serde(flatten)]
    gate: GateFields,
}

#[derive(Serialize, JsonSchema)]
struct GateFields {
    approvers: List<Email>,
    scope: GateScope,
}

pub async fn gates(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>) -> Json<Gates> {
    let gate_of = |found: Found| {
        let Gate { approvers, scope } = found.subject.as_ref()?.gate.clone()?;
        Some(GateOf { kind: found.kind(), subject: found.id, gate: GateFields { approvers, scope } })
    };
    Json(Gates { gates: Found::all(&app, &actor).await.into_iter().filter_map(gate_of).collect() })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewGate {
    kind: Option<Kind>,
    approvers: List<Email>,
    #[serde(default)]
    scope: GateScope,
}

pub async fn set_gate(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Id(id): Id,
    Sent(new): Sent<NewGate>,
) -> Answer {
    let (found, gate) =
        (Found::one(&app, &actor, &id, new.kind).await?, json!(Gate { approvers: new.approvers, scope: new.scope }));
    edit(&app, &actor.name(), found.address(), move |_, table| Ok(Some(with(table, [("gate", gate.clone())])))).await?;
    Ok(ok())
}

pub async fn remove_gate(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>, Id(id): Id) -> Answer {
    let found = Found::one(&app, &actor, &id, None).await?;
    edit(&app, &actor.name(), found.address(), |policy, table| {
        let table = table.map(|table| with(Some(table), [("gate", Value::Null)]));
        match table.as_ref().and_then(|table| policy.inherited(table, "gate")) {
            Some(_) => Err(ApiError::conflict("This connection's connector has a gate; remove it there.")),
            None => Ok(table),
        }
    })
    .await?;
    Ok(ok())
}

#[derive(Serialize, JsonSchema)]
pub struct Guards {
    guards: Vec<GuardOf>,
}

#[derive(Serialize, JsonSchema)]
struct GuardOf {
    subject: String,
    kind: Kind,
    guard: bool,
    hosts: Vec<HostPattern>,
    source: Source,
}

/// The guard and its list as they bind this caller.
fn in_force(app: &App, actor: &Actor, found: &Found) -> (bool, Vec<HostPattern>) {
    let narrowings = app.narrowings.by_agent();
    match actor.lease.as_ref().and_then(|lease| narrowings.get(&lease.terms.agent)?.get(&found.id)) {
        Some(narrowed) => (true, narrowed.clone()),
        None if found.hosts().is_some() => (found.guard() != Guard::Off, found.hosts().unwrap_or_default().into()),
        // A secret that names no hosts goes wherever its connections do.
        None => {
            (found.guard() != Guard::Off, found.users().flat_map(|user| user.hosts.iter().flatten()).cloned().collect())
        }
    }
}

pub async fn guards(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>) -> Json<Guards> {
    let guard_of = |found: &Found| {
        let (guard, hosts) = in_force(&app, &actor, found);
        GuardOf { subject: found.id.clone(), kind: found.kind(), guard, hosts, source: found.source_of("hosts") }
    };
    Json(Guards { guards: Found::all(&app, &actor).await.iter().map(guard_of).collect() })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewGuard {
    guard: bool,
    hosts: Vec<HostPattern>,
    kind: Option<Kind>,
    conversation_id: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GuardSet {
    guard: bool,
    hosts: Vec<HostPattern>,
    #[serde(skip_serializing_if = "Option::is_none")]
    approved_by: Option<String>,
}

fn within(hosts: &[HostPattern], list: &[HostPattern]) -> bool {
    hosts.iter().all(|host| list.iter().any(|listed| listed.includes(host)))
}

pub async fn set_guard(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Id(id): Id,
    Sent(new): Sent<NewGuard>,
) -> Answer<GuardSet> {
    let NewGuard { guard, hosts, kind, conversation_id } = new;
    actor.check_own(None, conversation_id.as_deref())?;
    let found = Found::one(&app, &actor, &id, kind).await?;
    let Some(lease) = &actor.lease else {
        write_guard(&app, &actor.name(), &found, guard, hosts.clone()).await?;
        return Ok(Json(GuardSet { guard, hosts, approved_by: None }));
    };
    if hosts.len() > MOST_HOSTS_FROM_AN_AGENT || hosts.iter().any(HostPattern::is_any_host) {
        return Err(ApiError::invalid(format!("hosts: at most {MOST_HOSTS_FROM_AN_AGENT}, and never `*`.")));
    }

    let ((was_guarded, listed), mut approved_by) = (in_force(&app, &actor, &found), None);
    if !within(&hosts, &listed) || (was_guarded && !guard) {
        let named = hosts.iter().map(HostPattern::to_string).collect::<Vec<_>>().join(", ");
        let anywhere = if guard { "" } else { ", and with its guard off to any host that egress allows" };
        let why =
            format!("{id} would go unasked to [{named}]{anywhere}. What this adds to its list holds for every agent");
        let mut key = Fingerprint::default();
        key.field("widen").field(&why);
        let reason =
            Reason { kind: ReasonKind::Widen, key: key.finish(), why, approvers: Vec::new(), longer_yes_covers: None };
        let shown = asked_for(lease, "PUT", &format!("/secrets/hosts/{id}"), &id, "");
        let by = app
            .approvals
            .ask(Parked { shown, lease: lease.clone(), reasons: vec![reason], body: None, spends: true })
            .await?
            .by
            .join(", ");

        let found = Found::one(&app, &actor, &id, kind).await?;
        let (was_guarded, mut owners) = in_force(&app, &Actor { lease: None, ..actor.clone() }, &found);
        let added: Vec<_> = hosts.iter().filter(|host| !within(std::slice::from_ref(host), &owners)).cloned().collect();
        if !added.is_empty() || (was_guarded && !guard) {
            owners.extend(added);
            write_guard(&app, &format!("{by}, asked by {},", actor.name()), &found, guard && was_guarded, owners)
                .await?;
        }
        approved_by = Some(by);
    }
    let narrowed = guard.then(|| hosts.clone());
    if app.narrowings.by_agent().get(&lease.terms.agent).and_then(|own| own.get(&id)) != narrowed.as_ref() {
        app.narrowings.set(&lease.terms.agent, &id, narrowed).await?;
        app.changes.record(&actor.name(), &format!("set its own list of hosts for {id}")).await?;
    }
    Ok(Json(GuardSet { guard, hosts, approved_by }))
}

async fn write_guard(
    app: &Arc<App>,
    by: &str,
    found: &Found,
    guarded: bool,
    hosts: Vec<HostPattern>,
) -> Result<(), ApiError> {
    let id = found.id.clone();
    edit(app, by, found.address(), move |policy, table| {
        let (subject, mut table) = (policy.subject(&id), with(table, []));
        if subject.is_none_or(|subject| subject.hosts.as_ref() != Some(&hosts)) {
            table.insert("hosts".into(), json!(hosts));
        }
        // Turning on a guard that is on keeps a "deny".
        if subject.is_some_and(|subject| subject.guard == Some(Guard::Off)) == guarded {
            table.insert("guard".into(), json!(if guarded { Guard::Ask } else { Guard::Off }));
        }
        Ok(Some(table))
    })
    .await
    .map(drop)
}

fn asked_for(lease: &Lease, method: &str, path: &str, subject: &str, why: &str) -> Shown {
    let (url, summary) = (format!("http://keyward.internal{path}"), excerpt(why, 1000));
    Shown {
        identity: Shown::in_advance(&lease.terms),
        subject: Some(subject.into()),
        method: method.into(),
        url,
        headers: Vec::new(),
        summary,
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Wanted {
    subject: String,
    why: Option<String>,
    conversation_id: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Granted {
    granted: bool,
    approved_by: Option<String>,
    message: String,
}

/// Asks a gate's approvers before the use. A gate for one use then lets the conversation's next use through.
pub async fn request(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Sent(wanted): Sent<Wanted>,
) -> Answer<Granted> {
    let Wanted { subject: id, why, conversation_id } = wanted;
    actor.check_own(None, conversation_id.as_deref())?;
    let in_conversation =
        || app.leases.list(|lease| Some(&lease.terms.conversation_id) == conversation_id.as_ref()).pop();
    let lease = actor
        .lease
        .clone()
        .or_else(in_conversation)
        .ok_or_else(|| ApiError::invalid("conversationId: no live lease has it."))?;
    let found = Found::one(&app, &Actor { lease: Some(lease.clone()), ..actor }, &id, None).await?;

    let reasons = found.subject.as_ref().map(|subject| app.policy.current().gates(subject)).unwrap_or_default();
    if reasons.is_empty() {
        return Ok(Json(Granted { granted: true, approved_by: None, message: format!("{id} has no gate.") }));
    }
    let extent = if reasons.iter().all(|reason| reason.longer_yes_covers.is_some()) {
        "as far as its approver said"
    } else {
        "for one use"
    };
    let shown = asked_for(&lease, "POST", "/secrets/request", &id, &why.unwrap_or_default());
    let mut by = app
        .approvals
        .ask(Parked { shown, lease: lease.clone(), reasons: reasons.clone(), body: None, spends: false })
        .await?
        .by;
    by.extend(
        reasons
            .iter()
            .filter_map(|reason| Some(app.approvals.ledger.releases.covering(&lease.terms, reason)?.approved_by)),
    );
    Ok(Json(Granted {
        granted: true,
        approved_by: Some(by.join(", ")),
        message: format!("{id} is released {extent}."),
    }))
}
