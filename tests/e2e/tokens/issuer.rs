//! The authorization server of `python/oauth_server.py`.

use std::net::SocketAddr;
use std::process::Stdio;

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};

use crate::support::*;

/// The `Authorization` with the issuer's token of this number. They count from 1.
pub fn token(number: usize) -> String {
    bearer(&format!("{OTHER_SECRET}-access-{number}"))
}

/// The client that authenticates by `basic` or by `post`. Its ID and its secret both need escaping.
pub fn client(method: &str) -> Value {
    json!({"CLIENT_ID": format!("{method}:1"), "CLIENT_SECRET": format!("{AWKWARD_SECRET}:%41é")})
}

/// The client `basic` with the first refresh token of grant 0.
pub fn signed_in() -> Value {
    let mut bundle = client("basic");
    bundle["REFRESH_TOKEN"] = format!("{OTHER_SECRET}-refresh-0").into();
    bundle
}

pub struct Issuer {
    pub addr: SocketAddr,
    lines: Lines<BufReader<ChildStdout>>,
    child: Child,
    _dir: TempDir,
}

impl Issuer {
    pub async fn start() -> Self {
        Self::launch(&[]).await.0
    }

    /// Also returns the address of an MCP server that takes its tokens.
    pub async fn with_mcp() -> (Self, SocketAddr) {
        let (issuer, addrs) = Self::launch(&["mcp"]).await;
        (issuer, addrs[1])
    }

    async fn launch(args: &[&str]) -> (Self, Vec<SocketAddr>) {
        let dir = TempDir::new().unwrap();
        let mut child = command(python(), dir.path())
            .arg(fixture("oauth_server.py"))
            .args(args)
            .envs([("TLS_CERT", &*PKI.cert), ("TLS_KEY", &*PKI.key), ("CANARY", OTHER_SECRET)])
            .env("CLIENT_SECRET", client("basic")["CLIENT_SECRET"].as_str().unwrap())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let ports = within("the issuer", lines.next_line()).await.unwrap().expect("the issuer exited");
        let addrs: Vec<_> = ports.split(' ').map(|port| format!("127.0.0.1:{port}").parse().unwrap()).collect();
        (Self { addr: addrs[0], lines, child, _dir: dir }, addrs)
    }

    /// A home that reaches this issuer as `id.api.test`, and `origin` under every other name.
    pub fn home(&self, origin: SocketAddr, policy: &str) -> Home {
        Home::new(policy).reaching(origin).resolving("id.api.test:443", self.addr)
    }

    /// Changes the script's `settings`, and returns every request so far.
    pub async fn set(&mut self, settings: Value) -> Vec<Value> {
        self.child.stdin.as_mut().unwrap().write_all(format!("{settings}\n").as_bytes()).await.unwrap();
        let line = within("the issuer", self.lines.next_line()).await.unwrap().expect("the issuer exited");
        serde_json::from_str(&line).unwrap()
    }

    /// Each has the parameters that were `sent`, the `error` that it got, and the second `at` which it came.
    pub async fn requests(&mut self, path: &str) -> Vec<Value> {
        self.set(json!({})).await.into_iter().filter(|request| request["path"] == path).collect()
    }

    /// How each request to the token endpoint ended: `ok`, or its error.
    pub async fn fetches(&mut self) -> Vec<String> {
        self.requests("/token").await.iter().map(|request| request["error"].as_str().unwrap_or("ok").into()).collect()
    }

    pub async fn wait_for_fetches(&mut self, count: usize) {
        eventually("a request for a token", async || (self.fetches().await.len() >= count).then_some(())).await;
    }
}
