//! What a quiet agent sees while another agent floods the same server.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep, timeout};

use super::HOST;
use crate::client::{Call, Route, Tls, exchange, status_of};
use crate::report::{number, percentile};
use crate::server::{Server, Setup};
use crate::stage::{Stage, order};

const PAUSE: Duration = Duration::from_millis(5);
/// A slower answer is a failure.
const DEADLINE: Duration = Duration::from_secs(2);

pub async fn run(stage: &Stage, keyward: &Path, turn: Duration) -> Result<String> {
    let policy = format!(
        "[agents.quiet]\n[connections.api]\nhosts = 'localhost:{}'\nsecret = 'KEY'\nrules = [
           {{ paths = '/v1/backend/read', json = {{ '$.amount' = {{ max = 5000 }} }}, action = 'allow' }},
           {{ paths = '/v1/charges', action = 'allow' }},
         ]",
        stage.origin
    );
    let server = Server::start(stage, keyward, Setup { policy: &policy, ..Setup::default() }).await?;
    let (quiet, route) = (server.lease("quiet").await?, &server.route);
    status_of(&mut quiet.open(HOST, false, false).await?, &quiet, &Call::get("/v1/charges")).await?;

    let mut table = format!(
        "### A quiet agent beside one that floods\n\n\
         | The other agent | Its requests a second | Quiet requests | p50, ms | p99, ms | Failures |\n| --- |{}\n",
        " ---: |".repeat(5)
    );
    for (name, connections, call) in [
        ("Does nothing", 0, Call::get("/")),
        ("Allowed requests, 256 connections", 256, Call::get("/v1/charges")),
        ("Refusals, 256 connections", 256, Call { status: 403, ..Call::get("/v1/refused") }),
        ("1 MiB bodies that a rule reads, 32 connections", 32, Call::post("/v1/backend/read", order(1 << 20))),
    ] {
        let opening = stream::iter(0..connections).map(|_| route.open(HOST, false, false));
        let open: Vec<_> = opening.buffer_unordered(16).try_collect().await?;
        let (started, head, quiet) = (Instant::now(), route.head(HOST, &call, ""), quiet.clone());
        let probing = tokio::task::spawn_blocking(move || probe(&quiet, started + turn));
        let flood = async |mut tls: Tls| {
            let (mut buffer, mut count) = (Vec::with_capacity(4096), 0.0);
            while started.elapsed() < turn {
                exchange(&mut tls, [&head, &call.body], call.status, &mut buffer).await?;
                count += 1.0;
            }
            anyhow::Ok(count)
        };
        let counts = timeout(turn + Duration::from_secs(60), try_join_all(open.into_iter().map(flood))).await;
        let sent: f64 = counts.context("timed out").flatten().context(name)?.iter().sum();
        let rate = if connections == 0 { String::new() } else { number(sent / started.elapsed().as_secs_f64()) };
        let (latencies, failures) = probing.await?;
        let [p50, p99] = [50, 99].map(|percent| percentile(&latencies, percent));
        table += &format!("| {name} | {rate} | {} | {p50:.3} | {p99:.3} | {failures} |\n", latencies.len());
    }
    let home = server.home.clone();
    drop(server);
    std::fs::remove_dir_all(home)?;
    Ok(table)
}

/// The sorted latencies, and how many failed. It has a runtime of its own, so as not to queue behind the flood's clients.
#[tokio::main(flavor = "current_thread")]
async fn probe(route: &Route, end: Instant) -> (Vec<Duration>, usize) {
    let (call, mut latencies, mut failures) = (Call::get("/v1/charges"), Vec::new(), 0);
    let mut kept = timeout(DEADLINE, route.open(HOST, false, false)).await.ok().and_then(Result::ok);
    failures += usize::from(kept.is_none());
    while Instant::now() < end {
        let started = Instant::now();
        let request = async {
            let mut tls = match kept.take() {
                Some(tls) => tls,
                None => route.open(HOST, false, false).await?,
            };
            anyhow::Ok((status_of(&mut tls, route, &call).await?, tls))
        };
        match timeout(DEADLINE, request).await {
            Ok(Ok((200, tls))) => kept = Some(tls),
            _ => failures += 1,
        }
        latencies.push(started.elapsed());
        sleep(PAUSE).await;
    }
    latencies.sort_unstable();
    (latencies, failures)
}
