//! Questions that are asked on one node and answered on another.

use std::collections::BTreeSet;

use super::*;
use crate::webhook::{KEY, arrival, parsed};

#[tokio::test]
async fn a_question_and_its_body_are_read_and_answered_on_other_nodes() {
    let (origin, fleet) = start("").await;
    let load = Load::on(&fleet);

    for (number, length) in [1000, 5_000_000].into_iter().enumerate() {
        let [asker, reader, answerer] = [0, 1, 2].map(|step| &fleet.nodes[(number + step) % 3]);
        let path = format!("/upload/{length}");
        let pending = asker.agent.begin(post(&path, noise(length)));
        let question = reader.question().await;
        let line = format!("GET /approvals/{}/body", question["id"].as_str().unwrap());
        assert!(reader.admin(&line, Value::Null).await.ok().body == noise(length));
        assert_eq!(arrivals(&origin, &path), 0);

        answerer.answer(&question, "allow").await.ok();
        promptly(pending.reply()).await.ok();
        let sent = Vec::from_iter(origin.seen().into_iter().filter(|seen| seen.target == path));
        assert!(sent.len() == 1 && sent[0].body == noise(length));
    }
    load.assert_served().await;
}

#[tokio::test]
async fn a_question_and_its_large_body_outlive_the_node_that_asked() {
    let (origin, mut fleet) = start(SHORT_HOLD).await;
    let call = || post("/upload", noise(2_000_000));
    let question = fleet.nodes[0].ask(&fleet.nodes[0].agent, call()).await;
    fleet.nodes[0].server.stop(Signal::KILL).await;

    let line = format!("GET /approvals/{}/body", question["id"].as_str().unwrap());
    assert!(fleet.nodes[1].admin(&line, Value::Null).await.ok().body == noise(2_000_000));
    fleet.nodes[1].approve().await;
    pause(1000).await;
    fleet.agent.send(call()).await.ok();
    fleet.agent.send(call()).await.refused(503, "approval_pending");
    assert_eq!(origin.targets(), ["/upload"]);
}

#[tokio::test]
async fn identical_requests_racing_on_all_nodes_share_one_question() {
    let (_origin, fleet) = start(SHORT_HOLD).await;
    let sandboxes = fleet.everywhere(&fleet.agent);

    for round in 0..10 {
        let asked = join_all(sandboxes.iter().map(|sandbox| sandbox.send(post("/race", round.to_string())))).await;
        asked.iter().for_each(|reply| drop(reply.refused(503, "approval_pending")));
        let ids = BTreeSet::from_iter(asked.iter().map(|reply| reply.json()["approvalId"].to_string()));
        assert_eq!(ids.len(), 1, "round {round}: {asked:?}");
    }
    assert_eq!(fleet.nodes[0].questions().await.len(), 10);
}

#[tokio::test]
async fn identical_requests_racing_on_all_nodes_spend_one_yes_once() {
    let (origin, fleet) = start("approvals.hold = '100ms'\nlimits.open_questions = 200").await;
    let (load, sandboxes) = (Load::on(&fleet), fleet.everywhere(&fleet.agent));

    for (round, node) in fleet.nodes.iter().cycle().take(24).enumerate() {
        let path = format!("/race/{round}");
        let race = || join_all(sandboxes.iter().cycle().take(6).map(|sandbox| sandbox.send(post(&path, "amount=5"))));
        let question = node.ask(&fleet.agent, post(&path, "amount=5")).await;

        // The yes comes before the retries, or among them.
        let mut replies = Vec::new();
        if round % 2 == 0 {
            node.answer(&question, "allow").await.ok();
        } else {
            let answer;
            (answer, replies) = tokio::join!(node.answer(&question, "allow"), race());
            answer.ok();
        }
        fleet.catch_up().await;
        replies.extend(race().await);

        let (passed, waiting): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 200);
        waiting.iter().for_each(|reply| drop(reply.refused(503, "approval_pending")));
        assert_eq!((passed.len(), arrivals(&origin, &path)), (1, 1), "round {round}");
    }
    load.assert_served().await;
}

