//! What passes through arrives as it was sent.

use std::io::Write;

use http::Response;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;

use crate::support::*;

async fn raw() -> (RawOrigin, Keyward) {
    let origin = RawOrigin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    (origin, keyward)
}

/// Sends each request's body back as it arrives, with its trailer or its abort.
async fn mirror(speaks: Speaks) -> Origin {
    Origin::streaming(speaks, |request| async {
        let body = request.into_body().map_err(std::io::Error::other).boxed_unsync();
        Response::builder().header("trailer", "x-checksum").body(body).unwrap()
    })
    .await
}

#[tokio::test]
async fn a_declared_length_is_kept_also_after_an_approval() {
    let origin = Origin::start().await;
    let policy = api("default = 'allow'\nrules = [{ paths = '/ask', action = 'ask' }]");
    let keyward = Keyward::start(origin.addr, &policy).await;

    for version in VERSIONS {
        // The larger body is parked on disk.
        for (path, length) in [("/allow", 0), ("/allow", 3 << 20), ("/ask", 10), ("/ask", 3 << 20)] {
            let pending = keyward.agent.begin(post(path, noise(length)).over(version));
            if path == "/ask" {
                keyward.approve().await;
            }
            assert_eq!(pending.reply().await.ok().header("content-length"), Some("2"));
            let seen = origin.last();
            assert_eq!(seen.header("content-length"), Some(&*length.to_string()));
            assert_eq!(seen.header("transfer-encoding"), None);
            assert!(seen.body == noise(length));
        }
    }
}

#[tokio::test]
async fn a_chunked_upload_stays_chunked() {
    let (mut origin, keyward) = raw().await;
    let mut client = keyward.agent.wire().await;

    client.request("POST /", &["Transfer-Encoding: chunked"]).await;
    client.send("5\r\nhello\r\n0\r\n\r\n").await;
    let (mut server, head) = origin.request().await;
    assert_lacks(&head, "content-length");
    assert_eq!(server.chunked_body().await, b"hello");
}

#[tokio::test]
async fn every_content_type_streams() {
    let (mut origin, keyward) = raw().await;

    for content_type in ["text/event-stream", "application/json", "application/octet-stream"] {
        for version in VERSIONS {
            let pending = keyward.agent.begin(get("/").over(version));
            let (mut server, _) = origin.request().await;
            server.respond_chunked(&[&format!("Content-Type: {content_type}"), "Connection: close"]).await;
            let mut download = pending.head().await;
            for piece in ["a whole line\n", "no end of line"] {
                server.chunk(piece).await;
                promptly(download.expect(piece)).await;
            }
            server.chunk("").await;
            download.finish().await.unwrap().ok();
        }
    }
}

#[tokio::test]
async fn a_compressed_response_streams() {
    let (mut origin, keyward) = raw().await;
    let pending = keyward.agent.begin(get("/").header("accept-encoding", "gzip"));
    let (mut server, _) = origin.request().await;
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    let mut compress = |event: &str| {
        encoder.write_all(event.as_bytes()).and_then(|()| encoder.flush()).unwrap();
        std::mem::take(encoder.get_mut())
    };

    server.respond_chunked(&["Content-Encoding: gzip"]).await;
    let first = compress("data: one\n\n");
    server.chunk(&first).await;
    let mut download = promptly(pending.head()).await;
    promptly(download.expect(first)).await;

    let second = compress("data: two\n\n");
    server.chunk(&second).await;
    promptly(download.expect(second)).await;
}

#[tokio::test]
async fn an_origin_may_think_for_longer_than_the_head_timeout() {
    let origin = Origin::streaming(Speaks::Http1, |_| async {
        pause(35_000).await;
        Response::new(full("at last"))
    })
    .await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;

    let waiting = VERSIONS.map(|version| keyward.agent.begin(post("/", "think").over(version)));
    pause(35_000).await;
    for pending in waiting {
        assert_eq!(pending.reply().await.ok().text(), "at last");
    }
}

