//! Input just past a limit's default is refused promptly, and costs little memory. [`crate::limits`] has the time
//! limits.

use std::fs;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpStream;

use crate::support::*;

const MIB: usize = 1 << 20;
const RULES: &str = "rules = [
    { methods = 'POST', paths = '/read', json = { '$.force' = true }, action = 'deny' },
    { paths = '/asked/**', action = 'ask' },
    { action = 'allow' },
]";

/// A server that has served a request, with its peak memory since.
struct Measured {
    keyward: Keyward,
    origin: Origin,
    before: usize,
}

fn peak(keyward: &Keyward) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", keyward.server.pid.as_raw_nonzero())).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    kib.trim_end_matches("kB").trim().parse::<usize>().unwrap() / 1024
}

impl Measured {
    async fn start(settings: &str) -> Self {
        let origin = Origin::start().await;
        let home = Home::new(&api(RULES)).reaching(origin.addr).without_library_logs();
        let keyward = home.settings("approvals.hold = '1ms'").settings(settings).serve().await;
        keyward.agent.get("/").await.ok();
        Self { before: peak(&keyward), keyward, origin }
    }

    /// Also asserts that nothing reached the origin, and that the server still serves.
    async fn assert_grew_under(&self, mib: usize) {
        let growth = peak(&self.keyward).saturating_sub(self.before);
        assert!(growth < mib, "the peak grew by {growth} MiB");
        assert!(self.origin.targets().iter().all(|target| target == "/"), "{:?}", self.origin.targets());
        self.keyward.lease(json!({"agent": "default"})).await.get("/").await.ok();
    }
}

#[tokio::test]
async fn a_head_past_64_kib_or_100_fields_is_refused() {
    let server = Measured::start("").await;
    let agent = &server.keyward.agent;
    let with_fields = |path, count| (1..count).fold(get(path), |call, n| call.header(&format!("x-{n}"), "x"));

    agent.send(with_fields("/asked/a", 100)).await.refused(503, "approval_pending");
    assert_eq!(promptly(agent.send(with_fields("/asked/a", 101))).await.status, 431);
    for version in VERSIONS {
        let call = get("/asked/a").header("x-padding", "x".repeat(64 << 10)).over(version);
        assert_eq!(promptly(agent.send(call)).await.status, 431, "{version:?}");
    }
    server.assert_grew_under(24).await;
}

#[tokio::test]
async fn a_declared_length_past_a_body_limit_is_refused_before_the_body_comes() {
    let server = Measured::start("").await;
    for (path, most, name) in [("/read", 8 * MIB, "limits.rule_body"), ("/asked/a", 2048 * MIB, "limits.parked_body")] {
        let mut wire = server.keyward.agent.wire().await;
        let length = format!("Content-Length: {}", most + 1);
        wire.request(&format!("POST {path}"), &["Content-Type: application/json", &length]).await;
        assert_contains(&promptly(wire.reply()).await.refused(413, "body_unreadable"), name);
    }
    server.assert_grew_under(24).await;
}

#[tokio::test]
async fn a_body_past_8_mib_or_nested_128_deep_is_refused_as_it_is_read() {
    let server = Measured::start("").await;
    let agent = &server.keyward.agent;
    let (feed, body) = pipe();
    feed.data(format!("\"{}\"", "x".repeat(8 * MIB - 1))).await;
    drop(feed);

    let call = request("POST", "/read").header("content-type", "application/json").body(body);
    assert_contains(&promptly(agent.send(call)).await.refused(413, "body_unreadable"), "limits.rule_body");
    let nested = promptly(agent.send(post_json("/read", "[".repeat(128) + &"]".repeat(128)))).await;
    assert_eq!(nested.header("x-keyward-error"), Some("body_unreadable"));
    server.assert_grew_under(56).await;
}

/// The default would take a gibibyte, since only bytes that have come count.
#[tokio::test]
async fn bodies_that_are_being_read_share_a_budget() {
    let server = Measured::start("limits.rule_bodies = '8MiB'").await;
    let (mut feeds, mut uploads) = (Vec::new(), Vec::new());
    for _ in 0..4 {
        let (feed, body) = pipe();
        feed.data(format!("\"{}", "x".repeat(2 * MIB))).await;
        let call = request("POST", "/read").header("content-type", "application/json").body(body);
        uploads.push(Box::pin(server.keyward.agent.send(call.over(Version::HTTP_2))));
        feeds.push(feed);
    }
    let (first_back, ..) = promptly(futures_util::future::select_all(uploads)).await;
    assert_contains(&first_back.refused(429, "limit_exceeded"), "limits.rule_bodies");
    server.assert_grew_under(56).await;
}

