//! Where two features meet, and an agent could slip between them.

use http::Response;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::support::*;

#[tokio::test]
async fn a_query_credential_is_masked_when_the_whole_url_is_echoed_encoded() {
    let origin = Origin::answering(Speaks::Http1, |seen| {
        let twice = seen.target.replace('%', "%25");
        Response::new(full(format!("{twice} {}", base64(&seen.target))))
    })
    .await;
    let keyward = Keyward::start(origin.addr, &api("default = 'allow'\nauth.query.key = '{secret}'")).await;
    let value = "wJalrXUtnFEMI/K7MDENG+bPxRfiCY=";
    keyward.set_secret("API_KEY", value).await;
    let echoed = keyward.agent.get("/").await.ok().text();
    assert_eq!(origin.last().target, format!("/?key={}", utf8_percent_encode(value, NON_ALPHANUMERIC)));
    assert_lacks(&echoed, "K7MDENG");
    assert_lacks(&echoed, &base64(&origin.last().target)[12..40]);
}

#[tokio::test]
async fn a_request_with_too_many_readings_is_refused() {
    let origin = Origin::start().await;
    let rules = "default = 'allow'\nrules = [{ query.service = 'x', paths = '/**/secrets/**', action = 'deny' }]";
    let keyward = Keyward::start(origin.addr, &api(rules)).await;
    let query: String = (0..900).map(|n| format!("&service={n}")).collect();
    let message =
        keyward.agent.get(&format!("{}?_method=A,B,C{query}", "/a".repeat(9000))).await.refused(400, "bad_request");
    assert_contains(&message, "too many ways");
}

#[tokio::test]
async fn a_value_or_login_too_long_to_scrub_is_not_sent() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, "[secrets.API_KEY]\ngrants = 'instance'\nhosts = 'api.test'").await;
    let send = async |user: &str| {
        keyward.agent.send(get("/").header("authorization", basic(user, "keyward_API_KEY_placeholder"))).await
    };
    send(&"u".repeat(4000)).await.refused(400, "bad_request");
    keyward.set_secret("API_KEY", &"k".repeat(800_000)).await;
    assert_contains(&send("u").await.refused(503, "secret_unavailable"), "16 KiB");
    origin.assert_never_dialled();
}

#[tokio::test]
async fn an_egress_rule_cannot_loosen_how_a_connection_reads_paths() {
    let origin = Origin::start().await;
    let policy = api("default = 'allow'\nrules = [{ paths = '/admin/**', action = 'deny' }]
        [[egress.rules]]\nhosts = '*.test'\nencoded_slash = 'data'\naction = 'allow'");
    Keyward::start(origin.addr, &policy).await.agent.get("/admin%2Fx").await.denied();
}

#[tokio::test]
async fn hide_holds_for_any_label_or_letter_case_and_changes_nothing_else() {
    let origin = Origin::answering(Speaks::Http1, |seen| {
        let body = full(r#"{"id": 123456789012345678901234, "token": "minted"}"#);
        Response::builder().header("content-type", seen.header("accept").unwrap()).body(body).unwrap()
    })
    .await;
    let keyward =
        Keyward::start(origin.addr, &api("default = 'allow'\nroutes = [{ paths = '/batch', hide = '$.token' }]")).await;
    for label in ["Application/JSON", "text/plain"] {
        let answer = keyward.agent.send(get("/batch").header("accept", label)).await.ok().text();
        assert_eq!(answer, r#"{"id": 123456789012345678901234, "token": "******"}"#);
    }
    keyward.agent.get("/BATCH").await.refused(400, "bad_request");
}

#[tokio::test]
async fn a_connection_without_a_secret_never_sends_one_of_its_name() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, "").await;
    keyward
        .set_policy(
            "egress.default = 'allow'\n[connections.API_KEY]\nhosts = 'api.test'\nauth = 'client'\nguard = 'off'",
        )
        .await;
    let placeholder = bearer("keyward_API_KEY_placeholder");
    keyward.agent.send(get("https://other.test/").header("authorization", &placeholder)).await.ok();
    assert_eq!(origin.last().authorization(), placeholder);
}

#[tokio::test]
async fn another_secret_does_not_let_a_strangers_key_through_in_the_path() {
    let origin = Origin::start().await;
    let policy =
        api("default = 'allow'\nauth.path = '/bot{secret}'\n[secrets.OTHER]\ngrants = 'instance'\nhosts = 'api.test'");
    let keyward = Keyward::start(origin.addr, &policy).await;
    keyward.agent.send(get("/botSTRANGER/send").header("x-api-key", "keyward_OTHER_placeholder")).await.denied();
}

#[tokio::test]
async fn a_pipelined_request_with_two_lengths_is_refused() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    let mut wire = keyward.agent.wire().await;
    let second =
        "POST /b HTTP/1.1\r\nHost: api.test\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n";
    wire.send(format!("GET /a HTTP/1.1\r\nHost: api.test\r\n\r\n{second}")).await;
    wire.reply().await.ok();
    wire.reply().await.refused(400, "bad_request");
    assert_eq!(origin.targets(), ["/a"]);
}

