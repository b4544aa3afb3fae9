//! The request that the proxy judges is the request that the origin serves.

use crate::support::*;

const DENY_ADMIN: &str = "default = 'allow'\nrules = [{ paths = '/admin/**', action = 'deny' }]";
const DENY_DELETE: &str = "default = 'allow'\nrules = [{ methods = 'DELETE', action = 'deny' }]";
const FORM: &str = "application/x-www-form-urlencoded";

async fn start(rest: &str) -> (Origin, Keyward) {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &api(rest)).await;
    (origin, keyward)
}

#[tokio::test]
async fn the_first_covering_rule_decides_and_a_refusal_explains_itself() {
    let (origin, keyward) = start(
        "rules = [
            { name = 'payouts', paths = '/v1/payouts/*', action = 'deny', why = 'Moves money' },
            { methods = ['GET', 'HEAD'], paths = '/v1/**', action = 'allow' },
        ]",
    )
    .await;

    keyward.agent.get("/v1/charges").await.ok();
    keyward.agent.send(post("/v1/charges", "")).await.denied();
    let refusal = keyward.agent.get("/v1/payouts/1").await;
    assert_contains(&refusal.denied(), "Moves money");
    assert_eq!([&refusal.json()["subject"], &refusal.json()["rule"]], ["api", "payouts"]);
    assert_eq!(refusal.header("x-should-retry"), Some("false"));
    assert_eq!(origin.targets(), ["/v1/charges"]);
}

#[tokio::test]
async fn query_and_header_rules_judge_every_value() {
    let (_origin, keyward) = start(
        "rules = [
            { paths = '/search', query = { scope = 'public-*' }, query_only = ['scope'], action = 'allow' },
            { paths = '/rpc', headers = { X-Target = 'Get*' }, action = 'allow' },
        ]",
    )
    .await;
    let agent = &keyward.agent;

    agent.get("/search?scope=public-docs").await.ok();
    for query in ["", "?scope=private", "?scope=public-docs&scope=private", "?scope=public-docs&all=1"] {
        agent.get(&format!("/search{query}")).await.denied();
    }
    agent.send(get("/rpc").header("x-target", "GetItem")).await.ok();
    agent.send(get("/rpc").header("x-target", "GetItem").header("x-target", "DeleteItem")).await.denied();
}

#[tokio::test]
async fn a_connectors_protected_rules_come_before_the_owners() {
    let policy = |rest: &str| {
        format!(
            "[connectors.service]
            hosts = ['api.test']
            protected = [{{ name = 'mint', paths = '/keys', action = 'deny' }}]
            rules = [{{ methods = 'GET', action = 'allow' }}]

            [connections.mine]
            connector = 'service'
            secret = 'API_KEY'
            {rest}"
        )
    };
    let origin = Origin::start().await;
    let first = "rules_first = [{ methods = 'POST', action = 'allow' }]";
    let keyward = Keyward::start(origin.addr, &policy(first)).await;
    let agent = &keyward.agent;

    agent.get("/items").await.ok();
    agent.send(post("/items", "")).await.ok();
    agent.send(post("/keys", "")).await.denied();

    keyward.set_policy(&policy("unprotect = ['mint']\nrules = [{ methods = 'POST', action = 'allow' }]")).await;
    agent.send(post("/keys", "")).await.ok();
    agent.get("/items").await.denied();
}

#[tokio::test]
async fn egress_rules_pass_requests_untouched_and_a_deny_beats_a_connection() {
    let (origin, keyward) = start(
        "default = 'allow'
        [egress]
        rules = [
            { hosts = 'api.test', paths = '/never', action = 'deny' },
            { hosts = 'other.test', methods = 'GET', action = 'allow' },
        ]",
    )
    .await;

    keyward.agent.send(get("https://other.test/").header("authorization", "Bearer own")).await.ok();
    assert_eq!(origin.last().authorization(), "Bearer own");
    keyward.agent.send(post("https://other.test/", "")).await.denied();
    keyward.agent.get("https://unlisted.test/").await.denied();
    keyward.agent.get("/never").await.denied();
}

