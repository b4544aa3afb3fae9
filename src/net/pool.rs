//! Connections to origins, shared by all the clients of one worker.

use std::error::Error;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::FutureExt;
use futures_util::future::{Either, select};
use http::{Request, Response};
use http_body::Body;
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{BoxError, Destination, Dialer, Io, Window};
use crate::quota::{Claim, Quota};
use crate::refusal::{Code, Refusal};

/// Under the five seconds after which Node and Apache close an idle connection.
const HTTP1_IDLE: Duration = Duration::from_secs(4);
const HTTP2_IDLE: Duration = Duration::from_secs(50);
/// For a connection that no request uses any more.
const LONGEST_STALL: Duration = Duration::from_secs(2);
const IDLE_PER_DESTINATION: usize = 256;
const STREAMS_PER_CONNECTION: usize = 100;
const RESPONSE_HEAD: u32 = 256 << 10;

pub struct Pool<B> {
    dialer: Arc<Dialer>,
    destinations: Mutex<HashMap<Destination, Arc<Connections<B>>>>,
}

struct Connections<B> {
    open: Mutex<Open<B>>,
    /// Held while dialling an origin that may speak HTTP/2, so that a burst of requests shares one connection.
    dialling: tokio::sync::Mutex<()>,
}

struct Open<B> {
    idle: Vec<(Exclusive<B>, Instant)>,
    shared: Vec<Shared<B>>,
    speaks_http1: bool,
}

struct Exclusive<B> {
    sender: http1::SendRequest<B>,
    /// Dropping it tells the connection's task that nobody waits for it.
    _wanted: oneshot::Sender<()>,
}

struct Shared<B> {
    sender: http2::SendRequest<B>,
    window: Window,
    streams: Quota,
    origins_limit: Arc<AtomicUsize>,
    /// Since the first sweep that found it unused.
    idle_since: Option<Instant>,
}

/// One request's use of a connection. It lasts until the response has been read.
pub struct Pooled<B> {
    sender: Sender<B>,
    home: Arc<Connections<B>>,
    pub reused: bool,
    pub reusable: bool,
}

enum Sender<B> {
    Http1(Exclusive<B>),
    Http2 { sender: http2::SendRequest<B>, streams: Quota, _stream: Option<Claim> },
}

pub struct Failure {
    pub error: hyper::Error,
    /// The origin has certainly not acted on the request.
    pub unprocessed: bool,
}

impl<B: Body<Data = Bytes, Error = BoxError> + Send + Unpin + 'static> Pool<B> {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, destinations: Mutex::default() }
    }

    pub async fn get(&self, to: &Destination, window: Window) -> Result<Pooled<B>, Refusal> {
        let home = self.connections(to);
        match home.reuse(window) {
            Some(pooled) => Ok(pooled),
            None => Box::pin(self.dial_in_turn(to, window, home)).await,
        }
    }

    async fn dial_in_turn(
        &self,
        to: &Destination,
        window: Window,
        home: Arc<Connections<B>>,
    ) -> Result<Pooled<B>, Refusal> {
        let speaks_http1 = || home.open.lock().speaks_http1;
        // The wait is short, so that a dead origin does not fail its requests one time-out after another.
        let turn = tokio::time::timeout(Duration::from_secs(1), home.dialling.lock()).await;
        if let Some(pooled) = home.reuse(window) {
            return Ok(pooled);
        }
        let _turn = turn.ok().filter(|_| !speaks_http1());
        self.dial(to, Some(window)).await
    }

    /// A connection that nothing has used yet. Without a `window` it is HTTP/1.1.
    pub async fn dial(&self, to: &Destination, window: Option<Window>) -> Result<Pooled<B>, Refusal> {
        let (io, h2) = self.dialer.http(to, window.is_some()).await?;
        let home = self.connections(to);
        let sender = match window.filter(|_| h2) {
            Some(window) => home.start_http2(io, window).await,
            None => start_http1(io).await,
        };
        let sender = sender.map_err(|error| {
            Refusal::new(Code::UpstreamFailed, format!("{} did not start HTTP: {error}. A retry may work.", to.origin))
        })?;
        if window.is_some() {
            home.open.lock().speaks_http1 = !h2;
        }
        Ok(Pooled { sender, home, reused: false, reusable: true })
    }

    fn connections(&self, to: &Destination) -> Arc<Connections<B>> {
        let mut destinations = self.destinations.lock();
        if let Some(known) = destinations.get(to) {
            return known.clone();
        }
        let open = Mutex::new(Open { idle: Vec::new(), shared: Vec::new(), speaks_http1: false });
        let connections = Arc::new(Connections { open, dialling: Default::default() });
        destinations.insert(to.clone(), connections.clone());
        connections
    }

    /// Closes what has been idle for too long, or all that is idle if more than `most` connections are.
    pub fn sweep(&self, most: usize) {
        let mut destinations = self.destinations.lock();
        let mut kept = 0;
        let mut keep = |fresh: bool| {
            kept += usize::from(fresh);
            fresh && kept <= most
        };
        destinations.retain(|_, connections| {
            let mut open = connections.open.lock();
            open.idle.retain(|(idle, since)| keep(!idle.sender.is_closed() && since.elapsed() < HTTP1_IDLE));
            open.shared.retain_mut(|shared| {
                !shared.sender.is_closed()
                    && (shared.streams.used() > 0
                        || keep(shared.idle_since.get_or_insert_with(Instant::now).elapsed() < HTTP2_IDLE))
            });
            !open.idle.is_empty() || !open.shared.is_empty() || Arc::strong_count(connections) > 1
        });
    }
}

