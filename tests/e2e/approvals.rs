//! Requests that wait for a person.

use crate::support::*;

async fn start(settings: &str) -> (Origin, Keyward) {
    let origin = Origin::start().await;
    let policy = api("default = 'allow'\nrules = [{ methods = 'POST', action = 'ask', why = 'Moves money' }]");
    let keyward = Home::new(&policy).reaching(origin.addr).settings(settings).serve().await;
    (origin, keyward)
}

fn refund() -> Call {
    post("/refunds", "amount=5")
}

fn id(question: &Value) -> &str {
    question["id"].as_str().unwrap()
}

#[tokio::test]
async fn a_yes_through_the_api_sends_the_request_once() {
    let (origin, keyward) = start("").await;
    let agent = keyward.env(&["--conversation", "chat-1"]).await;

    let pending = agent.begin(refund());
    let question = keyward.question().await;
    for (field, value) in [
        ("state", "pending"),
        ("agent", "default"),
        ("conversationId", "chat-1"),
        ("subject", "api"),
        ("method", "POST"),
        ("url", "https://api.test/refunds"),
        ("why", "Moves money"),
    ] {
        assert_eq!(question[field], value, "{field}");
    }
    assert_eq!(question["reasons"], json!(["rule"]));

    keyward.answer(&question, "allow").await.ok();
    pending.reply().await.ok();
    assert_eq!(keyward.answer(&question, "deny").await.status, 409);
    assert_eq!(origin.targets(), ["/refunds"]);
    assert_eq!((origin.last().authorization(), &origin.last().body[..]), (&*bearer(SECRET), &b"amount=5"[..]));
}

#[tokio::test]
async fn the_command_line_lists_and_approves() {
    let (_origin, keyward) = start("").await;
    let pending = keyward.agent.begin(refund());
    let question = keyward.question().await;

    assert_contains(&keyward.home.cli(&["approvals"]).await.ok(), id(&question));
    let listing: Value = serde_json::from_str(&keyward.home.cli(&["approvals", "--json"]).await.ok()).unwrap();
    assert_eq!(listing["approvals"][0]["id"], question["id"]);
    keyward.home.cli(&["approve", id(&question)]).await.ok();
    pending.reply().await.ok();
    keyward.home.cli(&["approve", "no-such-question"]).await.failed();
}

#[tokio::test]
async fn a_no_carries_its_note_and_is_remembered() {
    let (origin, keyward) = start("").await;
    let pending = keyward.agent.begin(refund());

    keyward.home.cli(&["deny", id(&keyward.question().await), "--note", "Not this customer"]).await.ok();
    assert_contains(&pending.reply().await.refused(403, "approval_denied"), "Not this customer");
    keyward.agent.send(refund()).await.refused(403, "approval_denied");
    origin.assert_never_dialled();
}

#[tokio::test]
async fn past_the_hold_a_late_yes_lets_one_identical_retry_through() {
    let (origin, keyward) = start("approvals.hold = '300ms'").await;
    let agent = &keyward.agent;

    let waiting = agent.send(refund()).await;
    waiting.refused(503, "approval_pending");
    assert!(waiting.header("retry-after").is_some());
    assert_eq!(waiting.json()["approvalId"], keyward.question().await["id"]);
    keyward.approve().await;

    agent.send(post("/refunds", "amount=5000")).await.refused(503, "approval_pending");
    origin.assert_never_dialled();
    agent.send(refund()).await.ok();
    agent.send(refund()).await.refused(503, "approval_pending");
    assert_eq!(origin.seen().len(), 1);
}

#[tokio::test]
async fn nothing_is_sent_for_a_client_that_left() {
    for version in VERSIONS {
        for length in [1000, 5_000_000] {
            let (origin, keyward) = start("").await;
            let call = || post("/refunds", noise(length)).over(version);

            let pending = keyward.agent.begin(call());
            let question = keyward.question().await;
            drop(pending);
            // The record shows that the proxy has noticed.
            keyward.record("/refunds").await;
            keyward.answer(&question, "allow").await.ok();
            pause(300).await;
            origin.assert_never_dialled();

            keyward.agent.send(call()).await.ok();
            assert_eq!(origin.seen().len(), 1);
        }
    }
}

#[tokio::test]
async fn retries_share_one_question() {
    let (_origin, keyward) = start("approvals.hold = '300ms'").await;

    let retry = |attempt: u32| keyward.agent.begin(refund().header("idempotency-key", attempt.to_string()));
    for pending in (0..20).map(retry).collect::<Vec<_>>() {
        pending.reply().await.refused(503, "approval_pending");
    }
    assert_eq!(keyward.questions().await.len(), 1);
}

#[tokio::test]
async fn racing_answers_have_one_outcome_and_the_origin_agrees() {
    let (origin, keyward) = start("").await;

    for (round, decisions) in [["allow", "deny"], ["deny", "allow"]].repeat(3).into_iter().enumerate() {
        let before = origin.seen().len();
        let pending = keyward.agent.begin(post("/refunds", round.to_string()));
        let question = keyward.question().await;
        let answers = futures_util::future::join_all(decisions.map(|d| keyward.answer(&question, d))).await;
        let allowed = match [answers[0].status, answers[1].status] {
            [200, 409] => decisions[0] == "allow",
            [409, 200] => decisions[1] == "allow",
            statuses => panic!("{statuses:?}"),
        };
        assert_eq!(pending.reply().await.status, if allowed { 200 } else { 403 });
        assert_eq!(origin.seen().len() - before, usize::from(allowed));
    }
}

#[tokio::test]
async fn an_expired_question_cannot_be_approved() {
    let (origin, keyward) = start("approvals = { hold = '100ms', expire = '1s' }").await;
    let question = json!({"id": keyward.agent.send(refund()).await.json()["approvalId"]});

    eventually("the question to expire", async || keyward.questions().await.is_empty().then_some(())).await;
    assert!(matches!(keyward.answer(&question, "allow").await.status, 404 | 409));
    keyward.agent.send(refund()).await.refused(503, "approval_pending");
    origin.assert_never_dialled();
}

#[tokio::test]
async fn a_yes_does_not_outrank_a_policy_that_has_changed_since() {
    let (origin, keyward) = start("").await;
    let pending = keyward.agent.begin(refund());
    let question = keyward.question().await;

    keyward.set_policy(&api("default = 'deny'")).await;
    keyward.answer(&question, "allow").await;
    pending.reply().await.denied();
    origin.assert_never_dialled();
}

#[tokio::test]
async fn revoking_a_lease_ends_its_questions() {
    let (origin, keyward) = start("").await;
    let pending = keyward.agent.begin(refund());
    keyward.question().await;

    keyward.revoke(&keyward.agent).await;
    assert!(promptly(pending.try_reply()).await.ok().is_none_or(|reply| reply.status == 403));
    eventually("the question to close", async || keyward.questions().await.is_empty().then_some(())).await;
    origin.assert_never_dialled();
}

#[tokio::test]
async fn an_agent_cannot_answer_its_own_question() {
    let (origin, keyward) = start("").await;
    let _pending = keyward.agent.begin(refund());
    let line = format!("POST /approvals/{}", id(&keyward.question().await));

    for token in [None, keyward.agent.token.as_deref()] {
        assert!(matches!(keyward.admin_as(token, &line, json!({"decision": "allow"})).await.status, 401 | 403));
    }
    assert_eq!(keyward.questions().await.len(), 1);
    origin.assert_never_dialled();
}
