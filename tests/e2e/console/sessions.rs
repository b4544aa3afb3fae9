//! Sessions and the checks on their requests, without a browser.

use tokio::net::TcpStream;

use super::*;
use crate::bundles::raw;

const HOME: &str = "GET /console/view/home";
const MINUTE: i64 = 60_000;

/// Its two halves, each as a header's line.
pub struct Session {
    cookie: String,
    key: String,
}

impl Session {
    pub async fn of(keyward: &Keyward, token: &str) -> Self {
        let reply = begin(keyward, json!({"token": token})).await.ok();
        Self {
            cookie: format!("Cookie: {}\r\n", reply.header("set-cookie").unwrap().split(';').next().unwrap()),
            key: format!("X-Keyward-Console: {}\r\n", reply.json()["key"].as_str().unwrap()),
        }
    }

    fn headers(&self) -> String {
        format!("{}{}", self.cookie, self.key)
    }

    pub async fn call(&self, keyward: &Keyward, line: &str) -> Reply {
        raw(keyward, line, &self.headers(), "").await
    }

    async fn events(&self, keyward: &Keyward) -> Wire {
        let mut wire = send(keyward, "GET /events", "localhost", &self.headers()).await;
        assert_contains(&wire.head().await, "200 OK");
        wire
    }
}

async fn begin(keyward: &Keyward, proof: Value) -> Reply {
    raw(keyward, "POST /console/session", "X-Keyward-Console: none\r\n", &proof.to_string()).await
}

async fn follow(keyward: &Keyward, link: &str) -> Reply {
    begin(keyward, json!({"link": link.split_once('#').unwrap().1})).await
}

async fn send(keyward: &Keyward, line: &str, host: &str, headers: &str) -> Wire {
    let mut wire = keyward.agent.watched(TcpStream::connect(keyward.server.admin).await.unwrap());
    wire.send(format!("{line} HTTP/1.1\r\nHost: {host}\r\n{headers}Content-Length: 0\r\n\r\n")).await;
    wire
}

/// Brings the end of every link and session closer.
async fn let_pass(keyward: &Keyward, minutes: i64) {
    let update = format!("UPDATE passes SET expires_at = expires_at - {}", minutes * MINUTE);
    if let Some(database) = keyward.home.database() {
        database.execute(&update);
        return;
    }
    let script = "import sqlite3, sys; sqlite3.connect(sys.argv[1], autocommit=True).execute(sys.argv[2])";
    let mut python = command(python(), &keyward.home.workdir());
    run(python.args(["-c", script]).arg(keyward.home.path("state/keyward.db")).arg(update), "").await.ok();
}

#[tokio::test]
async fn pages_assets_views_and_refusals_carry_the_security_headers() {
    let (_origin, keyward) = start("").await;
    let session = Session::of(&keyward, &owner(&keyward)).await;
    let mut replies = vec![raw(&keyward, HOME, "", "").await, begin(&keyward, json!({"token": owner(&keyward)})).await];
    for path in ["", "/secrets", "/approvals/any", "/assets/main.js", "/assets/logo.svg", "/assets/none", "/view/home"]
    {
        replies.push(session.call(&keyward, &format!("GET /console{path}")).await);
    }
    for reply in replies {
        for (name, value) in [
            ("x-frame-options", "DENY"),
            ("x-content-type-options", "nosniff"),
            ("referrer-policy", "no-referrer"),
            ("cache-control", "no-store"),
            ("cross-origin-opener-policy", "same-origin"),
        ] {
            assert_eq!(reply.header(name), Some(value), "{reply:?}");
        }
        let policy = reply.header("content-security-policy").unwrap();
        for directive in ["default-src 'none'", "script-src 'self'", "frame-ancestors 'none'", "base-uri 'none'"] {
            assert_contains(policy, directive);
        }
        let mut sources = policy.split(';').flat_map(|directive| directive.split_whitespace().skip(1));
        assert!(sources.all(|source| ["'self'", "'none'"].contains(&source)), "{policy}");
        assert_eq!(reply.header("access-control-allow-origin"), None);
    }
}

