//! Every way that a client finds the proxy, proves who it is and opens a request.

use std::io::{Read, Write};

use rustls::ClientConnection;

use crate::support::*;

const ONE_PATH: &str = "
    [connections.api]
    hosts = ['api.test', 'http://api.test']
    secret = 'API_KEY'
    rules = [{ paths = '/open', action = 'allow' }]
";

#[tokio::test]
async fn a_bare_connect_is_challenged_and_retried_on_the_same_socket() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    let agent = &keyward.agent;

    let mut wire = agent.dial().await;
    wire.send("CONNECT api.test:443 HTTP/1.1\r\nHost: api.test:443\r\n\r\n").await;
    let challenge = wire.reply().await;
    challenge.refused(407, "proxy_auth_required");
    assert!(challenge.header("proxy-authenticate").unwrap().starts_with("Basic "));
    assert!(challenge.header("content-length").is_some());

    wire.send(agent.connect_head("api.test:443")).await;
    assert_contains(&wire.head().await, " 200 ");
    let mut wire = agent.watched(wire.handshake("api.test", &agent.ca, &[]).await.unwrap());
    wire.request("GET /", &[]).await;
    wire.reply().await.ok();
}

#[tokio::test]
async fn the_token_works_as_a_bearer_or_under_any_user_name_and_is_not_forwarded() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    let token = keyward.agent.token.as_ref().unwrap();

    for credentials in [bearer(token), basic("anybody", token)] {
        let mut wire = keyward.agent.dial().await;
        wire.request("GET https://api.test/", &[&format!("Proxy-Authorization: {credentials}")]).await;
        wire.reply().await.ok();
        assert_eq!(origin.last().header("proxy-authorization"), None);
    }
}

#[tokio::test]
async fn clear_text_inside_a_tunnel_goes_through_policy() {
    let origin = Origin::speaking(Speaks::ClearText).await;
    let keyward = Keyward::start(origin.addr, ONE_PATH).await;

    keyward.agent.get("http://api.test/open").await.ok();
    keyward.agent.get("http://api.test/closed").await.denied();
    assert_eq!(origin.targets(), ["/open"]);
    assert_eq!(origin.last().authorization(), bearer(SECRET));
}

#[tokio::test]
async fn absolute_form_goes_through_policy_for_both_schemes() {
    for (scheme, speaks) in [("http", Speaks::ClearText), ("https", Speaks::Http1)] {
        let origin = Origin::speaking(speaks).await;
        let keyward = Keyward::start(origin.addr, ONE_PATH).await;

        keyward.agent.get_absolute(&format!("{scheme}://api.test/open")).await.ok();
        keyward.agent.get_absolute(&format!("{scheme}://api.test/closed")).await.denied();
        assert_eq!(origin.targets(), ["/open"]);
        assert_eq!(origin.last().authorization(), bearer(SECRET));
    }
}

#[tokio::test]
async fn the_environment_names_the_proxy_in_both_letter_cases() {
    let keyward = Home::new(&allow_all()).serve().await;
    let Sandbox { env, token, .. } = keyward.env(&[]).await;

    for name in ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"] {
        assert_eq!(env[name], format!("http://keyward:{}@{}", token.as_ref().unwrap(), keyward.server.proxy));
    }
    assert_eq!(env["NODE_USE_ENV_PROXY"], "1");
}

#[tokio::test]
async fn no_proxy_holds_neither_brackets_nor_ranges() {
    let keyward = Home::new("").serve().await;
    let env = keyward.env(&[]).await.env;

    assert_eq!([&env["NO_PROXY"], &env["no_proxy"]], ["localhost,127.0.0.1,::1"; 2]);
}

#[tokio::test]
async fn trust_variables_that_replace_the_roots_name_the_bundle() {
    let keyward = Home::new("").serve().await;
    let env = keyward.env(&[]).await.env;
    let (ca, bundle) = (keyward.home.read("certs/ca.pem"), keyward.home.read("certs/bundle.pem"));
    let content = |name: &str| std::fs::read_to_string(&env[name]).unwrap();

    for name in ["NODE_EXTRA_CA_CERTS", "DENO_CERT"] {
        assert!(content(name) == ca, "{name}");
    }
    let replacing = "SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO CARGO_HTTP_CAINFO \
                     AWS_CA_BUNDLE GRPC_DEFAULT_SSL_ROOTS_FILE_PATH";
    for name in replacing.split(' ') {
        assert!(content(name) == bundle, "{name}");
    }
    assert_eq!(ca.matches("BEGIN CERTIFICATE").count(), 1);
    assert!(bundle.contains(ca.trim()) && bundle.matches("BEGIN CERTIFICATE").count() > 1);
}

