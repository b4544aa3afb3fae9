//! `keyward login`, against an authorization server on Authlib.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Stdio;

use http::{Response, Uri};
use rustix::process::Signal;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::process::Child;

use crate::support::*;
use crate::tokens::issuer::{Issuer, client, signed_in, token};
use crate::tokens::{connection, entry, oauth2, presented, set_client, unavailable};

const RESOURCE: &str = "https://api.test/mcp";

/// A run of `keyward login api`. What it prints goes to files, which the canary check reads.
struct Login {
    child: Child,
    errors: PathBuf,
}

impl Login {
    fn start(home: &Home, flags: &[&str]) -> Self {
        let dir = TempDir::new_in(home.workdir()).unwrap().keep();
        let errors = dir.join("errors");
        let mut login = command(env!("CARGO_BIN_EXE_keyward"), &dir);
        login.args(["login", "api"]).args(flags).env("KEYWARD_HOME", home.path("")).stdin(Stdio::piped());
        login.stdout(File::create(dir.join("output")).unwrap()).stderr(File::create(&errors).unwrap());
        Self { child: login.spawn().unwrap(), errors }
    }

    fn printed(&self) -> String {
        fs::read_to_string(&self.errors).unwrap()
    }

    /// Waits for the first whole line that holds `part`.
    async fn line(&mut self, part: &str) -> String {
        eventually(part, async || {
            let (exit, printed) = (self.child.try_wait().unwrap(), self.printed());
            let line = printed.split_inclusive('\n').find(|line| line.contains(part) && line.ends_with('\n'));
            assert!(line.is_some() || exit.is_none(), "login ended:\n{printed}");
            line.map(|line| line.trim().to_owned())
        })
        .await
    }

    /// Opens the printed address, and returns the one to which the issuer sends the browser.
    async fn authorize(&mut self, issuer: &Issuer) -> String {
        authorize(issuer, &self.line("https://id.api.test/authorize?").await).await
    }

    async fn paste(&mut self, line: &str) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).await.unwrap();
    }

    /// Keeps its input open, as a terminal does.
    async fn end(mut self) -> Output {
        let _input = self.child.stdin.take();
        let status = within("login to end", self.child.wait()).await.unwrap();
        Output { code: status.code(), stdout: String::new(), stderr: self.printed() }
    }
}

async fn open(mut wire: Wire, url: &Uri) -> Reply {
    let (target, host) = (url.path_and_query().unwrap(), url.authority().unwrap());
    wire.send(format!("GET {target} HTTP/1.1\r\nHost: {host}\r\n\r\n")).await;
    wire.reply().await
}

async fn authorize(issuer: &Issuer, address: &str) -> String {
    let socket = Wire::new(TcpStream::connect(issuer.addr).await.unwrap());
    let wire = Wire::new(socket.handshake("id.api.test", &PKI.ca, &[]).await.unwrap());
    let reply = open(wire, &address.parse().unwrap()).await;
    reply.header("location").unwrap_or_else(|| panic!("{address}: {reply:?}")).to_owned()
}

async fn call_back(address: &str) -> Reply {
    let url: Uri = address.parse().unwrap();
    assert_eq!(url.host(), Some("127.0.0.1"));
    open(Wire::new(TcpStream::connect(url.authority().unwrap().as_str()).await.unwrap()), &url).await
}

async fn sign_in(home: &Home, issuer: &Issuer, flags: &[&str]) {
    let mut login = Login::start(home, flags);
    call_back(&login.authorize(issuer).await).await.ok();
    login.end().await.ok();
}

/// An origin whose metadata (RFC 9728) says that it is `resource`.
async fn protected(resource: &'static str) -> Origin {
    Origin::answering(Speaks::Http1, move |seen| {
        let response = Response::builder().header("content-type", "application/json");
        let metadata = json!({
            "resource": resource, "authorization_servers": ["https://id.api.test"],
            "scopes_supported": ["read", "list"],
        });
        let response = match &*seen.target {
            "/.well-known/oauth-protected-resource/mcp" => response.body(full(metadata.to_string())),
            _ => response.status(if seen.authorization().is_empty() { 401 } else { 200 }).body(full("{}")),
        };
        response.unwrap()
    })
    .await
}

