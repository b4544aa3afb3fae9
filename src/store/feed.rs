//! How nodes that share a store learn of one another's writes: each write leaves a notice, and each node polls for them.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use sqlx::AnyPool;
use tokio::sync::{Notify, RwLock, watch};
use tokio::time::timeout;

use crate::clock;
use crate::config::Span;
use crate::refusal::{Code, Refusal};

const POLL: Duration = Duration::from_millis(100);
/// For a database that has gone silent.
const PATIENCE: Duration = Duration::from_secs(5);
const AT_ONCE: i64 = 200;
const KEPT: i64 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Topic {
    Policy,
    Secret,
    Lease,
    Question,
    Release,
    Suspensions,
    Narrowings,
    Tokens,
    Authority,
}

pub struct Feed {
    grace: Span,
    /// The latest notice that is in force here.
    applied: AtomicI64,
    /// When this node last had all of them.
    complete_at: AtomicI64,
    polls_begun: AtomicU64,
    /// The latest poll that has ended, and whether it succeeded.
    polled: watch::Sender<(u64, bool)>,
    poll_now: Notify,
    pub(super) applying: RwLock<()>,
}

impl Feed {
    pub(super) fn new(grace: Span) -> Self {
        let (applied, complete_at, polls_begun, poll_now, applying) = Default::default();
        Self { grace, applied, complete_at, polls_begun, polled: watch::Sender::new((0, true)), poll_now, applying }
    }

    /// Before anything is loaded, so that no change falls between the two.
    pub(super) async fn start(&self, db: &AnyPool) -> Result<()> {
        self.complete_at.store(clock::now(), SeqCst);
        self.applied.store(latest(db).await?, SeqCst);
        Ok(())
    }

    pub fn is_reachable(&self) -> bool {
        self.polled.borrow().1
    }

    pub(super) fn check_recent(&self, now: i64) -> Result<(), Refusal> {
        if now - self.complete_at.load(SeqCst) <= self.grace.millis() {
            return Ok(());
        }
        let message =
            format!("This node has been without its store for over {} (`store.grace`). Retry later.", self.grace);
        Err(Refusal::new(Code::Unavailable, message).retry_after(5))
    }

    /// Callers share polls, so a flood of them keeps one query running.
    pub(super) async fn catch_up(&self) -> Result<()> {
        ensure!(self.is_reachable(), "the store cannot be reached");
        let (begun, mut polled) = (self.polls_begun.load(SeqCst), self.polled.subscribe());
        self.poll_now.notify_one();
        let (_, succeeded) = *polled.wait_for(|(number, _)| *number > begun).await?;
        ensure!(succeeded, "the store cannot be reached");
        Ok(())
    }

    /// Has `reload` read each item that changes. Ends only if notices that this node needs are gone.
    pub async fn follow<F: Future<Output = Result<()>>>(&self, db: &AnyPool, reload: impl Fn(Topic, String) -> F) {
        loop {
            let (number, began_at) = (self.polls_begun.fetch_add(1, SeqCst) + 1, clock::now());
            let outcome = self.poll(db, &reload).await;
            match &outcome {
                Ok(true) if !self.is_reachable() => tracing::info!("the store can be reached again"),
                Err(error) if self.is_reachable() => tracing::error!("the store cannot be reached: {error:#}"),
                _ => {}
            }
            let is_complete = matches!(outcome, Ok(true));
            if is_complete {
                self.complete_at.store(began_at, SeqCst);
            }
            self.polled.send_replace((number, is_complete));
            if matches!(outcome, Ok(false)) {
                return self.complete_at.store(0, SeqCst);
            }
            let _ = timeout(POLL, self.poll_now.notified()).await;
        }
    }

    /// `false` if there is a gap.
    async fn poll<F: Future<Output = Result<()>>>(
        &self,
        db: &AnyPool,
        reload: &impl Fn(Topic, String) -> F,
    ) -> Result<bool> {
        let latest = timeout(PATIENCE, latest(db)).await??;
        while self.applied.load(SeqCst) < latest {
            let applied = self.applied.load(SeqCst);
            let query = sqlx::query_as("SELECT id, topic, item FROM notices WHERE id > $1 AND id <= $2 ORDER BY id");
            let notices: Vec<(i64, String, String)> =
                timeout(PATIENCE, query.bind(applied).bind(latest.min(applied + AT_ONCE)).fetch_all(db)).await??;
            if notices.first().is_none_or(|(id, ..)| *id != applied + 1) {
                return Ok(false);
            }
            let _applying = timeout(PATIENCE, self.applying.write()).await?;
            for (id, topic, item) in notices {
                timeout(PATIENCE, reload(serde_json::from_str(&topic)?, item)).await??;
                self.applied.store(id, SeqCst);
            }
        }
        // It is beyond only if the database has been put back to an earlier state.
        Ok(self.applied.load(SeqCst) == latest)
    }

    pub async fn forget_old(&self, db: &AnyPool) -> Result<()> {
        sqlx::query("DELETE FROM notices WHERE id < $1").bind(self.applied.load(SeqCst) - KEPT).execute(db).await?;
        Ok(())
    }
}

async fn latest(db: &AnyPool) -> Result<i64> {
    Ok(sqlx::query_scalar("SELECT value FROM counters WHERE name = 'notices'").fetch_one(db).await?)
}
