//! The approval callback.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use http::Response;

use crate::support::*;

pub const KEY: &str = "whsec_a2V5LWZvci10aGUtd2ViaG9vay10ZXN0cy0wMTIz";
const YES: &str = r#"{"decision": "allow"}"#;

pub async fn start(receiver: SocketAddr, policy: &str, hold: &str) -> (Origin, Keyward) {
    let origin = Origin::start().await;
    let webhook = format!("webhook = {{ url = 'http://{receiver}/keyward', secret = 'WEBHOOK_KEY' }}");
    let home = Home::new(policy).reaching(origin.addr).settings(&format!("[approvals]\nhold = '{hold}'\n{webhook}"));
    let keyward = home.serve().await;
    keyward.set_secret("WEBHOOK_KEY", KEY).await;
    (origin, keyward)
}

fn response(status: u16, body: &str) -> Response<Body> {
    Response::builder().status(status).body(full(body.to_owned())).unwrap()
}

async fn receiver(status: u16, body: &str) -> Origin {
    let body = body.to_owned();
    Origin::answering(Speaks::ClearText, move |_| response(status, &body)).await
}

/// Waits for the request with this index.
pub async fn arrival(receiver: &Origin, index: usize) -> Seen {
    eventually("a delivery", async || receiver.seen().get(index).cloned()).await
}

pub fn parsed(seen: &Seen) -> Value {
    serde_json::from_slice(&seen.body).unwrap()
}

#[tokio::test]
async fn the_standard_webhooks_library_verifies_questions_and_answers() {
    let receiver = receiver(204, "").await;
    let (_origin, keyward) = start(receiver.addr, &ask_all(), "100ms").await;
    let question = keyward.ask(&keyward.agent, post("/refunds", "reçu")).await;
    assert_eq!(parsed(&arrival(&receiver, 0).await)["data"], question);
    keyward.approve().await;
    assert_eq!(parsed(&arrival(&receiver, 1).await)["data"]["state"], "allowed");

    let verify = async |seen: &Seen, body: &str| {
        let headers: BTreeMap<_, _> =
            seen.headers.keys().map(|name| (name.as_str(), seen.header(name.as_str()))).collect();
        let input = json!({"key": KEY, "headers": headers, "body": body}).to_string();
        run(command(python(), &keyward.home.workdir()).arg(fixture("verify_webhook.py")), &input).await
    };
    for (seen, kind) in receiver.seen().iter().zip(["approval.requested", "approval.resolved"]) {
        let body = str::from_utf8(&seen.body).unwrap();
        assert_eq!(verify(seen, body).await.ok(), kind);
        assert_contains(&verify(seen, &body.replace("refunds", "balance")).await.failed(), "No matching signature");
    }
}

#[tokio::test]
async fn a_delivery_links_to_its_card_in_the_console() {
    let receiver = receiver(204, "").await;
    let (_origin, keyward) = start(receiver.addr, &ask_all(), "100ms").await;
    let question = keyward.ask(&keyward.agent, get("/a")).await;

    let path = format!("/console/approvals/{}", question["id"].as_str().unwrap());
    let link = format!("http://{}{path}", keyward.server.admin);
    assert_eq!(parsed(&arrival(&receiver, 0).await)["data"]["consoleUrl"], link);
    let page = keyward.admin_as(None, &format!("GET {path}"), Value::Null).await.ok();
    assert_contains(page.header("content-type").unwrap(), "text/html");
    assert_lacks(&page.text(), "api.test");
}

