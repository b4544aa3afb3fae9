//! GitHub Apps and Google's accounts, against stand-ins that check what the providers' documentation asks for.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use aws_lc_rs::signature::{KeyPair as _, RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::Response;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::{assert_not_written, connection, presented, unavailable};
use crate::support::*;

static KEY: LazyLock<KeyPair> = LazyLock::new(|| KeyPair::generate(KeySize::Rsa2048).unwrap());

fn pem(label: &str, der: &[u8]) -> String {
    let lines: String = der.chunks(48).map(|chunk| base64(chunk) + "\n").collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}

fn pkcs8(key: &KeyPair) -> String {
    pem("PRIVATE KEY", key.as_der().unwrap().as_ref())
}

/// The form that GitHub hands out. For 2,048 bits, PKCS#8 is this after a head of 26 bytes.
fn pkcs1() -> String {
    pem("RSA PRIVATE KEY", &KEY.as_der().unwrap().as_ref()[26..])
}

/// The header and claims of a JWT that `KEY` signed, if it is valid now and for at most `longest` more seconds.
fn verified(jwt: &str, longest: u64) -> Option<(Value, Value)> {
    let decode = |part: &str| BASE64_URL_SAFE_NO_PAD.decode(part).ok();
    let (signed, signature) = jwt.rsplit_once('.')?;
    let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, KEY.public_key().as_ref());
    key.verify(signed.as_bytes(), &decode(signature)?).ok()?;
    let parse = |part| serde_json::from_slice::<Value>(&decode(part)?).ok();
    let (header, claims) = signed.split_once('.')?;
    let (header, claims) = (parse(header)?, parse(claims)?);
    let (issued, expires) = (claims["iat"].as_u64()?, claims["exp"].as_u64()?);
    (header["alg"] == "RS256" && issued <= now() && (now()..=now() + longest).contains(&expires))
        .then_some((header, claims))
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

fn answer(status: u16, body: Value) -> Response<Body> {
    Response::builder().status(status).header("content-type", "application/json").body(full(body.to_string())).unwrap()
}

fn installation_token() -> String {
    format!("ghs_{OTHER_SECRET}")
}

/// GitHub, whose installation 5678 gives tokens for `life` seconds. Every other path echoes.
async fn github(speaks: Speaks, life: u64) -> Origin {
    Origin::answering(speaks, move |seen| {
        if !seen.target.ends_with("/app/installations/5678/access_tokens") {
            return Response::new(full(seen.authorization().to_owned()));
        }
        if seen.method != "POST" || seen.header("user-agent").is_none() {
            return answer(403, json!({"message": "Request forbidden by administrative rules"}));
        }
        if seen.authorization().strip_prefix("Bearer ").and_then(|jwt| verified(jwt, 600)).is_none() {
            return answer(401, json!({"message": format!("A JSON web token could not be decoded: {SECRET}")}));
        }
        let expiry = humantime::format_rfc3339_seconds(SystemTime::now() + Duration::from_secs(life));
        answer(201, json!({"token": installation_token(), "expires_at": expiry.to_string()}))
    })
    .await
}

fn app_claims(seen: &Seen) -> Value {
    verified(&seen.authorization()["Bearer ".len()..], 600).unwrap().1
}

const OWN_SERVER: &str =
    "github_app = { app_id = 'Iv23liAbc', installation_id = 5678, api_url = 'https://other.test/api/v3' }";

