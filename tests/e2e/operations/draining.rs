//! What SIGTERM waits for.

use std::time::{Duration, Instant};

use rustix::process::kill_process;
use tokio::net::TcpStream;

use super::*;

const RULES: &str = "rules = [{ methods = 'GET', action = 'allow' }, { methods = 'POST', action = 'ask' }]";

async fn start(settings: &str) -> (RawOrigin, Keyward) {
    let origin = RawOrigin::start().await;
    let keyward = Home::new(&api(RULES)).reaching(origin.addr).settings(settings).serve().await;
    (origin, keyward)
}

async fn begin_draining(keyward: &Keyward) {
    kill_process(keyward.server.pid, Signal::TERM).unwrap();
    eventually("draining", async || (readiness(keyward).await == "503 draining").then_some(())).await;
}

/// Waits without another signal, which would cut the drain short.
async fn exit(keyward: &mut Keyward) {
    assert!(promptly(keyward.server.stop(Signal::CONT)).await.success());
}

#[track_caller]
fn assert_told_to_retry(reply: &Reply) {
    reply.refused(503, "unavailable");
    assert!(reply.header("retry-after").is_some(), "{reply:?}");
}

#[tokio::test]
async fn a_stream_under_way_ends_whole_while_new_requests_are_told_to_retry() {
    for version in VERSIONS {
        let (mut origin, mut keyward) = start("").await;
        let mut open = keyward.agent.connect(version).await;
        open.send(request("DELETE", "/")).await.denied();
        let pending = keyward.agent.begin(get("/stream").over(version));
        let (mut server, _) = origin.request().await;
        server.respond_chunked(&[]).await;
        let mut download = pending.head().await;
        assert_eq!(readiness(&keyward).await, "200 ready");

        begin_draining(&keyward).await;
        keyward.admin_as(None, "GET /healthz", Value::Null).await.ok();
        assert_told_to_retry(&open.send(get("/late")).await);
        eventually("the listener to close", async || TcpStream::connect(keyward.server.proxy).await.err()).await;
        server.chunk("still here\n").await;
        download.expect("still here\n").await;

        // More than the sockets hold, so that the end is still on its way when the origin has finished.
        let rest = noise(8 << 20);
        let sending = async {
            server.chunk(&rest).await;
            server.chunk("").await;
        };
        let (reply, ()) = tokio::join!(download.finish(), sending);
        assert!(reply.unwrap().body == rest, "over {version:?}");
        exit(&mut keyward).await;
        assert_eq!(keyward.record("/stream").await["error"], Value::Null);
        assert_eq!(keyward.record("/late").await["error"], "unavailable");
    }
}

#[tokio::test]
async fn a_parked_request_is_told_to_retry_and_its_question_outlives_the_restart() {
    let origin = Origin::start().await;
    let mut keyward = Keyward::start(origin.addr, &api(RULES)).await;
    let parked = keyward.agent.begin(post("/refunds", "ten"));
    let question = keyward.question().await;

    kill_process(keyward.server.pid, Signal::TERM).unwrap();
    assert_told_to_retry(&promptly(parked.reply()).await);
    exit(&mut keyward).await;
    keyward.restart().await;
    assert_eq!(keyward.question().await["id"], question["id"]);
    origin.assert_never_dialled();
    keyward.approve().await;
    keyward.agent.send(post("/refunds", "ten")).await.ok();
}

#[tokio::test]
async fn the_wait_ends_at_drain_or_at_a_second_signal_and_the_cut_request_is_recorded() {
    for (drain, signal) in [("1s", Signal::CONT), ("1h", Signal::TERM), ("1h", Signal::INT)] {
        let (mut origin, mut keyward) = start(&format!("proxy.drain = '{drain}'")).await;
        let pending = keyward.agent.begin(get("/endless"));
        let (mut server, _) = origin.request().await;
        server.respond_chunked(&[]).await;
        let download = pending.head().await;

        let start = Instant::now();
        begin_draining(&keyward).await;
        assert!(promptly(keyward.server.stop(signal)).await.success());
        assert!(signal != Signal::CONT || start.elapsed() >= Duration::from_secs(1));
        assert!(download.finish().await.is_err(), "a cut answer must not look whole");
        assert!(keyward.audit().iter().any(|record| record["path"] == "/endless" && record["error"].is_string()));
    }
}

#[tokio::test]
async fn idle_connections_do_not_hold_up_the_exit() {
    let (_origin, mut keyward) = start("proxy.drain = '1h'").await;
    let _idle = (keyward.agent.dial().await, keyward.agent.wire().await, keyward.agent.connect(Version::HTTP_2).await);

    assert!(promptly(keyward.server.stop(Signal::TERM)).await.success());
}
