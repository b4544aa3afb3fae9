//! The Approvals page.

use std::fs;

use super::*;

fn refund(path: &str) -> Call {
    post(path, "amount=5")
}

#[tokio::test]
async fn a_parked_curl_request_appears_live_and_completes_after_a_click() {
    let (origin, keyward) = start_holding(&api(RULES), "50s").await;
    let (page, agent) = (Page::owners(&keyward, "").await, keyward.env(&["--conversation", "chat-1"]).await);
    page.shows("Nothing is waiting").await;

    let approve = async {
        let card = page.card("/refunds");
        for text in ["default wants to POST api.test/refunds with api", "Moves money", "amount", "chat-1"] {
            card.shows(text).await;
        }
        assert_eq!(page.call(json!(["title"])).await, "(1) Approvals · Keyward");
        origin.assert_never_dialled();
        card.choice("Allow once").click().await;
    };
    let (curl, ()) = tokio::join!(agent.run("curl", &["-fsS", "-d", "amount=5", "https://api.test/refunds"]), approve);
    assert_eq!(curl.ok(), "ok");
    assert_eq!((origin.last().authorization(), &origin.last().body[..]), (&*bearer(SECRET), &b"amount=5"[..]));
    page.shows("Nothing is waiting").await;
    assert_eq!(keyward.admin("GET /releases", Value::Null).await.json()["releases"], json!([]));
}

#[tokio::test]
async fn a_longer_yes_stands_for_its_conversation_until_it_is_revoked() {
    let (_origin, keyward) = start(&api(RULES)).await;
    let page = Page::owners(&keyward, "").await;

    for (name, choice, ends) in
        [("brief", "For 15 minutes", "in 15 minutes"), ("lasting", "For the conversation", "in 30 days")]
    {
        let agent = keyward.lease(json!({"agent": "default", "conversationId": name})).await;
        keyward.ask(&agent, refund("/first")).await;
        page.card(&format!("Conversation {name}")).choice(choice).click().await;
        page.by_id("standing").shows(ends).await;
        agent.send(refund("/second")).await.ok();
        agent.send(refund("/third")).await.ok();
        keyward.ask(&keyward.agent, refund("/second")).await;

        page.button("Revoke").click().await;
        page.role("heading", "Standing yeses").goes().await;
        keyward.answer(&keyward.ask(&agent, refund("/fourth")).await, "deny").await.ok();
    }
}

#[tokio::test]
async fn a_note_outlasts_cards_that_come_and_go_and_reaches_the_agent_with_the_no() {
    let (origin, keyward) = start_holding(&api(RULES), "50s").await;
    let (_earlier, earlier) = (keyward.agent.begin(refund("/earlier")), keyward.question().await);
    let (page, pending) = (Page::owners(&keyward, "").await, keyward.agent.begin(refund("/noted")));

    page.card("/noted").field("Note for the agent").click().await;
    page.type_in("Not this").await;
    let _later = keyward.agent.begin(refund("/later"));
    page.card("/later").appears().await;
    keyward.answer(&earlier, "deny").await.ok();
    page.card("/earlier").goes().await;
    page.type_in(" customer").await;
    assert_eq!(page.card("/later").field("Note for the agent").value().await, "");

    page.card("/noted").choice("Deny").click().await;
    assert_contains(&pending.reply().await.refused(403, "approval_denied"), "Not this customer");
    assert_eq!(keyward.question().await["url"], "https://api.test/later");
    origin.assert_never_dialled();
}

#[tokio::test]
async fn keys_answer_only_the_chosen_card_and_none_while_a_note_is_typed() {
    let (_origin, keyward) = start(&api(RULES)).await;
    let mut questions = Vec::new();
    for name in ["one", "two", "three", "four"] {
        let agent = keyward.lease(json!({"agent": "default", "conversationId": name})).await;
        questions.push(keyward.ask(&agent, refund(&format!("/{name}"))).await);
    }
    let page = Page::owners(&keyward, "").await;

    page.type_in("amcd").await;
    page.type_in("jjjkn").await;
    page.type_in("jam and cake").await;
    page.press("Enter").await;
    page.press("Escape").await;
    page.press("Control+a").await;
    page.press("d").await;
    page.card("/two").goes().await;
    let denied = keyward.look_up(&questions[1]).await;
    assert_eq!((&denied["state"], &denied["note"]), (&json!("denied"), &json!("jam and cake")));
    assert_eq!(keyward.questions().await.len(), 3);

    // The choice does not pass to another card by itself, so the first key of each does nothing. Then J
    // goes on where the last card stood.
    for (keys, path) in [("djm", "/three"), ("djka", "/one"), ("djc", "/four")] {
        page.type_in(keys).await;
        page.card(path).goes().await;
    }
    for allowed in [0, 2, 3] {
        assert_eq!(keyward.look_up(&questions[allowed]).await["state"], "allowed");
    }
    let standing = page.by_id("standing");
    standing.shows("in 15 minutes Conversation three").await;
    standing.shows("in 30 days Conversation four").await;
    assert_eq!(standing.button("Revoke").count().await, 2);
}

