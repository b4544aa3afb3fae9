//! The Access page, and the banner for a policy that does not load.

use super::*;

#[tokio::test]
async fn a_switch_changes_the_next_verdict_and_its_caption_until_it_is_reset() {
    let (_origin, keyward) = start(ORGS).await;
    let scout = keyward.lease(json!({"agent": "scout"})).await;
    let page = Page::of(&keyward, &member_of(&keyward, "acme").await, "access").await;
    page.link("team research").click().await;
    let (forge, write) = (page.by_id("item-forge"), page.by_id("item-forge.write"));
    let is_on = async || page.role("switch", "forge").call(json!(["isChecked"])).await;
    forge.shows("Inherited from org:acme").await;
    assert_eq!(is_on().await, true);
    scout.get("/").await.ok();

    page.role("switch", "forge").click().await;
    forge.shows("Set here").await;
    assert_eq!(is_on().await, false);
    assert_eq!(scout.get("/").await.status, 403);
    page.link("agent scout").click().await;
    forge.shows("Inherited from team:research").await;

    page.link("team research").click().await;
    forge.button("Reset").click().await;
    forge.shows("Inherited from org:acme").await;
    scout.get("/").await.ok();

    page.link("forge").click().await;
    page.role("switch", "forge.write").click().await;
    write.shows("Set here").await;
    forge.shows("1 of 2 tools off").await;
    assert_eq!((scout.get("/").await.status, scout.send(post("/", "")).await.status), (200, 403));
    write.button("Reset").click().await;
    write.button("Reset").goes().await;
    scout.send(post("/", "")).await.ok();
}

#[tokio::test]
async fn the_login_that_is_chosen_goes_with_the_next_request() {
    let own = "[connections.own]\nconnector = 'forge'\nsecret = 'TEAM_KEY'\nscope = 'team:research'";
    let (origin, keyward) = start(&format!("{ORGS}{own}")).await;
    keyward.set_secret("TEAM_KEY", OTHER_SECRET).await;
    let scout = keyward.lease(json!({"agent": "scout"})).await;
    let page = Page::owners(&keyward, "access?scope=agent:scout&connector=forge").await;
    assert_lacks(&page.by_id("logins").text().await, "zebra");

    for (before, after, in_use) in [(OTHER_SECRET, SECRET, "API_KEY In use"), (SECRET, OTHER_SECRET, "TEAM_KEY In use")]
    {
        scout.get("/").await.ok();
        assert_eq!(origin.last().authorization(), bearer(before));
        page.button("Use here").click().await;
        page.by_id("logins").shows(in_use).await;
        scout.get("/").await.ok();
        assert_eq!(origin.last().authorization(), bearer(after));
    }
}

#[tokio::test]
async fn an_edit_of_a_resources_list_holds_for_the_next_request() {
    let (_origin, keyward) = start(ORGS).await;
    let scout = keyward.lease(json!({"agent": "scout"})).await;
    let statuses = async || [scout.get("/book/1").await.status, scout.send(post("/book/1", "")).await.status];
    let page = Page::of(&keyward, &member_of(&keyward, "acme").await, "access").await;
    let (org, agent) = (page.by_id("row-org:acme"), page.by_id("row-agent:scout"));
    page.link("book").click().await;
    assert_eq!(statuses().await, [200, 403]);

    org.button("Write").click().await;
    org.css("[aria-pressed=true]").shows("Write").await;
    assert_eq!(statuses().await, [200, 200]);

    page.role("textbox", "Scope").fill("agent:nobody").await;
    page.button("Add").click().await;
    page.any("status").shows("There is no such scope").await;
    page.role("textbox", "Scope").fill("agent:scout").await;
    page.role("combobox", "Access").select("No access").await;
    page.button("Add").click().await;
    agent.appears().await;
    assert_eq!(statuses().await, [404, 404]);

    agent.button("Reset").click().await;
    agent.goes().await;
    assert_eq!(statuses().await, [200, 200]);
    assert_eq!(keyward.admin("GET /resources/book", Value::Null).await.json()["access"], json!({"org:acme": "write"}));
}

#[tokio::test]
async fn a_banner_stands_while_the_policy_on_disk_does_not_load() {
    let (_origin, keyward) = start(&allow_all()).await;
    let page = Page::owners(&keyward, "access").await;
    let (banner, broken) = (page.any("alert").with("The policy on disk does not load"), api("default = 'perhaps'"));

    keyward.home.write("policies/main.toml", &broken);
    banner.shows("main.toml").await;
    page.role("switch", "api").click().await;
    page.any("status").shows("load").await;
    assert_eq!(keyward.home.read("policies/main.toml"), broken);
    keyward.agent.get("/").await.ok();

    let member = keyward.token_for("member", Some(ONCALL)).await;
    let members = keyward.admin_as(Some(&member), "GET /console/view/access", Value::Null).await.ok().text();
    assert_contains(&members, "does not load");
    assert_lacks(&members, "perhaps");

    keyward.home.write("policies/main.toml", allow_all());
    banner.goes().await;
}
