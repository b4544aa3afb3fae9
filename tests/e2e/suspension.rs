//! Stopping agents: suspensions, and leases by label.

use crate::support::*;

const TARGETS: [&str; 4] = ["instance", "agent:default", "api", "API_KEY"];

#[tokio::test]
async fn a_suspension_refuses_across_a_crash_until_it_is_lifted() {
    let origin = Origin::start().await;
    let mut keyward = Keyward::start(origin.addr, &allow_all()).await;

    for target in TARGETS {
        keyward.home.cli(&["suspend", target]).await.ok();
        assert_contains(&keyward.agent.get("/stopped").await.denied(), target);
        keyward.crash().await;
        keyward.agent.get("/stopped").await.denied();
        keyward.home.cli(&["resume", target]).await.ok();
        keyward.agent.get("/resumed").await.ok();
    }
    assert_eq!(origin.targets(), ["/resumed"; 4]);
}

#[tokio::test]
async fn a_suspension_ends_open_streams() {
    for (target, version) in TARGETS.into_iter().flat_map(|target| VERSIONS.map(|version| (target, version))) {
        let mut origin = RawOrigin::start().await;
        let keyward = Keyward::start(origin.addr, &allow_all()).await;
        let pending = keyward.agent.begin(get("/stream").over(version));
        let (mut upstream, _) = origin.request().await;
        upstream.respond_chunked(&[]).await;
        upstream.chunk("first\n").await;
        let mut download = pending.head().await;
        download.expect("first\n").await;

        keyward.admin(&format!("PUT /suspensions/{target}"), Value::Null).await.ok();
        assert!(promptly(download.finish()).await.is_err(), "{target} over {version:?}");
        promptly(upstream.rest()).await;
    }
}

#[tokio::test]
async fn a_suspension_leaves_other_agents_and_connections_alone() {
    let origin = Origin::start().await;
    let policy = api("default = 'allow'\n[agents.default]\n[agents.other]
        [connections.docs]\nhosts = ['other.test']\nsecret = 'DOCS_KEY'\ndefault = 'allow'");
    let keyward = Keyward::start(origin.addr, &policy).await;
    keyward.set_secret("DOCS_KEY", OTHER_SECRET).await;

    for target in ["agent:other", "docs", "DOCS_KEY"] {
        keyward.home.cli(&["suspend", target]).await.ok();
        keyward.agent.get("/a").await.ok();
    }
}

#[tokio::test]
async fn a_yes_does_not_outrank_a_suspension() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &ask_all()).await;
    let pending = keyward.agent.begin(get("/a"));
    let question = keyward.question().await;

    keyward.home.cli(&["suspend", "api"]).await.ok();
    keyward.answer(&question, "allow").await;
    assert!(promptly(pending.try_reply()).await.ok().is_none_or(|reply| reply.status == 403));
    origin.assert_never_dialled();
}

#[tokio::test]
async fn leases_are_listed_and_revoked_by_label() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    let lease = async |job| keyward.lease(json!({"agent": "default", "labels": {"job": job}})).await;
    let (doomed, spared) = ([lease("7").await, lease("7").await], lease("70").await);
    let listed = async |query| keyward.admin(&format!("GET /leases{query}"), Value::Null).await.ok().json();

    assert_eq!(listed("?label=job=70").await["leases"][0]["id"], spared.lease_id());
    assert_lacks(&listed("").await.to_string(), spared.token.as_ref().unwrap());
    for query in ["", "?label=job"] {
        assert_eq!(keyward.admin(&format!("DELETE /leases{query}"), Value::Null).await.status, 400);
    }
    assert_eq!(keyward.admin("DELETE /leases?label=job=7", Value::Null).await.ok().json()["revoked"], 2);
    assert_eq!(listed("?label=job=7").await["leases"], json!([]));
    for sandbox in doomed {
        let mut wire = sandbox.dial().await;
        wire.send(sandbox.connect_head("api.test:443")).await;
        assert_eq!(wire.reply().await.status, 407);
    }
    spared.get("/a").await.ok();
}

#[tokio::test]
async fn a_renewed_lease_outlives_its_first_term_and_an_ended_one_cannot_be_renewed() {
    let origin = Origin::start().await;
    let mut keyward = Keyward::start(origin.addr, &allow_all()).await;
    let terms = json!({"agent": "default", "ttl": "2s"});
    let (lapsed, mut renewed) = (keyward.lease(terms.clone()).await, keyward.lease(terms).await);
    let line = |sandbox: &Sandbox| format!("PATCH /leases/{}", sandbox.lease_id());

    keyward.admin(&line(&renewed), json!({"ttl": "1h"})).await.ok();
    pause(2100).await;
    renewed.get("/a").await.ok();
    assert_eq!(keyward.admin(&line(&lapsed), json!({"ttl": "1h"})).await.status, 404);
    keyward.crash().await;
    renewed.proxy = keyward.server.proxy;
    renewed.get("/a").await.ok();
}
