//! The calls that an agent makes at `keyward.internal`.

use std::time::Duration;

use crate::support::*;

const ONCALL: &str = "oncall@corp.example";

const POLICY: &str = "
[agents.default]
[agents.other]

[secrets.THEIR_KEY]
hosts = ['theirs.test']
grants = ['agent:other']
gate = { approvers = ['oncall@corp.example'] }

[connections.spare]
hosts = ['spare.test']
secret = 'API_KEY'
default = 'allow'

[connections.api]
hosts = ['api.test', 'other.test']
secret = 'API_KEY'
default = 'allow'
";

async fn start(hold: &str, rest: &str) -> (Origin, Keyward) {
    let origin = Origin::start().await;
    let home = Home::new(&format!("{POLICY}{rest}")).reaching(origin.addr);
    let keyward = home.settings(&format!("approvals.hold = '{hold}'")).serve().await;
    keyward.set_secret("THEIR_KEY", OTHER_SECRET).await;
    (origin, keyward)
}

fn internal(line: &str, body: Value) -> Call {
    let (method, path) = line.split_once(' ').unwrap();
    let call = request(method, &format!("http://keyward.internal{path}"));
    if body.is_null() { call } else { call.body(full(body.to_string())) }
}

async fn call(sandbox: &Sandbox, line: &str, body: Value) -> Reply {
    sandbox.send(internal(line, body)).await
}

async fn read(sandbox: &Sandbox, path: &str) -> Value {
    call(sandbox, &format!("GET {path}"), Value::Null).await.ok().json()
}

async fn subjects(sandbox: &Sandbox) -> Vec<String> {
    let me = read(sandbox, "/me").await;
    let mut ids: Vec<String> =
        me["subjects"].as_array().unwrap().iter().map(|subject| subject["id"].as_str().unwrap().into()).collect();
    ids.sort();
    ids
}

async fn child_of(keyward: &Keyward, parent: &Sandbox, terms: Value) -> Sandbox {
    let lease = call(parent, "POST /leases", terms).await.ok().json();
    let mut child = keyward.lease(json!({"agent": "default"})).await;
    child.token = lease["token"].as_str().map(String::from);
    child
}

#[tokio::test]
async fn an_agent_sees_only_its_own_subjects() {
    let (_origin, keyward) = start("100ms", "").await;
    let agent = keyward.lease(json!({"agent": "default", "conversationId": "one"})).await;
    let me = read(&agent, "/me").await;
    assert_eq!(json!([me["agent"], me["conversationId"], me["unattended"]]), json!(["default", "one", false]));
    assert_eq!(subjects(&agent).await, ["api", "spare"]);
    assert_eq!(read(&agent, "/secrets").await, json!({"keys": ["API_KEY"]}));
    for path in ["/me", "/secrets/gates", "/secrets/hosts"] {
        assert_lacks(&read(&agent, path).await.to_string(), "their");
    }
    for (line, body, status) in [
        ("GET /secrets/policy/api", Value::Null, 200),
        ("GET /secrets/policy/THEIR_KEY", Value::Null, 404),
        ("PUT /secrets/hosts/THEIR_KEY", json!({"guard": true, "hosts": []}), 404),
        ("POST /secrets/request", json!({"subject": "THEIR_KEY"}), 404),
        ("POST /secrets/request", json!({"subject": "api", "conversationId": "two"}), 403),
    ] {
        assert_eq!(call(&agent, line, body).await.status, status, "{line}");
    }
}

#[tokio::test]
async fn an_agent_reads_only_its_own_questions_and_answers_none() {
    let (_origin, keyward) = start("100ms", &format!("gate = {{ approvers = ['{ONCALL}'] }}")).await;
    let asker = keyward.lease(json!({"agent": "other", "conversationId": "one"})).await;
    let question = keyward.ask(&asker, get("/")).await;
    let path = format!("/approvals/{}", question["id"].as_str().unwrap());
    assert_eq!(read(&asker, &path).await["state"], "pending");
    assert_eq!(call(&asker, &format!("POST {path}"), json!({"decision": "allow"})).await.status, 403);
    for (agent, conversation) in [("other", "two"), ("default", "one")] {
        let stranger = keyward.lease(json!({"agent": agent, "conversationId": conversation})).await;
        assert_eq!(call(&stranger, &format!("GET {path}"), Value::Null).await.status, 404);
    }
}

#[tokio::test]
async fn a_generated_secret_is_the_agents_until_an_owner_overwrites_it() {
    let (_origin, keyward) = start("100ms", "").await;
    let made = call(&keyward.agent, "POST /secrets/generate", json!({"key": "MADE"})).await.ok().json();
    assert_eq!(made, json!({"key": "MADE", "length": 64, "stored": "sandbox"}));
    assert_eq!(subjects(&keyward.agent).await, ["MADE", "api", "spare"]);
    assert_eq!(subjects(&keyward.lease(json!({"agent": "other"})).await).await, ["THEIR_KEY", "api", "spare"]);
    assert_eq!(call(&keyward.agent, "POST /secrets/generate", json!({"key": "THEIR_KEY"})).await.status, 409);

    keyward.set_secret("MADE", AWKWARD_SECRET).await;
    assert_eq!(subjects(&keyward.agent).await, ["api", "spare"]);
}