#[tokio::test]
async fn the_environment_holds_placeholders_and_a_connections_own_variables() {
    let policy = api("placeholder_prefix = 'sk-'\nenv = { API_TOKEN = '{placeholder}', API_REGION = 'eu' }");
    let keyward = Home::new(&policy).serve().await;

    let env = keyward.env(&[]).await.env;
    assert_eq!([&env["API_TOKEN"], &env["API_REGION"]], ["sk-keyward_api_placeholder", "eu"]);
    let dotenv = keyward.home.cli(&["env", "--format", "dotenv"]).await.ok();
    assert!(dotenv.lines().any(|line| line.replace(['"', '\''], "") == "API_REGION=eu"), "{dotenv}");
}

#[tokio::test]
async fn one_clients_failures_do_not_lock_out_another_at_the_same_address() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    let mut stale = keyward.agent.clone();
    stale.token = Some("no-such-token".into());

    for _ in 0..200 {
        stale.get_absolute("https://api.test/").await.refused(407, "proxy_auth_required");
    }
    origin.assert_never_dialled();
    keyward.agent.get("/").await.ok();
}

#[tokio::test]
async fn an_expired_lease_is_refused() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    let brief = keyward.env(&["--ttl", "3s"]).await;
    let mut connection = brief.connect(Version::HTTP_11).await;
    connection.send(get("/")).await.ok();

    pause(3200).await;
    connection.send(get("/")).await.refused(403, "proxy_auth_required");
    brief.get_absolute("https://api.test/").await.refused(407, "proxy_auth_required");
}

#[tokio::test]
async fn a_dead_first_address_does_not_stall_the_request() {
    let (dead, origin) = (Blackhole::start().await, Origin::start().await);
    let addresses = format!("upstream.resolve.'api.test:443' = ['{}', '{}']", dead.addr, origin.addr);
    let keyward = Home::new(&allow_all()).settings(&addresses).serve().await;

    promptly(keyward.agent.get("/")).await.ok();
}

#[tokio::test]
async fn a_request_that_arrives_with_the_connect_head_is_served() {
    let origin = Origin::speaking(Speaks::ClearText).await;
    let keyward = Keyward::start(origin.addr, ONE_PATH).await;

    let mut wire = keyward.agent.dial().await;
    wire.send(keyward.agent.connect_head("api.test:80") + "GET /open HTTP/1.1\r\nHost: api.test\r\n\r\n").await;
    assert_contains(&wire.head().await, " 200 ");
    assert_eq!(wire.reply().await.ok().text(), "ok");
}

#[tokio::test]
async fn a_large_client_hello_may_start_with_the_connect_head_and_come_in_pieces() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    let padding = "x".repeat(250);
    let config = client_config(&keyward.agent.ca, &[&[&*padding; 20][..], &["http/1.1"]].concat());
    let mut tls = ClientConnection::new(config, "api.test".try_into().unwrap()).unwrap();
    let mut hello = Vec::new();
    tls.write_tls(&mut hello).unwrap();

    let mut wire = keyward.agent.dial().await;
    wire.send([keyward.agent.connect_head("api.test:443").as_bytes(), &hello[..3]].concat()).await;
    for piece in hello[3..].chunks(1000) {
        pause(20).await;
        wire.send(piece).await;
    }
    assert_contains(&wire.head().await, " 200 ");

    tls.writer().write_all(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n").unwrap();
    let mut status_line = [0; 12];
    while tls.reader().read_exact(&mut status_line).is_err() {
        let mut outgoing = Vec::new();
        tls.write_tls(&mut outgoing).unwrap();
        wire.send(outgoing).await;
        tls.read_tls(&mut &wire.take(1).await[..]).unwrap();
        tls.process_new_packets().unwrap();
    }
    assert_eq!(&status_line, b"HTTP/1.1 200");
}

#[tokio::test]
async fn other_protocols_in_a_tunnel_go_nowhere() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;

    let mut wire = keyward.agent.tunnel("api.test:443").await;
    wire.send("SSH-2.0-OpenSSH_9.6\r\n").await;
    promptly(wire.rest()).await;
    origin.assert_never_dialled();
}

#[tokio::test]
async fn malformed_requests_are_refused_and_forward_nothing() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;

    for head in [
        "GET /a b HTTP/1.1\r\nHost: api.test",
        "GET /\x01 HTTP/1.1\r\nHost: api.test",
        "GET / HTTP/1.1\r\nHost: api.test\r\nNo colon",
        "GET / HTTP/1.1\r\nHost: api.test\r\nContent-Length: -1",
        "GET / HTTP/1.1\r\nHost: api.test\r\nContent-Length : 0",
    ] {
        let mut wire = keyward.agent.wire().await;
        wire.send(format!("{head}\r\n\r\n")).await;
        assert_eq!(wire.reply().await.status, 400, "{head}");
    }
    for noise in noise(4096).chunks(256) {
        keyward.agent.dial().await.send(noise).await;
    }
    origin.assert_never_dialled();
    keyward.agent.get("/").await.ok();
}
