//! `/leases`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use futures_util::future::join_all;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::auth::Actor;
use super::error::{ApiError, Id, Params, Sent};
use super::{Answer, ok};
use crate::app::App;
use crate::clock;
use crate::config::Span;
use crate::lease::{Lease, Run, Terms};
use crate::policy::{Policy, Reach, Sources, Subject, VarValue, Vars, VarsOf};
use crate::sandbox::{Holding, Sandbox};
use crate::text::excerpt;

const DEFAULT_TTL: Span = Span::seconds(24 * 3600);
const MOST_CHILDREN: usize = 100;
const MOST_VALUES: usize = 100;
const ONLY_NARROWER: &str = "An agent can make only a narrower child of a lease that it holds.";
/// They are copied into every audit record.
const MOST_LABEL_BYTES: usize = 2048;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewLease {
    /// An agent may leave it out.
    agent: Option<String>,
    conversation_id: Option<String>,
    ttl: Option<Span>,
    only: Option<Vec<String>>,
    /// By connector or connection: `{"github": {"repos": ["acme/app"]}}`.
    #[serde(default)]
    vars: VarsOf,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    no_proxy: Vec<String>,
    certs_dir: Option<PathBuf>,
    #[serde(default)]
    unattended: bool,
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Issued {
    pub id: String,
    pub token: String,
    expires_at: i64,
    pub proxy_url: String,
    pub env: BTreeMap<String, String>,
    pub ca_pem: String,
    /// The subjects that sign through `keyward ssh-agent`.
    pub ssh_keys: Vec<String>,
}

pub async fn issue(
    State(app): State<Arc<App>>,
    Extension(actor): Extension<Actor>,
    Sent(new): Sent<NewLease>,
) -> Answer<Issued> {
    grant(&app, actor, new, None).await.map(Json)
}

pub async fn grant(app: &Arc<App>, actor: Actor, new: NewLease, run: Option<Run>) -> Result<Issued, ApiError> {
    let NewLease { agent, mut conversation_id, ttl, mut only, vars, mut labels, no_proxy, certs_dir, mut unattended } =
        new;
    actor.check_own(agent.as_deref(), conversation_id.as_deref())?;
    let (policy, parent) = (app.fresh_policy().await, actor.lease);
    let agent = agent
        .or(parent.as_ref().map(|parent| parent.terms.agent.clone()))
        .ok_or_else(|| ApiError::invalid("agent: it is required."))?;
    if !policy.has_agent(&agent) {
        return Err(ApiError::invalid(format!("agent: no policy file has [agents.{}].", excerpt(&agent, 128))));
    }
    static COUNTING_CHILDREN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let mut _counting = None;
    if let Some(parent) = &parent {
        _counting = Some(COUNTING_CHILDREN.lock().await);
        check_child(app, parent, only.as_deref())?;
        (conversation_id, only) = (Some(parent.terms.conversation_id.clone()), only.or(parent.terms.only.clone()));
        labels.extend(parent.terms.labels.clone());
        unattended |= parent.terms.unattended;
    }
    let conversation_id = conversation_id.unwrap_or_default();
    if conversation_id.len() + labels.iter().map(|(name, value)| name.len() + value.len() + 1).sum::<usize>()
        > MOST_LABEL_BYTES
    {
        return Err(ApiError::invalid(format!(
            "conversationId and labels together hold at most {MOST_LABEL_BYTES} bytes."
        )));
    }
    let certs = certs_dir.unwrap_or_else(|| app.home.certs());
    if no_proxy.iter().map(String::as_str).chain(certs.to_str()).any(|text| text.contains(char::is_control)) {
        return Err(ApiError::invalid("noProxy and certsDir cannot hold control characters."));
    }

    let expires_at = clock::now() + ttl.unwrap_or(if run.is_some() { Span::LONGEST } else { DEFAULT_TTL }).millis();
    let terms = Terms { agent, conversation_id, only, labels, unattended, ..Terms::default() };
    let mut lease = Lease::draft(terms, expires_at, parent.clone(), run);
    let invalid = ApiError::invalid_because;
    let inherited = parent.map(|parent| parent.terms.vars.clone()).unwrap_or_default();
    let checked = lease.with_reach(&policy, |reach| check_only(&reach).and_then(|()| narrow(&reach, inherited, vars)));
    lease.set_vars(checked.unwrap_or_else(|why| Err(invalid(why)))?);
    // Before it is stored, because a var may be unknown or make no pattern.
    lease.with_reach(&policy, |_| ()).map_err(|why| invalid(format!("vars: {why}")))?;

    let (lease, token) = app.leases.issue(lease).await?;
    let proxy_url = app.proxy_url(&token);
    let sandbox = Sandbox { proxy_url: &proxy_url, certs: &certs, no_proxy: &no_proxy };
    let subjects = lease.subjects(&policy);
    let holdings = join_all(subjects.iter().map(|subject| holding(app, &policy, &lease, subject))).await;
    let mut holdings: HashMap<_, _> = subjects.iter().map(|subject| &subject.id).zip(holdings).collect();
    let env = lease.with_reach(&policy, |reach| {
        sandbox.variables(&reach, |subject| holdings.remove(&subject.id).unwrap_or_default())
    });
    Ok(Issued {
        id: lease.id.clone(),
        token,
        expires_at: lease.expires_at(),
        env: env.map_err(invalid)?,
        proxy_url,
        ca_pem: app.authority.load().pem().into(),
        ssh_keys: lease.ssh_keys(&policy).iter().map(|subject| subject.id.to_string()).collect(),
    })
}

fn check_only(reach: &Reach) -> Result<(), ApiError> {
    let is_granted = |id: &str| reach.subject(id).is_some_and(|subject| reach.is_granted(subject));
    let mut seen = HashSet::new();
    for (place, id) in reach.only.into_iter().flatten().enumerate() {
        let fault = match (is_granted(id), seen.insert(id)) {
            (false, _) => "is no connection or secret of this agent",
            (_, false) => "is in this list twice",
            _ => continue,
        };
        return Err(ApiError::invalid(format!("only[{place}]: {} {fault}.", excerpt(id, 128))));
    }
    Ok(())
}

/// The parent's vars with the `wanted` ones over them. They are kept by connector, so that they bind whichever login
/// the agent has later.
fn narrow(reach: &Reach, mut vars: VarsOf, wanted: VarsOf) -> Result<VarsOf, ApiError> {
    for (name, Vars(wanted)) in wanted {
        let connector =
            reach.connector_named(&name).map_err(|why| ApiError::invalid_because(format!("vars: {why}")))?;
        let Vars(own) = vars.entry(connector).or_default();
        for (var, values) in wanted {
            if values.len() > MOST_VALUES || !values.iter().all(VarValue::is_literal) {
                return Err(ApiError::invalid(format!(
                    "vars: a lease's var has up to {MOST_VALUES} values, and no wildcard."
                )));
            }
            if own.get(&var).is_some_and(|parents| values.iter().any(|value| !parents.contains(value))) {
                return Err(ApiError::forbidden(ONLY_NARROWER));
            }
            own.insert(var, values);
        }
    }
    Ok(vars)
}

fn check_child(app: &App, parent: &Lease, only: Option<&[String]>) -> Result<(), ApiError> {
    let is_wider =
        only.zip(parent.terms.only.as_ref()).is_some_and(|(only, parents)| only.iter().any(|id| !parents.contains(id)));
    if is_wider || parent.is_listeners() {
        return Err(ApiError::forbidden(ONLY_NARROWER));
    }
    // Those that have ended still cost something until they are swept away.
    let children = app.leases.children(parent.root());
    if children.iter().filter(|child| child.is_live(clock::now())).count() >= MOST_CHILDREN
        || children.len() >= 10 * MOST_CHILDREN
    {
        return Err(ApiError::too_many(format!("A lease can have {MOST_CHILDREN} children.")));
    }
    Ok(())
}

/// The value is handed over where the owner wrote so and every gate has been released for the conversation.
async fn holding(app: &App, policy: &Policy, lease: &Lease, subject: &Subject) -> Holding {
    let (terms, given) = (&lease.terms, lease.given());
    let is_handed_over = subject.delivery.hands_over()
        && app.suspensions.check(policy, &terms.agent, Some(&subject.id)).is_ok()
        && policy.gates(subject).iter().all(|gate| app.approvals.ledger.releases.covering(terms, gate).is_some());
    // A slow source holds up a lease only where the variables depend on what it gives.
    let known = app.vault.last_known(subject, given);
    let lacks_names =
        known.is_none() && subject.has_default_env && subject.source.as_ref().is_some_and(Sources::may_give_bundle);
    let secret = if is_handed_over || lacks_names { app.vault.value_of(subject, given).await.ok() } else { known };
    Holding { secret, is_handed_over }
}

pub async fn revoke(State(app): State<Arc<App>>, Id(id): Id) -> Answer {
    app.leases
        .revoke(&[app
            .leases
            .get(&id)
            .ok_or_else(|| ApiError::not_found("There is no such lease, or it has ended."))?])
        .await?;
    Ok(ok())
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Labelled {
    /// `NAME=VALUE`.
    label: Option<String>,
}

impl Labelled {
    fn leases(&self, app: &App) -> Result<Vec<Arc<Lease>>, ApiError> {
        let label = self
            .label
            .as_ref()
            .map(|label| label.split_once('=').ok_or_else(|| ApiError::malformed("label: expected NAME=VALUE.")));
        let label = label.transpose()?;
        Ok(app.leases.list(|lease| {
            label.is_none_or(|(name, value)| lease.terms.labels.get(name).is_some_and(|own| own == value))
        }))
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Listed {
    id: String,
    expires_at: i64,
    #[serde(flatten)]
    terms: Terms,
}

impl Listed {
    fn of(lease: &Arc<Lease>) -> Self {
        Self { id: lease.id.clone(), expires_at: lease.expires_at(), terms: lease.terms.clone() }
    }
}

pub async fn list(
    State(app): State<Arc<App>>,
    Params(filter): Params<Labelled>,
) -> Answer<BTreeMap<&'static str, Vec<Listed>>> {
    Ok(Json([("leases", filter.leases(&app)?.iter().map(Listed::of).collect())].into()))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Renewal {
    ttl: Option<Span>,
}

pub async fn renew(State(app): State<Arc<App>>, Id(id): Id, Sent(Renewal { ttl }): Sent<Renewal>) -> Answer<Listed> {
    let renewed = app.leases.renew(&id, clock::now() + ttl.unwrap_or(DEFAULT_TTL).millis()).await?;
    renewed
        .map(|lease| Json(Listed::of(&lease)))
        .ok_or_else(|| ApiError::not_found("There is no such lease, or it has ended."))
}

#[derive(Serialize, JsonSchema)]
pub struct Revoked {
    ok: bool,
    revoked: usize,
}

pub async fn revoke_labelled(State(app): State<Arc<App>>, Params(filter): Params<Labelled>) -> Answer<Revoked> {
    filter.label.as_ref().ok_or_else(|| ApiError::malformed("Say which leases to revoke, with ?label=NAME=VALUE."))?;
    let leases = filter.leases(&app)?;
    app.leases.revoke(&leases).await?;
    Ok(Json(Revoked { ok: true, revoked: leases.len() }))
}
