//! Where the proxy listens and what it dials.

use tokio::net::{TcpSocket, TcpStream};

use crate::support::*;

const OPEN: &str = "[egress]\ndefault = 'allow'";

fn tunnel_rule(host: &str) -> String {
    format!("[[egress.rules]]\nhosts = ['{host}']\naction = 'allow'\ntunnel = true")
}

#[tokio::test]
async fn the_address_guard_blocks_a_literal_even_with_a_pooled_connection_to_it() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, OPEN).await;
    keyward.agent.get("/by-name").await.ok();

    for host in ["127.0.0.1", "[::ffff:127.0.0.1]"] {
        let url = format!("https://{host}:{}/", origin.addr.port());
        assert_contains(&keyward.agent.get_absolute(&url).await.refused(403, "address_blocked"), "allow_private");
    }
    keyward.agent.get(&format!("https://{}/", origin.addr)).await.refused(403, "address_blocked");
    assert_eq!((origin.connections(), origin.seen().len()), (1, 1));
}

#[tokio::test]
async fn the_address_guard_covers_tunnels() {
    let origin = Origin::start().await;
    let keyward = Home::new(&tunnel_rule(&origin.addr.to_string())).serve().await;

    let tunnel = keyward.agent.tunnel(&origin.addr.to_string()).await;
    assert!(tunnel.handshake("127.0.0.1", &PKI.ca, &[]).await.is_err());
    origin.assert_never_dialled();
}

#[tokio::test]
async fn allow_private_opens_only_the_address_that_it_names() {
    let (open, closed) = (Origin::start().await, Origin::start().await);
    let keyward = Home::new(OPEN).settings(&format!("upstream.allow_private = ['{}']", open.addr)).serve().await;

    keyward.agent.get(&format!("https://{}/", open.addr)).await.ok();
    keyward.agent.get(&format!("https://{}/", closed.addr)).await.refused(403, "address_blocked");
}

#[tokio::test]
async fn a_connections_exception_does_not_pass_to_others_through_the_pool() {
    let origin = Origin::start().await;
    let (addr, url) = (origin.addr, format!("https://{}/", origin.addr));
    let connection = allow_all().replace("api.test", &addr.to_string());
    let keyward = Home::new(&format!("{connection}allow_private = ['{addr}']")).serve().await;
    keyward.agent.get(&url).await.ok();

    keyward.set_policy(&connection).await;
    keyward.agent.get(&url).await.refused(403, "address_blocked");
}

#[tokio::test]
async fn the_proxys_own_listeners_are_never_reachable_through_it() {
    let keyward = Home::new(OPEN).settings("upstream.allow_private = ['127.0.0.1/32']").serve().await;

    for addr in [keyward.server.admin, keyward.server.proxy] {
        keyward.agent.get(&format!("http://{addr}/healthz")).await.refused(403, "address_blocked");
    }
}

#[tokio::test]
async fn an_origin_that_refuses_connections_is_a_bad_gateway() {
    // Bound but not listening, so that no other test can take the port.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let keyward = Keyward::start(socket.local_addr().unwrap(), &allow_all()).await;

    assert_contains(&keyward.agent.get("/").await.refused(502, "upstream_failed"), "connect");
}

#[tokio::test]
async fn a_tunnel_rule_relays_tls_unopened_until_the_lease_ends() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &tunnel_rule("pinned.test")).await;

    let tunnel = keyward.agent.tunnel("pinned.test:443").await;
    let mut wire = keyward.agent.watched(tunnel.handshake("pinned.test", &PKI.ca, &[]).await.unwrap());
    wire.send("GET / HTTP/1.1\r\nHost: pinned.test\r\n\r\n").await;
    wire.reply().await.ok();

    keyward.revoke(&keyward.agent).await;
    promptly(wire.rest()).await;
}

#[tokio::test]
async fn a_tunnel_rule_relays_other_protocols_and_half_closes() {
    let mut origin = RawOrigin::speaking(Speaks::ClearText).await;
    let keyward = Keyward::start(origin.addr, &tunnel_rule("pinned.test")).await;

    let mut client = keyward.agent.dial().await;
    client.send(keyward.agent.connect_head("pinned.test:443") + "SSH-2.0-client\r\n").await;
    client.head().await;
    client.close_write().await;
    let mut server = origin.accept().await;
    assert_eq!(server.rest().await, "SSH-2.0-client\r\n");
    server.send("goodbye").await;
    drop(server);
    assert_eq!(client.rest().await, "goodbye");
}

#[tokio::test]
async fn a_tunnel_rule_never_applies_to_a_connections_host() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &api(&tunnel_rule("*.test"))).await;

    keyward.agent.get("/").await.denied();
    origin.assert_never_dialled();
}

