//! The database: SQLite for one node, PostgreSQL for several. Each kind of record keeps its queries beside its type.

pub mod backup;
mod feed;
mod keys;

use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::TryFutureExt;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use sqlx::any::AnyPoolOptions;
use sqlx::migrate::{MigrateError, Migrator};
use sqlx::{Any, AnyConnection, AnyPool, Connection, Executor, Transaction};
use tokio::runtime::Handle;
use tokio::sync::RwLockReadGuard;
use zeroize::Zeroizing;

pub use feed::{Feed, Topic};

use self::keys::MasterKeys;
use crate::clock::within;
use crate::home::{Home, PRIVATE, write_atomically};
use crate::quota::Claim;
use crate::refusal::Refusal;
use crate::settings;

const DATABASE: &str = "keyward.db";
/// Marks a home that has used a shared store.
const NODE: &str = "is-node";
const SQLITE_SESSION: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON";
/// A node that freezes in the middle of a write must not hold up the others for long.
const POSTGRES_SESSION: &str = "SET idle_in_transaction_session_timeout = '10s'; SET lock_timeout = '15s'";
/// `lock_timeout` counts anew for each holder that a statement waits behind.
const POSTGRES_WRITE: &str = "BEGIN; SET LOCAL statement_timeout = '15s'";
/// Longer than that, and shorter than the feed waits before it takes a write to hang.
const LONGEST_WAIT: Duration = Duration::from_secs(16);
const POSTGRES_CONNECTIONS: u32 = 10;
const POSTGRES_PATIENCE: Duration = Duration::from_secs(2);

static MIGRATIONS: Migrator = sqlx::migrate!("src/store/migrations");

pub struct Store {
    pub db: AnyPool,
    /// The main one, for work that must outlive a request or its worker.
    pub runtime: Handle,
    keys: MasterKeys,
    /// Where other nodes write to it too.
    pub feed: Option<Feed>,
}

/// What a write was based on is no longer so.
#[derive(Debug, thiserror::Error)]
#[error("Another node changed that at the same moment; try again.")]
pub struct Overtaken;

/// A transaction on what nodes keep in memory. There is one at a time, across all nodes.
pub struct Writing<'a> {
    transaction: Transaction<'static, Any>,
    /// `None` if no other node reads them.
    notices: Option<Notices<'a>>,
    hold: Hold<'a>,
}

struct Notices<'a> {
    feed: &'a Feed,
    /// The latest id before this write.
    before: i64,
    added: i64,
}

/// Keeps other nodes' changes out of memory until the writer has put its own there.
#[must_use]
pub struct Hold<'a> {
    _guard: Option<RwLockReadGuard<'a, ()>>,
}

impl Store {
    pub async fn open(home: &Home, settings: &settings::Store) -> Result<Self> {
        let store = Self::connect(home, settings, true).await?;
        MIGRATIONS.run(&store.db).await.map_err(|error| match error {
            MigrateError::Execute(cause) | MigrateError::ExecuteMigration(cause, _) if store.is_shared() => {
                anyhow!("cannot make Keyward's tables; its role must own the database: {cause}")
            }
            error => anyhow!("the {} store is damaged, or was written by a newer Keyward: {error}", store.kind()),
        })?;
        if let Some(feed) = &store.feed {
            feed.start(&store.db).await?;
        }
        Ok(store)
    }

    /// As [`Self::open`], but it makes none.
    pub async fn open_existing(home: &Home, settings: &settings::Store) -> Result<Self> {
        let absent = || {
            format!("{} has no store yet; is it the right home, with the server's variables?", home.root().display())
        };
        ensure!(settings.url().is_some() || home.state(DATABASE).exists() || home.state(NODE).exists(), absent());
        let store = Self::open(home, settings).await?;
        ensure!(store.is_used().await, absent());
        Ok(store)
    }

    async fn is_used(&self) -> bool {
        sqlx::query("SELECT name FROM keys").fetch_all(&self.db).await.is_ok_and(|keys| !keys.is_empty())
    }

    async fn connect(home: &Home, settings: &settings::Store, may_make_key: bool) -> Result<Self> {
        let (url, path) = (settings.url(), home.state(DATABASE));
        // A lost variable must not bring back an old store, with what has been revoked since.
        ensure!(
            url.is_some() || !home.state(NODE).exists(),
            "this home is a node of a shared store, so set KEYWARD_STORE_URL; or, to leave that store, delete state/{NODE}"
        );
        let keys = MasterKeys::load(home, url.is_some(), may_make_key && !path.exists())?;
        sqlx::any::install_default_drivers();
        let session = if url.is_some() { POSTGRES_SESSION } else { SQLITE_SESSION };
        let options = AnyPoolOptions::new()
            .after_connect(move |connection, _| Box::pin(async move { connection.execute(session).await.map(drop) }));
        let db = match &url {
            Some(url) => {
                ensure!(
                    url.starts_with("postgres://") || url.starts_with("postgresql://"),
                    "the store's URL (KEYWARD_STORE_URL, or [store] url) must start with postgres://"
                );
                let options = options.max_connections(POSTGRES_CONNECTIONS).acquire_timeout(POSTGRES_PATIENCE);
                // sqlx's own ping, which follows, would wait for ever on a connection that a query has found silent.
                let options = options.after_release(|connection, _| {
                    Box::pin(async move {
                        let answer = tokio::time::timeout(feed::PATIENCE, connection.ping()).await;
                        answer.map_err(std::io::Error::from)?.map(|()| true)
                    })
                });
                // A pool would only say that it has timed out.
                within(POSTGRES_PATIENCE * 5, AnyConnection::connect(url).map_err(in_brief))
                    .await
                    .context("cannot reach PostgreSQL (KEYWARD_STORE_URL, or [store] url)")?
                    .close()
                    .await?;
                if !home.state(NODE).exists() {
                    write_atomically(&home.state(NODE), b"", PRIVATE)?;
                }
                options.connect_lazy(url)?
            }
            None => {
                // SQLite has one writer. Keeping it open also keeps the store working when descriptors run out.
                let options =
                    options.max_connections(1).idle_timeout(None).max_lifetime(None).test_before_acquire(false);
                let url =
                    format!("sqlite://{}?mode=rwc", percent_encode(path.as_os_str().as_bytes(), NON_ALPHANUMERIC));
                options.connect(&url).await.with_context(|| format!("cannot open {}", path.display()))?
            }
        };
        Ok(Self { db, runtime: Handle::current(), keys, feed: url.map(|_| Feed::new(settings.grace)) })
    }

