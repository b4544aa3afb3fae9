//! The load generator's clients. They do as little as they can, so that they hide no difference between the proxies.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use bytes::Bytes;
use memchr::memmem;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::Resumption;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::crypto::aws_lc_rs::{cipher_suite, default_provider, kx_group};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};

pub type Tls = TlsStream<BufReader<TcpStream>>;

/// How to reach the origin through one peer.
#[derive(Clone)]
pub struct Route {
    pub proxy: u16,
    pub origin: u16,
    /// A reverse proxy takes no CONNECT.
    pub connects: bool,
    pub token: Option<String>,
    /// Through a blind relay, the client has to send it.
    pub credential: Option<String>,
    /// Keyward's admin port and token.
    pub admin: Option<(u16, String)>,
}

#[derive(Clone)]
pub struct Call {
    pub path: Cow<'static, str>,
    pub body: Bytes,
    pub media_type: &'static str,
    pub status: u16,
    pub headers: &'static [(&'static str, &'static str)],
}

const HEADERS: [(&str, &str); 3] = [("User-Agent", "rig/1.0"), ("Accept", "*/*"), ("Accept-Encoding", "gzip, br")];

impl Route {
    pub async fn admin(&self) -> Result<Admin> {
        let (port, token) = self.admin.as_ref().context("only Keyward has an admin API")?;
        Ok(Admin {
            tcp: TcpStream::connect(("127.0.0.1", *port)).await?,
            token: token.trim().into(),
            buffer: Vec::with_capacity(16 << 20),
        })
    }

    pub async fn open(&self, host: &str, h2: bool, bulk: bool) -> Result<Tls> {
        static CONFIGS: LazyLock<[Arc<ClientConfig>; 2]> = LazyLock::new(|| [tls("http/1.1"), tls("h2")]);
        let tcp = self.tunnel(host, bulk).await?;
        Ok(TlsConnector::from(CONFIGS[usize::from(h2)].clone()).connect(host.to_owned().try_into()?, tcp).await?)
    }

    /// A connection that is ready for its TLS handshake.
    pub async fn tunnel(&self, host: &str, bulk: bool) -> Result<BufReader<TcpStream>> {
        let tcp = TcpStream::connect(("127.0.0.1", self.proxy)).await?;
        tcp.set_nodelay(true)?;
        let mut tcp = BufReader::with_capacity(if bulk { 256 << 10 } else { 1 }, tcp);
        if self.connects {
            let login = self.token.as_ref().map(|token| {
                format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(format!("keyward:{token}")))
            });
            let target = format!("{host}:{}", self.origin);
            tcp.write_all(
                format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", login.unwrap_or_default()).as_bytes(),
            )
            .await?;
            read_head(&mut tcp, &mut Vec::with_capacity(512), 200).await?;
        }
        Ok(tcp)
    }

    fn headers(&self, call: &Call) -> Vec<(&str, String)> {
        let mut headers: Vec<_> =
            HEADERS.iter().chain(call.headers).map(|(name, value)| (*name, value.to_string())).collect();
        headers.extend(self.credential.iter().map(|credential| ("Authorization", credential.clone())));
        if !call.body.is_empty() {
            headers.extend([("Content-Type", call.media_type.into()), ("Content-Length", call.body.len().to_string())]);
        }
        headers
    }

    pub fn head(&self, host: &str, call: &Call, more: &str) -> Vec<u8> {
        let headers: String = self.headers(call).iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        format!("{} {} HTTP/1.1\r\nHost: {host}:{}\r\n{headers}{more}\r\n", call.method(), call.path, self.origin)
            .into()
    }
}

impl Call {
    pub fn get(path: impl Into<Cow<'static, str>>) -> Self {
        Self { path: path.into(), body: Bytes::new(), media_type: "application/json", status: 200, headers: &[] }
    }

    pub fn post(path: impl Into<Cow<'static, str>>, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..Self::get(path) }
    }

    fn method(&self) -> &'static str {
        if self.body.is_empty() { "GET" } else { "POST" }
    }
}

/// Reads a response head of that status into `buffer`, and returns its length.
pub async fn read_head(io: &mut (impl AsyncRead + Unpin), buffer: &mut Vec<u8>, status: u16) -> Result<usize> {
    let (found, length) = read_any_head(io, buffer).await?;
    ensure!(found == status, "expected {status}: {}", String::from_utf8_lossy(buffer));
    Ok(length)
}

async fn read_any_head(io: &mut (impl AsyncRead + Unpin), buffer: &mut Vec<u8>) -> Result<(u16, usize)> {
    buffer.clear();
    loop {
        ensure!(io.read_buf(buffer).await? > 0, "the connection closed");
        if let Some(end) = memmem::find(buffer, b"\r\n\r\n") {
            return Ok((str::from_utf8(&buffer[9..12])?.parse()?, end + 4));
        }
    }
}

/// Sends one request and reads its answer, of which `buffer` keeps the last piece. Returns the body's length.
pub async fn exchange(
    io: &mut (impl AsyncRead + AsyncWrite + Unpin),
    parts: [&[u8]; 2],
    status: u16,
    buffer: &mut Vec<u8>,
) -> Result<usize> {
    io.write_all_buf(&mut bytes::Buf::chain(parts[0], parts[1])).await?;
    io.flush().await?;
    let head = read_head(io, buffer, status).await?;
    read_body(io, head, buffer).await
}

