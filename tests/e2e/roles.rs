//! Every route of the admin API, against every role and against its own OpenAPI document.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::net::TcpStream;

use crate::support::*;

const ANYONE: &str = "nobody owner member issuer relay monitor agent";

const ADMITTED: &[(&str, &str)] = &[
    ("GET /healthz", ANYONE),
    ("GET /readyz", ANYONE),
    ("GET /ca.pem", ANYONE),
    ("GET /openapi.json", ANYONE),
    ("GET /me", "agent"),
    ("POST /explain", "owner member agent"),
    ("GET /changes", "owner"),
    ("GET /audit", "owner"),
    ("GET /status", "owner monitor"),
    ("GET /metrics", "owner monitor"),
    ("POST /key/rotate", "owner"),
    ("POST /ca/rotate", "owner"),
    ("GET /policy", "owner"),
    ("PUT /policy", "owner"),
    ("PUT /suspensions/{target}", "owner"),
    ("DELETE /suspensions/{target}", "owner"),
    ("GET /secrets", "owner member agent"),
    ("POST /secrets", "owner"),
    ("DELETE /secrets/{key}", "owner"),
    ("POST /secrets/generate", "owner agent"),
    ("GET /secrets/inventory", "owner member"),
    ("POST /secrets/reveal", "owner"),
    ("PUT /secrets/{key}/grants/{scope}", "owner"),
    ("DELETE /secrets/{key}/grants/{scope}", "owner"),
    ("GET /secrets/gates", "owner member agent"),
    ("PUT /secrets/gates/{subject}", "owner"),
    ("DELETE /secrets/gates/{subject}", "owner"),
    ("GET /secrets/hosts", "owner member agent"),
    ("PUT /secrets/hosts/{subject}", "owner agent"),
    ("GET /secrets/policy/{subject}", "owner member agent"),
    ("PUT /secrets/policy/{subject}", "owner"),
    ("POST /secrets/request", "owner agent"),
    ("GET /connections", "owner member"),
    ("GET /connections/{id}", "owner member"),
    ("PUT /connections/{id}", "owner"),
    ("DELETE /connections/{id}", "owner"),
    ("GET /connectors", "owner member"),
    ("GET /connectors/{id}", "owner member"),
    ("PUT /connectors/{id}", "owner"),
    ("DELETE /connectors/{id}", "owner"),
    ("GET /secrets/{key}", "owner member agent"),
    ("PATCH /secrets/{key}", "owner"),
    ("POST /secrets/{key}/restore", "owner"),
    ("POST /secrets/import", "owner"),
    ("POST /secrets/wanted", "agent"),
    ("GET /secrets/wanted/{token}", ANYONE),
    ("POST /secrets/wanted/{token}", ANYONE),
    ("PUT /bindings", "owner member"),
    ("DELETE /bindings", "owner member"),
    ("GET /access/{scope}", "owner member"),
    ("GET /orgs", "owner member"),
    ("GET /orgs/{id}", "owner member"),
    ("PUT /orgs/{id}", "owner"),
    ("DELETE /orgs/{id}", "owner"),
    ("GET /teams", "owner member"),
    ("GET /teams/{id}", "owner member"),
    ("PUT /teams/{id}", "owner"),
    ("DELETE /teams/{id}", "owner"),
    ("GET /agents", "owner member"),
    ("GET /agents/{id}", "owner member"),
    ("PUT /agents/{id}", "owner"),
    ("DELETE /agents/{id}", "owner"),
    ("GET /resources", "owner member"),
    ("GET /resources/{id}", "owner member"),
    ("PUT /resources/{id}", "owner member"),
    ("DELETE /resources/{id}", "owner"),
    ("PUT /resources/{id}/access/{scope}", "owner member"),
    ("DELETE /resources/{id}/access/{scope}", "owner member"),
    ("GET /leases", "owner issuer"),
    ("POST /leases", "owner issuer agent"),
    ("DELETE /leases", "owner issuer"),
    ("PATCH /leases/{id}", "owner issuer"),
    ("DELETE /leases/{id}", "owner issuer"),
    ("GET /runs/needs", "owner issuer"),
    ("POST /runs", "owner issuer"),
    ("DELETE /runs/{id}", "owner issuer"),
    ("GET /approvals", "owner member relay"),
    ("GET /approvals/{id}", "owner member relay agent"),
    ("GET /approvals/{id}/body", "owner member relay"),
    ("POST /approvals/{id}", "owner member relay"),
    ("GET /releases", "owner"),
    ("DELETE /releases/{id}", "owner"),
    ("GET /events", "owner member relay"),
    ("POST /console/links", "owner member issuer"),
    ("POST /logins", "owner"),
    ("POST /logins/{id}", "owner"),
    ("GET /tokens", "owner"),
    ("POST /tokens", "owner"),
    ("DELETE /tokens/{id}", "owner"),
];

/// Reads only the head, because `/events` never ends.
async fn status_with(keyward: &Keyward, line: &str, header: &str) -> u16 {
    let admin = keyward.server.admin;
    let mut wire = Wire::new(TcpStream::connect(admin).await.unwrap());
    wire.send(format!("{line} HTTP/1.1\r\nHost: {admin}\r\n{header}Content-Length: 0\r\n\r\n")).await;
    wire.head().await.split(' ').nth(1).unwrap().parse().unwrap()
}

