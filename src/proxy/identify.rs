//! Whose request is this?

use std::sync::Arc;

use base64::prelude::*;
use http::header::PROXY_AUTHORIZATION;
use http::{HeaderMap, StatusCode};

use super::exchange::Exchange;
use super::link::{Entrance, Link};
use crate::audit::Queue;
use crate::lease::Lease;
use crate::quota::Claim;
use crate::refusal::{Code, Refusal};

/// A live lease, with room for one more request.
pub struct Caller {
    lease: Arc<Lease>,
    _request: Option<Claim>,
}

impl Caller {
    pub fn lease(&self) -> &Arc<Lease> {
        &self.lease
    }
}

pub fn identify(exchange: &Exchange) -> Result<&Caller, Refusal> {
    let link = &exchange.link;
    let lease = find_lease(exchange);
    if !link.worker.audit.has_room_for(lease.as_ref().ok().map(|lease| &*lease.terms.agent)) {
        exchange.notes.lock().unrecorded = true;
        return Err(Queue::refusal());
    }
    let (lease, limit) = (lease?, link.worker.shared.connections_per_lease());
    // HTTP/2 streams cost as much as connections do, so they count against the same number.
    let request =
        take_seat(link, &lease, limit).and_then(|()| lease.requests.take_one(link.app().settings.limits.connections));
    let admitted = request.is_some();
    let caller = exchange.caller.get_or_init(|| Caller { lease, _request: request });
    if !admitted {
        let message = format!(
            "This lease has {limit} connections or requests open (`limits.connections`). Close some, then retry."
        );
        return Err(Refusal::new(Code::LimitExceeded, message)
            .with_status(StatusCode::TOO_MANY_REQUESTS)
            .retry_after(1));
    }
    Ok(caller)
}

/// Whether its token could be that of a lease which another node has only just made or renewed.
pub fn may_be_new(exchange: &Exchange) -> bool {
    exchange.app().store.is_shared()
        && exchange.caller.get().is_none()
        && !exchange.notes.lock().unrecorded
        && exchange.head.headers.contains_key(PROXY_AUTHORIZATION)
}

fn find_lease(exchange: &Exchange) -> Result<Arc<Lease>, Refusal> {
    let link = &exchange.link;
    match (link.tunnel.get(), &link.entrance) {
        (Some(tunnel), _) => tunnel.lease.check_live(exchange.time).map(|()| tunnel.lease.clone()),
        (None, Entrance::Fixed { lease, from }) if from.iter().any(|range| range.contains(link.client)) => {
            Ok(lease.clone())
        }
        (None, Entrance::Fixed { .. }) => {
            Err(Refusal::new(Code::Denied, "This listener does not serve your address; see its `from`. Do not retry."))
        }
        (None, Entrance::Token) => token(&exchange.head.headers)
            .and_then(|token| link.app().leases.find(&token, exchange.time))
            .ok_or_else(|| {
                let message = "Keyward needs the token of a live lease as the proxy password; `keyward env` makes one.";
                Refusal::new(Code::ProxyAuthRequired, message)
            }),
    }
}

fn token(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, credentials) = headers.get(PROXY_AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(credentials.trim().into());
    }
    let mut login = BASE64_STANDARD.decode(credentials.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    login.drain(..=memchr::memchr(b':', &login)?);
    Some(login)
}

/// Counts the connection against `lease`, once.
fn take_seat(link: &Link, lease: &Arc<Lease>, limit: usize) -> Option<()> {
    let mut state = link.state.lock();
    if state.seat.0.as_ref().is_none_or(|seated| !Arc::ptr_eq(seated, lease)) {
        state.seat = (Some(lease.clone()), Some(lease.connections.take_one(limit)?));
    }
    Some(())
}
