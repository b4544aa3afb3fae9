//! The Leases page.

use super::*;

#[tokio::test]
async fn an_issuer_revokes_a_lease_after_confirming() {
    let (_origin, keyward) = start(&allow_all()).await;
    let doomed = keyward.lease(json!({"agent": "default", "labels": {"job": "nightly"}})).await;
    let page = Page::of(&keyward, &keyward.token_for("issuer", None).await, "").await;
    let (row, dialog) = (page.by_id(doomed.lease_id()), page.any("dialog"));
    row.shows("job=nightly").await;
    assert_eq!(page.choice("Stop").count().await, 0);

    row.button("Revoke").click().await;
    dialog.button("Cancel").click().await;
    dialog.goes().await;
    doomed.get("/").await.ok();

    row.button("Revoke").click().await;
    dialog.button("Revoke").click().await;
    row.goes().await;
    assert_eq!(doomed.get_absolute("http://api.test/").await.status, 407);
    keyward.agent.get("/").await.ok();
}

#[tokio::test]
async fn the_kill_switch_stops_one_agent_or_all_until_they_are_resumed() {
    let (_origin, keyward) = start(&format!("{}[agents.scout]", allow_all())).await;
    let scout = keyward.lease(json!({"agent": "scout"})).await;
    let passing = async || [scout.get("/").await.status == 200, keyward.agent.get("/").await.status == 200];
    let page = Page::owners(&keyward, "leases").await;

    page.by_id(scout.lease_id()).button("Stop agent").click().await;
    page.any("dialog").button("Stop agent").click().await;
    page.by_id(scout.lease_id()).shows("Stopped").await;
    assert_eq!(passing().await, [false, true]);
    page.button("Resume").click().await;
    page.button("Resume").goes().await;
    assert_eq!(passing().await, [true, true]);

    page.button("Stop all agents").click().await;
    page.any("dialog").button("Stop all agents").click().await;
    let banner = page.any("alert").with("All agents are stopped");
    banner.appears().await;
    assert_eq!(passing().await, [false, false]);
    page.link("Changes").click().await;
    page.role("heading", "Changes").appears().await;
    page.shows("agent:scout").await;
    banner.button("Resume").click().await;
    banner.goes().await;
    assert_eq!(passing().await, [true, true]);
}