    pub fn is_shared(&self) -> bool {
        self.feed.is_some()
    }

    pub fn is_reachable(&self) -> bool {
        self.feed.as_ref().is_none_or(Feed::is_reachable)
    }

    pub fn kind(&self) -> &'static str {
        if self.is_shared() { "postgres" } else { "sqlite" }
    }

    /// Ends once this node has all that was written before the call.
    pub async fn catch_up(&self) -> Result<()> {
        match &self.feed {
            Some(feed) => feed.catch_up().await,
            None => Ok(()),
        }
    }

    /// Other nodes' changes arrive sooner while this is held.
    pub fn expect_news(&self) -> Option<Claim> {
        self.feed.as_ref()?.waiting.take_one(usize::MAX)
    }

    /// Whether what this node holds in memory is recent enough to act on.
    pub fn check_recent(&self, now: i64) -> Result<(), Refusal> {
        self.feed.as_ref().map_or(Ok(()), |feed| feed.check_recent(now))
    }

    /// Cuts short work that a silent connection to a shared store would hang for ever. It may take effect all the same,
    /// and then its notices bring memory in line.
    pub async fn in_time<T, E: Into<anyhow::Error>>(&self, work: impl Future<Output = Result<T, E>>) -> Result<T> {
        within(self.patience(LONGEST_WAIT), work).await
    }

    /// SQLite's work is never cut short, since no notice would follow.
    pub fn patience(&self, if_shared: Duration) -> Duration {
        if self.is_shared() { if_shared } else { Duration::MAX }
    }

    /// Seal only after this, or a rotation of the master key could miss the value.
    pub async fn write(&self) -> Result<Writing<'_>> {
        let Some(feed) = &self.feed else {
            return Ok(Writing { transaction: self.db.begin().await?, notices: None, hold: Hold { _guard: None } });
        };
        let hold = Hold { _guard: Some(feed.applying.read().await) };
        let mut transaction = self.db.begin_with(POSTGRES_WRITE).await?;
        let latest = sqlx::query_scalar("SELECT value FROM counters WHERE name = 'notices' FOR UPDATE");
        let notices = Notices { feed, before: latest.fetch_one(&mut *transaction).await?, added: 0 };
        Ok(Writing { notices: Some(notices), transaction, hold })
    }

    /// One of Keyward's own keys.
    pub async fn key(&self, name: &str) -> Result<Option<Zeroizing<Vec<u8>>>> {
        let query = sqlx::query_scalar("SELECT sealed FROM keys WHERE name = $1").bind(name);
        let sealed: Option<String> = query.fetch_optional(&self.db).await?;
        sealed.map(|sealed| self.unseal(name, &sealed)).transpose()
    }
}

/// sqlx says each cause twice, and adds a line of the database's source code.
fn in_brief(error: sqlx::Error) -> anyhow::Error {
    anyhow!(error.as_database_error().map_or_else(|| error.to_string(), |cause| cause.message().into()))
}

impl<'a> Writing<'a> {
    pub fn db(&mut self) -> &mut AnyConnection {
        if let Some(Notices { feed, .. }) = self.notices {
            feed.statements.fetch_add(1, SeqCst);
        }
        &mut self.transaction
    }

    /// Has every node read this item again.
    pub async fn tell(&mut self, topic: Topic, item: &str) -> Result<()> {
        let Some(notices) = &mut self.notices else { return Ok(()) };
        notices.added += 1;
        let query = sqlx::query("INSERT INTO notices VALUES ($1, $2, $3, $4)").bind(notices.before + notices.added);
        query.bind(serde_json::to_string(&topic)?).bind(item).bind(feed::new_stamp()).execute(self.db()).await?;
        Ok(())
    }

    /// See [`Feed::unread`].
    pub async fn unread(&mut self, topic: Topic) -> Result<Vec<String>> {
        match self.notices {
            Some(Notices { feed, .. }) => feed.unread(self.db(), topic).await,
            None => Ok(Vec::new()),
        }
    }

    pub async fn commit(mut self) -> Result<Hold<'a>> {
        if let Some(Notices { added: added @ 1.., .. }) = self.notices {
            let query = sqlx::query("UPDATE counters SET value = value + $1 WHERE name = 'notices'");
            query.bind(added).execute(self.db()).await?;
        }
        self.transaction.commit().await?;
        Ok(self.hold)
    }
}
