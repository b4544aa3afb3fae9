//! `examples/slack_relay.py`, between a real proxy and a mock of Slack's Web API.

use std::process::Stdio;

use aws_lc_rs::hmac;
use http::Response;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::Child;

use crate::support::*;
use crate::webhook::{self, arrival, parsed};

const BOT_TOKEN: &str = "bot-token";
const SIGNING_SECRET: &str = "signing-secret";

/// Slack reports errors with status 200. A user's id here is the first part of their email.
fn slack_answer(seen: &Seen) -> Value {
    let error = |code| json!({"ok": false, "error": code});
    if seen.authorization() != bearer(BOT_TOKEN) {
        return error("invalid_auth");
    }
    if let Some(user) = seen.target.strip_prefix("/users.info?user=") {
        let profile = if user == "hidden" { json!({}) } else { json!({"email": format!("{user}@corp.example")}) };
        return json!({"ok": true, "user": {"id": user, "deleted": false, "profile": profile}});
    }
    let message = parsed(seen);
    let blocks = message["blocks"].as_array().unwrap();
    let mut texts = blocks.iter().filter_map(|block| block["text"]["text"].as_str());
    if blocks.len() > 50 || texts.any(|text| !(1..=3000).contains(&text.encode_utf16().count())) {
        return error("invalid_blocks");
    }
    match (seen.target.as_str(), message["channel"] == "C1") {
        (_, false) => error("channel_not_found"),
        ("/chat.postMessage", _) => json!({"ok": true, "channel": "C1", "ts": "1.1"}),
        ("/chat.update", _) if message["ts"] == "1.1" => json!({"ok": true}),
        ("/chat.postEphemeral", _) if message["user"].is_string() => json!({"ok": true}),
        _ => error("invalid_arguments"),
    }
}

/// The test carries deliveries from `inbox` to the relay, since each of the two servers needs the other's port to start.
struct Stage {
    origin: Origin,
    keyward: Keyward,
    inbox: Origin,
    slack: Origin,
    relay_address: String,
    _relay: Child,
}

impl Stage {
    async fn start(policy: &str, channel: &str) -> Self {
        let inbox = Origin::speaking(Speaks::ClearText).await;
        let slack =
            Origin::answering(Speaks::ClearText, |seen| Response::new(full(slack_answer(seen).to_string()))).await;
        let (origin, keyward) = webhook::start(inbox.addr, policy, "100ms").await;
        let mut relay = command(python(), &keyward.home.workdir())
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/slack_relay.py"))
            .env("KEYWARD_URL", format!("http://{}", keyward.server.admin))
            .env("KEYWARD_TOKEN", keyward.token_for("relay", None).await)
            .env("KEYWARD_WEBHOOK_KEY", webhook::KEY)
            .env("RELAY_OWNERS", "Owner@corp.example, admin@corp.example")
            .env("RELAY_LISTEN", "127.0.0.1:0")
            .env("SLACK_API_URL", format!("http://{}", slack.addr))
            .envs([
                ("SLACK_BOT_TOKEN", BOT_TOKEN),
                ("SLACK_SIGNING_SECRET", SIGNING_SECRET),
                ("SLACK_CHANNEL", channel),
            ])
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(relay.stdout.take().unwrap()).lines();
        let greeting = within("the relay to start", lines.next_line()).await.unwrap().expect("the relay exited");
        let relay_address = greeting.strip_prefix("Listening on ").unwrap().into();
        Self { origin, keyward, inbox, slack, relay_address, _relay: relay }
    }

    async fn post(&self, path: &str, headers: &[String], body: &[u8]) -> u16 {
        let mut wire = Wire::new(TcpStream::connect(&self.relay_address).await.unwrap());
        let length = format!("Content-Length: {}", body.len());
        let headers: Vec<_> = headers.iter().chain([&length]).map(String::as_str).collect();
        wire.request(&format!("POST {path}"), &headers).await;
        wire.send(body).await;
        wire.reply().await.status
    }

    /// Hands the relay the first delivery, with `suffix` added to its body.
    async fn deliver(&self, suffix: &str) -> u16 {
        let seen = arrival(&self.inbox, 0).await;
        let names = ["webhook-id", "webhook-timestamp", "webhook-signature"];
        let headers = names.map(|name| format!("{name}: {}", seen.header(name).unwrap()));
        self.post("/keyward", &headers, &[&seen.body, suffix.as_bytes()].concat()).await
    }

    async fn ask(&self, call: Call) -> Value {
        let question = self.keyward.ask(&self.keyward.agent, call).await;
        assert_eq!(self.deliver("").await, 202);
        question
    }

