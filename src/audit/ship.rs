//! Copying this node's audit log to a shared store, each line once. The file is the buffer while the store is away.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::task::spawn_blocking;

use super::files::{Files, Part};
use crate::clock;
use crate::crypto::sha256;
use crate::home::Home;
use crate::store::Store;

const EVERY: Duration = Duration::from_millis(200);
/// No record is as long.
const AT_ONCE: u64 = 4 << 20;
/// A row ends at the first line end past this.
const ROW: usize = 64 << 10;

/// For a connection that has gone silent.
const PATIENCE: Duration = Duration::from_secs(20);
/// A record's time and id are within this.
const NAMING_BYTES: usize = 96;

pub struct Shipper {
    store: Arc<Store>,
    files: Files,
}

/// A file that holds more than the store has of it.
struct Unshipped {
    file: File,
    /// A digest of its first bytes, so that it stays the same when the file is renamed or copied.
    name: String,
    shipped: u64,
    length: u64,
    is_newest: bool,
}

impl Shipper {
    pub fn new(home: &Home, store: Arc<Store>) -> Self {
        Self { store, files: Files::of(home) }
    }

    /// Never ends.
    pub async fn run(&self) {
        let mut was_failing = false;
        loop {
            let outcome = self.ship_all().await;
            if let (Err(error), false) = (&outcome, std::mem::replace(&mut was_failing, outcome.is_err())) {
                tracing::warn!("audit records wait on this node, since the store does not take them: {error:#}");
            }
            tokio::time::sleep(EVERY).await;
        }
    }

    pub async fn ship_all(&self) -> Result<()> {
        while clock::within(PATIENCE, self.ship()).await? {}
        Ok(())
    }

    /// Files are shipped in order, so those before one that has been begun are done.
    async fn oldest_unshipped(&self) -> Result<Option<Unshipped>> {
        let mut oldest = None;
        for (age, part) in self.files.parts()?.rev().enumerate() {
            let (Part { file, span }, mut start) = (part?, [0; NAMING_BYTES]);
            let length = span.end - span.start;
            if length < NAMING_BYTES as u64 {
                continue;
            }
            file.read_exact_at(&mut start, 0)?;
            let name = hex::encode(sha256(start));
            let query = sqlx::query_scalar("SELECT length FROM shipped WHERE file = $1").bind(&name);
            let shipped = query.fetch_optional(&self.store.db).await?.map_or(0, |length: i64| length as u64);
            if shipped < length {
                oldest = Some(Unshipped { file, name, shipped, length, is_newest: age == 0 });
            }
            if shipped > 0 {
                break;
            }
        }
        Ok(oldest)
    }

    /// Whether there may be more.
    async fn ship(&self) -> Result<bool> {
        let Some(next) = self.oldest_unshipped().await? else { return Ok(false) };
        let (read, Unshipped { name, shipped, length, is_newest, .. }) =
            spawn_blocking(|| (next.lines(), next)).await?;
        let (lines, end) = read?;
        if end == shipped {
            return Ok(false);
        }

        let mut transaction = self.store.db.begin().await?;
        // A commit whose answer was lost may have landed since.
        let query = sqlx::query(
            "INSERT INTO shipped VALUES ($1, $2) ON CONFLICT (file) DO UPDATE SET length = $2 WHERE shipped.length = $3",
        );
        if query.bind(name).bind(end as i64).bind(shipped as i64).execute(&mut *transaction).await?.rows_affected() == 0
        {
            return Ok(true);
        }
        let query =
            sqlx::query_scalar("UPDATE counters SET value = value + $1 WHERE name = 'audit' RETURNING value - $1");
        let mut start: i64 = query.bind(lines.len() as i64).fetch_one(&mut *transaction).await?;
        for row in rows(&lines) {
            sqlx::query("INSERT INTO audit VALUES ($1, $2, $3)")
                .bind(start)
                .bind(clock::now())
                .bind(row)
                .execute(&mut *transaction)
                .await?;
            start += row.len() as i64;
        }
        transaction.commit().await?;
        Ok(!is_newest || shipped + AT_ONCE < length)
    }
}

fn rows(mut lines: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let end = lines
            .as_bytes()
            .get(ROW..)
            .and_then(|rest| memchr::memchr(b'\n', rest))
            .map_or(lines.len(), |at| ROW + at + 1);
        let row;
        (row, lines) = lines.split_at_checked(end).filter(|(row, _)| !row.is_empty())?;
        Some(row)
    })
}

impl Unshipped {
    /// Some whole lines, and where they end.
    fn lines(&self) -> Result<(String, u64)> {
        let mut bytes = vec![0; AT_ONCE.min(self.length - self.shipped) as usize];
        self.file.read_exact_at(&mut bytes, self.shipped)?;
        // Only the very last line may still be on its way.
        let is_last = self.is_newest && self.shipped + AT_ONCE >= self.length;
        bytes.truncate(memchr::memrchr(b'\n', &bytes).map_or(if is_last { 0 } else { bytes.len() }, |last| last + 1));
        // A crash can leave zeros or half a character, and PostgreSQL takes neither.
        Ok((String::from_utf8_lossy(&bytes).replace('\0', " "), self.shipped + bytes.len() as u64))
    }
}
