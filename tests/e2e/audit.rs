//! One record for each request, whatever became of it.

use rustix::process::Signal;

use crate::support::*;

const RULES: &str = "rules = [
    { name = 'read', paths = '/allowed', action = 'allow' },
    { name = 'spend', paths = '/asked', action = 'ask' },
    { name = 'never', paths = '/denied', action = 'deny' },
]";

#[track_caller]
fn assert_fields(record: &Value, expected: Value) {
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&record[field], value, "{field} in {record}");
    }
}

#[tokio::test]
async fn a_record_describes_the_request_without_its_query_values_or_body() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &api(RULES)).await;
    let agent = keyward.lease(json!({"agent": "default", "conversationId": "chat-1"})).await;

    agent.send(post("/allowed?q=private-query", "private-body")).await.ok();
    let record = keyward.record("/allowed").await;
    assert_fields(
        &record,
        json!({
            "agent": "default", "leaseId": agent.lease_id(), "conversationId": "chat-1",
            "method": "POST", "host": "api.test", "port": 443,
            "decision": "allow", "subject": "api", "rule": "read", "error": null,
            "status": 200, "bytesUp": 12, "bytesDown": 2,
            "policyVersion": keyward.status().await["policyVersion"],
        }),
    );
    for field in ["time", "requestId", "client", "secretVersion", "durationMs"] {
        assert!(!record[field].is_null(), "{field} in {record}");
    }
    assert_lacks(&record.to_string(), "private-");
    assert_lacks(&(record.to_string() + &keyward.home.log()), agent.token.as_ref().unwrap());
}

#[tokio::test]
async fn refused_and_approved_requests_are_recorded() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &api(RULES)).await;

    let request_id = keyward.agent.get("/denied").await.json()["requestId"].clone();
    let expected =
        json!({"decision": "deny", "rule": "never", "error": "denied", "status": 403, "requestId": request_id});
    assert_fields(&keyward.record("/denied").await, expected);

    let pending = keyward.agent.begin(get("/asked"));
    keyward.approve().await;
    pending.reply().await.ok();
    let record = keyward.record("/asked").await;
    assert_fields(&record, json!({"decision": "ask", "rule": "spend", "status": 200}));
    assert!(!record["approvedBy"].is_null(), "{record}");
}

#[tokio::test]
async fn failed_broken_and_abandoned_requests_are_recorded() {
    let mut origin = RawOrigin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;

    let pending = keyward.agent.begin(post("/failed", ""));
    drop(origin.request().await);
    pending.reply().await.refused(502, "upstream_failed");
    assert_fields(&keyward.record("/failed").await, json!({"error": "upstream_failed", "status": 502}));

    let pending = keyward.agent.begin(get("/broken"));
    let (mut server, _) = origin.request().await;
    server.respond_chunked(&[]).await;
    let download = pending.head().await;
    drop(server);
    assert!(download.finish().await.is_err());
    assert!(keyward.record("/broken").await["error"].is_string(), "a cut response must not look like a success");

    let pending = keyward.agent.begin(get("/abandoned"));
    let _unanswered = origin.request().await;
    drop(pending);
    assert_eq!(keyward.record("/abandoned").await["decision"], "allow");
}

#[tokio::test]
async fn sigterm_flushes_every_record_and_exits_cleanly() {
    let origin = Origin::start().await;
    let mut keyward = Keyward::start(origin.addr, &allow_all()).await;
    let mut connection = keyward.agent.connect(Version::HTTP_2).await;

    for _ in 0..50 {
        connection.send(get("/counted")).await.ok();
    }
    assert!(keyward.server.stop(Signal::TERM).await.success());
    assert_eq!(keyward.audit().iter().filter(|record| record["path"] == "/counted").count(), 50);
}