#[tokio::test]
async fn an_aborted_response_reaches_the_client_as_an_abort() {
    for (version, speaks) in Speaks::PAIRS {
        let (feeds, mut opened) = mpsc::unbounded_channel();
        let origin = Origin::answering(speaks, move |_| {
            let (feed, body) = pipe();
            feeds.send(feed).ok();
            Response::new(body)
        })
        .await;
        let keyward = Keyward::start(origin.addr, &allow_all()).await;

        let pending = keyward.agent.begin(get("/").over(version));
        let feed = within("the request", opened.recv()).await.unwrap();
        feed.data("partial\n").await;
        let mut download = pending.head().await;
        download.expect("partial\n").await;
        feed.abort().await;
        assert!(download.finish().await.is_err(), "{version:?} from {speaks:?}");
    }
}

#[tokio::test]
async fn an_aborted_upload_reaches_the_origin_as_an_abort() {
    for (version, speaks) in Speaks::PAIRS {
        let (bodies, mut arrived) = mpsc::unbounded_channel();
        let origin = Origin::streaming(speaks, move |request| {
            bodies.send(request.into_body()).ok();
            std::future::pending()
        })
        .await;
        let keyward = Keyward::start(origin.addr, &allow_all()).await;

        let (feed, body) = pipe();
        let _pending = keyward.agent.begin(request("POST", "/").body(body).over(version));
        feed.data("partial").await;
        let mut upload = within("the request", arrived.recv()).await.unwrap();
        within("the first bytes", upload.frame()).await.unwrap().unwrap();
        feed.abort().await;
        assert!(promptly(upload.collect()).await.is_err(), "{version:?} to {speaks:?}");
    }
}

#[tokio::test]
async fn a_client_that_leaves_releases_the_origin() {
    let (mut origin, keyward) = raw().await;

    for version in VERSIONS {
        let pending = keyward.agent.begin(get("/").over(version));
        let (mut server, _) = origin.request().await;
        server.respond_chunked(&[]).await;
        server.chunk("first\n").await;
        drop(pending.head().await);
        promptly(server.rest()).await;
    }
}

#[tokio::test]
async fn a_slow_reader_gets_the_last_bytes_while_the_connection_stays_open() {
    const LENGTH: usize = 8 << 20;
    let origin = Origin::answering(Speaks::Http1, |_| Response::new(full(noise(LENGTH)))).await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    let mut client = keyward.agent.wire().await;

    client.request("GET /", &[]).await;
    client.head().await;
    pause(500).await;
    let (mut socket, mut received) = (client.into_io(), vec![0; LENGTH]);
    for piece in received.chunks_mut(64 << 10) {
        promptly(socket.read_exact(piece)).await.unwrap();
        pause(10).await;
    }
    assert!(received == noise(LENGTH));
}

#[tokio::test]
async fn full_duplex_and_trailers_work_for_every_pair_of_versions() {
    for (version, speaks) in Speaks::PAIRS {
        let origin = mirror(speaks).await;
        let keyward = Keyward::start(origin.addr, &allow_all()).await;

        let (feed, body) = pipe();
        let call = request("POST", "/").header("te", "trailers").header("trailer", "x-checksum");
        let pending = keyward.agent.begin(call.body(body).over(version));
        feed.data("ping\n").await;
        let mut download = pending.head().await;
        download.expect("ping\n").await;
        feed.data("pong\n").await;
        download.expect("pong\n").await;
        feed.trailer("x-checksum", "42").await;
        let trailers = download.finish().await.unwrap().ok().trailers;
        assert!(trailers.get("x-checksum").is_some_and(|value| value == "42"), "{version:?} and {speaks:?}");
    }
}

#[tokio::test]
async fn split_cookies_are_joined_for_an_http1_origin() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &api("default = 'allow'\ncookies = true")).await;

    keyward.agent.send(get("/").header("cookie", "a=1").header("cookie", "b=2").over(Version::HTTP_2)).await.ok();
    assert_eq!(origin.last().header("cookie"), Some("a=1; b=2"));
}

#[tokio::test]
async fn expect_is_handled_on_each_hop_and_an_interim_response_is_not_final() {
    let (mut origin, keyward) = raw().await;
    let mut client = keyward.agent.wire().await;

    client.request("POST /", &["Expect: 100-continue", "Content-Length: 5"]).await;
    assert_eq!(client.reply().await.status, 100);
    client.send("hello").await;
    let (mut server, head) = origin.request().await;
    assert_lacks(&head, "expect:");
    assert_eq!(server.take(5).await, b"hello");
    server.send("HTTP/1.1 100 Continue\r\n\r\n").await;
    server.respond("done").await;
    assert_eq!(client.reply().await.ok().text(), "done");
}