#[tokio::test]
async fn every_route_admits_its_roles_and_no_others() {
    let routes: BTreeSet<_> =
        keyward::admin::routes().iter().map(|route| format!("{} {}", route.method, route.path)).collect();
    let listed: BTreeSet<_> = ADMITTED.iter().map(|(route, _)| route.to_string()).collect();
    let unmatched: Vec<_> = routes.symmetric_difference(&listed).collect();
    assert!(unmatched.is_empty(), "the table and the routes differ in {unmatched:?}");

    let keyward = Home::new(&allow_all()).serve().await;
    let mut wrong = Vec::new();
    for role in ANYONE.split(' ') {
        let header = match role {
            "nobody" | "agent" => String::new(),
            _ => format!("Authorization: {}\r\n", bearer(&keyward.token_for(role, Some("ops@corp.example")).await)),
        };
        for (route, admitted) in ADMITTED {
            let line = route.replace(['{', '}'], "");
            let (method, path) = line.split_once(' ').unwrap();
            let status = match role {
                "agent" => keyward.agent.send(request(method, &format!("http://keyward.internal{path}"))).await.status,
                _ => status_with(&keyward, &line, &header).await,
            };
            let right = match (admitted.contains(role), role) {
                (true, _) if *route == "GET /policy" => status == 409,
                (true, _) => [200, 400, 404, 422].contains(&status),
                (false, "nobody") => status == 401,
                (false, _) => status == 403,
            };
            wrong.extend((!right).then(|| format!("{route} as {role}: {status}")));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[tokio::test]
async fn on_sqlite_the_policy_is_not_replaced_through_the_api() {
    let keyward = Home::new(&allow_all()).serve().await;
    let replacement = json!({"version": keyward.status().await["policyVersion"], "files": {"policies/main.toml": ""}});

    assert_eq!(keyward.admin("PUT /policy", replacement).await.status, 409);
    assert_eq!(keyward.home.read("policies/main.toml"), allow_all());
}

#[tokio::test]
async fn a_call_whose_body_is_held_back_does_not_outlive_its_token() {
    let keyward = Home::new("").serve().await;
    let made = keyward.admin("POST /tokens", json!({"role": "owner"})).await.ok().json();
    let (id, token, body) = (made["id"].as_str().unwrap(), made["token"].as_str().unwrap(), r#"{"role":"owner"}"#);
    let mut wire = Wire::new(tokio::net::TcpStream::connect(keyward.server.admin).await.unwrap());
    let head = format!("Host: 127.0.0.1\r\nAuthorization: Bearer {token}\r\nContent-Length: {}", body.len());
    wire.send(format!("POST /tokens HTTP/1.1\r\n{head}\r\nExpect: 100-continue\r\n\r\n")).await;
    assert_contains(&wire.head().await, "100 Continue");

    keyward.admin(&format!("DELETE /tokens/{id}"), Value::Null).await.ok();
    wire.send(body).await;
    assert_eq!(wire.reply().await.status, 401);
    assert_eq!(keyward.admin("GET /tokens", Value::Null).await.json()["tokens"], json!([]));
}

#[tokio::test]
async fn a_token_works_in_either_header_until_it_is_revoked() {
    let keyward = Home::new(&allow_all()).serve().await;
    let issued = keyward.admin("POST /tokens", json!({"role": "owner"})).await.ok().json();
    let (id, token) = (issued["id"].as_str().unwrap(), issued["token"].as_str().unwrap());
    let headers = [format!("Authorization: {}\r\n", bearer(token)), format!("x-intentic-control: {token}\r\n")];
    for header in &headers {
        assert_eq!(status_with(&keyward, "GET /status", header).await, 200);
    }
    keyward.admin(&format!("DELETE /tokens/{id}"), Value::Null).await.ok();
    for header in &headers {
        assert_eq!(status_with(&keyward, "GET /status", header).await, 401);
    }
    assert_eq!(keyward.admin_as(keyward.agent.token.as_deref(), "GET /me", Value::Null).await.status, 401);
}

#[tokio::test]
async fn schemathesis_finds_no_server_error_and_no_breach_of_the_schema() {
    let keyward = Home::new(&allow_all()).without_library_logs().settings("approvals.hold = '100ms'").serve().await;
    let authorization = format!("Authorization: {}", bearer(keyward.home.read("state/owner.token").trim()));
    let checks = "not_a_server_error,response_schema_conformance,status_code_conformance,content_type_conformance";
    let mut fuzzer = command(python().replace("bin/python", "bin/schemathesis"), &keyward.home.workdir());
    fuzzer.env("SCHEMATHESIS_TELEMETRY", "false");
    fuzzer.args(["run", &format!("http://{}/openapi.json", keyward.server.admin), "--header", &authorization]);
    fuzzer.args(["--checks", checks, "--exclude-path", "/events", "--phases", "examples,fuzzing"]);
    // They take no input, and would replace the keys of the server under test.
    fuzzer.args(["--exclude-path", "/key/rotate", "--exclude-path", "/ca/rotate"]);
    fuzzer.args(["--max-examples", "10", "--seed", "7", "--suppress-health-check", "all", "--no-shrink", "--no-color"]);
    let output = tokio::time::timeout(Duration::from_secs(60), fuzzer.output()).await.unwrap().unwrap();
    let printed = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&printed));
}
