//! An origin that echoes the credential does not hand it to the agent.

use std::io::Write;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use http::Response;

use crate::support::*;

const ENCODINGS: [&str; 4] = ["gzip", "deflate", "br", "zstd"];

fn compress(encoding: &str, data: &[u8]) -> Vec<u8> {
    let mut compressed = Vec::new();
    let mut encoder: Box<dyn Write> = match encoding {
        "gzip" => Box::new(GzEncoder::new(&mut compressed, Compression::default())),
        "deflate" => Box::new(ZlibEncoder::new(&mut compressed, Compression::default())),
        "br" => Box::new(brotli::CompressorWriter::new(&mut compressed, 4096, 5, 22)),
        _ => Box::new(zstd::Encoder::new(&mut compressed, 3).unwrap().auto_finish()),
    };
    encoder.write_all(data).unwrap();
    drop(encoder);
    compressed
}

/// Serves `text` at `/ENCODING` in that encoding.
async fn compressing(text: String) -> (Origin, Keyward) {
    let origin = Origin::answering(Speaks::Http1, move |seen| {
        let encoding = &seen.target[1..];
        Response::builder()
            .header("content-encoding", encoding)
            .body(full(compress(encoding, text.as_bytes())))
            .unwrap()
    })
    .await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    (origin, keyward)
}

async fn raw() -> (RawOrigin, Keyward) {
    let origin = RawOrigin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    (origin, keyward)
}

#[tokio::test]
async fn the_secret_is_masked_in_status_text_headers_body_and_trailers() {
    let (mut origin, keyward) = raw().await;
    let mut client = keyward.agent.wire().await;
    let masked = mask(SECRET);

    client.request("GET /echo", &["TE: trailers", "Connection: TE"]).await;
    let (mut server, _) = origin.request().await;
    let framing = "Transfer-Encoding: chunked\r\nTrailer: x-echo";
    server.send(format!("HTTP/1.1 302 Not {SECRET}\r\nLocation: /in?key={SECRET}&a=1\r\n{framing}\r\n\r\n")).await;
    server.chunk(format!("<{SECRET}>\n")).await;
    server.send(format!("0\r\nx-echo: {SECRET}\r\n\r\n")).await;

    let head = client.head().await;
    assert_contains(&head, &format!("302 Not {masked}\r\n"));
    assert_contains(&head, &format!("/in?key={masked}&a=1\r\n"));
    let rest = client.head().await;
    assert_contains(&rest, &format!("<{masked}>"));
    assert_contains(&rest.to_lowercase(), &format!("x-echo: {masked}"));
    let scrubbed = keyward.record("/echo").await["scrubbed"].clone();
    assert!(scrubbed == true || scrubbed.as_u64() > Some(0), "{scrubbed}");
}

#[tokio::test]
async fn escaped_echoes_are_masked() {
    let forms = [
        AWKWARD_SECRET,
        "awk%2Fward%2B9d41%3Dc7e2%26b805%22f",
        "awk%2fward%2b9d41%3dc7e2%26b805%22f",
        r#"awk/ward+9d41=c7e2&b805\"f"#,
        r#"awk\/ward+9d41=c7e2&b805\"f"#,
    ];
    let origin = Origin::answering(Speaks::Http2, move |_| Response::new(full(forms.join(" ")))).await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    keyward.set_secret("API_KEY", AWKWARD_SECRET).await;

    assert_eq!(keyward.agent.get("/").await.ok().text(), forms.map(mask).join(" "));
}

#[tokio::test]
async fn base64_echoes_are_masked_at_every_alignment() {
    let origin = Origin::answering(Speaks::Http1, |seen| {
        let aligned = ["", "a", "ab"].map(|prefix| base64(format!("{prefix}{SECRET} and more")));
        Response::new(full(format!("{}\n{}", seen.authorization(), aligned.join("\n"))))
    })
    .await;
    let policy = api("default = 'allow'\nauth = { basic = { username = 'me', password = '{secret}' } }");
    let keyward = Keyward::start(origin.addr, &policy).await;

    let text = keyward.agent.get("/").await.ok().text();
    assert_eq!(text.lines().filter(|line| line.contains(&mask(SECRET))).count(), 4, "{text}");
}

