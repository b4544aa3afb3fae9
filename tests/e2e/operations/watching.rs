//! Metrics, and the log as JSON.

use super::*;

/// Prints each sample's value under `NAME` or `NAME LABEL=VALUE`.
const PARSE: &str = "
import json, sys
from prometheus_client.parser import text_string_to_metric_families
found = {}
for family in text_string_to_metric_families(sys.stdin.read()):
    assert family.type != 'unknown' and family.documentation, family
    for sample in family.samples:
        name = ' '.join([sample.name.removeprefix('keyward_'), *map('='.join, sample.labels.items())])
        assert name not in found, name
        found[name] = sample.value
print(json.dumps(found))";

async fn scrape(keyward: &Keyward, token: &str) -> Value {
    let reply = keyward.admin_as(Some(token), "GET /metrics", Value::Null).await.ok();
    assert_contains(reply.header("content-type").unwrap(), "text/plain");
    assert_lacks(&reply.text(), "chosen");
    run(in_home(&keyward.home, python()).args(["-c", PARSE]), &reply.text()).await.ok().parse().unwrap()
}

#[tokio::test]
async fn prometheus_reads_the_right_counts_and_nothing_that_an_agent_chose() {
    let origin = Origin::echoing(Speaks::Http1).await;
    let rules = "rules = [{ methods = 'PUT', action = 'allow' }, { methods = 'POST', action = 'ask' }]\n[agents.idle]";
    let keyward = Home::new(&api(rules)).reaching(origin.addr).settings("approvals.hold = '300ms'").serve().await;
    let created = keyward.home.cli(&["--json", "token", "create", "--role", "monitor"]).await.ok();
    let monitor = text(&created.parse::<Value>().unwrap()["token"]).to_owned();
    let agent = keyward.lease(json!({"agent": "default", "conversationId": "chosen", "labels": {"a": "chosen"}})).await;

    for _ in 0..3 {
        agent.send(request("PUT", "/chosen").body(full("12345"))).await.ok();
    }
    agent.send(request("CHOSEN", "/chosen")).await.denied();
    agent.get_absolute("http://chosen.test/").await.denied();
    keyward.ask(&agent, post("/chosen", "")).await;
    keyward.admin("PUT /suspensions/agent:idle", Value::Null).await.ok();
    let records = keyward.records(6).await;
    let sum = |field: &str| records.iter().map(|record| record[field].as_f64().unwrap()).sum::<f64>();

    let samples = scrape(&keyward, &monitor).await;
    for (name, expected) in [
        ("requests_total decision=allow", 3.0),
        ("requests_total decision=deny", 2.0),
        ("requests_total decision=ask", 1.0),
        ("errors_total error=denied", 2.0),
        ("errors_total error=approval_pending", 1.0),
        ("body_bytes_total direction=up", 15.0),
        ("body_bytes_total direction=down", sum("bytesDown")),
        ("scrubbed_total", 3.0),
        ("request_duration_seconds_count", 6.0),
        ("request_duration_seconds_sum", sum("durationMs") / 1e3),
        ("request_duration_seconds_bucket le=+Inf", 6.0),
        ("open_questions", 1.0),
        ("leases", 2.0),
        ("suspensions", 1.0),
        ("policy_loaded", 1.0),
        ("store_reachable", 1.0),
        ("audit_writable", 1.0),
    ] {
        assert_eq!(samples[name].as_f64(), Some(expected), "{name} in {samples:#}");
    }
    for (name, count) in samples.as_object().unwrap() {
        if let Some(bound) = name.strip_prefix("request_duration_seconds_bucket le=") {
            let bound = bound.parse::<f64>().unwrap() * 1e3;
            let shorter = records.iter().filter(|record| record["durationMs"].as_f64().unwrap() < bound);
            assert_eq!(count.as_f64(), Some(shorter.count() as f64), "{name}");
        }
    }

    keyward.revoke(&agent).await;
    keyward.home.write("policies/main.toml", "broken");
    eventually("the error", async || keyward.status().await["policyError"].as_str().map(drop)).await;
    let samples = scrape(&keyward, &monitor).await;
    for (name, expected) in [("leases", 1.0), ("open_questions", 0.0), ("policy_loaded", 0.0)] {
        assert_eq!(samples[name].as_f64(), Some(expected), "{name}");
    }
}

#[tokio::test]
async fn every_line_of_a_json_log_is_an_object_even_for_an_error_of_several_lines() {
    for (flags, variable) in [("--log-format json serve", "text"), ("serve", "json")] {
        let mut keyward = stopped(Home::new(&allow_all())).await;
        let mut command = binary(&keyward.home);
        command.args(flags.split(' ')).env("KEYWARD_LOG_FORMAT", variable).env("KEYWARD_LOG", "keyward=debug");
        let _server = Launched::by(&mut command, &mut keyward).await;

        keyward.home.write("policies/main.toml", api("defualt = 'deny'"));
        let logged = async || Some(keyward.home.read("launched.log")).filter(|log| log.contains("defualt"));
        assert_json_lines(&eventually("the error", logged).await);
    }
}

#[tokio::test]
async fn a_json_log_also_holds_the_reason_that_a_server_did_not_start() {
    let output = Home::new(&api("defualt = 'deny'")).cli(&["--log-format", "json", "serve"]).await;
    assert_json_lines(&output.stderr);
    assert_contains(&output.failed(), "defualt");
}

#[tokio::test]
async fn a_json_log_stays_json_while_audit_records_go_to_standard_output() {
    let mut keyward = stopped(Home::new("").settings("audit.output = 'stdout'")).await;
    let _server = Launched::by(binary(&keyward.home).args(["--log-format", "json", "serve"]), &mut keyward).await;

    let logged = async || Some(keyward.home.read("launched.log")).filter(|log| log.ends_with('\n'));
    assert_json_lines(&eventually("the greeting", logged).await);
}

#[track_caller]
fn assert_json_lines(log: &str) {
    for line in log.lines() {
        let entry: Value = line.parse().unwrap_or_else(|_| panic!("{line:?} is not JSON"));
        assert!(entry["level"].is_string() && entry["timestamp"].is_string(), "{entry}");
    }
}
