//! The Secrets page.

use super::*;

/// Not the canaries, since the tests read them back.
const FIRST: &str = "first-value-0c1d2e3f";
const SECOND: &str = "second-value-4a5b6c7d";

async fn stored(keyward: &Keyward, key: &str) -> Reply {
    keyward.admin("POST /secrets/reveal", json!({"key": key})).await
}

async fn assert_page_lacks(page: &Page, value: &str) {
    let fields = "[...document.querySelectorAll('input')].map(field => field.value)";
    assert_lacks(&page.eval(&format!("[document.documentElement.outerHTML, {fields}]")).await.to_string(), value);
}

#[tokio::test]
async fn a_secret_is_added_replaced_revealed_and_removed() {
    let (origin, keyward) = start(&allow_all().replace("API_KEY", "NEW_KEY")).await;
    let page = Page::owners(&keyward, "secrets").await;
    let (row, dialog) = (page.by_id("subject-NEW_KEY"), page.any("dialog"));
    let add = async |value: &str| {
        page.field("Name").fill("NEW_KEY").await;
        page.field("Value").fill(value).await;
        page.button("Add secret").click().await;
    };
    let attached = async || {
        keyward.agent.get("/").await.ok();
        origin.last().authorization().to_owned()
    };

    add(FIRST).await;
    row.button("Replace").appears().await;
    assert_page_lacks(&page, FIRST).await;
    add("a-careless-second-add").await;
    page.any("status").shows("stored already").await;
    assert_eq!(attached().await, bearer(FIRST));

    row.button("Replace").click().await;
    dialog.field("New value").fill(SECOND).await;
    dialog.button("Store").click().await;
    dialog.goes().await;
    assert_eq!(attached().await, bearer(SECOND));
    assert_page_lacks(&page, SECOND).await;

    row.button("Reveal").click().await;
    dialog.shows(SECOND).await;
    dialog.button("Close").click().await;
    page.css("pre").with(SECOND).call(json!(["waitFor", {"state": "detached"}])).await;
    assert_page_lacks(&page, SECOND).await;

    row.button("Remove").click().await;
    dialog.button("Remove").click().await;
    row.button("Remove").goes().await;
    assert_eq!(stored(&keyward, "NEW_KEY").await.status, 404);
    assert_ne!(keyward.agent.get("/").await.status, 200);
    page.link("Changes").click().await;
    page.shows("revealed").await;
}

#[tokio::test]
async fn one_variable_of_a_bundle_is_replaced_and_a_pasted_key_keeps_its_lines() {
    let (_origin, keyward) = start("").await;
    let bundle = json!({"key": "APP", "variables": {"USER": FIRST, "PEM": "not-yet-a-key"}});
    keyward.admin("POST /secrets", bundle).await.ok();
    let page = Page::owners(&keyward, "secrets").await;
    let (dialog, pem) = (page.any("dialog"), rcgen::KeyPair::generate().unwrap().serialize_pem());
    // The clipboard is the whole browser's, and another test copies to it.
    let paste = async |field: Page| {
        field.click().await;
        let script = format!(
            "const clipboardData = new DataTransfer();
            clipboardData.setData('text/plain', {});
            document.activeElement.dispatchEvent(new ClipboardEvent('paste', {{ clipboardData, bubbles: true }}))",
            json!(pem)
        );
        page.eval(&script).await;
    };

    page.by_id("subject-APP").button("Replace").click().await;
    paste(dialog.field("PEM")).await;
    dialog.button("Store").click().await;
    dialog.goes().await;
    let variables: Value = stored(&keyward, "APP").await.ok().json()["value"].as_str().unwrap().parse().unwrap();
    assert_eq!(variables, json!({"USER": FIRST, "PEM": pem}));

    page.field("Name").fill("SIGNING_KEY").await;
    paste(page.field("Value")).await;
    page.button("Add secret").click().await;
    page.by_id("subject-SIGNING_KEY").appears().await;
    assert_eq!(stored(&keyward, "SIGNING_KEY").await.ok().json()["value"], pem);
    assert_page_lacks(&page, pem.lines().nth(1).unwrap()).await;
}

/// The canary check makes the assertion.
#[tokio::test]
async fn no_view_holds_a_value() {
    let origin = Origin::echoing(Speaks::Http1).await;
    let policy = api(&format!("{RULES}\n[secrets.PAIR]\nhosts = ['other.test']\ngrants = ['instance']"));
    let keyward = Home::new(&policy).reaching(origin.addr).settings("approvals.hold = '10ms'").serve().await;
    let bundle = json!({"key": "PAIR", "variables": {"USER": OTHER_SECRET, "PASSWORD": AWKWARD_SECRET}});
    keyward.admin("POST /secrets", bundle).await.ok();
    let agent = keyward.env(&[]).await;
    agent.get("/echo").await.ok();
    let question = keyward.ask(&agent, post("/a", "x").header("authorization", bearer(&agent.env["API_KEY"]))).await;
    keyward.records(2).await;

    let (card, body) = (format!("approvals/{}", id(&question)), format!("approvals/{}/body", id(&question)));
    let first_record = format!("activity/{}", keyward.home.read("state/audit.jsonl").find('\n').unwrap() + 1);
    for view in PAGES.into_iter().chain(["home", &first_record, "access?connector=api", &card, &body]) {
        let markup = keyward.admin(&format!("GET /console/view/{view}"), Value::Null).await.ok().text();
        // Markup would escape the rest of this one.
        assert_lacks(&markup, &AWKWARD_SECRET[..16]);
    }
}
