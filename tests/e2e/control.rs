//! What a control plane does through the admin API: secrets, policy edits and history.

use std::fs;

use rustix::process::Signal;
use tokio::net::TcpStream;

use crate::support::*;

const MAIN: &str = "policies/main.toml";
const MANAGED: &str = "policies/managed.toml";
const ONCALL: &str = "oncall@corp.example";
/// A value that may be shown, unlike the canary.
const SHOWN: &str = "shown-0c4e71b9a25d";

async fn start(policy: &str) -> (Origin, Keyward) {
    let origin = Origin::start().await;
    let keyward = Home::new(policy).reaching(origin.addr).settings("approvals.hold = '100ms'").serve().await;
    (origin, keyward)
}

async fn call(keyward: &Keyward, line: &str, body: Value) -> Value {
    keyward.admin(line, body).await.ok().json()
}

async fn read(keyward: &Keyward, path: &str) -> Value {
    call(keyward, &format!("GET {path}"), Value::Null).await
}

async fn entry(keyward: &Keyward, key: &str) -> Value {
    let inventory = read(keyward, "/secrets/inventory").await;
    inventory["entries"].as_array().unwrap().iter().find(|entry| entry["key"] == key).unwrap().clone()
}

async fn changes(keyward: &Keyward) -> Vec<Value> {
    read(keyward, "/changes").await["changes"].as_array().unwrap().clone()
}

#[track_caller]
fn error(reply: &Reply, status: u16) -> String {
    assert_eq!(reply.status, status, "{reply:?}");
    assert!(reply.json()["error"].is_string());
    reply.json()["message"].as_str().unwrap().into()
}

#[tokio::test]
async fn a_secret_is_set_listed_revealed_and_removed() {
    let (origin, keyward) = start(&allow_all()).await;
    assert_eq!(call(&keyward, "POST /secrets", json!({"key": "API_KEY", "value": SHOWN})).await, json!({"ok": true}));
    keyward.agent.get("/").await.ok();
    assert_eq!(origin.last().authorization(), bearer(SHOWN));
    assert_eq!(read(&keyward, "/secrets").await, json!({"keys": ["API_KEY"]}));
    assert_eq!(call(&keyward, "POST /secrets/reveal", json!({"key": "API_KEY"})).await, json!({"value": SHOWN}));
    assert_contains(&changes(&keyward).await[0].to_string(), "revealed the secret API_KEY");

    assert_eq!(call(&keyward, "DELETE /secrets/API_KEY", Value::Null).await, json!({"ok": true}));
    assert_eq!(read(&keyward, "/secrets").await, json!({"keys": []}));
    assert_eq!(entry(&keyward, "API_KEY").await["status"], "missing");
    error(&keyward.admin("POST /secrets/reveal", json!({"key": "API_KEY"})).await, 404);
}

#[tokio::test]
async fn a_secret_is_generated_in_each_format_and_never_over_another() {
    let (_origin, keyward) = start(&allow_all()).await;
    for (format, length) in [(None, 64), (Some("base64url"), 43), (Some("alnum"), 43), (Some("whsec"), 50)] {
        let key = format.unwrap_or("hex").to_uppercase();
        let made = call(&keyward, "POST /secrets/generate", json!({"key": key, "format": format})).await;
        assert_eq!(made, json!({"key": key, "length": length, "stored": "sandbox"}));
        let revealed = call(&keyward, "POST /secrets/reveal", json!({"key": key})).await;
        assert_eq!(revealed["value"].as_str().unwrap().len(), length);
        assert_eq!(entry(&keyward, &key).await["kind"], "generated");
    }
    call(&keyward, "DELETE /secrets/API_KEY", Value::Null).await;
    for (key, bytes, status) in [("HEX", 32, 409), ("API_KEY", 32, 409), ("NEW", 15, 422), ("NEW", 129, 422)] {
        error(&keyward.admin("POST /secrets/generate", json!({"key": key, "bytes": bytes})).await, status);
    }
}