fn discovering() -> String {
    connection(&format!("oauth2.resource = '{RESOURCE}'"))
}

async fn start(policy: &str) -> (Issuer, Origin, Keyward) {
    let (issuer, origin) = (Issuer::start().await, protected(RESOURCE).await);
    let keyward = issuer.home(origin.addr, policy).serve().await;
    (issuer, origin, keyward)
}

async fn assert_needs_login(keyward: &Keyward) {
    assert_contains(&unavailable(keyward).await, "keyward login api");
    let listed = entry(keyward).await;
    assert_eq!((&listed["status"], &listed["needsLogin"]), (&json!("missing"), &json!(true)), "{listed}");
}

async fn assert_signed_in(keyward: &Keyward, origin: &Origin) {
    let listed = entry(keyward).await;
    assert!(listed["status"] == "connected" && listed["needsLogin"] != true && listed["problem"].is_null(), "{listed}");
    assert_contains(&presented(keyward, origin).await, "-access-");
}

/// A port for a client's registered address. Where the kernel picks ports, another test could take it first.
fn free_port() -> u16 {
    let is_free = |port: &u16| std::net::TcpListener::bind(SocketAddr::from(([127, 0, 0, 1], *port))).is_ok();
    (0..20).map(|_| fastrand::u16(20_000..30_000)).find(is_free).unwrap()
}

#[tokio::test]
async fn a_real_mcp_server_is_called_after_a_sign_in_that_needs_only_its_address() {
    let (mut issuer, wiki) = Issuer::with_mcp().await;
    let rules = "rules = [{ paths = '/mcp', mcp = { tools = 'search' }, action = 'allow' }]";
    let mut keyward = issuer.home(wiki, &(discovering() + rules)).without_library_logs().serve().await;
    assert_needs_login(&keyward).await;

    sign_in(&keyward.home, &issuer, &[]).await;
    // The server takes only tokens for its own address, so this shows that a refresh names it too.
    keyward.crash().await;
    let calls = json!([["search", {"text": "x"}]]).to_string();
    let printed = keyward.env(&[]).await.run(python(), &[&fixture("mcp_wiki.py"), "client", "auto", &calls]).await;
    assert_contains(&printed.ok(), "x, found with ****");

    let asked = &issuer.requests("/authorize").await[0]["sent"];
    assert_eq!((&asked["resource"], &asked["scope"]), (&json!(RESOURCE), &json!("wiki:read")));
    let fetches = issuer.requests("/token").await;
    assert!(fetches.iter().all(|fetch| fetch["sent"]["resource"] == RESOURCE), "{fetches:?}");
    assert_eq!(issuer.fetches().await, ["ok", "ok"]);
}

#[tokio::test]
async fn a_sign_in_works_without_a_server_and_without_input_and_again_on_another_port() {
    let (mut issuer, origin, mut keyward) = start(&discovering()).await;
    issuer.set(json!({"discovery": "openid-configuration"})).await;
    keyward.server.stop(Signal::TERM).await;

    for _ in 0..2 {
        let mut login = Login::start(&keyward.home, &[]);
        drop(login.child.stdin.take());
        call_back(&login.authorize(&issuer).await).await.ok();
        login.end().await.ok();
    }
    keyward.restart().await;
    assert_signed_in(&keyward, &origin).await;
    assert_eq!(issuer.requests("/authorize").await[0]["sent"]["scope"], "read list");
}