#[tokio::test]
async fn a_secret_split_at_any_offset_is_masked() {
    let (mut origin, keyward) = raw().await;

    for offset in 1..SECRET.len() {
        let pending = keyward.agent.begin(get("/").over(VERSIONS[offset % 2]));
        let (mut server, _) = origin.request().await;
        server.respond_chunked(&["Connection: close"]).await;
        let (front, back) = SECRET.split_at(offset);
        // Two chunks in one write: a loaded machine could stretch any pause past the hold-back.
        let chunk = |data: String| format!("{:x}\r\n{data}\r\n", data.len());
        server.send(chunk(format!("key: {front}")) + &chunk(format!("{back}.")) + "0\r\n\r\n").await;
        assert_eq!(pending.reply().await.ok().text(), format!("key: {}.", mask(SECRET)));
    }
}

#[tokio::test]
async fn a_secret_completed_after_a_long_pause_cuts_the_stream() {
    let (mut origin, keyward) = raw().await;
    let pending = keyward.agent.begin(get("/"));
    let (mut server, _) = origin.request().await;
    let (front, back) = SECRET.split_at(10);

    server.respond_chunked(&[]).await;
    server.chunk(front).await;
    let mut download = pending.head().await;
    download.expect(front).await;
    server.chunk(back).await;
    assert!(download.next().await.is_err());
}

#[tokio::test]
async fn a_small_compressed_body_with_the_secret_arrives_decoded_and_masked() {
    let (_origin, keyward) = compressing(format!("{} {SECRET}!", "bad key ".repeat(20))).await;

    for encoding in ENCODINGS {
        for version in VERSIONS {
            let call = get(&format!("/{encoding}")).header("accept-encoding", encoding);
            let reply = keyward.agent.send(call.over(version)).await.ok();
            assert_eq!(reply.header("content-encoding"), None, "{encoding}");
            assert_eq!(reply.text(), format!("{} {}!", "bad key ".repeat(20), mask(SECRET)));
        }
    }
}

#[tokio::test]
async fn a_clean_compressed_body_arrives_byte_for_byte() {
    for text in ["small".to_owned(), base64(noise(1 << 20))] {
        let (_origin, keyward) = compressing(text.clone()).await;

        for encoding in ENCODINGS {
            let reply = keyward.agent.send(get(&format!("/{encoding}")).header("accept-encoding", encoding)).await.ok();
            assert_eq!(reply.header("content-encoding"), Some(encoding));
            assert!(reply.body == compress(encoding, text.as_bytes()), "{encoding}");
        }
    }
}

#[tokio::test]
async fn a_compressed_stream_is_cut_before_a_later_member_delivers_the_secret() {
    let (mut origin, keyward) = raw().await;

    for encoding in ["gzip", "zstd"] {
        let pending = keyward.agent.begin(get("/").header("accept-encoding", encoding));
        let (mut server, _) = origin.request().await;
        server.respond_chunked(&[&format!("Content-Encoding: {encoding}")]).await;
        let clean = compress(encoding, b"all is well\n");
        server.chunk(&clean).await;
        let mut download = pending.head().await;
        download.expect(clean).await;

        server.chunk(compress(encoding, format!("{SECRET}\n").as_bytes())).await;
        assert!(download.next().await.is_err(), "{encoding}");
    }
}

#[tokio::test]
async fn only_encodings_that_can_be_scanned_are_offered() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;

    keyward.agent.send(get("/").header("accept-encoding", "compress, gzip, dcb, br, *")).await.ok();
    assert_eq!(origin.last().header("accept-encoding").unwrap().replace(' ', ""), "gzip,br");
}

#[tokio::test]
async fn a_short_secret_is_masked_only_with_the_header_that_carried_it() {
    let answer = |seen: &Seen| Response::new(full(format!("a cat said {}", seen.authorization())));
    let origin = Origin::answering(Speaks::Http1, answer).await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    keyward.set_secret("API_KEY", "cat").await;

    assert_eq!(keyward.agent.get("/").await.ok().text(), format!("a cat said {}", mask("Bearer cat")));
}

#[tokio::test]
async fn a_rotated_secret_is_still_masked_in_a_response_under_way() {
    let (mut origin, keyward) = raw().await;
    let pending = keyward.agent.begin(get("/"));
    let (mut server, _) = origin.request().await;

    keyward.set_secret("API_KEY", OTHER_SECRET).await;
    server.respond(SECRET).await;
    assert_eq!(pending.reply().await.ok().text(), mask(SECRET));
}