#[tokio::test]
async fn a_delivery_is_retried_under_one_id_across_a_crash() {
    let is_up = Arc::new(AtomicBool::new(false));
    let health = is_up.clone();
    let respond = move |_: &Seen| response(if health.load(Ordering::Relaxed) { 200 } else { 500 }, YES);
    let receiver = Origin::answering(Speaks::ClearText, respond).await;
    let (_origin, mut keyward) = start(receiver.addr, &ask_all(), "100ms").await;
    keyward.ask(&keyward.agent, get("/a")).await;

    arrival(&receiver, 1).await;
    if let Some(database) = keyward.home.database() {
        // A node that dies in the middle of an attempt keeps its claim for 30 seconds.
        let is_noted = async || database.execute("SELECT attempts > 1 FROM deliveries").contains('t').then_some(());
        eventually("the attempt to end", is_noted).await;
    }
    keyward.crash().await;
    keyward.question().await;
    is_up.store(true, Ordering::Relaxed);
    keyward.open_questions(0).await;
    keyward.agent.get("/a").await.ok();
    let seen = receiver.seen();
    for retry in &seen[1..3] {
        assert_eq!((retry.header("webhook-id"), &retry.body), (seen[0].header("webhook-id"), &seen[0].body));
    }
}

#[tokio::test]
async fn a_receiver_decides_at_once() {
    let gated = api("default = 'allow'\ngate = { approvers = ['oncall@corp.example'] }");
    for (policy, answer, status) in [
        (ask_all(), YES, 200),
        (ask_all(), r#"{"decision": "deny"}"#, 403),
        (gated, r#"{"decision": "allow", "by": "oncall@corp.example"}"#, 200),
    ] {
        let receiver = receiver(200, answer).await;
        let (origin, keyward) = start(receiver.addr, &policy, "20s").await;
        assert_eq!(promptly(keyward.agent.get("/a")).await.status, status);
        assert_eq!(origin.seen().len(), usize::from(status == 200));
    }
}

async fn assert_undecided(origin: &Origin, keyward: &Keyward) {
    pause(200).await;
    assert_eq!(keyward.ask(&keyward.agent, get("/a")).await["state"], "pending");
    origin.assert_never_dialled();
}

#[tokio::test]
async fn a_lying_receiver_decides_nothing() {
    let gated = api("default = 'allow'\ngate = { approvers = ['oncall@corp.example'] }");
    for (policy, status, answer) in [
        (ask_all(), 202, YES),
        (ask_all(), 302, YES),
        (ask_all(), 500, YES),
        (ask_all(), 200, ""),
        (ask_all(), 200, r#"["allow", null, null, null]"#),
        (ask_all(), 200, r#"{"decision": "allow", "id": "another"}"#),
        (ask_all(), 200, r#"{"decision": "deny", "decision": "allow"}"#),
        (ask_all(), 200, &format!("{YES}{}", " ".repeat(100_000))),
        (gated.clone(), 200, YES),
        (gated, 200, r#"{"decision": "allow", "by": "finance@corp.example"}"#),
    ] {
        let receiver = receiver(status, answer).await;
        let (origin, keyward) = start(receiver.addr, &policy, "100ms").await;
        keyward.ask(&keyward.agent, get("/a")).await;
        arrival(&receiver, 0).await;
        assert_undecided(&origin, &keyward).await;
    }
}

#[tokio::test]
async fn a_dead_or_slow_receiver_decides_nothing() {
    let mut receiver = RawOrigin::speaking(Speaks::ClearText).await;
    let (origin, keyward) = start(receiver.addr, &ask_all(), "100ms").await;
    let question = keyward.ask(&keyward.agent, get("/a")).await;

    drop(receiver.request().await);
    let (mut stalled, _) = receiver.request().await;
    assert_undecided(&origin, &keyward).await;

    keyward.answer(&question, "deny").await.ok();
    stalled.respond(YES).await;
    pause(300).await;
    keyward.agent.get("/a").await.refused(403, "approval_denied");
    origin.assert_never_dialled();
}

#[tokio::test]
async fn a_yes_that_is_cut_short_decides_nothing() {
    let mut receiver = RawOrigin::speaking(Speaks::ClearText).await;
    let (origin, keyward) = start(receiver.addr, &ask_all(), "100ms").await;
    keyward.ask(&keyward.agent, get("/a")).await;

    let (mut wire, _) = receiver.request().await;
    wire.respond_chunked(&[]).await;
    wire.chunk(YES).await;
    wire.close_write().await;
    assert_undecided(&origin, &keyward).await;
}
