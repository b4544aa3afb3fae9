//! Putting one shape of load on one peer, and measuring it.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use memchr::memmem;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::backend::{self, EPOCH};
use crate::client::{Admin, Call, Http2, Route, Tls, exchange, read_head};
use crate::process::Process;
use crate::stage::Stage;

const HOST: &str = "localhost";
const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n";

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    KeepAlive,
    /// Keep-alive, to an origin without HTTP/2.
    Http1Origin,
    Leases,
    Edits,
    /// Timed from sending the yes until the client has the origin's answer.
    Yes,
    /// This many streams share each connection.
    Http2(usize),
    /// HTTP/2 with 50 ms between the proxy and the origin, or the client.
    FarOrigin,
    FarClient,
    /// A new connection for each request, to one of this many hosts.
    Connect(usize),
    WebSocket,
    Events,
    Idle,
}

pub struct Sample {
    pub operations: f64,
    pub bytes: f64,
    pub cpu_seconds: f64,
    pub seconds: f64,
    /// Sorted.
    pub latencies: Vec<Duration>,
    pub resident_kib: f64,
    pub grown_kib: f64,
}

enum Client {
    Http1(Box<Tls>, Vec<u8>),
    Http2(Box<Http2>),
    Connect(Route, usize),
    WebSocket(Box<Tls>),
    Events(Box<Tls>),
    Leases(Admin),
    Edits(Admin, bool),
    Yes(Admin, Box<Http2>, Instant),
}

pub async fn measure(
    stage: &Stage,
    (process, route): (&Process, &Route),
    (shape, clients, call): (Shape, usize, &Call),
    duration: Duration,
) -> Result<Sample> {
    let mut route = route.clone();
    match shape {
        Shape::Http1Origin => route.origin = stage.http1_origin,
        Shape::FarOrigin => route.origin = stage.far_origin,
        Shape::FarClient => route.proxy = backend::far(route.proxy)?,
        _ => {}
    }
    if shape == Shape::Idle {
        // What the first requests allocate once is not the connections' cost.
        open(&route, Shape::KeepAlive, 16, call).await?;
    }
    let kib_before = process.resident_kib();
    let clients = open(&route, shape, clients, call).await?;

    let (started, cpu_before) = (Instant::now(), process.cpu_seconds());
    let mut sample = Sample {
        operations: 0.0,
        bytes: 0.0,
        cpu_seconds: 0.0,
        seconds: 0.0,
        latencies: Vec::new(),
        resident_kib: 0.0,
        grown_kib: 0.0,
    };
    let mut kept = Vec::new();
    if shape == Shape::Idle {
        sleep(Duration::from_secs(1)).await;
        (sample.operations, kept) = (clients.len() as f64, clients);
    } else {
        let mut running: JoinSet<_> =
            clients.into_iter().map(|client| client.run(call.clone(), started, duration)).collect();
        while let Some(finished) = running.join_next().await {
            let (client, bytes, latencies) = finished??;
            kept.push(client);
            sample.bytes += bytes as f64;
            sample.operations += latencies.len() as f64;
            sample.latencies.extend(latencies);
        }
    }
    (sample.cpu_seconds, sample.seconds) = (process.cpu_seconds() - cpu_before, started.elapsed().as_secs_f64());
    sample.resident_kib = process.resident_kib();
    sample.grown_kib = sample.resident_kib - kib_before;
    sample.latencies.sort_unstable();
    if shape == Shape::Idle {
        // A peer that saves memory by closing them has not kept them.
        let last = kept.swap_remove(0).step(call, &mut Vec::with_capacity(4096)).await;
        last.map_err(|error| error.context("an idle connection no longer works"))?;
    }
    Ok(sample)
}

