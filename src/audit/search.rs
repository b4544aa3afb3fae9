//! Reading the audit log back, the newest record first.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use memchr::memmem::Finder;
use schemars::JsonSchema;
use serde::Serialize;

use crate::policy::Fields;

/// How much of the log is read at once. No record is as long.
const WINDOW: u64 = 1 << 20;
/// How long one page looks for its records.
const PATIENCE: Duration = Duration::from_millis(50);

#[derive(Default, Serialize, JsonSchema)]
pub struct Page {
    pub records: Vec<Fields>,
    /// Where each of them starts.
    #[serde(skip)]
    pub offsets: Vec<u64>,
    /// `before` for the next page.
    pub next: Option<u64>,
    /// `after` for what is written from now on.
    end: u64,
}

/// Up to `limit` records that lie `within` these offsets and have the `wanted` fields.
pub fn search(log: &Path, within: Range<u64>, limit: usize, wanted: &[(&str, String)]) -> io::Result<Page> {
    let file = match File::open(log) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Page::default()),
        file => file?,
    };
    let needle = |(field, value): &(&str, String)| {
        Finder::new(&format!("\"{field}\":{}", serde_json::json!(value))).into_owned()
    };
    let (needles, deadline): (Vec<_>, _) = (wanted.iter().map(needle).collect(), Instant::now() + PATIENCE);
    let may_fit = |text: &[u8]| needles.iter().all(|needle| needle.find(text).is_some());
    let fits = |record: &Fields| wanted.iter().all(|(field, value)| record.get(*field).is_some_and(|own| own == value));

    let mut end = within.end.min(file.metadata()?.len());
    let floor = if within.start > end { 0 } else { within.start };
    let (mut page, mut newest, mut window) = (Page::default(), None, Vec::new());
    while end > floor && page.records.len() < limit && (newest.is_none() || Instant::now() < deadline) {
        let (start, lines) = read_lines(&file, floor..end, &mut window)?;
        end = start + lines.len() as u64;
        newest.get_or_insert(end);
        if !may_fit(lines) {
            end = start;
            continue;
        }
        for line in lines_backwards(lines) {
            end -= line.len() as u64;
            if let Some(record) = may_fit(line).then(|| serde_json::from_slice(line).ok()).flatten().filter(fits) {
                page.records.push(record);
                page.offsets.push(end);
            }
            if page.records.len() == limit {
                break;
            }
        }
    }
    Ok(Page { next: Some(end).filter(|end| *end > floor), end: newest.unwrap_or(end), ..page })
}

/// The last whole lines `within`, and where they start.
fn read_lines<'a>(file: &File, within: Range<u64>, window: &'a mut Vec<u8>) -> io::Result<(u64, &'a [u8])> {
    let start = within.end.saturating_sub(WINDOW).max(within.start);
    window.resize((within.end - start) as usize, 0);
    file.read_exact_at(window, start)?;
    // The last line may still be on its way, and the first may be the end of a longer one.
    let whole = memchr::memrchr(b'\n', window).map_or(0, |last| last + 1);
    let first = memchr::memchr(b'\n', window)
        .map(|end| end + 1)
        .filter(|first| start > within.start && *first < whole)
        .unwrap_or(0);
    Ok((start + first as u64, window.get(first..whole).unwrap_or_default()))
}

fn lines_backwards(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let start = memchr::memrchr(b'\n', text.split_last()?.1).map_or(0, |end| end + 1);
        text.split_off(start..)
    })
}

pub fn line_at(log: &Path, offset: u64) -> io::Result<String> {
    let (mut file, mut line) = (File::open(log)?, String::new());
    file.seek(SeekFrom::Start(offset))?;
    BufReader::new(file.take(WINDOW)).read_line(&mut line).map(|_| line)
}
