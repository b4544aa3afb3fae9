//! What goes to a token endpoint, and where its answers may go.

use http::Response;

use super::issuer::{Issuer, client, token};
use super::{connection, entry, oauth2, presented, set_client, start, unavailable};
use crate::support::*;

#[tokio::test]
async fn a_client_gets_one_token_on_first_use_and_answers_are_scrubbed_of_it() {
    let keys = ", scopes = ['read', 'write'], resource = 'https://api.test/v1?a=b&c', audience = 'crm'";
    let (mut issuer, origin, keyward) = start(&oauth2(keys)).await;
    assert_eq!(entry(&keyward).await["status"], "connected");
    assert!(issuer.fetches().await.is_empty());

    for version in VERSIONS {
        let call = get("/").over(version).header("authorization", bearer(&keyward.agent.env["CLIENT"]));
        assert_eq!(keyward.agent.send(call).await.ok().text(), bearer(&mask(&token(1)["Bearer ".len()..])));
        assert_eq!(origin.last().authorization(), token(1));
    }
    let requests = issuer.requests("/token").await;
    let expected = json!({
        "grant_type": "client_credentials", "scope": "read write",
        "resource": "https://api.test/v1?a=b&c", "audience": "crm",
    });
    assert_eq!((requests.len(), &requests[0]["sent"]), (1, &expected));
}

/// Authlib, like many servers, reads `%20` there as a space, but not `+`.
#[tokio::test]
async fn a_space_in_a_clients_id_or_secret_survives_basic() {
    let (_issuer, origin, keyward) = start(&oauth2("")).await;
    set_client(&keyward, json!({"CLIENT_ID": "two words", "CLIENT_SECRET": format!("{OTHER_SECRET} two+words")})).await;
    assert_eq!(presented(&keyward, &origin).await, token(1));
}

#[tokio::test]
async fn a_refused_client_is_not_tried_again_until_its_secret_or_policy_changes() {
    let (mut issuer, origin, keyward) = start(&oauth2(", client_auth = 'post'")).await;
    unavailable(&keyward).await;
    // Any other failure would be tried again by now.
    pause(1300).await;
    assert_contains(&unavailable(&keyward).await, "invalid_client");
    assert_eq!(issuer.fetches().await, ["invalid_client"]);
    origin.assert_never_dialled();

    set_client(&keyward, client("post")).await;
    assert_eq!(presented(&keyward, &origin).await, token(1));
    keyward.set_policy(&oauth2(", client_auth = 'post', scopes = ['less']")).await;
    assert_eq!(presented(&keyward, &origin).await, token(2));
    assert_eq!(issuer.requests("/token").await[2]["sent"]["scope"], "less");

    keyward.admin("DELETE /secrets/CLIENT", Value::Null).await.ok();
    unavailable(&keyward).await;
}

#[tokio::test]
async fn a_route_gets_the_token_in_place_of_the_secret() {
    let route = "routes = [{ paths = '/legacy', auth = { headers = { X-Token = 'token {secret}' } } }]";
    let (_issuer, origin, keyward) = start(&(oauth2("") + route)).await;

    keyward.agent.get("/legacy").await.ok();
    assert_eq!(origin.last().header("x-token"), Some(&*token(1).replace("Bearer", "token")));
}

#[tokio::test]
async fn a_denied_request_fetches_nothing_and_the_placeholder_gets_nothing_elsewhere() {
    let rest = "guard = 'off'\nrules = [{ paths = '/no', action = 'deny' }]\n[egress]\ndefault = 'allow'";
    let (mut issuer, origin, keyward) = start(&(oauth2("") + rest)).await;
    keyward.agent.get("/no").await.denied();
    assert!(issuer.fetches().await.is_empty());
    presented(&keyward, &origin).await;

    let placeholders: Vec<_> = keyward.agent.env.values().filter(|value| value.contains("placeholder")).collect();
    assert!(!placeholders.is_empty());
    for placeholder in placeholders {
        for url in ["https://other.test/", "https://id.api.test/token"] {
            keyward.agent.send(get(url).header("authorization", bearer(placeholder))).await.denied();
        }
    }
    assert_eq!((origin.seen().len(), issuer.fetches().await.len()), (1, 1));
}

#[tokio::test]
async fn a_policy_that_hands_over_the_secret_is_refused() {
    let forms = [oauth2(""), connection("gcp = {}"), connection("mtls = {}")];
    for policy in forms {
        Home::new(&policy).cli(&["check"]).await.ok();
        assert_contains(&Home::new(&(policy + "delivery = 'raw'")).cli(&["check"]).await.failed(), "main.toml");
    }
}