#[tokio::test]
async fn a_gate_is_set_listed_and_removed() {
    let (_origin, keyward) = start(&allow_all()).await;
    for (subject, kind) in [("api", "capability"), ("API_KEY", "secret")] {
        let gate = json!({"kind": kind, "approvers": ["OnCall@corp.example"], "scope": "use"});
        assert_eq!(call(&keyward, &format!("PUT /secrets/gates/{subject}"), gate).await, json!({"ok": true}));
        let listed = json!({"gates": [{"subject": subject, "kind": kind, "approvers": [ONCALL], "scope": "use"}]});
        assert_eq!(read(&keyward, "/secrets/gates").await, listed);
        assert_eq!(entry(&keyward, subject).await["gate"], json!({"approvers": [ONCALL], "scope": "use"}));
        keyward.ask(&keyward.agent, get("/")).await;

        let removed = call(&keyward, &format!("DELETE /secrets/gates/{subject}"), Value::Null).await;
        assert_eq!(removed, json!({"ok": true}));
        assert_eq!(read(&keyward, "/secrets/gates").await, json!({"gates": []}));
        keyward.agent.get("/").await.ok();
    }
}

#[tokio::test]
async fn hosts_are_replaced_and_a_guard_that_denies_goes_on_denying() {
    let (origin, keyward) = start(&api("default = 'allow'\nguard = 'deny'")).await;
    let guard = json!({"guard": true, "hosts": ["api.test", "other.test"]});
    assert_eq!(call(&keyward, "PUT /secrets/hosts/api", guard.clone()).await, guard);
    let listed = json!({"subject": "api", "kind": "capability", "guard": true, "hosts": guard["hosts"], "source": "owner", "narrowedBy": []});
    assert_eq!(read(&keyward, "/secrets/hosts").await["guards"][1], listed);
    assert_eq!(read(&keyward, "/connections/api").await["guard"], "deny");
    keyward.agent.get("https://other.test/").await.ok();
    assert_eq!(origin.last().authorization(), bearer(SECRET));
}

#[tokio::test]
async fn an_owners_rules_replace_the_connectors_until_set_to_null() {
    let (_origin, keyward) = start(&allow_all()).await;
    let rules = json!([{"methods": ["GET"], "paths": ["/a"], "action": "allow", "why": "reads"}]);
    call(&keyward, "PUT /connectors/shop", json!({"hosts": ["other.test"], "rules": rules})).await;
    call(&keyward, "PUT /connections/store", json!({"connector": "shop", "secret": "API_KEY"})).await;
    let inherited = read(&keyward, "/secrets/policy/store").await;
    let expected = json!({"subject": "store", "delivery": "gateway", "rules": rules, "rulesFrom": "connector"});
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&inherited[field], value);
    }

    let own = call(&keyward, "PUT /secrets/policy/store", json!({"rules": [{"action": "deny"}]})).await;
    assert_eq!((&own["rules"], &own["rulesFrom"]), (&json!([{"action": "deny"}]), &json!("owner")));
    keyward.agent.get("https://other.test/a").await.denied();
    assert_eq!(call(&keyward, "PUT /secrets/policy/store", json!({"rules": null})).await, inherited);
    keyward.agent.get("https://other.test/a").await.ok();

    error(&keyward.admin("DELETE /connectors/shop", Value::Null).await, 422);
    call(&keyward, "DELETE /connections/store", Value::Null).await;
    call(&keyward, "DELETE /connectors/shop", Value::Null).await;
    error(&keyward.admin("GET /connectors/shop", Value::Null).await, 404);
}

#[tokio::test]
async fn a_rule_cannot_come_back_stripped_of_a_matcher() {
    let policy = api("rules = [{ methods = 'GET', query = { team = 'a' }, action = 'allow' }]");
    let (_origin, keyward) = start(&policy).await;
    let stripped = json!({"rules": [{"methods": ["GET"], "action": "allow"}]});
    assert!(error(&keyward.admin("PUT /secrets/policy/api", stripped).await, 409).starts_with("rules[0]"));
    assert_eq!(keyward.document(MAIN).await, policy);
    let whole = read(&keyward, "/secrets/policy/api").await;
    assert_eq!(call(&keyward, "PUT /secrets/policy/api", json!({"rules": whole["rules"]})).await, whole);
}

