//! The secrets that tests store, and the search for them wherever they must never appear.

use std::path::Path;
use std::pin::Pin;
use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Context, Poll, ready};
use std::{fs, io};

use aho_corasick::AhoCorasick;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{base64, lossy};

/// Stored as `API_KEY` in every home that serves.
pub const SECRET: &str = "canary-7f3a9c41d2e85b60";
pub const OTHER_SECRET: &str = "second-51be07c9a4d3f826";
/// Changes under URL and JSON escaping.
pub const AWKWARD_SECRET: &str = "awk/ward+9d41=c7e2&b805\"f";

static FORMS: LazyLock<AhoCorasick> = LazyLock::new(|| {
    let forms = [SECRET, OTHER_SECRET, AWKWARD_SECRET].into_iter().flat_map(|secret| {
        // Whole groups of three bytes encode alike wherever they stand, so this covers each alignment.
        let aligned = (0..3).map(|skip| base64(&secret[skip..][..(secret.len() - skip) / 3 * 3]));
        aligned.chain([secret.to_owned()])
    });
    AhoCorasick::new(forms).unwrap()
});

pub fn mask(text: &str) -> String {
    "*".repeat(text.len())
}

/// Collects leaks, to be reported at the test's end: a panic in a background task would go unnoticed.
#[derive(Clone, Default)]
pub struct Canary(Arc<Mutex<Vec<String>>>);

impl Canary {
    pub fn inspect(&self, place: &str, bytes: &[u8]) {
        if let Some(hit) = FORMS.find(bytes) {
            let excerpt = &bytes[hit.start().saturating_sub(160)..hit.end()];
            self.0.lock().unwrap().push(format!("{place}: {:?}", lossy(excerpt)));
        }
    }

    pub fn inspect_tree(&self, path: &Path) {
        if path.is_dir() {
            fs::read_dir(path).unwrap().for_each(|entry| self.inspect_tree(&entry.unwrap().path()));
        } else if path.is_file() {
            self.inspect(&path.to_string_lossy(), &fs::read(path).unwrap());
        }
    }

    pub fn leaks(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }

    pub fn tap<T>(&self, stream: T) -> Tap<T> {
        Tap { stream, canary: self.clone(), recent: Vec::new() }
    }
}

/// Inspects all that is read from a stream, however the reads split it.
pub struct Tap<T> {
    stream: T,
    canary: Canary,
    recent: Vec<u8>,
}

impl<T: AsyncRead + Unpin> AsyncRead for Tap<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let tap = self.get_mut();
        let before = buf.filled().len();
        ready!(Pin::new(&mut tap.stream).poll_read(cx, buf))?;
        tap.recent.extend_from_slice(&buf.filled()[before..]);
        tap.canary.inspect("a client's socket", &tap.recent);
        tap.recent = tap.recent[tap.recent.len().saturating_sub(FORMS.max_pattern_len())..].to_vec();
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Tap<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[test]
fn the_canary_is_found_raw_and_in_base64_at_every_alignment() {
    let canary = Canary::default();
    canary.inspect("clean", mask(SECRET).as_bytes());
    canary.inspect("raw", SECRET.as_bytes());
    for prefix in ["", "a", "ab"] {
        canary.inspect("base64", base64(format!("{prefix}{SECRET}")).as_bytes());
    }
    assert_eq!(canary.leaks().len(), 4);
}

#[tokio::test]
async fn the_canary_is_found_across_reads() {
    use tokio::io::AsyncReadExt;

    let canary = Canary::default();
    let (front, back) = SECRET.as_bytes().split_at(9);
    canary.tap(front.chain(back)).read_to_end(&mut Vec::new()).await.unwrap();
    assert!(!canary.leaks().is_empty());
}

#[test]
#[should_panic(expected = "a secret leaked")]
fn a_secret_left_in_a_home_fails_the_test() {
    super::Home::new("").write("stray", SECRET);
}