async fn with_listener(origin: &Origin, keys: &str) -> (Keyward, Sandbox) {
    let listener = format!("[[proxy.listeners]]\nlisten = '127.0.0.1:0'\nagent = 'browser'\n{keys}");
    let home = Home::new(&api("default = 'allow'\n[agents.browser]")).reaching(origin.addr);
    let keyward = home.settings(&listener).serve().await;
    let mut browser = keyward.agent.clone();
    (browser.proxy, browser.token) = (keyward.server.listeners[0], None);
    (keyward, browser)
}

#[tokio::test]
async fn an_extra_listener_stands_for_its_agent_without_a_token() {
    let origin = Origin::start().await;
    let (keyward, browser) = with_listener(&origin, "from = ['127.0.0.1/32']\nonly = ['api']").await;

    browser.get("/page").await.ok();
    assert_eq!(origin.last().authorization(), bearer(SECRET));
    assert_eq!(keyward.record("/page").await["agent"], "browser");
}

#[tokio::test]
async fn an_extra_listener_carries_no_subject_by_default() {
    let origin = Origin::start().await;
    let (_keyward, browser) = with_listener(&origin, "from = ['127.0.0.1/32']").await;

    assert_eq!(browser.get("/").await.status, 403);
    origin.assert_never_dialled();
}

#[tokio::test]
async fn an_extra_listener_turns_away_other_addresses() {
    let origin = Origin::start().await;
    let (_keyward, browser) = with_listener(&origin, "from = ['127.0.0.2/32']\nonly = ['api']").await;

    let mut wire = browser.dial().await;
    wire.try_send("GET https://api.test/ HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n").await.ok();
    assert_lacks(&wire.rest().await, "HTTP/1.1 200");
    origin.assert_never_dialled();
}

async fn with_tls(origin: &Origin, section: &str) -> Keyward {
    let home = Home::new(&allow_all()).reaching(origin.addr);
    home.write("cert.pem", &PKI.cert);
    home.write("key.pem", &PKI.key);
    home.settings(&format!("{section}.tls = {{ cert = 'cert.pem', key = 'key.pem' }}")).serve().await
}

#[tokio::test]
async fn the_proxy_can_listen_behind_tls() {
    let origin = Origin::start().await;
    let keyward = with_tls(&origin, "proxy").await;
    let sandbox = keyward.env(&[]).await;
    assert!(sandbox.env["HTTPS_PROXY"].starts_with("https://"));

    let ca = keyward.home.path("origins.pem").display().to_string();
    assert_eq!(sandbox.run("curl", &["-sS", "--proxy-cacert", &ca, "https://api.test/"]).await.ok(), "ok");
    assert_eq!(origin.last().authorization(), bearer(SECRET));
}

#[tokio::test]
async fn the_admin_api_can_listen_behind_tls_and_the_command_line_follows() {
    let origin = Origin::start().await;
    let keyward = with_tls(&origin, "admin").await;

    keyward.admin_as(None, "GET /healthz", Value::Null).await.ok();
    keyward.env(&[]).await.get("/").await.ok();
}

#[tokio::test]
async fn a_parent_proxy_carries_the_request_without_seeing_the_credential() {
    let (mut parent, origin) = (RawOrigin::speaking(Speaks::ClearText).await, Origin::start().await);
    let home = Home::new(&allow_all()).reaching(origin.addr);
    let keyward = home.settings(&format!("upstream.proxy = 'http://{}'", parent.addr)).serve().await;

    let pending = keyward.agent.begin(get("/"));
    let (mut inbound, head) = parent.request().await;
    assert!(head.starts_with(&format!("CONNECT {} ", origin.addr)), "{head}");
    assert_lacks(&head, "authorization");
    inbound.send("HTTP/1.1 200 OK\r\n\r\n").await;
    let mut inbound = keyward.agent.watched(inbound.into_io()).into_io();
    let mut outbound = TcpStream::connect(origin.addr).await.unwrap();
    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut inbound, &mut outbound).await });

    pending.reply().await.ok();
    assert_eq!(origin.last().authorization(), bearer(SECRET));
}

#[tokio::test]
async fn a_parent_proxys_refusal_is_a_bad_gateway_and_no_proxy_goes_around_it() {
    let (mut parent, origin) = (RawOrigin::speaking(Speaks::ClearText).await, Origin::start().await);
    let settings = format!("upstream = {{ proxy = 'http://{}', no_proxy = ['other.test'] }}", parent.addr);
    let keyward = Home::new(OPEN).reaching(origin.addr).settings(&settings).serve().await;

    let pending = keyward.agent.begin(get("/"));
    let (mut inbound, _) = parent.request().await;
    inbound.send("HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n").await;
    pending.reply().await.refused(502, "upstream_failed");
    origin.assert_never_dialled();

    keyward.agent.get("https://other.test/").await.ok();
    assert_eq!(parent.connections(), 1);
}
