//! The Activity page.

use super::*;

#[tokio::test]
async fn a_refusal_is_explained_and_its_suggested_rule_allows_the_request_once_saved() {
    let (origin, keyward) = start(&api(RULES)).await;
    let page = Page::owners(&keyward, "activity").await;
    page.shows("No requests in the log").await;
    let calls = || [request("DELETE", "/drafts/old"), get("https://other.test/paper")];
    for call in calls() {
        assert_eq!(keyward.agent.send(call).await.status, 403);
    }
    origin.assert_never_dialled();

    for (number, (call, path)) in calls().into_iter().zip(["/drafts/old", "other.test"]).enumerate() {
        let row = page.by_id("log").css("details").with(path);
        row.css("summary").shows("Refused").await;
        row.css("summary").click().await;
        row.shows("What the policy in force says").await;
        row.shows("The rule that would allow it").await;
        row.button("Copy").click().await;
        page.any("status").shows("Copied").await;

        // The clipboard is the whole browser's, so this reads what was selected for it.
        let rule = page.eval("String(getSelection())").await;
        let version = keyward.status().await["policyVersion"].clone();
        keyward.home.write(&format!("policies/saved{number}.toml"), rule.as_str().unwrap());
        keyward.policy_change(&version).await;
        keyward.agent.send(call).await.ok();
    }
    keyward.agent.send(request("DELETE", "/account")).await.denied();
}

#[tokio::test]
async fn filters_narrow_the_list_and_the_chart_counts_every_request() {
    let (_origin, keyward) = start(&api(&format!("{RULES}\n[agents.scout]"))).await;
    let scout = keyward.lease(json!({"agent": "scout", "conversationId": "chat-1"})).await;
    for _ in 0..52 {
        keyward.agent.get("/plenty").await.ok();
    }
    scout.get("/scouted").await.ok();
    keyward.ask(&scout, post("/asked", "")).await;
    keyward.agent.send(request("DELETE", "/refused")).await.denied();
    assert_eq!(keyward.agent.get("http://other.test/elsewhere").await.status, 403);
    keyward.records(56).await;

    let page = Page::owners(&keyward, "activity").await;
    let rows = page.by_id("log").css("summary");
    let lists = async |count: usize, text: &str| {
        eventually(&format!("{count} rows"), async || (rows.count().await == count).then_some(())).await;
        rows.shows(text).await;
    };
    let totals = "Allowed 53 Asked 1 Refused 2";
    page.shows(totals).await;
    lists(50, "/refused").await;
    page.link("Older").click().await;
    lists(6, "/plenty").await;

    for (field, name, count, text) in [
        ("Agent", "scout", 2, "/scouted"),
        ("Host", "Other.test", 1, "other.test"),
        ("Conversation", "chat-1", 2, "/asked"),
    ] {
        page.field(field).fill(name).await;
        page.button("Filter").click().await;
        lists(count, text).await;
        page.link("Clear").click().await;
        lists(50, "/refused").await;
    }
    page.field("Decision").select("Refused").await;
    lists(2, "other.test").await;
    page.field("Credential").fill("api").await;
    page.press("Enter").await;
    lists(1, "/refused").await;
    for range in ["Day", "Week"] {
        page.link(range).click().await;
        page.css("[aria-current=true]").shows(range).await;
        page.shows(totals).await;
        lists(1, "/refused").await;
    }
    page.field("Agent").fill("def").await;
    page.press("Enter").await;
    page.shows("Nothing matches").await;
}
