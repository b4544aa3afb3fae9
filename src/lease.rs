//! Leases: an agent's expiring tokens for the proxy.

mod all;
mod run;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use arc_swap::ArcSwapOption;
use http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use all::Leases;
pub use run::{Refused, Run};

use crate::credential::Given;
use crate::crypto::new_id;
use crate::policy::{Additions, Delivery, Overlay, Policy, Reach, Subject, VarsOf};
use crate::quota::Quota;
use crate::refusal::{Code, Refusal};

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
