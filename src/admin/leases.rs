//! `/leases`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::error::{ApiError, Id, Params, Sent};
use super::{Answer, ok};
use crate::app::App;
use crate::clock;
use crate::config::Span;
use crate::lease::{Lease, Terms};
use crate::sandbox::Sandbox;
use crate::text::excerpt;

const DEFAULT_TTL: Span = Span::seconds(24 * 3600);
/// They are copied into every audit record.
const MOST_LABEL_BYTES: usize = 2048;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewLease {
    agent: String,
    conversation_id: Option<String>,
    ttl: Option<Span>,
    only: Option<Vec<String>>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    no_proxy: Vec<String>,
    certs_dir: Option<PathBuf>,
    #[serde(default)]
    unattended: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Issued {
    id: String,
    token: String,
    expires_at: i64,
    proxy_url: String,
    env: BTreeMap<String, String>,
    ca_pem: String,
}

pub async fn issue(State(app): State<Arc<App>>, Sent(new): Sent<NewLease>) -> Answer<Issued> {
    let NewLease { agent, conversation_id, ttl, only, labels, no_proxy, certs_dir, unattended } = new;
    let policy = app.fresh_policy().await;
    if !policy.has_agent(&agent) {
        return Err(ApiError::invalid(format!("agent: no policy file has [agents.{}].", excerpt(&agent, 128))));
    }
    let usable = |id: &String| policy.subject(id).is_some_and(|subject| subject.is_granted_to(&agent));
    if let Some((place, id)) = only.iter().flatten().enumerate().find(|(_, id)| !usable(id)) {
        return Err(ApiError::invalid(format!(
            "only[{place}]: {} is no connection or secret of this agent.",
            excerpt(id, 128)
        )));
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

    let expires_at = clock::now() + ttl.unwrap_or(DEFAULT_TTL).millis();
    let (lease, token) =
        app.leases.issue(Terms { agent, conversation_id, only, labels, unattended }, expires_at).await?;
    let proxy_url = app.proxy_url(&token);
    let env = Sandbox { proxy_url: &proxy_url, certs: &certs, no_proxy: &no_proxy }.variables(&policy, &lease.terms);
    Ok(Json(Issued { id: lease.id.clone(), token, expires_at, proxy_url, env, ca_pem: app.authority.pem().into() }))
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

#[derive(Deserialize)]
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

#[derive(Serialize)]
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

#[derive(Deserialize)]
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

pub async fn revoke_labelled(State(app): State<Arc<App>>, Params(filter): Params<Labelled>) -> Answer {
    filter.label.as_ref().ok_or_else(|| ApiError::malformed("Say which leases to revoke, with ?label=NAME=VALUE."))?;
    let leases = filter.leases(&app)?;
    app.leases.revoke(&leases).await?;
    Ok(Json(json!({ "ok": true, "revoked": leases.len() })))
}