#[tokio::test]
async fn the_inventory_shows_who_needs_a_secret_and_its_last_use() {
    let (_origin, keyward) = start(&allow_all()).await;
    let secret = entry(&keyward, "API_KEY").await;
    assert_eq!(json!([secret["kind"], secret["status"], secret["revealable"]]), json!(["env", "set", true]));
    assert_eq!(secret["requiredBy"], json!([{"resourceId": "api", "type": "connection"}]));
    assert!(secret["storedAt"].is_string() && secret.get("lastUse").is_none());
    let connection = entry(&keyward, "api").await;
    assert_eq!(json!([connection["kind"], connection["status"]]), json!(["capability", "connected"]));
    assert_eq!(connection["credential"], json!({"delivery": "gateway", "rules": [], "rulesFrom": "owner"}));
    assert_eq!(connection["hosts"], json!({"guard": true, "list": ["api.test"], "source": "owner"}));

    keyward.agent.get("/used").await.ok();
    for key in ["api", "API_KEY"] {
        let used = eventually("a last use", async || entry(&keyward, key).await.get("lastUse").cloned()).await;
        assert_eq!(json!([used["lane"], used["status"]]), json!(["gateway", 200]));
        assert!(used["at"].is_i64() && used["detail"].is_string(), "{used}");
    }
}

#[tokio::test]
async fn raw_delivery_hands_over_the_value_but_not_past_a_gate() {
    let (_origin, keyward) = start("[secrets.PLAIN]\nhosts = ['api.test']\ngrants = ['agent:default']").await;
    keyward.set_secret("PLAIN", SHOWN).await;
    let handed_over = async |conversation: &str| {
        let sandbox = keyward.lease(json!({"agent": "default", "conversationId": conversation})).await;
        sandbox.env.values().any(|value| value == SHOWN)
    };
    assert!(!handed_over("one").await);
    assert_eq!(call(&keyward, "PUT /secrets/policy/PLAIN", json!({"delivery": "raw"})).await["delivery"], "raw");
    assert!(handed_over("one").await);

    call(&keyward, "PUT /secrets/gates/PLAIN", json!({"approvers": [ONCALL], "scope": "conversation"})).await;
    assert!(!handed_over("one").await);
    let wanted = json!({"subject": "PLAIN", "conversationId": "one"});
    error(&keyward.admin("POST /secrets/request", wanted).await, 503);
    let approver = keyward.token_for("member", Some(ONCALL)).await;
    keyward.answer_as(&approver, &keyward.question().await, json!({"decision": "allow"})).await.ok();
    assert!(handed_over("one").await);
    assert!(!handed_over("two").await);
}

#[tokio::test]
async fn an_edit_keeps_comments_and_order_and_a_new_table_goes_to_the_managed_file() {
    let policy = "# Ours.\n[connections.zed]\nsecret = 'API_KEY' # rotated monthly\ndefault = \"deny\" # for now\n\
                  hosts = ['zed.test']\n\n# Reads.\n[[connections.zed.rules]]\nmethods = 'GET'\naction = 'allow'\n\n\
                  # Theirs.\n[connectors.abe]\nhosts = ['abe.test']\ndefault = \"deny\" # too\n";
    let (_origin, keyward) = start(policy).await;
    for path in ["/connections/zed", "/connectors/abe"] {
        let mut table = read(&keyward, path).await;
        table["default"] = "ask".into();
        assert_eq!(call(&keyward, &format!("PUT {path}"), table.clone()).await, table);
    }
    call(&keyward, "PUT /connections/fresh", json!({"hosts": ["fresh.test"], "secret": "API_KEY"})).await;
    assert_eq!(keyward.document(MAIN).await, policy.replace("\"deny\"", "\"ask\""));
    assert_contains(&keyward.document(MANAGED).await, "[connections.fresh]");
}

#[tokio::test]
async fn an_error_names_the_rule_and_changes_nothing() {
    let (_origin, keyward) = start(&allow_all()).await;
    let rules =
        json!([{"methods": ["GET"], "action": "allow"}, {"methods": ["PUT"], "action": "ask"}, {"action": "perhaps"}]);
    let table = json!({"hosts": ["api.test"], "rules": rules});
    for (path, body) in
        [("connections/api", &table), ("connectors/new", &table), ("secrets/policy/api", &json!({"rules": rules}))]
    {
        let message = error(&keyward.admin(&format!("PUT /{path}"), body.clone()).await, 422);
        assert!(message.starts_with("rules[2]"), "{path}: {message}");
        assert_lacks(&message, "perhaps");
    }
    assert_eq!((keyward.document(MAIN).await, keyward.document(MANAGED).await), (allow_all(), String::new()));
}

