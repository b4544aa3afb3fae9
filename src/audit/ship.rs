//! Copying this node's audit log to a shared store, each line once. The file is the buffer while the store is away.

use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::task::spawn_blocking;

use super::files::Files;
use crate::clock;
use crate::crypto::new_id;
use crate::home::{Home, PRIVATE, write_atomically};
use crate::store::Store;

const EVERY: Duration = Duration::from_millis(200);
/// No record is as long.
const AT_ONCE: u64 = 4 << 20;
/// A row ends at the first line end past this.
const ROW: usize = 64 << 10;

pub struct Shipper {
    store: Arc<Store>,
    files: Files,
    node: String,
    /// Whether the lines also go to standard output.
    prints: bool,
}

impl Shipper {
    pub fn new(home: &Home, store: Arc<Store>, prints: bool) -> Result<Self> {
        let path = home.state("node.id");
        if !path.exists() {
            write_atomically(&path, new_id("node").as_bytes(), PRIVATE)?;
        }
        Ok(Self { store, files: Files::of(home), node: fs::read_to_string(path)?, prints })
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
        while self.ship().await? {}
        Ok(())
    }

    /// Whether there may be more.
    async fn ship(&self) -> Result<bool> {
        let query = sqlx::query_scalar("SELECT length FROM shipped WHERE node = $1").bind(&self.node);
        let (shipped, files): (i64, _) = (query.fetch_optional(&self.store.db).await?.unwrap_or(0), self.files.clone());
        let Some((lines, end, has_more)) = spawn_blocking(move || lines_after(&files, shipped as u64)).await?? else {
            return Ok(false);
        };

        let mut transaction = self.store.db.begin().await?;
        // A commit whose answer was lost may have landed since.
        let query = sqlx::query(
            "INSERT INTO shipped VALUES ($1, $2) ON CONFLICT (node) DO UPDATE SET length = $2 WHERE shipped.length = $3",
        );
        if query.bind(&self.node).bind(end as i64).bind(shipped).execute(&mut *transaction).await?.rows_affected() == 0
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
        if self.prints {
            spawn_blocking(move || std::io::stdout().write_all(lines.as_bytes())).await??;
        }
        Ok(has_more)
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

/// Some whole lines, where they end, and whether others follow.
fn lines_after(files: &Files, offset: u64) -> Result<Option<(String, u64, bool)>> {
    let (mut unshipped, mut length) = (None, None);
    for part in files.parts()?.rev() {
        let part = part?;
        // A log that is shorter than what has been shipped was emptied by hand, and starts afresh.
        let is_fresh = *length.get_or_insert(part.span.end) < offset;
        if part.span.end > offset || is_fresh {
            unshipped = Some((if is_fresh { part.span.start } else { part.span.start.max(offset) }, part))
                .filter(|(start, part)| *start < part.span.end)
                .or(unshipped);
        } else {
            break;
        }
    }
    let Some((start, part)) = unshipped else { return Ok(None) };
    let mut bytes = vec![0; AT_ONCE.min(part.span.end - start) as usize];
    part.file.read_exact_at(&mut bytes, start - part.span.start)?;
    let is_last = Some(start + bytes.len() as u64) == length;
    // Only the newest line may still be on its way.
    bytes.truncate(memchr::memrchr(b'\n', &bytes).map_or(if is_last { 0 } else { bytes.len() }, |last| last + 1));
    // A crash can leave zeros or half a character, and PostgreSQL takes neither.
    let text = String::from_utf8_lossy(&bytes).replace('\0', " ");
    Ok((!bytes.is_empty()).then_some((text, start + bytes.len() as u64, !is_last)))
}
