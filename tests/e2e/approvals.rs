//! Requests that wait for a person.

use futures_util::{StreamExt, stream};
use http::Response;

use crate::support::*;

const SHORT_HOLD: &str = "approvals.hold = '100ms'";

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

async fn allow_for(keyward: &Keyward, question: &Value, lasts: &str) {
    keyward.home.cli(&["approve", id(question), "--lasts", lasts]).await.ok();
}

async fn releases(keyward: &Keyward) -> Vec<Value> {
    keyward.admin("GET /releases", Value::Null).await.ok().json()["releases"].as_array().unwrap().clone()
}

#[tokio::test]
async fn a_question_its_body_and_its_one_yes_survive_crashes() {
    for length in [1000, 5_000_000] {
        let (origin, mut keyward) = start(SHORT_HOLD).await;
        let call = || post("/refunds", noise(length));
        let question = keyward.ask(&keyward.agent, call()).await;

        keyward.crash().await;
        let mut again = keyward.question().await;
        // On a shared store this names the node that is asked, whose port has changed.
        again["consoleUrl"] = question["consoleUrl"].clone();
        assert_eq!(again, question);
        let body = keyward.admin(&format!("GET /approvals/{}/body", id(&question)), Value::Null).await.ok().body;
        assert!(body == noise(length));
        keyward.approve().await;

        keyward.crash().await;
        origin.assert_never_dialled();
        keyward.agent.send(call()).await.ok();
        assert!(origin.last().body == noise(length));

        keyward.crash().await;
        assert_ne!(keyward.ask(&keyward.agent, call()).await["id"], question["id"]);
        assert_eq!(origin.seen().len(), 1);
    }
}

/// Races a yes, a no and the client's departure, in some rounds at the moment of expiry. Returns the question's last
/// state, and the status that the client saw if it stayed.
async fn race(keyward: &Keyward, round: u64) -> (String, Option<u16>) {
    let (mut dice, url) = (fastrand::Rng::with_seed(round), format!("https://api.test/race/{round}"));
    let mut wire = keyward.agent.wire().await;
    wire.request(&format!("POST /race/{round}"), &["Content-Length: 0"]).await;
    let first = wire.reply().await;
    first.refused(503, "approval_pending");
    let question = keyward.look_up(&json!({"id": first.json()["approvalId"]})).await;
    assert_eq!(question["url"], url);

    let now = u64::try_from(std::time::UNIX_EPOCH.elapsed().unwrap().as_millis()).unwrap();
    if dice.bool() {
        pause(question["expiresAt"].as_u64().unwrap().saturating_sub(now + 40)).await;
    }
    let (leaves, [yes_at, no_at, leave_at]) = (dice.bool(), [(); 3].map(|()| dice.u64(..60)));
    let answer = async |delay, decision| {
        pause(delay).await;
        keyward.answer(&question, decision).await.status
    };
    let client = async {
        wire.request(&format!("POST /race/{round}"), &["Content-Length: 0"]).await;
        if leaves {
            pause(leave_at).await;
            drop(wire);
            return None;
        }
        Some(wire.reply().await.status)
    };
    let (yes, no, status) = tokio::join!(answer(yes_at, "allow"), answer(no_at, "deny"), client);
    let outcome = match (yes, no) {
        (200, 409) => "allowed",
        (409, 200) => "denied",
        (409, 409) => "expired",
        statuses => panic!("round {round}: {statuses:?}"),
    };
    assert_eq!(keyward.look_up(&question).await["state"], outcome, "round {round}");
    (outcome.into(), status)
}

#[tokio::test]
async fn yes_no_expiry_and_disconnect_raced_a_thousand_times_agree_with_the_origin() {
    let origin = Origin::start().await;
    let settings = "approvals = { hold = '100ms', expire = '1s' }\nlimits.open_questions = 2000";
    let keyward = Home::new(&ask_all()).reaching(origin.addr).settings(settings).without_library_logs().serve().await;

    let outcomes: Vec<_> = stream::iter(0..1000).map(|round| race(&keyward, round)).buffered(80).collect().await;
    pause(300).await;
    let targets = origin.targets();
    for (round, (outcome, status)) in outcomes.iter().enumerate() {
        let sent = targets.iter().filter(|target| **target == format!("/race/{round}")).count();
        let agrees = match (outcome.as_str(), status) {
            ("allowed", Some(200)) => sent == 1,
            ("allowed", None) => sent <= 1,
            ("denied", Some(403)) | (_, Some(503) | None) => sent == 0,
            _ => false,
        };
        assert!(agrees, "round {round} was {outcome}; the client saw {status:?} and the origin {sent}");
    }
    for expected in ["allowed", "denied", "expired"] {
        assert!(outcomes.iter().any(|(outcome, _)| outcome == expected), "no round was {expected}");
    }
    assert!(!targets.is_empty());
}