#[tokio::test]
async fn text_that_looks_like_toml_stays_text() {
    let (_origin, keyward) = start(&allow_all()).await;
    for why in ["\"\n[connections.extra]\nhosts = ['x.test']\n#", "'''\"\"\"\\", "a\r\nb\u{0}\u{7f}\u{202e}"] {
        let rules = json!([{"action": "deny", "why": why}]);
        call(&keyward, "PUT /secrets/policy/api", json!({"rules": rules})).await;
        let written: toml::Table = keyward.document(MAIN).await.parse().unwrap();
        assert_eq!(written["connections"].as_table().unwrap().len(), 1);
        assert_eq!(written["connections"]["api"]["rules"][0]["why"].as_str(), Some(why));
    }
}

sqlite_only! {
    #[tokio::test]
    async fn edits_lose_no_hand_edit_made_meanwhile() {
        let (_origin, keyward) = start(&format!("{}\n[connectors.hand]\nhosts = ['hand0.test']\n", allow_all())).await;
        let (file, draft) = (keyward.home.path(MAIN), keyward.home.path("draft"));
        let (accept, accepted) = std::sync::mpsc::channel();
        let editor = std::thread::spawn(move || {
            for turn in 0..100 {
                // On a busy machine every call could lose its race, which would show nothing.
                if turn == 50 {
                    accepted.recv_timeout(std::time::Duration::from_secs(30)).expect("a call should be accepted");
                }
                let (text, last) = (fs::read_to_string(&file).unwrap(), format!("hand{turn}.test"));
                assert_contains(&text, &last);
                fs::write(&draft, text.replace(&last, &format!("hand{}.test", turn + 1))).unwrap();
                fs::rename(&draft, &file).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(20 + turn % 17));
            }
        });
        for turn in (0..2000).take_while(|_| !editor.is_finished()) {
            let hosts = json!({"guard": true, "hosts": [format!("api{turn}.test")]});
            let reply = keyward.admin("PUT /secrets/hosts/api", hosts).await;
            assert!([200, 409].contains(&reply.status), "{reply:?}");
            if reply.status == 200 {
                let _ = accept.send(());
            }
        }
        editor.join().unwrap();
        assert_eq!(read(&keyward, "/connectors/hand").await["hosts"], json!(["hand100.test"]));
    }
}

#[tokio::test]
async fn changes_name_who_made_them_and_leave_out_writes_that_change_nothing() {
    let (_origin, keyward) = start(&allow_all()).await;
    let (token, before) = (keyward.token_for("owner", Some(ONCALL)).await, changes(&keyward).await.len());
    for _ in 0..2 {
        keyward.admin_as(Some(&token), "PUT /secrets/policy/api", json!({"default": "ask"})).await.ok();
        keyward.set_secret("API_KEY", SECRET).await;
        call(&keyward, "DELETE /secrets/gates/api", Value::Null).await;
    }
    let listed = changes(&keyward).await;
    assert_eq!(listed.len(), before + 1, "{listed:#?}");
    assert_contains(&listed[0].to_string(), ONCALL);

    keyward.set_policy(&api("default = 'deny'")).await;
    let grown = async || Some(changes(&keyward).await).filter(|listed| listed.len() == before + 2);
    let author = if keyward.home.database().is_some() { "owner" } else { "hand" };
    assert_contains(&eventually("the edit", grown).await[0].to_string(), author);
}

#[tokio::test]
async fn the_audit_log_is_filtered_and_paged() {
    let (_origin, keyward) = start(&api("rules = [{ methods = 'GET', action = 'allow' }]\ndefault = 'deny'")).await;
    let sandbox = keyward.lease(json!({"agent": "default", "conversationId": "paged"})).await;
    for path in ["/1", "/2", "/3", "/4", "/5"] {
        sandbox.get(path).await.ok();
        keyward.record(path).await;
    }
    keyward.agent.send(post("/refused", "")).await.denied();
    let refused = keyward.record("/refused").await;
    // A shared store has a record a moment after the file does.
    let is_listed = async || (read(&keyward, "/audit").await["records"][0] == refused).then_some(());
    eventually("the last record", is_listed).await;
    let filter = format!("agent=default&subject=api&host=api.test&decision={}", refused["decision"].as_str().unwrap());
    assert_eq!(read(&keyward, &format!("/audit?{filter}")).await["records"], json!([refused]));
    assert_eq!(read(&keyward, "/audit?agent=absent").await["records"], json!([]));

    let (mut paths, mut before) = (Vec::new(), String::new());
    for size in [2, 2, 1] {
        let page = read(&keyward, &format!("/audit?conversationId=paged&limit=2{before}")).await;
        paths.extend(page["records"].as_array().unwrap().iter().map(|record| record["path"].clone()));
        assert_eq!(page["next"].is_null(), size == 1);
        before = format!("&before={}", page["next"]);
    }
    assert_eq!(paths, ["/5", "/4", "/3", "/2", "/1"]);
    error(&keyward.admin("GET /audit?colour=red", Value::Null).await, 400);
}