#[tokio::test]
async fn the_cookie_is_http_only_and_strict_and_secure_behind_https() {
    for (settings, more) in [("", ""), ("admin.advertise = 'https://keyward.test'", "; Secure")] {
        let keyward = Home::new("").settings(settings).serve().await;
        let reply = begin(&keyward, json!({"token": owner(&keyward)})).await.ok();
        let (pair, attributes) = reply.header("set-cookie").unwrap().split_once("; ").unwrap();
        assert_eq!(attributes, format!("Max-Age=43200; Path=/; HttpOnly; SameSite=Strict{more}"));

        let kept = std::fs::read_dir(keyward.home.path("state")).unwrap();
        let kept = Vec::from_iter(kept.flat_map(|file| std::fs::read(file.unwrap().path()).unwrap_or_default()));
        let kept = String::from_utf8_lossy(&kept).into_owned() + &keyward.home.log();
        let kept = kept + &keyward.home.database().map(Database::dump).unwrap_or_default();
        for half in [pair.split_once('=').unwrap().1, reply.json()["key"].as_str().unwrap()] {
            assert!(!kept.contains(half), "half of a session is on disk");
        }
    }
}

#[tokio::test]
async fn neither_half_of_a_session_works_without_the_other() {
    let (_origin, keyward) = start("").await;
    let (own, other) = (Session::of(&keyward, &owner(&keyward)).await, Session::of(&keyward, &owner(&keyward)).await);
    let as_token = |half: &str| format!("Authorization: {}", bearer(half.rsplit(['=', ' ']).next().unwrap()));
    let mixed = format!("{}{}", own.cookie, other.key);

    for line in [HOME, "GET /status"] {
        for headers in [&own.cookie, &own.key, &mixed, &as_token(&own.cookie), &as_token(&own.key)] {
            assert_eq!(raw(&keyward, line, headers, "").await.status, 401, "{line} with {headers}");
        }
        own.call(&keyward, line).await.ok();
    }
    for half in [own.cookie.rsplit('=').next(), own.key.rsplit(' ').next()] {
        assert_eq!(begin(&keyward, json!({"link": half.unwrap().trim()})).await.status, 401);
    }
    assert_eq!(own.call(&keyward, "POST /console/links").await.status, 403, "a session must not prolong itself");
}

#[tokio::test]
async fn only_an_address_localhost_and_the_advertised_name_are_served() {
    let keyward = Home::new("").settings("admin.advertise = 'http://keyward.test:8381'").serve().await;
    let headers = Session::of(&keyward, &owner(&keyward)).await.headers();
    let served = ["127.0.0.1:1", "[::1]:8381", "localhost", "LocalHost:8381", "keyward.test:8381"];
    let foreign = ["other.test", "localhost.other.test", "127.0.0.1.other.test:8381", "sub.keyward.test", ""];

    for (hosts, status) in [(served, 200), (foreign, 421)] {
        for host in hosts {
            for line in ["GET /console", "GET /console/assets/main.js", HOME, "GET /status"] {
                assert_eq!(send(&keyward, line, host, &headers).await.reply().await.status, status, "{line} at {host}");
            }
        }
    }
    assert_eq!(send(&keyward, "POST /console/session", "other.test", &headers).await.reply().await.status, 421);
}

#[tokio::test]
async fn a_request_that_another_site_started_is_refused() {
    let (_origin, keyward) = start("").await;
    let headers = Session::of(&keyward, &owner(&keyward)).await.headers();
    let proof = json!({"token": owner(&keyward)}).to_string();

    for (site, status) in [("cross-site", 403), ("same-site", 403), ("none", 403), ("same-origin", 200)] {
        let headers = format!("{headers}Sec-Fetch-Site: {site}\r\n");
        for (line, body) in [(HOME, ""), ("PUT /suspensions/instance", ""), ("POST /console/session", &proof)] {
            assert_eq!(raw(&keyward, line, &headers, body).await.status, status, "{line} from {site}");
        }
    }
    // A form can send no header of its own.
    assert_eq!(raw(&keyward, "POST /console/session", "", &proof).await.status, 403);
}

