//! Scrubbing a stream. Chunks wait, whole and uncopied, until enough has followed them to show that no match starts
//! in them. What waits, and for how long, depends on lengths and line ends and never on the secret's bytes: otherwise
//! a streaming echo would let an agent guess it byte by byte.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use tokio::time::{Instant, Sleep, sleep_until};

use super::{Coding, Decoder, Scrubber};

const LONGEST_WAIT: Duration = Duration::from_millis(180);
/// How much is decompressed before other requests get a turn.
const DECODED_AT_ONCE: usize = 128 << 10;
/// Past this many bytes, a body may expand no more than deflate can make one.
const FREE_EXPANSION: u64 = 256 << 20;
const MOST_EXPANSION: u64 = 1100;
/// Padding that decodes to nothing would otherwise pile up.
const MOST_PACKED_WAITING: u64 = 4 << 20;

thread_local! {
    static DECODED: RefCell<Vec<u8>> = RefCell::new(vec![0; DECODED_AT_ONCE]);
}

/// Why a stream must end here.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Cut {
    #[error("it holds the credential where that cannot be masked")]
    Secret,
    #[error("its Content-Encoding is unknown, damaged or only a range, so it cannot be checked for the credential")]
    Unreadable,
}

pub struct Sieve {
    scrubber: Arc<Scrubber>,
    packed: Option<Box<Packed>>,
    queue: VecDeque<Waiting>,
    /// The end of the text so far, to find what a boundary splits.
    tail: Vec<u8>,
    /// Positions in the text: its end, and how much of it may go out.
    seen: u64,
    cleared: u64,
    timer: Option<Pin<Box<Sleep>>>,
    pub hits: usize,
}

struct Waiting {
    bytes: Bytes,
    /// Where the text that these bytes give away ends, once that is known.
    end: Option<u64>,
    due: Option<Instant>,
}

struct Packed {
    decoder: Decoder,
    /// The rest of the latest chunk, while it is being decoded.
    undecoded: Option<Bytes>,
    seen_before_chunk: u64,
    received: u64,
    passed_on: u64,
}

impl Sieve {
    /// A compressed stream is scanned as text and passed on as it came.
    pub fn new(scrubber: Arc<Scrubber>, coding: Option<Coding>) -> Self {
        let packed = coding.map(|coding| {
            Box::new(Packed {
                decoder: Decoder::new(coding),
                undecoded: None,
                seen_before_chunk: 0,
                received: 0,
                passed_on: 0,
            })
        });
        Self { scrubber, packed, queue: VecDeque::new(), tail: Vec::new(), seen: 0, cleared: 0, timer: None, hits: 0 }
    }

    pub fn scrubber(&self) -> &Arc<Scrubber> {
        &self.scrubber
    }

    /// Takes the next chunk. The sieve must not be busy.
    pub fn push(&mut self, mut bytes: Bytes) -> Result<(), Cut> {
        if let Some(packed) = &mut self.packed {
            packed.received += bytes.len() as u64;
            packed.seen_before_chunk = self.seen;
            if packed.received - packed.passed_on > MOST_PACKED_WAITING {
                return Err(Cut::Unreadable);
            }
            packed.undecoded = Some(bytes.clone());
            self.queue.push_back(Waiting { bytes, end: None, due: None });
            return self.work();
        }
        if self.scan(&bytes) {
            bytes = self.mask(&bytes)?;
        }
        self.queue.push_back(Waiting { bytes, end: Some(self.seen), due: None });
        self.clear_what_is_safe();
        Ok(())
    }

    /// Whether part of the latest chunk is still to be decoded, by calls to `work`.
    pub fn is_busy(&self) -> bool {
        self.packed.as_ref().is_some_and(|packed| packed.undecoded.is_some())
    }

    pub fn work(&mut self) -> Result<(), Cut> {
        let Some(mut packed) = self.packed.take() else { return Ok(()) };
        let result = DECODED.with_borrow_mut(|text| self.decode_some(&mut packed, text));
        self.packed = Some(packed);
        result
    }

    fn decode_some(&mut self, packed: &mut Packed, text: &mut [u8]) -> Result<(), Cut> {
        let Some(mut input) = packed.undecoded.take() else { return Ok(()) };
        let mut rest = &input[..];
        let written = packed.decoder.decode(&mut rest, text).map_err(|_| Cut::Unreadable)?;
        input.advance(input.len() - rest.len());
        if self.scan(text.get(..written).unwrap_or_default()) {
            self.hits += 1;
            return Err(Cut::Secret);
        }
        if self.seen > FREE_EXPANSION + MOST_EXPANSION * packed.received {
            return Err(Cut::Unreadable);
        }
        if written == text.len() {
            packed.undecoded = Some(input);
            return Ok(());
        }
        // Any new text completes the block that earlier chunks left open. The latest may have opened another.
        let known = match (packed.decoder.is_settled(), self.seen > packed.seen_before_chunk) {
            (true, _) => self.queue.len(),
            (false, true) => self.queue.len().saturating_sub(1),
            (false, false) => 0,
        };
        for waiting in self.queue.range_mut(..known).rev().take_while(|waiting| waiting.end.is_none()) {
            waiting.end = Some(self.seen);
        }
        self.clear_what_is_safe();
        Ok(())
    }