#[tokio::test]
async fn a_callback_with_another_state_is_ignored() {
    let (mut issuer, origin, keyward) = start(&discovering()).await;
    let mut login = Login::start(&keyward.home, &[]);
    let address = login.authorize(&issuer).await;
    let (base, _) = address.split_once("/callback").unwrap();

    // Browsers open sockets that they never use, and ask for icons.
    let _idle = TcpStream::connect(&base["http://".len()..]).await.unwrap();
    let icon = format!("{base}/favicon.ico");
    for stray in [address.replace("state=", "state=x"), address.replace("state=", "other="), icon] {
        assert!(promptly(call_back(&stray)).await.status >= 400, "{stray}");
    }
    assert!(issuer.fetches().await.is_empty());

    call_back(&address).await.ok();
    login.end().await.ok();
    assert_signed_in(&keyward, &origin).await;
}

#[tokio::test]
async fn the_final_address_can_be_pasted() {
    let (mut issuer, origin, keyward) = start(&discovering()).await;
    issuer.set(json!({"metadata": {"token_endpoint_auth_methods_supported": ["client_secret_post"]}})).await;
    let mut login = Login::start(&keyward.home, &[]);
    let address = login.authorize(&issuer).await;

    login.paste("").await;
    login.paste(&format!(" {address}\r")).await;
    login.end().await.ok();
    assert_signed_in(&keyward, &origin).await;
}

#[tokio::test]
async fn a_sign_in_through_the_api_checks_the_state_and_the_issuer_and_ends_once() {
    let (mut issuer, origin, keyward) = start(&discovering()).await;
    let begin = async |issuer: &Issuer| {
        let terms = json!({"connection": "api", "redirectUri": "https://console.corp.example/back"});
        let begun = keyward.admin("POST /logins", terms).await.ok().json();
        let line = format!("POST /logins/{}", begun["id"].as_str().unwrap());
        let address = authorize(issuer, begun["url"].as_str().unwrap()).await;
        (line, address.split_once('?').unwrap().1.to_owned())
    };

    for (from, to) in [("state=", "state=x"), ("state=", "iss=https%3A%2F%2Fother.test&state=")] {
        let (line, query) = begin(&issuer).await;
        let reply = keyward.admin(&line, json!({"callback": query.replace(from, to)})).await;
        assert!((400..500).contains(&reply.status), "{reply:?}");
    }
    assert!(issuer.fetches().await.is_empty());

    let (line, query) = begin(&issuer).await;
    keyward.admin(&line, json!({"callback": query})).await.ok();
    assert_eq!(keyward.admin(&line, json!({"callback": query})).await.status, 404);
    assert_signed_in(&keyward, &origin).await;
}

#[tokio::test]
async fn a_refused_sign_in_fails_and_keeps_the_grant_that_was_there() {
    let (mut issuer, origin, mut keyward) = start(&discovering()).await;
    sign_in(&keyward.home, &issuer, &[]).await;
    issuer.set(json!({"agrees": false})).await;

    let mut login = Login::start(&keyward.home, &[]);
    call_back(&login.authorize(&issuer).await).await;
    assert_contains(&login.end().await.failed(), "denied");
    keyward.crash().await;
    assert_signed_in(&keyward, &origin).await;
}

#[tokio::test]
async fn metadata_of_another_resource_or_issuer_is_refused() {
    let mut issuer = Issuer::start().await;
    for (resource, metadata, reason) in [
        ("https://other.test/mcp", json!({}), "resource"),
        (RESOURCE, json!({"issuer": "https://other.test"}), "issuer"),
        (RESOURCE, json!({"token_endpoint": "http://id.api.test/token"}), "https"),
    ] {
        let origin = protected(resource).await;
        issuer.set(json!({"metadata": metadata})).await;
        let home = issuer.home(origin.addr, &discovering());
        assert_contains(&promptly(Login::start(&home, &[]).end()).await.failed(), reason);
    }
    assert!(issuer.requests("/register").await.is_empty());
}