impl<B: Body<Data = Bytes, Error = BoxError> + Send + Unpin + 'static> Connections<B> {
    fn reuse(self: &Arc<Self>, window: Window) -> Option<Pooled<B>> {
        let mut open = self.open.lock();
        let stream = open
            .shared
            .iter_mut()
            .filter(|shared| shared.window == window && shared.sender.is_ready())
            .find_map(Shared::stream);
        let sender = stream.or_else(|| {
            // One that is not ready is still sending a body that its origin answered early.
            let ready = open.idle.iter().rposition(|(idle, _)| idle.sender.is_ready())?;
            Some(Sender::Http1(open.idle.remove(ready).0))
        })?;
        Some(Pooled { sender, home: self.clone(), reused: true, reusable: true })
    }

    async fn start_http2(&self, io: Io, window: Window) -> hyper::Result<Sender<B>> {
        let (sender, mut connection) = http2::Builder::new(TokioExecutor::new())
            .initial_stream_window_size(window.bytes())
            // Room for every stream's window, so that one agent's stalled reader cannot hold up another's.
            .initial_connection_window_size(window.bytes() * (STREAMS_PER_CONNECTION as u32 + 1))
            .max_frame_size(256 << 10)
            .max_header_list_size(RESPONSE_HEAD)
            // A connection that died unnoticed would hang every request that shares it. gRPC servers allow no more.
            .timer(TokioTimer::new())
            .keep_alive_interval(Duration::from_secs(300))
            .handshake(TokioIo::new(io))
            .await?;
        let origins_limit = Arc::new(AtomicUsize::new(STREAMS_PER_CONNECTION));
        let limit = origins_limit.clone();
        tokio::spawn(poll_fn(move |cx| {
            limit.store(connection.current_max_send_streams(), Relaxed);
            connection.poll_unpin(cx)
        }));
        let streams = Quota::default();
        let first = Sender::Http2 { sender: sender.clone(), _stream: streams.take_one(1), streams: streams.clone() };
        self.open.lock().shared.push(Shared { sender, window, streams, origins_limit, idle_since: None });
        Ok(first)
    }
}

async fn start_http1<B: Body<Data = Bytes, Error = BoxError> + Send + 'static>(io: Io) -> hyper::Result<Sender<B>> {
    let mut builder = http1::Builder::new();
    builder.preserve_header_case(true).title_case_headers(true).max_header_size(RESPONSE_HEAD as usize);
    let (sender, connection) = builder.handshake(TokioIo::new(io)).await?;
    let (wanted, unwanted) = oneshot::channel();
    tokio::spawn(async move {
        if let Either::Right((_, connection)) = select(pin!(connection.with_upgrades()), unwanted).await {
            until_stalled(connection).await;
        }
    });
    Ok(Sender::Http1(Exclusive { sender, _wanted: wanted }))
}

/// hyper sends what is left of a request before it closes, which never ends if the origin has stopped reading.
async fn until_stalled(mut connection: impl Future + Unpin) {
    let mut stall = pin!(tokio::time::sleep(LONGEST_STALL));
    poll_fn(|cx| {
        if connection.poll_unpin(cx).is_ready() || stall.poll_unpin(cx).is_ready() {
            return Poll::Ready(());
        }
        stall.as_mut().reset(tokio::time::Instant::now() + LONGEST_STALL);
        stall.poll_unpin(cx)
    })
    .await;
}

impl<B> Shared<B> {
    fn stream(&mut self) -> Option<Sender<B>> {
        let stream = self.streams.take_one(self.origins_limit.load(Relaxed).min(STREAMS_PER_CONNECTION))?;
        self.idle_since = None;
        Some(Sender::Http2 { sender: self.sender.clone(), streams: self.streams.clone(), _stream: Some(stream) })
    }
}

impl<B: Body + 'static> Pooled<B> {
    pub fn is_http2(&self) -> bool {
        matches!(self.sender, Sender::Http2 { .. })
    }

    pub async fn send(&mut self, request: Request<B>) -> Result<Response<Incoming>, Failure> {
        match &mut self.sender {
            Sender::Http1(Exclusive { sender, .. }) => sender.try_send_request(request).await.map_err(Failure::from),
            Sender::Http2 { sender, streams, .. } => sender.try_send_request(request).await.map_err(|error| {
                let failure = Failure::from(error);
                if !failure.error.is_user() && h2_cause(&failure.error).is_none_or(|cause| !cause.is_reset()) {
                    self.home.open.lock().shared.retain(|shared| !shared.streams.is(streams));
                }
                failure
            }),
        }
    }

    /// Offers the connection to the next request. Without this, an HTTP/1.1 connection closes.
    pub fn release(self) {
        if let Sender::Http1(sender) = self.sender
            && self.reusable
        {
            let mut open = self.home.open.lock();
            if open.idle.len() < IDLE_PER_DESTINATION {
                open.idle.push((sender, Instant::now()));
            }
        }
    }
}

impl<B> From<TrySendError<Request<B>>> for Failure {
    fn from(mut error: TrySendError<Request<B>>) -> Self {
        let unsent = error.take_message().is_some();
        let error = error.into_error();
        // RFC 9113, section 8.7: streams that a GOAWAY passes over, and refused ones, were not processed.
        let passed_over = h2_cause(&error).is_some_and(|cause| {
            cause.is_remote() && (cause.is_go_away() || cause.reason() == Some(h2::Reason::REFUSED_STREAM))
        });
        Self { error, unprocessed: unsent || passed_over }
    }
}

fn h2_cause(error: &hyper::Error) -> Option<&h2::Error> {
    error.source()?.downcast_ref()
}