async fn open(route: &Route, shape: Shape, count: usize, call: &Call) -> Result<Vec<Client>> {
    let streams = if let Shape::Http2(streams) = shape { streams } else { 1 };
    let one = async |_| {
        let mut buffer = Vec::with_capacity(4096);
        Ok(match shape {
            Shape::Connect(hosts) => vec![Client::Connect(route.clone(), hosts)],
            Shape::Http2(_) | Shape::FarOrigin | Shape::FarClient => {
                let connection = Http2::open(route, call).await?;
                (0..streams).map(|_| Client::Http2(connection.clone().into())).collect()
            }
            Shape::Leases => vec![Client::Leases(route.admin().await?)],
            Shape::Edits => vec![Client::Edits(route.admin().await?, false)],
            Shape::Yes => {
                vec![Client::Yes(route.admin().await?, Http2::open(route, call).await?.into(), Instant::now())]
            }
            Shape::KeepAlive | Shape::Http1Origin | Shape::Idle => {
                let mut tls = route.open(HOST, false, count <= 32).await?;
                exchange(&mut tls, [&route.head(HOST, &Call::get("/v1/charges"), ""), &[]], 200, &mut buffer).await?;
                vec![Client::Http1(tls.into(), route.head(HOST, call, ""))]
            }
            Shape::WebSocket | Shape::Events => {
                let (mut tls, upgrades) = (route.open(HOST, false, false).await?, shape == Shape::WebSocket);
                tls.write_all(&route.head(HOST, call, if upgrades { UPGRADE } else { "" })).await?;
                read_head(&mut tls, &mut buffer, if upgrades { 101 } else { 200 }).await?;
                vec![if upgrades { Client::WebSocket(tls.into()) } else { Client::Events(tls.into()) }]
            }
        })
    };
    stream::iter(0..count / streams).map(one).buffer_unordered(16).try_concat().await
}

impl Client {
    /// Gives itself back, with the bytes that it moved and how long each operation took.
    async fn run(mut self, call: Call, started: Instant, duration: Duration) -> Result<(Self, usize, Vec<Duration>)> {
        let size = if matches!(self, Self::Events(_)) { 16 << 10 } else { 256 << 10 };
        let (mut buffer, mut bytes, mut latencies) = (Vec::with_capacity(size), 0, Vec::new());
        let mut now = Instant::now();
        while now < started + duration {
            bytes += call.body.len() + self.step(&call, &mut buffer).await?;
            let before = std::mem::replace(&mut now, Instant::now());
            if matches!(self, Self::Events(_)) {
                let stamps = memmem::find_iter(&buffer, b"data: ")
                    .filter_map(|at| str::from_utf8(buffer.get(at + 6..at + 26)?).ok()?.parse().ok());
                let sent = stamps.map(|micros| *EPOCH + Duration::from_micros(micros));
                latencies.extend(sent.filter(|sent| *sent > started).map(|sent| now - sent));
            } else if let Self::Yes(.., answered) = self {
                latencies.push(now - answered);
            } else {
                latencies.push(now - before);
            }
        }
        Ok((self, bytes, latencies))
    }

    async fn step(&mut self, call: &Call, buffer: &mut Vec<u8>) -> Result<usize> {
        match self {
            Self::Http1(tls, head) => exchange(tls, [head, &call.body], call.status, buffer).await,
            Self::Leases(admin) => admin.call("POST /leases", json!({"agent": "default"})).await.map(|_| 0),
            Self::Edits(admin, enabled) => {
                *enabled = !*enabled;
                admin
                    .call("PUT /bindings", json!({"scope": "agent:default", "item": "crates", "enabled": enabled}))
                    .await
                    .map(|_| 0)
            }
            Self::Yes(admin, connection, answered) => {
                let (response, mut id) = (connection.begin_distinct(0).await?, None);
                while id.is_none() {
                    id = admin.call("GET /approvals?state=pending", Value::Null).await?["approvals"][0]["id"]
                        .as_str()
                        .map(String::from);
                }
                *answered = Instant::now();
                admin
                    .call(&format!("POST /approvals/{}", id.unwrap_or_default()), json!({"decision": "allow"}))
                    .await?;
                ensure!(response.await?.status() == call.status, "an approved request failed");
                Ok(0)
            }
            Self::Http2(connection) => connection.exchange(call).await,
            Self::Connect(route, hosts) => {
                let host = if *hosts == 1 { HOST.into() } else { format!("h{}.bench.test", fastrand::usize(..*hosts)) };
                let mut tls = route.open(&host, false, false).await?;
                let length = exchange(&mut tls, [&route.head(&host, call, ""), &[]], call.status, buffer).await?;
                tls.shutdown().await?;
                Ok(length)
            }
            Self::WebSocket(tls) => {
                // A final text frame of 120 bytes, masked with zeros.
                tls.write_all(&[&[0x81, 0x80 | 120, 0, 0, 0, 0][..], &[b'x'; 120]].concat()).await?;
                Ok(tls.read_exact(&mut [0; 122]).await?)
            }
            Self::Events(tls) => {
                buffer.clear();
                ensure!(tls.read_buf(buffer).await? > 0, "an event stream ended");
                Ok(buffer.len())
            }
        }
    }
}
