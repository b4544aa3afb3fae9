//! Nodes that die, and a database that goes away.

use super::*;

#[tokio::test]
async fn a_killed_node_is_passed_over_and_comes_back_knowing_what_it_missed() {
    let (origin, mut fleet) = start("").await;
    let (load, revoked) = (Load::on(&fleet), fleet.nodes[1].agent.clone());
    fleet.nodes[1].records(5).await;

    fleet.nodes[1].server.stop(Signal::KILL).await;
    for _ in 0..6 {
        fleet.agent.get("/meanwhile").await.ok();
    }
    fleet.nodes[0].revoke(&revoked).await;
    fleet.nodes[2].admin("PUT /suspensions/api", Value::Null).await.ok();
    fleet.nodes[1].restart().await;

    assert_eq!(attempt(&revoked, "api.test", "/refused").await, Some(407));
    fleet.everywhere(&fleet.agent)[1].get("/refused").await.denied();
    // The balancer takes it back.
    fleet.nodes[1].records(fleet.nodes[1].audit().len() + 10).await;
    let outcomes = load.finish().await;
    // Each of the three clients may have had a request on that node.
    assert!(outcomes.values().filter(|status| **status != Some(200)).count() <= 3, "{outcomes:?}");
    assert_eq!(arrivals(&origin, "/refused"), 0);
    assert_one_log(&fleet).await;
}

#[tokio::test]
async fn within_the_grace_nodes_serve_from_memory_ask_nothing_and_take_no_change() {
    let (origin, fleet) = start_in(Cluster::private(), "approvals.hold = '100ms'\nstore.grace = '2m'").await;
    let (cluster, [first, second, third]) = (&fleet.database.cluster, &fleet.nodes);
    let (sandboxes, revoked) = (fleet.everywhere(&fleet.agent), fleet.everywhere(&second.agent));
    first.revoke(&second.agent).await;
    third.answer(&first.ask(&first.agent, post("/once", "")).await, "allow").await.ok();
    fleet.catch_up().await;
    let load = Load::on(&fleet);

    cluster.stop("immediate").await;
    fleet.all_report(200, "grace").await;
    let findings = first.home.cli(&["doctor", "--host"]).await;
    assert_contains(&findings.stdout, "the server cannot reach it");
    let checks = (0..3).map(async |number| {
        let (node, sandbox) = (&fleet.nodes[number], &sandboxes[number]);
        sandbox.get("/allowed").await.ok();
        assert_ne!(attempt(&revoked[number], "api.test", "/revoked").await, Some(200));
        sandbox.send(post("/new", "")).await.refused(503, "unavailable");
        // No node can know that another has not spent the yes.
        sandbox.send(post("/once", "")).await.refused(503, "unavailable");
        assert_eq!(node.admin("PUT /secrets/policy/api", json!({"default": "deny"})).await.status, 503);
        assert_eq!(node.admin("POST /leases", json!({"agent": "default"})).await.status, 503);
    });
    join_all(checks).await;

    cluster.start().await;
    fleet.all_report(200, "ready").await;
    assert!(second.questions().await.is_empty());
    let retries = join_all(sandboxes.iter().map(|sandbox| sandbox.send(post("/once", "")))).await;
    assert_eq!(retries.iter().filter(|reply| reply.status == 200).count(), 1, "{retries:?}");
    assert_eq!(["/allowed", "/revoked", "/new", "/once"].map(|path| arrivals(&origin, path)), [3, 0, 0, 1]);

    // Now while records are on their way to it.
    cluster.stop("fast").await;
    cluster.start().await;
    load.assert_served().await;
    fleet.all_report(200, "ready").await;
    assert_one_log(&fleet).await;
}

#[tokio::test]
async fn past_the_grace_nodes_refuse_everything_and_end_their_streams_until_the_database_is_back() {
    let mut origin = RawOrigin::start().await;
    let home = || Home::new(&reads()).reaching(origin.addr).settings("store.grace = '3s'");
    let fleet = Fleet::start(Cluster::private(), home).await;
    let (cluster, sandboxes) = (&fleet.database.cluster, fleet.everywhere(&fleet.agent));
    let (mut streams, mut idle) = (Vec::new(), Vec::new());
    for sandbox in &sandboxes {
        let pending = sandbox.begin(get("/stream"));
        let (mut upstream, _) = origin.request().await;
        upstream.respond_chunked(&[]).await;
        upstream.chunk("first\n").await;
        streams.push((upstream, pending.head().await));
        idle.push(sandbox.wire().await);
    }
    let parked = sandboxes[0].begin(post("/parked", ""));
    let question = fleet.nodes[1].question().await;

    cluster.stop("fast").await;
    fleet.all_report(503, "store_lost").await;
    for (_upstream, download) in streams {
        assert!(promptly(download.finish()).await.is_err());
    }
    assert!(promptly(parked.try_reply()).await.ok().is_none_or(|reply| reply.status == 503));
    for mut wire in idle {
        wire.try_send("GET / HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n").await.ok();
        let answer = wire.rest().await;
        assert!(answer.is_empty() || answer.starts_with("HTTP/1.1 503"), "{answer}");
    }
    for (node, sandbox) in fleet.nodes.iter().zip(&sandboxes) {
        for url in ["https://api.test/", "https://other.test/"] {
            let reply = sandbox.get_absolute(url).await;
            reply.refused(503, "unavailable");
            assert!(reply.header("retry-after").is_some());
        }
        node.admin_as(None, "GET /healthz", Value::Null).await.ok();
    }
    let is_off = async || attempt(&fleet.agent, "api.test", "/").await.is_none().then_some(());
    eventually("the balancer to drop every node", is_off).await;
    assert_eq!(origin.connections(), 3);

    cluster.start().await;
    fleet.all_report(200, "ready").await;
    assert_eq!(fleet.nodes[2].question().await["id"], question["id"]);
    for sandbox in &sandboxes {
        let pending = sandbox.begin(get("/again"));
        let (mut upstream, head) = origin.request().await;
        assert_contains(&head, "GET /again");
        upstream.respond("ok").await;
        pending.reply().await.ok();
    }
    assert_one_log(&fleet).await;
}