    /// Moves on past `text`, and says whether a match ends in it. If one does, `tail` holds what came before.
    fn scan(&mut self, text: &[u8]) -> bool {
        let (before, reach) = (self.tail.len(), self.scrubber.reach);
        self.seen += text.len() as u64;
        let across = before > 0 && {
            self.tail.extend_from_slice(text.get(..reach).unwrap_or(text));
            let found = self.scrubber.is_in(&self.tail);
            self.tail.truncate(before);
            found
        };
        let found = across || self.scrubber.is_in(text);
        if !found {
            self.remember(text);
        }
        found
    }

    fn remember(&mut self, text: &[u8]) {
        let reach = self.scrubber.reach;
        self.tail.drain(..(self.tail.len() + text.len()).saturating_sub(reach).min(self.tail.len()));
        self.tail.extend_from_slice(text.get(text.len().saturating_sub(reach)..).unwrap_or(text));
    }

    /// Joins all that waits with `latest`, and masks it. A match that began in bytes already sent cannot be.
    fn mask(&mut self, latest: &[u8]) -> Result<Bytes, Cut> {
        let waiting: usize = self.queue.iter().map(|waiting| waiting.bytes.len()).sum();
        let mut text = std::mem::take(&mut self.tail);
        text.truncate(text.len().saturating_sub(waiting));
        let sent = text.len();
        self.queue.drain(..).for_each(|waiting| text.extend_from_slice(&waiting.bytes));
        text.extend_from_slice(latest);
        let hits = self.scrubber.mask(&mut text);
        self.hits += hits.len();
        if hits.first().is_some_and(|hit| hit.start < sent) {
            return Err(Cut::Secret);
        }
        self.remember(&text);
        Ok(Bytes::from(text).slice(sent..))
    }

    fn clear_what_is_safe(&mut self) {
        let safe = if self.is_at_line_end() { self.seen } else { self.seen.saturating_sub(self.scrubber.reach as u64) };
        self.cleared = self.cleared.max(safe);
    }

    pub fn is_at_line_end(&self) -> bool {
        self.tail.last() == Some(&b'\n')
    }

    /// A message ended, so nothing need wait. The search goes on across it.
    pub fn end_message(&mut self) {
        self.cleared = self.seen;
    }

    /// The stream ended.
    pub fn finish(&mut self) -> Result<(), Cut> {
        self.end_message();
        if self.queue.back().is_some_and(|last| last.end.is_none()) { Err(Cut::Unreadable) } else { Ok(()) }
    }

    /// The next chunk that may go out.
    pub fn pop(&mut self) -> Option<Bytes> {
        let Waiting { bytes, .. } =
            self.queue.pop_front_if(|first| first.end.is_some_and(|end| end <= self.cleared))?;
        if let Some(packed) = &mut self.packed {
            packed.passed_on += bytes.len() as u64;
        }
        Some(bytes)
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// All that waits, unchecked: for a caller that scrubs the body whole.
    pub fn take_unchecked(&mut self) -> impl Iterator<Item = Bytes> {
        self.queue.drain(..).map(|waiting| waiting.bytes)
    }

    /// Call while the source has nothing. Ready once a chunk has waited long enough and is cleared. The wait counts
    /// from the source's pause, so that a client cannot bring it about by reading slowly.
    pub fn poll_patience(&mut self, cx: &mut Context) -> Poll<()> {
        let now = Instant::now();
        for waiting in self.queue.iter_mut().rev().take_while(|waiting| waiting.due.is_none()) {
            waiting.due = Some(now + LONGEST_WAIT);
        }
        let Some(Waiting { end: Some(end), due: Some(due), .. }) = self.queue.front() else { return Poll::Pending };
        // The timer is moved only when it rings, which a fast stream spares once for every chunk.
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(*due)));
        ready!(timer.as_mut().poll(cx));
        if timer.deadline() < *due {
            timer.as_mut().reset(*due);
            ready!(timer.as_mut().poll(cx));
        }
        self.cleared = self.cleared.max(*end);
        Poll::Ready(())
    }
}
