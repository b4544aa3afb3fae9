//! Client certificates.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::version::{TLS12, TLS13};
use rustls::{HandshakeKind, RootCertStore, ServerConfig, SupportedProtocolVersion};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::{assert_not_written, connection, set_client, unavailable};
use crate::support::*;

const NAMES: [&str; 2] = ["first holder", "second holder"];

fn named(name: &str, is_ca: IsCa) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = is_ca;
    params
}

fn authority(name: &str) -> CertificateParams {
    named(name, IsCa::Ca(BasicConstraints::Unconstrained))
}

static ROOT: LazyLock<CertifiedIssuer<KeyPair>> =
    LazyLock::new(|| CertifiedIssuer::self_signed(authority("Clients"), KeyPair::generate().unwrap()).unwrap());

/// A bundle whose certificate verifies only together with its chain.
fn identity(name: &str) -> Value {
    let middle = CertifiedIssuer::signed_by(authority("Branch"), KeyPair::generate().unwrap(), &ROOT).unwrap();
    let key = KeyPair::generate().unwrap();
    let cert = named(name, IsCa::NoCa).signed_by(&key, &middle).unwrap();
    json!({"CERT": cert.pem() + &middle.pem(), "KEY": key.serialize_pem()})
}

/// An origin that says whom it takes its client for. It closes an HTTP/1.1 connection after `/close`.
async fn ledger(version: &'static SupportedProtocolVersion, alpn: &str, admits_strangers: bool) -> SocketAddr {
    let (provider, mut roots) = (Arc::new(default_provider()), RootCertStore::empty());
    roots.add(ROOT.der().clone()).unwrap();
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let verifier = if admits_strangers { verifier.allow_unauthenticated() } else { verifier };
    let cert = CertificateDer::from_pem_slice(PKI.cert.as_bytes()).unwrap();
    let key = PrivateKeyDer::from_pem_slice(PKI.key.as_bytes()).unwrap();
    let builder = ServerConfig::builder_with_provider(provider).with_protocol_versions(&[version]).unwrap();
    let mut config =
        builder.with_client_cert_verifier(verifier.build().unwrap()).with_single_cert(vec![cert], key).unwrap();
    config.alpn_protocols = vec![alpn.into()];
    let (acceptor, listener) = (TlsAcceptor::from(Arc::new(config)), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let addr = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let Ok(stream) = acceptor.accept(socket).await else { continue };
            let tls = stream.get_ref().1;
            let leaf = tls.peer_certificates().map_or("".into(), |chain| String::from_utf8_lossy(&chain[0]));
            let facts = json!({
                "client": NAMES.into_iter().find(|name| leaf.contains(name)),
                "resumed": tls.handshake_kind() == Some(HandshakeKind::Resumed),
            });
            let is_http2 = tls.alpn_protocol() == Some(b"h2");
            let service = service_fn(move |request: Request<Incoming>| {
                let (mut facts, mut response) = (facts.clone(), Response::builder());
                for name in ["authorization", "x-tenant"] {
                    facts[name] = request.headers().get(name).map(|value| value.to_str().unwrap()).into();
                }
                if request.uri().path() == "/close" && !is_http2 {
                    response = response.header("connection", "close");
                }
                async move { Ok::<_, Infallible>(response.body(full(facts.to_string())).unwrap()) }
            });
            let io = TokioIo::new(stream);
            match is_http2 {
                true => tokio::spawn(http2::Builder::new(TokioExecutor::new()).serve_connection(io, service)),
                false => tokio::spawn(http1::Builder::new().serve_connection(io, service)),
            };
        }
    });
    addr
}

async fn facts(sandbox: &Sandbox, path: &str) -> Value {
    sandbox.get(path).await.ok().json()
}