#[tokio::test]
async fn narrowing_binds_that_agent_alone() {
    let (origin, mut keyward) = start("100ms", "").await;
    let narrower = json!({"guard": true, "hosts": ["api.test"]});
    assert_eq!(call(&keyward.agent, "PUT /secrets/hosts/api", narrower.clone()).await.ok().json(), narrower);
    assert_eq!(keyward.document("policies/main.toml").await, POLICY);
    keyward.crash().await;

    keyward.agent.get("https://other.test/").await;
    assert!(origin.seen().iter().all(|seen| seen.authorization().is_empty()));
    keyward.agent.get("/").await.ok();
    assert_eq!(origin.last().authorization(), bearer(SECRET));
    keyward.lease(json!({"agent": "other"})).await.get("https://other.test/").await.ok();
    assert_eq!(origin.last().authorization(), bearer(SECRET));
}

#[tokio::test]
async fn an_agent_has_120_narrowings_a_minute_over_all_its_leases() {
    let (_origin, keyward) = start("100ms", "").await;
    let narrow = async |sandbox: &Sandbox| {
        call(sandbox, "PUT /secrets/hosts/api", json!({"guard": true, "hosts": ["api.test"]})).await.status
    };
    for _ in 0..120 {
        assert_eq!(narrow(&keyward.agent).await, 200);
    }
    assert_eq!(narrow(&keyward.lease(json!({"agent": "default"})).await).await, 429);
    assert_eq!(narrow(&keyward.lease(json!({"agent": "other"})).await).await, 200);
}

#[tokio::test]
async fn the_descendants_of_a_lease_that_has_ended_leave_the_store() {
    let (_origin, mut keyward) = start("100ms", "").await;
    let root = keyward.lease(json!({"agent": "default", "conversationId": "doomed"})).await;
    let mut parent = root.clone();
    for _ in 0..3 {
        parent = child_of(&keyward, &parent, json!({"ttl": "1000d"})).await;
    }
    child_of(&keyward, &keyward.agent, json!({"labels": {"is": "spared"}})).await;
    keyward.revoke(&root).await;
    // It sweeps as it starts.
    keyward.crash().await;

    let file = keyward.home.workdir().join("rows");
    let rows = eventually("the sweep", async || {
        std::fs::remove_file(&file).ok();
        keyward.home.cli(&["backup", "rows"]).await.ok();
        Some(std::fs::read_to_string(&file).unwrap()).filter(|rows| !rows.contains("doomed"))
    });
    assert_contains(&rows.await, "spared");
}

