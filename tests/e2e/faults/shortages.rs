//! A full disk and no descriptors left: refusals while it lasts, and recovery without a restart.

use std::fs;

use tokio::net::TcpStream;

use crate::operations::{Launched, in_home, read, readiness, revealed, stopped};
use crate::support::*;

const RULES: &str = "rules = [{ methods = 'GET', action = 'allow' }, { methods = 'POST', action = 'ask' }]";

async fn start() -> (Origin, Keyward) {
    let origin = Origin::start().await;
    let home = Home::new(&api(RULES)).reaching(origin.addr).settings("approvals.hold = '100ms'");
    (origin, stopped(home).await)
}

/// Waits until the log has these paths, each once.
async fn assert_recorded(server: &Launched, paths: &[String]) {
    let whole = async || {
        let log = fs::read_to_string(server.state.join("audit.jsonl")).unwrap();
        (log.ends_with('\n') && paths.iter().all(|path| log.contains(&format!("\"{path}\"")))).then_some(log)
    };
    let log = eventually("every record", whole).await;
    let records: Vec<Value> = log.lines().map(|line| line.parse().unwrap()).collect();
    for path in paths {
        assert_eq!(records.iter().filter(|record| record["path"] == *path).count(), 1, "{path}");
    }
}

#[tokio::test]
async fn a_full_disk_refuses_requests_and_writes_until_there_is_room_and_loses_no_record() {
    let (origin, mut keyward) = start().await;
    let script = r#"cp -a "$KEYWARD_HOME/state" saved
        mount -t tmpfs -o size=8m,mode=700 tmpfs "$KEYWARD_HOME/state"
        cp -a saved/. "$KEYWARD_HOME/state"
        exec "$KEYWARD" serve"#;
    let mut command = in_home(&keyward.home, "unshare");
    let server = Launched::by(command.args(["-Urm", "sh", "-ec", script]), &mut keyward).await;
    let (agent, filler) = (&keyward.agent, server.state.join("filler"));
    keyward.set_secret("SPARE", "earlier-value").await;
    let key = fs::read(server.state.join("master.key")).unwrap();
    assert_eq!(fs::write(&filler, vec![0; 9 << 20]).unwrap_err().kind(), std::io::ErrorKind::StorageFull);

    let mut paths = Vec::new();
    let refusal = eventually("a refusal", async || {
        paths.push(format!("/filling/{}", paths.len()));
        Some(agent.get(paths.last().unwrap()).await).filter(|reply| reply.status != 200)
    })
    .await;
    refusal.refused(503, "unavailable");
    assert_eq!(readiness(&keyward).await, "503 audit_failing");
    assert_contains(&keyward.admin("GET /metrics", Value::Null).await.ok().text(), "keyward_audit_writable 0");
    for method in ["GET", "POST", "DELETE"] {
        paths.push(format!("/full/{method}"));
        let reply = agent.send(request(method, paths.last().unwrap())).await;
        assert!(reply.header("x-keyward-error").is_some(), "{reply:?}");
    }
    assert!(!origin.targets().iter().any(|target| target.starts_with("/full")));
    for (line, body) in [
        ("POST /secrets", json!({"key": "SPARE", "value": "x".repeat(500_000)})),
        ("POST /leases", json!({"agent": "default", "labels": {"made": "while-full"}})),
        ("POST /key/rotate", json!({})),
    ] {
        let reply = keyward.admin(line, body).await;
        assert!(reply.status >= 500 && reply.json()["message"].is_string(), "{line}: {reply:?}");
    }
    assert_eq!(fs::read(server.state.join("master.key")).unwrap(), key);

    fs::remove_file(filler).unwrap();
    eventually("readiness", async || (readiness(&keyward).await == "200 ready").then_some(())).await;
    assert_recorded(&server, &paths).await;
    agent.get("/").await.ok();
    agent.send(request("DELETE", "/")).await.denied();
    assert_eq!(revealed(&keyward, "SPARE").await, "earlier-value");
    assert_lacks(&read(&keyward, "/leases").await.to_string(), "while-full");
    keyward.admin("POST /key/rotate", json!({})).await.ok();

    // Larger than the disk, so it cannot be parked, and must not be asked about in part.
    let reply = agent.send(post("/large", noise(9 << 20))).await;
    reply.refused(503, "unavailable");
    assert!(keyward.questions().await.is_empty());
    eventually("room", async || (agent.get("/").await.status == 200).then_some(())).await;
    keyward.set_secret("SPARE", "later-value").await;
    assert_lacks(&keyward.home.read("launched.log"), "panicked");
}

#[tokio::test]
async fn without_descriptors_no_verdict_changes_and_no_record_is_lost() {
    const MOST: usize = 96;
    let (origin, mut keyward) = start().await;
    let mut command = in_home(&keyward.home, "sh");
    let script = format!("ulimit -n {MOST}; exec \"$KEYWARD\" serve");
    let server = Launched::by(command.args(["-ec", &script]), &mut keyward).await;
    let mut open = keyward.agent.connect(Version::HTTP_2).await;
    let version = keyward.status().await["policyVersion"].clone();

    // With leases, since connections that have shown none are dropped to make room.
    let mut agents = Vec::new();
    for _ in 0..4 {
        agents.push(keyward.lease(json!({"agent": "default"})).await);
    }
    let mut crowd = Vec::new();
    for agent in agents.iter().cycle().take(MOST + 16) {
        let mut wire = Wire::new(TcpStream::connect(keyward.server.proxy).await.unwrap());
        wire.try_send(agent.connect_head("api.test:443")).await.ok();
        crowd.push(wire);
        pause(2).await;
    }
    let in_use = || fs::read_dir(format!("/proc/{}/fd", server.child.id().unwrap())).unwrap().count();
    eventually("descriptors to run out", async || (in_use() >= MOST - 1).then_some(())).await;

    keyward.home.write("policies/extra.toml", "[[egress.rules]]\nhosts = ['other.test']\naction = 'deny'");
    let mut paths = Vec::new();
    for round in 0..5 {
        paths.extend(["allowed", "denied", "asked"].map(|kind| format!("/{kind}/{round}")));
        let reply = open.send(get(&format!("/allowed/{round}"))).await;
        assert!([200, 502, 503].contains(&reply.status), "{reply:?}");
        open.send(request("DELETE", &format!("/denied/{round}"))).await.denied();
        assert_eq!(open.send(post(&format!("/asked/{round}"), "x")).await.status, 503);
    }
    assert!(origin.targets().iter().all(|target| target.starts_with("/allowed")));

    drop(crowd);
    eventually("descriptors", async || (in_use() < MOST / 2).then_some(())).await;
    keyward.agent.get("/").await.ok();
    assert_recorded(&server, &paths).await;
    keyward.policy_change(&version).await;
    assert_eq!(keyward.status().await["policyError"], Value::Null);
    keyward.agent.get("/").await.ok();
    assert_eq!(readiness(&keyward).await, "200 ready");
    assert_lacks(&keyward.home.read("launched.log"), "panicked");
}
