//! The master key: sealing with it, and replacing it.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use arc_swap::ArcSwap;
use base64::prelude::*;
use serde_json::{Map, Value};
use sqlx::{AssertSqlSafe, Executor};
use zeroize::Zeroizing;

use super::Store;
use crate::crypto::{SealingKey, random};
use crate::home::{Home, PRIVATE, write_atomically};

const VARIABLE: &str = "KEYWARD_MASTER_KEY";
const FORMAT: u32 = 1;
/// Each table that has a column `sealed`, with its key's column and what goes before that in the value's purpose.
pub(super) const SEALED: [(&str, &str, &str); 6] = [
    ("keys", "name", ""),
    ("secrets", "name", "secret "),
    ("removed_secrets", "name", "secret "),
    ("grants", "line", "grant "),
    ("questions", "id", ""),
    ("deliveries", "id", ""),
];

pub struct MasterKeys {
    /// The first seals, and any opens. There are several while one replaces another.
    all: ArcSwap<Vec<SealingKey>>,
    /// `None` if they come from the environment.
    file: Option<PathBuf>,
    rotating: tokio::sync::Mutex<()>,
}

/// A row's sealed value, with its purpose.
pub(super) fn sealed_in<'a>(table: &str, row: &'a Map<String, Value>) -> Option<(String, &'a str)> {
    let (_, key, kind) = SEALED.iter().find(|(name, ..)| *name == table)?;
    Some((format!("{kind}{}", row.get(*key)?.as_str()?), row.get("sealed")?.as_str()?))
}

fn new_key() -> Zeroizing<String> {
    Zeroizing::new(format!("{}\n", BASE64_STANDARD.encode(random::<32>())))
}

fn parse(text: &[u8], source: &str) -> Result<Vec<SealingKey>> {
    let words = text.split(|byte| *byte == b',' || byte.is_ascii_whitespace()).filter(|word| !word.is_empty());
    let keys: Option<Vec<_>> =
        words.map(|word| SealingKey::new(&Zeroizing::new(BASE64_STANDARD.decode(word).ok()?)).ok()).collect();
    keys.filter(|keys| !keys.is_empty())
        .with_context(|| format!("the master key in {source} is damaged: it must be 32 bytes in base64"))
}

fn open(key: &SealingKey, purpose: &str, sealed: &str) -> Option<Zeroizing<Vec<u8>>> {
    let (format, sealed) = sealed.split_once(':')?;
    key.open(&format!("{purpose} (key {format})"), &BASE64_STANDARD.decode(sealed).ok()?).ok()
}

impl MasterKeys {
    pub fn load(home: &Home, is_shared: bool, may_make: bool) -> Result<Self> {
        let path = home.state("master.key");
        let (all, file) = match std::env::var_os(VARIABLE) {
            Some(value) => (parse(&Zeroizing::new(value.into_encoded_bytes()), VARIABLE)?, None),
            None if is_shared => {
                bail!("nodes that share a store need one key in {VARIABLE}; `openssl rand -base64 32` makes one")
            }
            None => {
                if path.symlink_metadata().is_err() {
                    ensure!(
                        may_make,
                        "the master key {} is missing, and the store needs it; restore it, or set {VARIABLE}",
                        path.display()
                    );
                    write_atomically(&path, new_key().as_bytes(), PRIVATE)?;
                }
                let text = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
                (parse(&Zeroizing::new(text), &path.display().to_string())?, Some(path))
            }
        };
        Ok(Self { all: ArcSwap::from_pointee(all), file, rotating: Default::default() })
    }
}

impl Store {
    pub fn seal(&self, purpose: &str, plain: &[u8]) -> Result<String> {
        let sealed = self
            .keys
            .all
            .load()
            .first()
            .context("there is no key")?
            .seal(&format!("{purpose} (key {FORMAT})"), plain)?;
        Ok(format!("{FORMAT}:{}", BASE64_STANDARD.encode(sealed)))
    }

    pub fn unseal(&self, purpose: &str, sealed: &str) -> Result<Zeroizing<Vec<u8>>> {
        self.keys.all.load().iter().find_map(|key| open(key, purpose, sealed)).with_context(|| {
            format!(
                "the master key (state/master.key, or {VARIABLE}) does not open the store, or its {purpose} is damaged; \
                 {VARIABLE} takes a list, so add any earlier key, such as those in state/retired.keys"
            )
        })
    }

    /// Seals everything again under a new key. At each moment the file holds every key that the store needs. Gives how
    /// many values had another key, and the file that the old one has gone to, unless keys come from the environment.
    pub async fn rotate_key(&self) -> Result<(usize, Option<PathBuf>)> {
        let _rotating = self.keys.rotating.lock().await;
        let Some(file) = &self.keys.file else { return self.seal_again().await.map(|moved| (moved, None)) };
        let (old, new) = (Zeroizing::new(fs::read_to_string(file)?), new_key());
        let both = Zeroizing::new(format!("{}{}\n", *new, old.trim()));
        let keys = parse(both.as_bytes(), &file.display().to_string())?;
        let probe = self.keys.all.load().first().context("there is no key")?.seal("probe", b"")?;
        ensure!(
            keys.iter().any(|key| key.open("probe", &probe).is_ok()),
            "{} no longer holds the key that is in use; put that back first",
            file.display()
        );
        write_atomically(file, both.as_bytes(), PRIVATE)?;
        self.keys.all.store(Arc::new(keys));
        let moved = self.seal_again().await?;
        // The log of recent writes still holds values under the old key.
        self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)").await?;

        let retired = file.with_file_name("retired.keys");
        let earlier = if retired.exists() { fs::read_to_string(&retired)? } else { String::new() };
        write_atomically(&retired, Zeroizing::new(format!("{}\n{earlier}", old.trim())).as_bytes(), PRIVATE)?;
        write_atomically(file, new.as_bytes(), PRIVATE).map(|()| (moved, Some(retired)))
    }

    /// Why [`Self::rotate_key`] would change nothing.
    pub fn obstacle_to_rotation(&self) -> Option<String> {
        let advice = format!(
            "The key is in {VARIABLE}, which Keyward cannot change. Restart every node with OLD,NEW in it, then with NEW,OLD, and run this again."
        );
        (self.keys.file.is_none() && self.keys.all.load().len() == 1).then_some(advice)
    }

    async fn seal_again(&self) -> Result<usize> {
        let (mut writing, mut moved) = (self.write().await?, 0);
        for (table, key, kind) in SEALED {
            let names: Vec<String> =
                sqlx::query_scalar(AssertSqlSafe(format!("SELECT {key} FROM {table}"))).fetch_all(writing.db()).await?;
            for name in names {
                let query = sqlx::query_scalar(AssertSqlSafe(format!("SELECT sealed FROM {table} WHERE {key} = $1")))
                    .bind(&name);
                let Some::<String>(old) = query.fetch_optional(writing.db()).await? else { continue };
                let purpose = format!("{kind}{name}");
                if self.keys.all.load().first().is_some_and(|key| open(key, &purpose, &old).is_some()) {
                    continue;
                }
                moved += 1;
                let query =
                    sqlx::query(AssertSqlSafe(format!("UPDATE {table} SET sealed = $2 WHERE {key} = $1"))).bind(&name);
                query.bind(self.seal(&purpose, &self.unseal(&purpose, &old)?)?).execute(writing.db()).await?;
            }
        }
        writing.commit().await.map(|_hold| moved)
    }
}