#[tokio::test]
async fn a_github_app_gives_the_api_and_git_a_narrowed_installation_token() {
    let origin = github(Speaks::AsServices, 3600).await;
    let policy = "
        [connections.github]
        connector = 'github'
        secret = 'APP_KEY'
        [connections.github.auth.github_app]
        app_id = 1234
        installation_id = 5678
        repositories = ['app']
        permissions = { contents = 'write' }";
    let keyward = Home::new(policy).standing_in(origin.addr).serve().await;
    keyward.home.cli_with_input(&["secret", "set", "APP_KEY"], &pkcs1()).await.ok();
    let (agent, token) = (keyward.env(&[]).await, installation_token());

    let call = get("https://api.github.com/user").header("authorization", bearer(&agent.env["GH_TOKEN"]));
    agent.send(call).await.ok();
    let echo = agent.get("https://api.github.com/repos/acme/app/pulls").await.ok().text();
    assert_eq!(echo, bearer(&mask(&token)));
    agent.get("https://github.com/acme/app.git/info/refs?service=git-upload-pack").await.ok();
    agent.get("https://api.github.com/app/installations/5678/access_tokens").await.denied();

    let seen = origin.seen();
    let sent: Vec<_> = seen[1..].iter().map(Seen::authorization).collect();
    assert_eq!(sent, [bearer(&token), bearer(&token), basic("x-access-token", &token)]);
    assert_eq!(seen[0].target, "/app/installations/5678/access_tokens");
    let narrowing = json!({"repositories": ["app"], "permissions": {"contents": "write"}});
    assert_eq!(serde_json::from_slice::<Value>(&seen[0].body).unwrap(), narrowing);
    let claims = app_claims(&seen[0]);
    assert_eq!(claims["iss"].to_string().trim_matches('"'), "1234");
    assert!(claims["iat"].as_u64().unwrap() <= now() - 30, "no allowance for GitHub's clock: {claims}");
    assert_not_written(&keyward, &pkcs1());
}

#[tokio::test]
async fn a_github_app_on_ones_own_server_takes_a_pkcs8_key_and_renews_its_token() {
    let origin = github(Speaks::Http1, 2).await;
    let keyward = Keyward::start(origin.addr, &connection(OWN_SERVER)).await;
    keyward.set_secret("CLIENT", &pkcs8(&KEY)).await;

    assert_eq!(presented(&keyward, &origin).await, bearer(&installation_token()));
    let first = &origin.seen()[0];
    assert_eq!((first.header("host"), &app_claims(first)["iss"]), (Some("other.test"), &json!("Iv23liAbc")));
    assert!(matches!(&*first.body, b"" | b"{}"), "{first:?}");

    pause(2100).await;
    presented(&keyward, &origin).await;
    assert_eq!(origin.targets(), ["/api/v3/app/installations/5678/access_tokens", "/"].repeat(2));
    assert_not_written(&keyward, &pkcs8(&KEY));
}

#[tokio::test]
async fn a_github_app_with_a_wrong_key_sends_no_request() {
    let origin = github(Speaks::Http1, 3600).await;
    let keyward = Keyward::start(origin.addr, &connection(OWN_SERVER)).await;
    let elliptic = rcgen::KeyPair::generate().unwrap().serialize_pem();
    for key in [SECRET, &pem("RSA PRIVATE KEY", SECRET.as_bytes()), &elliptic] {
        keyward.set_secret("CLIENT", key).await;
        unavailable(&keyward).await;
    }
    origin.assert_never_dialled();

    keyward.set_secret("CLIENT", &pkcs8(&KeyPair::generate(KeySize::Rsa2048).unwrap())).await;
    assert_contains(&unavailable(&keyward).await, "401");
    pause(1300).await;
    unavailable(&keyward).await;
    assert_eq!(origin.seen().len(), 1);
}

const ACCOUNT: &str = "agent@demo.iam.gserviceaccount.com";

fn form(seen: &Seen) -> BTreeMap<String, String> {
    form_urlencoded::parse(&seen.body).into_owned().collect()
}

/// Google's token endpoint. Every other path echoes.
async fn google(speaks: Speaks) -> Origin {
    Origin::answering(speaks, |seen| {
        if seen.target != "/token" {
            return Response::new(full(seen.authorization().to_owned()));
        }
        let form = form(seen);
        let field = |name| form.get(name).map_or("", String::as_str);
        let is_valid = match field("grant_type") {
            "urn:ietf:params:oauth:grant-type:jwt-bearer" => verified(field("assertion"), 3600).is_some(),
            "refresh_token" => {
                let is_client = [field("client_id"), field("client_secret")] == ["7.apps.example", AWKWARD_SECRET];
                is_client && field("refresh_token") == format!("1//{SECRET}")
            }
            _ => false,
        };
        match is_valid && seen.header("content-type") == Some("application/x-www-form-urlencoded") {
            true => answer(200, json!({"access_token": OTHER_SECRET, "expires_in": 3599, "token_type": "Bearer"})),
            false => answer(400, json!({"error": "invalid_grant"})),
        }
    })
    .await
}

