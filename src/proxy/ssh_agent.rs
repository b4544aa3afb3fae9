//! `keyward.internal/ssh-agent`: one message of the SSH agent protocol in, and its answer out.

use std::sync::Arc;

use axum::body::{Body, to_bytes};

use super::exchange::Exchange;
use super::internal::HOST;
use crate::approval::{Parked, Shown};
use crate::credential::Secret;
use crate::credential::ssh::{self, Request, Signing};
use crate::crypto::Fingerprint;
use crate::lease::Lease;
use crate::policy::{Action, Subject};
use crate::refusal::{Code, Refusal};

pub const PATH: &str = "/ssh-agent";

type Key = (Arc<Subject>, Arc<Secret>);

pub async fn answer(exchange: &Exchange, lease: &Arc<Lease>, body: Body) -> Result<Vec<u8>, Refusal> {
    let message = to_bytes(body, ssh::LONGEST_MESSAGE).await;
    let request = message.ok().and_then(|message| Request::parse(&message));
    match request.ok_or_else(|| Refusal::bad_request("this SSH agent only lists keys, and signs up to 256 KiB"))? {
        Request::List => {
            exchange.notes.lock().operation = Some("list SSH keys".into());
            let keys = keys(exchange, lease).await?;
            let named = keys.iter().filter_map(|(subject, secret)| Some((secret.ssh_key().ok()?, &*subject.id)));
            ssh::listing(&Vec::from_iter(named)).ok_or_else(|| Refusal::bad_request("it has too many keys"))
        }
        Request::Sign(signing) => sign(exchange, lease, &signing).await,
    }
}

/// Those that the lease may use. Where none of them can be used, the first one's reason.
async fn keys(exchange: &Exchange, lease: &Lease) -> Result<Vec<Key>, Refusal> {
    let (app, policy) = (exchange.app(), exchange.app().policy.current().clone());
    let open = async |subject: Arc<Subject>| {
        app.suspensions.check(&policy, &lease.terms.agent, Some(&subject.id))?;
        let secret = app.vault.value_of(&subject, lease.given()).await.map_err(|fault| fault.refusal(&subject))?;
        secret.check_usable_as(&subject)?;
        secret.ssh_key().map_err(|fault| fault.refusal(&subject))?;
        Ok::<_, Refusal>((subject, secret))
    };
    let opened = futures_util::future::join_all(lease.ssh_keys(&policy).into_iter().map(open)).await;
    match opened.first() {
        Some(Err(refusal)) if opened.iter().all(Result::is_err) => Err(refusal.clone()),
        _ => Ok(opened.into_iter().flatten().collect()),
    }
}

/// Like any request, it is judged again after a yes.
async fn sign(exchange: &Exchange, lease: &Arc<Lease>, signing: &Signing) -> Result<Vec<u8>, Refusal> {
    let app = exchange.app();
    exchange.notes.lock().operation = Some(signing.purpose());
    loop {
        let is_asked_for = |(_, secret): &Key| secret.ssh_key().is_ok_and(|key| key.public == signing.public_key);
        let (subject, secret) = keys(exchange, lease).await?.into_iter().find(is_asked_for).ok_or_else(|| {
            Refusal::new(Code::NotGranted, "That SSH key is not granted to this agent and lease. Do not retry.")
        })?;
        let mut reasons = app.policy.current().gates(&subject);
        {
            let mut notes = exchange.notes.lock();
            reasons.retain(|reason| !notes.has_yes(app, &lease.terms, reason));
            notes.subject = Some(subject.id.clone());
            if reasons.is_empty() {
                lease.check_live(crate::clock::now())?;
                notes.secret_version = Some(secret.version);
                let signature = secret.ssh_key().ok().and_then(|key| key.sign(signing));
                return signature.ok_or_else(|| Refusal::bad_request("an RSA key signs with SHA-2 only"));
            }
            notes.decision = Action::Ask;
        }
        let shown = shown(lease, &subject, signing);
        let yes = app.approvals.ask(Parked { shown, lease: lease.clone(), reasons, body: None, spends: true }).await?;
        exchange.notes.lock().note_yes(yes);
    }
}

fn shown(lease: &Lease, subject: &Subject, signing: &Signing) -> Shown {
    // Each try at a login has a new session id in its data.
    let (mut identity, user) = (Fingerprint::default(), signing.user());
    identity.field(PATH).field(Shown::in_advance(&lease.terms)).field(&*subject.id);
    identity.field([u8::from(user.is_some())]).field(user.unwrap_or(&signing.data));
    Shown {
        identity: identity.finish(),
        subject: Some(subject.id.to_string()),
        method: "POST".into(),
        url: format!("http://{HOST}{PATH}"),
        headers: Vec::new(),
        summary: format!("Use the SSH key to {}. A signature is not bound to a host.", signing.purpose()),
        hosts: Vec::new(),
    }
}