#[tokio::test]
async fn a_call_whose_body_is_held_back_does_not_outlive_a_suspension_or_its_lease() {
    let (_origin, keyward) = start("100ms", "").await;
    for suspends in [false, true] {
        let (agent, (feed, body)) = (keyward.lease(json!({"agent": "default"})).await, pipe());
        let call = request("POST", "https://keyward.internal/secrets/generate").body(body);
        let pending = agent.begin(call.over(Version::HTTP_2));
        feed.data("{").await;
        pause(300).await;
        match suspends {
            true => drop(keyward.admin("PUT /suspensions/agent:default", Value::Null).await.ok()),
            false => keyward.revoke(&agent).await,
        }
        // It keeps the connection open.
        let _refusal = pending.head().await;
        feed.data(r#""key": "TOO_LATE"}"#).await;
        drop(feed);
        pause(300).await;
        assert_lacks(&keyward.admin("GET /changes", Value::Null).await.text(), "TOO_LATE");
    }
}

#[tokio::test]
async fn calls_that_wait_for_an_owner_count_against_the_lease_after_their_client_has_left() {
    let keyward = Home::new(POLICY).settings("limits.connections = 4").serve().await;
    let wish = json!({"key": "WISH", "why": "For a test", "hosts": ["api.test"]}).to_string();
    let head = keyward.agent.proxy_head("POST http://keyward.internal/secrets/wanted", "keyward.internal");
    let call = format!("{}\r\nContent-Length: {}\r\n\r\n{wish}", head.trim_end(), wish.len());
    // One at a time, each given up before the next.
    let impatiently = async || {
        let mut wire = keyward.agent.dial().await;
        wire.send(&call).await;
        tokio::time::timeout(Duration::from_millis(300), wire.reply()).await.ok()
    };
    assert_contains(&eventually("a refusal", impatiently).await.refused(429, "limit_exceeded"), "limits.connections");
}

#[tokio::test]
async fn widening_waits_for_an_owner() {
    let (origin, keyward) = start("20s", "").await;
    let wider = json!({"guard": true, "hosts": ["api.test", "new.test"]});
    for refused in [wider.clone(), json!({"guard": false, "hosts": ["api.test"]})] {
        let pending = keyward.agent.begin(internal("PUT /secrets/hosts/api", refused));
        keyward.answer(&keyward.question().await, "deny").await.ok();
        assert_eq!(pending.reply().await.status, 403);
        assert_eq!(keyward.document("policies/main.toml").await, POLICY);
    }

    let wider = json!({"guard": true, "hosts": ["api.test", "next.api.test"]});
    let pending = keyward.agent.begin(internal("PUT /secrets/hosts/api", wider.clone()));
    assert_contains(&keyward.question().await.to_string(), "next.api.test");
    keyward.approve().await;
    let answer = pending.reply().await.ok().json();
    assert!(answer["hosts"] == wider["hosts"] && answer["approvedBy"].is_string(), "{answer}");
    keyward.agent.get("https://next.api.test/").await.ok();
    assert_eq!(origin.last().authorization(), bearer(SECRET));
}

#[tokio::test]
async fn a_request_releases_a_gate_for_its_scope() {
    for (scope, uses) in [("use", 1), ("conversation", 3)] {
        let (origin, keyward) =
            start("20s", &format!("gate = {{ approvers = ['{ONCALL}'], scope = '{scope}' }}")).await;
        let approver = keyward.token_for("member", Some(ONCALL)).await;
        let answer = async |decision: &str| {
            keyward.answer_as(&approver, &keyward.question().await, json!({"decision": decision})).await.ok();
        };
        let wanted = || internal("POST /secrets/request", json!({"subject": "api", "why": "to deploy"}));
        let agent = keyward.lease(json!({"agent": "default", "conversationId": "one"})).await;
        let pending = agent.begin(wanted());
        assert_contains(&keyward.question().await.to_string(), "to deploy");
        answer("allow").await;
        let granted = pending.reply().await.ok().json();
        assert_eq!(json!([granted["granted"], granted["approvedBy"]]), json!([true, ONCALL]));
        assert!(granted["message"].is_string());
        for _ in 0..uses {
            promptly(agent.get("/")).await.ok();
        }

        let elsewhere = keyward.lease(json!({"agent": "default", "conversationId": "two"})).await;
        let unreleased = if scope == "use" { &agent } else { &elsewhere };
        for call in [get("/"), wanted()] {
            let pending = unreleased.begin(call);
            answer("deny").await;
            assert_eq!(pending.reply().await.status, 403);
        }
        assert_eq!(origin.seen().len(), uses);
    }
}

#[tokio::test]
async fn a_child_lease_is_never_wider_than_its_parent() {
    let (_origin, keyward) = start("100ms", "").await;
    let parent = keyward.lease(json!({"agent": "default", "only": ["api"], "ttl": "1h", "unattended": true})).await;
    for wider in [json!({"only": ["api", "spare"]}), json!({"agent": "other"}), json!({"conversationId": "two"})] {
        assert_eq!(call(&parent, "POST /leases", wider).await.status, 403);
    }
    let child = child_of(&keyward, &parent, json!({"ttl": "48h", "unattended": false})).await;
    assert_eq!(subjects(&child).await, ["api"]);
    let (own, parents) = (read(&child, "/me").await, read(&parent, "/me").await);
    assert_eq!(own["unattended"], true);
    assert!(own["expiresAt"].as_i64() <= parents["expiresAt"].as_i64());
    assert_eq!(call(&keyward.agent, "POST /leases", json!({"only": ["THEIR_KEY"]})).await.status, 422);
}

#[tokio::test]
async fn children_survive_a_restart_and_end_with_their_parent() {
    let (_origin, mut keyward) = start("100ms", "").await;
    let child = child_of(&keyward, &keyward.agent, json!({"only": ["api"]})).await;
    let grandchild = child_of(&keyward, &child, json!({})).await;
    let mut family = [child, grandchild];
    keyward.crash().await;
    for sandbox in &mut family {
        sandbox.proxy = keyward.server.proxy;
        assert_eq!(subjects(sandbox).await, ["api"]);
    }
    keyward.revoke(&keyward.agent).await;
    for _ in 0..2 {
        for sandbox in &mut family {
            sandbox.proxy = keyward.server.proxy;
            assert_eq!(sandbox.get_absolute("http://keyward.internal/me").await.status, 407);
        }
        keyward.crash().await;
    }
}

#[tokio::test]
async fn a_lease_has_at_most_a_hundred_descendants() {
    let (_origin, keyward) = start("100ms", "").await;
    let child = child_of(&keyward, &keyward.agent, json!({})).await;
    for _ in 1..100 {
        call(&keyward.agent, "POST /leases", json!({})).await.ok();
    }
    for sandbox in [&keyward.agent, &child] {
        assert_eq!(call(sandbox, "POST /leases", json!({})).await.status, 429);
    }
}
