//! The kill switch: scopes and subjects that are stopped, whatever policy says.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;
use parking_lot::Mutex;

use crate::changes::Changes;
use crate::policy::Policy;
use crate::refusal::{Code, Refusal};
use crate::store::{Store, Topic};

pub struct Suspensions {
    store: Arc<Store>,
    /// A scope, or a subject's id.
    targets: ArcSwap<BTreeSet<String>>,
    /// Those that the store has yet to take, with who made each.
    unstored: Mutex<BTreeMap<String, String>>,
    turn: tokio::sync::Mutex<()>,
}

impl Suspensions {
    pub async fn load(store: Arc<Store>) -> Result<Self> {
        let suspensions =
            Self { store, targets: ArcSwap::default(), unstored: Mutex::default(), turn: Default::default() };
        suspensions.reload().await.map(|()| suspensions)
    }

    pub async fn reload(&self) -> Result<()> {
        let stored: Vec<String> =
            sqlx::query_scalar("SELECT target FROM suspensions").fetch_all(&self.store.db).await?;
        let unstored = self.unstored.lock();
        self.targets.store(Arc::new(stored.into_iter().chain(unstored.keys().cloned()).collect()));
        Ok(())
    }

    pub fn list(&self) -> Arc<BTreeSet<String>> {
        self.targets.load_full()
    }

    /// It is in force before it is stored, so that it works even when the store does not.
    pub async fn suspend(&self, target: &str, by: &str) -> Result<()> {
        self.change(|targets, unstored| {
            targets.insert(target.into());
            unstored.insert(target.into(), by.into());
        });
        self.settle().await
    }

    /// Stores those that are not stored yet.
    pub async fn settle(&self) -> Result<()> {
        let _turn = self.turn.lock().await;
        // A write that hangs must not keep the turn, or a later suspension could never be stored.
        self.store.in_time(self.store_unstored()).await
    }

    async fn store_unstored(&self) -> Result<()> {
        let unstored = self.unstored.lock().clone();
        for (target, by) in unstored {
            let mut writing = self.store.write().await?;
            let query = sqlx::query("INSERT INTO suspensions (target) VALUES ($1) ON CONFLICT DO NOTHING");
            if query.bind(&target).execute(writing.db()).await?.rows_affected() > 0 {
                Changes::record_in(&mut writing, &by, &format!("suspended {target}")).await?;
            }
            writing.tell(Topic::Suspensions, "").await?;
            writing.commit().await.map(|_hold| self.unstored.lock().remove(&target))?;
        }
        Ok(())
    }

    pub async fn resume(&self, target: &str, by: &str) -> Result<()> {
        let _turn = self.turn.lock().await;
        self.store.in_time(self.lift(target, by)).await
    }

    async fn lift(&self, target: &str, by: &str) -> Result<()> {
        let mut writing = self.store.write().await?;
        sqlx::query("DELETE FROM suspensions WHERE target = $1").bind(target).execute(writing.db()).await?;
        writing.tell(Topic::Suspensions, "").await?;
        Changes::record_in(&mut writing, by, &format!("resumed {target}")).await?;
        let _hold = writing.commit().await?;
        self.change(|targets, unstored| {
            targets.remove(target);
            unstored.remove(target);
        });
        Ok(())
    }

    fn change(&self, edit: impl FnOnce(&mut BTreeSet<String>, &mut BTreeMap<String, String>)) {
        let mut unstored = self.unstored.lock();
        let mut targets = BTreeSet::clone(&self.targets.load());
        edit(&mut targets, &mut unstored);
        self.targets.store(targets.into());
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
