//! Refresh tokens that have been rotated. Each is stored under the digest of the first in its line, which the secret
//! goes on holding. So it makes no difference where that secret comes from, or how often it is set again.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use dashmap::DashMap;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, OwnedMutexGuard};
use zeroize::Zeroizing;

use super::outside::PATIENCE;
use crate::clock;
use crate::crypto::sha256;
use crate::store::Store;

/// In milliseconds. After it, the node that claimed a line is taken to have died.
const CLAIM: i64 = PATIENCE.as_millis() as i64 + 5000;
const POLL: Duration = Duration::from_millis(50);

pub struct Grants {
    store: Arc<Store>,
    /// For each line: this node's right to spend its token, and what the store has yet to take.
    turns: DashMap<String, Arc<Mutex<Option<Grant>>>>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Grant {
    pub refresh_token: String,
    /// What the latest refresh gave, so that other nodes need not repeat it.
    pub access: Option<Access>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Access {
    /// A digest of what was asked for.
    pub request: String,
    pub token: String,
    pub issued_at: i64,
    /// In milliseconds.
    pub life: i64,
}

/// The sole right, among all nodes, to spend a line's latest token.
pub struct Claim<'a> {
    grants: &'a Grants,
    line: String,
    unsaved: OwnedMutexGuard<Option<Grant>>,
    pub grant: Grant,
}

fn purpose(line: &str) -> String {
    format!("grant {line}")
}

impl Grants {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, turns: DashMap::new() }
    }

    pub async fn claim(&self, secret: &str, first: &str) -> Result<Claim<'_>> {
        let line = hex::encode(sha256(first));
        let turn = self.turns.entry(line.clone()).or_default().clone();
        let mut unsaved = turn.lock_owned().await;
        self.save(&line, &mut unsaved).await?;
        loop {
            if let Some(mut grant) = self.try_claim(&line, secret, first).await? {
                grant.access.take_if(|_| !self.store.is_shared());
                return Ok(Claim { grants: self, line, unsaved, grant });
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn try_claim(&self, line: &str, secret: &str, first: &str) -> Result<Option<Grant>> {
        let (mut writing, now) = (self.store.write().await?, clock::now());
        let query = sqlx::query_scalar(
            "INSERT INTO grants (line, secret, sealed, claimed_until) VALUES ($1, $2, $3, $4) ON CONFLICT (line) \
             DO UPDATE SET secret = $2, claimed_until = $4 WHERE grants.claimed_until < $5 RETURNING sealed",
        );
        let unspent = self.seal(line, &Grant { refresh_token: first.into(), access: None })?;
        // A lone node that has restarted need not wait for itself.
        let query = query
            .bind(line)
            .bind(secret)
            .bind(unspent)
            .bind(if self.store.is_shared() { now + CLAIM } else { 0 })
            .bind(now);
        let claimed: Vec<String> = query.fetch_all(writing.db()).await?;
        let _hold = writing.commit().await?;
        claimed.first().map(|sealed| self.unseal(line, sealed)).transpose()
    }

    /// This also ends the claim.
    async fn save(&self, line: &str, unsaved: &mut Option<Grant>) -> Result<()> {
        let Some(grant) = unsaved else { return Ok(()) };
        let mut writing = self.store.write().await?;
        let query = sqlx::query("UPDATE grants SET sealed = $2, claimed_until = 0 WHERE line = $1");
        query.bind(line).bind(self.seal(line, grant)?).execute(writing.db()).await?;
        writing.commit().await.map(|_hold| *unsaved = None)
    }

    fn seal(&self, line: &str, grant: &Grant) -> Result<String> {
        self.store.seal(&purpose(line), &Zeroizing::new(serde_json::to_vec(grant)?))
    }

    fn unseal(&self, line: &str, sealed: &str) -> Result<Grant> {
        Ok(serde_json::from_slice(&self.store.unseal(&purpose(line), sealed)?)?)
    }

    pub async fn latest(&self, first: &str) -> Result<String> {
        let line = hex::encode(sha256(first));
        let query = sqlx::query_scalar("SELECT sealed FROM grants WHERE line = $1").bind(&line);
        let sealed: Option<String> = query.fetch_optional(&self.store.db).await?;
        sealed.map_or(Ok(first.into()), |sealed| Ok(self.unseal(&line, &sealed)?.refresh_token))
    }

    /// Stores what the store has failed to take. With `waits`, also what the refreshes under way will give.
    pub async fn settle(&self, waits: bool) -> Result<()> {
        for (line, turn) in Vec::from_iter(self.turns.iter().map(|entry| (entry.key().clone(), entry.clone()))) {
            if let Some(mut unsaved) = if waits { Some(turn.lock().await) } else { turn.try_lock().ok() } {
                self.save(&line, &mut unsaved).await?;
            }
        }
        Ok(())
    }
}

impl Claim<'_> {
    /// Stores the grant as it now is.
    pub async fn release(mut self) -> Result<()> {
        *self.unsaved = Some(self.grant);
        self.grants.save(&self.line, &mut self.unsaved).await
    }
}