#[tokio::test]
async fn nodes_that_find_the_database_put_back_in_time_start_afresh() {
    let (origin, fleet) = start_in(Cluster::private(), "").await;
    let cluster = &fleet.database.cluster;
    cluster.stop("fast").await;
    cluster.snapshot();
    cluster.start().await;
    fleet.all_report(200, "ready").await;

    let forgotten = fleet.nodes[0].lease(json!({"agent": "default"})).await;
    fleet.nodes[1].set_secret("API_KEY", OTHER_SECRET).await;
    fleet.catch_up().await;
    fleet.agent.get("/later").await.ok();
    assert_one_log(&fleet).await;

    cluster.stop("fast").await;
    cluster.rewind();
    cluster.start().await;
    join_all(fleet.nodes.iter().map(restarted)).await;
    fleet.all_report(200, "ready").await;
    for (gone, kept) in fleet.everywhere(&forgotten).iter().zip(fleet.everywhere(&fleet.agent)) {
        assert_eq!(attempt(gone, "api.test", "/").await, Some(407));
        kept.get("/").await.ok();
        assert_eq!(origin.last().authorization(), bearer(SECRET));
    }
    assert_one_log(&fleet).await;
}

#[tokio::test]
async fn the_password_in_the_url_reaches_no_error() {
    let url = Cluster::shared().database().url();
    let (server, _) = url.rsplit_once('/').unwrap();
    let (account, _) = url.rsplit_once('@').unwrap();

    for url in [
        format!("{server}/absent"),
        format!("{server}/postgres?sslmode=verify-full"),
        format!("{server}/postgres?sslmode=perhaps"),
        format!("{server}/absent?sslpassword={OTHER_SECRET}"),
        format!("{account}@127.0.0.1:port/absent"),
        format!("{account}-wrong@{}/postgres", server.rsplit_once('@').unwrap().1),
        url.replace("postgres://", "mysql://"),
    ] {
        // The password is a canary, so the home looks for it in all that is printed.
        let home = Home::new("").env("KEYWARD_STORE_URL", &url).env("KEYWARD_MASTER_KEY", MASTER_KEY);
        for command in [&["serve"][..], &["secret", "list"], &["backup", "copy"]] {
            assert_contains(&home.cli(command).await.failed(), "KEYWARD_STORE_URL");
        }
    }

    let home = Home::new("");
    for settings in [format!("[store]\nurl = '{url}"), format!("store = {{ url = '{url}', grase = '1s' }}")] {
        home.write("keyward.toml", settings);
        assert_contains(&home.cli(&["serve"]).await.failed(), "keyward.toml");
    }
    home.write("keyward.toml", "");
}

#[tokio::test]
async fn a_node_speaks_tls_to_a_database_that_it_can_verify_and_to_no_other() {
    let database = Cluster::private().database();
    database.cluster.require_tls().await;
    let home = Home::new("").env("KEYWARD_MASTER_KEY", MASTER_KEY);
    home.write("db-ca.pem", &PKI.ca);
    let url = database.url() + "?sslmode=verify-full";

    let home = home.env("KEYWARD_STORE_URL", &url);
    assert_contains(&home.cli(&["serve"]).await.failed(), "certificate");
    let trusting = format!("{url}&sslrootcert={}", home.path("db-ca.pem").display());
    assert_eq!(home.env("KEYWARD_STORE_URL", &trusting).serve().await.status().await["store"], "postgres");
}

#[tokio::test]
async fn a_post_that_the_origin_has_had_is_not_invited_to_run_again_when_the_grace_ends() {
    let mut origin = RawOrigin::start().await;
    let database = Cluster::private().database();
    let keyward =
        Home::new(&allow_all()).reaching(origin.addr).on(&database).settings("store.grace = '2s'").serve().await;
    let pending = keyward.agent.begin(post("/pay", ""));
    let _thinking = origin.request().await;

    database.cluster.stop("fast").await;
    let reply = pending.reply().await;
    assert_contains(&reply.refused(503, "unavailable"), "may have acted");
    assert_eq!((reply.header("retry-after"), reply.header("x-should-retry")), (None, Some("false")));
    database.cluster.start().await;
}
