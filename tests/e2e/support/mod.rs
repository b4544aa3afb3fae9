//! The harness: a proxy in a scratch home, origins for it to reach, and clients at several levels of rawness.
//!
//! By default every name under `.test` leads to the test's origin, and a bare path means `https://api.test`.

mod body;
mod canary;
mod client;
mod daemon;
mod fleet;
mod gitea;
mod home;
mod keyward;
mod message;
mod origin;
mod postgres;
mod process;
mod run;
mod sandbox;
mod seaweed;
mod sshd;
mod tls;
mod tools;
mod vault;
mod wire;

use std::time::{Duration, Instant};

pub use http::Version;
pub use serde_json::{Value, json};

pub use self::body::{Body, Feed, full, pipe};
pub use self::canary::{AWKWARD_SECRET, OTHER_SECRET, SECRET, mask};
pub use self::client::{Call, get, post, post_json, push, request};
pub use self::daemon::program;
pub use self::fleet::{Fleet, OWNER_TOKEN};
pub use self::gitea::Gitea;
pub use self::home::{Home, MASTER_KEY};
pub use self::keyward::Keyward;
pub use self::message::{Reply, Seen};
pub use self::origin::{Blackhole, Origin, RawOrigin, Speaks};
pub use self::postgres::{Cluster, Database};
pub use self::process::{Output, command, fixture, python, run};
pub use self::run::{User, closed_port};
pub use self::sandbox::Sandbox;
pub use self::seaweed::Seaweed;
pub use self::sshd::Sshd;
pub use self::tls::{PKI, client_config};
pub use self::vault::Vault;
pub use self::wire::Wire;

pub const VERSIONS: [Version; 2] = [Version::HTTP_11, Version::HTTP_2];

/// Generous, because it is only ever used up by a failing test.
const PATIENCE: Duration = Duration::from_secs(30);

/// A policy whose connection `api` takes `API_KEY` to `api.test`, followed by `rest`.
pub fn api(rest: &str) -> String {
    format!("[connections.api]\nhosts = ['api.test']\nsecret = 'API_KEY'\n{rest}\n")
}

pub fn allow_all() -> String {
    api("default = 'allow'")
}

pub fn ask_all() -> String {
    api("default = 'ask'")
}

pub fn bearer(token: &str) -> String {
    format!("Bearer {token}")
}

pub fn basic(username: &str, password: &str) -> String {
    format!("Basic {}", base64(format!("{username}:{password}")))
}

pub fn base64(bytes: impl AsRef<[u8]>) -> String {
    base64::Engine::encode(&base64::prelude::BASE64_STANDARD, bytes)
}

/// Bytes that do not compress, the same on every run.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(7).fill(&mut bytes);
    bytes
}

pub async fn pause(milliseconds: u64) {
    tokio::time::sleep(Duration::from_millis(milliseconds)).await;
}

/// Fails the test where `future` would hang it.
pub async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("timed out waiting for {what}"))
}

/// Polls until `probe` yields a value.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "timed out waiting for {what}");
        pause(20).await;
    }
}

/// Asserts that `future` ends well before any default time-out could have ended it.
pub async fn promptly<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(6), future).await.expect("should have ended promptly")
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

#[track_caller]
pub fn assert_lacks(text: &str, part: &str) {
    assert!(!text.to_lowercase().contains(&part.to_lowercase()), "did not expect {part:?} in:\n{text}");
}

fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// A background task that ends with its owner.
struct Task<T>(tokio::task::JoinHandle<T>);

impl<T: Send + 'static> Task<T> {
    fn spawn(future: impl Future<Output = T> + Send + 'static) -> Self {
        Self(tokio::spawn(future))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