#[tokio::test]
async fn a_refusal_comes_before_the_body_is_invited() {
    let keyward = Home::new(&api("")).serve().await;
    let mut client = keyward.agent.wire().await;

    client.request("POST /", &["Expect: 100-continue", "Content-Length: 1000000"]).await;
    client.reply().await.denied();
}

#[tokio::test]
async fn an_early_answer_reaches_a_client_that_is_still_uploading() {
    let (mut origin, keyward) = raw().await;

    for version in VERSIONS {
        let (feed, body) = pipe();
        let call = request("POST", "/").header("content-length", "100000000").body(body);
        let pending = keyward.agent.begin(call.over(version));
        feed.data(noise(1000)).await;
        let (mut server, _) = origin.request().await;
        server.send("HTTP/1.1 413 Content Too Large\r\nConnection: close\r\nContent-Length: 7\r\n\r\ntoo big").await;
        server.close_write().await;
        let reply = pending.reply().await;
        assert_eq!((reply.status, &*reply.text()), (413, "too big"));
    }
}

/// Its origin answers at once, and hands the unread body to the test.
async fn hasty(speaks: Speaks) -> (Origin, Keyward, mpsc::UnboundedReceiver<Incoming>) {
    let (unread, bodies) = mpsc::unbounded_channel();
    let origin = Origin::streaming(speaks, move |request| {
        unread.send(request.into_body()).unwrap();
        async { Response::new(full("taken")) }
    })
    .await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    (origin, keyward, bodies)
}

#[tokio::test]
async fn an_origin_that_answers_first_and_reads_afterwards_gets_the_whole_upload() {
    for speaks in [Speaks::Http1, Speaks::Http2] {
        let (_origin, keyward, mut bodies) = hasty(speaks).await;
        let mut client = keyward.agent.connect(Version::HTTP_2).await;

        assert_eq!(client.send(post("/", noise(30_000_000))).await.ok().text(), "taken");
        let (mut body, mut received) = (bodies.recv().await.unwrap(), Vec::new());
        while received.len() < 30_000_000 {
            received.extend(within("the upload", body.frame()).await.unwrap().unwrap().into_data().unwrap());
        }
        assert!(received == noise(30_000_000));
    }
}

#[tokio::test]
async fn an_origin_that_answers_and_never_reads_is_let_go_of_and_the_request_is_recorded() {
    for speaks in [Speaks::Http1, Speaks::Http2] {
        let (_origin, keyward, mut bodies) = hasty(speaks).await;
        let mut client = keyward.agent.connect(Version::HTTP_2).await;

        client.send(post("/deaf", noise(30_000_000))).await.ok();
        let unread = bodies.recv().await.unwrap();
        assert_eq!(keyward.record("/deaf").await["status"], 200);
        assert!(within("the upload to break off", unread.collect()).await.is_err());
    }
}

#[tokio::test]
async fn uploads_that_outlast_their_answers_leave_room_for_other_requests() {
    let (origin, keyward, mut bodies) = hasty(Speaks::Http2).await;
    let (mut client, mut feeds) = (keyward.agent.connect(Version::HTTP_2).await, Vec::new());

    for _ in 0..150 {
        let (feed, body) = pipe();
        client.send(request("POST", "/").body(body)).await.ok();
        tokio::spawn(bodies.recv().await.unwrap().collect());
        feeds.push(feed);
        for feed in &feeds {
            feed.data("more").await;
        }
    }
    // The first 32 share one with wide windows, and the next 100 fill another.
    assert_eq!(origin.connections(), 3);
}

#[tokio::test]
async fn curl_gets_the_refusal_of_an_http2_upload() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &api("default = 'deny'")).await;
    let file = keyward.home.workdir().join("upload");

    for length in [10, 100_000, 30_000_000] {
        std::fs::write(&file, noise(length)).unwrap();
        for how in [["-T", file.to_str().unwrap()], ["--data-binary", &format!("@{}", file.display())]] {
            for _ in 0..3 {
                let args = [&["-sS", "--http2", "https://api.test/"][..], &how].concat();
                assert_contains(&keyward.agent.run("curl", &args).await.ok(), "refused by policy");
            }
        }
    }
}