#[tokio::test]
async fn an_origin_that_demands_a_certificate_gets_the_current_one_with_its_chain() {
    let route = "routes = [{ paths = '/tenant', auth = { headers = { X-Tenant = '{secret.TENANT}' } } }]";
    for alpn in ["http/1.1", "h2"] {
        let keyward = Keyward::start(ledger(&TLS13, alpn, false).await, &(connection("mtls = {}") + route)).await;
        for name in NAMES {
            let mut bundle = identity(name);
            bundle["TENANT"] = SECRET.into();
            set_client(&keyward, bundle.clone()).await;

            let plain = facts(&keyward.agent, "/").await;
            assert_eq!((&plain["client"], &plain["authorization"]), (&json!(name), &Value::Null), "{alpn}");
            let routed = facts(&keyward.agent, "/tenant").await;
            assert!(routed["client"] == name && routed["x-tenant"] == mask(SECRET), "{alpn}: {routed}");
            assert_not_written(&keyward, bundle["KEY"].as_str().unwrap());
        }
        keyward.admin("DELETE /secrets/CLIENT", Value::Null).await.ok();
        unavailable(&keyward).await;
    }
}

#[tokio::test]
async fn no_other_request_shares_a_connection_or_a_session_that_has_a_certificate() {
    let twin = connection("mtls = {}").replace("connections.api", "connections.twin").replace("CLIENT", "TWIN");
    let policy = format!(
        "egress.default = 'allow'\n{}scope = 'agent:default'\n{twin}scope = 'agent:twin'
        [agents.twin]\n[agents.stranger]",
        connection("mtls = {}")
    );
    for (version, alpn) in [(&TLS13, "http/1.1"), (&TLS12, "http/1.1"), (&TLS13, "h2")] {
        let keyward = Keyward::start(ledger(version, alpn, true).await, &policy).await;
        set_client(&keyward, identity(NAMES[0])).await;
        keyward.admin("POST /secrets", json!({"key": "TWIN", "variables": identity(NAMES[1])})).await.ok();
        let agents = [
            (keyward.agent.clone(), json!(NAMES[0])),
            (keyward.lease(json!({"agent": "stranger"})).await, Value::Null),
            (keyward.lease(json!({"agent": "twin"})).await, json!(NAMES[1])),
        ];

        // After `/close` only a session is left to share, and after `/` an idle connection too.
        for (round, path) in ["/close", "/close", "/", "/", "/"].into_iter().enumerate() {
            for (sandbox, client) in &agents {
                let facts = facts(sandbox, path).await;
                assert!(facts["client"] == *client && (round > 0 || facts["resumed"] == false), "{alpn}: {facts}");
            }
        }
    }
}

#[tokio::test]
async fn a_damaged_or_mismatched_bundle_sends_nothing() {
    let origin = Origin::start().await;
    let keyward = Keyward::start(origin.addr, &connection("mtls = {}")).await;
    let (good, other) = (identity(NAMES[0]), identity(NAMES[1]));
    let garbled = |label| format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", base64(SECRET));

    for bundle in [
        json!({"CERT": good["CERT"], "KEY": other["KEY"]}),
        json!({"CERT": good["CERT"], "KEY": SECRET}),
        json!({"CERT": good["CERT"], "KEY": garbled("PRIVATE KEY")}),
        json!({"CERT": good["CERT"], "KEY": format!("-----BEGIN {SECRET}\n")}),
        json!({"CERT": garbled("CERTIFICATE"), "KEY": good["KEY"]}),
        json!({"CERT": good["KEY"], "KEY": good["CERT"]}),
        json!({"CERT": good["CERT"]}),
    ] {
        set_client(&keyward, bundle).await;
        unavailable(&keyward).await;
    }
    origin.assert_never_dialled();
    assert_not_written(&keyward, good["KEY"].as_str().unwrap());
}

#[tokio::test]
async fn the_placeholder_takes_no_certificate_to_another_host() {
    let policy = format!("egress.default = 'allow'\n{}guard = 'off'", connection("mtls = {}"));
    let keyward = Keyward::start(ledger(&TLS13, "h2", true).await, &policy).await;
    set_client(&keyward, identity(NAMES[0])).await;
    assert_eq!(facts(&keyward.agent, "/").await["client"], NAMES[0]);

    for placeholder in ["keyward_api_placeholder", "keyward_api-KEY_placeholder"] {
        keyward.agent.send(get("https://other.test/").header("authorization", bearer(placeholder))).await.denied();
    }
    assert_eq!(facts(&keyward.agent, "https://other.test/").await["client"], Value::Null);
}
