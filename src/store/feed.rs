//! How nodes that share a store learn of one another's writes: each write leaves a notice, and each node polls for them.

use std::pin::pin;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sqlx::{AnyConnection, AnyExecutor, AnyPool, Connection};
use tokio::sync::{Notify, RwLock, watch};
use tokio::time::{sleep, timeout};

use crate::clock::{self, within};
use crate::config::Span;
use crate::crypto::random;
use crate::quota::Quota;
use crate::refusal::{Code, Refusal};

const POLL: Duration = Duration::from_millis(100);
/// While a request waits for a person, who may answer on another node.
const EAGER_POLL: Duration = Duration::from_millis(10);
/// For a database that has gone silent.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);
/// Longer than the database lets a statement of a write take.
const LONGEST_STATEMENT: Duration = Duration::from_secs(18);
const AT_ONCE: usize = 200;
const KEPT: i64 = 100_000;
const UNREACHABLE: &str = "the store cannot be reached";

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

/// Tells a notice from all others.
#[derive(Clone, Copy, Default, PartialEq)]
struct Mark {
    id: i64,
    stamp: i64,
}

#[derive(Clone, Copy)]
struct Polled {
    number: u64,
    succeeded: bool,
}

#[derive(PartialEq)]
enum Standing {
    InStep,
    /// The notice that this node has got to is gone: it is too old, or the database has been put back.
    Lost,
}

pub struct Feed {
    grace: Span,
    /// The latest notice that is in force here.
    applied: Mutex<Mark>,
    /// When this node last had all of them.
    complete_at: AtomicI64,
    polls_begun: AtomicU64,
    /// The latest poll that has ended.
    polled: watch::Sender<Polled>,
    poll_now: Notify,
    /// The requests that wait for a notice.
    pub(super) waiting: Quota,
    pub(super) applying: RwLock<()>,
    /// How many statements this node's writes have begun.
    pub(super) statements: AtomicU64,
}

pub(super) fn new_stamp() -> i64 {
    i64::from_le_bytes(random())
}

impl Feed {
    pub(super) fn new(grace: Span) -> Self {
        let (applied, complete_at, polls_begun, poll_now, waiting, applying, statements) = Default::default();
        let polled = watch::Sender::new(Polled { number: 0, succeeded: true });
        Self { grace, applied, complete_at, polls_begun, polled, poll_now, waiting, applying, statements }
    }

    /// Before anything is loaded, so that no change falls between the two.
    pub(super) async fn start(&self, db: &AnyPool) -> Result<()> {
        self.complete_at.store(clock::now(), SeqCst);
        let first =
            "INSERT INTO notices SELECT value, '', '', $1 FROM counters WHERE name = 'notices' ON CONFLICT DO NOTHING";
        sqlx::query(first).bind(new_stamp()).execute(db).await?;
        let (id, stamp) =
            sqlx::query_as("SELECT id, stamp FROM notices ORDER BY id DESC LIMIT 1").fetch_one(db).await?;
        *self.applied.lock() = Mark { id, stamp };
        Ok(())
    }

    fn applied(&self) -> i64 {
        self.applied.lock().id
    }

    /// The items that have changed, and that this node has yet to read again.
    pub async fn unread(&self, db: impl AnyExecutor<'_>, topic: Topic) -> Result<Vec<String>> {
        let query = sqlx::query_scalar("SELECT item FROM notices WHERE id > $1 AND topic = $2").bind(self.applied());
        Ok(query.bind(serde_json::to_string(&topic)?).fetch_all(db).await?)
    }

    /// Whether the latest poll got all changes, and could apply them.
    pub fn is_reachable(&self) -> bool {
        self.polled.borrow().succeeded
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
        ensure!(self.is_reachable(), UNREACHABLE);
        let (begun, mut polled) = (self.polls_begun.load(SeqCst), self.polled.subscribe());
        self.poll_now.notify_one();
        ensure!(polled.wait_for(|poll| poll.number > begun).await?.succeeded, UNREACHABLE);
        Ok(())
    }