fn upload(boundary: &str, text: &str) -> Call {
    let body =
        format!("--{boundary}\r\nContent-Disposition: form-data; name=\"a\"\r\n\r\n{text}\r\n--{boundary}--\r\n");
    post("/files", body).header("content-type", format!("multipart/form-data; boundary={boundary}"))
}

fn tool_call(id: u32, arguments: Value) -> Call {
    let params = json!({"name": "refund", "arguments": arguments, "_meta": {"progressToken": id}});
    post("/mcp", json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}).to_string())
        .header("content-type", "application/json")
}

#[tokio::test]
async fn what_clients_change_on_a_retry_makes_no_new_question() {
    let (origin, keyward) = start(SHORT_HOLD).await;
    let attempts: [fn(u32) -> Call; 3] = [
        |n| upload(&format!("boundary-{n}"), "text"),
        |n| tool_call(n, json!({"amount": 5})),
        |n| refund().header("idempotency-key", n.to_string()),
    ];
    for attempt in attempts {
        let question = keyward.ask(&keyward.agent, attempt(1)).await;
        assert_eq!(keyward.ask(&keyward.agent, attempt(20)).await["id"], question["id"]);
        keyward.approve().await;
        keyward.agent.send(attempt(300)).await.ok();
    }
    assert_eq!(origin.targets(), ["/files", "/mcp", "/refunds"]);
}

