//! Real programs, given nothing but what `keyward env` prints.

use std::io::{Seek, Write};
use std::path::Path;
use std::process::Stdio;

use http::Response;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::*;

#[tokio::test]
async fn a_shell_evaluates_the_environment_and_curl_reaches_the_origin_with_the_key() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    keyward.home.cli_with_input(&["secret", "set", "API_KEY"], OTHER_SECRET).await.ok();

    let exports = keyward.home.cli(&["env"]).await.ok();
    let mut bare = keyward.agent.clone();
    bare.env.clear();
    let script = r#"eval "$1" && test -n "$HTTPS_PROXY" && curl -sS https://api.test/v1/charges"#;
    assert_eq!(bare.run("sh", &["-c", script, "sh", &exports]).await.ok(), "ok");
    assert_eq!(origin.last().authorization(), bearer(OTHER_SECRET));
}

#[tokio::test]
async fn curl_works_over_both_http_versions() {
    let origin = Origin::echoing(Speaks::Http2).await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    let sandbox = keyward.env(&[]).await;

    for (flag, version) in [("--http1.1", "1.1"), ("--http2", "2")] {
        let args = ["-sS", flag, "-d", "hello", "-w", " HTTP/%{http_version}", "https://api.test/"];
        let printed = sandbox.run("curl", &args).await.ok();
        assert!(printed.ends_with(&format!("{} HTTP/{version}", mask(SECRET))), "{printed}");
        assert_eq!(origin.last().authorization(), bearer(SECRET));
        assert_eq!(origin.last().body, "hello");
    }
}

#[tokio::test]
async fn curl_shows_the_reason_for_a_refusal() {
    let origin = Origin::start().await;
    let policy = api("rules = [{ methods = 'DELETE', action = 'deny', why = 'Deletes a customer' }]");
    let keyward = Keyward::start(origin.addr, &policy).await;

    let printed = keyward.env(&[]).await.run("curl", &["-sS", "-X", "DELETE", "https://api.test/c/1"]).await.ok();
    assert_contains(&printed, "Deletes a customer");
    origin.assert_never_dialled();
}

async fn python_library_works(library: &str) {
    let origin = Origin::echoing(Speaks::Http2).await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;

    let printed = keyward.env(&[]).await.run(python(), &[&fixture("fetch.py"), library, "https://api.test/"]).await;
    assert_contains(&printed.ok(), &mask(SECRET));
    assert_eq!(origin.last().authorization(), bearer(SECRET));
    assert_eq!(origin.last().body, "hello");
}

#[tokio::test]
async fn python_urllib_works() {
    python_library_works("urllib").await;
}

#[tokio::test]
async fn python_requests_works() {
    python_library_works("requests").await;
}

#[tokio::test]
async fn python_httpx_works_over_http2() {
    python_library_works("httpx").await;
}

#[tokio::test]
async fn grpc_streams_in_both_directions_at_once() {
    let (dir, script) = (TempDir::new().unwrap(), fixture("grpc_chat.py"));
    let mut server = command(python(), dir.path())
        .args([&script, "server"])
        .envs([("TLS_CERT", &*PKI.cert), ("TLS_KEY", &*PKI.key), ("EXPECTED_KEY", SECRET)])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let port = within("the gRPC server", lines.next_line()).await.unwrap().expect("the gRPC server exited");
    let keyward = Keyward::start(format!("127.0.0.1:{port}").parse().unwrap(), &allow_all()).await;

    let printed = keyward.env(&[]).await.run(python(), &[&script, "client", "api.test:443"]).await.ok();
    assert_eq!(printed, "ONE\nTWO\nTHREE\nOK bye");
}

