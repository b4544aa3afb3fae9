//! Leases: an agent's expiring tokens for the proxy.

mod run;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use anyhow::Result;
use arc_swap::ArcSwapOption;
use dashmap::DashMap;
use hex::FromHex;
use http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use run::{Refused, Run};

use crate::clock;
use crate::credential::Given;
use crate::crypto::{Digest, new_id, new_token, sha256};
use crate::policy::{Additions, Delivery, Overlay, Policy, Reach, Subject, VarsOf};
use crate::quota::Quota;
use crate::refusal::{Code, Refusal};
use crate::store::{Store, Topic};

const LISTENER: &str = "listener:";

pub struct Lease {
    pub id: String,
    pub terms: Terms,
    /// Zero once it has been ended.
    expires_at: AtomicI64,
    /// It ends with its parent, and counts against its parent's limits.
    parent: Option<Arc<Lease>>,
    /// The command that it, or an ancestor, was made for. Such a lease is held in memory only.
    pub run: Option<Arc<Run>>,
    overlay: ArcSwapOption<Overlay>,
    pub connections: Quota,
    pub requests: Quota,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Terms {
    pub agent: String,
    pub conversation_id: String,
    /// The subjects that it is narrowed to.
    pub only: Option<Vec<String>>,
    /// By connector: vars under which a request must be allowed too.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub vars: VarsOf,
    pub labels: BTreeMap<String, String>,
    /// Nobody watches, so what would be asked is refused.
    pub unattended: bool,
    pub parent_id: Option<String>,
}

impl Lease {
    fn new(id: String, terms: Terms, expires_at: i64, parent: Option<Arc<Self>>) -> Self {
        let inherited = |parent: &Arc<Self>| (parent.connections.clone(), parent.requests.clone(), parent.run.clone());
        let (connections, requests, run) = parent.as_ref().map(inherited).unwrap_or_default();
        Self { id, terms, expires_at: expires_at.into(), parent, run, overlay: None.into(), connections, requests }
    }

    /// One that is in force only once [`Leases::issue`] has it.
    pub fn draft(mut terms: Terms, expires_at: i64, parent: Option<Arc<Self>>, run: Option<Run>) -> Self {
        let id = new_id("lease");
        terms.parent_id = parent.as_ref().map(|parent| parent.id.clone());
        if terms.conversation_id.is_empty() {
            terms.conversation_id.clone_from(&id);
        }
        let lease = Self::new(id, terms, expires_at, parent);
        Self { run: run.map(Arc::new).or(lease.run), ..lease }
    }

    pub fn set_vars(&mut self, vars: VarsOf) {
        (self.terms.vars, self.overlay) = (vars, None.into());
    }

    /// Calls `look` with what this lease can reach under `policy`, or says why it reaches nothing.
    pub fn with_reach<T>(&self, policy: &Policy, look: impl FnOnce(Reach) -> T) -> Result<T, String> {
        let Terms { agent, only, vars, .. } = &self.terms;
        let mut reach = policy.reach(agent).ok_or_else(|| format!("the agent {agent} no longer exists"))?;
        reach.only = only.as_deref();
        if self.run.is_none() && vars.is_empty() {
            return Ok(look(reach));
        }
        let overlay = match self.overlay.load_full().filter(|overlay| overlay.version == policy.version) {
            Some(overlay) => overlay,
            None => {
                let none = Additions::default();
                let overlay = Arc::new(reach.overlay(self.run.as_ref().map_or(&none, |run| &run.additions), vars)?);
                self.overlay.store(Some(overlay.clone()));
                overlay
            }
        };
        Ok(look(reach.under(&overlay)))
    }

    pub fn given(&self) -> Option<&Given> {
        self.run.as_ref().map(|run| &run.given)
    }

    /// The subjects that it may use.
    pub fn subjects(&self, policy: &Policy) -> Vec<Arc<Subject>> {
        self.with_reach(policy, |reach| reach.subjects().into_iter().cloned().collect()).unwrap_or_default()
    }

    pub fn ssh_keys(&self, policy: &Policy) -> Vec<Arc<Subject>> {
        self.subjects(policy).into_iter().filter(|subject| subject.delivery == Delivery::SshAgent).collect()
    }

    /// The lease that an issuer made, and that this one descends from.
    pub fn root(&self) -> &Self {
        self.parent.as_deref().map_or(self, Self::root)
    }

    /// What a `[[proxy.listeners]]` port stands for.
    pub fn for_listener(address: SocketAddr, mut terms: Terms) -> Arc<Self> {
        terms.conversation_id = format!("{LISTENER}{address}");
        Self::new(terms.conversation_id.clone(), terms, i64::MAX, None).into()
    }