#[tokio::test]
async fn only_a_person_on_the_gate_releases_it_by_the_page_or_by_a_call_from_it() {
    let (origin, keyward) = start(&api(&format!("default = 'allow'\ngate = {{ approvers = ['{ONCALL}'] }}"))).await;
    let question = keyward.ask(&keyward.agent, get("/gated")).await;
    let (view, line) = (format!("approvals/{}", id(&question)), format!("POST /approvals/{}", id(&question)));

    for (role, says, status) in
        [("member", "There is no such question".into(), 404), ("owner", format!("Only {ONCALL} can allow this"), 403)]
    {
        let page = Page::of(&keyward, &keyward.token_for(role, Some(FINANCE)).await, &view).await;
        page.shows(&says).await;
        assert_eq!(page.choice("Allow").count().await, 0);
        page.type_in("jamc").await;
        for yes in [json!({"decision": "allow"}), json!({"decision": "allow", "by": ONCALL})] {
            assert_eq!(page.fetch(&line, yes).await, status, "{role}");
        }
    }
    assert_eq!(keyward.ask(&keyward.agent, get("/gated")).await["state"], "pending");
    origin.assert_never_dialled();

    let page = Page::of(&keyward, &keyward.token_for("member", Some(ONCALL)).await, "").await;
    page.goto(question["consoleUrl"].as_str().unwrap()).await;
    page.choice("Allow once").appears().await;
    assert_eq!(page.choice("For ").count().await, 0, "a gate for one use has no longer yes");
    page.choice("Allow once").click().await;
    page.card("/gated").shows(&format!("Allowed by {ONCALL}")).await;
    keyward.agent.get("/gated").await.ok();
}

#[tokio::test]
async fn the_exact_body_is_shown_up_to_a_limit_and_downloads_whole() {
    let (_origin, keyward) = start(&api(RULES)).await;
    let filler = "a line of filler\n".repeat(1000);
    let body = [b"start \xff\0 ", filler.as_bytes(), b"middle\n", filler.as_bytes(), b"the tail", &noise(999)].concat();
    keyward.ask(&keyward.agent, post("/upload", body.clone())).await;
    let page = Page::owners(&keyward, "").await;

    page.css("summary").with("Exact body").click().await;
    let exact = page.css("details").with("Exact body");
    for text in [r"start \xff\u{0} a line", "middle", "Only the first 32"] {
        exact.shows(text).await;
    }
    assert_lacks(&exact.text().await, "the tail");
    page.choice("Download all").click().await;
    eventually("the same bytes", async || fs::read(page.download("body.bin")).ok().filter(|saved| *saved == body))
        .await;
}

/// Headless Chromium shows no notifications, and its page always has the focus.
const NOTIFICATIONS: &str = "
    window.notifications = [];
    document.hasFocus = () => false;
    window.Notification = class {
        static permission = 'default';
        static requestPermission = async () => (Notification.permission = 'granted');
        constructor(title, { body }) { notifications.push(Object.assign(this, { title, body })); }
    };";

#[tokio::test]
async fn a_notification_comes_once_it_is_asked_for_and_opens_its_card() {
    let (_origin, keyward) = start(&api(RULES)).await;
    let page = Page::blank(&keyward).await;
    page.call(json!(["addInitScript", NOTIFICATIONS])).await;
    page.goto(&link_for(&keyward, &owner(&keyward)).await).await;
    keyward.ask(&keyward.agent, refund("/unannounced")).await;
    page.card("/unannounced").appears().await;
    assert_eq!(page.eval("notifications").await, json!([]));

    page.button("Notify me").click().await;
    page.button("Notify me").goes().await;
    // Nothing shows when the stream is open, and it does not tell of earlier questions.
    let mut attempts = 0..20;
    let shown = eventually("a notification", async || {
        keyward.ask(&keyward.agent, refund(&format!("/announced/{}", attempts.next().unwrap()))).await;
        pause(300).await;
        Some(page.eval("notifications[0]").await).filter(Value::is_object)
    })
    .await;
    assert_eq!(shown["title"], "default needs an answer");
    let url = shown["body"].as_str().unwrap().strip_prefix("POST https://").unwrap();

    page.eval("notifications[0].onclick()").await;
    page.link("All approvals").appears().await;
    page.any("article").shows(url).await;
    assert_eq!(page.any("article").count().await, 1);
}

#[tokio::test]
async fn a_card_that_is_cut_must_be_opened_before_it_can_be_allowed() {
    let (_origin, keyward) = start(&api(RULES)).await;
    let question = keyward.ask(&keyward.agent, refund(&format!("/{}/transfer", "x".repeat(3000)))).await;
    let page = Page::owners(&keyward, "").await;
    let card = page.card("[cut: ");
    card.shows("Read all of it").await;
    assert_lacks(&card.text().await, "Allow once");

    page.css("a").with("Read all of it").click().await;
    page.card("/transfer").shows("Allow once").await;
    page.type_in("ja").await;
    page.card("/transfer").shows("Allowed").await;
    assert_eq!(keyward.look_up(&question).await["state"], "allowed");
}
