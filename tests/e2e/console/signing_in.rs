//! Into the console and out of it.

use super::*;

#[tokio::test]
async fn serve_prints_no_link_to_a_log_that_is_collected() {
    for home in [Home::new("").env("JOURNAL_STREAM", "8:1"), Home::new("").settings("audit.output = 'stdout'")] {
        let keyward = home.serve().await;
        let is_greeted =
            async || Some(keyward.home.log()).filter(|log| log.contains("`keyward console` prints a link"));
        assert_lacks(&eventually("the greeting", is_greeted).await, "/console#");
    }
}

#[tokio::test]
async fn the_links_of_serve_and_of_the_console_command_sign_in_once() {
    let (_origin, keyward) = start("").await;
    let printed =
        async || keyward.home.log().split_whitespace().find(|word| word.contains("/console#")).map(String::from);
    let links = [eventually("the server's link", printed).await, keyward.home.cli(&["console"]).await.ok()];
    let page = Page::blank(&keyward).await;

    for link in links {
        page.goto(&link).await;
        page.shows("Nothing is waiting").await;
        assert_eq!(page.eval("location.hash").await, "");
        page.button("Sign out").click().await;
        page.role("heading", "Sign in").appears().await;

        page.goto(&link).await;
        page.any("alert").shows("That link has been used").await;
        page.role("heading", "Sign in").appears().await;
        assert_eq!(page.fetch("POST /tokens", json!({"role": "owner"})).await, 401);
    }
}

#[tokio::test]
async fn a_pasted_token_signs_in_until_sign_out_and_is_not_kept() {
    let (_origin, keyward) = start("").await;
    let (page, token) = (Page::blank(&keyward).await, keyward.token_for("member", Some(ONCALL)).await);
    let sign_in = async |token: &str| {
        page.field("Token").fill(token).await;
        page.button("Sign in").click().await;
    };

    page.goto(&format!("http://{}/", keyward.server.admin)).await;
    sign_in("kwa_unknown").await;
    page.any("alert").shows("That token is unknown").await;
    sign_in(&token).await;
    page.shows(ONCALL).await;
    assert_eq!(page.role("navigation", "Pages").text().await, "Approvals Access Secrets");
    let kept = page.then(json!(["context"])).call(json!(["storageState"])).await;
    assert_lacks(&kept.to_string(), &token);
    assert_eq!(page.eval("[document.cookie, document.querySelector('[name=token]').value]").await, json!(["", ""]));

    page.visit("secrets").await;
    page.button("Sign out").click().await;
    page.role("heading", "Sign in").appears().await;
    assert_lacks(&page.text().await, ONCALL);
    // The session has ended on the server too: its cookie is of no use if it is put back.
    page.then(json!(["context"])).call(json!(["addCookies", kept["cookies"]])).await;
    assert_eq!(page.fetch("POST /explain", json!({})).await, 401);
}
