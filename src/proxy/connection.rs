//! The life of a client connection: plain HTTP, then perhaps a CONNECT and the TLS inside it.

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ServerConfig;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::exchange::Exchange;
use super::link::{Link, Peekable, Takeover, Tunnel, Wire};
use super::reply::Reply;
use super::tunnel::{self, TLS_HANDSHAKE};
use super::{headers, pipeline, websocket};
use crate::clock;
use crate::lease::Lease;
use crate::net::{Batched, Origin, Scheme, Socket, Window, tls};
use crate::refusal::{Code, Refusal};

const GLANCE: Duration = Duration::from_millis(100);
const LONGEST_GLANCE: Duration = Duration::from_secs(8);
/// For a connection without a lease, while there are too many of those.
const CROWDED_PATIENCE: Duration = Duration::from_secs(1);
/// How long the rest of a request is read, and thrown away, after its answer.
pub const LINGER: Duration = Duration::from_secs(2);

/// The large states are boxed, so that a resting connection's future stays small.
pub async fn serve(link: Arc<Link>, tcp: TcpStream, listener_tls: Option<Arc<ServerConfig>>) -> Option<()> {
    let mut io = Peekable::new(Box::new(Socket::new(tcp)));
    if let Some(config) = listener_tls {
        io = Box::pin(handshake(&link, io, config)).await?.io;
    }
    let limits = &link.app().settings.limits;
    loop {
        let patience = match link.is_stranger() {
            true if link.worker.shared.is_crowded_by_strangers() => CROWDED_PATIENCE,
            true => limits.head_timeout.0,
            false => limits.silence.0,
        };
        timeout(patience, io.peek()).await.ok()??;
        io = Box::pin(serve_http1(&link, io)).await?;
        let takeover = link.state.lock().takeover.take();
        match takeover {
            None => {}
            Some(Takeover::Intercept(lease, origin)) => match Box::pin(intercept(&link, io, lease, origin)).await? {
                (inside, false) => io = inside,
                (inside, true) => return Box::pin(serve_http2(&link, inside)).await,
            },
            Some(Takeover::Tunnel(exchange, origin)) => return Box::pin(tunnel::relay(exchange, io, origin)).await,
            Some(Takeover::WebSocket(exchange, origin, scrubber)) => {
                return Box::pin(websocket::relay(exchange, io, origin, scrubber)).await;
            }
        }
    }
}

fn respond(
    link: &Arc<Link>,
    request: Request<Incoming>,
) -> impl Future<Output = Result<Response<Reply>, Infallible>> + Unpin + use<> {
    let (head, body) = request.into_parts();
    Box::pin(pipeline::handle(Exchange::begin(link.clone(), Some(head)), body)).map(Ok)
}

/// Serves requests until the connection is taken over or falls idle, and then gives it back without hyper's buffers.
/// `None` once it is closed.
async fn serve_http1(link: &Arc<Link>, io: Peekable) -> Option<Peekable> {
    let limits = &link.app().settings.limits;
    link.state.lock().parsing_http1 = true;
    let mut connection = http1::Builder::new()
        .preserve_header_case(true)
        .auto_date_header(false)
        .header_read_timeout(None)
        .max_header_size(limits.request_head.0)
        .max_buf_size(limits.request_head.0.max(512 << 10))
        .serve_connection(TokioIo::new(Wire { io, link: link.clone() }), service_fn(|request| respond(link, request)));
    let outcome = tokio::select! {
        biased;
        ended = poll_fn(|cx| connection.poll_without_shutdown(cx)) => Ok(ended),
        lull = lull(link) => Err(lull),
    };
    let http1::Parts { io: wire, read_buf, .. } = connection.into_parts();
    let mut io = wire.into_inner().io;
    io.put_back(&read_buf);

    let (muted, hung_up, takeover) = {
        let mut state = link.state.lock();
        (state.parsing_http1, state.head) = (false, Vec::new());
        (state.muted, state.hung_up, state.takeover.take())
    };
    let refusal = match outcome {
        Ok(Ok(())) if takeover.is_some() => {
            link.state.lock().takeover = takeover;
            return Some(io);
        }
        Err(Lull::Idle) => return Some(io),
        // Nobody is left to say goodbye to.
        Ok(Ok(())) if hung_up => return None,
        Ok(Ok(())) => None,
        Ok(Err(error)) if error.is_parse_too_large() => Some(headers::too_large(limits)),
        Ok(Err(error)) if error.is_parse() => {
            Some(Refusal::bad_request(format_args!("it is not valid HTTP/1.1 ({error})")))
        }
        Err(Lull::SlowHead) => {
            let message =
                format!("The request head did not arrive within {} (`limits.head_timeout`).", limits.head_timeout);
            Some(Refusal::new(Code::LimitExceeded, message).with_status(StatusCode::REQUEST_TIMEOUT))
        }
        // Without TLS's goodbye, so that a broken response does not look complete.
        Ok(Err(_)) | Err(Lull::Silence) => return None,
    };
    // After a pipelined request, hyper's own answer has gone out already.
    let answerable = muted
        || link.state.lock().requests == 0
        || refusal.as_ref().is_some_and(|refusal| refusal.status() == StatusCode::REQUEST_TIMEOUT);
    let last_words =
        refusal.map(|refusal| Exchange::begin(link.clone(), None).refuse_unparsed(&refusal)).filter(|_| answerable);
    let _ = timeout(limits.head_timeout.0, close(io, last_words.unwrap_or_default())).await;
    None
}

