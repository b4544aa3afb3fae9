//! The live leases, in memory and in the store.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use dashmap::DashMap;
use hex::FromHex;

use super::{Lease, Terms};
use crate::clock;
use crate::crypto::{Digest, new_token, sha256};
use crate::store::{Store, Topic};

/// Only a token's hash is kept.
pub struct Leases {
    store: Arc<Store>,
    by_token: DashMap<Digest, Arc<Lease>>,
    by_id: DashMap<String, Arc<Lease>>,
}

type Row = (String, String, String, i64);

struct Stored {
    id: String,
    token_hash: Digest,
    terms: Terms,
    expires_at: i64,
}

impl Stored {
    fn of((id, hash, terms, expires_at): Row) -> Result<Self> {
        Ok(Self { id, token_hash: Digest::from_hex(hash)?, terms: serde_json::from_str(&terms)?, expires_at })
    }
}

impl Leases {
    pub async fn load(store: Arc<Store>) -> Result<Self> {
        let query = sqlx::query_as("SELECT id, token_hash, terms, expires_at FROM leases WHERE expires_at > $1");
        let rows = query.bind(clock::now()).fetch_all(&store.db).await?;
        let mut waiting = rows.into_iter().map(Stored::of).collect::<Result<Vec<_>>>()?;
        let leases = Self { store, by_token: DashMap::new(), by_id: DashMap::new() };
        // Generation by generation. Those whose parent has ended are left over.
        loop {
            let count = waiting.len();
            waiting = waiting.into_iter().filter_map(|stored| leases.admit(stored)).collect();
            if waiting.len() == count {
                return Ok(leases);
            }
        }
    }

    pub async fn reload(&self, id: &str) -> Result<()> {
        let query = sqlx::query_as("SELECT id, token_hash, terms, expires_at FROM leases WHERE id = $1").bind(id);
        match (self.get_even_ended(id), query.fetch_optional(&self.store.db).await?.map(Stored::of).transpose()?) {
            (Some(known), Some(stored)) => drop(known.extend(stored.expires_at)),
            (Some(known), None) => known.end(),
            (None, Some(stored)) => drop(self.admit(stored)),
            (None, None) => {}
        }
        Ok(())
    }

    /// Gives it back if its parent is not here.
    fn admit(&self, stored: Stored) -> Option<Stored> {
        let parent = stored.terms.parent_id.as_ref().and_then(|id| self.get_even_ended(id));
        if parent.is_some() != stored.terms.parent_id.is_some() {
            return Some(stored);
        }
        self.add(stored.token_hash, Lease::new(stored.id, stored.terms, stored.expires_at, parent).into());
        None
    }

    fn add(&self, token_hash: Digest, lease: Arc<Lease>) {
        self.by_token.insert(token_hash, lease.clone());
        self.by_id.insert(lease.id.clone(), lease);
    }

    pub fn find(&self, token: &[u8], now: i64) -> Option<Arc<Lease>> {
        self.by_token.get(&sha256(token)).filter(|lease| lease.is_live(now)).map(|lease| lease.clone())
    }

    /// The lease and its token, which cannot be had again.
    pub async fn issue(&self, lease: Lease) -> Result<(Arc<Lease>, String)> {
        let (lease, token) = (Arc::new(lease), new_token("kwl"));
        let mut _hold = None;
        if lease.run.is_none() {
            let mut writing = self.store.write().await?;
            sqlx::query(
                "INSERT INTO leases (id, token_hash, terms, expires_at, parent_id) VALUES ($1, $2, $3, $4, $5)",
            )
            .bind(&lease.id)
            .bind(hex::encode(sha256(&token)))
            .bind(serde_json::to_string(&lease.terms)?)
            .bind(lease.expires_at.load(Relaxed))
            .bind(lease.terms.parent_id.clone())
            .execute(writing.db())
            .await?;
            writing.tell(Topic::Lease, &lease.id).await?;
            _hold = Some(writing.commit().await?);
        }
        self.add(sha256(&token), lease.clone());
        Ok((lease, token))
    }

    pub fn get(&self, id: &str) -> Option<Arc<Lease>> {
        self.get_even_ended(id).filter(|lease| lease.is_live(clock::now()))
    }

    /// Until it is forgotten.
    pub fn get_even_ended(&self, id: &str) -> Option<Arc<Lease>> {
        self.by_id.get(id).map(|lease| lease.clone())
    }

    pub fn count(&self) -> usize {
        let now = clock::now();
        self.by_id.iter().filter(|lease| lease.is_live(now)).count()
    }

    /// The first to expire comes first.
    pub fn list(&self, wanted: impl Fn(&Lease) -> bool) -> Vec<Arc<Lease>> {
        let now = clock::now();
        let mut leases: Vec<_> =
            self.by_id.iter().filter(|lease| lease.is_live(now) && wanted(lease)).map(|lease| lease.clone()).collect();
        leases.sort_by_cached_key(|lease| lease.expires_at());
        leases
    }

    /// Also those that have ended and are not yet forgotten.
    pub fn children(&self, root: &Lease) -> Vec<Arc<Lease>> {
        self.by_id
            .iter()
            .filter(|lease| lease.parent.is_some() && lease.root().id == root.id)
            .map(|lease| lease.clone())
            .collect()
    }

    /// `None` if it has ended, which nothing undoes.
    pub async fn renew(&self, id: &str, expires_at: i64) -> Result<Option<Arc<Lease>>> {
        let Some(lease) = self.get(id) else { return Ok(None) };
        if lease.run.is_some() {
            return Ok(lease.extend(expires_at).then_some(lease));
        }
        let (query, mut writing) =
            (sqlx::query("UPDATE leases SET expires_at = $2 WHERE id = $1"), self.store.write().await?);
        let is_stored = query.bind(id).bind(expires_at).execute(writing.db()).await?.rows_affected() > 0;
        writing.tell(Topic::Lease, id).await?;
        let _hold = writing.commit().await?;
        Ok((is_stored && lease.extend(expires_at)).then_some(lease))
    }

    pub async fn revoke(&self, leases: &[Arc<Lease>]) -> Result<()> {
        let mut writing = self.store.write().await?;
        for lease in leases {
            sqlx::query("DELETE FROM leases WHERE id = $1").bind(&lease.id).execute(writing.db()).await?;
            writing.tell(Topic::Lease, &lease.id).await?;
        }
        writing.commit().await.map(|_hold| leases.iter().for_each(|lease| lease.end()))
    }

    pub async fn forget_expired(&self) -> Result<()> {
        let now = clock::now();
        self.by_token.retain(|_, lease| lease.is_live(now));
        self.by_id.retain(|_, lease| lease.is_live(now));
        sqlx::query("DELETE FROM leases WHERE expires_at <= $1").bind(now).execute(&self.store.db).await?;
        // A child ends with its parent, however long its own term is.
        let orphans = "DELETE FROM leases WHERE parent_id IS NOT NULL \
            AND NOT EXISTS (SELECT 1 FROM leases AS parents WHERE parents.id = leases.parent_id)";
        while sqlx::query(orphans).execute(&self.store.db).await?.rows_affected() > 0 {}
        Ok(())
    }
}
