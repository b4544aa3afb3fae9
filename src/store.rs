//! The database, and sealing what goes into it. Each kind of record keeps its queries beside its type.

use std::fs;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, bail};
use base64::prelude::*;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use sqlx::any::AnyPoolOptions;
use sqlx::{AnyPool, Executor};
use zeroize::Zeroizing;

use crate::crypto::{SealingKey, random};
use crate::home::{Home, PRIVATE, write_atomically};

const DATABASE: &str = "keyward.db";
const KEY_VARIABLE: &str = "KEYWARD_MASTER_KEY";
const KEY_VERSION: u32 = 1;

pub struct Store {
    pub db: AnyPool,
    master_key: SealingKey,
}

impl Store {
    pub async fn open(home: &Home) -> Result<Self> {
        let master_key = master_key(home)?;
        sqlx::any::install_default_drivers();
        let path = home.state(DATABASE);
        let url = format!("sqlite://{}?mode=rwc", percent_encode(path.as_os_str().as_bytes(), NON_ALPHANUMERIC));
        let pragmas = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON";
        let db = AnyPoolOptions::new()
            // SQLite has one writer. Keeping it open also keeps the store working when descriptors run out.
            .max_connections(1)
            .idle_timeout(None)
            .max_lifetime(None)
            .test_before_acquire(false)
            .after_connect(move |connection, _| Box::pin(async move { connection.execute(pragmas).await.map(drop) }))
            .connect(&url)
            .await
            .with_context(|| format!("cannot open {}", path.display()))?;
        let migrated = sqlx::migrate!("src/store/migrations").run(&db).await;
        migrated.with_context(|| format!("{} is damaged, or was written by a newer Keyward", path.display()))?;
        Ok(Self { db, master_key })
    }

    pub fn seal(&self, purpose: &str, plain: &[u8]) -> Result<String> {
        let sealed = self.master_key.seal(&format!("{purpose} (key {KEY_VERSION})"), plain)?;
        Ok(format!("{KEY_VERSION}:{}", BASE64_STANDARD.encode(sealed)))
    }

    pub fn unseal(&self, purpose: &str, sealed: &str) -> Result<Zeroizing<Vec<u8>>> {
        let open = || {
            let (version, sealed) = sealed.split_once(':').context("it has no key version")?;
            self.master_key.open(&format!("{purpose} (key {version})"), &BASE64_STANDARD.decode(sealed)?)
        };
        open().with_context(|| format!("the master key (state/master.key, or {KEY_VARIABLE}) does not open the store"))
    }

    /// One of Keyward's own keys.
    pub async fn key(&self, name: &str) -> Result<Option<Zeroizing<Vec<u8>>>> {
        let query = sqlx::query_scalar("SELECT sealed FROM keys WHERE name = $1").bind(name);
        let sealed: Option<String> = query.fetch_optional(&self.db).await?;
        sealed.map(|sealed| self.unseal(name, &sealed)).transpose()
    }

    pub async fn add_key(&self, name: &str, key: &[u8]) -> Result<()> {
        let query = sqlx::query("INSERT INTO keys (name, sealed) VALUES ($1, $2)");
        query.bind(name).bind(self.seal(name, key)?).execute(&self.db).await?;
        Ok(())
    }
}

fn master_key(home: &Home) -> Result<SealingKey> {
    let path = home.state("master.key");
    let (source, encoded) = match std::env::var_os(KEY_VARIABLE) {
        Some(value) => (KEY_VARIABLE.into(), value.into_encoded_bytes()),
        None => {
            if path.symlink_metadata().is_err() {
                if home.state(DATABASE).exists() {
                    bail!(
                        "the master key {} is missing, and the store needs it; restore it, or set {KEY_VARIABLE}",
                        path.display()
                    );
                }
                write_atomically(&path, format!("{}\n", BASE64_STANDARD.encode(random::<32>())).as_bytes(), PRIVATE)?;
            }
            (path.display().to_string(), fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?)
        }
    };
    let key = BASE64_STANDARD.decode(Zeroizing::new(encoded).trim_ascii()).map(Zeroizing::new);
    let key = key.ok().and_then(|key| SealingKey::new(&key).ok());
    key.with_context(|| format!("the master key in {source} is damaged: it must be 32 bytes in base64"))
}
