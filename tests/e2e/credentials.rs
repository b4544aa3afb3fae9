//! How a connection's credential rides, and where it never goes.

use http::Response;

use crate::support::*;

async fn start(rest: &str) -> (Origin, Keyward) {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &api(&format!("default = 'allow'\n{rest}"))).await;
    (origin, keyward)
}

#[tokio::test]
async fn the_credential_is_attached_with_or_without_its_placeholder() {
    let (origin, keyward) = start("").await;

    for call in [get("/"), get("/").header("authorization", bearer(&keyward.agent.env["API_KEY"]))] {
        keyward.agent.send(call).await.ok();
        assert_eq!(origin.last().authorization(), bearer(SECRET));
    }
}

#[tokio::test]
async fn the_headers_form_sets_each_header() {
    let (origin, keyward) = start("auth = { headers = { X-Key = 'key={secret}', X-Account = 'acme' } }").await;

    keyward.agent.send(get("/").header("x-key", "mine").header("x-key", "also mine")).await.ok();
    let seen = origin.last();
    assert_eq!(seen.header("x-key"), Some(&*format!("key={SECRET}")));
    assert_eq!((seen.header("x-account"), seen.authorization()), (Some("acme"), ""));
}

#[tokio::test]
async fn the_query_form_replaces_its_parameter_and_leaves_the_others_alone() {
    let (origin, keyward) = start("auth = { query = { key = '{secret}' } }").await;
    keyward.set_secret("API_KEY", AWKWARD_SECRET).await;

    keyward.agent.get("/find?q=a+b%2fc&key=mine&k%65y=also-mine").await.ok();
    let target = origin.last().target;
    assert_contains(&target, "q=a+b%2fc");
    let parameters = form_urlencoded::parse(target.split_once('?').unwrap().1.as_bytes());
    let keys: Vec<_> = parameters.filter(|(name, _)| name == "key").map(|(_, value)| value).collect();
    assert_eq!(keys, [AWKWARD_SECRET]);
}

#[tokio::test]
async fn the_path_form_replaces_the_prefix_and_rules_see_what_is_below_it() {
    let (origin, keyward) =
        start("auth = { path = '/bot{secret}' }\nrules = [{ paths = '/logOut', action = 'deny' }]").await;
    let placeholder = &keyward.agent.env["API_KEY"];

    keyward.agent.get(&format!("/bot{placeholder}/getMe?a=1")).await.ok();
    keyward.agent.get(&format!("/bot{placeholder}/logOut")).await.denied();
    assert_eq!(origin.targets(), [format!("/bot{SECRET}/getMe?a=1")]);

    keyward.agent.get("/botSTRANGERS-KEY/getMe").await;
    assert!(origin.targets().iter().all(|target| !target.starts_with("/botSTRANGERS-KEY")));
}

#[tokio::test]
async fn routes_choose_basic_for_git_and_bearer_for_the_api() {
    let routes = "routes = [{ paths = '/*.git/**', auth = { basic = { username = 'git', password = '{secret}' } } }]";
    let (origin, keyward) = start(routes).await;
    let presented = basic("me", &keyward.agent.env["API_KEY"]);

    for (path, expected) in [("/app.git/info/refs", basic("git", SECRET)), ("/user", bearer(SECRET))] {
        keyward.agent.send(get(path).header("authorization", &presented)).await.ok();
        assert_eq!(origin.last().authorization(), expected);
    }
}

#[tokio::test]
async fn a_client_route_keeps_the_token_that_a_registry_gave_out() {
    let (origin, keyward) = start("routes = [{ paths = '/v2/**', auth = 'client' }]").await;

    keyward.agent.send(get("/v2/app/manifests/1").header("authorization", "Bearer short-lived")).await.ok();
    assert_eq!(origin.last().authorization(), "Bearer short-lived");
    keyward.agent.get("/v2/").await.ok();
    assert_eq!(origin.last().authorization(), "");
    keyward.agent.get("/token").await.ok();
    assert_eq!(origin.last().authorization(), bearer(SECRET));
}