#[tokio::test]
async fn bad_bodies_change_nothing() {
    let keyward = Home::new(&allow_all()).settings("limits.admin_request = '4KiB'").serve().await;
    let (token, before) = (keyward.home.read("state/owner.token"), changes(&keyward).await);
    for (line, good) in [
        ("POST /secrets", json!({"key": "NEW", "value": SECRET})),
        ("POST /secrets/generate", json!({"key": "NEW"})),
        ("PUT /secrets/gates/api", json!({"approvers": [ONCALL]})),
        ("PUT /secrets/hosts/api", json!({"guard": false, "hosts": ["new.test"]})),
        ("PUT /secrets/policy/api", json!({"default": "deny"})),
        ("PUT /connections/api", json!({"hosts": ["new.test"], "secret": "API_KEY"})),
        ("PUT /connectors/new", json!({"hosts": ["new.test"]})),
        ("POST /leases", json!({"agent": "default"})),
        ("POST /tokens", json!({"role": "owner"})),
    ] {
        let good = good.to_string();
        let open = good.trim_end_matches('}');
        let unknown = format!("{open},\"colour\":\"{SECRET}\"}}");
        for (body, status) in [(open.into(), 400), ("[]".into(), 422), (unknown, 422), (format!("{good:5000}"), 413)] {
            let mut wire = Wire::new(TcpStream::connect(keyward.server.admin).await.unwrap());
            let head =
                format!("Host: admin\r\nAuthorization: {}\r\nContent-Length: {}", bearer(token.trim()), body.len());
            wire.send(format!("{line} HTTP/1.1\r\n{head}\r\n\r\n{body}")).await;
            assert_lacks(&error(&wire.reply().await, status), SECRET);
        }
    }
    assert_eq!(changes(&keyward).await, before);
    assert_eq!((keyward.document(MAIN).await, keyward.document(MANAGED).await), (allow_all(), String::new()));
}

#[tokio::test]
async fn the_command_line_works_with_and_without_a_server() {
    for serving in [true, false] {
        let (_origin, mut keyward) = start(&allow_all()).await;
        if !serving {
            keyward.server.stop(Signal::TERM).await;
        }
        let home = &keyward.home;
        let set = ["secret", "set", "PLAIN", "--hosts", "a.test,b.test", "--grant", "agent:default"];
        home.cli_with_input(&set, &format!("{SHOWN}\n")).await.ok();
        assert_eq!(home.cli(&["secret", "reveal", "PLAIN"]).await.ok(), SHOWN);
        home.cli(&["secret", "generate", "MADE"]).await.ok();
        home.cli(&["secret", "generate", "MADE"]).await.failed();
        assert_eq!(home.cli(&["secret", "reveal", "MADE"]).await.ok().len(), 64);
        let token = home.cli(&["token", "create", "--role", "member", "--email", ONCALL]).await.ok();
        let listed = home.cli(&["token", "list"]).await.ok();
        assert_lacks(&listed, &token);
        let id = listed.lines().find(|line| line.contains(ONCALL)).unwrap().split(' ').next().unwrap();
        if !serving {
            keyward.restart().await;
        }

        assert_eq!(entry(&keyward, "PLAIN").await["hosts"]["list"], json!(["a.test", "b.test"]));
        assert!(keyward.env(&[]).await.env.contains_key("PLAIN"));
        keyward.admin_as(Some(&token), "GET /secrets", Value::Null).await.ok();
        keyward.home.cli(&["token", "rm", id]).await.ok();
        error(&keyward.admin_as(Some(&token), "GET /secrets", Value::Null).await, 401);
    }
}
