//! Leases: an agent's expiring tokens for the proxy.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use anyhow::Result;
use dashmap::DashMap;
use hex::FromHex;
use serde::{Deserialize, Serialize};

use crate::clock;
use crate::crypto::{Digest, new_id, new_token, sha256};
use crate::quota::Quota;
use crate::store::Store;

#[derive(Debug)]
pub struct Lease {
    pub id: String,
    pub terms: Terms,
    /// Revoking sets it to zero, which reaches every connection that holds the lease.
    expires_at: AtomicI64,
    pub connections: Quota,
    pub requests: Quota,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Terms {
    pub agent: String,
    pub conversation_id: String,
    /// The subjects that it is narrowed to.
    pub only: Option<Vec<String>>,
    pub labels: BTreeMap<String, String>,
}

impl Lease {
    pub fn new(id: String, terms: Terms, expires_at: i64) -> Arc<Self> {
        Arc::new(Self {
            id,
            terms,
            expires_at: expires_at.into(),
            connections: Quota::default(),
            requests: Quota::default(),
        })
    }

    pub fn expires_at(&self) -> i64 {
        self.expires_at.load(Relaxed)
    }

    pub fn is_live(&self, now: i64) -> bool {
        now < self.expires_at()
    }
}

/// The live leases, in memory and in the store. Only a token's hash is kept.
pub struct Leases {
    store: Arc<Store>,
    by_token: DashMap<Digest, Arc<Lease>>,
}

impl Leases {
    pub async fn load(store: Arc<Store>) -> Result<Self> {
        let query = sqlx::query_as("SELECT id, token_hash, terms, expires_at FROM leases WHERE expires_at > $1");
        let rows: Vec<(String, String, String, i64)> = query.bind(clock::now()).fetch_all(&store.db).await?;
        let by_token = rows.into_iter().map(|(id, hash, terms, expires_at)| {
            Ok((Digest::from_hex(hash)?, Lease::new(id, serde_json::from_str(&terms)?, expires_at)))
        });
        Ok(Self { by_token: by_token.collect::<Result<_>>()?, store })
    }

    pub fn find(&self, token: &[u8], now: i64) -> Option<Arc<Lease>> {
        self.by_token.get(&sha256(token)).filter(|lease| lease.is_live(now)).map(|lease| lease.clone())
    }

    /// The lease and its token, which cannot be had again.
    pub async fn issue(&self, mut terms: Terms, expires_at: i64) -> Result<(Arc<Lease>, String)> {
        let (id, token) = (new_id("lease"), new_token("kwl"));
        if terms.conversation_id.is_empty() {
            terms.conversation_id.clone_from(&id);
        }
        sqlx::query("INSERT INTO leases (id, token_hash, terms, expires_at) VALUES ($1, $2, $3, $4)")
            .bind(&id)
            .bind(hex::encode(sha256(&token)))
            .bind(serde_json::to_string(&terms)?)
            .bind(expires_at)
            .execute(&self.store.db)
            .await?;
        let lease = Lease::new(id, terms, expires_at);
        self.by_token.insert(sha256(&token), lease.clone());
        Ok((lease, token))
    }

    /// Whether there was such a lease.
    pub async fn revoke(&self, id: &str) -> Result<bool> {
        let query = sqlx::query_scalar("DELETE FROM leases WHERE id = $1 RETURNING token_hash").bind(id);
        let hashes: Vec<String> = query.fetch_all(&self.store.db).await?;
        let Some(hash) = hashes.first() else { return Ok(false) };
        if let Some((_, lease)) = self.by_token.remove(&Digest::from_hex(hash)?) {
            lease.expires_at.store(0, Relaxed);
        }
        Ok(true)
    }

    pub async fn forget_expired(&self) -> Result<()> {
        let now = clock::now();
        self.by_token.retain(|_, lease| lease.is_live(now));
        sqlx::query("DELETE FROM leases WHERE expires_at <= $1").bind(now).execute(&self.store.db).await?;
        Ok(())
    }
}
