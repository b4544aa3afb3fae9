//! WebSocket handshakes are judged like any request, and messages are scrubbed like any body.

use futures_util::{SinkExt, StreamExt};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::Role;

use crate::support::*;

/// The key and its answer are the example in RFC 6455.
const HANDSHAKE: [&str; 5] = [
    "Connection: Upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==",
    "Sec-WebSocket-Extensions: permessage-deflate",
];
const ACCEPTED: &[u8] = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
    Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n\r\n";
const RULES: &str = "rules = [{ methods = 'WEBSOCKET', paths = '/live', action = 'allow' }]";

/// Both ends of an upgraded connection, client first. The origin sends `early` in one write with its 101.
async fn upgrade(early: &[u8]) -> (Keyward, Wire, Wire) {
    // The origin would rather speak HTTP/2, so the proxy has to ask for HTTP/1.1.
    let mut origin = RawOrigin::speaking(Speaks::Http2).await;
    let keyward = Keyward::start(origin.addr, &api(RULES)).await;
    let mut client = keyward.agent.wire().await;
    client.request("GET /live", &HANDSHAKE).await;
    let (mut server, head) = origin.request().await;
    assert_contains(&head, &bearer(SECRET));
    server.send([ACCEPTED, early].concat()).await;
    assert_contains(&client.head().await, "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
    (keyward, client, server)
}

/// An unmasked frame of under 126 bytes. `first` holds the final bit and the opcode.
fn frame(first: u8, payload: &str) -> Vec<u8> {
    [&[first, payload.len().try_into().unwrap()], payload.as_bytes()].concat()
}

async fn receive(client: Wire) -> Message {
    let mut socket = WebSocketStream::from_raw_socket(client.into_io(), Role::Client, None).await;
    within("a message", socket.next()).await.unwrap().unwrap()
}

#[tokio::test]
async fn messages_pass_both_ways_and_the_secret_is_masked() {
    let (_keyward, client, server) = upgrade(&[]).await;
    let mut client = WebSocketStream::from_raw_socket(client.into_io(), Role::Client, None).await;
    let mut server = WebSocketStream::from_raw_socket(server.into_io(), Role::Server, None).await;

    for message in [Message::text("hello"), Message::binary(noise(300)), Message::binary(noise(200_000))] {
        let (sent, received) = tokio::join!(client.send(message.clone()), within("a message", server.next()));
        assert!(sent.is_ok() && received.unwrap().unwrap() == message);
        let (sent, received) = tokio::join!(server.send(message.clone()), within("a message", client.next()));
        assert!(sent.is_ok() && received.unwrap().unwrap() == message);
    }
    server.send(Message::text(format!("bad key {SECRET}"))).await.unwrap();
    let masked = within("a message", client.next()).await.unwrap().unwrap();
    assert_eq!(masked, Message::text(format!("bad key {}", mask(SECRET))));

    client.close(None).await.unwrap();
    assert!(within("the close", server.next()).await.unwrap().unwrap().is_close());
}

#[tokio::test]
async fn a_message_that_arrives_with_the_101_is_not_lost() {
    let (_keyward, client, _server) = upgrade(&frame(0x81, "welcome")).await;

    assert_eq!(receive(client).await, Message::text("welcome"));
}

#[tokio::test]
async fn a_secret_split_across_fragments_is_masked() {
    let (_keyward, client, mut server) = upgrade(&[]).await;
    let (front, back) = SECRET.split_at(11);

    server.send([frame(0x01, front), frame(0x80, back)].concat()).await;
    assert_eq!(receive(client).await, Message::text(mask(SECRET)));
}

#[tokio::test]
async fn compression_that_would_hide_the_secret_is_not_negotiated() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &api(RULES)).await;
    let mut client = keyward.agent.wire().await;

    client.request("GET /live", &HANDSHAKE).await;
    client.reply().await;
    assert_eq!(origin.last().header("sec-websocket-extensions"), None);
}

#[tokio::test]
async fn allowing_get_does_not_allow_a_websocket() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &api("rules = [{ methods = 'GET', action = 'allow' }]")).await;
    let mut client = keyward.agent.wire().await;

    client.request("GET /live", &HANDSHAKE).await;
    client.reply().await.denied();
    origin.assert_never_dialled();
}

#[tokio::test]
async fn requests_after_a_declined_upgrade_are_still_judged() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &api(RULES)).await;
    let mut client = keyward.agent.wire().await;

    client.request("GET /live", &HANDSHAKE).await;
    client.reply().await.ok();
    client.request("GET /admin", &[]).await;
    client.reply().await.denied();
    assert_eq!(origin.targets(), ["/live"]);
}

#[tokio::test]
async fn a_101_that_nobody_asked_for_opens_no_relay() {
    let mut origin = RawOrigin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;

    let pending = keyward.agent.begin(get("/"));
    let (mut server, _) = origin.request().await;
    server.send(ACCEPTED).await;
    pending.reply().await.refused(502, "upstream_failed");
}

#[tokio::test]
async fn revoking_the_lease_closes_its_websocket() {
    let (keyward, mut client, mut server) = upgrade(&[]).await;

    keyward.revoke(&keyward.agent).await;
    promptly(client.rest()).await;
    promptly(server.rest()).await;
}

#[tokio::test]
async fn the_address_guard_covers_websockets() {
    let origin = Origin::speaking(Speaks::ClearText).await;
    let keyward = Home::new("[egress]\ndefault = 'allow'").serve().await;
    let mut client = keyward.agent.tunnel(&origin.addr.to_string()).await;

    client.send(format!("GET /live HTTP/1.1\r\nHost: {}\r\n{}\r\n\r\n", origin.addr, HANDSHAKE.join("\r\n"))).await;
    client.reply().await.refused(403, "address_blocked");
    origin.assert_never_dialled();
}
