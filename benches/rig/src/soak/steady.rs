//! Well-behaved clients at a bounded rate, each of whose answers goes into the ledger.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};

use super::HOST;
use super::ledger::{Expected, Ledger};
use crate::client::{Call, Http2, Route, Tls, answer_of};

const CLIENTS: usize = 16;

enum Connection {
    Http1(Box<Tls>),
    Http2(Box<Http2>),
}

/// Half of the clients speak HTTP/2, and a quarter of each half make a new connection for each request.
pub async fn run(route: &Route, ledger: &Ledger, rate: f64, end: Instant) -> Result<()> {
    let client = async |place: usize| {
        let (is_http2, keeps, mut kept) = (place.is_multiple_of(2), place >= CLIENTS / 4, None);
        let mut pace = interval(Duration::from_secs_f64(CLIENTS as f64 / rate));
        pace.set_missed_tick_behavior(MissedTickBehavior::Skip);
        while pace.tick().await < end {
            let (number, call) = draw(ledger);
            let answer = timeout(Duration::from_secs(10), send(route, &call, is_http2, kept.take())).await;
            let (status, connection) = answer
                .context("no answer in ten seconds")
                .flatten()
                .with_context(|| format!("{} failed over HTTP/{}", call.path, if is_http2 { "2" } else { "1.1" }))?;
            ledger.answered(number, status);
            kept = connection.filter(|_| keeps);
        }
        anyhow::Ok(())
    };
    try_join_all((0..CLIENTS).map(client)).await.map(drop)
}

fn draw(ledger: &Ledger) -> (usize, Call) {
    let (expected, folder, body) = match fastrand::u8(..10) {
        0..3 => (Expected::Allow, "allowed", ""),
        3 => (Expected::Deny, "denied", ""),
        4 => (Expected::Deny, "uncovered", ""),
        5 => (Expected::Allow, "backend/read", r#"{"amount":5000}"#),
        6 => (Expected::Deny, "backend/read", r#"{"amount":5001}"#),
        _ => (Expected::Flip, "flip", ""),
    };
    let number = ledger.enter(expected, folder);
    (number, Call::post(format!("/v1/{folder}/{number}"), body))
}

/// Gives the connection back, unless the answer ended it.
async fn send(
    route: &Route,
    call: &Call,
    is_http2: bool,
    kept: Option<Connection>,
) -> Result<(u16, Option<Connection>)> {
    let mut connection = match kept {
        Some(connection) => connection,
        None if is_http2 => Connection::Http2(Http2::open(route, call).await?.into()),
        None => Connection::Http1(route.open(HOST, false, false).await?.into()),
    };
    let (status, is_last) = match &mut connection {
        Connection::Http1(tls) => answer_of(tls, route, call).await?,
        Connection::Http2(http2) => {
            http2.aim(route, call)?;
            (http2.answer(call).await?.0.status.as_u16(), false)
        }
    };
    Ok((status, (!is_last).then_some(connection)))
}
