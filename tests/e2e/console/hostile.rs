//! What an agent wrote, and a page that it serves on another port.

use http::Response;

use super::*;

const MARKUP: &str = r#""'></pre></bdi><img id=planted src=x onerror=alert(1)><script>alert(2)</script>"#;

/// Puts `text` wherever an agent or its launcher can, and returns the views that then show something.
async fn plant(keyward: &Keyward, text: &str, path: &str) -> Vec<String> {
    let terms = json!({"agent": "default", "conversationId": text, "labels": {"job": text}});
    let agent = keyward.lease(terms).await;
    let header = text.replace(|c: char| c.is_ascii_control(), "");
    for method in ["DELETE", "POST"] {
        let mut wire = agent.wire().await;
        let headers = [&*format!("X-Planted: {header}"), &format!("Content-Length: {}", text.len())];
        wire.request(&format!("{method} {path}"), &headers).await;
        wire.send(text).await;
        assert_eq!(wire.reply().await.status, if method == "POST" { 503 } else { 403 });
    }
    let answered = keyward.question().await;
    keyward.answer_as(&owner(keyward), &answered, json!({"decision": "deny", "note": text})).await.ok();
    let standing = keyward.ask(&agent, request("PUT", "/standing")).await;
    keyward.answer_as(&owner(keyward), &standing, json!({"decision": "allow", "lasts": "15m"})).await.ok();

    let mut wire = agent.wire().await;
    let body = json!({text: text}).to_string();
    let headers = [
        &*format!("X-Planted: {header}"),
        "Content-Type: application/json",
        &format!("Content-Length: {}", body.len()),
    ];
    wire.request(&format!("POST {path}"), &headers).await;
    wire.send(body).await;
    wire.reply().await.refused(503, "approval_pending");
    keyward.ask(&agent, post("/plain", text.to_owned())).await;
    agent.send(wish("WISHED_KEY", text)).await;
    keyward.open_questions(3).await;
    keyward.records(5).await;

    let more = [format!("approvals/{}", id(&answered)), "access?connector=api".into()];
    PAGES.map(String::from).into_iter().chain(more).collect()
}

fn policy() -> String {
    api("rules = [{ name = 'spend', methods = ['POST', 'PUT'], action = 'ask' }]")
}

/// Visits a view, and opens all that is folded in it.
async fn unfold(page: &Page, view: &str) {
    page.visit(view).await;
    page.eval("document.querySelectorAll('details').forEach(details => details.open = true)").await;
    eventually("the details", async || (page.css("[data-loaded]:empty").count().await == 0).then_some(())).await;
}

#[tokio::test]
async fn hostile_text_is_inert_on_every_page() {
    let (_origin, keyward) = start(&policy()).await;
    let text = format!("{MARKUP}\x1b[2J\x07\u{202e}gpj.exe\u{2066}\u{200b}\u{9b}");
    let views = plant(&keyward, &text, "/\"onfocus=alert(3)&lt;b&gt;%3Cb%3E\u{202e}gpj.exe?q=%1B[2J\u{202e}").await;
    let page = Page::owners(&keyward, "").await;

    for view in views {
        unfold(&page, &view).await;
        assert_eq!(page.css("#planted, [onerror], [onfocus], script:not([src])").count().await, 0, "{view}");
        let all = page.eval("document.documentElement.outerHTML").await;
        let raw = all.as_str().unwrap().find(['\x1b', '\x07', '\u{202e}', '\u{2066}', '\u{200b}', '\u{9b}']);
        assert_eq!(raw, None, "{view}: {all}");
        if !view.starts_with("access") && view != "changes" {
            page.shows(&format!(r"{MARKUP}\u{{1b}}[2J\u{{7}}\u{{202e}}gpj.exe")).await;
        }
        if view.starts_with("approvals") || view == "activity" {
            page.shows("/\"onfocus=alert(3)&lt;b&gt;").await;
        }
    }
}

#[tokio::test]
async fn no_page_overflows_a_phones_width_even_with_long_words() {
    let (_origin, keyward) = start(&policy()).await;
    let word = "W".repeat(200);
    keyward.set_secret(&word[..60], OTHER_SECRET).await;
    let book = json!({"connector": "api", "paths": format!("/book/{word}"), "access": {"agent:default": "read"}});
    keyward.admin("PUT /resources/book", book).await.ok();
    let views = plant(&keyward, &word, &format!("/{word}?{word}")).await;
    let email = "somebody.with.a.long.name@a-department.corp.example";
    let page = Page::of(&keyward, &keyward.token_for("owner", Some(email)).await, "").await;
    page.call(json!(["setViewportSize", {"width": 390, "height": 844}])).await;

    let mut wide = Vec::new();
    for view in views.iter().map(String::as_str).chain(["access?resource=book"]) {
        unfold(&page, view).await;
        let width = page.eval("document.documentElement.scrollWidth").await;
        wide.extend((width.as_u64().unwrap() > 390).then(|| format!("{view}: {width}")));
    }
    assert!(wide.is_empty(), "{wide:?}");
}

#[tokio::test]
async fn a_page_on_another_port_cannot_frame_the_console_or_act_through_it() {
    let (origin, keyward) = start(&api(RULES)).await;
    let question = keyward.ask(&keyward.agent, post("/refunds", "")).await;
    let admin = format!("http://{}", keyward.server.admin);
    let markup = format!("<iframe src='{admin}/console'></iframe>");
    let serve =
        move |_: &Seen| Response::builder().header("content-type", "text/html").body(full(markup.clone())).unwrap();
    let stranger = Origin::answering(Speaks::ClearText, serve).await;
    let page = Page::owners(&keyward, "").await;
    let key = page.eval("Object.values(localStorage)[0]").await;

    page.goto(&format!("http://{}/", stranger.addr)).await;
    let frame = page.then(json!(["frames"])).then(json!(["at", 1]));
    assert_eq!(frame.call(json!(["url"])).await, "chrome-error://chromewebdata/");
    assert_eq!(page.eval("localStorage.length").await, 0);

    // The browser must not let it through even with the key.
    let (path, yes) = (format!("/approvals/{}", id(&question)), r#"{"decision": "allow"}"#);
    for (mode, outcome) in [("cors", "blocked"), ("no-cors", "opaque")] {
        let options = json!({
            "method": "POST", "mode": mode, "credentials": "include", "body": yes, "headers": {"X-Keyward-Console": key},
        });
        let script = format!("fetch('{admin}{path}', {options}).then(response => response.type, () => 'blocked')");
        assert_eq!(page.eval(&script).await, outcome);
    }
    // Its server does get the cookie.
    let cookie = format!("Cookie: {}\r\n", stranger.seen()[0].header("cookie").unwrap());
    for headers in [cookie.clone(), format!("{cookie}X-Keyward-Console: none\r\n")] {
        assert_eq!(crate::bundles::raw(&keyward, &format!("POST {path}"), &headers, yes).await.status, 401);
    }
    assert_eq!(keyward.look_up(&question).await["state"], "pending");
    origin.assert_never_dialled();
}