/// Sends one request, reads its whole answer, and returns the status, whichever it is.
pub async fn status_of(tls: &mut Tls, route: &Route, call: &Call) -> Result<u16> {
    Ok(answer_of(tls, route, call).await?.0)
}

/// The same, and whether the answer says that the connection ends with it.
pub async fn answer_of(tls: &mut Tls, route: &Route, call: &Call) -> Result<(u16, bool)> {
    tls.write_all_buf(&mut bytes::Buf::chain(&route.head("localhost", call, "")[..], &call.body[..])).await?;
    tls.flush().await?;
    let mut buffer = Vec::with_capacity(4096);
    let (status, head) = read_any_head(tls, &mut buffer).await?;
    let is_last = memmem::find(&buffer[..head].to_ascii_lowercase(), b"\nconnection: close").is_some();
    read_body(tls, head, &mut buffer).await?;
    Ok((status, is_last))
}

async fn read_body(io: &mut (impl AsyncRead + Unpin), head: usize, buffer: &mut Vec<u8>) -> Result<usize> {
    buffer[..head].make_ascii_lowercase();
    let length =
        str::from_utf8(&buffer[..head])?.split_once("content-length: ").and_then(|(_, rest)| rest.split_once('\r'));
    let length: usize = length.context("an answer without a length")?.0.parse()?;
    buffer.drain(..head);
    let mut received = buffer.len();
    while received < length {
        if length > buffer.capacity() {
            buffer.clear();
        }
        let read = io.read_buf(buffer).await?;
        ensure!(read > 0, "the body broke off");
        received += read;
    }
    Ok(length)
}

#[derive(Clone)]
pub struct Http2 {
    sender: h2::client::SendRequest<Bytes>,
    request: http::Request<()>,
}

impl Http2 {
    pub async fn open(route: &Route, call: &Call) -> Result<Self> {
        let mut builder = h2::client::Builder::new();
        builder.initial_window_size(256 << 20).initial_connection_window_size(1 << 30);
        let (sender, connection) = builder.handshake(route.open("localhost", true, true).await?).await?;
        tokio::spawn(connection);
        Ok(Self { sender, request: Self::request(route, call)? })
    }

    /// Makes this the request that the next exchanges send.
    pub fn aim(&mut self, route: &Route, call: &Call) -> Result<()> {
        self.request = Self::request(route, call)?;
        Ok(())
    }

    fn request(route: &Route, call: &Call) -> Result<http::Request<()>> {
        let request = http::Request::builder()
            .method(call.method())
            .uri(format!("https://localhost:{}{}", route.origin, call.path));
        let request =
            route.headers(call).into_iter().fold(request, |request, (name, value)| request.header(name, value));
        Ok(request.body(())?)
    }

    /// Sends the request with a header that makes it no retry of another.
    pub async fn begin_distinct(&mut self, number: usize) -> Result<h2::client::ResponseFuture> {
        let mut request = self.request.clone();
        request.headers_mut().insert("x-number", number.into());
        std::future::poll_fn(|cx| self.sender.poll_ready(cx)).await?;
        Ok(self.sender.send_request(request, true)?.0)
    }

    pub async fn exchange(&mut self, call: &Call) -> Result<usize> {
        let (head, length) = self.answer(call).await?;
        ensure!(head.status == call.status, "expected {}: {head:?}", call.status);
        Ok(length)
    }

    /// The answer's head, whichever its status, and the length of its body.
    pub async fn answer(&mut self, call: &Call) -> Result<(http::response::Parts, usize)> {
        std::future::poll_fn(|cx| self.sender.poll_ready(cx)).await?;
        let (response, mut upload) = self.sender.send_request(self.request.clone(), call.body.is_empty())?;
        if !call.body.is_empty() {
            upload.send_data(call.body.clone(), true)?;
        }
        let (head, mut body) = response.await?.into_parts();
        let mut length = 0;
        while let Some(bytes) = body.data().await.transpose()? {
            body.flow_control().release_capacity(bytes.len())?;
            length += bytes.len();
        }
        Ok((head, length))
    }
}

pub struct Admin {
    tcp: TcpStream,
    token: String,
    buffer: Vec<u8>,
}

impl Admin {
    pub async fn call(&mut self, line: &str, body: Value) -> Result<Value> {
        Ok(serde_json::from_str(self.text(line, body).await?)?)
    }

    pub async fn text(&mut self, line: &str, body: Value) -> Result<&str> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let head = format!(
            "{line} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {}\r\nContent-Length: {}\r\n\r\n",
            self.token,
            body.len()
        );
        exchange(&mut self.tcp, [head.as_bytes(), body.as_bytes()], 200, &mut self.buffer).await?;
        Ok(str::from_utf8(&self.buffer)?)
    }
}

/// What a command-line client offers: X25519, and no session to resume.
fn tls(protocol: &str) -> Arc<ClientConfig> {
    let mut provider = default_provider();
    (provider.kx_groups, provider.cipher_suites) =
        (vec![kx_group::X25519], vec![cipher_suite::TLS13_AES_128_GCM_SHA256]);
    let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions().unwrap();
    let mut config = builder.dangerous().with_custom_certificate_verifier(Arc::new(Trusting)).with_no_client_auth();
    (config.alpn_protocols, config.resumption) = (vec![protocol.into()], Resumption::disabled());
    config.into()
}

/// Checking signatures would cost the load generator more than making them costs the proxy.
#[derive(Debug)]
struct Trusting;

impl ServerCertVerifier for Trusting {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        default_provider().signature_verification_algorithms.supported_schemes()
    }
}
