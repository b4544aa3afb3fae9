//! Connections to origins, shared by all the clients of one worker.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use http::{Request, Response};
use http_body::Body;
use http_body_util::Either;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::linger::{self, Wanted};
use super::{BoxError, Destination, Dialer, Io, RESPONSE_HEAD, Window, http2};
use crate::aside::aside;
use crate::quota::{Claim, Quota};
use crate::refusal::{Code, Refusal};

/// Under the five seconds after which Node and Apache close an idle connection.
const HTTP1_IDLE: Duration = Duration::from_secs(4);
const HTTP2_IDLE: Duration = Duration::from_secs(50);
const IDLE_PER_DESTINATION: usize = 256;

/// The body of an origin's answer.
pub type Download = Either<Incoming, http2::Download>;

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
    shared: Vec<Shared>,
    speaks_http1: bool,
}

struct Exclusive<B> {
    sender: http1::SendRequest<B>,
    _wanted: Wanted,
}

struct Shared {
    connection: http2::Connection,
    window: Window,
    streams: Quota,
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
    Http2(http2::Connection, Claim),
}

pub struct Failure {
    /// The origin has certainly not acted on the request.
    pub unprocessed: bool,
    /// Only this request has failed.
    pub(super) spares_connection: bool,
}

impl<B: Body<Data = Bytes, Error = BoxError> + Send + Unpin + 'static> Pool<B> {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, destinations: Mutex::default() }
    }

    pub async fn get(&self, to: &Destination, window: Window) -> Result<Pooled<B>, Refusal> {
        let home = self.connections(to);
        match home.reuse(window) {
            Some(pooled) => Ok(pooled),
            None => aside(|| self.dial_in_turn(to, window, home)).await,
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
                shared.connection.is_open()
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
        let stream = open.shared.iter_mut().filter(|shared| shared.window == window).find_map(Shared::stream);
        let sender = stream.or_else(|| {
            // One that is not ready is still sending a body that its origin answered early.
            let ready = open.idle.iter().rposition(|(idle, _)| idle.sender.is_ready())?;
            Some(Sender::Http1(open.idle.remove(ready).0))
        })?;
        Some(Pooled { sender, home: self.clone(), reused: true, reusable: true })
    }

    async fn start_http2(&self, io: Io, window: Window) -> Result<Sender<B>, BoxError> {
        let connection = http2::Connection::start(io, window).await?;
        let streams = Quota::default();
        let first = Sender::Http2(connection.clone(), streams.take_one(1).ok_or("it has no stream")?);
        self.open.lock().shared.push(Shared { connection, window, streams, idle_since: None });
        Ok(first)
    }
}

async fn start_http1<B: Body<Data = Bytes, Error = BoxError> + Send + 'static>(io: Io) -> Result<Sender<B>, BoxError> {
    let mut builder = http1::Builder::new();
    builder.preserve_header_case(true).title_case_headers(true).max_header_size(RESPONSE_HEAD as usize);
    let (sender, connection) = builder.handshake(TokioIo::new(io)).await?;
    Ok(Sender::Http1(Exclusive { sender, _wanted: linger::spawn(connection.with_upgrades()) }))
}

impl Shared {
    fn stream<B>(&mut self) -> Option<Sender<B>> {
        let stream = self.streams.take_one(self.connection.most_streams()).filter(|_| self.connection.is_open())?;
        self.idle_since = None;
        Some(Sender::Http2(self.connection.clone(), stream))
    }
}

impl<B: Body<Data = Bytes, Error = BoxError> + Send + Unpin + 'static> Pooled<B> {
    pub fn is_http2(&self) -> bool {
        matches!(self.sender, Sender::Http2(..))
    }

    pub async fn send(&mut self, request: Request<B>) -> Result<Response<Download>, Failure> {
        match &mut self.sender {
            Sender::Http1(Exclusive { sender, .. }) => match sender.try_send_request(request).await {
                Ok(response) => Ok(response.map(Either::Left)),
                Err(error) => Err(Failure { unprocessed: error.message().is_some(), spares_connection: false }),
            },
            Sender::Http2(connection, stream) => {
                let response = connection.send(request, stream).await;
                if response.as_ref().is_err_and(|failure| !failure.spares_connection) {
                    self.home.open.lock().shared.retain(|shared| !stream.is_of(&shared.streams));
                }
                Ok(response?.map(Either::Right))
            }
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
