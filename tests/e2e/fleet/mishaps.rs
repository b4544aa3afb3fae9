//! What operators and agents do to a fleet that the happy path does not foresee.

use rustix::process::kill_process;

use super::*;

#[tokio::test]
async fn a_node_notices_a_database_put_back_in_time_even_if_others_have_written_past_its_place() {
    let (_origin, fleet) = start_in(Cluster::private(), "").await;
    let (cluster, [writer, sleeper, _]) = (&fleet.database.cluster, &fleet.nodes);
    cluster.stop("fast").await;
    cluster.snapshot();
    cluster.start().await;
    fleet.all_report(200, "ready").await;
    for _ in 0..3 {
        writer.lease(json!({"agent": "default"})).await;
    }
    fleet.catch_up().await;

    kill_process(sleeper.server.pid, Signal::STOP).unwrap();
    cluster.stop("immediate").await;
    cluster.rewind();
    cluster.start().await;
    restarted(writer).await;
    writer.admin("PUT /suspensions/api", Value::Null).await.ok();
    for _ in 0..5 {
        writer.lease(json!({"agent": "default"})).await;
    }
    kill_process(sleeper.server.pid, Signal::CONT).unwrap();

    restarted(sleeper).await;
    sleeper.agent.get("/").await.denied();
}

#[tokio::test]
async fn a_suspension_made_while_the_database_is_away_holds_there_and_reaches_the_others_later() {
    let (_origin, fleet) = start_in(Cluster::private(), "store.grace = '2m'").await;
    let (cluster, sandboxes) = (&fleet.database.cluster, fleet.everywhere(&fleet.agent));
    cluster.stop("fast").await;
    fleet.all_report(200, "grace").await;

    fleet.nodes[0].admin("PUT /suspensions/api", Value::Null).await;
    sandboxes[0].get("/").await.denied();

    cluster.start().await;
    fleet.all_report(200, "ready").await;
    fleet.nodes[1].set_secret("SPARE", OTHER_SECRET).await;
    fleet.nodes[1].admin("PUT /suspensions/SPARE", Value::Null).await.ok();
    fleet.catch_up().await;
    sandboxes[0].get("/").await.denied();
    for sandbox in &sandboxes {
        eventually("the suspension to spread", async || (sandbox.get("/").await.status == 403).then_some(())).await;
    }
}

#[tokio::test]
async fn nodes_whose_homes_were_copied_from_one_neither_lose_nor_multiply_records() {
    let (_origin, mut fleet) = start("").await;
    fleet.nodes[0].agent.get("/").await.ok();
    fleet.nodes[0].records(1).await;
    let [from, to] = [0, 1].map(|number| fleet.nodes[number].home.path("state"));
    for node in &mut fleet.nodes[..2] {
        node.server.stop(Signal::TERM).await;
    }
    run(command("cp", &from).args(["-a", "."]).arg(to), "").await.ok();
    for node in &mut fleet.nodes[..2] {
        node.restart().await;
    }

    for (number, count) in [(0, 3), (1, 1), (0, 1), (1, 5)] {
        for _ in 0..count {
            fleet.nodes[number].agent.get("/").await.ok();
        }
        pause(500).await;
    }
    let shown = async || fleet.nodes[2].home.cli(&["log", "-n", "1000"]).await.ok().lines().count();
    eventually("every record", async || (shown().await >= 11).then_some(())).await;
    pause(1000).await;
    assert_eq!(shown().await, 11);
}

#[tokio::test]
async fn a_request_that_is_refused_for_too_many_questions_writes_no_body_to_the_database() {
    let (_origin, fleet) = start("approvals.hold = '100ms'\nlimits.open_questions = 1").await;
    let node = &fleet.nodes[0];
    node.ask(&node.agent, post("/first", "")).await;

    node.agent.send(post("/second", noise(3_000_000))).await.refused(429, "rate_limited");
    // Deleted rows still take their room.
    let size: usize = fleet.database.execute("SELECT pg_total_relation_size('bodies')").trim().parse().unwrap();
    assert!(size < 1_000_000, "{size} bytes");
}

#[tokio::test]
async fn deleting_a_nodes_rotated_files_neither_loses_nor_multiplies_records() {
    let (_origin, fleet) = start("audit.rotate = '2KiB'").await;
    let node = &fleet.nodes[0];
    let shown = async || node.home.cli(&["log", "-n", "1000"]).await.ok().lines().count();
    for total in [12, 24] {
        for _ in 0..12 {
            node.agent.get("/").await.ok();
            pause(50).await;
        }
        eventually("every record", async || (shown().await >= total).then_some(())).await;
        run(command("sh", &node.home.path("state")).args(["-c", "rm audit-*"]), "").await.ok();
        pause(600).await;
        assert_eq!(shown().await, total);
    }
}

#[tokio::test]
async fn a_node_that_cannot_publish_the_next_ca_still_follows_later_changes() {
    let (_origin, fleet) = start("").await;
    let [first, stuck, _] = &fleet.nodes;
    let bundle = stuck.home.path("certs/bundle.pem");
    fs::remove_file(&bundle).and_then(|()| fs::create_dir(&bundle)).unwrap();

    first.admin("POST /ca/rotate", Value::Null).await.ok();
    first.admin("PUT /suspensions/api", Value::Null).await.ok();
    eventually("the suspension", async || (attempt(&stuck.agent, "api.test", "/").await == Some(403)).then_some(()))
        .await;
    assert!(stuck.home.log().contains("certs/ is out of date"));
    fs::remove_dir(bundle).unwrap();
}

#[tokio::test]
async fn a_node_that_has_missed_changes_which_the_store_no_longer_lists_starts_afresh() {
    let (_origin, fleet) = start("").await;
    let [writer, sleeper, _] = &fleet.nodes;
    kill_process(sleeper.server.pid, Signal::STOP).unwrap();
    writer.admin("PUT /suspensions/api", Value::Null).await.ok();
    writer.lease(json!({"agent": "default"})).await;
    writer.status().await;
    fleet.database.execute("DELETE FROM notices WHERE id < (SELECT MAX(id) FROM notices)");
    kill_process(sleeper.server.pid, Signal::CONT).unwrap();

    restarted(sleeper).await;
    sleeper.agent.get("/").await.denied();
}

#[tokio::test]
async fn nodes_refuse_requests_while_the_store_has_a_policy_that_they_cannot_load() {
    let (origin, fleet) = start("").await;
    let rewrite = |content: &str| {
        fleet.database.execute(&format!(
            "UPDATE counters SET value = value + 1 WHERE name = 'notices'; UPDATE documents SET content = {content}; \
             INSERT INTO notices SELECT value, '\"policy\"', '', 1 FROM counters WHERE name = 'notices'"
        ))
    };

    let parked = fleet.nodes[1].agent.begin(post("/parked", ""));
    fleet.nodes[1].question().await;

    rewrite("content || E'\\n[future]'");
    fleet.all_report(503, "policy_unloadable").await;
    fleet.nodes[1].agent.get("/").await.refused(503, "unavailable");
    promptly(parked.reply()).await.refused(503, "unavailable");
    origin.assert_never_dialled();

    rewrite("replace(content, E'\\n[future]', '')");
    fleet.all_report(200, "ready").await;
    fleet.nodes[1].agent.get("/").await.ok();
}
