//! One client connection: what its requests share, and a view of its bytes from underneath hyper.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::exchange::Exchange;
use super::worker::Worker;
use crate::app::App;
use crate::audit::client_name;
use crate::lease::Lease;
use crate::net::{AddrRange, Io, Origin};
use crate::quota::Claim;
use crate::scrub::Scrubber;

/// How a listener knows its callers.
#[derive(Clone)]
pub enum Entrance {
    Token,
    Fixed { lease: Arc<Lease>, from: Arc<[AddrRange]> },
}

pub struct Link {
    pub worker: Arc<Worker>,
    pub client: SocketAddr,
    pub client_name: String,
    pub entrance: Entrance,
    /// Set once a CONNECT has been opened. Every later request belongs to that lease and origin.
    pub tunnel: OnceLock<Tunnel>,
    pub state: Mutex<State>,
}

pub struct Tunnel {
    pub lease: Arc<Lease>,
    pub origin: Origin,
    /// The TLS hello named another host.
    pub misnamed: bool,
}

#[derive(Default)]
pub struct State {
    /// The lease that this connection counts against; at first, none.
    pub seat: (Option<Arc<Lease>>, Option<Claim>),
    pub takeover: Option<Takeover>,
    pub requests: u64,
    pub in_flight: usize,
    /// hyper may still hold the end of a response.
    pub unflushed: bool,
    /// Between HTTP/1.1 requests, where hyper writes only to answer what it cannot parse.
    pub parsing_http1: bool,
    /// That bare answer was held back, so that a refusal can take its place.
    pub muted: bool,
    /// The bytes of the request head that is arriving.
    pub head: Vec<u8>,
    pub hung_up: bool,
    pub read: u64,
    pub written: u64,
}

/// What becomes of a connection once the answer to its latest request has gone out.
pub enum Takeover {
    Intercept(Arc<Lease>, Origin),
    Tunnel(Arc<Exchange>, Io),
    WebSocket(Arc<Exchange>, Io, Option<Arc<Scrubber>>),
}

impl Link {
    pub fn new(worker: Arc<Worker>, client: SocketAddr, entrance: &Entrance) -> Arc<Self> {
        let state =
            Mutex::new(State { seat: (None, worker.shared.strangers.take_one(usize::MAX)), ..State::default() });
        Arc::new(Self {
            worker,
            client,
            client_name: client_name(client),
            entrance: entrance.clone(),
            tunnel: OnceLock::new(),
            state,
        })
    }

    pub fn app(&self) -> &Arc<App> {
        &self.worker.shared.app
    }

    pub fn is_stranger(&self) -> bool {
        self.state.lock().seat.0.is_none()
    }
}

impl State {
    pub fn is_between_requests(&self) -> bool {
        self.in_flight == 0 && !self.unflushed
    }
}

/// A stream whose next bytes can be looked at, or put back.
pub struct Peekable {
    ahead: Bytes,
    io: Io,
}

impl Peekable {
    pub fn new(io: Io) -> Self {
        Self { ahead: Bytes::new(), io }
    }

    /// The next byte, or `None` at the end. It holds no buffer while it waits.
    pub async fn peek(&mut self) -> Option<u8> {
        if self.ahead.is_empty() {
            let read = poll_fn(|cx| {
                let mut space = [MaybeUninit::uninit(); 4096];
                let mut buffer = ReadBuf::uninit(&mut space);
                Pin::new(&mut self.io).poll_read(cx, &mut buffer).map_ok(|()| Bytes::copy_from_slice(buffer.filled()))
            });
            self.ahead = read.await.ok()?;
        }
        self.ahead.first().copied()
    }

    pub fn put_back(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.ahead = [bytes, &self.ahead].concat().into();
        }
    }
}

impl AsyncRead for Peekable {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, out: &mut ReadBuf) -> Poll<io::Result<()>> {
        if self.ahead.is_empty() {
            return Pin::new(&mut self.io).poll_read(cx, out);
        }
        let mut ahead = std::mem::take(&mut self.ahead);
        let taken = ahead.len().min(out.remaining());
        out.put_slice(ahead.get(..taken).unwrap_or_default());
        if taken < ahead.len() {
            ahead.advance(taken);
            self.ahead = ahead;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Peekable {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(mut self: Pin<&mut Self>, cx: &mut Context, parts: &[IoSlice]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

/// The client's stream, keeping its link's [`State`] up to date.
pub struct Wire {
    pub io: Peekable,
    pub link: Arc<Link>,
}

impl AsyncRead for Wire {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, out: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = out.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, out))?;
        let fresh = out.filled().get(before..).unwrap_or_default();
        let mut state = self.link.state.lock();
        state.read += fresh.len() as u64;
        state.hung_up |= fresh.is_empty() && out.remaining() > 0;
        if state.parsing_http1 && state.in_flight == 0 {
            let room = self.link.app().settings.limits.request_head.0.saturating_sub(state.head.len());
            state.head.extend_from_slice(fresh.get(..room).unwrap_or(fresh));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Wire {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(self: Pin<&mut Self>, cx: &mut Context, parts: &[IoSlice]) -> Poll<io::Result<usize>> {
        let Self { io, link } = self.get_mut();
        let mut state = link.state.lock();
        if state.parsing_http1 && state.is_between_requests() {
            state.muted = true;
            return Poll::Ready(Ok(parts.iter().map(|part| part.len()).sum()));
        }
        let written = ready!(Pin::new(io).poll_write_vectored(cx, parts))?;
        state.written += written as u64;
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.io).poll_flush(cx))?;
        self.link.state.lock().unflushed = false;
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