#[tokio::test]
async fn requests_are_refused_while_the_log_cannot_be_written() {
    let origin = Origin::start().await;
    let home = Home::new(&allow_all()).reaching(origin.addr);
    std::fs::create_dir(home.path("state")).unwrap();
    std::os::unix::fs::symlink("/dev/full", home.path("state/audit.jsonl")).unwrap();
    let keyward = home.serve().await;
    // The server keeps it open, and the canary check must not read it.
    std::fs::remove_file(keyward.home.path("state/audit.jsonl")).unwrap();

    eventually("a refusal", async || (keyward.agent.get("/").await.status == 503).then_some(())).await;
    keyward.agent.get("/later").await.refused(503, "unavailable");
    assert!(!origin.targets().contains(&"/later".into()));
}

#[tokio::test]
async fn text_that_needs_escaping_stays_inside_its_field() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &allow_all()).await;
    let conversation = "a\"b\\c\nd é";
    let mut wire = keyward.lease(json!({"agent": "default", "conversationId": conversation})).await.wire().await;
    wire.request(r#"GET /a"b\c"#, &[]).await;
    wire.reply().await.ok();
    assert_eq!(keyward.record(r#"/a"b\c"#).await["conversationId"], conversation);
}

/// The numbers of all the records that a query finds, page after page.
async fn paged(keyward: &Keyward, query: &str) -> Vec<u64> {
    let (mut numbers, mut before) = (Vec::new(), String::new());
    for _ in 0..1000 {
        let page = keyward.admin(&format!("GET /audit?{query}{before}"), Value::Null).await.ok().json();
        numbers.extend(page["records"].as_array().unwrap().iter().filter_map(|record| record["number"].as_u64()));
        match page["next"].as_u64() {
            Some(next) => before = format!("&before={next}"),
            None => return numbers,
        }
    }
    panic!("the pages of {query} do not end");
}

#[tokio::test]
async fn paging_through_a_long_log_loses_and_repeats_no_record() {
    const COUNT: u64 = 6000;
    let agent = |number: u64| match number {
        _ if [0, 2999, COUNT - 1].contains(&number) => "rare",
        _ if number.is_multiple_of(3) => "third",
        _ => "common",
    };
    let (mut rng, mut log, mut starts) = (fastrand::Rng::with_seed(7), String::new(), Vec::new());
    for number in 0..COUNT {
        let path = "x".repeat(if number % 1000 == 500 { 200_000 } else { rng.usize(..1200) });
        // A search of the bytes alone would take the inner field for the record's own.
        let record = json!({"number": number, "agent": agent(number), "path": path, "labels": {"agent": "third"}});
        starts.push(log.len());
        log += &format!("{record}\n{}", if number == 4000 { "{\"agent\":\"rare\",\"cut short\n" } else { "" });
    }
    assert!(log.len() > 4 << 20);
    let origin = Origin::start().await;
    let home = Home::new(&allow_all()).reaching(origin.addr).without_library_logs();
    std::fs::create_dir(home.path("state")).unwrap();
    home.write("state/audit.jsonl", &log);
    let keyward = home.serve().await;
    // A shared store gets the file in pieces.
    let newest = async || keyward.admin("GET /audit?limit=1", Value::Null).await.json()["records"][0]["number"].clone();
    eventually("the whole log", async || (newest().await == COUNT - 1).then_some(())).await;

    let newest_first = || (0..COUNT).rev();
    for limit in [1000, 337] {
        assert!(paged(&keyward, &format!("limit={limit}")).await.into_iter().eq(newest_first()), "by {limit}");
    }
    for (name, limit) in [("third", 450), ("rare", 1), ("rare", 100), ("nobody", 100)] {
        let expected = newest_first().filter(|number| agent(*number) == name);
        assert!(paged(&keyward, &format!("agent={name}&limit={limit}")).await.into_iter().eq(expected), "{name}");
    }
    let later = paged(&keyward, &format!("limit=1000&after={}", starts[2500])).await;
    assert!(later.into_iter().eq((2500..COUNT).rev()));

    let end = keyward.admin("GET /audit?limit=1", Value::Null).await.json()["end"].clone();
    keyward.agent.get("/new").await.ok();
    let since = async || keyward.admin(&format!("GET /audit?after={end}"), Value::Null).await.json()["records"].clone();
    let records = eventually("the new record", async || Some(since().await).filter(|new| *new != json!([]))).await;
    assert_eq!((&records[0]["path"], &records[1]), (&json!("/new"), &Value::Null));
}
