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
use super::tables::edit;
use super::{Answer, ok};
use crate::app::App;
use crate::approval::{Parked, Shown};
use crate::clock;
use crate::config::List;
use crate::crypto::Fingerprint;
use crate::lease::Lease;
use crate::net::HostPattern;
use crate::policy::{Email, Gate, GateScope, Guard, Reason, ReasonKind, Scope, with};
use crate::text::excerpt;

pub const MOST_HOSTS_FROM_AN_AGENT: usize = 100;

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
    /// The agents that have a list of their own.
    #[serde(rename = "narrowedBy")]
    narrowed_by: Vec<String>,
}

/// The guard and its list as they bind this caller.
fn in_force(app: &App, actor: &Actor, found: &Found) -> (bool, Vec<HostPattern>) {
    let narrowings = app.narrowings.by_agent();
    let narrowed = actor.lease.as_ref().and_then(|lease| narrowings.get(&lease.terms.agent)?.get(&found.id));
    narrowed.map_or_else(|| as_written(found), |narrowed| (true, narrowed.clone()))
}

fn as_written(found: &Found) -> (bool, Vec<HostPattern>) {
    // A secret that names no hosts goes wherever its connections do.
    let of_users = || found.users.iter().flat_map(|user| user.hosts.iter().flatten()).cloned().collect();
    (found.guard() != Guard::Off, found.hosts().map_or_else(of_users, Vec::from))
}

pub async fn guards(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>) -> Json<Guards> {
    let guard_of = |found: &Found| {
        let (guard, hosts) = in_force(&app, &actor, found);
        let mut narrowed_by = app.narrowings.agents_that_narrowed(&found.id);
        narrowed_by.retain(|agent| agent.parse().is_ok_and(|agent| actor.sees(&found.policy, &Scope::Agent(agent))));
        GuardOf {
            subject: found.id.clone(),
            kind: found.kind(),
            guard,
            hosts,
            source: found.source_of("hosts"),
            narrowed_by,
        }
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

fn beyond(hosts: &[HostPattern], list: &[HostPattern]) -> Vec<HostPattern> {
    hosts.iter().filter(|host| !list.iter().any(|listed| listed.includes(host))).cloned().collect()
}

/// All that a yes would do, in words.
fn widening(found: &Found, guard: bool, hosts: &[HostPattern]) -> String {
    let named = |hosts: &[HostPattern]| hosts.iter().map(HostPattern::to_string).collect::<Vec<_>>().join(", ");
    let ((was_guarded, listed), id) = (as_written(found), &found.id);
    let mut why = format!("{id} would go unasked to [{}]", named(hosts));
    if let added @ [_, ..] = &beyond(hosts, &listed)[..] {
        why += &format!(". A yes adds [{}] to its list in the policy, for good and for every agent", named(added));
    }
    if was_guarded && !guard {
        let now = json!(found.guard());
        why += &format!(
            ". A yes turns its guard from {now} to \"off\" for good, so every agent can send it to any host that egress allows"
        );
    }
    why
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
        let wanted = hosts.clone();
        write_guard(&app, &actor.name(), &found, move |_| Some((guard, wanted.clone()))).await?;
        for agent in app.narrowings.agents_that_narrowed(&id) {
            app.narrowings.set(&agent, &id, None).await?;
        }
        return Ok(Json(GuardSet { guard, hosts, approved_by: None }));
    };
    if hosts.len() > MOST_HOSTS_FROM_AN_AGENT || hosts.iter().any(HostPattern::is_any_host) {
        return Err(ApiError::invalid(format!("hosts: at most {MOST_HOSTS_FROM_AN_AGENT}, and never `*`.")));
    }

    let ((was_guarded, listed), mut approved_by) = (in_force(&app, &actor, &found), None);
    if !beyond(&hosts, &listed).is_empty() || (was_guarded && !guard) {
        let why = widening(&found, guard, &hosts);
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

        lease.check_live(clock::now())?;
        app.suspensions.check(&app.policy.current(), &lease.terms.agent, Some(&id))?;
        let wanted = hosts.clone();
        write_guard(&app, &format!("{by}, asked by {},", actor.name()), &found, move |found| {
            let (was_guarded, listed) = as_written(found);
            let added = beyond(&wanted, &listed);
            (!added.is_empty() || (was_guarded && !guard)).then(|| (guard && was_guarded, [listed, added].concat()))
        })
        .await?;
        approved_by = Some(by);
    }
    app.rates.take_change(&lease.terms.agent, clock::now())?;
    let is_first = !app.narrowings.agents_that_narrowed(&id).contains(&lease.terms.agent);
    app.narrowings.set(&lease.terms.agent, &id, guard.then(|| hosts.clone())).await?;
    // Only the first, or an agent could fill the change log.
    if is_first && guard {
        app.changes.record(&actor.name(), &format!("set its own list of hosts for {id}")).await?;
    }
    Ok(Json(GuardSet { guard, hosts, approved_by }))
}

/// `wanted` gives the guard and its list, or nothing to change, from the policy as it is at the moment of writing.
async fn write_guard(
    app: &Arc<App>,
    by: &str,
    found: &Found,
    wanted: impl Fn(&Found) -> Option<(bool, Vec<HostPattern>)> + Send + Sync + 'static,
) -> Result<(), ApiError> {
    let id = found.id.clone();
    edit(app, by, found.address(), move |policy, table| {
        let Some((guarded, hosts)) = wanted(&Found::of(policy, id.clone())) else { return Ok(table.cloned()) };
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

pub fn asked_for(lease: &Lease, method: &str, path: &str, subject: &str, why: &str) -> Shown {
    let (url, summary) = (format!("http://keyward.internal{path}"), excerpt(why, 1000));
    Shown {
        identity: Shown::in_advance(&lease.terms),
        subject: Some(subject.into()),
        method: method.into(),
        url,
        headers: Vec::new(),
        summary,
        hosts: Vec::new(),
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
