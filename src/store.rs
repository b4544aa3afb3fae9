//! The database: SQLite for one node, PostgreSQL for several. Each kind of record keeps its queries beside its type.

pub mod backup;
mod feed;
mod keys;

use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use sqlx::any::AnyPoolOptions;
use sqlx::migrate::Migrator;
use sqlx::{Any, AnyConnection, AnyPool, Executor, Transaction};
use tokio::runtime::Handle;
use tokio::sync::RwLockReadGuard;
use zeroize::Zeroizing;

pub use feed::{Feed, Topic};

use self::keys::MasterKeys;
use crate::home::Home;
use crate::refusal::Refusal;
use crate::settings;

const DATABASE: &str = "keyward.db";
const SQLITE_SESSION: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON";
/// A node that freezes in the middle of a write must not hold up the others for long.
const POSTGRES_SESSION: &str = "SET idle_in_transaction_session_timeout = '10s'; SET lock_timeout = '15s'";
const POSTGRES_CONNECTIONS: u32 = 10;
const POSTGRES_PATIENCE: Duration = Duration::from_secs(2);

static MIGRATIONS: Migrator = sqlx::migrate!("src/store/migrations");

pub struct Store {
    pub db: AnyPool,
    /// Its connections belong to this one.
    pub runtime: Handle,
    keys: MasterKeys,
    /// Where other nodes write to it too.
    pub feed: Option<Feed>,
}

/// What a write was based on is no longer so.
#[derive(Debug, thiserror::Error)]
#[error("Another node changed that at the same moment; try again.")]
pub struct Overtaken;

/// A transaction that has the store to itself, across all nodes.
pub struct Writing<'a> {
    transaction: Transaction<'static, Any>,
    /// The latest notice's id, and whether this write has added to them. `None` if nobody reads notices.
    notices: Option<(i64, bool)>,
    hold: Hold<'a>,
}

/// Keeps other nodes' changes out of memory until the writer has put its own there.
#[must_use]
pub struct Hold<'a> {
    _guard: Option<RwLockReadGuard<'a, ()>>,
}

impl Store {
    pub async fn open(home: &Home, settings: &settings::Store) -> Result<Self> {
        let store = Self::connect(home, settings, true).await?;
        let migrated = MIGRATIONS.run(&store.db).await;
        migrated
            .with_context(|| format!("the {} store is damaged, or was written by a newer Keyward", store.kind()))?;
        if let Some(feed) = &store.feed {
            feed.start(&store.db).await?;
        }
        Ok(store)
    }

    async fn connect(home: &Home, settings: &settings::Store, may_make_key: bool) -> Result<Self> {
        let (url, path) = (settings.url(), home.state(DATABASE));
        let keys = MasterKeys::load(home, url.is_some(), may_make_key && !path.exists())?;
        sqlx::any::install_default_drivers();
        let session = if url.is_some() { POSTGRES_SESSION } else { SQLITE_SESSION };
        let options = AnyPoolOptions::new()
            .after_connect(move |connection, _| Box::pin(async move { connection.execute(session).await.map(drop) }));
        let db = match &url {
            Some(url) => {
                ensure!(
                    url.starts_with("postgres://") || url.starts_with("postgresql://"),
                    "[store] url starts with postgres://"
                );
                let options = options.max_connections(POSTGRES_CONNECTIONS).acquire_timeout(POSTGRES_PATIENCE);
                options.connect(url).await.context("cannot reach PostgreSQL at [store] url")?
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

    /// Whether what this node holds in memory is recent enough to act on.
    pub fn check_recent(&self, now: i64) -> Result<(), Refusal> {
        self.feed.as_ref().map_or(Ok(()), |feed| feed.check_recent(now))
    }

    /// Seal only after this, or a rotation of the master key could miss the value.
    pub async fn write(&self) -> Result<Writing<'_>> {
        let Some(feed) = &self.feed else {
            return Ok(Writing { transaction: self.db.begin().await?, notices: None, hold: Hold { _guard: None } });
        };
        let (hold, mut transaction) = (Hold { _guard: Some(feed.applying.read().await) }, self.db.begin().await?);
        let latest = sqlx::query_scalar("SELECT value FROM counters WHERE name = 'notices' FOR UPDATE");
        Ok(Writing { notices: Some((latest.fetch_one(&mut *transaction).await?, false)), transaction, hold })
    }

    /// One of Keyward's own keys.
    pub async fn key(&self, name: &str) -> Result<Option<Zeroizing<Vec<u8>>>> {
        let query = sqlx::query_scalar("SELECT sealed FROM keys WHERE name = $1").bind(name);
        let sealed: Option<String> = query.fetch_optional(&self.db).await?;
        sealed.map(|sealed| self.unseal(name, &sealed)).transpose()
    }
}

impl<'a> Writing<'a> {
    pub fn db(&mut self) -> &mut AnyConnection {
        &mut self.transaction
    }

    /// Has every node read this item again.
    pub async fn tell(&mut self, topic: Topic, item: &str) -> Result<()> {
        let Some((latest, _)) = self.notices else { return Ok(()) };
        let query = sqlx::query("INSERT INTO notices (id, topic, item) VALUES ($1, $2, $3)");
        query.bind(latest + 1).bind(serde_json::to_string(&topic)?).bind(item).execute(self.db()).await?;
        self.notices = Some((latest + 1, true));
        Ok(())
    }

    pub async fn commit(mut self) -> Result<Hold<'a>> {
        if let Some((latest, true)) = self.notices {
            sqlx::query("UPDATE counters SET value = $1 WHERE name = 'notices'")
                .bind(latest)
                .execute(self.db())
                .await?;
        }
        self.transaction.commit().await?;
        Ok(self.hold)
    }
}