#[tokio::test]
async fn curl_gets_the_body_of_an_origins_early_error_to_an_http2_upload() {
    let mut origin = RawOrigin::start().await;
    let policy = allow_all() + "\n[[egress.rules]]\nhosts = 'other.test'\naction = 'allow'";
    let keyward = Keyward::start(origin.addr, &policy).await;
    let file = keyward.home.workdir().join("upload");
    std::fs::write(&file, noise(30_000_000)).unwrap();

    for url in ["https://api.test/scrubbed", "https://other.test/bare"] {
        let answer = async {
            let (mut server, _) = origin.request().await;
            server.send("HTTP/1.1 413 Content Too Large\r\nContent-Length: 7\r\n\r\ntoo").await;
            pause(20).await;
            server.send(" big").await;
            server
        };
        let args = ["-sS", "--http2", "-T", file.to_str().unwrap(), url];
        let (printed, _open) = tokio::join!(keyward.agent.run("curl", &args), answer);
        assert_eq!(printed.ok(), "too big");
    }
    for record in keyward.records(2).await {
        assert_eq!((&record["status"], &record["error"]), (&json!(413), &Value::Null));
    }
}

#[tokio::test]
async fn an_http2_origins_length_reaches_the_client_with_or_without_a_body() {
    let answer = |seen: &Seen| {
        let body = if seen.method == "HEAD" { "" } else { "hello" };
        Response::builder().header("content-length", "5").body(full(body)).unwrap()
    };
    let origin = Origin::answering(Speaks::Http2, answer).await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;

    for version in VERSIONS {
        let mut connection = keyward.agent.connect(version).await;
        for (method, body) in [("HEAD", ""), ("GET", "hello"), ("HEAD", "")] {
            let reply = promptly(connection.send(request(method, "/"))).await;
            assert_eq!((reply.status, reply.header("content-length"), &*reply.text()), (200, Some("5"), body));
        }
    }
}

#[tokio::test]
async fn responses_without_a_body_arrive_as_sent() {
    let (mut origin, keyward) = raw().await;

    for version in VERSIONS {
        let mut connection = keyward.agent.connect(version).await;
        for (method, status, length) in [("HEAD", 200, Some("1234")), ("GET", 204, None), ("GET", 304, None)] {
            let answer = async {
                let header = length.map(|length| format!("Content-Length: {length}\r\n")).unwrap_or_default();
                let (mut server, _) = origin.request().await;
                server.send(format!("HTTP/1.1 {status} Fine\r\nConnection: close\r\n{header}\r\n")).await;
                server
            };
            let (reply, _still_open) = tokio::join!(promptly(connection.send(request(method, "/"))), answer);
            assert_eq!((reply.status, reply.header("content-length")), (status, length));
            assert_eq!((reply.header("transfer-encoding"), reply.body.len()), (None, 0));
        }
    }
}

#[tokio::test]
async fn only_hop_by_hop_headers_and_the_credential_differ() {
    let (mut origin, keyward) = raw().await;
    let mut client = keyward.agent.wire().await;
    let kept = ["X-ZEBRA: 1", "x-Unheard-of: a,  b", "X-Twice: 1", "X-Twice: 2", "Accept-Encoding: gzip"];
    let hop_by_hop = ["Connection: X-Hop", "X-Hop: 1", "Keep-Alive: timeout=5"];
    let fields = |head: &str, added: &str| -> Vec<String> {
        let lines = head.trim_end().lines().skip(1);
        lines.filter(|line| !line.to_lowercase().starts_with(added)).map(String::from).collect()
    };

    client.request("GET /", &[&hop_by_hop[..], &kept, &["Proxy-Connection: keep-alive"]].concat()).await;
    let (mut server, head) = origin.request().await;
    assert_eq!(fields(&head, "authorization:"), [&["Host: api.test"], &kept[..]].concat());

    let kept = ["X-ZEBRA: 1", "Set-Cookie: a=1", "Set-Cookie: b=2", "x-Unheard-of: yes", "Content-Length: 0"];
    let sent = [&hop_by_hop[..], &["Alt-Svc: h3=\":443\""], &kept].concat().join("\r\n");
    server.send(format!("HTTP/1.1 200 Very Well\r\n{sent}\r\n\r\n")).await;
    let head = client.head().await;
    assert!(head.starts_with("HTTP/1.1 200 Very Well\r\n"), "{head}");
    assert_eq!(fields(&head, "date:"), kept);
}

