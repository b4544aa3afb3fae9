//! hudsucker as a credential proxy, tuned as Keyward is. It has no policy and no scrubbing.
//!
//! Arguments: the port, the stage's folder, the `Authorization` value.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::sync::{Arc, Mutex, OnceLock};

use hudsucker::certificate_authority::{CertificateAuthority, RcgenAuthority};
use hudsucker::hyper::header::{AUTHORIZATION, HeaderValue};
use hudsucker::hyper::{Method, Request};
use hudsucker::rcgen::{Issuer, KeyPair};
use hudsucker::rustls::crypto::aws_lc_rs::{cipher_suite, default_provider, kx_group};
use hudsucker::rustls::pki_types::CertificateDer;
use hudsucker::rustls::pki_types::pem::PemObject;
use hudsucker::rustls::{ClientConfig, RootCertStore, ServerConfig};
use hudsucker::{Body, HttpContext, HttpHandler, Proxy, RequestOrResponse};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

#[derive(Clone)]
struct Inject {
    credential: HeaderValue,
    log: Arc<Mutex<BufWriter<File>>>,
}

impl HttpHandler for Inject {
    async fn handle_request(&mut self, context: &HttpContext, mut request: Request<Body>) -> RequestOrResponse {
        if request.method() != Method::CONNECT {
            request.headers_mut().insert(AUTHORIZATION, self.credential.clone());
            writeln!(self.log.lock().unwrap(), "{} {} {}", context.client_addr, request.method(), request.uri())
                .unwrap();
        }
        request.into()
    }
}

/// The benchmark has one host, so one configuration serves.
struct WithoutTickets(RcgenAuthority, OnceLock<Arc<ServerConfig>>);

impl CertificateAuthority for WithoutTickets {
    async fn gen_server_config(&self, authority: &http::uri::Authority) -> Arc<ServerConfig> {
        let cached = self.0.gen_server_config(authority).await;
        let without_tickets = || {
            let mut config = ServerConfig::clone(&cached);
            config.send_tls13_tickets = 0;
            config.into()
        };
        self.1.get_or_init(without_tickets).clone()
    }
}

fn main() -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().event_interval(255).build()?.block_on(serve())
}

async fn serve() -> anyhow::Result<()> {
    let [_, port, stage, credential] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("three arguments")
    };
    let mut provider = default_provider();
    provider.cipher_suites.sort_by_key(|suite| *suite != cipher_suite::TLS13_AES_128_GCM_SHA256);
    provider.kx_groups = vec![kx_group::X25519, kx_group::SECP256R1];

    let ca = fs::read_to_string(format!("{stage}/ca.pem"))?;
    let issuer = Issuer::from_ca_cert_pem(&ca, KeyPair::from_pem(&fs::read_to_string(format!("{stage}/ca.key"))?)?)?;
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(ca.as_bytes())?)?;
    let tls = ClientConfig::builder_with_provider(provider.clone().into()).with_safe_default_protocol_versions()?;
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let connector = hyper_rustls::HttpsConnectorBuilder::new()
        .with_tls_config(tls.with_root_certificates(roots).with_no_client_auth())
        .https_only()
        .enable_all_versions()
        .wrap_connector(tcp);

    // Accepted sockets inherit the option.
    let listener = tokio::net::TcpSocket::new_v4()?;
    listener.set_nodelay(true)?;
    listener.bind(([127, 0, 0, 1], port.parse()?).into())?;
    let log = BufWriter::with_capacity(64 << 10, File::create(format!("{stage}/hudsucker-{port}.log"))?);
    let (window, frame) = (12 << 20, 256 << 10);
    let mut client = hyper_util::client::legacy::Builder::new(TokioExecutor::new());
    client.http1_title_case_headers(true).http1_preserve_header_case(true).http2_max_frame_size(frame);
    client.http2_initial_stream_window_size(window).http2_initial_connection_window_size(100 * window);
    let mut server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
    server.http1().preserve_header_case(true);
    server.http2().initial_stream_window_size(window).initial_connection_window_size(4 * window).max_frame_size(frame);
    let proxy = Proxy::builder()
        .with_listener(listener.listen(4096)?)
        .with_ca(WithoutTickets(RcgenAuthority::new(issuer, 1000, provider), OnceLock::new()))
        .with_http_connector(connector)
        .with_client(client)
        .with_server(server)
        .with_http_handler(Inject { credential: credential.parse()?, log: Arc::new(log.into()) });
    Ok(proxy.build()?.start().await?)
}
