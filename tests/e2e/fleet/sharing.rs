//! What one node is told, and all must know.

use super::*;
use crate::console::sessions::Session;
use crate::tokens::issuer::{Issuer, signed_in, token};
use crate::tokens::{oauth2, set_client};

/// The time that a change has to reach every node. Nothing may call their admin APIs meanwhile, which would hurry them.
const SECOND: u64 = 1000;

#[tokio::test]
async fn a_new_lease_and_a_new_token_work_on_all_nodes_at_once() {
    let (origin, fleet) = start("").await;
    let load = Load::on(&fleet);

    for issuer in fleet.nodes.iter().cycle().take(12) {
        let sandboxes = fleet.everywhere(&issuer.lease(json!({"agent": "default"})).await);
        assert_contains(&sandboxes[0].env["HTTPS_PROXY"], &fleet.agent.proxy.to_string());
        for reply in join_all(sandboxes.iter().map(|sandbox| sandbox.get("/leased"))).await {
            reply.ok();
        }
        let token = issuer.token_for("monitor", None).await;
        for reply in
            join_all(fleet.nodes.iter().map(|node| node.admin_as(Some(&token), "GET /status", Value::Null))).await
        {
            reply.ok();
        }
    }
    assert!(
        origin.seen().iter().filter(|seen| seen.target == "/leased").all(|seen| seen.authorization() == bearer(SECRET))
    );
    load.assert_served().await;
}

#[tokio::test]
async fn a_suspension_a_secret_a_policy_and_a_revocation_hold_on_all_nodes_within_a_second() {
    let (origin, fleet) = start("").await;
    let (load, [first, second, third]) = (Load::on(&fleet), &fleet.nodes);
    let sandboxes = fleet.everywhere(&second.agent);
    let statuses = async || {
        pause(SECOND).await;
        join_all(sandboxes.iter().map(|sandbox| attempt(sandbox, "api.test", "/probe"))).await
    };
    assert_eq!(statuses().await, [Some(200); 3]);

    first.admin("PUT /suspensions/api", Value::Null).await.ok();
    assert_eq!(statuses().await, [Some(403); 3]);

    second.admin("DELETE /suspensions/api", Value::Null).await.ok();
    third.set_secret("API_KEY", OTHER_SECRET).await;
    assert_eq!(statuses().await, [Some(200); 3]);

    second.set_policy(&(api("default = 'deny'") + OPEN_HOST)).await;
    assert_eq!(statuses().await, [Some(403); 3]);

    third.revoke(&second.agent).await;
    assert_eq!(statuses().await, [Some(407); 3]);

    let probes = origin.seen().into_iter().filter(|seen| seen.target == "/probe");
    let expected = [SECRET, OTHER_SECRET].map(|secret| vec![bearer(secret); 3]).concat();
    assert_eq!(Vec::from_iter(probes.map(|seen| seen.authorization().to_owned())), expected);
    load.assert_served().await;
}

#[tokio::test]
async fn a_suspension_or_a_revocation_ends_the_streams_of_other_nodes() {
    let mut origin = RawOrigin::start().await;
    let fleet = Fleet::start(Cluster::shared(), || Home::new(&reads()).reaching(origin.addr)).await;

    for line in [format!("DELETE /leases/{}", fleet.nodes[0].agent.lease_id()), "PUT /suspensions/api".into()] {
        let lease = &fleet.nodes[usize::from(line.starts_with("PUT"))].agent;
        let mut streams = Vec::new();
        for sandbox in fleet.everywhere(lease) {
            let pending = sandbox.begin(get("/stream"));
            let (mut upstream, _) = origin.request().await;
            upstream.respond_chunked(&[]).await;
            upstream.chunk("first\n").await;
            streams.push((upstream, pending.head().await));
        }
        fleet.nodes[2].admin(&line, Value::Null).await.ok();
        for (_upstream, download) in streams {
            assert!(promptly(download.finish()).await.is_err(), "{line}");
        }
    }
}

#[tokio::test]
async fn a_refresh_token_is_used_once_however_the_nodes_race() {
    let (mut issuer, origin) = (Issuer::start().await, Origin::start().await);
    let fleet = Fleet::start(Cluster::shared(), || issuer.home(origin.addr, &oauth2(""))).await;
    set_client(&fleet.nodes[1], signed_in()).await;
    fleet.catch_up().await;
    let sandboxes = fleet.everywhere(&fleet.agent);

    for round in 0..6 {
        // In every other round, the first refresh is still under way when the others want theirs.
        let (is_slow, before) = (round % 2 == 0, issuer.fetches().await.len());
        issuer.set(json!({"life": 1, "hold": is_slow})).await;
        let crowd = Vec::from_iter(sandboxes.iter().cycle().take(9).map(|sandbox| sandbox.begin(get("/"))));
        if is_slow {
            issuer.wait_for_fetches(before + 1).await;
            pause(300).await;
            issuer.set(json!({"hold": false})).await;
        }
        for request in crowd {
            request.reply().await.ok();
        }
        pause(1100).await;
    }
    let fetches = issuer.fetches().await;
    assert!(fetches.len() >= 6 && fetches.iter().all(|outcome| outcome == "ok"), "{fetches:?}");
    let issued = Vec::from_iter((1..=fetches.len()).map(token));
    assert!(origin.seen().iter().all(|seen| issued.iter().any(|token| token == seen.authorization())));
}

#[tokio::test]
async fn the_log_and_the_console_show_each_record_of_each_node_once() {
    let (_origin, fleet) = start("").await;
    let paths = Vec::from_iter((10..22).map(|number| format!("/balanced/{number}")));
    for path in &paths {
        fleet.agent.get(path).await.ok();
    }
    for node in &fleet.nodes {
        node.records(1).await;
    }
    pause(SECOND).await;

    // The balancer may send a session's next request to any node.
    let session = Session::of(&fleet.nodes[0], OWNER_TOKEN).await;
    for node in &fleet.nodes {
        let page = session.call(node, "GET /console/view/activity").await.ok().text();
        for path in &paths {
            assert_eq!(page.matches(path).count(), 1, "{path} in {page}");
        }
    }
    assert_one_log(&fleet).await;
}
