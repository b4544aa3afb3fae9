//! Passing a limit gives a quick, clear refusal.

use crate::support::*;

async fn start(policy: &str, limits: &str) -> (Origin, Keyward) {
    let origin = Origin::start().await;
    let keyward = Home::new(policy).reaching(origin.addr).settings(&format!("[limits]\n{limits}")).serve().await;
    (origin, keyward)
}

#[tokio::test]
async fn a_request_head_may_be_large_but_not_endless() {
    let (origin, keyward) = start(&allow_all(), "").await;
    let padded = |length| get("/").header("x-padding", "x".repeat(length));

    keyward.agent.send(padded(60_000)).await.ok();
    assert_contains(&keyward.agent.send(padded(70_000)).await.refused(431, "limit_exceeded"), "request_head");
    assert_eq!(origin.seen().len(), 1);
}

#[tokio::test]
async fn an_unfinished_head_is_dropped() {
    let (_origin, keyward) = start(&allow_all(), "head_timeout = '1s'").await;

    for mut wire in [keyward.agent.dial().await, keyward.agent.wire().await] {
        wire.try_send("GET / HTTP/1.1\r\nHost: api").await.ok();
        promptly(wire.rest()).await;
    }
}

#[tokio::test]
async fn an_unfinished_handshake_is_dropped() {
    let (_origin, keyward) = start(&allow_all(), "handshake_timeout = '500ms'").await;

    let mut wire = keyward.agent.tunnel("api.test:443").await;
    wire.send([0x16, 0x03, 0x01]).await;
    promptly(wire.rest()).await;
}

#[tokio::test]
async fn an_origin_that_never_accepts_is_a_gateway_timeout() {
    let dead = Blackhole::start().await;
    let home = Home::new(&allow_all()).reaching(dead.addr);
    let keyward = home.settings("limits.connect_timeout = '500ms'").serve().await;

    promptly(keyward.agent.get("/")).await.refused(504, "upstream_failed");
}

#[tokio::test]
async fn silence_ends_a_stream_but_age_does_not() {
    let mut origin = RawOrigin::start().await;
    let keyward = Home::new(&allow_all()).reaching(origin.addr).settings("limits.silence = '2s'").serve().await;
    let pending = keyward.agent.begin(get("/"));
    let (mut server, _) = origin.request().await;
    server.respond_chunked(&[]).await;
    let mut download = pending.head().await;

    for _ in 0..10 {
        pause(300).await;
        server.chunk("tick\n").await;
        download.expect("tick\n").await;
    }
    assert!(promptly(download.finish()).await.is_err());
}

#[tokio::test]
async fn a_body_too_large_to_park_is_refused_without_a_question() {
    let (origin, keyward) = start(&ask_all(), "parked_body = '4KiB'\nparked_body_memory = '1KiB'").await;
    let (feed, undeclared) = pipe();
    feed.data(noise(8192)).await;
    drop(feed);

    for call in [post("/", noise(8192)), request("POST", "/").body(undeclared)] {
        let reply = keyward.agent.send(call).await;
        assert_eq!(reply.status, 413);
        assert_contains(&reply.text(), "parked_body");
    }
    assert!(keyward.questions().await.is_empty());
    origin.assert_never_dialled();
}

#[tokio::test]
async fn parked_bodies_share_a_budget() {
    let limits = "parked_body = '64KiB'\nparked_body_memory = '1KiB'\nparked_bodies = '256KiB'";
    let (_origin, keyward) = start(&ask_all(), limits).await;

    let uploads = (0..6).map(|n| Box::pin(keyward.agent.send(post(&format!("/{n}"), noise(60_000)))));
    let (first_back, ..) = promptly(futures_util::future::select_all(uploads)).await;
    assert_eq!(first_back.header("x-keyward-error"), Some("limit_exceeded"));
    assert_contains(&first_back.text(), "parked_bodies");
}

#[tokio::test]
async fn too_many_open_questions_hold_back_only_that_lease() {
    let home = Home::new(&ask_all()).settings("limits.open_questions = 2\napprovals.hold = '100ms'");
    let origin = Origin::start().await;
    let keyward = home.reaching(origin.addr).serve().await;

    for path in ["/1", "/2"] {
        keyward.agent.get(path).await.refused(503, "approval_pending");
    }
    let refusal = keyward.agent.get("/3").await;
    refusal.refused(429, "rate_limited");
    assert!(refusal.header("retry-after").is_some());
    keyward.lease(json!({"agent": "default"})).await.get("/4").await.refused(503, "approval_pending");
}

#[tokio::test]
async fn too_many_connections_hold_back_only_that_lease() {
    let (_origin, keyward) = start(&allow_all(), "connections = 2").await;
    let agent = &keyward.agent;

    let held = [agent.wire().await, agent.wire().await];
    assert_contains(&agent.get_absolute("https://api.test/").await.refused(429, "limit_exceeded"), "connections");
    keyward.lease(json!({"agent": "default"})).await.get("/").await.ok();

    drop(held);
    eventually("a free slot", async || (agent.get_absolute("https://api.test/").await.status == 200).then_some(()))
        .await;
}

#[tokio::test]
async fn an_oversized_admin_request_is_refused() {
    let (_origin, keyward) = start("", "admin_request = '1KiB'").await;

    assert_eq!(keyward.admin("POST /secrets", json!({"key": "BIG", "value": "x".repeat(2000)})).await.status, 413);
}

#[tokio::test]
async fn an_oversized_policy_does_not_load() {
    let home = Home::new(&"# padding\n".repeat(200)).settings("limits.policy = '1KiB'");

    assert_contains(&home.cli(&["check"]).await.failed(), "limit");
}