#[tokio::test]
async fn any_other_difference_makes_a_new_question() {
    let (_origin, keyward) = start(SHORT_HOLD).await;
    let calls = [
        refund(),
        refund().header("x-account", "other"),
        post("/refunds?live=1", "amount=5"),
        post("/refunds/", "amount=5"),
        post("/refunds", "amount=6"),
        post("/refunds", r#"{"id":1}"#),
        post("/refunds", r#"{"id":2}"#),
        upload("boundary-1", "text"),
        upload("boundary-1", "other"),
        tool_call(1, json!({"id": 1})),
        tool_call(1, json!({"id": 2})),
        tool_call(1, json!({"id": 1, "_meta": 1})),
    ];
    let count = calls.len();
    for call in calls {
        keyward.ask(&keyward.agent, call).await;
    }
    keyward.ask(&keyward.env(&["--conversation", "other"]).await, refund()).await;
    assert_eq!(keyward.questions().await.len(), count + 1);
}

#[tokio::test]
async fn a_longer_yes_covers_one_rule_method_agent_and_conversation() {
    let origin = Origin::start().await;
    let rules = "default = 'ask'
        rules = [{ paths = '/refunds/*', action = 'ask' }, { paths = '/payouts/*', action = 'ask' }]
        [agents.default]\n[agents.other]";
    let policy = api(rules);
    let keyward = Home::new(&policy).reaching(origin.addr).settings(SHORT_HOLD).serve().await;
    let lease = async |agent, chat| keyward.lease(json!({"agent": agent, "conversationId": chat})).await;
    let agent = lease("default", "one").await;

    for path in ["/refunds/1", "/misc"] {
        let question = keyward.ask(&agent, post(path, "a")).await;
        assert!(question["longerYesCovers"].is_string());
        allow_for(&keyward, &question, "conversation").await;
    }
    agent.send(post("/refunds/2", "b")).await.ok();
    agent.send(post("/misc?page=2", "b")).await.ok();
    lease("default", "one").await.send(post("/refunds/3", "c")).await.ok();

    for call in [request("DELETE", "/refunds/1"), post("/payouts/1", "a"), post("/elsewhere", "a")] {
        keyward.ask(&agent, call).await;
    }
    for stranger in [lease("default", "two").await, lease("other", "one").await] {
        keyward.ask(&stranger, post("/refunds/1", "a")).await;
    }
    assert_eq!(origin.seen().len(), 3);
}

#[tokio::test]
async fn a_longer_yes_releases_those_already_parked() {
    let (origin, keyward) = start("").await;
    let parked = ["a", "a", "b", "c"].map(|body| keyward.agent.begin(post("/refunds", body)));

    allow_for(&keyward, &keyward.open_questions(3).await[0], "15m").await;
    for pending in parked {
        promptly(pending.reply()).await.ok();
    }
    assert_eq!((origin.seen().len(), keyward.questions().await.len()), (4, 0));
}

#[tokio::test]
async fn a_longer_yes_is_listed_and_stands_across_crashes_until_it_is_revoked() {
    let (origin, mut keyward) = start(SHORT_HOLD).await;
    allow_for(&keyward, &keyward.ask(&keyward.agent, refund()).await, "conversation").await;

    keyward.crash().await;
    keyward.agent.send(post("/refunds", "amount=6")).await.ok();
    let listed = releases(&keyward).await;
    assert_eq!((listed.len(), &listed[0]["subject"]), (1, &json!("api")));
    keyward.admin(&format!("DELETE /releases/{}", id(&listed[0])), Value::Null).await.ok();
    keyward.ask(&keyward.agent, refund()).await;

    keyward.crash().await;
    assert!(releases(&keyward).await.is_empty());
    keyward.ask(&keyward.agent, refund()).await;
    assert_eq!(origin.seen().len(), 1);
}

#[tokio::test]
async fn a_yes_for_a_time_ends() {
    let (origin, keyward) = start(SHORT_HOLD).await;
    allow_for(&keyward, &keyward.ask(&keyward.agent, refund()).await, "1s").await;

    pause(1100).await;
    keyward.ask(&keyward.agent, refund()).await;
    assert!(releases(&keyward).await.is_empty());
    origin.assert_never_dialled();
}

#[tokio::test]
async fn an_unattended_lease_is_refused_without_asking() {
    let (origin, keyward) = start("").await;
    let agent = keyward.env(&["--unattended"]).await;

    promptly(agent.send(refund())).await.refused(403, "nobody_to_ask");
    agent.get("/balance").await.ok();
    assert!(keyward.questions().await.is_empty());
    assert_eq!(origin.targets(), ["/balance"]);
}

#[tokio::test]
async fn the_event_stream_tells_of_questions_answers_refusals_and_policy() {
    let (_origin, keyward) = start("").await;
    let mut events = Wire::new(tokio::net::TcpStream::connect(keyward.server.admin).await.unwrap());
    let authorization = format!("Authorization: {}", bearer(&keyward.token_for("owner", None).await));
    events.request("GET /events", &[&authorization]).await;
    assert_contains(&events.head().await, "text/event-stream");
    let mut next = async |kind: &str| -> Value {
        events.until(&format!("event: {kind}\ndata: ")).await;
        serde_json::from_str(&events.until("\n").await).unwrap()
    };

    let _pending = keyward.agent.begin(refund());
    let question = next("approval.requested").await;
    assert_eq!(question, keyward.question().await);
    keyward.answer(&question, "deny").await.ok();
    assert_eq!(next("approval.resolved").await["state"], "denied");
    assert_contains(&next("request.refused").await.to_string(), "approval_denied");
    keyward.set_policy(&allow_all()).await;
    assert_eq!(next("policy.loaded").await["policyVersion"], keyward.status().await["policyVersion"]);
}

#[tokio::test]
async fn model_sdks_get_a_late_yes_through_their_own_retries() {
    let answer = json!({"choices": [{"message": {"content": "Hi"}}], "content": [{"type": "text", "text": "Hi"}]});
    for sdk in ["openai", "anthropic"] {
        let body = answer.to_string();
        let respond = move |_: &Seen| {
            Response::builder().header("content-type", "application/json").body(full(body.clone())).unwrap()
        };
        let origin = Origin::answering(Speaks::Http1, respond).await;
        let keyward = Home::new(&ask_all()).reaching(origin.addr).settings(SHORT_HOLD).serve().await;

        let owner = async {
            let refusals = || keyward.audit().iter().filter(|record| record["status"] == 503).count();
            eventually("a retry", async || (refusals() >= 2).then_some(())).await;
            keyward.approve().await;
        };
        let script = fixture("ask_model.py");
        let arguments = [&script, sdk];
        let (output, ()) = tokio::join!(keyward.agent.run(python(), &arguments), owner);
        assert_eq!(output.ok(), "Hi");
        let asked = keyward.admin("GET /approvals", Value::Null).await.ok().json();
        assert_eq!((asked["approvals"].as_array().unwrap().len(), origin.seen().len()), (1, 1), "{sdk}");
    }
}
// Append to tests/e2e/approvals.rs once cli::print flushes.
#[tokio::test]
async fn watching_answers_each_question_with_one_key() {
    let (_origin, keyward) = start(SHORT_HOLD).await;
    let mut questions = Vec::new();
    for body in ["first\x1b[2J\u{202e}", "second", "third", "fourth"] {
        questions.push(keyward.ask(&keyward.agent, post("/refunds", body)).await);
    }

    let mut terminal = command(python(), &keyward.home.workdir());
    terminal.args([&fixture("press_keys.py"), "[q] quit", "ynsq"]).env("KEYWARD_HOME", keyward.home.path(""));
    let screen = run(terminal.args([env!("CARGO_BIN_EXE_keyward"), "approvals", "--watch"]), "").await.ok();
    ["https://api.test/refunds", "Moves money", "first"].iter().for_each(|part| assert_contains(&screen, part));
    ["\x1b[2J", "\u{202e}"].iter().for_each(|part| assert_lacks(&screen, part));
    for (question, state) in questions.iter().zip(["allowed", "denied", "pending", "pending"]) {
        assert_eq!(keyward.look_up(question).await["state"], state);
    }
    assert!(releases(&keyward).await.is_empty());
    assert_contains(&keyward.home.cli(&["approvals", "--watch"]).await.failed(), "terminal");
}
