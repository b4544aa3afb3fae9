//! Secrets used directly through their placeholders: grants, slots and host guards.

use crate::support::*;

const PLACEHOLDER: &str = "keyward_API_KEY_placeholder";
const EGRESS: &str = "[[egress.rules]]\nhosts = ['api.test', 'other.test']\naction = 'allow'";

async fn start(rest: &str) -> (Origin, Keyward) {
    let origin = Origin::start().await;
    let policy = format!("{EGRESS}\n[secrets.API_KEY]\nhosts = ['api.test']\n{rest}");
    let keyward = Keyward::start(origin.addr, &policy).await;
    (origin, keyward)
}

fn presenting(url: &str) -> Call {
    get(url).header("authorization", bearer(PLACEHOLDER))
}

#[tokio::test]
async fn a_placeholder_is_swapped_in_every_credential_slot() {
    let (origin, keyward) = start("grants = ['instance']\nslots = ['header:X-Custom', 'query:key']").await;
    let agent = &keyward.agent;
    assert_eq!(agent.env["API_KEY"], PLACEHOLDER);

    for name in ["x-api-key", "api-key", "private-token", "x-goog-api-key", "x-auth-token", "x-custom"] {
        agent.send(get("/").header(name, PLACEHOLDER)).await.ok();
        assert_eq!(origin.last().header(name), Some(SECRET));
    }
    let forms: [fn(&str) -> String; 3] = [bearer, |key| basic("me", key), |key| basic(key, "")];
    for form in forms {
        agent.send(get("/").header("authorization", form(PLACEHOLDER))).await.ok();
        assert_eq!(origin.last().authorization(), form(SECRET));
    }
    agent.get(&format!("/?key={PLACEHOLDER}&note={PLACEHOLDER}")).await.ok();
    assert_eq!(origin.last().target, format!("/?key={SECRET}&note={PLACEHOLDER}"));
}

#[tokio::test]
async fn a_secret_is_not_attached_unless_it_is_presented_in_a_slot() {
    let (origin, keyward) = start("grants = ['instance']").await;

    keyward.agent.send(post("/", PLACEHOLDER).header("user-agent", PLACEHOLDER)).await.ok();
    assert_lacks(&format!("{:?}", origin.last()), SECRET);
}

#[tokio::test]
async fn only_a_granted_agent_may_use_a_secret() {
    let (origin, keyward) = start("grants = ['agent:scout']\n[agents.scout]").await;

    assert!(!keyward.agent.env.contains_key("API_KEY"));
    keyward.agent.send(presenting("/")).await.refused(403, "not_granted");
    origin.assert_never_dialled();

    let scout = keyward.env(&["--agent", "scout"]).await;
    assert_eq!(scout.env["API_KEY"], PLACEHOLDER);
    scout.send(presenting("/")).await.ok();
    assert_eq!(origin.last().authorization(), bearer(SECRET));
    assert_contains(&keyward.home.cli(&["env", "--agent", "nobody"]).await.failed(), "nobody");
}

#[tokio::test]
async fn a_narrowed_lease_carries_only_its_subjects() {
    let (origin, keyward) = start("grants = ['instance']\n[secrets.SPARE]\ngrants = ['instance']").await;
    let narrow = keyward.env(&["--only", "SPARE"]).await;

    assert!(narrow.env.contains_key("SPARE") && !narrow.env.contains_key("API_KEY"));
    narrow.send(presenting("/")).await.refused(403, "not_granted");
    origin.assert_never_dialled();
}

#[tokio::test]
async fn off_its_hosts_a_secret_waits_for_a_yes() {
    let (origin, keyward) = start("grants = ['instance']").await;

    let pending = keyward.agent.begin(presenting("https://other.test/"));
    assert_eq!(keyward.question().await["reasons"], json!(["host_guard"]));
    origin.assert_never_dialled();
    keyward.approve().await;
    pending.reply().await.ok();
    assert_eq!(origin.last().authorization(), bearer(SECRET));
}

#[tokio::test]
async fn a_guard_of_deny_refuses_without_asking() {
    let (origin, keyward) = start("grants = ['instance']\nguard = 'deny'").await;

    keyward.agent.send(presenting("https://other.test/")).await.denied();
    origin.assert_never_dialled();
    assert!(keyward.questions().await.is_empty());
}

#[tokio::test]
async fn a_guard_that_is_off_lets_a_secret_go_wherever_egress_allows() {
    let (origin, keyward) = start("grants = ['instance']\nguard = 'off'").await;

    keyward.agent.send(presenting("https://unlisted.test/")).await.denied();
    keyward.agent.send(presenting("https://other.test/")).await.ok();
    assert_eq!(origin.last().authorization(), bearer(SECRET));
}

#[tokio::test]
async fn a_connections_rules_bind_a_secret_that_is_presented_on_its_host() {
    let (origin, keyward) = start(&format!("grants = ['instance']\n{}", api("default = 'deny'"))).await;

    keyward.agent.send(presenting("/")).await.denied();
    origin.assert_never_dialled();
}

#[tokio::test]
async fn secrets_are_set_listed_and_removed_by_name() {
    let keyward = Home::new("").serve().await;
    let home = &keyward.home;

    home.cli_with_input(&["secret", "set", "SPARE"], OTHER_SECRET).await.ok();
    assert_eq!(keyward.admin("GET /secrets", Value::Null).await.ok().json()["keys"], json!(["API_KEY", "SPARE"]));
    assert_contains(&home.cli(&["secret", "list"]).await.ok(), "SPARE");
    home.cli(&["secret", "rm", "SPARE"]).await.ok();
    assert_lacks(&home.cli(&["secret", "list"]).await.ok(), "SPARE");
}

#[tokio::test]
async fn a_bad_secret_is_refused_without_quoting_its_value() {
    let keyward = Home::new("").serve().await;

    for body in [
        json!({"key": "not a name", "value": OTHER_SECRET}),
        json!({"key": "SPARE", "value": [OTHER_SECRET]}),
        json!(OTHER_SECRET),
    ] {
        let reply = keyward.admin("POST /secrets", body).await;
        assert!(matches!(reply.status, 400 | 422) && reply.json()["message"].is_string(), "{reply:?}");
    }
    assert_eq!(keyward.admin("GET /secrets", Value::Null).await.json()["keys"], json!(["API_KEY"]));
}
