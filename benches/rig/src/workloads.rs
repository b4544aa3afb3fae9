//! What is measured, and on which peers.

use crate::client::Call;
use crate::load::{Sample, Shape};
use crate::peers::Kind::{self, *};
use crate::stage::{BULK, text};

pub struct Workload {
    pub id: &'static str,
    pub title: &'static str,
    pub shape: Shape,
    pub clients: usize,
    pub call: Call,
    pub unit: Unit,
    pub peers: &'static [Kind],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    PerCpuSecond,
    MibPerCpuSecond,
    MibPerSecond,
    KibEach,
}

impl Unit {
    pub fn name(self) -> &'static str {
        match self {
            Self::PerCpuSecond => "per CPU-second",
            Self::MibPerCpuSecond => "MiB per CPU-second",
            Self::MibPerSecond => "MiB per second",
            Self::KibEach => "KiB each",
        }
    }

    pub fn of(self, sample: &Sample) -> f64 {
        let mib = sample.bytes / f64::from(1 << 20);
        match self {
            Self::PerCpuSecond => sample.operations / sample.cpu_seconds,
            Self::MibPerCpuSecond => mib / sample.cpu_seconds,
            Self::MibPerSecond => mib / sample.seconds,
            Self::KibEach => sample.grown_kib / sample.operations,
        }
    }
}

#[rustfmt::skip]
pub fn all() -> Vec<Workload> {
    use Shape::*;
    use Unit::*;
    const FIELD: &[Kind] = &[Keyward, Squid, Hudsucker, Nginx, Mitmproxy, Relay];
    const FAST: &[Kind] = &[Keyward, Squid, Hudsucker, Nginx, Relay];
    let small = || Call::get("/v1/charges");
    let post = |path, length| Call::post(path, text(length));
    let upload = post("/v1/backend/sink", BULK);
    let new = |id, title, shape, clients, call, unit, peers| Workload { id, title, shape, clients, call, unit, peers };
    vec![
        new("keep-alive", "Keep-alive HTTP/1.1, 1 KiB, 32 connections", KeepAlive, 32, small(), PerCpuSecond, FIELD),
        new("http2", "HTTP/2, 1 KiB, 4 × 8 streams", Http2(8), 32, small(), PerCpuSecond, &[Keyward, Hudsucker, Nginx, Mitmproxy]),
        new("connect", "New CONNECT and handshake for each request", Connect(1), 32, small(), PerCpuSecond, &FIELD[..5]),
        new("download", "100 MiB download, binary", KeepAlive, 1, Call::get("/v1/files/binary"), MibPerCpuSecond, FIELD),
        new("download-text", "100 MiB download, JSON", KeepAlive, 1, Call::get("/v1/files/text"), MibPerCpuSecond, FAST),
        new("upload", "100 MiB upload", KeepAlive, 1, upload.clone(), MibPerCpuSecond, FAST),
        new("idle", "5,000 idle connections", Idle, 5000, small(), KibEach, &FAST[..4]),
        new("scale", "Keep-alive, at scale", KeepAlive, 32, small(), PerCpuSecond, &[Keyward, LargePolicy, ManyLeases, Parked, TwoWorkers]),
        new("http1-origin", "Keep-alive, to an origin without HTTP/2", Http1Origin, 32, small(), PerCpuSecond, &FAST[..4]),
        new("leases", "Making leases, 32 at a time", Leases, 32, small(), PerCpuSecond, &[Keyward]),
        new("edits", "One policy edit through the API", Edits, 1, small(), PerCpuSecond, &[Keyward, LargePolicy]),
        new("yes", "From a yes to the origin's answer", Yes, 1, Call::get("/v1/ask"), PerCpuSecond, &[Keyward]),
        new("latency", "One connection, one request at a time", KeepAlive, 1, small(), PerCpuSecond, FAST),
        new("post", "1 KiB POST, 32 connections", KeepAlive, 32, post("/v1/backend/sink", 1024), PerCpuSecond, FAST),
        new("body-rule", "1 KiB of JSON under a body rule", KeepAlive, 32, order(), PerCpuSecond, &[Keyward, BodyRules]),
        new("forms", "Keep-alive, by the form of the credential", KeepAlive, 32, Call { headers: SIGNED, ..small() }, PerCpuSecond, &[Keyward, Token, FromCommand, Sigv4]),
        new("push", "1 GiB push", KeepAlive, 1, push(), MibPerCpuSecond, &[Keyward, BodyRules]),
        new("gzip", "16 KiB of JSON in gzip", KeepAlive, 32, Call::get("/v1/gzip/page.gz"), PerCpuSecond, FAST),
        new("brotli", "16 KiB of JSON in brotli", KeepAlive, 32, Call::get("/v1/br/page.br"), PerCpuSecond, FAST),
        new("events", "Events on 1,000 streams, ten a second each", Events, 1000, Call::get("/v1/backend/events"), PerCpuSecond, &[Keyward, Squid, Nginx, Relay]),
        new("websocket", "WebSocket echoes, 32 connections", WebSocket, 32, Call::get("/v1/backend/echo"), PerCpuSecond, &[Keyward, Nginx, Relay]),
        new("refusals", "Refusals, 32 connections", KeepAlive, 32, Call { status: 403, ..Call::get("/v1/kind4/x") }, PerCpuSecond, &[Keyward]),
        new("hosts", "New connections, each to a host not seen before", Connect(1 << 30), 32, small(), PerCpuSecond, &[Keyward]),
        new("far-download", "HTTP/2 download, origin 50 ms away", FarOrigin, 1, Call::get("/v1/files/binary"), MibPerSecond, &[Keyward, Hudsucker, Relay]),
        new("far-upload", "HTTP/2 upload, client 50 ms away", FarClient, 1, upload, MibPerSecond, &[Keyward, Hudsucker]),
    ]
}

/// What an S3 client adds. Every form gets the same request.
const SIGNED: &[(&str, &str)] = &[
    ("X-Amz-Date", "20270104T120000Z"),
    ("X-Amz-Content-SHA256", "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"),
    (
        "Authorization",
        "AWS4-HMAC-SHA256 Credential=keyward_api-AWS_ACCESS_KEY_ID_placeholder/20270104/eu-west-1/s3/aws4_request, \
         SignedHeaders=host;x-amz-content-sha256;x-amz-date, \
         Signature=5d672d79c15b13162d9279b0855cfba6789a8edb4c82c400e06b5924a6f2b5d7",
    ),
];

/// 1 KiB of JSON, with 54 values.
fn order() -> Call {
    let charges = text(1024).lines().take(7).collect::<Vec<_>>().join(",");
    let start = format!(r#"{{"amount":1200,"currency":"eur","charges":[{charges}],"note":""#);
    Call { body: format!("{start:x<1022}\"}}").into(), ..Call::get("/v1/backend/sink") }
}

/// One command, and zeros for the pack, which only the origin's sink reads.
fn push() -> Call {
    let command = format!("{} {} refs/heads/agent/work\0report-status", "a".repeat(40), "b".repeat(40));
    let (start, mut body) = (format!("{:04x}{command}0000PACK", command.len() + 4), vec![0; 1 << 30]);
    body[..start.len()].copy_from_slice(start.as_bytes());
    let media_type = "application/x-git-receive-pack-request";
    Call { body: body.into(), media_type, ..Call::get("/v1/backend/app.git/git-receive-pack") }
}
