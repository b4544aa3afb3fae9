//! Refresh tokens that have been rotated. Each is stored under the digest of the first in its line, which the secret
//! goes on holding. So it makes no difference where that secret comes from, or how often it is set again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use dashmap::DashMap;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, OwnedMutexGuard};
use zeroize::Zeroizing;

use super::outside::PATIENCE;
use crate::clock;
use crate::crypto::{Digest, sha256};
use crate::store::Store;

/// In milliseconds. After it, the node that claimed a line is taken to have died.
const CLAIM: i64 = PATIENCE.as_millis() as i64 + 5000;
/// A node that lost the database with a new token in hand saves that within seconds of its return.
const LATE_SAVE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(50);

pub struct Grants {
    store: Arc<Store>,
    /// For each line: this node's right to spend its token, and what the store has yet to take.
    turns: DashMap<String, Arc<Mutex<Option<Outcome>>>>,
}

/// What became of a claim.
struct Outcome {
    grant: Grant,
    basis: Basis,
}

/// The line as a claim left it in the store.
struct Basis {
    refresh_token: String,
    claimed_until: i64,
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
    unsaved: OwnedMutexGuard<Option<Outcome>>,
    basis: Basis,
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
        let began = Instant::now();
        loop {
            let claimed = self.try_claim(&line, secret, first, began.elapsed() > LATE_SAVE);
            if let Some((mut grant, claimed_until)) = self.store.in_time(claimed).await? {
                let basis = Basis { refresh_token: grant.refresh_token.clone(), claimed_until };
                grant.access.take_if(|_| !self.store.is_shared());
                return Ok(Claim { grants: self, line, unsaved, basis, grant });
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// With `takes_over`, also a claim whose time is up.
    async fn try_claim(&self, line: &str, secret: &str, first: &str, takes_over: bool) -> Result<Option<(Grant, i64)>> {
        let (mut writing, now) = (self.store.write().await?, clock::now());
        let query = sqlx::query_scalar(
            "INSERT INTO grants (line, secret, sealed, claimed_until) VALUES ($1, $2, $3, $4) ON CONFLICT (line) \
             DO UPDATE SET secret = $2, claimed_until = $4 WHERE grants.claimed_until <= $5 RETURNING sealed",
        );
        let unspent = self.seal(line, &Grant { refresh_token: first.into(), access: None })?;
        // A lone node that has restarted need not wait for itself.
        let until = if self.store.is_shared() { now + CLAIM } else { 0 };
        let query = query.bind(line).bind(secret).bind(unspent).bind(until).bind(if takes_over { now } else { 0 });
        let claimed: Vec<String> = query.fetch_all(writing.db()).await?;
        let _hold = writing.commit().await?;
        claimed.first().map(|sealed| Ok((self.unseal(line, sealed)?, until))).transpose()
    }

    async fn save(&self, line: &str, unsaved: &mut Option<Outcome>) -> Result<()> {
        let Some(outcome) = unsaved else { return Ok(()) };
        self.store.in_time(self.write(line, outcome)).await.map(|()| *unsaved = None)
    }

    /// This also ends the claim. A late one undoes nothing that another node has done since.
    async fn write(&self, line: &str, Outcome { grant, basis }: &Outcome) -> Result<()> {
        let mut writing = self.store.write().await?;
        let query = sqlx::query_as("SELECT sealed, claimed_until FROM grants WHERE line = $1").bind(line);
        if let Some::<(String, i64)>((stored, until)) = query.fetch_optional(writing.db()).await? {
            let still_claims = until == basis.claimed_until;
            let is_newest = self.unseal(line, &stored)?.refresh_token == basis.refresh_token
                || (still_claims && grant.refresh_token != basis.refresh_token);
            let query = sqlx::query("UPDATE grants SET sealed = $2, claimed_until = $3 WHERE line = $1").bind(line);
            let query = query.bind(if is_newest { self.seal(line, grant)? } else { stored });
            query.bind(if still_claims { 0 } else { until }).execute(writing.db()).await?;
        }
        writing.commit().await.map(drop)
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
        let turns = Vec::from_iter(self.turns.iter().map(|entry| (entry.key().clone(), entry.clone())));
        let saves =
            turns.iter().map(async |(line, turn)| match if waits { Ok(turn.lock().await) } else { turn.try_lock() } {
                Ok(mut unsaved) => self.save(line, &mut unsaved).await,
                Err(_) => Ok(()),
            });
        join_all(saves).await.into_iter().collect()
    }
}

impl Claim<'_> {
    /// A digest of the line's token, if another node could yet store a later one.
    pub fn doubtful_token(&self) -> Option<Digest> {
        self.grants.store.is_shared().then(|| sha256(&self.basis.refresh_token))
    }

    /// Stores the grant as it now is.
    pub async fn release(mut self) -> Result<()> {
        *self.unsaved = Some(Outcome { grant: self.grant, basis: self.basis });
        self.grants.save(&self.line, &mut self.unsaved).await
    }
}