#[tokio::test]
async fn a_yes_and_a_no_racing_on_two_nodes_have_one_outcome() {
    let (origin, fleet) = start("").await;
    let load = Load::on(&fleet);

    for round in 0..24 {
        let [asker, approver, denier] = [0, 1, 2].map(|step| &fleet.nodes[(round + step) % 3]);
        let path = format!("/race/{round}");
        let pending = asker.agent.begin(post(&path, ""));
        let question = asker.question().await;
        let (yes, no) = tokio::join!(approver.answer(&question, "allow"), denier.answer(&question, "deny"));
        let (state, status) = match (yes.status, no.status) {
            (200, 409) => ("allowed", 200),
            (409, 200) => ("denied", 403),
            _ => panic!("round {round}: {yes:?} and {no:?}"),
        };
        assert_eq!(pending.reply().await.status, status, "round {round}");
        assert_eq!(arrivals(&origin, &path), usize::from(status == 200), "round {round}");
        for node in &fleet.nodes {
            assert_eq!(node.look_up(&question).await["state"], state, "round {round}");
        }
    }
    load.assert_served().await;
}

#[tokio::test]
async fn each_webhook_is_delivered_once() {
    let receiver = Origin::speaking(Speaks::ClearText).await;
    let webhook = format!("approvals.webhook = {{ url = 'http://{}/', secret = 'WEBHOOK_KEY' }}", receiver.addr);
    let (_origin, fleet) = start(&format!("{SHORT_HOLD}\n{webhook}")).await;
    fleet.nodes[0].set_secret("WEBHOOK_KEY", KEY).await;
    fleet.catch_up().await;

    let rounds = fleet.nodes.iter().cycle().take(12).enumerate().map(async |(round, node)| {
        let question = node.ask(&fleet.agent, post("/refunds", round.to_string())).await;
        let is_told = async || receiver.seen().into_iter().find(|seen| parsed(seen)["data"]["id"] == question["id"]);
        eventually("a delivery", is_told).await;
        node.answer(&question, "deny").await.ok();
        ["approval.requested", "approval.resolved"].map(|kind| format!("{} {}", question["id"], json!(kind)))
    });
    let mut expected = join_all(rounds).await.concat();
    arrival(&receiver, expected.len() - 1).await;
    pause(1500).await;

    let events = receiver.seen().into_iter().map(|seen| parsed(&seen));
    let mut delivered = Vec::from_iter(events.map(|event| format!("{} {}", event["data"]["id"], event["type"])));
    expected.sort();
    delivered.sort();
    assert_eq!(delivered, expected);
}

#[tokio::test]
async fn two_nodes_that_give_one_standing_yes_at_once_store_it_once() {
    let oncall = "approvers = ['oncall@corp.example']";
    let rules = ["/a", "/b"].map(|path| format!("{{ paths = '{path}', action = 'ask', {oncall} }}")).join(", ");
    let policy = api(&format!("rules = [{rules}]\ngate = {{ {oncall}, scope = 'conversation' }}"));
    let fleet = Fleet::start(Cluster::shared(), || Home::new(&policy).settings(SHORT_HOLD)).await;
    let [first, second, _] = &fleet.nodes;
    let token = first.token_for("owner", Some("oncall@corp.example")).await;

    for _ in 0..8 {
        let sandbox = first.lease(json!({"agent": "default"})).await;
        let (a, b) = (first.ask(&sandbox, get("/a")).await, first.ask(&sandbox, get("/b")).await);
        let yes = || json!({"decision": "allow"});
        let (one, other) = tokio::join!(first.answer_as(&token, &a, yes()), second.answer_as(&token, &b, yes()));
        assert_eq!((one.status, other.status), (200, 200));
    }
    assert_eq!(fleet.database.execute("SELECT COUNT(*) FROM releases").trim(), "8");
}