#[tokio::test]
async fn a_parked_body_past_1_mib_waits_on_disk() {
    let server = Measured::start("").await;
    let keyward = &server.keyward;
    for (length, files) in [(MIB, 0), (MIB + 1, 1)] {
        promptly(keyward.ask(&keyward.agent, post("/asked/a", noise(length)))).await;
        assert_eq!(fs::read_dir(keyward.home.path("state/bodies")).unwrap().count(), files);
    }
    server.assert_grew_under(48).await;
}

#[tokio::test]
async fn a_lease_gets_a_hundred_questions_children_and_generated_secrets_and_no_more() {
    let server = Measured::start("").await;
    let agent = &server.keyward.agent;
    let internal = |path: &str, body: Value| post_json(&format!("http://keyward.internal{path}"), body);
    let calls = |n: usize| {
        [
            (get(&format!("/asked/{n}")), 503),
            (internal("/leases", json!({"agent": "default"})), 200),
            (internal("/secrets/generate", json!({"key": format!("MADE_{n}")})), 200),
        ]
    };
    for (call, status) in (0..100).flat_map(calls) {
        let reply = agent.send(call).await;
        assert_eq!(reply.status, status, "{reply:?}");
    }
    for (call, _) in calls(100) {
        let reply = promptly(agent.send(call)).await;
        assert!((400..500).contains(&reply.status), "{reply:?}");
        assert_contains(reply.json()["message"].as_str().unwrap(), "100");
    }
    assert_eq!(server.keyward.questions().await.len(), 100);
    server.assert_grew_under(48).await;
}

#[tokio::test]
async fn a_lease_gets_ten_thousand_connections_and_no_more() {
    let descriptors = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: descriptors, maximum: descriptors }).unwrap();
    let most = descriptors.map_or(10_000, |descriptors| (descriptors / 5 * 2).min(10_000));
    let server = Measured::start("limits.handshake_timeout = '10m'").await;
    let agent = server.keyward.lease(json!({"agent": "default"})).await;

    let connect = async || {
        let socket = TcpStream::connect(agent.proxy).await.unwrap();
        // So that closing leaves no ports in TIME_WAIT for other tests to miss.
        socket.set_zero_linger().unwrap();
        let mut wire = Wire::new(socket);
        wire.send(agent.connect_head("api.test:443")).await;
        assert_contains(&wire.head().await, "HTTP/1.1 200");
        wire
    };
    let mut held = Vec::new();
    for _ in 0..most {
        held.push(connect().await);
    }
    let refusal = promptly(agent.get_absolute("https://api.test/past")).await;
    assert_contains(&refusal.refused(429, "limit_exceeded"), "limits.connections");
    server.assert_grew_under(400).await;
}

#[tokio::test]
async fn a_secret_or_an_env_file_past_1_mib_is_refused() {
    let server = Measured::start("").await;
    let (keyward, home) = (&server.keyward, &server.keyward.home);
    let of_length = |length: usize| json!({"key": "BIG", "value": "x".repeat(length - 24)});
    assert_eq!(of_length(MIB).to_string().len(), MIB);

    let refusal = promptly(keyward.admin("POST /secrets", of_length(MIB + 1))).await;
    assert_eq!(refusal.status, 413);
    assert_contains(&refusal.text(), "limits.admin_request");
    let printed = promptly(home.cli_with_input(&["secret", "set", "BIG"], &"x".repeat(MIB + 1))).await.failed();
    assert!(printed.contains("limits.admin_request") || printed.contains("1 MiB"), "{printed}");
    fs::write(home.workdir().join("big.env"), format!("BIG=some-value\n#{}", "x".repeat(MIB - 15))).unwrap();
    assert_contains(&promptly(home.cli(&["secret", "import", "big.env"])).await.failed(), "MiB");
    assert_eq!(keyward.admin("GET /secrets/BIG", Value::Null).await.status, 404);
    server.assert_grew_under(32).await;
}

#[tokio::test]
async fn a_policy_past_16_mib_is_refused_and_the_last_good_one_stays() {
    let server = Measured::start("").await;
    let keyward = &server.keyward;
    let room = 16 * MIB - keyward.home.read("policies/main.toml").len();
    keyward.home.write("draft", "#".repeat(room + 1));
    fs::rename(keyward.home.path("draft"), keyward.home.path("policies/padding.toml")).unwrap();

    let error = eventually("the error", async || keyward.status().await["policyError"].as_str().map(String::from));
    assert_contains(&promptly(error).await, "limits.policy");
    server.assert_grew_under(48).await;
    fs::remove_file(keyward.home.path("policies/padding.toml")).unwrap();
}
