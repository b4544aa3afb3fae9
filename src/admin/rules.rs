//! `/secrets/policy` and `/me`: what may be done with a subject.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Answer;
use super::auth::Actor;
use super::error::{ApiError, Id, Sent, present};
use super::subjects::{Credential, Found, Kind};
use super::tables::edit;
use crate::app::App;
use crate::credential::variables_of;
use crate::net::HostPattern;
use crate::policy::{Action, Delivery, Email, Mode, Placed, Reach, Rule, Subject, VarsOf, with};

#[derive(Serialize, JsonSchema)]
pub struct PolicyOf {
    subject: String,
    #[serde(flatten)]
    credential: Credential,
    #[serde(skip_serializing_if = "Option::is_none")]
    default: Option<Action>,
}

fn policy_of(found: Found) -> Json<PolicyOf> {
    let default =
        found.subject.as_ref().and_then(|subject| Some(subject.connection.as_ref()?.rules.default.rule.action));
    Json(PolicyOf { credential: found.credential(), subject: found.id, default })
}

pub async fn show(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>, Id(id): Id) -> Answer<PolicyOf> {
    Found::one(&app, &actor, &id, None).await.map(policy_of)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewPolicy {
    delivery: Option<Delivery>,
    /// `null` goes back to the connector's.
    #[serde(default, deserialize_with = "present")]
    rules: Option<Option<Vec<Rule>>>,
    default: Option<Action>,
}

pub async fn put(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Id(id): Id,
    Sent(new): Sent<NewPolicy>,
) -> Answer<PolicyOf> {
    let found = Found::one(&app, &actor, &id, None).await?;
    let rules = new.rules.as_ref().and_then(Option::as_deref).unwrap_or_default();
    if found.kind() == Kind::Secret && (!rules.is_empty() || new.default.is_some()) {
        return Err(ApiError::invalid("Rules belong to a connection, and this is a secret."));
    }
    let (sent, subject) = (rules.to_vec(), id.clone());
    let rules = new.rules.filter(|_| found.kind() == Kind::Capability).map(|rules| json!(rules));
    let keys = [
        ("delivery", new.delivery.map(|delivery| json!(delivery))),
        ("rules", rules),
        ("default", new.default.map(|action| json!(action))),
    ];
    let by = actor.name();
    let policy = edit(&app, &by, found.address(), move |policy, table| {
        refuse_stripped(&Found::of(policy, subject.clone()).rules(), &sent)?;
        let set = |table: Option<_>, (key, value): (_, &serde_json::Value)| {
            Some(with(table.as_ref(), [(key, value.clone())]))
        };
        Ok(keys.iter().filter_map(|(key, value)| Some((*key, value.as_ref()?))).fold(table.cloned(), set))
    });
    Ok(policy_of(Found::of(&policy.await?, id.clone())))
}

/// A client that knows only `methods`, `paths`, `action` and `why` would widen a rule just by sending it back.
fn refuse_stripped(old: &[Rule], new: &[Rule]) -> Result<(), ApiError> {
    let known = |rule: &Rule| json!([rule.methods, rule.paths, rule.action]);
    let has_more = |rule: &Rule| {
        rule.hosts.is_some()
            || rule.unless_set.is_some()
            || rule.looks_at_body()
            || rule.limit.is_some()
            || rule.looks_at_values()
            || rule.approvers.is_some()
    };
    let plain_before = |rule: &Rule| old.iter().filter(|old| !has_more(old) && known(old) == known(rule)).count();
    for (place, rule) in new.iter().enumerate().filter(|(_, rule)| !has_more(rule)) {
        let repeats = new.iter().take(place).filter(|other| !has_more(other) && known(other) == known(rule)).count();
        let stripped =
            |old: &Rule| has_more(old) && known(old) == known(rule) && new.iter().all(|kept| json!(kept) != json!(old));
        if repeats >= plain_before(rule) && old.iter().any(stripped) {
            let message = format!(
                "rules[{place}]: it has lost a matcher or its approvers; send it whole, or use PUT /connections/{{id}}."
            );
            return Err(ApiError::conflict(message));
        }
    }
    Ok(())
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Me {
    summary: String,
    agent: String,
    conversation_id: String,
    expires_at: i64,
    unattended: bool,
    /// By connector: what the lease is narrowed to.
    vars: VarsOf,
    subjects: Vec<Usable>,
    /// Those that it may read. To others it gets 404.
    resources: Vec<Readable>,
    egress: RuleList,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Usable {
    id: String,
    hosts: Vec<HostPattern>,
    /// Variables that hold its placeholder, and their like.
    env: BTreeMap<String, String>,
    #[serde(flatten)]
    rules: Option<RuleList>,
    /// The names of rules whose requests are all refused.
    switched_off: Vec<String>,
    needs_release_by: Vec<Email>,
}

#[derive(Serialize, JsonSchema)]
struct Readable {
    id: String,
    paths: Vec<String>,
    mode: Mode,
}

#[derive(Serialize, JsonSchema)]
struct RuleList {
    rules: Vec<Rule>,
    default: Action,
}

impl RuleList {
    fn of((rules, default): (&[Arc<Placed>], &Placed)) -> Self {
        Self { rules: rules.iter().map(|placed| placed.rule.clone()).collect(), default: default.rule.action }
    }
}

pub async fn me(State(app): State<Arc<App>>, Extension(actor): Extension<Actor>) -> Answer<Me> {
    let lease = actor.lease.ok_or_else(|| ApiError::forbidden("Only an agent has a /me."))?;
    let (policy, terms, narrowings) = (app.fresh_policy().await, &lease.terms, app.narrowings.by_agent().clone());
    let usable = |reach: &Reach, subject: &Arc<Subject>| Usable {
        switched_off: Vec::from_iter(
            reach
                .tools_of(subject.connector())
                .into_iter()
                .filter(|tool| reach.tool_setting(subject.connector(), tool).is_some_and(|set| !set.is_on)),
        ),
        id: subject.id.to_string(),
        hosts: narrowings
            .get(&terms.agent)
            .and_then(|own| own.get(&*subject.id))
            .or(subject.hosts.as_ref())
            .cloned()
            .unwrap_or_default(),
        env: variables_of(subject, app.vault.last_known(subject, None).as_deref(), false).into_iter().collect(),
        rules: subject
            .connection
            .as_ref()
            .map(|connection| RuleList::of((connection.rules.list(), &connection.rules.default))),
        needs_release_by: policy.gates(subject).into_iter().flat_map(|reason| reason.approvers).collect(),
    };
    let described = lease.with_reach(&policy, |reach| {
        let subjects: Vec<_> = reach.subjects().into_iter().map(|subject| usable(&reach, subject)).collect();
        let readable =
            reach.resources().filter(|(_, mode, _)| *mode != Mode::None).map(|(resource, mode, _)| Readable {
                id: resource.id.to_string(),
                paths: resource.paths().iter().map(ToString::to_string).collect(),
                mode,
            });
        let mut egress = RuleList::of(policy.egress());
        egress.rules.retain_mut(|rule| {
            rule.scopes.take().is_none_or(|scopes| scopes.iter().any(|scope| reach.is_within(scope)))
        });
        (subjects, readable.collect(), egress)
    });
    let (subjects, resources, egress) =
        described.map_err(|why| ApiError::forbidden(format!("This lease reaches nothing: {why}.")))?;
    let asking = if terms.unattended {
        "is refused, because nobody is there"
    } else {
        "waits for a person; on approval_pending, retry it unchanged"
    };
    let summary = format!(
        "You are the agent {}, and can use: [{}]. Keyward attaches a connection's credential on its hosts; for a secret, send its \
         variable's placeholder. The first rule that covers a request decides, and one that says `ask` {asking}. `egress` judges all \
         requests without a credential.",
        terms.agent,
        subjects.iter().map(|subject| &*subject.id).collect::<Vec<_>>().join(", "),
    );
    let (agent, conversation_id) = (terms.agent.clone(), terms.conversation_id.clone());
    Ok(Json(Me {
        summary,
        agent,
        conversation_id,
        expires_at: lease.expires_at(),
        unattended: terms.unattended,
        vars: terms.vars.clone(),
        subjects,
        resources,
        egress,
    }))
}
