//! Who sees each view, and the calls of the admin API that the console relies on.

use tokio::net::TcpStream;

use super::sessions::Session;
use super::*;

#[tokio::test]
async fn every_view_admits_its_roles_and_no_others() {
    let (_origin, keyward) = start(&api(&format!("default = 'allow'\ngate = {{ approvers = ['{ONCALL}'] }}"))).await;
    let question = keyward.ask(&keyward.agent, post("/a", "x")).await;
    keyward.records(1).await;
    let first_record = format!("activity/{}", keyward.home.read("state/audit.jsonl").find('\n').unwrap() + 1);
    let views = [
        ("home", "owner member issuer"),
        ("approvals", "owner member"),
        (&format!("approvals/{}", id(&question)), "owner member"),
        (&format!("approvals/{}/body", id(&question)), "owner member"),
        ("activity", "owner"),
        (&first_record, "owner"),
        ("access", "owner member"),
        ("secrets", "owner member"),
        ("leases", "owner issuer"),
        ("changes", "owner"),
    ];
    let relay = keyward.token_for("relay", None).await;
    for role in ["owner", "member", "issuer"] {
        let session = Session::of(&keyward, &keyward.token_for(role, Some(ONCALL)).await).await;
        let home = session.call(&keyward, "GET /console/view/home").await.text();
        for (view, admitted) in views {
            let (line, is_admitted) = (format!("GET /console/view/{view}"), admitted.contains(role));
            assert_eq!(
                session.call(&keyward, &line).await.status,
                if is_admitted { 200 } else { 403 },
                "{view}, {role}"
            );
            if PAGES.contains(&view) {
                assert_eq!(home.contains(&format!("href=\"/console/{view}\"")), is_admitted, "{view}, {role}");
            }
            assert_eq!(keyward.admin_as(None, &line, Value::Null).await.status, 401, "{view}");
            assert_eq!(keyward.admin_as(Some(&relay), &line, Value::Null).await.status, 403, "{view}");
        }
    }
}

#[tokio::test]
async fn a_members_views_show_nothing_of_another_org() {
    let (_origin, keyward) = start(ORGS).await;
    keyward.set_secret("ZEBRA_KEY", OTHER_SECRET).await;
    let bot = keyward.lease(json!({"agent": "zebra_bot", "conversationId": "zebra-chat"})).await;
    let question = keyward.ask(&bot, post("/zebra", "zebra")).await;
    bot.send(wish("ZEBRA_WISH", "zebra")).await;
    let outsider = Session::of(&keyward, &member_of(&keyward, "acme").await).await;
    let insider = Session::of(&keyward, &member_of(&keyward, "zebra").await).await;

    for view in [
        "home",
        "approvals",
        &format!("approvals/{}", id(&question)),
        &format!("approvals/{}/body", id(&question)),
        "secrets",
        "secrets?q=key",
        "access",
        "access?find=e",
        "access?connector=forge",
        "access?scope=instance",
        "access?scope=org:zebra",
        "access?scope=agent:zebra_bot&connector=forge",
        "access?resource=zebra_book",
    ] {
        let line = format!("GET /console/view/{view}");
        assert_contains(&insider.call(&keyward, &line).await.ok().text().to_lowercase(), "zebra");
        let seen = outsider.call(&keyward, &line).await;
        assert!([200, 404].contains(&seen.status), "{view}: {seen:?}");
        assert_lacks(&seen.text(), "zebra");
        assert_lacks(&seen.text(), "(1) ");
    }
    let above = outsider.call(&keyward, "GET /console/view/access?scope=instance&connector=forge").await;
    assert_lacks(&above.text(), "zebra");
}

#[tokio::test]
async fn a_member_sets_and_removes_only_the_rows_of_their_own_org() {
    let common = "[resources.common]\nconnector = 'forge'\nscope = 'instance'\npaths = '/common'
        access = { 'org:acme' = 'read', 'org:zebra' = 'read' }";
    let (_origin, keyward) = start(&format!("{ORGS}{common}")).await;
    let member = member_of(&keyward, "acme").await;
    let set = async |resource: &str, scope: &str, mode: Option<&str>| {
        let (method, body) = mode.map_or(("DELETE", Value::Null), |mode| ("PUT", json!({"mode": mode})));
        keyward.admin_as(Some(&member), &format!("{method} /resources/{resource}/access/{scope}"), body).await.status
    };
    let rows = async |resource: &str| {
        keyward.admin(&format!("GET /resources/{resource}"), Value::Null).await.ok().json()["access"].clone()
    };

    let at_once = tokio::join!(set("book", "team:research", Some("write")), set("book", "agent:scout", Some("none")));
    assert_eq!(at_once, (200, 200));
    assert_eq!(set("book", "org:acme", None).await, 200);
    assert_eq!(set("common", "team:research", Some("read")).await, 200);

    for (resource, scope, mode, status) in [
        ("book", "org:zebra", Some("read"), 404),
        ("book", "instance", Some("read"), 403),
        ("book", "team:research", Some("none"), 422),
        ("book", "nonsense", Some("read"), 422),
        ("common", "org:zebra", None, 404),
        ("zebra_book", "org:acme", Some("read"), 404),
        ("unknown", "org:acme", Some("read"), 404),
    ] {
        assert_eq!(set(resource, scope, mode).await, status, "{resource}, {scope}, {mode:?}");
    }
    assert_eq!(rows("book").await, json!({"team:research": "write", "agent:scout": "none"}));
    assert_eq!(rows("common").await, json!({"org:acme": "read", "org:zebra": "read", "team:research": "read"}));
    assert_eq!(rows("zebra_book").await, json!({"org:zebra": "read"}));
}

#[tokio::test]
async fn the_event_stream_leaves_refusals_out_if_asked_to() {
    let (_origin, keyward) = start(&api(RULES)).await;
    for (query, has_refusal) in [("", true), ("?refusals=false", false)] {
        let mut events = Wire::new(TcpStream::connect(keyward.server.admin).await.unwrap());
        events
            .request(&format!("GET /events{query}"), &[&format!("Authorization: {}", bearer(&owner(&keyward)))])
            .await;
        events.head().await;

        let path = format!("/refused-{has_refusal}");
        keyward.agent.send(request("DELETE", &path)).await.denied();
        keyward.record(&path).await;
        if has_refusal {
            assert_contains(&events.until(&path).await, "request.refused");
        }
        keyward.ask(&keyward.agent, post("/the-end", query)).await;
        assert_lacks(&events.until("/the-end").await, "request.refused");
    }
}

#[tokio::test]
async fn a_secret_that_must_not_overwrite_is_stored_only_under_a_free_name() {
    let (origin, keyward) = start(&allow_all()).await;
    let add = async |key: &str| {
        keyward.admin("POST /secrets", json!({"key": key, "value": OTHER_SECRET, "overwrite": false})).await.status
    };

    assert_eq!(add("API_KEY").await, 409);
    keyward.agent.get("/").await.ok();
    assert_eq!(origin.last().authorization(), bearer(SECRET));
    let mut statuses = futures_util::future::join_all((0..4).map(|_| add("FREE_KEY"))).await;
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 409, 409, 409]);
}