    /// In place of a lease that a stored question names and the store lacks. It has ended, unless it is a listener's or
    /// `may_be_elsewhere`, in another node's memory.
    pub fn absent(id: &str, terms: &Terms, may_be_elsewhere: bool) -> Arc<Self> {
        let is_live = may_be_elsewhere || id.starts_with(LISTENER);
        Self::new(id.into(), terms.clone(), if is_live { i64::MAX } else { 0 }, None).into()
    }

    /// A 407 from inside a tunnel would look like the origin's, so this one is a 403.
    pub fn check_live(&self, now: i64) -> Result<(), Refusal> {
        if self.is_live(now) {
            return Ok(());
        }
        Err(Refusal::new(Code::ProxyAuthRequired, "This lease has ended. Do not retry without a new one.")
            .with_status(StatusCode::FORBIDDEN))
    }

    pub fn check_attended(&self) -> Result<(), Refusal> {
        let message = "This request needs a person's approval, but its lease is unattended. Do not retry.";
        if self.terms.unattended { Err(Refusal::new(Code::NobodyToAsk, message)) } else { Ok(()) }
    }

    /// Whether it reaches more or less than its agent does.
    pub fn has_terms(&self) -> bool {
        self.terms.only.is_some()
            || !self.terms.vars.is_empty()
            || self.run.as_ref().is_some_and(|run| !run.additions.is_empty())
    }

    pub fn is_listeners(&self) -> bool {
        self.id.starts_with(LISTENER)
    }

    pub fn expires_at(&self) -> i64 {
        self.expires_at.load(Relaxed).min(self.parent.as_ref().map_or(i64::MAX, |parent| parent.expires_at()))
    }

    /// In memory, where it reaches every connection that holds the lease.
    pub fn end(&self) {
        self.expires_at.store(0, Relaxed);
    }

    /// `false` if it has been ended, which nothing undoes.
    fn extend(&self, expires_at: i64) -> bool {
        self.expires_at.fetch_update(Relaxed, Relaxed, |old| (old != 0).then_some(expires_at)).is_ok()
    }

    pub fn is_live(&self, now: i64) -> bool {
        now < self.expires_at()
    }
}

/// The live leases, in memory and in the store. Only a token's hash is kept.
pub struct Leases {
    store: Arc<Store>,
    by_token: DashMap<Digest, Arc<Lease>>,
    by_id: DashMap<String, Arc<Lease>>,
}

impl Leases {
    pub async fn load(store: Arc<Store>) -> Result<Self> {
        let query = sqlx::query_as("SELECT id, token_hash, terms, expires_at FROM leases WHERE expires_at > $1");
        let rows: Vec<(String, String, String, i64)> = query.bind(clock::now()).fetch_all(&store.db).await?;
        let rows = rows.into_iter().map(|(id, hash, terms, expires_at)| {
            Ok((id, Digest::from_hex(hash)?, serde_json::from_str(&terms)?, expires_at))
        });
        let mut waiting: Vec<(String, Digest, Terms, i64)> = rows.collect::<Result<_>>()?;
        let leases = Self { store, by_token: DashMap::new(), by_id: DashMap::new() };
        // Generation by generation. Those whose parent has ended are left over.
        loop {
            let ready: Vec<_> = waiting
                .extract_if(.., |(_, _, terms, _)| {
                    terms.parent_id.as_ref().is_none_or(|id| leases.by_id.contains_key(id))
                })
                .collect();
            if ready.is_empty() {
                return Ok(leases);
            }
            for (id, hash, terms, expires_at) in ready {
                let parent = terms.parent_id.as_ref().and_then(|id| Some(leases.by_id.get(id)?.clone()));
                leases.add(hash, Lease::new(id, terms, expires_at, parent).into());
            }
        }
    }

    pub async fn reload(&self, id: &str) -> Result<()> {
        let query = sqlx::query_as("SELECT token_hash, terms, expires_at FROM leases WHERE id = $1").bind(id);
        let row: Option<(String, String, i64)> = query.fetch_optional(&self.store.db).await?;
        match (self.get_even_ended(id), row) {
            (Some(known), Some((.., expires_at))) => drop(known.extend(expires_at)),
            (Some(known), None) => known.end(),
            (None, Some((hash, terms, expires_at))) => {
                let terms: Terms = serde_json::from_str(&terms)?;
                let parent = terms.parent_id.as_ref().and_then(|id| self.get(id));
                if parent.is_some() == terms.parent_id.is_some() {
                    self.add(Digest::from_hex(hash)?, Lease::new(id.into(), terms, expires_at, parent).into());
                }
            }
            (None, None) => {}
        }
        Ok(())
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
            sqlx::query("INSERT INTO leases (id, token_hash, terms, expires_at) VALUES ($1, $2, $3, $4)")
                .bind(&lease.id)
                .bind(hex::encode(sha256(&token)))
                .bind(serde_json::to_string(&lease.terms)?)
                .bind(lease.expires_at.load(Relaxed))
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
        Ok(())
    }
}
