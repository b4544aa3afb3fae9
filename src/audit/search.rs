//! Reading the audit log back, the newest record first.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use memchr::memmem::Finder;
use schemars::JsonSchema;
use serde::Serialize;

use super::files::Files;
use crate::home::Home;
use crate::policy::Fields;
use crate::store::Store;

/// How much of the log is read at once. No record is as long.
const WINDOW: u64 = 1 << 20;
const ROWS: i64 = 16;
/// How long one page looks for its records.
const PATIENCE: Duration = Duration::from_millis(50);

#[derive(Default, Serialize, JsonSchema)]
pub struct Page {
    pub records: Vec<Fields>,
    /// Where each of them ends.
    #[serde(skip)]
    pub offsets: Vec<u64>,
    /// `before` for the next page.
    pub next: Option<u64>,
    /// `after` for what is written from now on.
    end: u64,
}

/// All the records that a node can read: its own, or those of all nodes in a shared store.
pub struct Log {
    files: Files,
    shared: Option<Arc<Store>>,
}

impl Log {
    pub fn new(home: &Home, store: &Arc<Store>) -> Self {
        Self { files: Files::of(home), shared: store.is_shared().then(|| store.clone()) }
    }

    /// Up to `limit` records that lie `within` these offsets and have the `wanted` fields. Blocks.
    pub fn search(&self, within: Range<u64>, limit: usize, wanted: &[(&str, String)]) -> Result<Page> {
        let needle = |(field, value): &(&str, String)| {
            Finder::new(&format!("\"{field}\":{}", serde_json::json!(value))).into_owned()
        };
        let (needles, deadline): (Vec<_>, _) = (wanted.iter().map(needle).collect(), Instant::now() + PATIENCE);
        let may_fit = |text: &[u8]| needles.iter().all(|needle| needle.find(text).is_some());
        let fits =
            |record: &Fields| wanted.iter().all(|(field, value)| record.get(*field).is_some_and(|own| own == value));

        let (mut page, mut newest, mut end) = (Page::default(), None, within.end);
        while page.records.len() < limit && (newest.is_none() || Instant::now() < deadline) {
            let (start, lines) = self.lines_before(end)?;
            end = start + lines.len() as u64;
            // A log that has been emptied starts afresh.
            let floor = if within.start > *newest.get_or_insert(end) { 0 } else { within.start };
            let may_hold_some = may_fit(&lines);
            for line in lines_backwards(&lines).take_while(|_| may_hold_some) {
                if end <= floor || page.records.len() == limit {
                    break;
                }
                end -= line.len() as u64;
                if let Some(record) = may_fit(line).then(|| serde_json::from_slice(line).ok()).flatten().filter(fits) {
                    page.records.push(record);
                    page.offsets.push(end + line.len() as u64);
                }
            }
            end = if may_hold_some { end } else { start };
            page.next = Some(end).filter(|end| *end > floor && !lines.is_empty());
            if page.next.is_none() {
                break;
            }
        }
        Ok(Page { end: newest.unwrap_or_default(), ..page })
    }

    /// The line that ends at this offset. Blocks.
    pub fn line_before(&self, end: u64) -> Result<Option<String>> {
        let (start, lines) = self.lines_before(end)?;
        Ok(lines_backwards(&lines)
            .next()
            .filter(|_| start + lines.len() as u64 == end)
            .and_then(|line| String::from_utf8(line.into()).ok()))
    }

    /// Some of the last whole lines that end by this offset, and where they start. None only if there are none.
    fn lines_before(&self, end: u64) -> Result<(u64, Vec<u8>)> {
        let (start, mut lines) = match &self.shared {
            Some(store) => store.runtime.block_on(from_store(store, end))?,
            None => from_files(&self.files, end)?,
        };
        lines.truncate(end.saturating_sub(start).min(lines.len() as u64) as usize);
        Ok((start, lines))
    }

    pub async fn forget_before(&self, time: i64) -> Result<()> {
        if let Some(store) = &self.shared {
            sqlx::query("DELETE FROM audit WHERE at < $1").bind(time).execute(&store.db).await?;
        }
        Ok(self.files.forget_before(time)?)
    }
}

async fn from_store(store: &Store, end: u64) -> Result<(u64, Vec<u8>)> {
    let query = sqlx::query_as("SELECT start, lines FROM audit WHERE start < $1 ORDER BY start DESC LIMIT $2");
    let rows: Vec<(i64, String)> = query.bind(end.min(i64::MAX as u64) as i64).bind(ROWS).fetch_all(&store.db).await?;
    // Retention goes by the nodes' clocks, so it can leave a gap.
    let rows =
        rows.chunk_by(|(later, _), (start, lines)| start + lines.len() as i64 == *later).next().unwrap_or_default();
    Ok((
        rows.last().map_or(0, |(start, _)| *start as u64),
        Vec::from_iter(rows.iter().rev().map(|(_, lines)| lines.as_bytes())).concat(),
    ))
}

fn from_files(files: &Files, end: u64) -> Result<(u64, Vec<u8>)> {
    for part in files.parts()?.rev() {
        let part = part?;
        let end = end.clamp(part.span.start, part.span.end);
        let start = end.saturating_sub(WINDOW).max(part.span.start);
        let mut window = vec![0; (end - start) as usize];
        part.file.read_exact_at(&mut window, start - part.span.start)?;
        // The last line may still be on its way, and the first may be the end of a longer one.
        window.truncate(memchr::memrchr(b'\n', &window).map_or(0, |last| last + 1));
        let first = memchr::memchr(b'\n', &window)
            .map(|end| end + 1)
            .filter(|first| start > part.span.start && *first < window.len());
        if !window.is_empty() {
            window.drain(..first.unwrap_or(0));
            return Ok((start + first.unwrap_or(0) as u64, window));
        }
    }
    Ok((0, Vec::new()))
}

fn lines_backwards(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let start = memchr::memrchr(b'\n', text.split_last()?.1).map_or(0, |end| end + 1);
        text.split_off(start..)
    })
}
