//! Refresh tokens that work once. The issuer revokes a grant whose old token is used again.

use std::fs;

use rustix::process::Signal;
use tempfile::TempDir;

use super::issuer::{Issuer, signed_in, token};
use super::{entry, oauth2, presented, set_client, start, unavailable};
use crate::support::*;

/// A shared store also keeps the access token, so a restart needs no refresh while that lasts.
fn refreshes_after_a_restart(keyward: &Keyward) -> usize {
    usize::from(keyward.home.database().is_none())
}

#[tokio::test]
async fn a_crowd_at_expiry_causes_one_refresh_even_if_its_first_caller_leaves() {
    let (mut issuer, origin, keyward) = start(&oauth2("")).await;
    set_client(&keyward, signed_in()).await;
    issuer.set(json!({"life": 1})).await;
    assert_eq!(presented(&keyward, &origin).await, token(1));
    pause(1100).await;

    issuer.set(json!({"life": 3600, "hold": true})).await;
    let first = keyward.agent.begin(get("/"));
    issuer.wait_for_fetches(2).await;
    let crowd: Vec<_> = (0..200).map(|n| keyward.agent.begin(get("/").over(VERSIONS[n % 2]))).collect();
    drop(first);
    pause(1000).await;
    issuer.set(json!({"hold": false})).await;

    for request in crowd {
        request.reply().await.ok();
    }
    assert!(origin.seen()[1..].iter().all(|seen| seen.authorization() == token(2)));
    assert_eq!(issuer.fetches().await, ["ok", "ok"]);
}

/// The issuer holds its answer back, and the request that caused the refresh has left.
async fn abandoned_refresh() -> (Issuer, Origin, Keyward) {
    let (mut issuer, origin, keyward) = start(&oauth2("")).await;
    set_client(&keyward, signed_in()).await;
    issuer.set(json!({"hold": true})).await;
    let _only = keyward.agent.begin(get("/"));
    issuer.wait_for_fetches(1).await;
    (issuer, origin, keyward)
}

#[tokio::test]
async fn a_refresh_that_nobody_waits_for_any_more_is_stored() {
    let (mut issuer, origin, mut keyward) = abandoned_refresh().await;
    pause(200).await;
    issuer.set(json!({"hold": false})).await;
    pause(200).await;

    assert_eq!(presented(&keyward, &origin).await, token(1));
    keyward.crash().await;
    assert_eq!(presented(&keyward, &origin).await, token(1 + refreshes_after_a_restart(&keyward)));
}

/// Kills the server the moment that each new token reaches the origin.
async fn crash_on_each_token(keyward: &mut Keyward, issuer: &mut Issuer, origin: &mut RawOrigin) {
    let must_expire = refreshes_after_a_restart(keyward) == 0;
    if must_expire {
        issuer.set(json!({"life": 1})).await;
    }
    for round in 1..=4 {
        let _pending = keyward.agent.begin(get("/"));
        let (_wire, head) = origin.request().await;
        keyward.crash().await;
        assert_contains(&head, &token(round));
        if must_expire {
            pause(1100).await;
        }
    }
}

#[tokio::test]
async fn sigkill_loses_no_grant() {
    let (mut issuer, mut origin) = (Issuer::start().await, RawOrigin::start().await);
    let mut keyward = issuer.home(origin.addr, &oauth2("")).serve().await;
    set_client(&keyward, signed_in()).await;

    crash_on_each_token(&mut keyward, &mut issuer, &mut origin).await;
    assert_eq!(issuer.fetches().await, ["ok"; 4]);
}

#[tokio::test]
async fn sigkill_loses_no_grant_whose_first_token_is_in_a_file() {
    let (mut issuer, mut origin) = (Issuer::start().await, RawOrigin::start().await);
    let dir = TempDir::new().unwrap();
    let (file, content) = (dir.path().join("client.json"), signed_in().to_string());
    fs::write(&file, &content).unwrap();
    let source = format!("[secrets.CLIENT]\nfrom = {{ file = {file:?}, format = 'json' }}");
    let mut keyward = issuer.home(origin.addr, &(oauth2("") + &source)).serve().await;

    crash_on_each_token(&mut keyward, &mut issuer, &mut origin).await;
    assert_eq!(issuer.fetches().await, ["ok"; 4]);
    assert_eq!(fs::read_to_string(file).unwrap(), content);
}

#[tokio::test]
async fn setting_the_first_token_again_does_not_undo_its_rotation() {
    let (mut issuer, origin, mut keyward) = start(&oauth2("")).await;
    for _ in 0..2 {
        set_client(&keyward, signed_in()).await;
        presented(&keyward, &origin).await;
        set_client(&keyward, signed_in()).await;
        presented(&keyward, &origin).await;
        keyward.crash().await;
    }
    keyward.set_policy(&oauth2(", audience = 'edited'")).await;
    presented(&keyward, &origin).await;

    let fetches = issuer.fetches().await;
    assert!(
        fetches.len() >= 2 + refreshes_after_a_restart(&keyward) && fetches.iter().all(|outcome| outcome == "ok"),
        "{fetches:?}"
    );
}

#[tokio::test]
async fn two_connections_that_share_a_grant_never_spend_one_token_twice() {
    let twin = oauth2(", audience = 'twin'").replace("connections.api", "connections.twin");
    let (mut issuer, _origin, mut keyward) = start(&(oauth2("") + &twin.replace("'api.test'", "'other.test'"))).await;
    set_client(&keyward, signed_in()).await;

    for _ in 0..2 {
        for request in ["/", "https://other.test/"].map(|url| keyward.agent.begin(get(url))) {
            request.reply().await.ok();
        }
        keyward.crash().await;
    }
    // A shared store keeps the latest access token, which one of the two may find after the restart.
    let (fetches, fewest) = (issuer.fetches().await, 3 + refreshes_after_a_restart(&keyward));
    assert!((fewest..=4).contains(&fetches.len()) && fetches.iter().all(|outcome| outcome == "ok"), "{fetches:?}");
}

#[tokio::test]
async fn a_stop_waits_for_a_refresh_that_is_under_way() {
    let (mut issuer, origin, mut keyward) = abandoned_refresh().await;

    tokio::join!(keyward.server.stop(Signal::TERM), async {
        pause(500).await;
        issuer.set(json!({"hold": false})).await
    });
    keyward.restart().await;
    assert_eq!(presented(&keyward, &origin).await, token(1 + refreshes_after_a_restart(&keyward)));
}

#[tokio::test]
async fn a_revoked_grant_shows_in_the_inventory_and_is_tried_again_only_after_a_restart() {
    let (mut issuer, origin, mut keyward) = start(&oauth2("")).await;
    set_client(&keyward, signed_in()).await;
    issuer.set(json!({"revoked": [0]})).await;

    assert_contains(&unavailable(&keyward).await, "keyward login api");
    let listed = entry(&keyward).await;
    assert_eq!((&listed["status"], &listed["needsLogin"]), (&json!("missing"), &json!(true)), "{listed}");
    assert!(listed["problem"].is_string(), "{listed}");
    pause(1300).await;
    unavailable(&keyward).await;
    assert_eq!(issuer.fetches().await, ["invalid_grant"]);

    issuer.set(json!({"revoked": []})).await;
    keyward.crash().await;
    assert_eq!(presented(&keyward, &origin).await, token(1));
    assert_eq!(entry(&keyward).await["status"], "connected");
}