    async fn send_click(&self, user: &str, label: &str, secret: &str, age: u64) -> u16 {
        let message = parsed(&self.slack.seen()[0]);
        let buttons = message["blocks"].as_array().unwrap().last().unwrap()["elements"].as_array().unwrap();
        let button = buttons.iter().find(|button| button["text"]["text"] == label).unwrap();
        let payload = json!({
            "type": "block_actions",
            "user": {"id": user},
            "channel": {"id": "C1"},
            "message": {"ts": "1.1"},
            "actions": [button],
        });
        let encoded: Vec<_> = payload.to_string().bytes().map(|byte| format!("%{byte:02X}")).collect();
        let body = format!("payload={}", encoded.concat());
        let timestamp = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() - age;
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
        let tag = hmac::sign(&key, format!("v0:{timestamp}:{body}").as_bytes());
        let hex: Vec<_> = tag.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        let headers =
            [format!("X-Slack-Request-Timestamp: {timestamp}"), format!("X-Slack-Signature: v0={}", hex.concat())];
        self.post("/slack", &headers, body.as_bytes()).await
    }

    /// Returns the last text of what the relay then shows.
    async fn click(&self, user: &str, label: &str) -> String {
        let before = self.slack.seen().len();
        assert_eq!(self.send_click(user, label, SIGNING_SECRET, 0).await, 200);
        let shown = arrival(&self.slack, before + 1).await;
        assert_eq!(slack_answer(&shown)["ok"], true);
        parsed(&shown)["blocks"].as_array().unwrap().last().unwrap()["text"]["text"].as_str().unwrap().into()
    }
}

fn gated() -> String {
    api("default = 'allow'\ngate = { approvers = ['oncall@corp.example'] }")
}

#[tokio::test]
async fn only_an_approvers_click_releases_a_gate() {
    let stage = Stage::start(&gated(), "C1").await;
    stage.ask(get("/a")).await;

    for (user, label) in [("guest", "Approve"), ("guest", "Deny"), ("hidden", "Approve"), ("owner", "Approve")] {
        assert_contains(&stage.click(user, label).await, "not taken");
    }
    assert_eq!(stage.click("OnCall", "Approve").await, "Allowed by oncall@corp.example.");
    assert_contains(&stage.click("oncall", "Deny").await, "answered already");
    stage.keyward.agent.get("/a").await.ok();
}

#[tokio::test]
async fn a_question_that_names_nobody_is_for_the_configured_owners() {
    for (label, status) in [("Approve", 200), ("Deny", 403)] {
        let stage = Stage::start(&ask_all(), "C1").await;
        stage.ask(get("/a")).await;

        assert_contains(&stage.click("guest", label).await, "for an owner");
        assert_contains(&stage.click("owner", label).await, "by owner@corp.example");
        assert_eq!(stage.keyward.agent.get("/a").await.status, status);
    }
}

#[tokio::test]
async fn bad_and_stale_signatures_are_refused() {
    let stage = Stage::start(&ask_all(), "C1").await;
    let question = stage.ask(get("/a")).await;

    assert_eq!(stage.deliver(" ").await, 401);
    assert_eq!(stage.post("/slack", &[], b"payload=%7B%7D").await, 401);
    assert_eq!(stage.send_click("owner", "Approve", "another-secret", 0).await, 401);
    assert_eq!(stage.send_click("owner", "Approve", SIGNING_SECRET, 600).await, 401);
    assert_eq!(stage.slack.targets(), ["/chat.postMessage"]);
    assert_eq!(stage.keyward.question().await, question);
    stage.origin.assert_never_dialled();
}

#[tokio::test]
async fn an_agents_text_stays_plain_and_within_slacks_limits() {
    let stage = Stage::start(&ask_all(), "C1").await;
    stage.ask(post(&format!("/{}", "a".repeat(5000)), "<!channel> *urgent* 😀".repeat(500))).await;

    let message = parsed(&stage.slack.last());
    assert_lacks(message["text"].as_str().unwrap(), "channel");
    let texts: Vec<_> = message["blocks"].as_array().unwrap().iter().filter_map(|block| block.get("text")).collect();
    assert!(texts.iter().all(|text| text["type"] == "plain_text" && text["emoji"] == false));
    ["<!channel>", "aaa… [cut]"].iter().for_each(|part| assert_contains(&message.to_string(), part));
}

#[tokio::test]
async fn a_question_that_slack_refuses_is_left_for_a_retry() {
    let stage = Stage::start(&ask_all(), "missing").await;
    stage.keyward.ask(&stage.keyward.agent, get("/a")).await;
    assert_eq!(stage.deliver("").await, 502);
}