#[tokio::test]
async fn a_connection_that_cannot_hold_a_sign_in_is_refused_before_anything_is_sent() {
    let origin = Origin::start().await;
    let sourced = discovering() + "[secrets.CLIENT]\nfrom = { env = 'CLIENT' }";
    for (policy, reason) in [(String::new(), "api"), (allow_all(), "oauth2"), (sourced, "from")] {
        let home = Home::new(&policy).reaching(origin.addr);
        assert_contains(&home.cli(&["login", "api"]).await.failed(), reason);
    }
    origin.assert_never_dialled();
}

#[tokio::test]
async fn a_sign_in_with_ones_own_client_and_endpoints_mends_a_revoked_grant() {
    let keys = ", authorize_url = 'https://id.api.test/authorize?access_type=offline', scopes = ['mail']";
    let (mut issuer, origin, mut keyward) = start(&oauth2(keys)).await;
    let port = free_port().to_string();
    issuer.set(json!({"revoked": [0], "redirect_uri": format!("http://127.0.0.1:{port}/callback")})).await;
    set_client(&keyward, signed_in()).await;
    assert_needs_login(&keyward).await;

    sign_in(&keyward.home, &issuer, &["--port", &port]).await;
    assert_signed_in(&keyward, &origin).await;
    keyward.crash().await;
    assert_signed_in(&keyward, &origin).await;

    let requests = issuer.set(json!({})).await;
    let (asked, others): (Vec<_>, Vec<_>) = requests.iter().partition(|request| request["path"] == "/authorize");
    assert_eq!((&asked[0]["sent"]["access_type"], &asked[0]["sent"]["scope"]), (&json!("offline"), &json!("mail")));
    assert!(others.iter().all(|request| request["path"] == "/token"), "{others:?}");
    assert_eq!(others.last().unwrap()["sent"]["grant_type"], "refresh_token");
}

#[tokio::test]
async fn an_access_token_that_comes_alone_is_kept_until_it_ends() {
    let (mut issuer, origin, mut keyward) = start(&discovering()).await;
    issuer.set(json!({"refreshable": false})).await;
    sign_in(&keyward.home, &issuer, &[]).await;
    keyward.crash().await;
    assert_eq!(presented(&keyward, &origin).await, token(1));

    issuer.set(json!({"life": 1})).await;
    sign_in(&keyward.home, &issuer, &[]).await;
    pause(2000).await;
    assert_needs_login(&keyward).await;
    assert_eq!(issuer.fetches().await, ["ok", "ok"]);
}

#[tokio::test]
async fn a_device_shows_its_code_and_polls_at_the_pace_that_it_is_told() {
    let (mut issuer, origin, keyward) = start(&discovering()).await;
    issuer.set(json!({"slow_downs": 1})).await;
    let mut login = Login::start(&keyward.home, &["--device"]);
    login.line("https://id.api.test/activate").await;
    login.line("WDJB-MJHT").await;

    issuer.wait_for_fetches(1).await;
    issuer.set(json!({"device": true})).await;
    login.end().await.ok();
    assert_eq!(issuer.fetches().await, ["slow_down", "ok"]);
    let polls = issuer.requests("/token").await;
    assert!(polls[1]["at"].as_f64().unwrap() - polls[0]["at"].as_f64().unwrap() > 5.9, "{polls:?}");
    assert_signed_in(&keyward, &origin).await;
}

#[tokio::test]
async fn a_device_waits_for_the_user_and_fails_on_a_no() {
    let (mut issuer, _origin, keyward) = start(&connection("oauth2.issuer = 'https://id.api.test'")).await;
    set_client(&keyward, client("basic")).await;
    assert_needs_login(&keyward).await;
    let login = Login::start(&keyward.home, &["--device"]);

    issuer.wait_for_fetches(1).await;
    issuer.set(json!({"device": false})).await;
    assert_contains(&login.end().await.failed(), "denied");
    let polls = issuer.fetches().await;
    assert_eq!([&polls[0], polls.last().unwrap()], ["authorization_pending", "access_denied"]);
    assert!(issuer.requests("/register").await.is_empty());
    assert_needs_login(&keyward).await;
}