#[tokio::test]
async fn revoking_a_token_or_signing_out_ends_the_session_and_its_event_stream() {
    let (_origin, keyward) = start(&ask_all()).await;
    let issued = keyward.admin("POST /tokens", json!({"role": "owner"})).await.ok().json();
    let token = issued["token"].as_str().unwrap();
    let (leaving, revoked) = (Session::of(&keyward, token).await, Session::of(&keyward, token).await);
    let (mut first, mut second) = (leaving.events(&keyward).await, revoked.events(&keyward).await);
    let link = link_for(&keyward, token).await;
    let assert_ended = async |session: &Session, events: &mut Wire, path: &str| {
        assert_eq!(session.call(&keyward, HOME).await.status, 401);
        keyward.ask(&keyward.agent, get(path)).await;
        assert_lacks(&String::from_utf8_lossy(&promptly(events.chunked_body()).await), path);
    };

    let reply = leaving.call(&keyward, "DELETE /console/session").await.ok();
    assert_contains(reply.header("set-cookie").unwrap(), "=; Max-Age=0;");
    assert_ended(&leaving, &mut first, "/after-sign-out").await;
    revoked.call(&keyward, HOME).await.ok();

    keyward.admin(&format!("DELETE /tokens/{}", id(&issued)), Value::Null).await.ok();
    assert_ended(&revoked, &mut second, "/after-revoking").await;
    assert_eq!(follow(&keyward, &link).await.status, 401);
}

#[tokio::test]
async fn a_link_lasts_15_minutes_and_a_session_12_hours() {
    let (_origin, keyward) = start("").await;
    let token = owner(&keyward);
    let (early, late) = (link_for(&keyward, &token).await, link_for(&keyward, &token).await);
    let session = Session::of(&keyward, &token).await;

    let_pass(&keyward, 14).await;
    follow(&keyward, &early).await.ok();
    let_pass(&keyward, 1).await;
    assert_eq!(follow(&keyward, &late).await.status, 401);
    let_pass(&keyward, 12 * 60 - 17).await;
    session.call(&keyward, HOME).await.ok();
    let_pass(&keyward, 2).await;
    assert_eq!(session.call(&keyward, HOME).await.status, 401);
}

#[tokio::test]
async fn a_link_that_is_followed_many_times_at_once_signs_one_in() {
    let (_origin, keyward) = start("").await;
    let link = link_for(&keyward, &owner(&keyward)).await;
    let replies = futures_util::future::join_all((0..8).map(|_| follow(&keyward, &link))).await;
    let mut statuses = Vec::from_iter(replies.iter().map(|reply| reply.status));
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 401, 401, 401, 401, 401, 401, 401]);
}

#[tokio::test]
async fn a_session_survives_a_crash() {
    let (_origin, mut keyward) = start("").await;
    let mut session = Session::of(&keyward, &owner(&keyward)).await;
    let port = |keyward: &Keyward| format!("_{}=", keyward.server.admin.port());
    let before = port(&keyward);

    keyward.crash().await;
    // The cookie is named for the port, which only a test's server changes.
    session.cookie = session.cookie.replace(&before, &port(&keyward));
    session.call(&keyward, HOME).await.ok();
}

#[tokio::test]
async fn a_relay_cannot_sign_in_and_nor_can_an_agent() {
    let (_origin, keyward) = start("").await;
    for (token, status) in [(keyward.token_for("relay", None).await, 403), (keyward.agent.token.clone().unwrap(), 401)]
    {
        let reply = begin(&keyward, json!({"token": token})).await;
        assert_eq!((reply.status, reply.header("set-cookie")), (status, None));
    }
}

#[tokio::test]
async fn an_agent_reaches_nothing_of_the_console_even_with_a_session() {
    let (_origin, keyward) = start("").await;
    let session = Session::of(&keyward, &owner(&keyward)).await;
    let proof = json!({"token": owner(&keyward)}).to_string();
    let with_session = |call: Call| {
        session.headers().lines().filter_map(|line| line.split_once(": ")).fold(call, |call, (n, v)| call.header(n, v))
    };
    let internal = |path: &str| format!("http://keyward.internal{path}");

    for path in ["/", "/console", "/console/approvals", "/console/assets/main.js", "/console/view/home", "/tokens"] {
        for call in [get(&internal(path)), with_session(get(&internal(path)))] {
            let reply = keyward.agent.send(call).await;
            assert!([403, 404, 421].contains(&reply.status), "{path}: {reply:?}");
        }
    }
    for path in ["/console/session", "/console/links"] {
        let reply = keyward.agent.send(with_session(post_json(&internal(path), &proof))).await;
        assert!([403, 404, 421].contains(&reply.status), "{path}: {reply:?}");
    }
    let direct = keyward.agent.get_absolute(&format!("http://{}/console", keyward.server.admin)).await;
    assert_eq!(direct.status, 403, "{direct:?}");
}