/// Closing with unread bytes resets the connection, which can destroy an early answer before the client reads it.
async fn close(mut io: Peekable, last_words: Vec<u8>) -> std::io::Result<()> {
    io.write_all(&last_words).await?;
    io.shutdown().await?;
    let mut unread = BufReader::new(io);
    while let length @ 1.. = timeout(LINGER, unread.fill_buf()).await??.len() {
        unread.consume(length);
    }
    Ok(())
}

async fn serve_http2(link: &Arc<Link>, io: Peekable) -> Option<()> {
    let head_limit = u32::try_from(link.app().settings.limits.request_head.0).unwrap_or(u32::MAX);
    let window = Window::for_lease_with(link.tunnel.get()?.lease.connections.used());
    let io = Batched::new(Box::new(Wire { io, link: link.clone() }));
    let connection = http2::Builder::new(TokioExecutor::new())
        .auto_date_header(false)
        // Twice the limit, so that the usual offender gets a refusal that explains itself.
        .max_header_list_size(head_limit.saturating_mul(2))
        .max_concurrent_streams(256)
        .max_frame_size(256 << 10)
        .initial_stream_window_size(window.bytes())
        // More than one stream's, so that an upload to a slow origin does not hold up its neighbours.
        .initial_connection_window_size(4 * window.bytes())
        .serve_connection(TokioIo::new(io.clone()), service_fn(|request| respond(link, request)));
    tokio::select! {
        biased;
        ended = io.drive(connection) => ended?.ok(),
        _ = lull(link) => None,
    }
}

pub enum Lull {
    /// Between HTTP/1.1 requests.
    Idle,
    SlowHead,
    Silence,
}

/// Glances at the connection now and then, which costs a request nothing, until it has gone quiet.
pub async fn lull(link: &Link) -> Lull {
    let limits = &link.app().settings.limits;
    let longest = LONGEST_GLANCE.min(limits.silence.0 / 4).min(limits.head_timeout.0 / 4).max(GLANCE);
    let (mut pause, mut traffic, mut requests) = (GLANCE, 0, 0);
    let (mut quiet_since, mut head_since) = (Instant::now(), None);
    loop {
        sleep(pause).await;
        let crowded_out = link.is_stranger() && link.worker.shared.is_crowded_by_strangers();
        let (state, now) = (link.state.lock(), Instant::now());
        let moved = std::mem::replace(&mut traffic, state.read + state.written) != traffic;
        if moved {
            quiet_since = now;
        }
        let began = std::mem::replace(&mut requests, state.requests) != requests;
        if began {
            head_since = None;
        }
        let between = state.parsing_http1 && state.is_between_requests();
        if crowded_out || now - quiet_since >= limits.silence.0 {
            return Lull::Silence;
        } else if between && state.head.is_empty() && !moved {
            return Lull::Idle;
        } else if between && !state.head.is_empty() && now - *head_since.get_or_insert(now) >= limits.head_timeout.0 {
            return Lull::SlowHead;
        }
        pause = if between || (began && state.parsing_http1) { GLANCE } else { longest.min(pause * 2) };
    }
}

/// Opens what a CONNECT carries. Also says whether that is HTTP/2.
async fn intercept(link: &Arc<Link>, mut io: Peekable, lease: Arc<Lease>, origin: Origin) -> Option<(Peekable, bool)> {
    let app = link.app();
    if timeout(app.settings.limits.head_timeout.0, io.peek()).await.ok()?? != TLS_HANDSHAKE {
        link.tunnel.set(Tunnel { lease, origin: origin.with_scheme(Scheme::Http), misnamed: false }).ok()?;
        return Some((io, false));
    }
    let config = app
        .authority
        .load()
        .server_config(&origin)
        .inspect_err(|error| tracing::error!("cannot mint a certificate: {error:#}"));
    let Secured { io, h2, server_name } = handshake(link, io, config.ok()?).await?;
    let misnamed = server_name.is_some_and(|name| !tunnel::names(&name, &origin));
    link.tunnel.set(Tunnel { lease, origin, misnamed }).ok()?;
    Some((io, h2))
}

struct Secured {
    io: Peekable,
    h2: bool,
    server_name: Option<String>,
}

async fn handshake(link: &Link, io: Peekable, config: Arc<ServerConfig>) -> Option<Secured> {
    let accept = TlsAcceptor::from(config).accept_with(io, |session| session.set_buffer_limit(Some(tls::WRITE_BUFFER)));
    let accepted = timeout(link.app().settings.limits.handshake_timeout.0, accept).await.ok()?;
    let stream = accepted.inspect_err(|error| report_failed_handshake(link, error)).ok()?;
    let session = stream.get_ref().1;
    let (h2, server_name) = (session.alpn_protocol() == Some(tls::H2), session.server_name().map(String::from));
    Some(Secured { io: Peekable::new(Box::new(stream)), h2, server_name })
}

/// The commonest first-run mistake, so it is said out loud, but at most once a minute.
fn report_failed_handshake(link: &Link, error: &std::io::Error) {
    static LAST_MINUTE: AtomicI64 = AtomicI64::new(0);
    let minute = clock::now() / 60_000;
    if LAST_MINUTE.swap(minute, Relaxed) != minute {
        tracing::warn!("TLS with the client {} failed; does it trust certs/ca.pem? {error}", link.client);
    }
}
