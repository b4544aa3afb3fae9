//! The kill switch: scopes and subjects that are stopped, whatever policy says.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;

use crate::policy::Policy;
use crate::refusal::{Code, Refusal};
use crate::store::{Store, Topic};

pub struct Suspensions {
    store: Arc<Store>,
    /// A scope, or a subject's id.
    targets: ArcSwap<BTreeSet<String>>,
    writing: tokio::sync::Mutex<()>,
}

impl Suspensions {
    pub async fn load(store: Arc<Store>) -> Result<Self> {
        let suspensions = Self { store, targets: ArcSwap::default(), writing: Default::default() };
        suspensions.reload().await.map(|()| suspensions)
    }

    pub async fn reload(&self) -> Result<()> {
        let targets: Vec<String> =
            sqlx::query_scalar("SELECT target FROM suspensions").fetch_all(&self.store.db).await?;
        self.targets.store(Arc::new(targets.into_iter().collect()));
        Ok(())
    }

    pub fn list(&self) -> Arc<BTreeSet<String>> {
        self.targets.load_full()
    }

    /// It is in force before it is stored, so that it works even when the store does not.
    pub async fn set(&self, target: &str, suspended: bool) -> Result<()> {
        let _writing = self.writing.lock().await;
        let apply = || {
            let others = |targets: &Arc<BTreeSet<String>>| {
                targets.iter().filter(|own| *own != target).cloned().collect::<Vec<_>>()
            };
            self.targets.rcu(|targets| {
                BTreeSet::from_iter(others(targets).into_iter().chain(suspended.then(|| target.into())))
            });
        };
        let query = if suspended {
            apply();
            "INSERT INTO suspensions (target) VALUES ($1) ON CONFLICT DO NOTHING"
        } else {
            "DELETE FROM suspensions WHERE target = $1"
        };
        let mut writing = self.store.write().await?;
        sqlx::query(query).bind(target).execute(writing.db()).await?;
        writing.tell(Topic::Suspensions, "").await?;
        writing.commit().await.map(|_hold| apply())
    }

    /// Suspending a secret also stops the connections that use it.
    pub fn check(&self, policy: &Policy, agent: &str, subject: Option<&str>) -> Result<(), Refusal> {
        let targets = self.targets.load();
        if targets.is_empty() {
            return Ok(());
        }
        let levels = policy.scopes.agent(agent).into_iter().flat_map(|level| policy.scopes.chain(level));
        let secret = subject.and_then(|id| policy.subject(id)?.secret.as_deref());
        let names =
            levels.map(|level| level.scope.to_string()).chain(subject.into_iter().chain(secret).map(String::from));
        match names.into_iter().find(|target| targets.contains(target)) {
            Some(target) => Err(Refusal::new(Code::Denied, format!("An owner has suspended {target}. Do not retry."))),
            None => Ok(()),
        }
    }
}