    /// Has `reload` read each item that changes. Ends only if this node cannot follow any more.
    pub async fn follow<F: Future<Output = Result<()>>>(&self, db: &AnyPool, reload: impl Fn(Topic, String) -> F) {
        tokio::select! {
            () = self.keep_polling(db, reload) => tracing::error!("the store no longer lists the changes that this node needs"),
            () = self.until_a_write_hangs(db) => tracing::error!("a write has had no answer, though the store answers others"),
        }
        self.complete_at.store(0, SeqCst);
        self.polled.send_replace(Polled { number: u64::MAX, succeeded: false });
    }

    async fn keep_polling<F: Future<Output = Result<()>>>(&self, db: &AnyPool, reload: impl Fn(Topic, String) -> F) {
        loop {
            let (number, began_at) = (self.polls_begun.fetch_add(1, SeqCst) + 1, clock::now());
            let outcome = self.poll(db, &reload).await;
            match &outcome {
                Ok(Standing::Lost) => return,
                Ok(Standing::InStep) if !self.is_reachable() => tracing::info!("the store can be reached again"),
                Err(error) if self.is_reachable() => tracing::error!("{error:#}"),
                _ => {}
            }
            if outcome.is_ok() {
                self.complete_at.store(began_at, SeqCst);
            }
            self.polled.send_replace(Polled { number, succeeded: outcome.is_ok() });
            let pause = if outcome.is_ok() && self.waiting.used() > 0 { EAGER_POLL } else { POLL };
            let _ = timeout(pause, self.poll_now.notified()).await;
        }
    }

    async fn poll<F: Future<Output = Result<()>>>(
        &self,
        db: &AnyPool,
        reload: &impl Fn(Topic, String) -> F,
    ) -> Result<Standing> {
        loop {
            let applied = *self.applied.lock();
            let query =
                sqlx::query_as("SELECT id, stamp, topic, item FROM notices WHERE id >= $1 ORDER BY id LIMIT $2");
            let rows: Vec<(i64, i64, String, String)> =
                within(PATIENCE, query.bind(applied.id).bind(AT_ONCE as i64).fetch_all(db))
                    .await
                    .context(UNREACHABLE)?;
            let news = match rows.as_slice() {
                [(id, stamp, ..), news @ ..] if applied == (Mark { id: *id, stamp: *stamp }) => news,
                _ => return Ok(Standing::Lost),
            };
            if !news.is_empty() {
                let _applying = timeout(PATIENCE, self.applying.write()).await.context(UNREACHABLE)?;
                // All of them were committed before any is read, so one reading of an item does for all.
                let mut read = foldhash::HashSet::default();
                for (id, stamp, topic, item) in news {
                    if read.insert((topic, item)) {
                        within(PATIENCE, reload(serde_json::from_str(topic)?, item.clone()))
                            .await
                            .with_context(|| format!("cannot apply a change of {topic}"))?;
                    }
                    *self.applied.lock() = Mark { id: *id, stamp: *stamp };
                }
            }
            if rows.len() < AT_ONCE {
                return Ok(Standing::InStep);
            }
        }
    }

    /// One whose connection has gone silent never ends, and holds up all changes.
    async fn until_a_write_hangs(&self, db: &AnyPool) {
        // Not through the pool, whose connections may all be held by such writes.
        let options = db.connect_options();
        let answers =
            async || within(PATIENCE, async { AnyConnection::connect_with(&options).await?.close().await }).await;
        loop {
            sleep(PATIENCE).await;
            // No new write begins while this waits.
            let (statements, mut all_ended) = (self.statements.load(SeqCst), pin!(self.applying.write()));
            if timeout(PATIENCE, &mut all_ended).await.is_err()
                && answers().await.is_ok()
                && timeout(LONGEST_STATEMENT - PATIENCE, all_ended).await.is_err()
                && self.statements.load(SeqCst) == statements
                && answers().await.is_ok()
            {
                return;
            }
        }
    }

    pub async fn forget_old(&self, db: &AnyPool) -> Result<()> {
        sqlx::query("DELETE FROM notices WHERE id < $1").bind(self.applied() - KEPT).execute(db).await?;
        Ok(())
    }
}