#[tokio::test]
async fn no_spelling_of_a_denied_path_gets_through() {
    let (origin, keyward) = start(DENY_ADMIN).await;

    for version in VERSIONS {
        for path in ["/pub/../admin", "/pub/%2e%2e/admin", "/pub/..;x/admin", "/./admin", "/pub%2f..%2fadmin", "/a%00"]
        {
            keyward.agent.send(get(path).over(version)).await.refused(400, "bad_request");
        }
        for path in ["/admin", "//admin", "/%61dmin", "/admin;x/y", "/ADMIN/", "/admin%2Fy", "/admin%5Cy"] {
            keyward.agent.send(get(path).over(version)).await.denied();
        }
    }
    origin.assert_never_dialled();
    keyward.agent.get("/administrator").await.ok();
}

#[tokio::test]
async fn an_encoded_slash_is_judged_under_both_readings() {
    let rules = "rules = [{ paths = ['/packages/**', '/projects/*'], action = 'allow' }]";
    let (origin, keyward) = start(rules).await;

    keyward.agent.get("/packages/@scope%2fname").await.ok();
    keyward.agent.get("/projects/group%2Fapp").await.denied();
    keyward.set_policy(&api(&format!("encoded_slash = 'data'\n{rules}"))).await;
    keyward.agent.get("/projects/group%2Fapp").await.ok();
    assert_eq!(origin.targets(), ["/packages/@scope%2fname", "/projects/group%2Fapp"]);
}

#[tokio::test]
async fn a_host_that_differs_from_the_connect_target_is_misdirected() {
    let (origin, keyward) = start("default = 'allow'\n[egress]\ndefault = 'allow'").await;
    let agent = &keyward.agent;

    for version in VERSIONS {
        for url in ["https://other.test/", "https://api.test:8443/"] {
            agent.connect(version).await.send(get(url)).await.refused(421, "host_mismatch");
        }
    }
    let mut wire =
        agent.watched(agent.tunnel("other.test:443").await.handshake("other.test", &agent.ca, &[]).await.unwrap());
    wire.request("GET /", &[]).await;
    wire.reply().await.refused(421, "host_mismatch");
    origin.assert_never_dialled();
}

#[tokio::test]
async fn a_server_name_that_differs_from_the_connect_target_gets_nowhere() {
    let (origin, keyward) = start("default = 'allow'").await;
    let agent = &keyward.agent;

    assert!(agent.tunnel("api.test:443").await.handshake("other.test", &agent.ca, &[]).await.is_err());
    origin.assert_never_dialled();
}

#[tokio::test]
async fn hosts_match_by_whole_labels_in_any_spelling() {
    let policy = "
        [connections.api]
        hosts = ['*.api.test']
        secret = 'API_KEY'
        default = 'allow'

        [[egress.rules]]
        hosts = ['closed.api.test']
        action = 'deny'
    ";
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, policy).await;

    for host in ["CLOSED.api.test", "closed.api.test.", "api.test", "notapi.test", "eu.api.test.other.test"] {
        keyward.agent.get(&format!("https://{host}/")).await.denied();
    }
    origin.assert_never_dialled();
    for host in ["eu.api.test", "EU.Api.Test", "eu.api.test."] {
        keyward.agent.get(&format!("https://{host}/")).await.ok();
        assert_eq!(origin.last().authorization(), bearer(SECRET));
    }
}

#[tokio::test]
async fn a_method_override_is_judged_as_both_methods() {
    let (origin, keyward) = start(DENY_DELETE).await;
    let agent = &keyward.agent;

    for header in ["x-http-method-override", "x-http-method", "x-method-override"] {
        agent.send(post("/", "").header(header, "DELETE")).await.denied();
    }
    agent.send(post("/?_method=delete", "")).await.denied();
    agent.send(post("/", "a=1&_method=DELETE").header("content-type", FORM)).await.denied();
    agent.send(request("DELETE", "/").header("x-http-method-override", "GET")).await.denied();
    origin.assert_never_dialled();

    agent.send(post("/", "a=1&b=2").header("content-type", FORM)).await.ok();
    assert_eq!(origin.last().body, "a=1&b=2");
}

#[tokio::test]
async fn a_form_too_large_to_search_for_an_override_is_refused() {
    let origin = Origin::start().await;
    let home = Home::new(&api(DENY_DELETE)).reaching(origin.addr);
    let keyward = home.settings("limits.rule_body = '1KiB'").serve().await;

    let padded = format!("pad={}&_method=DELETE", "x".repeat(2000));
    keyward.agent.send(post("/", padded).header("content-type", FORM)).await.refused(413, "body_unreadable");
    origin.assert_never_dialled();
}

