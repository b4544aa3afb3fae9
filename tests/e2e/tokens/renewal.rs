//! When a token is replaced.

use std::time::{Duration, Instant};

use http::Response;
use tokio::time::sleep_until;

use super::issuer::{Issuer, client, token};
use super::{oauth2, presented, set_client, start, unavailable};
use crate::support::*;

#[tokio::test]
async fn a_token_is_renewed_on_use_once_half_its_life_has_passed() {
    let (mut issuer, origin, keyward) = start(&oauth2("")).await;
    issuer.set(json!({"life": 6})).await;
    assert_eq!(presented(&keyward, &origin).await, token(1));
    assert_eq!(presented(&keyward, &origin).await, token(1));

    issuer.set(json!({"life": 0})).await;
    pause(3200).await;
    assert_eq!(issuer.fetches().await, ["ok"]);
    eventually("a new token", async || (presented(&keyward, &origin).await == token(2)).then_some(())).await;
    // It states no life, and is kept.
    assert_eq!(presented(&keyward, &origin).await, token(2));
    let times: Vec<_> = issuer.requests("/token").await.iter().map(|request| request["at"].as_f64().unwrap()).collect();
    assert!(times.len() == 2 && times[1] - times[0] < 5.9, "{times:?}");
}

#[tokio::test]
async fn a_token_serves_until_it_expires_while_its_renewal_fails() {
    let (mut issuer, origin, keyward) = start(&oauth2("")).await;
    issuer.set(json!({"life": 6})).await;
    presented(&keyward, &origin).await;
    let expiry = Instant::now() + Duration::from_millis(6100);
    issuer.set(json!({"outage": [503, {"error": "temporarily_unavailable"}]})).await;

    pause(3100).await;
    for _ in 0..6 {
        assert_eq!(presented(&keyward, &origin).await, token(1));
    }
    let fetches = issuer.fetches().await;
    assert!((2..=3).contains(&fetches.len()), "{fetches:?}");

    sleep_until(expiry.into()).await;
    unavailable(&keyward).await;
    assert_eq!(origin.seen().len(), 7);

    issuer.set(json!({"outage": null})).await;
    eventually("recovery", async || (keyward.agent.get("/").await.status == 200).then_some(())).await;
    assert_eq!(origin.last().authorization(), token(2));
}

/// The origin answers with the status that the path names.
async fn start_with_statuses() -> (Issuer, Origin, Keyward) {
    let answer = |seen: &Seen| Response::builder().status(seen.target[1..].parse().unwrap_or(200)).body(full("mine"));
    let origin = Origin::answering(Speaks::Http1, move |seen| answer(seen).unwrap()).await;
    let issuer = Issuer::start().await;
    let keyward = issuer.home(origin.addr, &oauth2("")).serve().await;
    set_client(&keyward, client("basic")).await;
    (issuer, origin, keyward)
}

#[tokio::test]
async fn a_401_is_passed_on_and_drops_the_token_and_a_403_does_not() {
    let (_issuer, origin, keyward) = start_with_statuses().await;
    assert_eq!(keyward.agent.get("/403").await.status, 403);
    assert_eq!(presented(&keyward, &origin).await, token(1));

    let reply = keyward.agent.get("/401").await;
    assert_eq!((reply.status, &*reply.text()), (401, "mine"));
    assert_eq!(presented(&keyward, &origin).await, token(2));
    assert_eq!(origin.targets(), ["/403", "/", "/401", "/"]);
}

#[tokio::test]
async fn repeated_401s_do_not_hammer_the_endpoint() {
    let (mut issuer, _origin, keyward) = start_with_statuses().await;
    let mut connection = keyward.agent.connect(Version::HTTP_2).await;

    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(2500) {
        assert_eq!(connection.send(get("/401")).await.status, 401);
        // An agent must not be able to end the pause with a request that succeeds.
        connection.send(get("/")).await.ok();
        pause(20).await;
    }
    // The first is dropped at once, the second after a second, and the third is kept for two.
    let fetches = issuer.fetches().await;
    assert!((2..=4).contains(&fetches.len()), "{fetches:?}");
}

#[tokio::test]
async fn a_late_401_does_not_drop_a_newer_token() {
    let (mut issuer, mut origin) = (Issuer::start().await, RawOrigin::start().await);
    let keyward = issuer.home(origin.addr, &oauth2("")).serve().await;
    set_client(&keyward, client("basic")).await;
    let begin = async |origin: &mut RawOrigin, number| {
        let pending = keyward.agent.begin(get("/"));
        let (wire, head) = origin.request().await;
        assert_contains(&head, &token(number));
        async move |status: u16| {
            let mut wire = wire;
            wire.send(format!("HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")).await;
            assert_eq!(pending.reply().await.status, status);
        }
    };

    let slow = begin(&mut origin, 1).await;
    begin(&mut origin, 1).await(401).await;
    begin(&mut origin, 2).await(200).await;
    pause(1100).await;
    slow(401).await;
    begin(&mut origin, 2).await(200).await;
    assert_eq!(issuer.fetches().await, ["ok", "ok"]);
}

#[tokio::test]
async fn a_dropped_token_is_still_scrubbed() {
    let issuer = Issuer::start().await;
    let first = std::sync::OnceLock::new();
    let origin = Origin::answering(Speaks::Http2, move |seen| {
        let earliest = first.get_or_init(|| seen.authorization().to_owned());
        Response::builder().status(401).body(full(earliest.clone())).unwrap()
    });
    let origin = origin.await;
    let keyward = issuer.home(origin.addr, &oauth2("")).serve().await;
    set_client(&keyward, client("basic")).await;
    let answers = [keyward.agent.get("/").await.text(), keyward.agent.get("/").await.text()];
    assert_eq!(origin.last().authorization(), token(2));
    assert!(answers[0].ends_with("********") && answers[1] == answers[0], "{answers:?}");
}
