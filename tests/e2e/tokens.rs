//! Credentials that expire or sign, as `docs/tokens.md` describes them. Signing in is in [`crate::login`].

mod apps;
pub mod issuer;
mod mtls;
mod oauth;
mod renewal;
mod rotation;

use std::fs;
use std::path::Path;

use self::issuer::{Issuer, client};
use crate::support::*;

/// A policy whose connection `api` takes what it makes of the secret `CLIENT` to `api.test`.
pub fn connection(auth: &str) -> String {
    format!("[connections.api]\nhosts = 'api.test'\nsecret = 'CLIENT'\ndefault = 'allow'\nauth = {{ {auth} }}\n")
}

/// `keys` follow `token_url`, each after a comma.
pub fn oauth2(keys: &str) -> String {
    connection(&format!("oauth2 = {{ token_url = 'https://id.api.test/token'{keys} }}"))
}

pub async fn set_client(keyward: &Keyward, variables: Value) {
    keyward.admin("POST /secrets", json!({"key": "CLIENT", "variables": variables})).await.ok();
}

/// The inventory's entry for the connection `api`.
pub async fn entry(keyward: &Keyward) -> Value {
    let inventory = keyward.admin("GET /secrets/inventory", Value::Null).await.ok().json();
    inventory["entries"].as_array().unwrap().iter().find(|entry| entry["key"] == "api").unwrap().clone()
}

/// A proxy that holds the issuer's client `basic`, and an origin that echoes its tokens.
pub async fn start(policy: &str) -> (Issuer, Origin, Keyward) {
    let (issuer, origin) = (Issuer::start().await, Origin::echoing(Speaks::Http2).await);
    let keyward = issuer.home(origin.addr, policy).serve().await;
    set_client(&keyward, client("basic")).await;
    (issuer, origin, keyward)
}

/// Makes a request, and returns the `Authorization` that the origin got.
pub async fn presented(keyward: &Keyward, origin: &Origin) -> String {
    keyward.agent.get("/").await.ok();
    origin.last().authorization().to_owned()
}

pub async fn unavailable(keyward: &Keyward) -> String {
    keyward.agent.get("/").await.refused(503, "secret_unavailable")
}

/// The canary check for a private key, which cannot hold a canary.
fn assert_not_written(keyward: &Keyward, key: &str) {
    fn search(path: &Path, line: &str) {
        if path.is_dir() {
            fs::read_dir(path).unwrap().for_each(|entry| search(&entry.unwrap().path(), line));
        } else if let Ok(bytes) = fs::read(path) {
            assert!(!String::from_utf8_lossy(&bytes).contains(line), "the key is in {path:?}");
        }
    }
    search(keyward.home.workdir().parent().unwrap(), key.lines().nth(2).unwrap());
}