#[tokio::test]
async fn the_connection_header_cannot_name_the_credential_away() {
    let (origin, keyward) = start("default = 'allow'").await;

    keyward.agent.send(get("/").header("connection", "Authorization")).await.ok();
    assert_eq!(origin.last().authorization(), bearer(SECRET));
    assert_eq!(origin.last().header("connection"), None);
}

#[tokio::test]
async fn conflicting_lengths_are_refused_and_end_the_connection() {
    let (origin, keyward) = start(DENY_ADMIN).await;

    for framing in [
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\r\nContent-Length: 5",
        "Content-Length: 5\r\nContent-Length: 50",
    ] {
        let mut wire = keyward.agent.wire().await;
        let hidden = "0\r\n\r\nGET /hidden HTTP/1.1\r\nHost: api.test\r\n\r\n";
        wire.send(format!("POST / HTTP/1.1\r\nHost: api.test\r\n{framing}\r\n\r\n{hidden}")).await;
        wire.reply().await.refused(400, "bad_request");
        assert_eq!(promptly(wire.rest()).await, "");
    }
    origin.assert_never_dialled();
}

#[tokio::test]
async fn pipelined_requests_are_each_judged() {
    let (origin, keyward) = start(DENY_ADMIN).await;
    let mut wire = keyward.agent.wire().await;

    wire.send("GET /pub HTTP/1.1\r\nHost: api.test\r\n\r\nGET /admin HTTP/1.1\r\nHost: api.test\r\n\r\n").await;
    wire.reply().await.ok();
    wire.reply().await.denied();
    assert_eq!(origin.targets(), ["/pub"]);
}

#[tokio::test]
async fn an_upgrade_to_h2c_is_never_offered_to_the_origin() {
    let (origin, keyward) = start(DENY_ADMIN).await;
    let mut wire = keyward.agent.wire().await;

    wire.request("GET /", &["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"]).await;
    wire.reply().await.ok();
    assert_eq!((origin.last().header("upgrade"), origin.last().header("http2-settings")), (None, None));
    wire.request("GET /admin", &[]).await;
    wire.reply().await.denied();
}

#[tokio::test]
async fn a_change_reaches_connections_that_are_already_open() {
    for version in VERSIONS {
        let (origin, keyward) = start("default = 'allow'").await;
        let mut connection = keyward.agent.connect(version).await;
        connection.send(get("/admin")).await.ok();

        keyward.set_policy(&api(DENY_ADMIN)).await;
        connection.send(get("/admin")).await.denied();
        keyward.revoke(&keyward.agent).await;
        connection.send(get("/pub")).await.refused(403, "proxy_auth_required");
        assert_eq!(origin.targets(), ["/admin"]);
    }
}

#[tokio::test]
async fn a_change_ends_only_the_streams_that_it_no_longer_allows() {
    for version in VERSIONS {
        let mut origin = RawOrigin::start().await;
        let keyward = Keyward::start(origin.addr, &allow_all()).await;
        let mut open = async |path| {
            let pending = keyward.agent.begin(get(path).over(version));
            let (mut server, _) = origin.request().await;
            server.respond_chunked(&[]).await;
            (server, pending.head().await)
        };
        let (_admin_server, admin) = open("/admin").await;
        let (mut public_server, mut public) = open("/pub").await;

        keyward.set_policy(&api(DENY_ADMIN)).await;
        assert!(promptly(admin.finish()).await.is_err());
        public_server.chunk("still here\n").await;
        public.expect("still here\n").await;

        keyward.revoke(&keyward.agent).await;
        assert!(promptly(public.finish()).await.is_err());
    }
}

#[tokio::test]
async fn nothing_is_dialled_before_a_yes() {
    let (origin, keyward) = start("rules = [{ paths = '/ask', action = 'ask' }]").await;

    let _idle = keyward.agent.wire().await;
    keyward.agent.get("/").await.denied();
    keyward.agent.get("https://smuggled-data.test/").await.denied();
    let pending = keyward.agent.begin(get("/ask"));
    let question = keyward.question().await;
    pause(200).await;
    origin.assert_never_dialled();

    keyward.answer(&question, "allow").await.ok();
    pending.reply().await.ok();
}