/// Leaves a connection in the pool, and closes it once the next request has been sent on it.
async fn close_on_reuse(origin: &mut RawOrigin, client: &mut Wire, line: &str, headers: &[&str]) {
    client.request("GET /warm", &[]).await;
    let (mut server, _) = origin.request().await;
    server.respond("ok").await;
    client.reply().await.ok();
    pause(100).await;
    client.request(line, headers).await;
    assert_contains(&server.head().await, line);
}

#[tokio::test]
async fn a_get_recovers_when_a_pooled_connection_closes_under_it() {
    let (mut origin, keyward) = raw().await;
    let mut client = keyward.agent.wire().await;

    close_on_reuse(&mut origin, &mut client, "GET /again", &[]).await;
    let (mut server, head) = origin.request().await;
    assert_contains(&head, &bearer(SECRET));
    server.respond("recovered").await;
    assert_eq!(client.reply().await.ok().text(), "recovered");
}

#[tokio::test]
async fn a_post_is_not_sent_twice_when_a_pooled_connection_closes_under_it() {
    let (mut origin, keyward) = raw().await;
    let mut client = keyward.agent.wire().await;

    close_on_reuse(&mut origin, &mut client, "POST /charge", &["Content-Length: 0"]).await;
    client.reply().await.refused(502, "upstream_failed");
    assert_eq!(origin.connections(), 1);
}

#[tokio::test]
async fn clients_share_upstream_connections() {
    for speaks in [Speaks::Http1, Speaks::Http2] {
        let origin = Origin::speaking(speaks).await;
        let keyward = Keyward::start(origin.addr, &allow_all()).await;

        for version in VERSIONS.repeat(6) {
            keyward.agent.send(get("/").over(version)).await.ok();
            assert_eq!(origin.last().version == Version::HTTP_2, speaks == Speaks::Http2);
        }
        assert!(origin.connections() <= 4, "{} connections for 12 requests", origin.connections());
    }
}

#[tokio::test]
async fn request_targets_arrive_byte_for_byte() {
    let targets = ["/a%20b", "/a%2Fb%2fc", "/a+b?q=c+d%20e&q=%2f&&flag", "//a//b/", "/%7Euser/~user;v=1", "/a?"];
    for (version, speaks) in Speaks::PAIRS {
        let origin = Origin::speaking(speaks).await;
        let keyward = Keyward::start(origin.addr, &allow_all()).await;

        for target in targets {
            keyward.agent.send(get(target).over(version)).await.ok();
        }
        assert_eq!(origin.targets(), targets);
    }
}

#[tokio::test]
async fn redirects_are_left_to_the_client() {
    let redirect = |_: &Seen| Response::builder().status(302).header("location", "/next").body(full("")).unwrap();
    let origin = Origin::answering(Speaks::Http1, redirect).await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;

    let reply = keyward.agent.get("/first").await;
    assert_eq!((reply.status, reply.header("location")), (302, Some("/next")));
    assert_eq!(origin.targets(), ["/first"]);
}

#[tokio::test]
async fn a_post_that_an_http2_origin_did_not_process_is_sent_again_whole() {
    let mut origin = RawOrigin::speaking(Speaks::Http2).await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    let pending = keyward.agent.begin(post("/charges", "amount=5"));
    let mut connection = h2::server::handshake(origin.accept().await.into_io()).await.unwrap();
    let (bodies, mut received) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(async move {
        for refuses in [true, false, false] {
            let Some(Ok((request, mut respond))) = connection.accept().await else { return };
            let bodies = bodies.clone();
            tokio::spawn(async move {
                bodies.send(request.into_body().data().await.unwrap().unwrap()).unwrap();
                match refuses {
                    true => respond.send_reset(h2::Reason::REFUSED_STREAM),
                    false => drop(respond.send_response(http::Response::new(()), true)),
                }
            });
        }
    });
    pending.reply().await.ok();
    assert_eq!([received.recv().await.unwrap(), received.recv().await.unwrap()], ["amount=5"; 2]);
}