#[tokio::test]
async fn an_approver_sees_a_method_override() {
    let origin = Origin::start().await;
    let keyward =
        Keyward::start(origin.addr, &api("default = 'allow'\nrules = [{ methods = 'PUT', action = 'ask' }]")).await;
    let _parked = keyward.agent.begin(get("/harmless").header("x-http-method-override", "PUT"));
    keyward.question().await;
    let card = keyward.home.cli(&["approvals"]).await.ok();
    assert_contains(&card, "GET or PUT");
    assert_contains(&card, "x-http-method-override: PUT");
}

#[tokio::test]
async fn the_wrong_scheme_or_port_for_a_connection_is_explained() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    assert_contains(&keyward.agent.get("http://api.test/").await.denied(), "only over https on port 443");
}

#[tokio::test]
async fn a_saved_policy_that_still_allows_an_upload_lets_it_finish() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    let (feed, body) = pipe();
    let upload = keyward.agent.begin(request("POST", "/").body(body));
    feed.data("first").await;
    eventually("the origin to be dialled", async || (origin.connections() > 0).then_some(())).await;
    keyward.set_policy(&api("default = 'allow'\nrules = [{ methods = 'DELETE', action = 'deny' }]")).await;
    pause(600).await;
    drop(feed);
    upload.reply().await.ok();
}

#[tokio::test]
async fn a_json_rpc_id_may_change_only_where_it_cannot_be_read_as_more() {
    let origin = Origin::start().await;
    let keyward = Home::new(&ask_all()).reaching(origin.addr).settings("approvals.hold = '50ms'").serve().await;
    for (kind, id) in [
        ("application/x-www-form-urlencoded", "1"),
        ("application/x-www-form-urlencoded", "2"),
        ("application/json", "1"),
        ("application/json", "\"&amount=9&\""),
    ] {
        let call = post("/", format!(r#"{{"jsonrpc":"2.0","id":{id}}}"#)).header("content-type", kind);
        keyward.agent.send(call).await.refused(503, "approval_pending");
    }
    assert_eq!(keyward.questions().await.len(), 4);
}

#[tokio::test]
async fn edits_keep_the_comments_of_a_list_and_of_the_file() {
    let list = "hosts = [\n  # above\n  'api.test', # behind\n  'gone.test', # old\n  'other.test' # last\n]\n";
    let rest = format!("[connections.api]\nsecret = 'API_KEY'\n{list}");
    let keyward =
        Home::new(&format!("# Header\n\n# Own\n[connections.old]\nhosts = 'a.test'\nauth = 'client'\n\n{rest}"))
            .serve()
            .await;
    keyward.admin("DELETE /connections/old", Value::Null).await.ok();
    keyward
        .admin("PUT /secrets/hosts/api", json!({"guard": true, "hosts": ["api.test", "other.test", "new.test"]}))
        .await
        .ok();
    let list = "hosts = [\n  # above\n  'api.test', # behind\n  'other.test', # last\n  \"new.test\",\n]\n";
    assert_eq!(
        keyward.home.read("policies/main.toml"),
        format!("# Header\n\n[connections.api]\nsecret = 'API_KEY'\n{list}")
    );
}

#[tokio::test]
async fn an_agent_cannot_name_its_future_variables_and_an_owner_can_undo_its_narrowing() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    let call = async |method, path: &str, body: Value| {
        keyward
            .agent
            .send(request(method, &format!("http://keyward.internal{path}")).body(full(body.to_string())))
            .await
            .ok()
    };
    for key in ["LD_PRELOAD", "SIGNING_KEY"] {
        call("POST", "/secrets/generate", json!({"key": key})).await;
    }
    let later = keyward.lease(json!({"agent": "default", "unattended": true})).await;
    assert!(later.env.contains_key("SIGNING_KEY") && !later.env.contains_key("LD_PRELOAD"));

    call("PUT", "/secrets/hosts/api", json!({"guard": true, "hosts": []})).await;
    later.get("/").await.refused(403, "nobody_to_ask");
    assert_contains(&keyward.admin("GET /secrets/hosts", Value::Null).await.text(), r#""narrowedBy":["default"]"#);
    keyward.admin("PUT /secrets/hosts/api", json!({"guard": true, "hosts": ["api.test"]})).await.ok();
    later.get("/").await.ok();
}