#[tokio::test]
async fn a_google_service_account_asserts_its_scopes_and_subject_to_its_token_uri() {
    let origin = google(Speaks::Http1).await;
    let keyward = Keyward::start(origin.addr, &connection("gcp = {}")).await;
    let file = json!({
        "type": "service_account", "project_id": "demo", "private_key_id": "0a1b", "private_key": pkcs8(&KEY),
        "client_email": ACCOUNT, "client_id": "7", "token_uri": "https://other.test/token",
    });
    keyward.home.cli_with_input(&["secret", "set", "CLIENT"], &format!("{file:#}\n")).await.ok();
    let asserted = async || {
        assert_eq!(keyward.agent.get("/").await.ok().text(), bearer(&mask(OTHER_SECRET)));
        let fetch = origin.seen().into_iter().rfind(|seen| seen.target == "/token").unwrap();
        let (header, mut claims) = verified(&form(&fetch)["assertion"], 3600).unwrap();
        assert_eq!((fetch.header("host"), &header["typ"]), (Some("other.test"), &json!("JWT")));
        assert!(header.get("kid").is_none_or(|id| id == "0a1b"), "{header}");
        let [issued, expires] = ["iat", "exp"].map(|name| claims.as_object_mut().unwrap().remove(name).unwrap());
        assert!(expires.as_u64().unwrap() - issued.as_u64().unwrap() <= 3600);
        claims
    };

    let (scope, audience) = ("https://www.googleapis.com/auth/cloud-platform", &file["token_uri"]);
    assert_eq!(asserted().await, json!({"iss": ACCOUNT, "aud": audience, "scope": scope}));

    keyward.set_policy(&connection("gcp = { scopes = ['openid', 'email'], subject = 'ann@corp.example' }")).await;
    let delegated = json!({"iss": ACCOUNT, "aud": audience, "scope": "openid email", "sub": "ann@corp.example"});
    assert_eq!(asserted().await, delegated);
    assert_not_written(&keyward, &pkcs8(&KEY));
}

#[tokio::test]
async fn a_google_users_default_credentials_are_refreshed_at_googles_own_endpoint() {
    let origin = google(Speaks::ClearText).await;
    let names = ["oauth2.googleapis.com", "storage.googleapis.com"].map(String::from);
    let made = rcgen::generate_simple_self_signed(names).unwrap();
    let builder = ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
    let config = builder.unwrap().with_no_client_auth();
    let config = config.with_single_cert(vec![made.cert.der().clone()], made.signing_key.into()).unwrap();
    let (acceptor, front) = (TlsAcceptor::from(Arc::new(config)), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let home = Home::new("[connections.google]\nconnector = 'google'\nsecret = 'CLIENT'");
    let home = home.resolving("*.googleapis.com:443", front.local_addr().unwrap());
    home.write("origins.pem", made.cert.pem());
    let back = origin.addr;
    tokio::spawn(async move {
        while let Ok((socket, _)) = front.accept().await {
            let mut outer = acceptor.accept(socket).await.unwrap();
            let mut inner = TcpStream::connect(back).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut outer, &mut inner).await });
        }
    });
    let keyward = home.serve().await;
    let list = async || keyward.agent.get("https://storage.googleapis.com/storage/v1/b/demo/o").await;

    for other in [SECRET.to_owned(), json!({"type": "external_account", "audience": SECRET}).to_string()] {
        keyward.set_secret("CLIENT", &other).await;
        list().await.refused(503, "secret_unavailable");
    }
    origin.assert_never_dialled();

    let file = json!({
        "type": "authorized_user", "client_id": "7.apps.example", "client_secret": AWKWARD_SECRET,
        "refresh_token": format!("1//{SECRET}"), "account": "", "universe_domain": "googleapis.com",
    });
    keyward.set_secret("CLIENT", &file.to_string()).await;
    list().await.ok();
    assert_eq!(origin.seen()[0].header("host"), Some("oauth2.googleapis.com"));
    assert_eq!(origin.last().authorization(), bearer(OTHER_SECRET));
}
