//! The approval callback: signed as Standard Webhooks specifies, and delivered at least once.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::hmac;
use base64::prelude::*;
use bytes::Bytes;
use foldhash::HashSet;
use http::header::CONTENT_TYPE;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use serde_json::{Value, json};
use sqlx::AnyConnection;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Answerer, Approvals, Reply};
use crate::clock;
use crate::credential::Vault;
use crate::crypto::new_id;
use crate::net::Dialer;
use crate::settings::Webhook;
use crate::store::Store;

pub const REQUESTED: &str = "approval.requested";
pub const RESOLVED: &str = "approval.resolved";

const PATIENCE: Duration = Duration::from_secs(15);
const AT_ONCE: usize = 16;
const LONGEST_PAUSE: i64 = 300_000;
/// About a day, at the longest pause.
const MOST_ATTEMPTS: i64 = 300;
const LONGEST_ANSWER: usize = 64 << 10;

pub(super) async fn enqueue(
    store: &Store,
    transaction: &mut AnyConnection,
    kind: &str,
    question: &Value,
) -> Result<()> {
    let timestamp = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let (id, payload) = (new_id("msg"), json!({ "type": kind, "timestamp": timestamp, "data": question }).to_string());
    let query = sqlx::query("INSERT INTO deliveries (id, sealed, attempts, due_at) VALUES ($1, $2, 0, $3)");
    query.bind(&id).bind(store.seal(&id, payload.as_bytes())?).bind(clock::now()).execute(transaction).await?;
    Ok(())
}

/// Keeps other nodes from a delivery for as long as an attempt can take.
async fn claim(store: &Store, id: &str) -> bool {
    let (query, now) = (sqlx::query("UPDATE deliveries SET due_at = $3 WHERE id = $1 AND due_at <= $2"), clock::now());
    let query = query.bind(id).bind(now).bind(now + 2 * PATIENCE.as_millis() as i64);
    store.in_time(query.execute(&store.db)).await.is_ok_and(|claimed| claimed.rows_affected() == 1)
}

#[derive(Clone)]
pub struct Courier {
    pub webhook: Webhook,
    pub approvals: Arc<Approvals>,
    pub vault: Arc<Vault>,
    pub dialer: Arc<Dialer>,
}

impl Courier {
    /// Never ends.
    pub async fn run(self) {
        let ledger = &self.approvals.ledger;
        let Some(outbox) = &ledger.outbox else { return };
        let (mut running, mut in_flight) = (JoinSet::new(), HashSet::default());
        loop {
            let query = sqlx::query_as(
                "SELECT id, sealed, attempts FROM deliveries WHERE due_at <= $1 ORDER BY due_at LIMIT $2",
            );
            let query = query.bind(clock::now()).bind(AT_ONCE as i64);
            let due: Vec<(String, String, i64)> =
                ledger.store.in_time(query.fetch_all(&ledger.store.db)).await.unwrap_or_default();
            for (id, sealed, attempts) in due {
                if in_flight.len() < AT_ONCE && in_flight.insert(id.clone()) {
                    running.spawn(self.clone().attempt(id, sealed, attempts));
                }
            }
            tokio::select! {
                Some(Ok(id)) = running.join_next() => drop(in_flight.remove(&id)),
                () = outbox.notified() => {}
                () = sleep(Duration::from_millis(500)) => {}
            }
        }
    }

    async fn attempt(self, id: String, sealed: String, attempts: i64) -> String {
        let store = &self.approvals.ledger.store;
        if store.is_shared() && !claim(store, &id).await {
            return id;
        }
        let delivered = async { self.deliver(&id, &store.unseal(&id, &sealed)?).await }.await;
        let query = match delivered
            .inspect_err(|error| tracing::warn!("the webhook's attempt {} at {id} failed: {error:#}", attempts + 1))
        {
            Err(_) if attempts < MOST_ATTEMPTS => {
                let due_at = clock::now() + (1000 << attempts.min(10)).min(LONGEST_PAUSE);
                sqlx::query("UPDATE deliveries SET attempts = attempts + 1, due_at = $2 WHERE id = $1")
                    .bind(&id)
                    .bind(due_at)
            }
            _ => sqlx::query("DELETE FROM deliveries WHERE id = $1").bind(&id),
        };
        if let Err(error) = store.in_time(query.execute(&store.db)).await {
            tracing::error!("cannot note the delivery of {id}: {error}");
            sleep(PATIENCE).await;
        }
        id
    }

    async fn deliver(&self, id: &str, payload: &[u8]) -> Result<()> {
        let (status, answer) = timeout(PATIENCE, self.post(id, payload)).await.context("no answer in time")??;
        ensure!(status.is_success(), "it answered {status}");

        self.approvals.ledger.store.catch_up().await?;
        // Only a 200 with a well-formed answer to an open question decides anything.
        let event: Value = serde_json::from_slice(payload)?;
        let asked =
            event.pointer("/data/id").and_then(Value::as_str).filter(|_| event.get("type") == Some(&REQUESTED.into()));
        let reply = serde_json::from_slice::<Reply>(&answer)
            .ok()
            .filter(|_| status == StatusCode::OK && answer.trim_ascii_start().starts_with(b"{"));
        if let Some((question, reply)) = asked.and_then(|id| self.approvals.ledger.get(id)).zip(reply) {
            let who = Answerer { person: reply.by.clone(), for_owners: true, otherwise: "webhook" };
            if let Err(error) = self.approvals.answer(&question, &who, reply).await {
                tracing::warn!("the webhook's answer to {} decides nothing: {error}", question.asked.id);
            }
        }
        Ok(())
    }

    async fn post(&self, id: &str, payload: &[u8]) -> Result<(StatusCode, Bytes)> {
        let Webhook { url, secret: name } = &self.webhook;
        let secret = self.vault.get(name).with_context(|| format!("its secret {name} is not set"))?;
        let key = secret
            .for_sending(None)
            .context("its secret is a bundle")?
            .strip_prefix("whsec_")
            .and_then(|key| BASE64_STANDARD.decode(key).ok())
            .filter(|key| key.len() >= 16);
        let key = hmac::Key::new(
            hmac::HMAC_SHA256,
            &key.with_context(|| format!("its secret {name} is not whsec_ and 16 or more bytes in base64"))?,
        );
        let seconds = clock::now() / 1000;
        let signature = hmac::sign(&key, &[format!("{id}.{seconds}.").as_bytes(), payload].concat());
        let request = Request::post(url.path.clone())
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", seconds)
            .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)));
        let response = self.dialer.call(&url.origin, request.body(Full::new(Bytes::copy_from_slice(payload)))?).await?;
        let status = response.status();
        Ok((
            status,
            Limited::new(response.into_body(), LONGEST_ANSWER)
                .collect()
                .await
                .map(|body| body.to_bytes())
                .unwrap_or_default(),
        ))
    }
}