#[tokio::test]
async fn git_pushes_and_clones() {
    let forge = Forge::start().await;
    let keyward = Keyward::start(forge.origin.addr, &api(&format!("default = 'allow'\n{GIT_AUTH}"))).await;
    let sandbox = keyward.env(&[]).await;
    // Past git's post buffer, so that it sends a probe and then a chunked pack.
    let content = noise(3 << 20);
    std::fs::write(keyward.home.workdir().join("data"), &content).unwrap();

    sandbox.run("sh", &["-ec", COMMIT]).await.ok();
    sandbox.run("git", &["push", "https://api.test/app.git", "main"]).await.ok();
    sandbox.run("git", &["clone", "https://api.test/app.git", "copy"]).await.ok();
    assert!(std::fs::read(keyward.home.workdir().join("copy/data")).unwrap() == content);
}

#[tokio::test]
async fn a_read_only_policy_lets_git_clone_but_not_push() {
    let forge = Forge::start().await;
    let rules = "rules = [
        { methods = 'GET', paths = '/*/info/refs', query = { service = 'git-upload-pack' }, action = 'allow' },
        { methods = 'POST', paths = '/*/git-upload-pack', action = 'allow' },
    ]";
    let keyward = Keyward::start(forge.origin.addr, &api(&format!("{GIT_AUTH}\n{rules}"))).await;
    let sandbox = keyward.env(&[]).await;

    sandbox.run("git", &["clone", "https://api.test/app.git", "copy"]).await.ok();
    sandbox.run("sh", &["-ec", &format!("echo hello > data; {COMMIT}")]).await.ok();
    assert_contains(&sandbox.run("git", &["push", "https://api.test/app.git", "main"]).await.stderr, "403");
    assert_lacks(&forge.origin.targets().concat(), "receive-pack");
}

const GIT_AUTH: &str = "auth = { basic = { username = 'x-access-token', password = '{secret}' } }";
const COMMIT: &str = "git init -b main; git add data; git -c user.name=T -c user.email=t@api.test commit -m Add";

/// `git http-backend` serving an empty `app.git` to those who present the secret.
struct Forge {
    origin: Origin,
    _root: TempDir,
}

impl Forge {
    async fn start() -> Self {
        let root = TempDir::new().unwrap();
        run(command("git", root.path()).args(["init", "--bare", "-b", "main", "app.git"]), "").await.ok();
        let path = root.path().to_owned();
        let origin = Origin::answering(Speaks::Http2, move |seen| Self::answer(&path, seen)).await;
        Self { origin, _root: root }
    }

    fn answer(root: &Path, seen: &Seen) -> Response<Body> {
        if seen.authorization() != basic("x-access-token", SECRET) {
            return Response::builder().status(401).body(full("")).unwrap();
        }
        let mut input = tempfile::tempfile().unwrap();
        input.write_all(&seen.body).unwrap();
        input.rewind().unwrap();
        let (path, query) = seen.target.split_once('?').unwrap_or((&seen.target, ""));
        let header = |name| seen.header(name).unwrap_or_default();
        let mut backend = command("git", root).into_std();
        backend.arg("http-backend").stdin(input).env("GIT_PROJECT_ROOT", root).envs([
            ("GIT_HTTP_EXPORT_ALL", "1"),
            ("REMOTE_USER", "agent"),
            ("REQUEST_METHOD", &seen.method),
            ("PATH_INFO", path),
            ("QUERY_STRING", query),
            ("CONTENT_TYPE", header("content-type")),
            ("HTTP_CONTENT_ENCODING", header("content-encoding")),
            ("GIT_PROTOCOL", header("git-protocol")),
        ]);
        let mut head = backend.output().unwrap().stdout;
        let body = head.split_off(memchr::memmem::find(&head, b"\r\n\r\n").unwrap() + 4);
        let mut response = Response::builder();
        for (name, value) in str::from_utf8(&head).unwrap().lines().filter_map(|line| line.split_once(": ")) {
            response = if name == "Status" { response.status(&value[..3]) } else { response.header(name, value) };
        }
        response.body(full(body)).unwrap()
    }
}
