//! CONNECT, and relaying bytes that are no longer HTTP.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{Either, select};
use http::{Response, StatusCode};
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::time::{sleep, timeout};

use super::connection::lull;
use super::exchange::Exchange;
use super::identify::Caller;
use super::link::{Peekable, Takeover, Wire};
use super::reply::Reply;
use super::target::Target;
use super::upload::Content;
use crate::aside::aside;
use crate::net::{Io, Origin};
use crate::policy::{Action, Permit};
use crate::refusal::{Code, Refusal};

/// The first byte of a TLS hello.
pub const TLS_HANDSHAKE: u8 = 22;
const SMALLEST_READ: usize = 2 << 10;
const LARGEST_READ: usize = 256 << 10;
/// How long a half-closed connection may stay silent.
const HALF_CLOSED: Duration = Duration::from_secs(30);

/// Always a 200, because clients hide the body of a failed CONNECT. Refusals come inside.
pub async fn open(
    exchange: &Arc<Exchange>,
    caller: &Caller,
    target: &Target,
    content: Content,
) -> Result<Response<Reply>, Refusal> {
    if !content.is_empty() {
        return Err(Refusal::bad_request("CONNECT has no body"));
    }
    let (permit, version) = {
        let policy = exchange.app().policy.current();
        let agent = &caller.lease().terms.agent;
        let permit = caller
            .lease()
            .with_reach(&policy, |reach| reach.tunnel(&target.origin))
            .ok()
            .flatten()
            .filter(|_| target.origin.host() != super::internal::HOST)
            .filter(|_| exchange.app().suspensions.check(&policy, agent, None).is_ok());
        (permit, policy.version.clone())
    };
    let origin = match permit.filter(|_| {
        exchange.link.worker.audit.check_writable().and(exchange.app().check_serving(exchange.time)).is_ok()
    }) {
        Some(permit) => aside(|| dial(exchange, permit, version)).await,
        None => {
            // Each request inside gets a record of its own.
            exchange.notes.lock().unrecorded = true;
            None
        }
    };
    exchange.link.state.lock().takeover = Some(match origin {
        Some(origin) => Takeover::Tunnel(exchange.clone(), origin),
        None => Takeover::Intercept(caller.lease().clone(), target.origin.clone()),
    });
    Ok(Response::new(Reply::whole(exchange.clone(), Bytes::new())))
}

/// If this fails, the CONNECT is opened like any other, so that the request inside can be told why.
async fn dial(exchange: &Exchange, permit: Permit, policy_version: Arc<str>) -> Option<Io> {
    {
        let mut notes = exchange.notes.lock();
        (notes.decision, notes.rule, notes.permitted) = (Action::Allow, permit.rule().cloned(), true);
        (notes.policy_version, notes.status) = (Some(policy_version), Some(StatusCode::OK));
    }
    let dialled = exchange.link.worker.shared.dialer.raw(permit.destination()).await;
    dialled.inspect_err(|refusal| exchange.notes.lock().error = Some(refusal.code().name())).ok()
}

pub fn names(server_name: &str, origin: &Origin) -> bool {
    Origin::parse(origin.scheme, server_name).is_ok_and(|named| named.host() == origin.host())
}

pub async fn relay(exchange: Arc<Exchange>, client: Peekable, origin: Io) -> Option<()> {
    let (mut from_client, to_client) = split(Wire { io: client, link: exchange.link.clone() });
    let (from_origin, mut to_origin) = split(origin);
    let up = async {
        to_origin.write_all(&opening(&exchange, &mut from_client).await?).await?;
        copy(from_client, to_origin).await
    };
    both_ways(&exchange, up, copy(from_origin, to_client)).await
}

/// The client's first bytes. If they are TLS, its hello must name the CONNECT target: a CDN goes by that name alone.
async fn opening(exchange: &Exchange, client: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(SMALLEST_READ);
    client.read_buf(&mut bytes).await?;
    let Some(target) = exchange.target.get().filter(|_| bytes.first() == Some(&TLS_HANDSHAKE)) else {
        return Ok(bytes);
    };
    let agrees = async {
        let (mut acceptor, mut fed) = (Acceptor::default(), 0);
        loop {
            match bytes.get(fed..).filter(|unfed| !unfed.is_empty()) {
                Some(mut unfed) => fed += acceptor.read_tls(&mut unfed).ok().filter(|read| *read > 0)?,
                None => drop(client.read_buf(&mut bytes).await.ok().filter(|read| *read > 0)?),
            }
            if let Some(accepted) = acceptor.accept().ok()? {
                return accepted
                    .client_hello()
                    .server_name()
                    .is_none_or(|name| names(name, &target.origin))
                    .then_some(());
            }
        }
    };
    if timeout(exchange.app().settings.limits.handshake_timeout.0, agrees).await?.is_some() {
        return Ok(bytes);
    }
    exchange.stop(Refusal::new(Code::HostMismatch, "The TLS hello does not name the CONNECT target."));
    Err(io::ErrorKind::InvalidData.into())
}

/// Its buffer grows with the traffic, so that a quiet connection holds little.
pub async fn copy(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(SMALLEST_READ);
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        to.flush().await?;
        let wanted = next_read(buffer.len());
        buffer.clear();
        if wanted > buffer.capacity() || wanted < buffer.capacity() / 16 {
            buffer = Vec::with_capacity(wanted);
        }
    }
    to.shutdown().await
}

pub fn next_read(last: usize) -> usize {
    (last * 4).clamp(SMALLEST_READ, LARGEST_READ)
}

/// Runs the two directions until both end, one fails, all is silent, or the request is no longer allowed.
pub async fn both_ways(
    exchange: &Exchange,
    up: impl Future<Output = io::Result<()>>,
    down: impl Future<Output = io::Result<()>>,
) -> Option<()> {
    let link = &exchange.link;
    let traffic = || {
        let state = link.state.lock();
        (state.read, state.written)
    };
    let dies_down = || async {
        let mut before = None;
        while before.replace(traffic()) != Some(traffic()) {
            sleep(HALF_CLOSED).await;
        }
    };
    let start = traffic();
    let work = pin!(async {
        let relay = async {
            let (up, down) = (pin!(up), pin!(down));
            let (first, other) = match select(up, down).await {
                Either::Left((first, down)) => (first, Either::Left(down)),
                Either::Right((first, up)) => (first, Either::Right(up)),
            };
            first.is_ok() && matches!(select(other, pin!(dies_down())).await, Either::Left((Ok(()), _)))
        };
        tokio::select! {
            biased;
            finished = relay => Ok(finished),
            _ = lull(link) => Ok(false),
        }
    });
    let finished = exchange.unless_stopped(work).await.unwrap_or(false);
    let (end, mut notes) = (traffic(), exchange.notes.lock());
    (notes.bytes_up, notes.bytes_down, notes.finished) = (end.0 - start.0, end.1 - start.1, finished);
    finished.then_some(())
}