#[tokio::test]
async fn a_route_hides_minted_tokens_and_the_real_credential_stands_in_for_them() {
    let origin = Origin::answering(Speaks::Http1, |_| {
        let download = json!({"href": "https://api.test/lfs/1", "header": {"Authorization": bearer(OTHER_SECRET)}});
        let batch = json!({"objects": [{"oid": "1", "actions": {"download": download}}]});
        Response::builder()
            .header("content-type", "application/vnd.git-lfs+json")
            .body(full(batch.to_string()))
            .unwrap()
    })
    .await;
    let policy = api("
        default = 'allow'
        [[connections.api.routes]]
        paths = '/lfs/**'
        auth = { basic = { username = 'git', password = '{secret}' } }
        hide = ['$..header.Authorization']
    ");
    let keyward = Keyward::start(origin.addr, &policy).await;

    let batch = keyward.agent.send(post("/lfs/batch", "{}")).await.ok().json();
    let download = &batch["objects"][0]["actions"]["download"];
    let hidden = download["header"]["Authorization"].as_str().unwrap();
    assert_lacks(hidden, OTHER_SECRET);

    keyward.agent.send(get(download["href"].as_str().unwrap()).header("authorization", hidden)).await.ok();
    assert_eq!(origin.last().authorization(), basic("git", SECRET));
}

#[tokio::test]
async fn placeholders_in_a_body_are_harmless_text() {
    let (origin, keyward) = start("[secrets.WITHHELD]").await;
    let printed_environment = format!("{:?} keyward_WITHHELD_placeholder", keyward.agent.env);

    keyward.agent.send(post("/v1/messages", printed_environment.clone())).await.ok();
    assert_eq!(origin.last().body, printed_environment);
}

#[tokio::test]
async fn a_placeholder_outside_the_declared_slots_is_not_swapped() {
    let (origin, keyward) = start("").await;
    let placeholder = &keyward.agent.env["API_KEY"];
    let target = format!("/{placeholder}?note={placeholder}");

    keyward.agent.send(post(&target, placeholder.clone()).header("user-agent", placeholder)).await.ok();
    let seen = origin.last();
    assert_eq!((&seen.target, seen.header("user-agent")), (&target, Some(&**placeholder)));
    assert_eq!(seen.body, placeholder);
}

#[tokio::test]
async fn the_clients_own_credentials_are_removed() {
    let (origin, keyward) = start("auth = { headers = { X-Key = '{secret}' } }").await;
    let headers =
        ["authorization", "cookie", "x-api-key", "api-key", "private-token", "x-goog-api-key", "x-auth-token"];

    for version in VERSIONS {
        let call = headers.iter().fold(get("/"), |call, name| call.header(name, "strangers-key"));
        keyward.agent.send(call.over(version)).await.ok();
        assert_lacks(&format!("{:?}", origin.last()), "strangers-key");
    }
}

#[tokio::test]
async fn a_key_in_another_place_that_the_service_accepts_is_refused() {
    let (origin, keyward) = start("refuse_keys = ['query:access_token', 'form:token']").await;
    let form = |body: &'static str| post("/", body).header("content-type", "application/x-www-form-urlencoded");

    for call in [get("/?access_token=x"), get("/?a=1&access%5Ftoken=x"), form("a=1&token=x"), form("%74oken=x")] {
        keyward.agent.send(call).await.denied();
    }
    origin.assert_never_dialled();
    keyward.agent.send(form("text=token")).await.ok();
    assert_eq!(origin.last().body, "text=token");
}

#[tokio::test]
async fn trace_is_refused() {
    let (origin, keyward) = start("").await;

    keyward.agent.send(request("TRACE", "/")).await.denied();
    origin.assert_never_dialled();
}

#[tokio::test]
async fn a_final_newline_is_not_part_of_a_secret() {
    let (origin, keyward) = start("").await;

    keyward.home.cli_with_input(&["secret", "set", "API_KEY"], &format!("{OTHER_SECRET}\n")).await.ok();
    keyward.agent.get("/").await.ok();
    assert_eq!(origin.last().authorization(), bearer(OTHER_SECRET));
}

#[tokio::test]
async fn a_missing_secret_forwards_nothing() {
    let (origin, keyward) = start("").await;
    keyward.admin("DELETE /secrets/API_KEY", Value::Null).await.ok();

    let call = get("/").header("authorization", bearer(&keyward.agent.env["API_KEY"]));
    assert_contains(&keyward.agent.send(call).await.refused(503, "secret_unavailable"), "API_KEY");
    assert!(origin.seen().is_empty());
}

#[tokio::test]
async fn the_credential_is_bound_to_its_scheme_and_port() {
    for (url, speaks) in [
        ("http://api.test/", Speaks::ClearText),
        ("http://api.test:443/", Speaks::ClearText),
        ("https://api.test:8443/", Speaks::Http1),
    ] {
        let origin = Origin::speaking(speaks).await;
        let policy = api("default = 'allow'\nguard = 'deny'\n[egress]\ndefault = 'allow'");
        let keyward = Keyward::start(origin.addr, &policy).await;

        keyward.agent.send(get(url).header("authorization", bearer(&keyward.agent.env["API_KEY"]))).await.denied();
        keyward.agent.get(url).await;
        assert!(origin.seen().iter().all(|seen| seen.authorization().is_empty()), "{url}");
    }
}

#[tokio::test]
async fn the_credential_never_goes_to_an_unverified_server() {
    // The origins' certificate does not name the second host.
    for (host, speaks) in [("api.test", Speaks::Untrusted), ("unnamed.test", Speaks::Http1)] {
        let origin = Origin::speaking(speaks).await;
        let keyward = Keyward::start(origin.addr, &allow_all().replace("api.test", host)).await;

        let message = keyward.agent.get(&format!("https://{host}/")).await.refused(502, "upstream_failed");
        assert_contains(&message, "TLS");
        assert!(origin.seen().is_empty());
    }
}

#[tokio::test]
async fn the_placeholder_chooses_between_two_connections_on_one_host() {
    let (origin, keyward) =
        start("[connections.twin]\nhosts = 'api.test'\nsecret = 'TWIN_KEY'\ndefault = 'allow'").await;
    keyward.set_secret("TWIN_KEY", OTHER_SECRET).await;
    let agent = &keyward.agent;
    let presenting = |name: &str| get("/").header("authorization", bearer(&agent.env[name]));

    let tie = agent.get("/").await.denied();
    assert_contains(&tie, "twin");
    let both = agent.send(presenting("API_KEY").header("x-api-key", &agent.env["TWIN_KEY"])).await;
    assert!(both.header("x-keyward-error").is_some());
    origin.assert_never_dialled();

    for (name, secret) in [("API_KEY", SECRET), ("TWIN_KEY", OTHER_SECRET)] {
        agent.send(presenting(name)).await.ok();
        assert_eq!(origin.last().authorization(), bearer(secret));
    }
}