#[tokio::test]
async fn an_answer_without_a_usable_token_is_refused_and_never_quoted() {
    let answers = [
        (400, json!({"error": "invalid_request", "error_description": SECRET}).to_string()),
        (400, json!({"error": SECRET}).to_string()),
        (500, format!("<h1>{SECRET}</h1>")),
        (200, format!("{{\"access_token\": \"{SECRET}")),
        (200, json!(SECRET).to_string()),
        (200, json!({"token": SECRET}).to_string()),
        (200, json!({"access_token": "", "id_token": SECRET}).to_string()),
        (200, json!({"access_token": format!("{SECRET}\r\nX-Added: 1"), "token_type": "Bearer"}).to_string()),
        (307, SECRET.to_owned()),
    ];
    let (origin, count) = (Origin::start().await, answers.len());
    let endpoint = Origin::answering(Speaks::Http1, move |seen| {
        let (status, body) = answers[seen.target[1..].parse::<usize>().unwrap()].clone();
        let response = Response::builder().status(status).header("location", "https://other.test/token");
        response.header("content-type", "application/json").body(full(body)).unwrap()
    })
    .await;
    let policy = |case| {
        let auth = format!("oauth2.token_url = 'https://id.api.test/{case}'");
        connection(&auth)
            .replace("connections.api", &format!("connections.c{case}"))
            .replace("'api.", &format!("'c{case}.api."))
    };
    let home = Home::new(&(0..count).map(policy).collect::<String>()).reaching(origin.addr);
    let keyward = home.resolving("id.api.test:443", endpoint.addr).serve().await;
    set_client(&keyward, client("basic")).await;

    for case in 0..count {
        keyward.agent.get(&format!("https://c{case}.api.test/")).await.refused(503, "secret_unavailable");
    }
    keyward.admin("GET /secrets/inventory", Value::Null).await.ok();
    assert_eq!(endpoint.seen().len(), count);
    origin.assert_never_dialled();
}

#[tokio::test]
async fn a_hanging_endpoint_stalls_no_other_subject_and_is_given_up() {
    let plain = "[connections.plain]\nhosts = 'other.test'\nsecret = 'API_KEY'\ndefault = 'allow'\n";
    let twin = connection("oauth2.token_url = 'https://twin.api.test/token'");
    let twin = twin.replace("connections.api", "connections.twin").replace("'api.test'", "'pinned.test'");
    let (issuer, origin, mut silent) = (Issuer::start().await, Origin::start().await, RawOrigin::start().await);
    let home = issuer.home(origin.addr, &format!("{plain}{twin}{}", oauth2("")));
    let keyward = home.resolving("twin.api.test:443", silent.addr).serve().await;
    set_client(&keyward, client("basic")).await;

    let stalled: Vec<_> = (0..8).map(|_| keyward.agent.begin(get("https://pinned.test/"))).collect();
    let _unanswered = silent.request().await;
    promptly(async {
        keyward.agent.get("https://other.test/").await.ok();
        assert_eq!(presented(&keyward, &origin).await, token(1));
        entry(&keyward).await;
    })
    .await;
    for request in stalled {
        request.reply().await.refused(503, "secret_unavailable");
    }
    assert_eq!(silent.connections(), 1);
}

#[tokio::test]
async fn a_token_endpoint_at_a_private_address_needs_allow_private() {
    let answer = json!({"access_token": OTHER_SECRET, "token_type": "bearer"}).to_string();
    let endpoint = Origin::answering(Speaks::Http1, move |_| Response::new(full(answer.clone()))).await;
    let (origin, addr) = (Origin::start().await, endpoint.addr);
    let policy = connection(&format!("oauth2.token_url = 'https://{addr}/token'"));
    let keyward = Keyward::start(origin.addr, &policy).await;
    set_client(&keyward, client("basic")).await;

    assert_contains(&unavailable(&keyward).await, "address");
    endpoint.assert_never_dialled();

    keyward.set_policy(&format!("{policy}allow_private = ['{addr}']")).await;
    eventually("the token", async || (keyward.agent.get("/").await.status == 200).then_some(())).await;
    assert_eq!(origin.last().authorization(), bearer(OTHER_SECRET));
}

#[tokio::test]
async fn the_client_secret_never_goes_to_an_unverified_endpoint() {
    let endpoint = Origin::speaking(Speaks::Untrusted).await;
    let keyward = Keyward::start(endpoint.addr, &oauth2("")).await;
    set_client(&keyward, client("basic")).await;

    assert_contains(&unavailable(&keyward).await, "TLS");
    assert!(endpoint.seen().is_empty());
}
