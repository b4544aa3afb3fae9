//! What the proxy's certificates look like to a strict client. OpenSSL is the judge.

use std::collections::HashSet;
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::process::Signal;

use crate::support::*;

/// Fetches the leaf for `host` into the clients' directory, and returns the file's name.
async fn leaf(keyward: &Keyward, host: &str) -> String {
    let tunnel = keyward.agent.tunnel(&format!("{host}:443")).await;
    let stream = tunnel.handshake(host.trim_matches(['[', ']']), &keyward.agent.ca, &[]).await.unwrap();
    let der = base64(&stream.get_ref().1.peer_certificates().unwrap()[0]);
    let lines: Vec<_> = der.as_bytes().chunks(64).map(|line| str::from_utf8(line).unwrap()).collect();
    let pem = format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"));
    std::fs::write(keyward.home.workdir().join("leaf.pem"), pem).unwrap();
    "leaf.pem".into()
}

fn ca(keyward: &Keyward) -> String {
    keyward.home.path("certs/ca.pem").display().to_string()
}

async fn x509(keyward: &Keyward, file: &str, flags: &[&str]) -> String {
    keyward.agent.run("openssl", &[&["x509", "-noout", "-in", file], flags].concat()).await.ok()
}

async fn verify(keyward: &Keyward, file: &str, flags: &[&str]) {
    let ca = ca(keyward);
    keyward.agent.run("openssl", &[&["verify", "-x509_strict", "-CAfile", &ca], flags, &[file]].concat()).await.ok();
}

#[tokio::test]
async fn leaves_pass_strict_verification() {
    let keyward = Home::new("").serve().await;
    let leaf = leaf(&keyward, "api.test").await;

    verify(&keyward, &leaf, &["-purpose", "sslserver", "-verify_hostname", "api.test"]).await;
    assert_contains(&x509(&keyward, &leaf, &["-text"]).await, "Authority Key Identifier");
}

#[tokio::test]
async fn serials_differ_and_no_leaf_has_the_key_of_the_ca() {
    let keyward = Home::new("").serve().await;
    let ca_key = x509(&keyward, &ca(&keyward), &["-pubkey"]).await;
    let mut serials = HashSet::from([x509(&keyward, &ca(&keyward), &["-serial"]).await]);

    for host in ["a.test", "b.test", "c.test"] {
        let leaf = leaf(&keyward, host).await;
        assert!(serials.insert(x509(&keyward, &leaf, &["-serial"]).await));
        assert_ne!(x509(&keyward, &leaf, &["-pubkey"]).await, ca_key);
    }
}

#[tokio::test]
async fn a_clock_that_is_two_days_behind_accepts_a_new_leaf() {
    let keyward = Home::new("").serve().await;
    let leaf = leaf(&keyward, "api.test").await;

    let then = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() - 2 * 24 * 3600;
    verify(&keyward, &leaf, &["-attime", &then.to_string()]).await;

    // These dates sort as text.
    let date = async |file: &str, which| x509(&keyward, file, &[which, "-dateopt", "iso_8601"]).await;
    assert!(date(&leaf, "-startdate").await >= date(&ca(&keyward), "-startdate").await);
    assert!(date(&leaf, "-enddate").await <= date(&ca(&keyward), "-enddate").await);
}

#[tokio::test]
async fn the_host_is_the_only_alternative_name_and_has_its_own_type() {
    let keyward = Home::new("").serve().await;
    let long = format!("{0}.{0}.test", "a".repeat(60));

    for (host, name) in [
        (&*long, &*format!("DNS:{long}")),
        ("api.test", "DNS:api.test"),
        ("127.0.0.1", "IP Address:127.0.0.1"),
        ("[::1]", "IP Address:0:0:0:0:0:0:0:1"),
    ] {
        let leaf = leaf(&keyward, host).await;
        verify(&keyward, &leaf, &[]).await;
        let extension = x509(&keyward, &leaf, &["-ext", "subjectAltName"]).await;
        assert_eq!(extension.lines().last().unwrap().trim(), name);
        assert_lacks(&x509(&keyward, &leaf, &["-subject"]).await, host);
    }
}

#[tokio::test]
async fn the_ca_outlives_a_restart_and_the_loss_of_its_public_files() {
    let origin = Origin::start().await;
    let mut keyward = Keyward::start(origin.addr, &allow_all()).await;

    keyward.server.stop(Signal::TERM).await;
    std::fs::remove_dir_all(keyward.home.path("certs")).unwrap();
    keyward.restart().await;
    assert_eq!(keyward.home.read("certs/ca.pem"), keyward.agent.ca);
    keyward.agent.get("/").await.ok();
}

#[tokio::test]
async fn the_public_folder_holds_no_private_key() {
    let keyward = Home::new("").serve().await;

    for entry in std::fs::read_dir(keyward.home.path("certs")).unwrap() {
        assert_lacks(&std::fs::read_to_string(entry.unwrap().path()).unwrap(), "PRIVATE KEY");
    }
    assert_eq!(keyward.admin_as(None, "GET /ca.pem", Value::Null).await.ok().text(), keyward.agent.ca);
}
