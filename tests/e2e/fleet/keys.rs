//! Moving a store to PostgreSQL, and replacing its master key and its CA.

use super::*;

const NEW_KEY: &str = "bmV3LW1hc3Rlci1rZXktb2YtdGhlLXRlc3RzLTAxMjM=";

#[tokio::test]
async fn a_home_moves_from_sqlite_with_its_ca_secrets_leases_tokens_and_policy() {
    let origin = Origin::start().await;
    let mut keyward = Keyward::start(origin.addr, &reads()).await;
    let (token, mut revoked) =
        (keyward.token_for("issuer", None).await, keyward.lease(json!({"agent": "default"})).await);
    keyward.revoke(&revoked).await;
    keyward.server.stop(Signal::TERM).await;

    keyward.home.cli(&["backup", "keyward.backup"]).await.ok();
    let (database, key) = (Cluster::shared().database(), keyward.home.read("state/master.key"));
    keyward.home = keyward.home.on(&database).env("KEYWARD_MASTER_KEY", key.trim());
    keyward.home.cli(&["restore", "keyward.backup"]).await.ok();
    keyward.restart().await;
    keyward.home.cli(&["restore", "keyward.backup"]).await.failed();
    keyward.agent.get("/").await.ok();
    assert_eq!(origin.last().authorization(), bearer(SECRET));

    // Only the database can have told a node with a new home.
    let home = Home::new("").reaching(origin.addr).on(&database).env("KEYWARD_MASTER_KEY", key.trim());
    fs::remove_file(home.path("policies/main.toml")).unwrap();
    let (joined, mut agent) = (home.serve().await, keyward.agent.clone());
    (agent.proxy, revoked.proxy) = (joined.server.proxy, joined.server.proxy);
    assert_eq!(joined.agent.ca, agent.ca);
    agent.get("/").await.ok();
    assert_eq!(attempt(&revoked, "api.test", "/").await, Some(407));
    joined.admin_as(Some(&token), "GET /leases", Value::Null).await.ok();
    keyward.home.write("policies/main.toml", allow_all());
    keyward.home.cli(&["policy", "push"]).await.ok();

    // A lost variable must not bring back the old store.
    keyward.server.stop(Signal::TERM).await;
    keyward.home.variables.clear();
    for command in [&["serve"][..], &["backup", "stale.backup"]] {
        assert_contains(&keyward.home.cli(command).await.failed(), "KEYWARD_STORE_URL");
    }
}

/// Restarts one node after another, and has each write a secret that all must read.
async fn roll_out(fleet: &mut Fleet, origin: &Origin, keys: &[&str]) {
    for (number, secret) in [OTHER_SECRET, SECRET, AWKWARD_SECRET].into_iter().enumerate() {
        let node = &mut fleet.nodes[number];
        assert!(node.server.stop(Signal::TERM).await.success());
        node.home.variables.insert("KEYWARD_MASTER_KEY", keys.join(","));
        node.restart().await;
        node.agent.get("/").await.ok();
        node.set_secret("API_KEY", secret).await;
        fleet.catch_up().await;
        for sandbox in fleet.everywhere(&fleet.agent) {
            sandbox.get("/").await.ok();
            assert_eq!(origin.last().authorization(), bearer(secret));
        }
    }
}

#[tokio::test]
async fn the_master_key_is_replaced_one_node_at_a_time() {
    let (origin, mut fleet) = start(SHORT_HOLD).await;
    fleet.nodes[0].set_secret("UNTOUCHED", "sealed-under-the-old-key").await;
    let question = fleet.nodes[0].ask(&fleet.agent, post("/upload", noise(2_000_000))).await;

    roll_out(&mut fleet, &origin, &[MASTER_KEY, NEW_KEY]).await;
    roll_out(&mut fleet, &origin, &[NEW_KEY, MASTER_KEY]).await;
    fleet.nodes[1].home.cli(&["key", "rotate"]).await.ok();
    roll_out(&mut fleet, &origin, &[NEW_KEY]).await;

    let node = &fleet.nodes[2];
    assert_eq!(node.home.cli(&["secret", "reveal", "UNTOUCHED"]).await.ok(), "sealed-under-the-old-key");
    let line = format!("GET /approvals/{}/body", question["id"].as_str().unwrap());
    assert!(node.admin(&line, Value::Null).await.ok().body == noise(2_000_000));
    assert_contains(&Home::new("").on(&fleet.database).cli(&["serve"]).await.failed(), "master key");
}

#[tokio::test]
async fn a_new_ca_reaches_all_nodes_in_two_steps() {
    let (_origin, fleet) = start("").await;
    let published = async || {
        pause(1000).await;
        let [pem, others @ ..] = fleet.nodes.each_ref().map(|node| node.home.read("certs/ca.pem"));
        assert_eq!(others, [pem.clone(), pem.clone()]);
        pem
    };
    let trusts = async |ca: &str| {
        let handshakes = fleet.nodes.iter().map(async |node| {
            node.agent.tunnel("api.test:443").await.handshake("api.test", ca, &["http/1.1"]).await.is_ok()
        });
        join_all(handshakes).await
    };
    let old = fleet.agent.ca.clone();
    assert_eq!(trusts(&old).await, [true; 3]);

    fleet.nodes[0].home.cli(&["ca", "rotate"]).await.ok();
    let both = published().await;
    assert!(both.contains(old.trim()) && both.matches("BEGIN CERTIFICATE").count() == 2, "{both}");
    assert_eq!(trusts(&old).await, [true; 3]);

    fleet.nodes[1].home.cli(&["ca", "rotate"]).await.ok();
    let new = published().await;
    assert!(both.contains(new.trim()) && !new.contains(old.trim()), "{new}");
    assert_eq!((trusts(&new).await, trusts(&old).await), (vec![true; 3], vec![false; 3]));
}
