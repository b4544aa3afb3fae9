//! Memory and descriptors stay bounded.

use bytes::Bytes;
use http::Response;
use http_body_util::BodyExt;
use rustix::process::{Resource, Rlimit, prlimit};

use crate::support::*;

const GIB: usize = 1 << 30;
const BLOCK: usize = 1 << 20;
const MEMORY_MIB: usize = 50;

/// Takes a GiB and answers with one, to those who present the secret.
async fn bulk_origin(speaks: Speaks) -> Origin {
    Origin::streaming(speaks, |request| async {
        assert_eq!(request.headers()["authorization"], bearer(SECRET));
        let (mut upload, mut check) = (request.into_body(), Blocks::new());
        while let Some(frame) = upload.frame().await {
            check.next(frame.unwrap().data_ref().unwrap());
        }
        assert_eq!(check.received, GIB);
        let (feed, body) = pipe();
        tokio::spawn(Blocks::new().send(feed));
        Response::new(body)
    })
    .await
}

/// A GiB made of one block repeated, which can be checked as it passes.
struct Blocks {
    block: Bytes,
    received: usize,
}

impl Blocks {
    fn new() -> Self {
        Self { block: noise(BLOCK).into(), received: 0 }
    }

    async fn send(self, feed: Feed) {
        for _ in 0..GIB / BLOCK {
            feed.data(self.block.clone()).await;
        }
    }

    fn next(&mut self, mut data: &[u8]) {
        while !data.is_empty() {
            let offset = self.received % BLOCK;
            let (piece, rest) = data.split_at(data.len().min(BLOCK - offset));
            assert!(self.block[offset..].starts_with(piece), "corrupt after {} bytes", self.received);
            self.received += piece.len();
            data = rest;
        }
    }
}

async fn a_gib_each_way(version: Version, speaks: Speaks) {
    let origin = bulk_origin(speaks).await;
    let keyward = Home::new(&allow_all()).reaching(origin.addr).without_library_logs().serve().await;
    let transfer = async {
        let (feed, body) = pipe();
        let call = request("PUT", "/bulk").header("content-length", GIB.to_string()).body(body);
        let pending = keyward.agent.begin(call.over(version));
        Blocks::new().send(feed).await;
        let (mut download, mut check) = (pending.head().await, Blocks::new());
        // Without backpressure, the origin would fill the proxy's memory meanwhile.
        pause(1000).await;
        while let Some(data) = download.next().await.unwrap() {
            check.next(&data);
        }
        assert_eq!(check.received, GIB);
    };
    let watch = async {
        loop {
            let memory = keyward.server.memory();
            assert!(memory < MEMORY_MIB, "the proxy holds {memory} MiB");
            pause(20).await;
        }
    };
    tokio::select! {
        () = transfer => {}
        _ = watch => {}
    }
    let record = keyward.record("/bulk").await;
    assert_eq!([&record["bytesUp"], &record["bytesDown"]], [GIB; 2]);
}

#[tokio::test]
async fn a_gib_passes_each_way_in_flat_memory_over_http1() {
    a_gib_each_way(Version::HTTP_11, Speaks::Http1).await;
}

#[tokio::test]
async fn a_gib_passes_each_way_in_flat_memory_over_http2() {
    a_gib_each_way(Version::HTTP_2, Speaks::Http2).await;
}

#[tokio::test]
async fn half_closed_tunnels_give_back_their_descriptors_and_memory() {
    let origin = Origin::start().await;
    let policy = allow_all() + "[[egress.rules]]\nhosts = ['pinned.test']\naction = 'allow'\ntunnel = true";
    let keyward = Home::new(&policy).reaching(origin.addr).without_library_logs().serve().await;
    let (agent, server) = (&keyward.agent, &keyward.server);
    agent.get("/").await.ok();
    let (descriptors, memory) = (server.descriptors(), server.memory());

    let mut held = Vec::new();
    for _ in 0..50 {
        let mut used = agent.wire().await;
        used.request("GET /", &[]).await;
        used.reply().await.ok();
        for mut wire in [used, agent.tunnel("api.test:443").await, agent.tunnel("pinned.test:443").await] {
            wire.close_write().await;
            held.push(wire);
        }
    }
    // The slack is for pooled connections, to the origin and to the database.
    eventually("descriptors to be released", async || (server.descriptors() <= descriptors + 8).then_some(())).await;
    assert!(server.memory() <= memory + 8, "grew from {memory} to {} MiB", server.memory());
}

#[tokio::test]
async fn the_listener_outlasts_running_out_of_descriptors() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    let limit = Some(keyward.server.descriptors() as u64 + 10);
    prlimit(Some(keyward.server.pid), Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();

    let mut held = Vec::new();
    for _ in 0..40 {
        held.push(keyward.agent.dial().await);
    }
    eventually("descriptors to run out", async || (Some(keyward.server.descriptors() as u64) >= limit).then_some(()))
        .await;
    pause(500).await;
    assert!(keyward.home.log().matches("Too many open files").count() < 200, "the listener spins");
    drop(held);

    let recovered = async || (keyward.agent.get_absolute("https://api.test/").await.status == 200).then_some(());
    eventually("the proxy to serve again", recovered).await;
}
