//! A response's body on its way to the client.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;

use super::exchange::Exchange;
use super::listing::Listing;
use super::upload::Attempt;
use crate::net::{Download, Pooled};
use crate::refusal::Code;
use crate::scrub::{Cut, Sieve};

/// How much of a body may be read before its head goes out.
const GATHERED: usize = 256 << 10;

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Broken {
    #[error("it broke off")]
    Origin,
    #[error(transparent)]
    Cut(#[from] Cut),
    #[error("it is no longer allowed")]
    Stopped,
}

impl Broken {
    /// What the audit record calls it.
    pub fn note(self, exchange: &Exchange) {
        let name = if matches!(self, Self::Cut(_)) { "response_cut" } else { Code::UpstreamFailed.name() };
        exchange.notes.lock().error.get_or_insert(name);
    }
}

pub struct Reply {
    exchange: Arc<Exchange>,
    whole: Bytes,
    relay: Option<Box<Relay>>,
    listing: Option<Box<Listing>>,
    sent: u64,
    broken: Option<Broken>,
}

impl Reply {
    pub fn whole(exchange: Arc<Exchange>, whole: Bytes) -> Self {
        Self { exchange, whole, relay: None, listing: None, sent: 0, broken: None }
    }

    pub fn relayed(exchange: Arc<Exchange>, relay: Relay) -> Self {
        Self { exchange, whole: Bytes::new(), relay: Some(Box::new(relay)), listing: None, sent: 0, broken: None }
    }

    pub fn through(mut self, listing: Option<Listing>) -> Self {
        self.listing = listing.map(Box::new);
        self
    }

    fn poll_next(&mut self, cx: &mut Context) -> Poll<Result<Option<Frame<Bytes>>, Broken>> {
        loop {
            let frame = ready!(self.poll_origin(cx))?;
            let Some(listing) = &mut self.listing else { return Poll::Ready(Ok(frame)) };
            let bytes = match frame.map(Frame::into_data) {
                Some(Ok(bytes)) => listing.take(&self.exchange, bytes),
                _ if listing.is_empty() => return Poll::Ready(Ok(None)),
                _ => listing.finish(&self.exchange),
            };
            if !bytes.is_empty() {
                return Poll::Ready(Ok(Some(Frame::data(bytes))));
            }
        }
    }

    fn poll_origin(&mut self, cx: &mut Context) -> Poll<Result<Option<Frame<Bytes>>, Broken>> {
        let Some(relay) = &mut self.relay else {
            return Poll::Ready(Ok(Some(std::mem::take(&mut self.whole))
                .filter(|whole| !whole.is_empty())
                .map(Frame::data)));
        };
        self.exchange.check_not_stopped().map_err(|_| Broken::Stopped)?;
        match relay.poll_next(cx) {
            Poll::Pending => self.exchange.poll_stopped(cx).map(|_| Err(Broken::Stopped)),
            next => next,
        }
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = Broken;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        if let Some(broken) = self.broken {
            return Poll::Ready(Some(Err(broken)));
        }
        match ready!(self.poll_next(cx)) {
            Ok(frame) => {
                self.sent += frame.as_ref().and_then(Frame::data_ref).map_or(0, |bytes| bytes.len() as u64);
                Poll::Ready(frame.map(Ok))
            }
            // hyper drops what it has buffered when a body fails, so it gets one turn to write that out first.
            Err(broken) => {
                broken.note(&self.exchange);
                self.broken = Some(broken);
                cx.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.broken.is_none()
            && self.listing.as_ref().is_none_or(|listing| listing.is_empty())
            && self.relay.as_ref().map_or(self.whole.is_empty(), |relay| relay.is_over())
    }

    fn size_hint(&self) -> SizeHint {
        let left =
            self.relay.as_ref().map_or(Some(self.whole.len() as u64), |relay| relay.length?.checked_sub(self.sent));
        left.filter(|_| self.listing.is_none()).map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        let finished = self.is_end_stream() || self.size_hint().exact() == Some(0);
        let mut notes = self.exchange.notes.lock();
        notes.finished = finished;
        notes.bytes_down += self.sent;
        notes.scrubbed += self.relay.as_ref().and_then(|relay| relay.sieve.as_ref()).map_or(0, |sieve| sieve.hits);
    }
}

/// The origin's body, through a sieve if the request carried a credential.
pub struct Relay {
    source: Download,
    connection: Option<Pooled<Attempt>>,
    length: Option<u64>,
    received: usize,
    sieve: Option<Sieve>,
    grpc: Option<GrpcMessages>,
    /// Without a sieve, the chunks between source and client.
    unsieved: VecDeque<Bytes>,
    trailers: Option<HeaderMap>,
    ended: bool,
}

impl Relay {
    pub fn new(
        source: Download,
        connection: Pooled<Attempt>,
        sieve: Option<Sieve>,
        is_grpc: bool,
        keeps_length: bool,
    ) -> Self {
        let length = source.size_hint().exact().filter(|_| keeps_length);
        let grpc = is_grpc.then(GrpcMessages::default);
        let mut relay = Self {
            source,
            connection: Some(connection),
            length,
            received: 0,
            sieve,
            grpc,
            unsieved: VecDeque::new(),
            trailers: None,
            ended: false,
        };
        if relay.source.is_end_stream() {
            relay.release_connection();
        }
        relay
    }

    fn is_over(&self) -> bool {
        self.ended
            && self.trailers.is_none()
            && self.unsieved.is_empty()
            && self.sieve.as_ref().is_none_or(Sieve::is_empty)
    }

    fn poll_next(&mut self, cx: &mut Context) -> Poll<Result<Option<Frame<Bytes>>, Broken>> {
        loop {
            if let Some(bytes) = self.unsieved.pop_front().or_else(|| self.sieve.as_mut()?.pop()) {
                return Poll::Ready(Ok(Some(Frame::data(bytes))));
            }
            if self.ended {
                return Poll::Ready(Ok(self.trailers.take().map(Frame::trailers)));
            }
            if self.poll_fill(cx)?.is_pending() {
                ready!(
                    self.sieve
                        .as_mut()
                        .filter(|sieve| !sieve.is_busy())
                        .map_or(Poll::Pending, |sieve| sieve.poll_patience(cx))
                );
            }
        }
    }

    /// Takes one step: a frame from the source, or some decoding.
    fn poll_fill(&mut self, cx: &mut Context) -> Poll<Result<(), Broken>> {
        match &mut self.sieve {
            Some(sieve) if sieve.is_busy() => sieve.work()?,
            _ => match ready!(Pin::new(&mut self.source).poll_frame(cx))
                .transpose()
                .map_err(|_| Broken::Origin)?
                .map(Frame::into_data)
            {
                Some(Ok(bytes)) => self.take(bytes)?,
                Some(Err(frame)) => return Poll::Ready(self.finish(frame.into_trailers().ok())),
                None => return Poll::Ready(self.finish(None)),
            },
        }
        if self.sieve.as_ref().is_some_and(Sieve::is_busy) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(if self.source.is_end_stream() { self.finish(None) } else { Ok(()) })
    }

    fn take(&mut self, bytes: Bytes) -> Result<(), Cut> {
        self.received += bytes.len();
        let Some(sieve) = &mut self.sieve else {
            self.unsieved.push_back(bytes);
            return Ok(());
        };
        let ends_message = self.grpc.as_mut().map_or(Ok(false), |messages| messages.pass(&bytes))?;
        sieve.push(bytes)?;
        if ends_message {
            sieve.end_message();
        }
        Ok(())
    }

    fn finish(&mut self, mut trailers: Option<HeaderMap>) -> Result<(), Broken> {
        if let Some(sieve) = &mut self.sieve {
            sieve.finish()?;
            sieve.hits += trailers.as_mut().map_or(0, |trailers| sieve.scrubber().scrub_headers(trailers));
        }
        self.trailers = trailers;
        self.release_connection();
        Ok(())
    }

    fn release_connection(&mut self) {
        self.ended = true;
        self.connection.take().into_iter().for_each(Pooled::release);
    }

    /// Reads ahead, passing nothing on: to the end of a small body, or to the first whole line of an open-ended one.
    pub async fn gather(&mut self) -> Result<(), Broken> {
        let has_line = |relay: &Self| relay.length.is_none() && relay.sieve.as_ref().is_some_and(Sieve::is_at_line_end);
        while !self.ended && self.received < GATHERED && !has_line(self) {
            poll_fn(|cx| self.poll_fill(cx)).await?;
        }
        Ok(())
    }

    /// The body as it came, if none of it has been passed on. `None` if it breaks off or is over `limit`.
    pub async fn read_unchecked(mut self, limit: usize) -> Option<Vec<u8>> {
        let mut whole = self.sieve.iter_mut().flat_map(Sieve::take_unchecked).collect::<Vec<_>>().concat();
        while let Some(frame) = self.source.frame().await {
            whole.extend_from_slice(frame.ok()?.data_ref().map_or(&[], |bytes| bytes));
            if whole.len() > limit {
                return None;
            }
        }
        self.release_connection();
        Some(whole)
    }
}

/// Follows gRPC's framing: a flag byte, four bytes of length, the message.
#[derive(Default)]
struct GrpcMessages {
    prefix: Vec<u8>,
    left: usize,
}

impl GrpcMessages {
    /// Whether `bytes` end where a message does.
    fn pass(&mut self, mut bytes: &[u8]) -> Result<bool, Cut> {
        const COMPRESSED: u8 = 1;
        loop {
            let skipped = self.left.min(bytes.len());
            self.left -= skipped;
            let Some([next, rest @ ..]) = bytes.get(skipped..) else {
                return Ok(self.left == 0 && self.prefix.is_empty());
            };
            self.prefix.push(*next);
            bytes = rest;
            match self.prefix[..] {
                [flags] if flags & COMPRESSED != 0 => return Err(Cut::Unreadable),
                [_, a, b, c, d] => {
                    self.left = u32::from_be_bytes([a, b, c, d]) as usize;
                    self.prefix.clear();
                }
                _ => {}
            }
        }
    }
}
